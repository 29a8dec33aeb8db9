"""The one pass that turns an engine's modules into `LiveWeight` records."""

import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from weighbridge.checker.fingerprint.tensors import is_plain
from weighbridge.checker.hints import Hints
from weighbridge.checker.model import engines, sharding
from weighbridge.checker.model.engines import transformers
from weighbridge.checker.model.families.table import family_of
from weighbridge.checker.model.families.transforms import Transform, unreadable
from weighbridge.checker.model.family import Family
from weighbridge.checker.model.sharding import Layer
from weighbridge.checker.model.weights import LiveWeight, LocalTensor, Rows
from weighbridge.checker.names import kind_of, unwrapped
from weighbridge.checker.pauses import pause_point

_MISREAD = (AttributeError, TypeError, ValueError, LookupError, ArithmeticError)

UNEXPLAINED: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
"""For a model whose family has no row: the kinds of tensor that were not, right after a load, what it was given."""


def family_for(root: Any) -> Family:
    if not engines.has_loader(root):
        return Family(rewrites=dict.fromkeys(transformers.converted_names(root), unreadable))
    family = family_of(type(root))  # type: ignore[arg-type]
    return family if engines.follows_its_family(root) else replace(family, known=False)


class Describer:
    """Describes the modules of one model."""

    def __init__(self, model: str, root: Any, hints: Hints, family: Family | None = None) -> None:
        """`family` is what `family_for` has said of the model."""
        self.model, self.root, self.hints, self.family = model, root, hints, family or family_for(root)
        self._unexplained = UNEXPLAINED.get(root) if UNEXPLAINED and isinstance(root, nn.Module) else None

    def layer(self, prefix: str, module: Any, parent: Any, tensors: dict[str, LocalTensor] | None = None) -> Layer:
        """`prefix` is the module's live name and a dot. By default, `tensors` are its plain ones."""
        if tensors is None:
            held = weights_of(module).items()
            tensors = {leaf: LocalTensor(prefix + leaf, tensor) for leaf, tensor in held if _has_shape(tensor)}
        path = unwrapped(prefix).rstrip(".")
        return Layer(module, path, tensors, parent, self.root, self.model, self.hints, self.family)

    def weights(self, layer: Layer) -> list[LiveWeight]:
        tensors = layer.tensors
        try:
            weights = self._by_rule(layer)
        except _MISREAD as error:
            # Any module may have the attributes that mark a kind of layer, with other facts beside them.
            layer.tensors = dict(tensors)
            weights = [sharding.whole(layer)]
            weights[0].doubt = f"its module's layout could not be read ({error})"
        finally:
            layer.tensors = tensors
        for engine in engines.ENGINES:
            engine.annotate(layer, weights)
        if self.rewrites_any(local.name for local in tensors.values()):
            for pattern, transform in self.family.rewrites.items():
                weights = [new for weight in weights for new in _transformed(layer, weight, pattern, transform)]
        for weight in weights if self._unexplained else ():
            if any(kind_of(local.name) in self._unexplained for local in weight.tensors.values()):  # type: ignore[operator]
                name = type(self.root).__name__
                weight.rewrite, weight.doubt = None, f"the loader of {name}, an unknown family, changed or misplaced it"
        return weights

    def rewrites_any(self, names: Iterable[str]) -> bool:
        """Whether the family has a transform for one of these live names."""
        return bool(self.family.rewrites) and any(map(self.family.is_rewritten, map(unwrapped, names)))

    @staticmethod
    def _by_rule(layer: Layer) -> list[LiveWeight]:
        layer.tensors = dict(layer.tensors)  # Rules take tensors out as they place them.
        for engine in engines.ENGINES:
            if (weights := engine.weights(layer)) is not None:
                return [weight for weight in weights if weight.tensors]
        return []


def _transformed(layer: Layer, weight: LiveWeight, pattern: str, transform: Transform) -> list[LiveWeight]:
    leaf = next((leaf for leaf, local in weight.tensors.items() if re.search(pattern, unwrapped(local.name))), None)
    try:
        return [weight] if leaf is None else transform(layer, weight, leaf)
    except _MISREAD:  # The config lacks what the row asks of it.
        return unreadable(layer, weight, "")


def rows_of(layer: Layer, weight: LiveWeight | None, attribute: str, tensor: torch.Tensor) -> tuple[Rows, ...]:
    """The fused parts of one of a layer's tensors, or a vocabulary and its padding. They tile the tensor's rows."""
    if tensor.dim() == 2 and attribute == "weight" and tensor.stride(0) == 1 and tensor.shape[1] > 1:
        return ()
    stacked = weight is not None and weight.experts is not None
    if weight is not None and weight.labels and tensor.dim() == 2 + stacked and "qweight" not in weight.tensors:
        length = tensor.shape[stacked]
        if (length == weight.outputs or "scale" in attribute) and (rows := weight.rows(length)):
            return rows
    for engine in engines.ENGINES:
        if (found := engine.rows(layer, attribute, tensor)) is not None:
            return found
    return ()


def _has_shape(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and is_plain(tensor)


def modules_of(root: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    """(prefix, module, parent) under every name that a module has. Unlike `named_modules`, it survives cycles."""
    stack: list[tuple[str, nn.Module, tuple[nn.Module, ...]]] = [("", root, ())]
    while stack:
        prefix, module, above = stack.pop()
        yield prefix, module, above[-1] if above else None
        if module._modules:
            pause_point()
            line = (*above, module)
            for name, child in reversed(module._modules.items()):
                if child is not None and child not in line:
                    stack.append((f"{prefix}{name}.", child, line))


def weights_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """What `state_dict` would show of the module itself, and scales that it keeps as plain attributes."""
    weights: dict[str, torch.Tensor] = {
        name: tensor for name, tensor in module._parameters.items() if tensor is not None
    }
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            weights[name] = buffer
    for name in engines.LOOSE_SCALES:
        if isinstance(scale := vars(module).get(name), torch.Tensor):
            weights[name] = scale
    return weights
