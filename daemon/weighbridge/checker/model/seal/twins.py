"""Seals a module as its twin was sealed: one of the same form, in an earlier layer or at an earlier load.

Only what follows from structure is taken over, and each sum, probe and sample is of the module's own bytes. No fault is
judged here: a module that differs from a sound twin in any way gets the whole of a `Step`.
"""

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from torch import nn

from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.model.seal import values
from weighbridge.checker.model.seal.descriptions import Description, Descriptions, Subject
from weighbridge.checker.model.seal.forms import MOST_FORMS, NO_DIGITS
from weighbridge.checker.model.seal.held import Held, lone_parameters, own_tensors
from weighbridge.checker.model.seal.history import History, may_be_left, read_again
from weighbridge.checker.model.seal.passes import Logged
from weighbridge.checker.model.seal.record import SEALS, Seal
from weighbridge.checker.model.seal.replay import After, Before, Taken
from weighbridge.checker.model.seal.step import Pending, Step
from weighbridge.checker.model.walk.search import LiveTensor
from weighbridge.checker.pauses import is_sliced

_TWINS: dict[object, Before | None] = {}
"""None for a form of module that cannot be sealed so."""

_how_read = operator.attrgetter("dtype", "shape", "turned", "in_words", "grid")
"""An output is read as the one before it was."""


class TwinStep(Step):
    """For a module on the CPU that holds one matrix, with its scales and its bias, and nothing else."""

    _taken: Taken
    _ending: tuple[Held, object] | None = None

    def begin_alike(self, module: nn.Module, descriptions: Descriptions) -> bool:
        """False if the module needs a `Step`, as it does if a value is not finite."""
        held = None if is_sliced() else lone_parameters(module)
        if held is None or self._derived_from(module):
            return False
        self._recall(module)
        subject = Subject(module, self.prefix, self._parent, held, self._made)
        key = self.prefix.translate(NO_DIGITS), self._made, held.forms
        if _TWINS.get(key, True) is None:
            return False
        description, self._descriptions = descriptions.of(subject, self._describer), descriptions
        if (twin := _TWINS.get(key) or self._record(key, subject, description)) is None:
            return False
        if description is None or description.cuts != twin.cuts:
            _TWINS.pop(key, None)
            return False
        if (read := twin.play(held, self._runs)) is None:
            return False
        self._taken, self._history = Taken(twin, read, description.weight), None
        if (earlier := self._earlier) and earlier.outputs:
            model, hints, found = self._describer.model, self._describer.hints, {}
            if may_be_left(earlier, self._taken.probes(), hints):
                found = read_again(earlier, own_tensors(module, model, self.prefix), hints)
            self._history = History(earlier, found)
        return True

    def finish_alike(self, module: nn.Module) -> bool:
        """False if it needs `finish`, since the step did not do to it what it did to its twin."""
        if (self._history and self._history.unwritten) or (held := lone_parameters(module)) is None:
            return False
        taken, earlier, loads = self._taken, self._earlier, self._loads
        past = earlier and (earlier.plain, *earlier.outputs, *map(_how_read, earlier.outputs.values()))
        self._ending = _, key = held, (held.forms, self._descriptions.block_size(module, held), past)
        twin = taken.twin.endings.get(key)
        if twin is None or (read := twin.play(held, self._runs, taken)) is None:
            return False
        make = partial(twin.seal_of, taken, read, self._history, loads, loads.count, self._runs)
        SEALS[module] = partial(_logged, self.prefix, make)
        return True

    def finish(self, module: nn.Module, batch: Batch) -> Pending[Seal]:
        taken = self._taken
        self._weights, self._inputs, self._probes = [taken.weight()], taken.inputs(), taken.probes()
        self._samples, self._forms, self._described = [taken.sample()], taken.twin.forms, set(taken.twin.kept)
        self._buffers, self._faults, self._derived = frozenset(), [], {}
        return super().finish(module, batch)

    def _judged(self, seal: Seal, live: dict[str, LiveTensor], outcomes: list[values.Outcome]) -> Seal:
        """A module in which no fault shows is a twin for those to come."""
        if self._ending and not any(self._own_faults(seal, live, outcomes)):
            (held, key), endings = self._ending, self._taken.twin.endings
            if len(endings) >= MOST_FORMS:
                endings.clear()
            if endings.get(key, True) and _are_plain_matrices(held, live):
                endings[key] = After.of(held, self._taken, seal, self._sampled, outcomes[0].agreed)
        return super()._judged(seal, live, outcomes)

    def _record(self, key: object, subject: Subject, description: Description | None) -> Before | None:
        if len(_TWINS) >= MOST_FORMS:
            _TWINS.clear()
        held, twin = subject.held, None
        live = own_tensors(subject.module, self._describer.model, self.prefix)
        if description and _are_plain_matrices(held, live):
            twin = Before.of(held, replace(description.weight(), tensors=subject.tensors()), self._describer.family)
        _TWINS[key] = twin
        return twin


def _are_plain_matrices(held: Held, live: Mapping[str, LiveTensor]) -> bool:
    """Whether the parameters are all that is sealed, and none of them is a stack."""
    return live.keys() == held.tensors.keys() and all(
        tensor.dim() <= 2 and not tensor.is_complex() for tensor in held.tensors.values()
    )


def _logged(prefix: str, make: partial[Seal]) -> Seal | None:
    with Logged([prefix]):
        return make()
    return None
