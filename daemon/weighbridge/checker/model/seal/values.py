"""Holds a weight's values after the step against those before it, on a sample that touches every block.

Decoding all of it would take many times as long as the load. A step may also move values about, which is no fault:
then the signs at the same places disagree, and nothing is concluded.
"""

import functools
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from weighbridge.checker import formats
from weighbridge.checker.fingerprint import samples
from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.formats import Quantised, numbers, rounding
from weighbridge.checker.formats.base import stack
from weighbridge.checker.model.weights import LiveWeight
from weighbridge.checker.report import Cause

ROW_STEP, COLUMN_STEP = 128, 15
"""One row of each block, and a step that comes upon every group of 16 or 32 along it."""
ALL_OF = 1 << 14
"""A weight with fewer values than twice this is compared whole."""
REARRANGED = 0.02
"""If the signs disagree in this share of the runs, the step moved values about."""
FEWEST_MISSCALED, ONE_SIDED = 64, 0.95
"""Swizzled scales make some values larger and others smaller. Wrong ones are known by this many that lean one way."""


class Sample(NamedTuple):
    """Some values of each of a weight's matrices, one below the other."""

    shape: tuple[int, int, int]
    values: samples.Values
    largest: float


class Outcome(NamedTuple):
    agreed: bool = False
    cause: Cause | None = None
    detail: str = ""
    places: frozenset[tuple[int, int]] = frozenset()
    """The matrices and rows of the wrong values."""


def sample(weight: LiveWeight, turn: int) -> Sample | None:
    """None if its values are unknown. Each `turn` takes other rows."""
    if (source := _source(weight)) is None:
        return None
    lattice = _lattice(source, turn)
    return Sample(lattice.coded.shape, *samples.take(lattice, numbers.PLACEHOLDER))


def _source(weight: LiveWeight) -> torch.Tensor | Quantised | None:
    codes = weight.tensors["weight"].tensor if "weight" in weight.tensors else None
    if codes is None or codes.dim() != 2 + (weight.experts is not None):
        return None
    if codes.dtype in numbers.WIDE_FLOATS:
        return stack(codes)
    found = formats.find("weight", weight.held(), weight.metadata)
    return found if found is not None and found.is_rounded_into else None


def _lattice(source: torch.Tensor | Quantised, turn: int) -> samples.Lattice:
    coded = source.coded() if isinstance(source, Quantised) else Coded.plain(source)
    matrices, height, width = coded.shape
    step = min(max(matrices * height * width // ALL_OF, 1), ROW_STEP)
    return samples.Lattice(coded, _rows(height, step, turn * 37 % step), COLUMN_STEP if step > 1 else 1)


@functools.lru_cache(maxsize=64)
def _rows(height: int, step: int, first: int) -> npt.NDArray[np.int64]:
    return np.minimum(np.arange(0, height, step) + first, height - 1)


def compare(before: Sample, weight: LiveWeight, turn: int, *, same_scales: bool) -> Outcome:
    """`same_scales`: the scales are the same numbers as before, perhaps in another order."""
    source = _source(weight)
    if source is None or tuple(source.shape) != before.shape:
        return Outcome()
    dtype, lattice, count = weight.tensors["weight"].tensor.dtype, _lattice(source, turn), before.values.size
    if isinstance(source, Quantised):
        own, shared = rounding.coarsest_shares(dtype)
        allowance = rounding.Allowance(new=source.spacing, own=own, floor=before.largest * shared + rounding.TINY)
    else:
        allowance = rounding.Allowance(least=torch.finfo(dtype).tiny)
    off, larger, non_finite, misplaced, wrong = samples.departures(
        before.values, lattice, numbers.PLACEHOLDER, allowance.rule()
    )
    if not off:
        return Outcome(agreed=True)

    if same_scales or misplaced * samples.RUN >= REARRANGED * count:
        return Outcome()
    may_be_swizzled = isinstance(source, Quantised) and source.swizzles
    if may_be_swizzled and (off < FEWEST_MISSCALED or max(larger, off - larger) < ONE_SIDED * off):
        return Outcome()
    rows = lattice.rows.tolist()
    places = frozenset((at // len(rows), rows[at % len(rows)]) for at in np.flatnonzero(wrong).tolist())
    misscaled = not misplaced and off >= rounding.WIDESPREAD * count
    cause = Cause.SCALE_CHANGED if misscaled else Cause.CHANGED
    detail = f"post-processing moved {off:,} of {count:,} sampled values further than rounding explains"
    return Outcome(False, Cause.NON_FINITE if non_finite else cause, detail, places)
