"""Names the cause and the place of a difference. This runs only for tensors that differ."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from weighbridge.checker.fingerprint.finite import has_non_finite
from weighbridge.checker.fingerprint.tensors import Piece, band_sums, fingerprint
from weighbridge.checker.model.bands import Mask
from weighbridge.checker.model.walk.search import Key
from weighbridge.checker.report import Cause, Change, Finding, Severity
from weighbridge.checker.snapshots import poison
from weighbridge.checker.snapshots.pairing import Pair, finding, shown
from weighbridge.checker.snapshots.row_scan import Scan, lone_element, scan
from weighbridge.checker.snapshots.snapshot import where_non_finite

MAX_ROW_RANGES = 8
MAX_SCANNED_ROWS = 1 << 22
"""Naming the rows that differ takes about 8 bytes for each row of the tensor."""
MIN_ZEROED = 64
"""In a tensor that was meant to change, fewer zeros than this in one band may be its honest new values."""


def place(pair: Pair, rows: Mask) -> dict[str, Any]:
    """A finding's `experts`, `parts` and `rows`, from a mask of (matrices, rows)."""
    grid, within = pair.record.grid, np.logical_or.reduce(rows, axis=0)
    matrices = np.flatnonzero(rows.any(axis=1)).tolist()
    parts = [name for name, start, stop in grid.parts if name and within[start:stop].any()]
    line = within if grid.experts else rows.ravel()
    ranges = np.flatnonzero(np.diff(line, prepend=False, append=False)).reshape(-1, 2).tolist()
    if len(ranges) > MAX_ROW_RANGES:
        ranges[MAX_ROW_RANGES - 1 :] = [[ranges[MAX_ROW_RANGES - 1][0], ranges[-1][1]]]
    return {
        "experts": pair.routed(matrices),
        "parts": () if within.all() else tuple(dict.fromkeys(parts)),
        "rows": () if line.all() else tuple((start, stop) for start, stop in ranges),
    }


def changes_of(pair: Pair) -> list[tuple[int, Change]]:
    """The digests of each matrix that differs."""
    if pair.sums is None or pair.differs is None:
        return []
    before, after = (sums.sum(axis=1, dtype=np.uint64).tolist() for sums in (pair.record.sums, pair.sums))
    return [
        (matrix, Change(*pair.key, before[pair.before(matrix)], after[matrix], next(iter(pair.routed([matrix])), None)))
        for matrix in np.flatnonzero(pair.differs.any(axis=1)).tolist()
    ]


def mismatch(pair: Pair) -> Finding:
    """For a tensor whose dtype or shape is not the record's."""
    record, tensor = pair.record, pair.tensor
    if tensor.shape != record.shape:
        detail = f"its shape was {tuple(record.shape)}, and is {tuple(tensor.shape)}"
        if tensor.dim() == 2 and tensor.shape[::-1] == record.shape and tensor.dtype is record.dtype:
            is_transpose = fingerprint(tensor.T) == int(record.sums.sum(dtype=np.uint64))
            detail += ": it holds the transpose" if is_transpose else ""
        return finding(pair.key, Cause.SHAPE_CHANGED, detail)
    detail = f"its dtype was {record.dtype}, and is {tensor.dtype}".replace("torch.", "")
    if record.casts and tensor.dtype in record.casts and fingerprint(tensor) == record.casts[tensor.dtype]:
        return finding(pair.key, Cause.DTYPE_CHANGED, f"{detail}: the same table, rounded", Severity.WARNING)
    return finding(pair.key, Cause.DTYPE_CHANGED, detail)


class Diagnoser:
    """Knows all the tensors that differ, since a swap involves two."""

    def __init__(self, pairs: Iterable[Pair], copies: Mapping[Key, torch.Tensor]) -> None:
        self._copies = copies
        self.changes = {pair.key: (pair, changes_of(pair)) for pair in pairs if pair.differs is not None}
        self._lost: dict[tuple[object, ...], tuple[Pair, int, Change]] = {}
        for pair, changes in self.changes.values():
            for matrix, change in changes:
                if change.before:
                    self._lost.setdefault(self._contents(pair, change.before), (pair, matrix, change))

    @staticmethod
    def _contents(pair: Pair, digest: int) -> tuple[object, ...]:
        return digest, pair.record.dtype, pair.record.grid.rows, pair.record.grid.cols

    def diagnose(self, pair: Pair, bands: Mask, *, meant: bool = False) -> Finding:
        """`meant`: the tensor was to change, so the question is whether it changed in a way that no update does."""
        if pair.record.grid.matrices * pair.record.grid.rows > MAX_SCANNED_ROWS:
            return self._diagnose_by_bands(pair, bands, meant)
        seen = scan(pair, bands, None if meant else self._copies.get(pair.record.key))

        def found(cause: Cause, detail: str, rows: Mask = seen.differs, **more: Any) -> Finding:
            return finding(pair.key, cause, detail, **{**place(pair, rows), **seen.sizes, **more})

        if seen.poisoned.any():
            return found(Cause.NEVER_WRITTEN, "it still holds the poison from the reset", seen.poisoned)
        if seen.non_finite.any() and (seen.exact or _gained_non_finite(pair)):
            unknown = dict.fromkeys(("max_error", "mean_error", "relative_error"))
            return found(Cause.NON_FINITE, "it holds a NaN or an infinity", seen.non_finite, **unknown)
        if (zeroed := _zeroed(pair, bands, seen, meant)).any():
            return found(Cause.ZEROED, "it holds zeros where it held weights", zeroed)
        if other := self._swapped_with(pair, meant) or _swapped_parts(pair, bands):
            return found(Cause.SWAPPED, f"it holds what belongs in {other}", other=other)
        if _is_transposed(pair, bands):
            return found(Cause.TRANSPOSED, "it holds the transpose of what it held")
        if not meant and (lone := lone_element(pair, bands)) and seen.differs[:, lone[0]].any():
            rows = np.zeros_like(seen.differs)
            rows[bands.any(axis=1), lone[0]] = True
            where = f"index {lone[0]}" if pair.record.grid.column else f"row {lone[0]}, column {lone[1]}"
            return found(Cause.CHANGED, f"one element differs, at {where}", rows)
        count = f"{np.count_nonzero(seen.differs):,} of its {seen.differs.size:,} rows"
        return found(Cause.CHANGED, f"{count} differ" if seen.exact else f"the difference lies within {count}")

    def _diagnose_by_bands(self, pair: Pair, bands: Mask, meant: bool) -> Finding:
        assert pair.sums is not None
        other, zeroed = self._swapped_with(pair, meant), bands & (pair.sums == 0)
        if poison.remains(pair.entry):
            cause, detail = Cause.NEVER_WRITTEN, "it still holds the poison from the reset"
        elif has_non_finite(pair.tensor) and _gained_non_finite(pair):
            cause, detail = Cause.NON_FINITE, "it holds a NaN or an infinity"
        elif zeroed.any():
            cause, detail, bands = Cause.ZEROED, "it holds zeros where it held weights", zeroed
        elif other:
            cause, detail = Cause.SWAPPED, f"it holds what belongs in {other}"
        else:
            cause, detail = Cause.CHANGED, "it differs, and has too many rows to search them one by one"
        experts = pair.routed(np.flatnonzero(bands.any(axis=1)).tolist())
        return finding(pair.key, cause, detail, experts=experts, other=other if cause is Cause.SWAPPED else "")

    def _swapped_with(self, pair: Pair, meant: bool) -> str:
        for matrix, change in self.changes.get(pair.key, (pair, []))[1]:
            other, slot, theirs = self._lost.get(self._contents(pair, change.after), (pair, matrix, change))
            if other is pair and slot == matrix:
                continue
            # After an update, a small tensor may honestly hold what another held before. Two that trade do not.
            if meant and theirs.after != change.before:
                continue
            name = "" if other is pair else shown(other.key, pair.key[0])
            if not other.record.grid.stacked or (
                name and other.differs is not None and other.differs.any(axis=1).all()
            ):
                return name
            within = f"matrix {slot}" if theirs.expert is None else f"expert {theirs.expert}"
            return f"{name}, {within}" if name else within
        return ""


def _gained_non_finite(pair: Pair) -> bool:
    if not pair.record.non_finite:
        return True
    return where_non_finite([pair.tensor]) != [pair.record.non_finite]


def _zeroed(pair: Pair, bands: Mask, seen: Scan, meant: bool) -> Mask:
    """The rows that are now zero, if that is what the difference is."""
    grid, zero = pair.record.grid, seen.differs & ~seen.non_zero
    if seen.exact:
        explained = bool((zero == seen.differs).all())
    else:
        edges = grid.edges()
        whole = np.logical_and.reduceat(zero, edges[:-1], axis=1) & bands
        if meant:
            return zero if zero.all() else grid.rows_of(whole & (np.diff(edges) * grid.cols >= MIN_ZEROED))
        explained = bool(whole.any() and np.logical_or.reduceat(zero, edges[:-1], axis=1)[bands].all())
    is_more_than_an_element = np.count_nonzero(zero) * grid.cols > 1 or pair.tensor.numel() == 1
    return zero if explained and is_more_than_an_element else np.zeros_like(zero)


def _swapped_parts(pair: Pair, bands: Mask) -> str:
    """The part of the same fused tensor whose contents another part now holds, such as `v` in the place of `k`."""
    grid, matrix = pair.record.grid, int(np.flatnonzero(bands.any(axis=1))[0])
    starts = grid.edges()[:-1]
    spans = [(name, start, stop, (start <= starts) & (starts < stop)) for name, start, stop in grid.parts if name]
    changed = [span for span in spans if bands[matrix, span[3]].any()]
    view = grid.view(pair.tensor)[matrix] if grid.stacked else grid.view(pair.tensor)
    for name, start, stop, _ in changed:
        for other, first, last, theirs in changed:
            if other != name and last - first == stop - start:
                before = int(pair.record.sums[pair.before(matrix), theirs].sum(dtype=np.uint64))
                if before and fingerprint(view[start:stop], row=first) == before:
                    return other
    return ""


def _is_transposed(pair: Pair, bands: Mask) -> bool:
    grid = pair.record.grid
    if grid.rows != grid.cols or grid.rows == 1 or pair.tensor.dim() != 2 + grid.stacked:
        return False
    matrix = int(np.flatnonzero(bands.any(axis=1))[0])
    square = pair.tensor[matrix] if grid.stacked else pair.tensor
    # The first band decides nearly every case, and reading across the grain is slow.
    before, stop = pair.record.sums[pair.before(matrix)], int(grid.edges()[1])
    if band_sums([Piece(square.T[:stop])])[0][0, 0] != before[0]:
        return False
    return fingerprint(square.T) == int(before.sum(dtype=np.uint64))
