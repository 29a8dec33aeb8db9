"""Surveys a module through its seal: the inputs stand for the weights, and the live bytes must equal the outputs."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from weighbridge.checker.fingerprint.finite import has_non_finite, limit_of
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.model.seal.held import own_tensors
from weighbridge.checker.model.seal.inputs import SMALL_BYTES
from weighbridge.checker.model.seal.outputs import Reading
from weighbridge.checker.model.seal.record import MISPROCESSED, SEALS, Fault, InputKey, Seal, seal_of
from weighbridge.checker.model.slices import FLOATS, Slice, dtype_name
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import LiveTensor
from weighbridge.checker.model.weights import SHUFFLED, LiveWeight, StoredLayout, Unmappable
from weighbridge.checker.report import Cause, Holding
from weighbridge.checker.verify.surveying.builder import SurveyBuilder
from weighbridge.checker.verify.surveying.finite import NOT_FINITE, non_finite_entries
from weighbridge.checker.verify.surveying.lookup import NameLookup
from weighbridge.checker.verify.surveying.matching.entries import entries_for, fitted, layout_in
from weighbridge.checker.verify.surveying.matching.matcher import Matcher
from weighbridge.checker.verify.surveying.matching.rewritten import as_it_arrived
from weighbridge.checker.verify.surveying.matching.scales import SCALES
from weighbridge.checker.verify.surveying.result import MOVED_EXPERTS, Basis

_HIDDEN = "it held a NaN or an infinity before post-processing"


@dataclass(slots=True)
class _Sealed:
    """A module with a seal, as it is now."""

    seal: Seal
    prefix: str
    readings: dict[str, Reading]
    entries: dict[str, LiveTensor]
    """The inventory's, for the outputs that are still there."""
    skipped: set[str]


@dataclass(slots=True)
class _Plan:
    """One recorded weight, as the reference stores it."""

    weight: LiveWeight
    layout: StoredLayout
    slices: dict[str, list[Slice]]


class SealedModules:
    """Reads all of a model's sealed modules in one pass, and then surveys each."""

    def __init__(
        self,
        builder: SurveyBuilder,
        walk: Inventory,
        lookup: NameLookup,
        matcher: Matcher,
        modules: Iterable[tuple[str, nn.Module]],
        *,
        scan: bool,
    ) -> None:
        """`scan`: the reference cannot vouch that the weights are finite."""
        self._scan = scan
        self._builder, self._walk, self._lookup, self._matcher = builder, walk, lookup, matcher
        self.taken: set[int] = set()
        """The ids of the inventory's entries that have been dealt with."""
        self.width = 1
        batch = Batch()
        found = ((prefix, module, seal_of(module)) for prefix, module in modules) if SEALS else ()
        self._modules = {
            prefix: self._begin(prefix, module, seal, batch) for prefix, module, seal in found if seal is not None
        }
        collected = batch.collect()
        for sealed in self._modules.values():
            for reading in sealed.readings.values():
                reading.finish(collected)

    def _begin(self, prefix: str, module: nn.Module, seal: Seal, batch: Batch) -> _Sealed:
        walk, model = self._walk, self._builder.model
        sealed, unlisted = _Sealed(seal, prefix, {}, {}, set()), None
        for name, output in seal.outputs.items():
            key = model, prefix + name
            if entry := walk.by_name.get(key) or walk.left_out.get(key):
                sealed.entries[name] = entry
                if entry.excluded:
                    sealed.skipped.update([name] if entry.excluded.startswith("skipped") else ())
                    continue
            else:  # The inventory lists a helper object under the first module that reaches it.
                unlisted = own_tensors(module, model, prefix) if unlisted is None else unlisted
                entry = unlisted.get(name)
            # Kernels keep scales of one byte under an FP8 dtype that is not theirs.
            scan = self._scan and name in seal.forms and not ("scale" in name and output.dtype.itemsize == 1)
            may_be_infinite = name in seal.buffers or output.shape.numel() == 1
            limit = limit_of(output.dtype, only_nan=may_be_infinite) if scan else 0
            sealed.readings[name] = Reading.begin(output, entry, walk.hints, batch, limit)
        return sealed

    def layout_of(self, prefix: str) -> str | None:
        """What the module's seal shows of its kernel layout, whatever its flags say. None if it shows nothing."""
        seal = self._modules[prefix].seal if prefix in self._modules else None
        if seal is not None and not seal.plain:
            return SHUFFLED
        return None if seal is None or seal.changed or seal.provisional else ""

    def is_silent(self, prefix: str) -> bool:
        """Whether `survey` has nothing to do for the module."""
        seal = self._modules[prefix].seal if prefix in self._modules else None
        return seal is None or not (seal.outputs or seal.faults or seal.changed or seal.products)

    def are_as_before(self, layouts: Mapping[str, str | None]) -> bool:
        """For modules that were silent, and of which `layout_of` said this."""
        prefixes = layouts.keys() & self._modules.keys() | {
            prefix for prefix, one in layouts.items() if one is not None
        }
        return all(self.is_silent(prefix) and self.layout_of(prefix) == layouts[prefix] for prefix in prefixes)

    def survey(self, prefix: str) -> Collection[str]:
        """Returns the attributes that it has dealt with. The rest are to be compared as they are."""
        sealed = self._modules.get(prefix)
        if sealed is None:
            return ()
        seal, readings = sealed.seal, sealed.readings
        wrong = {name: reading for name, reading in readings.items() if not reading.same}
        # A draft model is given the target's embedding and head in place of its own.
        borrowed = any(reading.entry and reading.entry.model != self._builder.model for reading in wrong.values())
        if wrong and (seal.provisional or borrowed):
            return ()
        faults = [_diagnose(seal, name, reading) for name, reading in wrong.items()]
        rewritten = {fault.attribute for fault in faults if fault.cause is Cause.NOT_POST_PROCESSED} - seal.products
        read = all(name in readings or name in sealed.skipped for name in seal.changed & seal.outputs.keys())
        usable = read and seal.holds_its_weights and (seal.changed or not rewritten)
        plans = self._plans(seal) if usable else None
        if plans is None:
            return self._leave_to_direct(sealed, faults, rewritten)

        faults += [
            Fault(Cause.NON_FINITE, NOT_FINITE, name, seal.units(name, reading.non_finite))
            for name, reading in readings.items()
            if reading.same and reading.non_finite is not None
        ]
        faults = [*seal.faults, *faults]
        self._report(sealed, faults)
        if any(fault.cause in MISPROCESSED for fault in faults):
            for plan in plans:
                reason = "its module was not post-processed exactly once"
                self._matcher.settle(plan.weight, plan.layout, plan.slices, Basis.UNSETTLED, reason)
        else:
            self._add(sealed, plans)
        self._count(sealed, readings)
        return seal.outputs.keys()

    def _leave_to_direct(self, sealed: _Sealed, faults: list[Fault], rewritten: set[str]) -> Collection[str]:
        """The step changed none of the weights, or the reference has them in another form than the step got."""
        seal = sealed.seal
        # Weights that arrive in the kernel's layout have other forms than those that the step is given.
        live = {name: one.entry.tensor for name, one in sealed.readings.items() if one.entry and name in seal.changed}
        is_raw = bool(live) and all((one.dtype, one.shape) == seal.forms[name] for name, one in live.items())
        if (is_raw and not seal.plain) or not (rewritten or (seal.updated and seal.changed)):
            self._report(sealed, [*seal.faults, *(f for f in faults if seal.changed or f.attribute in seal.products)])
        else:
            self._report(sealed, [fault for fault in seal.faults if not faults])
        # A scale that the step made is needed to decode the weight.
        made = [name for name in seal.products & sealed.readings.keys() if not name.endswith(SCALES)]
        for name in made if rewritten or (faults and seal.updated) else ():
            size, reason = seal.outputs[name].bytes, "post-processing made it from weights that have been written since"
            if size > SMALL_BYTES and rewritten and sealed.readings[name].same:
                self._report(sealed, [Fault(Cause.NOT_POST_PROCESSED, reason, name, seal.units(min(rewritten)))])
            else:
                self._builder.leave_unmapped(sealed.prefix + name, reason, size)
        self._count(sealed, {name: sealed.readings[name] for name in made})
        return made

    def _plans(self, seal: Seal) -> list[_Plan] | None:
        try:
            return [
                self._plan(seal, at, weight)
                for at, recorded in enumerate(seal.weights)
                for weight in fitted(self._lookup, recorded, self._walk.hints.placement)
                if weight.tensors
            ]
        except Unmappable:
            return None

    def _plan(self, seal: Seal, at: int, weight: LiveWeight) -> _Plan:
        """Raises Unmappable unless the reference has the weight in the very form that the step got."""
        lookup, layout = self._lookup, layout_in(self._lookup, weight)
        if layout is None or (lookup.catalogue is None and (weight.doubt or layout.doubt)):
            raise Unmappable("it has no name in the reference")
        # An engine that quantises as it loads makes room for the scales beforehand.
        unquantised = dtype_name(weight.tensors[weight.main_leaf].tensor) in FLOATS and "weight" in weight.tensors
        plan = _Plan(weight, layout, {})
        for leaf, local in weight.tensors.items():
            is_spare = leaf in weight.optional or (unquantised and "scale" in leaf)
            if is_spare and not lookup.stored(layout.parts[0].name_of(leaf)):
                continue
            slices = self._matcher.slices(weight, layout, leaf, local)
            if slices is None:
                raise Unmappable("it is not in the reference")
            plan.slices[leaf] = [_recorded(seal, InputKey.of(at, leaf, local.tensor, one), one) for one in slices]
        lacking = (leaf for leaf in SCALES if "weight" in weight.tensors and leaf not in weight.tensors)
        if any(lookup.stored(layout.parts[0].name_of(leaf)) for leaf in lacking):
            raise Unmappable("the reference is quantised")
        return plan

    def _add(self, sealed: _Sealed, plans: list[_Plan]) -> None:
        for plan in plans:
            weight = plan.weight
            self.width = max(self.width, weight.width)
            unread = {leaf for leaf in plan.slices if self._is_skipped(sealed, weight.tensors[leaf].name)}
            self._matcher.settle(weight, plan.layout, unread, Basis.SKIPPED)
            for leaf in plan.slices.keys() - unread:
                root, name = self._walk.models[self._builder.model], sealed.prefix + weight.tensors[leaf].name
                for piece in plan.slices[leaf]:
                    if self._scan and piece.non_finite is not None:
                        in_buffer = weight.tensors[leaf].name in sealed.seal.buffers
                        names = non_finite_entries(piece, piece.non_finite, in_buffer=in_buffer)
                        self._report_hidden(names, piece.spec.bytes, sealed.seal.doubt)
                    if weight.rewrite and (arrived := as_it_arrived(root, name, piece)):
                        self._builder.add_slice(arrived, sealed.seal.doubt)
                    else:
                        self._builder.add_slice(piece, weight.doubt or plan.layout.doubt or sealed.seal.doubt)

    def _report_hidden(self, names: Iterable[str], size: int, doubt: str) -> None:
        """Entries that were not finite before the step, unless its outputs have shown that."""
        builder = self._builder
        shown = {(one.model, one.tensor) for one in builder.report.findings if one.cause is Cause.NON_FINITE}
        for name in names:
            if doubt:  # The step may have been given packed bytes, which only look like a NaN.
                builder.leave_unmapped(name, f"{_HIDDEN}, but {doubt}", size)
            elif (builder.model, name) not in shown:
                builder.find(name, Cause.NON_FINITE, _HIDDEN)

    def _is_skipped(self, sealed: _Sealed, name: str) -> bool:
        """A tensor that the step removed lives on in what it made."""
        return name in sealed.skipped or (name not in sealed.seal.outputs and bool(sealed.skipped))

    def _count(self, sealed: _Sealed, readings: Mapping[str, Reading]) -> None:
        builder = self._builder
        for name, reading in readings.items():
            self.taken.update([id(sealed.entries[name])] if name in sealed.entries else ())
            if reading.entry is not None:
                builder.count(reading.entry.tensor, sealed=True)
            if reading.output.experts and reading.sums is not None and self._walk.hints.expert_maps:
                self._leave_to_other_ranks(sealed, name, reading)

    def _leave_to_other_ranks(self, sealed: _Sealed, name: str, reading: Reading) -> None:
        """An expert that a load balancer brought here is in the seal of the rank that it came from."""
        report, output = self._builder.report, reading.output
        assert reading.sums is not None
        place = self._builder.model, sealed.prefix + name, sealed.seal.weights[0].shard[0]
        report.evidence.held.append(Holding(*place, output.experts, _digests(output.sums)))
        if slots := [slot for slot, expert in enumerate(reading.experts) if expert not in output.experts]:
            experts = tuple(reading.experts[slot] for slot in slots)
            report.evidence.arrived.append(Holding(*place, experts, _digests(reading.sums[slots])))
        if gone := tuple(sorted(set(output.experts) - set(reading.experts))):
            report.evidence.departed.append(Holding(*place, gone, ()))
        if reading.moved and MOVED_EXPERTS not in report.inconclusive_reasons:
            report.inconclusive_reasons.append(MOVED_EXPERTS)

    def _report(self, sealed: _Sealed, faults: list[Fault]) -> None:
        for fault in faults:
            live = sealed.prefix + fault.attribute
            for name in dict.fromkeys(self._names(sealed.seal, fault)) or (live,):
                self._builder.find(name, fault.cause, fault.detail if name == live else f"{fault.detail} (in {live})")

    def _names(self, seal: Seal, fault: Fault) -> Iterator[str]:
        """The reference's names for what is wrong."""
        leaves = dict(seal.owners(fault.attribute))
        for unit in sorted(fault.units):
            weight = seal.weights[unit.weight]
            layout = layout_in(self._lookup, weight) or weight.layouts[0]
            for part in [layout.parts[unit.part]] if len(layout.parts) == len(weight.labels) else layout.parts:
                for leaf in (leaves.get(unit.weight, weight.main_leaf), weight.main_leaf):
                    try:
                        entries = entries_for(self._lookup, weight, part, leaf)
                    except Unmappable:
                        continue
                    if entries:
                        yield entries[0][min(unit.slot, len(entries[0]) - 1)]
                        break


def _recorded(seal: Seal, key: InputKey, piece: Slice) -> Slice:
    """The slice with its sums from the seal. One of a small tensor can be read from the seal's copy."""
    for found in () if piece.narrow else seal.inputs.get(key, ()):
        if piece.band_rows % found.band_rows == 0:
            sums = found.in_bands_of(piece.band_rows, piece.box[0])
            return replace(piece, sums=sums, alternatives=found.alternatives, non_finite=found.non_finite)
    if piece.view.is_meta:
        raise Unmappable("the seal has no fingerprint of it in the reference's form")
    return piece


def _diagnose(seal: Seal, name: str, reading: Reading) -> Fault:
    differs, units = reading.differs, seal.units(name, reading.differs)
    if reading.entry is None:
        return Fault(Cause.MISSING, "post-processing made it, and it is gone", name, units)
    if differs is not None and reading.sums is not None and not reading.moved and not reading.sums[differs].any():
        return Fault(Cause.ZEROED, "it holds zeros where post-processing left weights", name, units)
    if differs is not None and reading.entry.tensor.element_size() > 1 and has_non_finite(reading.entry.tensor):
        return Fault(Cause.NON_FINITE, NOT_FINITE, name, units)
    if differs is not None and reading.sums is not None and reading.output.experts:
        holders = dict(zip(_digests(reading.output.sums), reading.output.experts, strict=True))
        now = zip(reading.experts, _digests(reading.sums), strict=True)
        wrong = {reading.output.experts[slot] for slot in np.flatnonzero(differs.any(axis=1))}
        if others := [holders[digest] for expert, digest in now if expert in wrong and digest in holders]:
            return Fault(Cause.SWAPPED, f"it holds what belongs to expert {others[0]}", name, units)
    # A load writes whole parts, and damage seldom does.
    most = 0 if differs is None else int(differs.sum(axis=1).max())
    whole = differs is None or most == differs.shape[1] > 1
    if whole or (seal.updated and (most > 1 or differs is None or differs.shape[1] == 1)):
        detail = "it was written after the engine's post-processing, which has not run since"
        return Fault(Cause.NOT_POST_PROCESSED, detail, name, units)
    return Fault(Cause.CHANGED, "it has changed since the engine post-processed it", name, units)


def _digests(sums: np.ndarray) -> tuple[int, ...]:
    return tuple(sums.sum(axis=1, dtype=np.uint64).tolist())
