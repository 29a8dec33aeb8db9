"""Holds a run of the step against the one before it. An update may have left some of the module unwritten."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from weighbridge.checker.fingerprint.probes import Probe, are_equal
from weighbridge.checker.hints import Hints
from weighbridge.checker.model.seal.inputs import agree, totals, without_memory
from weighbridge.checker.model.seal.outputs import Output, Reading, outputs_of, read
from weighbridge.checker.model.seal.record import Fault, Input, InputKey, Inputs, Seal, Unit
from weighbridge.checker.model.walk.search import LiveTensor
from weighbridge.checker.report import Cause

RUN = 8
"""Where a unit's own probes are not told apart, this many in a row that have not changed are reason to read it."""
CONSTANT_SHARE = 16
"""A step may make constants that are this many times smaller than its weight."""

TWICE = "the last update left it out, and the engine post-processed it a second time"
SKIPPED = "the last update wrote it, and the engine skipped the post-processing that it had at first"
UNSTEADY = "post-processing made other bytes of the same input than it did the time before"
PARTLY = "the last update left out a part of its module, which was post-processed again"


def may_be_left(earlier: Seal, probes: Mapping[str, Probe], hints: Hints) -> bool:
    """Whether a module with these probes may still hold some of what its last step made."""
    held = earlier.changed or {local.name for weight in earlier.weights for local in weight.tensors.values()}
    telling = (name for name in held if name in probes and name in earlier.outputs)
    return bool(hints.expert_maps) or any(_has_old_unit(probes[name], earlier.outputs[name]) for name in telling)


def read_again(earlier: Seal, live: Mapping[str, LiveTensor], hints: Hints) -> dict[str, Reading]:
    """The readings keep no tensor alive."""
    entries = {name: _as_before(live[name], earlier, name) for name in earlier.outputs if name in live}
    return {name: replace(one, entry=None) for name, one in read(earlier.outputs, entries, hints).items()}


class History:
    """Made just before the step, for a module whose last seal has outputs."""

    def __init__(self, earlier: Seal, found: Mapping[str, Reading]) -> None:
        """`found`: what the step is about to get, beside what it made last time. Empty if all that was overwritten."""
        self._earlier, self._found = earlier, found

    @property
    def unwritten(self) -> bool:
        return bool(self._found) and all(reading.same for reading in self._found.values())

    def renewed(self, inputs: Inputs, derived: Mapping[str, Output]) -> Seal:
        """The earlier seal, for a module that was neither written nor changed."""
        seal = self._earlier
        if seal.plain and inputs.keys() == seal.inputs.keys() and not self._moved:
            merged = {key: tuple(self._merged(key, found, self._all_units())) for key, found in inputs.items()}
            seal = replace(seal, inputs=merged if seal.changed else seal.inputs)
        return replace(seal, loads_then=seal.loads.count, derived={**seal.derived, **derived})

    @property
    def _moved(self) -> bool:
        return any(reading.moved for reading in self._found.values() if reading.sums is not None)

    def continued(self, seal: Seal, agreed: list[bool]) -> Seal:
        """The new seal, with the faults that the earlier one shows up, and its proofs of what was not written."""
        earlier = self._earlier
        if self._moved:
            return seal
        left = self._left_out(seal)
        if not left:
            faults = list(self._faults_of_written(seal))
            skipped = {fault.attribute for fault in faults if fault.cause is Cause.NOT_POST_PROCESSED}
            if skipped and not seal.outputs:
                return earlier  # The live bytes differ from it, and will until the step runs in earnest.
            return replace(seal, faults=(*seal.faults, *faults), changed=seal.changed | (skipped - seal.products))
        kept = left - self._made_anew(seal)
        # Requantising a second time may pick other scales for the same values.
        kept |= {unit for unit in left - self._written() if len(agreed) > unit.weight and agreed[unit.weight]}
        twice = frozenset(unit for unit in left - kept if len(agreed) <= unit.weight or not agreed[unit.weight])
        faults = [*seal.faults, *(fault for fault in earlier.faults if not fault.units or fault.units & left)]
        faults += [Fault(Cause.POST_PROCESSED_TWICE, TWICE, min(earlier.changed), twice)] if twice else []
        seal = replace(seal, faults=tuple(faults), doubt=PARTLY if left - kept - twice else earlier.doubt)
        if not kept:
            return seal
        if not seal.outputs:  # The step skipped what it had done before.
            return seal if earlier.plain else earlier
        if seal.inputs.keys() == earlier.inputs.keys():
            weights = [without_memory(weight) for weight in seal.weights]
            everything = kept >= self._all_units()
            inputs = {key: tuple(self._merged(key, found, kept)) for key, found in seal.inputs.items()}
            seal = replace(seal, inputs=inputs, weights=earlier.weights if everything else weights)
        elif kept >= self._all_units():
            seal = replace(seal, inputs=earlier.inputs, weights=earlier.weights, forms=earlier.forms)
        else:
            return replace(seal, doubt=PARTLY)
        return replace(seal, changed=seal.changed | earlier.changed, derived={**earlier.derived, **seal.derived})

    def _all_units(self) -> frozenset[Unit]:
        return frozenset(unit for name in self._earlier.changed for unit in self._earlier.units(name))

    def _left_out(self, seal: Seal) -> frozenset[Unit]:
        """The units in which some tensor went into the step just as it came out last time, and not as it went in."""
        earlier, left = self._earlier, set[Unit]()
        for name in earlier.changed & self._found.keys():
            if (differs := self._found[name].differs) is not None:
                untouched = earlier.units(name) - earlier.units(name, differs)
                left |= untouched - self._same_input(seal, name, untouched)
        return frozenset(left)

    def _same_input(self, seal: Seal, name: str, units: frozenset[Unit]) -> set[Unit]:
        owners, same, other = set(self._earlier.owners(name)), set[Unit](), set[Unit]()
        for key, found in self._earlier.inputs.items():
            if (key.weight, key.leaf) in owners:
                old, new = totals(self._earlier.inputs, key), totals(seal.inputs, key)
                for unit in units:
                    if unit.weight == key.weight and found[0].part in (None, unit.part) and old is not None:
                        equal = new is not None and len(new) == len(old) and new[unit.slot] == old[unit.slot]
                        (same if equal else other).add(unit)
        return same - other

    def _written(self) -> set[Unit]:
        inputs = self._found.keys() - self._earlier.products
        return {unit for name in inputs for unit in self._earlier.units(name, self._found[name].differs)}

    def _made_anew(self, seal: Seal) -> set[Unit]:
        """The units whose outputs are not the earlier ones."""
        units: set[Unit] = set()
        for name, old in self._earlier.outputs.items():
            new = seal.outputs.get(name)
            if not seal.outputs:  # The step changed nothing, so its outputs are what it was given.
                units |= self._earlier.units(name, self._found[name].differs)
            elif new is None or (new.grid, new.dtype) != (old.grid, old.dtype):
                units |= self._earlier.units(name)
            else:
                units |= self._earlier.units(name, new.sums != old.sums)
        return units

    def _merged(self, key: InputKey, found: tuple[Input, ...], kept: frozenset[Unit]) -> Iterator[Input]:
        """The earlier input stands for a unit that was left out. So does the new one, which a trainer may have sent."""
        parts = range(len(self._earlier.weights[key.weight].labels) or 1)
        for new, old in zip(found, self._earlier.inputs[key], strict=True):
            covered = parts if new.part is None else (new.part,)
            slots = [all(Unit(key.weight, part, slot) in kept for part in covered) for slot in range(len(new.sums))]
            is_kept = np.array(slots)[:, None]
            flaws = [
                np.zeros((len(slots), 2), np.bool_) if one.non_finite is None else one.non_finite for one in (old, new)
            ]
            non_finite = np.where(is_kept, *flaws)
            yield replace(
                new,
                sums=np.where(is_kept, old.sums, new.sums),
                alternatives=new.sums.sum(axis=1, dtype=np.uint64) if any(slots) else None,
                non_finite=non_finite if non_finite.any() else None,
            )

    def _faults_of_written(self, seal: Seal) -> Iterator[Fault]:
        earlier = self._earlier
        if seal.inputs.keys() != earlier.inputs.keys() or seal.forms != earlier.forms:
            return  # The weights arrived in another form, such as the kernel's.
        same_input = agree(seal.inputs, earlier.inputs)
        large = {own.name for weight in earlier.weights for own in weight.tensors.values() if own.tensor.is_meta}
        for name in sorted(earlier.changed & earlier.outputs.keys()):
            new, old = seal.outputs.get(name), earlier.outputs[name]
            if name not in seal.changed and (same_input or (name in large and not earlier.plain)):
                yield Fault(Cause.NOT_POST_PROCESSED, SKIPPED, name, earlier.units(name))
            elif same_input and new and not (new.same(old) or seal.faults or (seal.plain and new.grid != old.grid)):
                differs = new.sums != old.sums if new.grid == old.grid else None
                yield Fault(Cause.CHANGED, UNSTEADY, name, earlier.units(name, differs))
        for name in sorted(earlier.products & earlier.outputs.keys() & seal.outputs.keys()):
            if seal.outputs[name].same(earlier.outputs[name]) and self._is_left_behind(seal, name):
                yield Fault(Cause.NOT_POST_PROCESSED, SKIPPED, name, earlier.units(name))

    def _is_left_behind(self, seal: Seal, product: str) -> bool:
        """Whether a product is too large to be a constant, and all that it can have been made from is new."""
        owners = {at for at, _ in seal.owners(product)}
        large = {
            (at, leaf): local.tensor.nbytes
            for at in owners
            for leaf, local in seal.weights[at].tensors.items()
            if local.tensor.is_meta
        }
        if not large or seal.outputs[product].bytes * CONSTANT_SHARE < max(large.values()):
            return False
        keys = [key for key in seal.inputs if (key.weight, key.leaf) in large]
        return all((seal.inputs[key][0].sums != self._earlier.inputs[key][0].sums).mean() > 0.5 for key in keys)


def _has_old_unit(now: Probe, output: Output) -> bool:
    """By the probes. A few that are as they were tell nothing, since requantising leaves some blocks alone."""
    grid, then, count = output.grid, output.probe, len(now)
    if now.shape != then.shape:
        return False
    if grid.stacked or (output.turned and grid.parts):
        return b"\1" * min(RUN, count) in (now == then).all(axis=1).tobytes()
    parts = [slice(-(-start * count // grid.rows), stop * count // grid.rows) for _, start, stop in grid.parts]
    return any(are_equal(now[part], then[part]) for part in parts or [slice(None)])


def _as_before(entry: LiveTensor, earlier: Seal, name: str) -> LiveTensor:
    """Before an update, engines give a packed tensor its checkpoint's shape again, and leave its bytes as they are."""
    tensor, output = entry.tensor, earlier.outputs[name]
    if tensor.nbytes != output.bytes or output.fits(tensor) or not (tensor.dim() and tensor.is_contiguous()):
        return entry
    return replace(entry, tensor=tensor.detach().flatten().view(output.dtype).view(output.shape))


def without_proof(seal: Seal, live: Mapping[str, LiveTensor], hints: Hints) -> Seal:
    """A provisional seal whose outputs were overwritten proves nothing, and still tells that a step is due."""
    readings = read(seal.outputs, live, hints)
    if all(reading.same for reading in readings.values()):
        return seal
    outputs = outputs_of({name: live[name] for name in readings if name in live}, hints)
    weights = [without_memory(weight) for weight in seal.weights]
    return replace(seal, inputs={}, weights=weights, outputs=outputs, faults=(), derived={})
