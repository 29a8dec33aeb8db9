"""Holds the live tensors against a snapshot, and writes the report."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from weighbridge.checker.formats import numbers
from weighbridge.checker.merge import unknown_experts_reason, unmatched_reason
from weighbridge.checker.model.copies import Copies
from weighbridge.checker.model.experts import ELSEWHERE
from weighbridge.checker.model.scales import scale_faults
from weighbridge.checker.model.seal.derived import fault_of_derived
from weighbridge.checker.model.seal.record import MISPROCESSED, seal_of
from weighbridge.checker.model.walk.inventory import Inventory, describe_holes, outside
from weighbridge.checker.model.walk.search import Key, Kind
from weighbridge.checker.model.weights import Unmappable
from weighbridge.checker.names import Patterns
from weighbridge.checker.pauses import paced
from weighbridge.checker.report import Cause, Finding, Holding, Report, Severity, Unchecked
from weighbridge.checker.report.grouping import SEVERITY_ORDER
from weighbridge.checker.snapshots import diagnose, reencoding
from weighbridge.checker.snapshots.expectation import Expectation
from weighbridge.checker.snapshots.pairing import Pair, finding, pair_up
from weighbridge.checker.snapshots.snapshot import Encoding, Snapshot, place_of

MAX_CHANGES = 5_000
"""Digests sent for finding swaps between ranks. Beyond them a swap is still a fault, and is called `changed`."""

_NEVER_ROUNDING = (Cause.NEVER_WRITTEN, Cause.NON_FINITE, Cause.ZEROED, Cause.SWAPPED, Cause.TRANSPOSED)


class Comparison:
    """One compare. `report` is its result, and `pairs` what it read."""

    def __init__(
        self,
        snapshot: Snapshot,
        walk: Inventory,
        *,
        skip: Patterns | None = None,
        models: Collection[str] | None = None,
        expect_changed: Patterns | None = None,
        allow_quant_error: bool = False,
        partial: bool = False,
        brief: bool = False,
    ) -> None:
        """`brief`: the caller does not need a pair for each tensor that is unchanged."""
        self._snapshot, self._walk, self._allow_rounding = snapshot, walk, allow_quant_error
        skip = skip or Patterns()
        pairing = pair_up(snapshot, walk, skip, models, brief=brief and not expect_changed)
        self.pairs, self._structural = pairing.pairs, pairing.findings
        self._expected = Expectation(expect_changed or Patterns(), self.pairs)
        self._copies = Copies(walk)
        self._followers = self._find_followers()
        self._diagnoser = diagnose.Diagnoser(self.pairs.values(), snapshot.copies)
        self._findings: defaultdict[Key, list[Finding]] = defaultdict(list)
        self._rounded: dict[Key, float] = {}
        """The largest error of each weight that was accepted as rounding."""
        self.report = report = Report(unchecked=walk.unchecked + pairing.unchecked)
        report.tensors_checked, report.bytes_checked = len(pairing.settled), pairing.settled_bytes

        judged: set[Key] = set()
        for pair in paced(self.pairs.values()):
            if pair.record.encoding and pair.key == pair.record.key:
                judged.update(self._judge_weight(pair, pair.record.encoding))
        for pair in paced(self.pairs.values()):
            if pair.key not in judged:
                self._judge(pair)
            self._judge_place(pair)
            if pair.tensor.numel():
                report.tensors_checked += 1
                report.bytes_checked += pair.tensor.nbytes

        self._judge_followers()
        self._judge_scales()

        report.findings = [*self._structural.values(), *(one for found in self._findings.values() for one in found)]
        report.findings.sort(key=lambda one: SEVERITY_ORDER[one.severity])
        report.inconclusive_reasons += describe_holes(outside(snapshot.holes, skip, models) | walk.holes)
        if not report.bytes_checked:
            report.inconclusive_reasons.append("nothing was checked")
        if opaque := [key[1] for key in snapshot.opaque if key in self.pairs or key in pairing.settled]:
            more = f" and {len(opaque) - 1} more" if len(opaque) > 1 else ""
            report.notes.append(f"compared by bytes alone, as the layout is unknown or shuffled: {opaque[0]}{more}")
        self._leave_questions(partial)

    def _add(self, found: Finding) -> None:
        pair = self.pairs.get((found.model, found.tensor))
        seal = seal_of(pair.entry.module) if pair and found.cause in (Cause.CHANGED, Cause.SCALE_CHANGED) else None
        for fault in seal.faults if seal and found.severity is Severity.ERROR else ():
            if fault.cause in MISPROCESSED:
                found = replace(found, cause=fault.cause, detail=fault.detail)
        self._findings[found.model, found.tensor].append(found)

    def _find_followers(self) -> list[Pair]:
        """The copies and derived tensors whose sources may change. They then must, and are held against those."""
        may, followers = self._expected.may, []
        for pair in self.pairs.values() if may else ():
            rule = pair.entry.derived if pair.record.kind is not Kind.PARAMETER else None
            sources = [source.key for source in self._copies.sources(pair.entry)]
            if rule and rule.recipe:
                sources = [(pair.key[0], pair.entry.prefix + rule.source)]
            if may.intersection(sources):
                followers.append(pair)
        may.update(pair.key for pair in followers)
        return followers

    def _judge_followers(self) -> None:
        for pair in paced(self._followers):
            if self._has_error(pair.key):
                continue
            if rule := pair.entry.derived:
                source = pair.entry.prefix + rule.source
                with suppress(Unmappable):
                    if fault := fault_of_derived(pair.entry, source)[0]:
                        self._add(finding(pair.key, *fault, other=source))
            elif stale := self._copies.fault(pair.entry):
                self._add(finding(pair.key, *stale[:2], other=stale[2].name))

    def _judge_scales(self) -> None:
        """A Python number beside a scale can change while the tensor does not, so those are always looked at."""
        pairs = [pair for pair in self.pairs.values() if "scale" in pair.key[1]]
        known = {pair.entry.key: pair.sums for pair in pairs if pair.sums is not None}
        entries = (pair.entry for pair in pairs if not pair.same or pair.tensor.numel() == 1)
        for entry, cause, detail in scale_faults(entries, self._walk, known):
            if not self._has_error(entry.key):
                self._add(finding(entry.key, cause, detail))

    def _has_error(self, key: Key) -> bool:
        found = (*self._findings.get(key, ()), self._structural.get(key))
        return any(one and one.severity is Severity.ERROR for one in found)

    def _judge(self, pair: Pair) -> None:
        """A tensor on its own, by its bytes."""
        if pair.sums is None:
            self._add(diagnose.mismatch(pair))
        elif pair.key in self._expected.may:
            if pair.same and not self._arrivals(pair) and pair.key in self._expected.must:
                self._add(finding(pair.key, Cause.STALE, "it was expected to change, and has not"))
            elif not self._judge_update(pair) and pair.key in self._expected.must:
                self._note_stale_parts(pair)
        elif pair.differs is not None:
            self._add(self._allow_for_origin(pair, self._diagnoser.diagnose(pair, pair.differs)))

    def _allow_for_origin(self, pair: Pair, found: Finding) -> Finding:
        """A tensor derived from a weight that was quantised again differs by that weight's rounding."""
        origin = pair.origin(scales=True)
        if found.cause is not Cause.CHANGED:
            return found
        if origin and self._was_derived_anew(pair, origin):
            detail = f"it was derived anew from {origin[1]}, on the other side of the engine's requantisation"
            return replace(found, cause=Cause.REENCODED, severity=Severity.NOTE, detail=detail)
        if origin is None and pair.record.kind is not Kind.PARAMETER and pair.entry.module is not None:
            return replace(found, detail=f"{found.detail}; if forward passes write to it, declare it as scratch")
        if origin is None or origin not in self._rounded or found.max_error is None:
            return found
        if pair.origin() and pair.record.dtype in numbers.WIDE_FLOATS:
            old = self._snapshot.copies[pair.record.key]
            if not reencoding.within(old, pair.tensor, self._rounded[origin]):
                return found
            detail = f"it differs only by the rounding of {origin[1]}"
            return replace(found, cause=Cause.REENCODED, severity=Severity.NOTE, detail=detail)
        reason = f"it is quantised from {origin[1]}, which was rounded anew"
        self.report.unchecked.append(Unchecked(pair.key[1], reason, pair.tensor.nbytes, pair.key[0]))
        return replace(found, severity=Severity.WARNING, detail=f"{reason}, so its bytes say nothing")

    def _was_derived_anew(self, pair: Pair, origin: Key) -> bool:
        source, rule = self.pairs.get(origin), pair.entry.derived
        weight = self._walk.weight_of(source.entry) if source and source.same else None
        seal = seal_of(source.entry.module) if source else None
        if not (weight and rule and rule.recipe and (weight.requantised or (seal and seal.changed))):
            return False
        try:
            return fault_of_derived(pair.entry, origin[1], exact=True)[0] is None
        except Unmappable:
            return False

    def _judge_update(self, pair: Pair) -> bool:
        """For a tensor that may change: finds what no update does, and says whether there was any."""
        if pair.sums is None:
            return False
        bands = np.zeros(pair.sums.shape, np.bool_) if pair.differs is None else pair.differs.copy()
        bands[self._arrivals(pair)] = True
        found = self._diagnoser.diagnose(pair, bands, meant=True) if bands.any() else None
        if found is None or found.cause is Cause.CHANGED:
            return False
        self._add(found)
        return True

    def _note_stale_parts(self, pair: Pair) -> None:
        # An expert that got no tokens, or a projection that no adapter covers, honestly stays as it was.
        if pair.differs is None:
            return
        grid = pair.record.grid
        rows = grid.rows_of(pair.differs)
        rows[self._arrivals(pair)] = True
        idle = np.flatnonzero(~rows.any(axis=1)).tolist()
        parts = [
            name for name, start, stop in grid.parts if name not in ("", "padding") and not rows[:, start:stop].any()
        ]
        if parts or pair.routed(idle):
            detail = "part of it has not changed"
            self._add(
                finding(pair.key, Cause.STALE, detail, Severity.WARNING, parts=tuple(parts), experts=pair.routed(idle))
            )

    def _judge_weight(self, codes: Pair, encoding: Encoding) -> list[Key]:
        """A quantised weight with its scales. Returns the tensors that need no judgement of their own."""
        keys = [(codes.key[0], name) for name in encoding.members]
        members = [self.pairs[key] for key in keys if key in self.pairs]
        if any(key not in self.pairs and key not in self._structural for key in keys):
            return []  # A scale was skipped.
        must, may = codes.key in self._expected.must, any(key in self._expected.may for key in keys)
        self._expected.may.update(keys if may else ())
        if len(members) == len(keys) and all(pair.same for pair in members):
            if encoding.defect:
                self._add(finding(keys[1], Cause.CHANGED, f"{encoding.defect}, as they did at the snapshot"))
            if not must or self._arrivals(codes):
                return []
            self._add(finding(codes.key, Cause.STALE, "it was expected to change, and has not"))
            return keys

        live = reencoding.decode(codes, encoding, self._walk)
        if live and live.defect:
            return self._judge_defect(members, live)
        if live and not live.changed:
            self._accept(codes, keys, live, f"it holds the same values in other bytes ({live.weight.name})")
            return keys
        if may:
            faults = [self._judge_update(pair) for pair in members]
            if must and not any(faults) and codes.same and not self._arrivals(codes):
                # Only an update that multiplies whole blocks by a factor honestly leaves every code as it was.
                self._add(
                    finding(codes.key, Cause.STALE, "its scales changed, and its codes did not", Severity.WARNING)
                )
            elif must and not any(faults):
                self._note_stale_parts(codes)
            return [pair.key for pair in members if pair.sums is not None]
        old = reencoding.kept_weight(codes, encoding, self._snapshot.copies)
        if not live or not old:
            return []

        found = [self._diagnoser.diagnose(pair, pair.differs) for pair in members if pair.differs is not None]
        measured = reencoding.measure(codes, old, live)
        errors: dict[str, Any] = {"max_error": measured.max_error, "mean_error": measured.mean_error}
        errors["relative_error"] = measured.relative_error
        if not self._allow_rounding or any(one.cause in _NEVER_ROUNDING for one in found):
            for one in found:
                self._add(one if one.max_error is None else replace(one, **errors))
            return [pair.key for pair in members if pair.sums is not None]
        if measured.cause is None:
            self._rounded[codes.key] = measured.max_error
            self._accept(codes, keys, live, measured.detail, **errors)
        else:
            first = found[0] if found else finding(codes.key, measured.cause, "")
            experts = codes.routed(measured.matrices) or first.experts
            self._add(
                replace(
                    first, cause=measured.cause, detail=measured.detail, experts=experts, share=measured.share, **errors
                )
            )
        return keys

    def _judge_defect(self, members: list[Pair], live: reencoding.Decoded) -> list[Key]:
        """Whatever the values are, and whatever was meant to change, the encoding is broken."""
        for pair in members:
            self._judge(pair)
        scale = live.members[1]
        found = [one for one in self._findings.pop(scale, []) if one.cause is not Cause.STALE]
        found = found or [finding(scale, Cause.CHANGED, "")]
        self._findings[scale] = [
            replace(one, detail=live.defect or "") if one.cause is Cause.CHANGED else one for one in found
        ]
        return [pair.key for pair in members]

    def _accept(self, codes: Pair, keys: list[Key], live: reencoding.Decoded, detail: str, **errors: float) -> None:
        """The values are right, so it is no fault that a scale now has another name, shape or dtype."""
        for key in (*keys, *live.members):
            if key in self._structural and self._structural[key].cause in (Cause.ADDED, Cause.MISSING):
                del self._structural[key]
                if self._walk.hints.graphs_captured and key in keys:
                    self._add(finding(key, Cause.STORAGE_MOVED, "it was replaced, and captured graphs still read it"))
        if codes.key in self._expected.must:
            self._add(finding(codes.key, Cause.STALE, "it was expected to change, and decodes to the same values"))
        else:
            self._add(finding(codes.key, Cause.REENCODED, detail, Severity.NOTE, **errors))

    def _judge_place(self, pair: Pair) -> None:
        record, live = pair.record, pair.entry.tensor
        if pair.padding_differs:
            detail = "its padding changed, which the model does not read"
            self._add(finding(pair.key, Cause.CHANGED, detail, Severity.WARNING, parts=("padding",)))
        grew = pair.tensor is not live
        if grew:
            reason = "the part by which it grew since the snapshot"
            self.report.unchecked.append(Unchecked(pair.key[1], reason, live.nbytes - pair.tensor.nbytes, pair.key[0]))
        place = place_of(pair.entry)
        if place == record.place or place is None or record.place is None:
            return
        # An engine grows or casts a table before it captures graphs, or captures them again.
        if grew or (record.casts and live.dtype in record.casts):
            return
        if self._has_error(pair.key):
            return
        if place[0] != record.place[0]:
            detail = f"it moved from {record.place[0]} to {place[0]}"
        elif place[1] != record.place[1]:
            detail = f"it moved from address {record.place[1]:#x} to {place[1]:#x}"
        else:
            detail = f"its strides were {record.place[2]}, and are {place[2]}"
        if pair.entry.is_workspace:
            detail += "; each load allocates this workspace anew, and captured graphs may hold the old address"
            self._add(finding(pair.key, Cause.STORAGE_MOVED, detail, Severity.WARNING))
        elif self._walk.hints.graphs_captured:
            self._add(finding(pair.key, Cause.STORAGE_MOVED, f"{detail}; captured graphs still read the old memory"))
        else:
            self._add(finding(pair.key, Cause.STORAGE_MOVED, detail, Severity.WARNING))

    @staticmethod
    def _arrivals(pair: Pair) -> list[int]:
        return [slot for slot, source in enumerate(pair.source or ()) if source == ELSEWHERE]

    def _leave_questions(self, partial: bool) -> None:
        """What only other ranks can answer goes to them, or makes the check inconclusive if there are none."""
        report, hints = self.report, self._walk.hints
        arrived = []
        for pair in self.pairs.values():
            if not pair.experts:
                continue
            shard = hints.placement.moe_tp_rank
            if partial and hints.expert_maps:
                digests = tuple(pair.record.sums.sum(axis=1, dtype=np.uint64).tolist())
                report.evidence.held.append(Holding(*pair.key, shard, pair.record.experts, digests))
            if (slots := self._arrivals(pair)) and pair.sums is not None and pair.key not in self._expected.may:
                digests = tuple(pair.sums[slots].sum(axis=1, dtype=np.uint64).tolist())
                arrived.append(Holding(*pair.key, shard, tuple(pair.experts[slot] for slot in slots), digests))
        if not partial:
            report.inconclusive_reasons += [unknown_experts_reason([one.tensor for one in arrived])] if arrived else []
            report.inconclusive_reasons += map(unmatched_reason, self._expected.unmatched)
            return
        report.evidence.arrived = arrived
        report.evidence.matched, report.evidence.unmatched = self._expected.matched, self._expected.unmatched
        for key, (_, changes) in self._diagnoser.changes.items():
            unexplained = any(one.cause in (Cause.CHANGED, Cause.SCALE_CHANGED) for one in self._findings.get(key, ()))
            if unexplained and len(report.evidence.changes) < MAX_CHANGES:
                report.evidence.changes += [change for _, change in changes]
