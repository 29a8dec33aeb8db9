"""Looks into the bands of a tensor that differ, a slab at a time, and says what each row holds."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from weighbridge.checker.fingerprint import keys
from weighbridge.checker.fingerprint.slabs import slab_limit, slabs
from weighbridge.checker.fingerprint.spec import FIRST_NON_FINITE
from weighbridge.checker.fingerprint.tensors import as_bits
from weighbridge.checker.formats import numbers
from weighbridge.checker.formats.errors import Errors
from weighbridge.checker.model.bands import Mask
from weighbridge.checker.model.experts import ELSEWHERE
from weighbridge.checker.snapshots import poison
from weighbridge.checker.snapshots.pairing import Pair

MAX_DECODED_BAND = 1 << 16
"""The most rows among which a lone changed element is sought."""


@dataclass(slots=True)
class Scan:
    """Masks of (matrices, rows). Only rows in `differs` have been looked at."""

    differs: Mask
    poisoned: Mask
    non_finite: Mask
    non_zero: Mask
    exact: bool
    """Kept values narrowed `differs` from bands to rows, and `non_finite` to elements that changed."""
    sizes: dict[str, Any] = field(default_factory=dict)
    """As a Finding's fields."""


def scan(pair: Pair, bands: Mask, copy: torch.Tensor | None) -> Scan:
    grid, dtype = pair.record.grid, pair.record.dtype
    suspect = grid.rows_of(bands)
    result = Scan(
        suspect.copy(), _poisoned(pair, suspect), np.zeros_like(suspect), np.zeros_like(suspect), copy is not None
    )
    if result.poisoned.any():  # That settles the cause, and how far poison is from the weights means nothing.
        return result
    live, kept = as_bits(grid.view(pair.tensor)), None if copy is None else as_bits(grid.view(copy))
    cols = grid.cols * (2 if dtype.itemsize == 16 else 1)
    limit = slab_limit(live)
    for matrix in np.flatnonzero(bands.any(axis=1)).tolist():
        olds = None
        if kept is not None and pair.before(matrix) != ELSEWHERE:
            olds = slabs(kept[pair.before(matrix)] if grid.stacked else kept, limit)
            result.differs[matrix] = False
        for offset, slab in slabs(live[matrix] if grid.stacked else live, limit):
            old = next(olds)[1] if olds else None
            height = max(1, slab.numel() // cols)
            where = np.s_[matrix, offset // cols : offset // cols + height]
            if not suspect[where].any():
                continue
            non_zero, non_finite = _row_contents(slab.reshape(height, -1), dtype)
            if old is not None:
                old = old.to(slab.device)
                result.differs[where] |= _any_by_row(changed := slab != old, height)
                if non_finite.any() and (values := _real(slab, dtype)) is not None:
                    non_finite = _any_by_row(changed & ~values.isfinite(), height)
            result.non_zero[where] |= non_zero
            result.non_finite[where] |= non_finite
    result.differs &= suspect
    if not result.differs.any():  # The copy disagrees with its own fingerprint, so it settles nothing.
        result.differs = suspect
    elif copy is not None:
        result.sizes = _sizes(pair, copy)
    result.non_finite &= result.differs
    return result


def _sizes(pair: Pair, copy: torch.Tensor) -> dict[str, Any]:
    """Over the whole tensor, less experts that came from other ranks."""
    errors, live = Errors(), pair.tensor.detach()
    sources = enumerate(pair.source or ())
    for old, new in [(copy[at], live[slot]) for slot, at in sources if at != ELSEWHERE] or [(copy, live)]:
        for (_, before), (_, now) in zip(slabs(old, slab_limit(live)), slabs(new), strict=True):
            errors.add(before.to(now.device), now)
    return errors.sizes()


def _real(bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    return numbers.real(bits.view(dtype)) if dtype.is_floating_point else None


def _row_contents(bits: torch.Tensor, dtype: torch.dtype) -> tuple[Mask, Mask]:
    """Which rows hold anything but zeros, and which hold a NaN or an infinity. The largest magnitude tells both."""
    if first := FIRST_NON_FINITE.get(str(dtype).removeprefix("torch.")):
        peaks = (bits & ((1 << (8 * dtype.itemsize - 1)) - 1)).amax(dim=1).cpu().numpy()
        return peaks > 0, peaks >= first
    if (values := _real(bits, dtype)) is None:
        return _any_by_row(bits != 0, len(bits)), np.zeros(len(bits), np.bool_)
    return _any_by_row(values != 0, len(bits)), _any_by_row(~values.isfinite(), len(bits))


def _poisoned(pair: Pair, suspect: Mask) -> Mask:
    """This reads across matrices, since one expert's scale is too short a run to be sure of."""
    grid, pattern, rows = pair.record.grid, poison.pattern_of(pair.entry), np.zeros(suspect.size, np.bool_)
    if pattern and pattern.fits(pair.tensor):
        stream = poison.Stream(pattern, pair.tensor.device)
        for offset, slab in slabs(as_bits(grid.view(pair.tensor))):
            where = slice(offset // grid.cols, offset // grid.cols + max(1, slab.numel() // grid.cols))
            if suspect.ravel()[where].any():
                rows[where] |= _any_by_row(stream.found_in(slab, offset), where.stop - where.start)
    return rows.reshape(suspect.shape) & suspect


def _any_by_row(mask: torch.Tensor, height: int) -> Mask:
    return mask.reshape(height, -1).view(torch.uint8).amax(dim=1).cpu().numpy() > 0


def lone_element(pair: Pair, bands: Mask) -> tuple[int, int] | None:
    """The row and column of the change, if just one element changed. The fingerprints alone tell that.

    The band's sum moved by R(row) * C(column) * d, where d is no wider than an element. Few rows and columns fit.
    """
    grid, width = pair.record.grid, pair.record.dtype.itemsize
    if pair.sums is None or np.count_nonzero(bands) != 1 or width > 4:
        return None
    ((matrix, band),) = np.argwhere(bands).tolist()
    start, stop = grid.edges()[band : band + 2].tolist()
    if stop - start > MAX_DECODED_BAND or (stop - start) * grid.cols > 1 << (18 if width == 4 else 26):
        return None
    row_keys = inverses = keys.row_keys(start, stop - start)
    for _ in range(5):  # Newton's iteration doubles the correct bits of an inverse modulo 2**64, from three.
        inverses = inverses * (np.uint64(2) - row_keys * inverses)
    moved = pair.sums[matrix, band : band + 1] - pair.record.sums[pair.before(matrix), band : band + 1]
    products = np.abs((inverses * moved).view(np.int64)).view(np.uint64)
    rows = np.flatnonzero(products >> np.uint64(min(63, 32 + 8 * width)) == 0)
    if len(rows) * grid.cols > 1 << 20:
        return None
    steps, rests = np.divmod(products[rows, None], keys.column_keys(0, grid.cols).astype(np.uint64))
    fits = np.argwhere((rests == 0) & (steps >> np.uint64(8 * width) == 0))
    return (start + int(rows[fits[0, 0]]), int(fits[0, 1])) if len(fits) == 1 else None
