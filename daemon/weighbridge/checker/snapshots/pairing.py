"""Matches a snapshot's records with the live tensors, and reads those."""

import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from weighbridge.checker import formats
from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.model.bands import Mask, add_tensor, corner, has_grown, join
from weighbridge.checker.model.experts import ELSEWHERE, FIRST_SHARED, sources
from weighbridge.checker.model.walk.inventory import UNREADABLE, Inventory, size_of
from weighbridge.checker.model.walk.search import Key, Kind, LiveTensor
from weighbridge.checker.names import Patterns, layer_of
from weighbridge.checker.pauses import paced, pause_point
from weighbridge.checker.report import Cause, Finding, Severity, Unchecked
from weighbridge.checker.snapshots.in_place import InPlace
from weighbridge.checker.snapshots.snapshot import Record, Snapshot

_EXPERT = re.compile(r"(?:^|\.)experts\.(\d{1,6})\.")


def finding(key: Key, cause: Cause, detail: str, severity: Severity = Severity.ERROR, **place: Any) -> Finding:
    if not place.get("experts") and (named := _EXPERT.search(key[1])):
        place["experts"] = (int(named[1]),)
    return Finding(key[1], cause, severity, detail, key[0], layer=layer_of(key[1]), **place)


def shown(key: Key, beside: str) -> str:
    """A tensor's name, with its model if that is not the one under discussion."""
    return key[1] if key[0] == beside else f"{key[0]}:{key[1]}"


@dataclass(slots=True, eq=False)
class Pair:
    """A record, and the tensor that now has its name."""

    key: Key
    record: Record
    entry: LiveTensor
    tensor: torch.Tensor
    """Of a table that grew, the part that was there before."""
    sums: Sums | None = None
    """None when the shape or the dtype is another."""
    differs: Mask | None = None
    """(matrices, bands), without padding and experts from other ranks. None when nothing differs."""
    padding_differs: bool = False
    experts: tuple[int, ...] = ()
    source: list[int] | None = None
    """When experts have moved, the snapshot's slot for each slot."""

    @property
    def same(self) -> bool:
        return self.sums is not None and self.differs is None

    def before(self, matrix: int) -> int:
        return matrix if self.source is None else self.source[matrix]

    def origin(self, *, scales: bool = False) -> Key | None:
        """The weight from which this tensor is derived."""
        rule = self.entry.derived
        if rule is None or not (rule.reloaded or scales) or "." not in rule.source:
            return None
        return self.key[0], f"{self.key[1].removesuffix(self.entry.attribute)}{rule.source.rpartition('.')[0]}.weight"

    def routed(self, matrices: list[int]) -> tuple[int, ...]:
        """The logical experts in these slots."""
        found = {self.experts[matrix] for matrix in matrices} if self.experts else ()
        return tuple(sorted(expert for expert in found if expert < FIRST_SHARED))


@dataclass(slots=True)
class Pairing:
    pairs: dict[Key, Pair] = field(default_factory=dict)
    findings: dict[Key, Finding] = field(default_factory=dict)
    """Tensors that appeared, vanished or came apart."""
    unchecked: list[Unchecked] = field(default_factory=list)
    settled: set[Key] = field(default_factory=set)
    """Tensors that were read, are unchanged, and have no pair."""
    settled_bytes: int = 0


def pair_up(
    snapshot: Snapshot, walk: Inventory, skip: Patterns, models: Collection[str] | None, *, brief: bool = False
) -> Pairing:
    """`brief`: if nothing is wrong, the tensors that their bytes settle get no pair."""
    excused = _excused(snapshot, skip, models)
    in_place = InPlace(snapshot.jobs, walk, excused)
    settled = in_place.settled if brief else set()
    result = _match(snapshot, walk, excused, settled)
    moved = _read([pair for pair in result.pairs.values() if pair.key not in in_place], in_place)

    def weigh(pairing: Pairing) -> Pairing:
        for key, pair in paced(pairing.pairs.items()):
            _weigh(pair, moved[key] if key in moved else in_place.sums_of(key), walk)
        return pairing

    weigh(result)
    has_error = any(one.severity is Severity.ERROR for one in result.findings.values())
    if settled and (has_error or not in_place.is_unchanged or not all(pair.same for pair in result.pairs.values())):
        return weigh(_match(snapshot, walk, excused, set()))  # A diagnosis may involve any other tensor.
    result.settled, result.settled_bytes = settled, in_place.settled_bytes if settled else 0
    return result


def _match(snapshot: Snapshot, walk: Inventory, excused: Mapping[Key, str], settled: set[Key]) -> Pairing:
    result = Pairing()
    owners: dict[int, Record] = {}
    for key in paced(itertools.filterfalse(settled.__contains__, snapshot.records)):
        record, aside = snapshot.records[key], walk.left_out.get(key)
        if key in excused or (aside and not aside.excluded.startswith(UNREADABLE)):
            if aside is None:
                result.unchecked.append(Unchecked(record.name, excused[key], record.bytes, record.model))
            for model, alias in filter(walk.by_name.__contains__, record.aliases):
                reason = f"it was the same tensor as {record.name}, which is left out"
                result.unchecked.append(Unchecked(alias, reason, record.bytes, model))
            continue
        first: tuple[Key, LiveTensor] | None = None
        for name in (key, *record.aliases):
            entry = walk.by_name.get(name)
            if entry is None:
                _note_absence(result, name, walk)
            elif first is None or entry is not first[1]:
                result.pairs[name] = _pair(name, record, entry)
                if first:
                    result.findings[name] = _came_apart(name, first[0], entry)
                elif (owner := owners.setdefault(id(entry), record)) is not record and record.kind is Kind.PARAMETER:
                    other = shown(owner.key, name[0])
                    detail = f"it was a tensor of its own, and now shares memory with {other}"
                    result.findings[name] = finding(name, Cause.ALIAS_BROKEN, detail, other=other)
                first = first or (name, entry)
    for entry in () if snapshot.names.issuperset(walk.by_name) else paced(walk.entries):
        if snapshot.names.isdisjoint((entry.key, *entry.aliases)):
            _note_newcomer(result, entry, snapshot)
    return result


def _excused(reference: Snapshot, skip: Patterns, models: Collection[str] | None) -> dict[Key, str]:
    """The records that the caller leaves out. Their tensors may be gone, so the walk alone cannot say."""
    excused: dict[Key, str] = {}
    for key, record in paced(reference.records.items()) if skip or models is not None else ():
        if models is not None and record.model not in models:
            excused[key] = "its model was not selected"
        elif pattern := skip.match(*key):
            members = record.encoding.members if record.encoding else (record.name,)
            excused.update({(record.model, name): f"skipped: matches {pattern!r}" for name in members})
    return excused


def _note_absence(result: Pairing, key: Key, walk: Inventory) -> None:
    aside = walk.left_out.get(key)
    if aside is None:
        result.findings[key] = finding(key, Cause.MISSING, "it was in the snapshot, and is gone")
    elif aside.excluded.startswith(UNREADABLE):
        result.findings[key] = finding(
            key, Cause.MISSING, f"it can no longer be read: {aside.excluded.partition(': ')[2]}"
        )


def _came_apart(key: Key, first: Key, entry: LiveTensor) -> Finding:
    # An update to one of two parameters no longer reaches the other. A constant loses nothing by being held twice.
    severity = Severity.ERROR if entry.kind in (Kind.PARAMETER, Kind.BUFFER) else Severity.WARNING
    other = shown(first, key[0])
    return finding(key, Cause.ALIAS_BROKEN, f"it shared memory with {other}, and no longer does", severity, other=other)


def is_cache(newcomer: LiveTensor) -> bool:
    """Engines hang caches and tables on their modules as they go, and no loader adds one that `state_dict` omits."""
    is_unsaved = newcomer.kind in (Kind.ATTRIBUTE, Kind.NON_PERSISTENT) or (
        newcomer.kind is Kind.BUFFER and newcomer.is_table
    )
    return is_unsaved and newcomer.module is not None and not newcomer.in_adapter


def _note_newcomer(result: Pairing, entry: LiveTensor, snapshot: Snapshot) -> None:
    reason = snapshot.left_out.get(entry.key)
    if reason is None:
        severity = Severity.WARNING if is_cache(entry) else Severity.ERROR
        result.findings[entry.key] = finding(entry.key, Cause.ADDED, "it was not in the snapshot", severity)
    reason = f"left out of the snapshot ({reason})" if reason else "it appeared after the snapshot"
    result.unchecked.append(Unchecked(entry.name, reason, size_of(entry.tensor), entry.model))


def _pair(key: Key, record: Record, entry: LiveTensor) -> Pair:
    return Pair(key, record, entry, recorded_part(record, entry))


def recorded_part(record: Record, entry: LiveTensor) -> torch.Tensor:
    """The live tensor, less the part by which a table has grown. A weight that grows has the wrong shape."""
    if not has_grown(entry.tensor.shape, record.shape):
        return entry.tensor
    is_weight = (
        record.kind is Kind.PARAMETER
        or (record.kind is Kind.BUFFER and record.dtype in formats.CODE_DTYPES)
        or record.grid.experts
        or entry.in_adapter
        or entry.is_reloaded_copy
    )
    return entry.tensor if is_weight else corner(entry.tensor, record.shape)


def _read(moved: list[Pair], in_place: InPlace) -> dict[Key, Sums | None]:
    """Reads both in one pass. Returns the sums of the first, or None where the shape or the dtype is another."""
    batch = Batch()
    pause_point()
    rest = in_place.add_to(batch)
    places = {
        pair.key: add_tensor(batch, pair.record.grid, pair.tensor)
        if pair.tensor.dtype is pair.record.dtype and pair.tensor.shape == pair.record.shape
        else None
        for pair in moved
    }
    collected = batch.collect()
    in_place.finish(collected[rest])
    return {key: None if place is None else join(collected, place) for key, place in places.items()}


def _weigh(pair: Pair, sums: Sums | None, walk: Inventory) -> None:
    record, pair.sums = pair.record, sums
    if record.experts:
        now = walk.experts_of(pair.entry)
        pair.experts = now if len(now) == len(record.experts) else record.experts
        pair.source = None if pair.experts == record.experts else sources(record.experts, pair.experts)
    if sums is None or (pair.source is None and sums.tobytes() == record.sums.tobytes()):
        return
    differs = sums != (record.sums if pair.source is None else record.sums[pair.source])
    if pair.source is not None:
        differs[np.array(pair.source) == ELSEWHERE] = False
    padding = record.grid.padding_bands()
    if padding.any() and not walk.states_padding(pair.entry, record.grid.rows):
        padding &= ~record.sums.any(axis=0)  # Rows that held anything may have been weights.
    pair.padding_differs = bool(differs[:, padding].any())
    differs[:, padding] = False
    pair.differs = differs if differs.any() else None
