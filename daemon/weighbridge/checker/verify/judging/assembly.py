"""Puts the ranks' pieces together: do they tile each tensor, do copies agree, and what do they add up to?"""

import hashlib
from collections.abc import Mapping
from functools import cached_property, lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from weighbridge.checker.fingerprint import MASK
from weighbridge.checker.fingerprint.spec import Box
from weighbridge.checker.verify.surveying.result import Basis, SliceGroup, Survey


class RankSlice(NamedTuple):
    """One piece on one rank."""

    rank: int
    group: SliceGroup
    sum: int
    marks: np.ndarray
    """One for each of `group.bands`."""
    alternative: int | None = None


class Assembled(NamedTuple):
    """One entry as an engine holds it, over all ranks."""

    name: str
    group: SliceGroup
    """That of one of its pieces."""
    total: int
    """The sum over distinct boxes. It is the whole's fingerprint if the next three are true."""
    tiled: bool
    agreed: bool
    uniform: bool
    """Whether every piece has the same spec, basis and doubt."""
    start: int
    stop: int


def _edge_key(axis: str, position: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{axis}{position}".encode(), digest_size=8).digest())


@lru_cache(maxsize=16384)
def cover(box: Box) -> int:
    """A fingerprint of the cells in a box. Those of several boxes add up to another's only if they tile it.

    Areas would add up too when an overlap is as large as a gap.
    """
    top, bottom, left, right = box
    return (_edge_key("r", bottom) - _edge_key("r", top)) * (_edge_key("c", right) - _edge_key("c", left)) & MASK


def _run(start: int, stop: int) -> int:
    return _edge_key("i", stop) - _edge_key("i", start)


class Assembly:
    """Works on arrays: eight ranks of a large mixture of experts hold 700,000 pieces."""

    def __init__(self, surveys: Mapping[int, Survey]) -> None:
        self._groups = [(rank, group) for rank, survey in surveys.items() for group in survey.groups]
        self.held: list[Assembled] = []
        counts = np.array([len(group.names) for _, group in self._groups], np.int64)
        if not counts.sum():
            return
        self._sums = np.concatenate([survey.sums for survey in surveys.values()])
        self._marks = np.concatenate([survey.marks for survey in surveys.values()])
        self._group_of = np.repeat(np.arange(len(counts)), counts)
        self._first_piece = np.cumsum(counts) - counts
        self._assemble()

    @cached_property
    def has_alternatives(self) -> bool:
        return any(group.alternatives for _, group in self._groups)

    @cached_property
    def _first_mark(self) -> np.ndarray:
        return np.cumsum([0, *(len(group.names) * len(group.bands) for _, group in self._groups)])

    def _assemble(self) -> None:
        names: list[str] = []
        keys: list[int] = []
        tables: dict[tuple[str, str], dict[str, int]] = {}
        forms: dict[object, int] = {}
        facts: list[int] = []
        by_spec: dict[tuple[int, Basis, str], tuple[int, int]] = {}
        for _, group in self._groups:
            table = tables.get(role := (group.model, group.role)) or tables.setdefault(role, {})
            # An entry's key is the position of its first piece.
            keys += map(table.setdefault, group.names, count(len(names)))
            names += group.names
            spec = group.spec
            if (known := by_spec.get(key := (id(spec), group.basis, group.doubt))) is None:  # Layers share theirs.
                form = forms.setdefault((spec.dtype, spec.shape, spec.axes, *key[1:]), len(forms))
                known = by_spec[key] = cover(spec.box), form
            own, (whole, form) = cover(group.box), known
            if group.inner:
                own, whole = own * _run(*group.inner) & MASK, whole * _run(0, spec.shape[-2]) & MASK
            facts += own, whole, form
        covers, wholes, form_of = np.array(facts, np.uint64).reshape(-1, 3).T
        key_of = np.array(keys)
        self._order = np.lexsort((covers[self._group_of], key_of))
        key_of, group_of, sums = key_of[self._order], self._group_of[self._order], self._sums[self._order]

        new_entry = _changes(key_of)
        new_box = new_entry | _changes(covers[group_of])
        starts = np.flatnonzero(new_entry)
        totals = np.add.reduceat(sums * new_box, starts)
        tiled = np.add.reduceat(covers[group_of] * new_box, starts) == wholes[group_of[starts]]
        agreed = ~np.logical_or.reduceat(_changes(sums) & ~new_box, starts)
        uniform = ~np.logical_or.reduceat(_changes(form_of[group_of]) & ~new_entry, starts)
        self.held = list(
            map(
                Assembled,
                [names[first] for first in key_of[starts].tolist()],
                [self._groups[group][1] for group in group_of[starts].tolist()],
                *(column.tolist() for column in (totals, tiled, agreed, uniform, starts)),
                [*starts[1:].tolist(), len(names)],
            )
        )

    def shards(self, held: Assembled) -> list[RankSlice]:
        shards = []
        for piece in self._order[held.start : held.stop].tolist():
            at = self._group_of.item(piece)
            rank, group = self._groups[at]
            bands = len(group.bands)
            index = piece - self._first_piece.item(at)
            first, other = self._first_mark.item(at) + index * bands, group.alternatives[index : index + 1]
            shards.append(RankSlice(rank, group, self._sums.item(piece), self._marks[first : first + bands], *other))
        return shards


def _changes(values: np.ndarray) -> np.ndarray:
    return np.concatenate(([True], values[1:] != values[:-1]))
