"""Reads of some tensors on the CPU, to be made again of any others that have their dtypes, shapes and strides.

A large read empties the caches, and the first call into numpy, numba or torch after it takes tens of
microseconds. So a playback avoids them. It is a block of integers, and two C functions that work in it.
"""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from numba import carray

from weighbridge.checker.fingerprint.coded import TABLES
from weighbridge.checker.fingerprint.cpu import openmp, samples
from weighbridge.checker.fingerprint.cpu.decoding import WORK_BYTES
from weighbridge.checker.fingerprint.cpu.intrinsics import native, pointer_to
from weighbridge.checker.fingerprint.cpu.sums import Work
from weighbridge.checker.fingerprint.jobs import Job
from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.probes import Gather, Probe, gather

# The head of a block, which its gathers follow. Places count integers from its start. From `_DONE` on, results.
_GATHER_COUNT, _TABLES, _CODED, _ROWS, _ROW_COUNT, _STEP, _IN_ROWS, _HEIGHT, _WIDTH, _LIMIT = range(10)
_VALUES, _RULE, _DONE, _LARGEST, _BEYOND, _LARGER, _NON_FINITE, _MISPLACED, _HEAD = range(10, 19)
_GATHER_FIELDS = 2 + len(Gather._fields)
"""Its address, its own fields, and its place."""


@native
def _play(address: Any) -> None:
    head = carray(address, _HEAD, np.int64)
    block = np.int64(head.ctypes.data)
    for one in carray(pointer_to(block + 8 * _HEAD), (head[_GATHER_COUNT], _GATHER_FIELDS), np.int64):
        out = carray(pointer_to(block + 8 * one[7]), (one[1], one[2]), np.uint8)
        gather(one[0], one[3], one[4], one[5], one[6], out)
    if head[_CODED]:
        floats, work = carray(address, _HEAD, np.float64), np.empty(2 * WORK_BYTES + 64, np.uint8)
        rows = carray(pointer_to(block + 8 * head[_ROWS]), head[_ROW_COUNT], np.int64)
        values = carray(pointer_to(head[_VALUES]), (head[_HEIGHT], head[_WIDTH]), np.float32)
        points = block + 8 * head[_CODED], head[_TABLES], rows, head[_STEP], head[_IN_ROWS] != 0, work, floats[_LIMIT]
        if head[_RULE]:
            rule = carray(pointer_to(head[_RULE]), samples.RULE_LENGTH, np.float32)
            counts = samples.hold_kernel(*points, values, rule, np.zeros(len(values), np.bool_))
            head[_BEYOND], head[_LARGER], head[_NON_FINITE], head[_MISPLACED] = counts
        else:
            floats[_LARGEST] = samples.take_kernel(*points, values)
    head[_DONE] = 1


class Recording:
    """It holds no reference to a tensor. Its tensors are known by their places in a list."""

    def __init__(
        self,
        jobs: Sequence[tuple[int, Job]],
        places: Sequence[tuple[int, int, int]],
        gathers: Sequence[tuple[int, Gather]],
        stencil: samples.Stencil | None,
        limit: float,
    ) -> None:
        """Each job and gather comes with its tensor, and a job's address is an offset in that. `places` are a batch's.

        `limit` is the sample's.
        """
        self._work, self._sources = Work([job for _, job in jobs]), [source for source, _ in jobs]
        self._flags = [job.found + matrix for _, job in jobs if job.limit for matrix in range(job.matrices)]
        self._sums = array("Q", bytes(8 * max((start + count * bands for start, count, bands in places), default=0)))
        block = array("q", bytes(8 * (_HEAD + _GATHER_FIELDS * len(gathers))))
        self._addresses: list[tuple[int, int]] = []
        """The place of each address in the block, and its tensor."""
        self.places, self.shape = places, stencil.first.shape if stencil else (0, 0)
        self.gathered: list[tuple[int, int, int]] = []
        """For each gather: its place in the block, its bytes, and those of an element."""
        block[_GATHER_COUNT] = len(gathers)
        for index, (source, one) in enumerate(gathers):
            at = _HEAD + index * _GATHER_FIELDS
            self._addresses.append((at, source))
            self.gathered.append((len(block), one.count * one.width, one.width))
            block[at + 1 : at + _GATHER_FIELDS] = array("q", (*one, len(block)))
            block.frombytes(bytes(-(-one.count * one.width // 8) * 8))
        if stencil:
            integers, rows, step, in_rows, shape, _ = stencil.first
            self._addresses += [(len(block) + place, source) for place, source in stencil.sources]
            own = TABLES.data_ptr(), len(block), len(block) + len(integers), len(rows), step, in_rows, *shape
            block[_TABLES:_VALUES] = array("q", own) + array("q", array("d", [limit]).tobytes())
            block.extend([*integers, *rows.tolist()])
        self._last: tuple[object, array[int]] = None, block
        """The last rows that were asked for, and the block that has them."""
        self._values = array("f", bytes(4 * self.shape[0] * self.shape[1]))

    def play(
        self,
        addresses: Sequence[int],
        rows: npt.NDArray[np.int64] | None,
        earlier: "Playback | None" = None,
        rule: Sequence[float] = (),
    ) -> "Playback | None":
        """None if a job's `limit` found anything. The caller vouches for the memory, and for the sample's `rows`.

        With an `earlier` playback, the sample is held against that one's by the `rule`, and is not kept.
        """
        last_rows, block = self._last
        if rows is not last_rows and rows is not None:
            self._last = _, block = rows, block[: block[_ROWS]] + array("q", rows.tolist())
        block, sums, floats = block[:], self._sums[:], array("f", rule)
        values = earlier.values if earlier else self._values[:]
        for place, source in self._addresses:
            block[place] = addresses[source]
        block[_VALUES], block[_RULE] = values.buffer_info()[0], floats.buffer_info()[0] if earlier else 0

        work = self._work.shifted([addresses[source] for source in self._sources])
        work.add_all(sums, openmp.team(), partial(_play().ctypes, block.buffer_info()[0]))
        if not block[_DONE]:  # A C function cannot raise.
            raise MemoryError("there was no memory for the sampling kernel")
        return None if any(map(sums.__getitem__, self._flags)) else Playback(self, block, sums, values)


class Playback(NamedTuple):
    recording: Recording
    block: "array[int]"
    sums: "array[int]"
    values: "array[float]"

    def collected(self) -> list[Sums]:
        """As `Batch.collect` returns them."""
        sums = np.frombuffer(self.sums, np.uint64)
        return [sums[at : at + count * bands].reshape(count, bands) for at, count, bands in self.recording.places]

    def gathered(self, index: int) -> bytes:
        start, size, _ = self.recording.gathered[index]
        return self.block[start : start - -size // 8].tobytes()[:size]

    def probe(self, index: int) -> Probe:
        return np.frombuffer(self.gathered(index), np.uint8).reshape(-1, self.recording.gathered[index][2])

    def sample(self) -> samples.Values:
        return np.frombuffer(self.values, np.float32).reshape(self.recording.shape)

    @property
    def largest(self) -> float:
        return array("d", self.block[_LARGEST : _LARGEST + 1].tobytes())[0]

    @property
    def departures(self) -> Sequence[int]:
        """The four numbers of `samples.Departures`."""
        return self.block[_BEYOND:_HEAD]
