"""Makes one module's seal, on the two sides of the engine's step."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import nn

from weighbridge.checker.fingerprint.cpu.threads import idle
from weighbridge.checker.fingerprint.finite import has_non_finite
from weighbridge.checker.fingerprint.probes import Probe, are_equal
from weighbridge.checker.fingerprint.tensors import Batch, as_bits, is_plain
from weighbridge.checker.formats import numbers
from weighbridge.checker.model import engines
from weighbridge.checker.model.derived import derived_fault, source_module
from weighbridge.checker.model.describe import Describer, weights_of
from weighbridge.checker.model.padding import padding_faults
from weighbridge.checker.model.seal import values
from weighbridge.checker.model.seal.held import own_tensors
from weighbridge.checker.model.seal.history import History, may_be_left, read_again
from weighbridge.checker.model.seal.inputs import SMALL_SHARE, add_inputs, let_go
from weighbridge.checker.model.seal.outputs import Output, add_outputs, outputs_of, probes_of
from weighbridge.checker.model.seal.record import Fault, Loads, Seal, Unit, owners_among, seal_of
from weighbridge.checker.model.walk.search import Kind, LiveTensor
from weighbridge.checker.model.weights import LiveWeight, LocalTensor, Unmappable
from weighbridge.checker.report import Cause

T = TypeVar("T")


class Pending(NamedTuple, Generic[T]):
    """What is left to do for a module whose reads are in a batch."""

    meanwhile: Callable[[], object]
    """Needs no sums, and so is called while the batch is read."""
    result: Callable[[], T]


class Step:
    """Once it has begun, it keeps none of the module's memory, which the step may free."""

    _sampled: values.Sampled | None = None
    """How the last weight was sampled after the step."""

    def __init__(self, describer: Describer, prefix: str, parent: nn.Module | None, loads: Loads) -> None:
        self._describer, self.prefix, self._parent, self._loads = describer, prefix, parent, loads

    def _recall(self, module: nn.Module) -> None:
        self._earlier = earlier = seal_of(module)
        self._made = earlier.products if earlier else frozenset()
        self._runs = earlier.runs + 1 if earlier else 1

    def begin(self, module: nn.Module, batch: Batch) -> Pending["Step"]:
        """Just before the step."""
        self._recall(module)
        live, hints = own_tensors(module, self._describer.model, self.prefix), self._describer.hints
        self._probes: dict[str, Probe] = {}
        self._history = None
        if (earlier := self._earlier) and earlier.outputs:
            self._probes = probes_of(live)
            found = read_again(earlier, live, hints) if may_be_left(earlier, self._probes, hints) else {}
            self._history = History(earlier, found)

        weights = self._describe(module, {name for name in live if name not in self._made})
        for weight in weights:
            weight.kernel_layout = ""  # Flags say what the step is going to do.
        inputs = add_inputs(weights, self._describer.family, batch)

        def begun() -> Step:
            self._inputs = inputs()
            return self

        return Pending(partial(self._look_before, module, live, weights), begun)

    def _look_before(self, module: nn.Module, live: dict[str, LiveTensor], weights: list[LiveWeight]) -> None:
        self._forms = {name: (entry.tensor.dtype, entry.tensor.shape) for name, entry in live.items()}
        self._probes = self._probes or probes_of(live)
        self._samples = [values.sample(weight, self._runs) for weight in weights]
        self._faults = [Fault(cause, detail, name) for name, cause, detail in padding_faults(weights)]
        self._faults += [
            Fault(Cause.CHANGED, "it should be zero here, since another rank adds this bias", local.name)
            for weight in weights
            for local in weight.zeros
            if local.tensor.any()
        ]
        self._described = {local.name for weight in weights for local in (*weight.tensors.values(), *weight.zeros)}
        self._buffers = frozenset(name for name, entry in live.items() if entry.kind is Kind.BUFFER)
        for weight in weights:
            let_go(weight)
        self._weights = weights
        self._derived = self._derived_now(module)

    def finish(self, module: nn.Module, batch: Batch) -> Pending[Seal]:
        """Just after the step. `module` is the same one, or what the step put in its place."""
        live = own_tensors(module, self._describer.model, self.prefix)
        probes = probes_of(live)
        same = {name for name, entry in live.items() if self._looks_the_same(name, entry.tensor, probes[name])}
        touched = (self._forms.keys() | live.keys()) - same
        # A change that the probes miss is too sparse to be a layout, and is left for a direct comparison to find.
        changed = touched & self._described
        products = self._products(live, touched)
        if self._history and not touched and self._history.unwritten:
            return Pending(idle, partial(self._history.renewed, self._inputs, self._derived))

        names = self._described | products if changed or products else ()
        sealed = {name: entry for name, entry in live.items() if name in names}
        owners = {name: owner[0] for name in sealed if (owner := next(owners_among(self._weights, name), None))}
        weights = {name: self._weights[at] for name, at in owners.items()}
        earlier = self._earlier.outputs if self._earlier else {}
        outputs = add_outputs(sealed, weights, earlier, self._describer.hints, batch)
        outcomes: list[values.Outcome] = []

        def look() -> None:
            described = live.keys() - {one for one in products if "scale" not in one}
            now = self._describe_values(module, described) if changed else []
            outcomes.extend(self._compare_values(at, now, changed) for at in range(len(self._weights)))

        def seal() -> Seal:
            in_order = [
                outcome.agreed or outcome.cause is not None or weight.tensors[weight.main_leaf].name not in changed
                for weight, outcome in zip(self._weights, outcomes, strict=True)
            ]
            made = Seal(
                self._weights,
                self._inputs if changed or products or self._history else {},
                outputs(probes, {name for name, at in owners.items() if in_order[at]}),
                {name: self._forms[name] for name in self._described},
                frozenset(changed),
                frozenset(products),
                all(outcome.agreed for outcome in outcomes) and (self._earlier is None or self._earlier.plain),
                self._loads,
                self._loads.count,
                self._runs,
                derived=self._derived,
                buffers=self._buffers,
            )
            return self._judged(made, live, outcomes)

        return Pending(look, seal)

    def _judged(self, seal: Seal, live: dict[str, LiveTensor], outcomes: list[values.Outcome]) -> Seal:
        if faults := tuple(self._own_faults(seal, live, outcomes)):
            seal = replace(seal, faults=faults)
        return self._history.continued(seal, [one.agreed for one in outcomes]) if self._history else seal

    def _describe(self, module: nn.Module, names: set[str]) -> list[LiveWeight]:
        layer = self._describer.layer(self.prefix, module, self._parent)
        layer.tensors = {leaf: local for leaf, local in layer.tensors.items() if leaf in names}
        weights = self._describer.weights(layer) if layer.tensors else []
        for weight in weights:
            weight.tensors = {leaf: self._by_attribute(local) for leaf, local in weight.tensors.items()}
            weight.zeros = list(map(self._by_attribute, weight.zeros))
        return weights

    def _describe_values(self, module: nn.Module, names: set[str]) -> list[LiveWeight]:
        """As far as their values go. Most modules are one matrix, which needs no rule of an engine's a second time."""
        first, *others = self._weights
        own = first.tensors.get("weight")
        is_whole = own and own.name == "weight" and self._forms[own.name] == (own.tensor.dtype, own.tensor.shape)
        if others or not is_whole or first.experts is not None:
            return self._describe(module, names)
        held = weights_of(module).items()
        tensors = {leaf: LocalTensor(leaf, tensor) for leaf, tensor in held if leaf in names and is_plain(tensor)}
        return [LiveWeight(tensors, first.layouts, block=engines.metadata(module, "weight").block_size)]

    def _by_attribute(self, local: LocalTensor) -> LocalTensor:
        return LocalTensor(local.name.removeprefix(self.prefix), *local[1:])

    def _looks_the_same(self, name: str, tensor: torch.Tensor, now: Probe) -> bool:
        return self._forms.get(name) == (tensor.dtype, tensor.shape) and are_equal(self._probes[name], now)

    def _products(self, live: dict[str, LiveTensor], touched: set[str]) -> set[str]:
        weights = [entry.tensor for name, entry in live.items() if name in self._described]
        views = {tensor.untyped_storage().data_ptr() for tensor in weights}
        largest = max((entry.tensor.nbytes for entry in live.values()), default=0)

        def is_product(entry: LiveTensor) -> bool:
            tensor = entry.tensor
            if entry.kind is Kind.PARAMETER:
                return True
            # Kernels keep their offsets and sizes in small tensors of integers, and write to them.
            is_small = tensor.dtype in (torch.int32, torch.int64) and tensor.nbytes * SMALL_SHARE < largest * 4
            return not is_small and tensor.untyped_storage().data_ptr() not in views

        made = (touched | self._made) - self._described
        return {name for name in made if name in live and is_product(live[name])}

    def _compare_values(self, at: int, now: list[LiveWeight], changed: set[str]) -> values.Outcome:
        weight, before = self._weights[at], self._samples[at]
        if not any(local.name in changed for leaf, local in weight.tensors.items() if leaf not in _NO_VALUES):
            return values.Outcome(agreed=True)
        name = weight.tensors[weight.main_leaf].name
        same = (one for one in now if one.first_slot == weight.first_slot and "weight" in one.tensors)
        other = next((one for one in same if one.tensors["weight"].name == name), None)
        if before is None or other is None or not (found := values.sampler_of(other, self._runs, before.shape)):
            return values.Outcome()
        self._sampled = found[0], tuple(other.held())
        same_scales = name not in changed and all(
            _same_numbers(local.tensor, other.tensors[leaf].tensor if leaf in other.tensors else None)
            for leaf, local in weight.tensors.items()
            if local.name in changed and leaf not in _NO_VALUES
        )
        return values.compare(before, *found, self._runs, same_scales=same_scales)

    def _own_faults(self, seal: Seal, live: dict[str, LiveTensor], outcomes: list[values.Outcome]) -> Iterator[Fault]:
        if not seal.outputs:
            return  # The live bytes show all of this.
        for fault in self._faults:
            entry = live.get(fault.attribute)
            is_scale = "scale" in fault.attribute
            if fault.cause is not Cause.NON_FINITE or (entry and has_non_finite(entry.tensor, is_scale=is_scale)):
                yield fault
        for at, (weight, outcome) in enumerate(zip(self._weights, outcomes, strict=True)):
            name = weight.tensors[weight.main_leaf].name
            if outcome.cause:
                units = frozenset(Unit(at, weight.part_at(row), matrix) for matrix, row in outcome.places)
                yield Fault(outcome.cause, outcome.detail, name, units)
            elif name in seal.outputs and not any(seal.outputs[name].sums.flat) and self._probes[name].any():
                yield Fault(Cause.ZEROED, "post-processing left it all zeros", name, seal.units(name))

    def _derived_from(self, module: nn.Module) -> dict[str, torch.Tensor]:
        """The parent's tensors that the engine computes from this module's."""
        parent, found = self._parent, {}
        for name in engines.derived_names(parent):
            rule = engines.derived(parent, name)
            tensor = getattr(parent, name, None) if rule and rule.recipe else None
            if isinstance(tensor, torch.Tensor) and source_module(parent, name) is module:
                found[name] = tensor
        return found

    def _derived_now(self, module: nn.Module) -> dict[str, Output]:
        """Those that follow from the module's inputs, which are about to be gone."""
        right = {}
        for name, tensor in self._derived_from(module).items():
            with suppress(Unmappable):
                if derived_fault(self._parent, name, "", exact=True) is None:
                    right[name] = LiveTensor(self._describer.model, name, tensor, Kind.ATTRIBUTE, None, name)
        return outputs_of(right, self._describer.hints) if right else {}


_NO_VALUES = ("bias", "input_scale")
"""Leaves that do not go into a weight's values."""


def _same_numbers(copy: torch.Tensor, tensor: torch.Tensor | None) -> bool:
    if copy.is_meta or tensor is None or tensor.dtype is not copy.dtype or copy.dtype not in numbers.WIDE_FLOATS:
        return False
    return torch.equal(as_bits(copy).flatten().sort().values, as_bits(tensor).cpu().flatten().sort().values)
