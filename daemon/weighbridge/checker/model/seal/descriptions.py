"""Describes a module that holds one weight. One that says of itself all that an earlier one did is only renamed."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import nn

from weighbridge.checker.model import engines
from weighbridge.checker.model.describe import Describer
from weighbridge.checker.model.seal.forms import NO_DIGITS
from weighbridge.checker.model.seal.held import Held
from weighbridge.checker.model.seal.readings import Cuts
from weighbridge.checker.model.weights import LiveWeight, LocalTensor
from weighbridge.checker.names import unwrapped


class Description(NamedTuple):
    cuts: Cuts
    weight: Callable[[], LiveWeight]
    """Without its tensors."""


class Subject(NamedTuple):
    """A module, where it is, and what it holds."""

    module: nn.Module
    prefix: str
    parent: nn.Module | None
    held: Held
    made: frozenset[str]
    """Parameters that an earlier step made, and no checkpoint has."""

    def tensors(self) -> dict[str, LocalTensor]:
        held = self.held.tensors.items()
        return {leaf: LocalTensor(self.prefix + leaf, tensor) for leaf, tensor in held if leaf not in self.made}

    def weight(self, describer: Describer) -> LiveWeight | None:
        """None unless it is all that the module is described as, and its tensors are the parameters themselves."""
        own = self.tensors()
        weights = describer.weights(describer.layer(self.prefix, self.module, self.parent, own)) if own else []
        if len(weights) != 1 or (weight := weights[0]).zeros or weight.experts is not None:
            return None
        weight.kernel_layout = ""  # As in `Step.begin`.
        is_same = list(weight.tensors) == list(own) and all(map(operator.is_, weight.tensors.values(), own.values()))
        return weight if is_same else None


class Descriptions:
    """For one load of one model, during which its hints and its configs stay as they are."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[Cuts, LiveWeight, str] | None] = {}
        """With the prefix that it has there. None where a description does not follow from the module alone."""
        self._blocks: dict[object, tuple[int, int] | None] = {}

    def block_size(self, module: nn.Module, held: Held) -> tuple[int, int] | None:
        """All that is asked of a module after the step."""
        try:
            return self._blocks[held.facts]
        except KeyError:
            return self._blocks.setdefault(held.facts, engines.metadata(module, "weight").block_size)

    def of(self, subject: Subject, describer: Describer) -> Description | None:
        _, prefix, parent, held, made = subject
        name = prefix[:-1].rpartition(".")[2]
        key = prefix.translate(NO_DIGITS), name, type(parent), made, held.forms, held.facts
        is_plain = not describer.rewrites_any(prefix + leaf for leaf in held.tensors)
        if is_plain and (known := self._known.get(key)):
            return Description(known[0], partial(_renamed, *known[1:], prefix))
        if (weight := subject.weight(describer)) is None:
            return None
        cuts, weight.tensors = Cuts.of(weight, describer.family), {}
        if is_plain and key not in self._known:
            elsewhere = subject._replace(prefix=f"0.{prefix}", parent=None)
            other = elsewhere.weight(describer)
            is_its_own = other and replace(other, tensors={}) == _renamed(weight, prefix, elsewhere.prefix)
            self._known[key] = (cuts, weight, prefix) if is_its_own else None
        return Description(cuts, partial(replace, weight))


def _renamed(weight: LiveWeight, prefix: str, new_prefix: str) -> LiveWeight:
    """A description names its own module, and those that would lie beside it in a checkpoint."""
    old, new = ("".join(unwrapped(one)[:-1].rpartition(".")[:2]) for one in (prefix, new_prefix))
    layouts = [
        layout._replace(parts=[part._replace(path=new + part.path.removeprefix(old)) for part in layout.parts])
        for layout in weight.layouts
    ]
    return replace(weight, layouts=layouts, fused_from=tuple(new + one.removeprefix(old) for one in weight.fused_from))
