"""Decodes two versions of a matrix and sums up their differences, in one pass on the CPU.

`formats.rounding` says what the sums mean, and has the same arithmetic in torch for other devices.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.fingerprint.cpu import openmp
from weighbridge.checker.fingerprint.cpu.decoding import (
    CODES,
    SCALES,
    SPAN,
    WORK_BYTES,
    Decoder,
    aligned,
    decode,
    value_at,
    work_area,
)
from weighbridge.checker.fingerprint.cpu.intrinsics import bits_of, float_of, inline, kernel, load_float, summing_kernel

TOTALS, PEAKS = 10, 2
TASK_VALUES = 1 << 18

f32, f64, u32 = np.float32, np.float64, np.uint32


class Window(NamedTuple):
    """A part of one matrix of a weight."""

    coded: Coded
    matrix: int
    rows: range
    cols: range

    def values(self) -> torch.Tensor:
        codes, scales = self.codes_and_scales()
        return codes * scales

    def codes_and_scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        place = self.matrix, self.rows.start, self.rows[-1] + 1
        codes, scales = self.coded.codes_of(*place), self.coded.scales_of(*place)
        part = np.s_[:: self.rows.step, self.cols.start : self.cols.stop]
        return codes[part], scales.expand_as(codes)[part]

    def place(self) -> tuple[int, int, int, int]:
        self.coded.check(self.matrix, self.rows, self.cols)
        return self.matrix, self.rows.start, self.rows.step, self.cols.start


@inline
def _finite(value: Any) -> Any:
    return value if abs(value) < f32(np.inf) else f32(0)


@inline
def _slack(work: Any, j: Any, share: Any, lowest: Any, highest: Any, top: Any, top_slack: Any) -> Any:
    size = abs(load_float(work + CODES, j))
    held = lowest if size < lowest else highest if size > highest else size
    slack = top_slack if size == top else float_of(bits_of(held) & u32(0x7F800000)) * share
    return slack * abs(load_float(work + SCALES, j))


@inline
def room_at(new: Any, j: Any, size: Any, middle: Any, before: Any, rule: Any) -> Any:
    """`before` is the slack of the expected value's own code."""
    _, _, _, _, _, share, lowest, highest, top, top_slack, coarsening, own, floor, extra, least, intermediate = rule
    now, cap = _slack(new, j, share, lowest, highest, top, top_slack), own * size + (coarsening * before + floor)
    return (cap if cap < now else now) + extra * size + intermediate * abs(middle) + (before + least)


@partial(kernel, fastmath={"contract"})
def _count_run(old: Any, new: Any, count: Any, rule: Any, out: Any) -> None:
    """Counts every value that `_tally_run` would, and perhaps more: all that is not finite, for one."""
    beyond = u32(0)
    for j in range(count):
        expected, actual = value_at(old, j), value_at(new, j)
        difference = actual - expected
        room = room_at(new, j, abs(expected), expected + f32(0.5) * difference, f32(0), rule)
        beyond = u32(beyond + u32(not abs(difference) - room <= f32(0)))
    out[0] += beyond


@summing_kernel
def _tally_run(old: Any, new: Any, count: Any, rule: Any, out: Any) -> None:
    beyond = most = most_ratio = u32(0)
    error = offset = offset_noise = f32(0)
    gain = gain_noise = gain_room = power = squared_error = squared_size = f64(0)
    for j in range(count):
        expected, actual = value_at(old, j), value_at(new, j)
        same = (expected == actual) | ((expected != expected) & (actual != actual))
        difference, middle = f32(0) if same else actual - expected, _finite((expected + actual) * f32(0.5))
        before = _slack(old, j, rule[0], rule[1], rule[2], rule[3], rule[4]) if rule[0] else f32(0)
        room = _finite(room_at(new, j, abs(expected), middle, before, rule))
        beyond = u32(beyond + u32(not abs(difference) <= room))
        difference = _finite(difference)
        weight = f64(f32(0) if (expected == f32(0)) | (actual == f32(0)) else middle)
        share, lean = _finite(difference / room), f64(difference) * weight
        error += abs(difference)
        gain += lean
        gain_noise += lean * lean
        gain_room += f64(room) * abs(weight)
        power += weight * weight
        offset += share
        offset_noise += share * share
        squared_error += f64(difference) * f64(difference)
        squared_size += f64(_finite(expected)) * f64(_finite(expected))
        most = max(most, bits_of(abs(difference)))
        most_ratio = max(most_ratio, bits_of(abs(_finite(difference / middle))))
    totals = f64(beyond), f64(error), gain, gain_noise, gain_room, power, f64(offset), f64(offset_noise)
    for index, total in enumerate((*totals, squared_error, squared_size)):
        out[index] += total
    out[TOTALS], out[TOTALS + 1] = max(out[TOTALS], float_of(most)), max(out[TOTALS + 1], float_of(most_ratio))


@inline
def _decode_row(side: Any, index: Any, is_first: Any, left: Any, count: Any, work: Any) -> None:
    coded, tables, matrix, top, step, corner = side
    row = top + index * step
    decode(coded, tables, matrix, row, -1 if is_first else row - step, step, corner + left, count, work)


@kernel
def _tally(
    old: Any, new: Any, start: Any, stop: Any, cols: Any, rule: Any, in_full: Any, buffer: Any, out: Any
) -> None:
    work = aligned(buffer)
    for left in range(0, cols, SPAN):
        count = min(SPAN, cols - left)
        for index in range(start, stop):
            _decode_row(old, index, index == start, left, count, work)
            _decode_row(new, index, index == start, left, count, work + WORK_BYTES)
            if in_full:
                _tally_run(work, work + WORK_BYTES, count, rule, out)
            else:
                _count_run(work, work + WORK_BYTES, count, rule, out)


@kernel
def _largest(side: Any, start: Any, stop: Any, cols: Any, buffer: Any) -> Any:
    work, most = aligned(buffer), u32(0)
    for left in range(0, cols, SPAN):
        count = min(SPAN, cols - left)
        for index in range(start, stop):
            _decode_row(side, index, index == start, left, count, work)
            for j in range(count):
                most = max(most, bits_of(_finite(abs(value_at(work, j)))))
    return float_of(most)


def _tasks(window: Window) -> list[tuple[int, int, int]]:
    rows, cols = len(window.rows), len(window.cols)
    step = max(1, TASK_VALUES // cols)
    return [(start, min(start + step, rows), cols) for start in range(0, rows, step)]


def largest(window: Window) -> float:
    """The largest finite magnitude."""
    decoder = Decoder(window.coded)
    side, tasks = (*decoder.addresses, *window.place()), _tasks(window)
    found = [0.0] * len(tasks)

    def work(area: np.ndarray, task: int) -> None:
        found[task] = _largest(side, *tasks[task], area)

    openmp.team().share(len(tasks), work_area, work)
    return max(found)


def tally(expected: Window, actual: Window, rule: Sequence[float], *, in_full: bool) -> list[float]:
    """TOTALS sums and PEAKS maxima, or else just a bound on the first sum, which takes a fraction of the time.

    Each task has sums of its own, so that the number of threads makes no difference.
    """
    if (len(expected.rows), len(expected.cols)) != (len(actual.rows), len(actual.cols)):
        raise ValueError("the two parts differ in shape")
    decoders, tasks = [Decoder(expected.coded), Decoder(actual.coded)], _tasks(expected)
    old, new = (*decoders[0].addresses, *expected.place()), (*decoders[1].addresses, *actual.place())
    sums, numbers = np.zeros((len(tasks), TOTALS + PEAKS)), tuple(np.array(rule, f32))

    def work(area: np.ndarray, task: int) -> None:
        _tally(old, new, *tasks[task], numbers, in_full, area, sums[task])

    openmp.team().share(len(tasks), lambda: work_area(2), work)
    return [*sums[:, :TOTALS].sum(axis=0).tolist(), *sums[:, TOTALS:].max(axis=0).tolist()]
