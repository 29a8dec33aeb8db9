"""The fingerprint in plain torch integer ops: the reference for the kernels, and the fallback on any device."""

from collections.abc import Callable, Sequence

import torch

from weighbridge.checker.fingerprint import keys
from weighbridge.checker.fingerprint.devices.reads import BitsRead, Read, ValuesRead
from weighbridge.checker.fingerprint.jobs import MAX_OFFSET, Job
from weighbridge.checker.fingerprint.slabs import slabs
from weighbridge.checker.pauses import pause_point

CHUNK_ELEMENTS = 1 << 21


def signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


def _shift(words: torch.Tensor, bits: int) -> torch.Tensor:
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def _mix(words: torch.Tensor) -> torch.Tensor:
    words = (words ^ _shift(words, 30)) * signed(keys.MIX_A)
    words = (words ^ _shift(words, 27)) * signed(keys.MIX_B)
    return words ^ _shift(words, 31)


def _column_keys(columns: torch.Tensor) -> torch.Tensor:
    words = (columns + keys.COLUMN_START) & keys.LOW_31
    words = ((words ^ (words >> 16)) * keys.COLUMN_A) & keys.LOW_31
    words = ((words ^ (words >> 15)) * keys.COLUMN_B) & keys.LOW_31
    return ((words ^ (words >> 16)) << 1) | 1


def add(bits: torch.Tensor, job: Job, out: torch.Tensor) -> None:
    """Adds the job's sums to `out` (int64, on the same device). `bits` is its memory as (matrices, rows, cols)."""
    width = min(job.cols, CHUNK_ELEMENTS)
    height = min(job.rows, CHUNK_ELEMENTS // width)
    depth = CHUNK_ELEMENTS // (width * height)

    def positions(start: int, step: int, end: int) -> torch.Tensor:
        return torch.arange(start, min(start + step, end), device=bits.device)

    for left in range(0, job.cols, width):
        column_keys = _column_keys(positions(left, width, job.cols) + job.col)
        for top in range(0, job.rows, height):
            rows = positions(top, height, job.rows) + job.row
            row_keys = _mix((rows + 1) * signed(keys.ROW_STEP)) | 1
            bands = rows // job.band_rows - job.row // job.band_rows + job.out
            for first in range(0, job.matrices, depth):
                words = bits[first : first + depth, top : top + height, left : left + width].to(torch.int64)
                words = _mix(words) if job.width == 8 else words & ((1 << 8 * job.width) - 1)
                places = positions(first, depth, job.matrices)[:, None] * job.bands + bands
                out.index_add_(0, places.flatten(), ((words * column_keys).sum(-1) * row_keys).flatten())
                pause_point(launched=True)


Add = Callable[[torch.Tensor, Job, torch.Tensor], None]


def _scan(bits: torch.Tensor, job: Job, out: torch.Tensor) -> None:
    low = (1 << 8 * job.width - 1) - 1
    for offset, slab in slabs(bits):
        hits = slab == job.limit if job.limit > low else slab & low >= job.limit
        first, count = job.found + offset // (job.rows * job.cols), len(slab) if slab.dim() == 3 else 1
        out[first : first + count] += hits.reshape(count, -1).any(dim=1)


def _add_values(read: ValuesRead, out: torch.Tensor, add: Add) -> None:
    coded, (matrices, rows, cols), run = read.coded, read.coded.shape, read.coded.agreeing_rows or 1
    step = max(1, CHUNK_ELEMENTS // cols // run) * run
    for matrix in range(matrices):
        for start in range(0, rows, step):
            part, place = (matrix, start, min(start + step, rows)), read.out + 2 * matrix
            bits = (coded.codes_of(*part) * coded.scales_of(*part) + 0.0).view(torch.int32)
            add(bits[None], Job(0, 4, 1, len(bits), cols, 0, 0, 0, start, 0, MAX_OFFSET, 1, place), out)
            if coded.agreeing_rows:
                grid = coded.scale_grid(*part).view(torch.int32)
                out[place + 1] += (grid != grid[torch.arange(len(grid), device=grid.device) // run * run]).any()


def run(reads: Sequence[Read], out: torch.Tensor, base: int, add: Add = add) -> None:
    """A `DeviceKernel`."""
    for read in reads:
        if isinstance(read, BitsRead):
            add(bits := read.bits(), job := read.job.moved(base), out)
            if job.limit:
                _scan(bits, job, out)
        else:
            _add_values(read._replace(out=read.out - base), out, add)
