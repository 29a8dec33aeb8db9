"""Tells rounding from error. Rounding moves no value by more than its slack, and has no common direction."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from weighbridge.checker.fingerprint.cpu import differences
from weighbridge.checker.fingerprint.cpu.differences import Window
from weighbridge.checker.formats import Quantised, numbers
from weighbridge.checker.pauses import pause_point
from weighbridge.checker.report import Cause

INTERMEDIATE = 2**-7
"""Quantisers compute in bf16, which adds this much relative error."""
BIAS_LIMIT = 0.15
"""The share of the slack that the differences may have in common."""
LOOSE_BIAS_LIMIT = 0.45
"""The same where honest rounding does lean: in 4-bit formats, and in rounding values that were rounded before."""
COARSE = 0.15
"""A format whose slack is above this share of its values counts as 4-bit."""
SIGMAS = 5.0
VISIBLE_GAIN = 0.005
MAX_COARSENING = 4.0
"""A new encoding gets at most this many times the old one's slack. Otherwise a huge scale would excuse anything."""

ANY_LEAN = 1.0
"""Values that were rounded before can all round the same way under a new scale, so a common direction proves nothing.

Nor is it needed: the source is exact here, so a wrong scale takes some values beyond half a step.
"""
WIDESPREAD = 0.01
"""The share of the values that a wrong scale takes beyond rounding, at the least."""
TINY = 1e-9
"""Quantisers clamp the scale of a block of near-zeros."""


def coarsest_shares(codes: torch.dtype) -> tuple[float, float]:
    """The most that a sound quantiser moves a value: a share of its own size, and one of its largest neighbour's.

    A weight's scale says how far rounding may have moved a value, and one that is far too large would excuse anything.
    """
    return (2.0**-3, 2.0**-10) if codes in numbers.FP8 else (0.0, 2.0**-4 if codes is torch.int8 else 0.34)


class Allowance(NamedTuple):
    """How far a value may be from an expected one of some size, where `old` and `new` are the two codes' slack:

    old + min(new, MAX_COARSENING * old + own * size + floor) + extra * size + least
    """

    old: numbers.Spacing = numbers.EXACT
    new: numbers.Spacing = numbers.EXACT
    own: float = 0.0
    floor: float = 0.0
    extra: float = 0.0
    least: float = 0.0

    def rule(self) -> tuple[float, ...]:
        """As the kernel takes it."""
        return (*self.old, *self.new, MAX_COARSENING, *self[2:], INTERMEDIATE)


def _are_on_host(*windows: Window) -> bool:
    return all(window.coded.codes.tensor.is_cpu for window in windows)


def largest_in(window: Window) -> float:
    """The largest finite magnitude."""
    if _are_on_host(window):
        return differences.largest(window)
    return float(window.values().abs_().nan_to_num_(0.0, 0.0).max())


class Tally:
    """Differences between two versions of a matrix, chunk by chunk."""

    def __init__(self, bias_limit: float = BIAS_LIMIT) -> None:
        self._bias_limit = bias_limit
        self.count = 0
        self.beyond = 0
        """Values that moved further than their slack."""
        self.max_error = 0.0
        self.max_ratio = 0.0
        """The largest difference as a share of its value."""
        self._error = self._gain = self._gain_noise = self._gain_room = self._power = 0.0
        self._offset = self._offset_noise = 0.0
        self.squared_error = self.squared_size = 0.0

    def add(self, expected: torch.Tensor, actual: torch.Tensor, slack: torch.Tensor | float) -> None:
        if not expected.numel():
            return
        expected, actual = expected.float(), actual.float()
        same = (expected == actual) | (expected.isnan() & actual.isnan())
        difference = torch.where(same, 0.0, actual - expected)
        middle = ((expected + actual) / 2).nan_to_num(0.0, 0.0, 0.0)
        room = (slack + INTERMEDIATE * middle.abs()).nan_to_num(0.0, 0.0, 0.0)
        beyond = ~(difference.abs() <= room)
        difference = difference.nan_to_num(0.0, 0.0, 0.0)
        # Small values round to zero more often than away from it, which is no fault.
        weight = torch.where((expected == 0) | (actual == 0), 0.0, middle).double()
        gain, share = difference * weight, (difference / room).nan_to_num(0.0, 0.0, 0.0)
        totals = (beyond, difference.abs(), gain, gain**2, room * weight.abs(), weight**2, share, share**2)
        squares = (difference.double() ** 2, expected.nan_to_num(0.0, 0.0, 0.0).double() ** 2)
        peaks = (difference.abs().max(), (difference / middle).nan_to_num(0.0, 0.0, 0.0).abs().max())
        sums = [*(one.sum(dtype=torch.float64) for one in (*totals, *squares)), *(one.double() for one in peaks)]
        self._take(expected.numel(), torch.stack(sums).tolist())

    def add_windows(self, expected: Window, actual: Window, allowance: Allowance) -> None:
        """Decodes both. On the CPU that is one pass, with no copy of either."""
        if _are_on_host(expected, actual):
            sums = differences.tally(expected, actual, allowance.rule(), in_full=True)
            self._take(len(actual.rows) * len(actual.cols), sums)
        else:
            self.add_with_torch(expected, actual, allowance)

    def add_with_torch(self, expected: Window, actual: Window, allowance: Allowance) -> None:
        old_codes, old_scales = expected.codes_and_scales()
        codes, scales = actual.codes_and_scales()
        values = (old_codes * old_scales).to(codes.device)
        old = (allowance.old.slack(old_codes) * old_scales.abs()).to(codes.device) if allowance.old.share else 0.0
        size, new = values.abs(), allowance.new.slack(codes) * scales.abs()
        slack = old + new.minimum(MAX_COARSENING * old + allowance.own * size + allowance.floor)
        self.add(values, codes * scales, slack + allowance.extra * size + allowance.least)

    def _take(self, count: int, sums: list[float]) -> None:
        self.count += count
        self.beyond += int(sums[0])
        self._error += sums[1]
        self._gain += sums[2]
        self._gain_noise += sums[3]
        self._gain_room += sums[4]
        self._power += sums[5]
        self._offset += sums[6]
        self._offset_noise += sums[7]
        self.max_error, self.max_ratio = max(self.max_error, sums[10]), max(self.max_ratio, sums[11])
        self.squared_error, self.squared_size = self.squared_error + sums[8], self.squared_size + sums[9]

    @property
    def mean_error(self) -> float:
        return self._error / max(self.count, 1)

    def sizes(self) -> dict[str, Any]:
        """As a Finding's fields. Values differ if rounding does not explain them."""
        relative = math.sqrt(self.squared_error / self.squared_size) if self.squared_size else None
        share = self.beyond / max(self.count, 1)
        return {"max_error": self.max_error, "mean_error": self.mean_error, "share": share, "relative_error": relative}

    @property
    def gain(self) -> float:
        """The common factor between the two versions, less one."""
        slope = self._gain / self._power if self._power else 0.0
        return 2 * slope / (2 - slope) if slope < 2 else math.inf

    def cause(self) -> Cause | None:
        """None if rounding explains the differences."""
        limit = max(self._bias_limit, LOOSE_BIAS_LIMIT if self._gain_room > COARSE * self._power else 0.0)
        leans = abs(self._gain) > SIGMAS * math.sqrt(self._gain_noise)
        if leans and (abs(self._gain) > limit * self._gain_room or (self.beyond and abs(self.gain) > VISIBLE_GAIN)):
            return Cause.SCALE_CHANGED
        shifted = abs(self._offset) > max(limit * self.count, SIGMAS * math.sqrt(self._offset_noise))
        return Cause.CHANGED if self.beyond or shifted else None

    def describe(self) -> str:
        cause = self.cause()
        if cause is Cause.SCALE_CHANGED:
            return f"the values are {self.gain:+.2%} off in common, and rounding has no common direction"
        if self.beyond:
            return f"{self.beyond:,} of {self.count:,} values moved further than rounding can explain"
        return "the values moved in one direction, which rounding does not" if cause else "they differ only by rounding"


def may_be_beyond(expected: Window, actual: Window, allowance: Allowance) -> bool:
    """False if a Tally would count no value as beyond its slack. Under ANY_LEAN it finds no cause without one."""
    if _are_on_host(expected, actual):
        return differences.tally(expected, actual, allowance.rule(), in_full=False)[0] > 0
    tally = Tally()
    tally.add_with_torch(expected, actual, allowance)
    return tally.beyond > 0


def judge(
    old: Quantised, old_matrix: int, new: Quantised, matrix: int, *, same_codes: bool
) -> tuple[Tally, Cause | None, str]:
    """Holds one matrix of a live weight against one of a kept weight, on the live weight's device."""
    precisions = _scale_precision(old, old_matrix), _scale_precision(new, matrix)
    to_powers_of_two = (precisions[0] == 1.0) != (precisions[1] == 1.0)
    # Engines reach power-of-two scales by rounding a checkpoint's codes again, which moves a whole block one way.
    tally = Tally(LOOSE_BIAS_LIMIT if 1.0 in precisions else BIAS_LIMIT)
    for start, stop in new.row_chunks():
        pause_point()
        part = range(start, stop), range(new.cols)
        expected, actual = Window(old.coded(), old_matrix, *part), Window(new.coded(), matrix, *part)
        # The floor covers a small FP8 value that falls among the subnormals of a block with larger neighbours.
        tally.add_windows(expected, actual, Allowance(old.spacing, new.spacing, floor=largest_in(expected) * 2**-14))
    cause = tally.cause()
    # A quantiser that picks another scale picks other codes too. Under the same codes, only the scale itself may round.
    allowed = max(precisions) if to_powers_of_two or max(precisions) < 1.0 else 0.0
    if same_codes and cause is not Cause.SCALE_CHANGED and tally.max_ratio > allowed:
        return (
            tally,
            Cause.SCALE_CHANGED,
            f"scales moved by up to {tally.max_ratio:.2%} while the codes stayed the same",
        )
    return tally, cause, tally.describe()


_PRECISIONS = ((0x007FFFFF, 1.0), (0x0000FFFF, 2**-7), (0x00001FFF, 2**-10))
"""If these float32 bits are clear in every scale, the scales have this relative spacing: UE8M0, bf16, fp16."""


def _scale_precision(weight: Quantised, matrix: int) -> float:
    fitting: Iterable[tuple[int, float]] = _PRECISIONS
    for start, stop in weight.row_chunks():
        pause_point()
        bits = weight.coded().scale_grid(matrix, start, stop).view(torch.int32)
        fitting = [(mask, precision) for mask, precision in fitting if not (bits & mask).any()]
    return next((precision for _, precision in fitting), 2**-20)


def cause_of(tally: Tally) -> Cause | None:
    """A few wrong values among ones that lean honestly are no wrong scale."""
    cause = tally.cause()
    return Cause.CHANGED if cause and tally.beyond < WIDESPREAD * tally.count else cause
