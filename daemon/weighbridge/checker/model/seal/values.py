"""Holds a weight's values after the step against those before it, on a sample that touches every block.

Decoding all of it would take many times as long as the load. A step may also move values about, which is no fault:
then the signs at the same places disagree, and nothing is concluded.
"""

import functools
from collections.abc import Sequence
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


class Sampler(NamedTuple):
    """How to sample a weight. It follows from the dtypes, shapes and strides of the tensors that decide its values."""

    shape: tuple[int, int, int]
    row_step: int
    dtype: torch.dtype
    spacing: numbers.Spacing | None
    """None if it is not quantised."""
    swizzles: bool
    stencil: samples.Stencil | None
    """None if the values must be copied first."""

    def rows(self, turn: int) -> npt.NDArray[np.int64]:
        """Each `turn` takes others."""
        return _rows(self.shape[1], self.row_step, turn * 37 % self.row_step)

    def rule(self, largest: float) -> Sequence[float]:
        """How far rounding may move the values of a sample with this `largest` one."""
        if self.spacing is None:
            return rounding.Allowance(least=torch.finfo(self.dtype).tiny).rule()
        own, shared = rounding.coarsest_shares(self.dtype)
        return rounding.Allowance(new=self.spacing, own=own, floor=largest * shared + rounding.TINY).rule()

    def moved(self, count: int, off: int, larger: int, misplaced: int) -> bool:
        """Whether these departures, among `count` values, show that values or scales were put in another order."""
        if misplaced * samples.RUN >= REARRANGED * count:
            return True
        return self.swizzles and (off < FEWEST_MISSCALED or max(larger, off - larger) < ONE_SIDED * off)


Sampled = tuple[Sampler, Sequence[str]]
"""With the leaves that it takes."""

_KNOWN: dict[object, Sampler] = {}
"""For the forms of weight that have been sampled on the host. Each comes again in every layer, and at every update."""


def sample(weight: LiveWeight, turn: int) -> Sample | None:
    """None if its values are unknown."""
    found = sampler_of(weight, turn)
    return Sample(found[0].shape, *samples.take(found[1], numbers.PLACEHOLDER)) if found else None


def sampler_of(weight: LiveWeight, turn: int, shape: tuple[int, ...] = ()) -> tuple[Sampler, samples.Points] | None:
    """None if its values are unknown, or if it has another shape than the one given."""
    held = weight.held()
    if "weight" not in held or held["weight"].dim() != 2 + (weight.experts is not None):
        return None
    tensors, metadata = list(held.values()), weight.metadata
    key = *held, *map(form_of, tensors), metadata.block_size, metadata.widths
    on_host = all(tensor.is_cpu for tensor in tensors)
    if on_host and (known := _KNOWN.get(key)) and known.stencil:
        return (known, known.stencil.over(tensors, known.rows(turn))) if shape in ((), known.shape) else None
    if held["weight"].dtype in numbers.WIDE_FLOATS:
        coded, spacing, swizzles = Coded.plain(stack(held["weight"])), None, False
    elif (found := formats.find("weight", held, metadata)) is not None and found.is_rounded_into:
        coded, spacing, swizzles = found.coded(), found.spacing, found.swizzles
    else:
        return None
    if shape not in ((), coded.shape):
        return None
    matrices, height, width = coded.shape
    coded.check(matrices - 1, range(height), range(width))  # Later turns take any row.
    step = min(max(matrices * height * width // ALL_OF, 1), ROW_STEP)
    sampler = Sampler(coded.shape, step, held["weight"].dtype, spacing, swizzles, None)
    points = samples.Lattice(coded, sampler.rows(turn), COLUMN_STEP if step > 1 else 1).points()
    if on_host and (stencil := points.stencil(tensors)):
        if len(_KNOWN) >= MOST_FORMS:
            _KNOWN.clear()
        _KNOWN[key] = sampler = sampler._replace(stencil=stencil)
    return sampler, points


@functools.lru_cache(maxsize=64)
def _rows(height: int, step: int, first: int) -> npt.NDArray[np.int64]:
    return np.minimum(np.arange(0, height, step) + first, height - 1)


def compare(before: Sample, sampler: Sampler, points: samples.Points, turn: int, *, same_scales: bool) -> Outcome:
    """`same_scales`: the scales are the same numbers as before, perhaps in another order."""
    count, rule = before.values.size, sampler.rule(before.largest)
    off, larger, non_finite, misplaced, wrong = samples.departures(before.values, points, numbers.PLACEHOLDER, rule)
    if not off:
        return Outcome(agreed=True)
    if same_scales or sampler.moved(count, off, larger, misplaced):
        return Outcome()
    rows = sampler.rows(turn).tolist()
    places = frozenset((at // len(rows), rows[at % len(rows)]) for at in np.flatnonzero(wrong).tolist())
    misscaled = not misplaced and off >= rounding.WIDESPREAD * count
    cause = Cause.SCALE_CHANGED if misscaled else Cause.CHANGED
    detail = f"post-processing moved {off:,} of {count:,} sampled values further than rounding explains"
    return Outcome(False, Cause.NON_FINITE if non_finite else cause, detail, places)
