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
from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.fingerprint.cpu import samples
from weighbridge.checker.formats import numbers, rounding
from weighbridge.checker.formats.base import stack
from weighbridge.checker.model.seal.forms import MOST_FORMS, form_of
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


class _Sampling(NamedTuple):
    """What follows from the dtypes, shapes and strides of a weight's tensors."""

    shape: tuple[int, int, int]
    rows: npt.NDArray[np.int64]
    spacing: numbers.Spacing | None
    """None if it is not quantised."""
    swizzles: bool


_KNOWN: dict[object, tuple[_Sampling, samples.Stencil]] = {}
"""For the forms of weight that have been sampled on the host. Each comes again in every layer, and at every update."""


def sample(weight: LiveWeight, turn: int) -> Sample | None:
    """None if its values are unknown. Each `turn` takes other rows."""
    if (found := _points(weight, turn)) is None:
        return None
    return Sample(found[0].shape, *samples.take(found[1], numbers.PLACEHOLDER))


def _points(weight: LiveWeight, turn: int, shape: tuple[int, ...] = ()) -> tuple[_Sampling, samples.Points] | None:
    """None if its values are unknown, or if it has another shape than the one given."""
    held = weight.held()
    if "weight" not in held or held["weight"].dim() != 2 + (weight.experts is not None):
        return None
    tensors, metadata = list(held.values()), weight.metadata
    key = *held, *map(form_of, tensors), metadata.block_size, metadata.widths, turn
    on_host = all(tensor.is_cpu for tensor in tensors)
    if on_host and (known := _KNOWN.get(key)):
        return (known[0], known[1].over(tensors)) if shape in ((), known[0].shape) else None
    if held["weight"].dtype in numbers.WIDE_FLOATS:
        coded, spacing, swizzles = Coded.plain(stack(held["weight"])), None, False
    elif (found := formats.find("weight", held, metadata)) is not None and found.is_rounded_into:
        coded, spacing, swizzles = found.coded(), found.spacing, found.swizzles
    else:
        return None
    if shape not in ((), coded.shape):
        return None
    matrices, height, width = coded.shape
    step = min(max(matrices * height * width // ALL_OF, 1), ROW_STEP)
    sampling = _Sampling(coded.shape, _rows(height, step, turn * 37 % step), spacing, swizzles)
    points = samples.Lattice(coded, sampling.rows, COLUMN_STEP if step > 1 else 1).points()
    if on_host and (stencil := points.stencil(tensors)):
        if len(_KNOWN) >= MOST_FORMS:
            _KNOWN.clear()
        _KNOWN[key] = sampling, stencil
    return sampling, points


@functools.lru_cache(maxsize=64)
def _rows(height: int, step: int, first: int) -> npt.NDArray[np.int64]:
    return np.minimum(np.arange(0, height, step) + first, height - 1)


def compare(before: Sample, weight: LiveWeight, turn: int, *, same_scales: bool) -> Outcome:
    """`same_scales`: the scales are the same numbers as before, perhaps in another order."""
    if (found := _points(weight, turn, before.shape)) is None:
        return Outcome()
    (sampling, points), dtype, count = found, weight.tensors["weight"].tensor.dtype, before.values.size
    if sampling.spacing is not None:
        own, shared = rounding.coarsest_shares(dtype)
        allowance = rounding.Allowance(new=sampling.spacing, own=own, floor=before.largest * shared + rounding.TINY)
    else:
        allowance = rounding.Allowance(least=torch.finfo(dtype).tiny)
    off, larger, non_finite, misplaced, wrong = samples.departures(
        before.values, points, numbers.PLACEHOLDER, allowance.rule()
    )
    if not off:
        return Outcome(agreed=True)

    if same_scales or misplaced * samples.RUN >= REARRANGED * count:
        return Outcome()
    if sampling.swizzles and (off < FEWEST_MISSCALED or max(larger, off - larger) < ONE_SIDED * off):
        return Outcome()
    rows = sampling.rows.tolist()
    places = frozenset((at // len(rows), rows[at % len(rows)]) for at in np.flatnonzero(wrong).tolist())
    misscaled = not misplaced and off >= rounding.WIDESPREAD * count
    cause = Cause.SCALE_CHANGED if misscaled else Cause.CHANGED
    detail = f"post-processing moved {off:,} of {count:,} sampled values further than rounding explains"
    return Outcome(False, Cause.NON_FINITE if non_finite else cause, detail, places)
