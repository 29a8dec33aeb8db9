"""Small cases that take every path of every kernel. Their answers come from plain torch ops on the CPU."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from weighbridge.checker.fingerprint.coded import Coded, Field, Number
from weighbridge.checker.fingerprint.devices import reference
from weighbridge.checker.fingerprint.devices.queue import DeviceKernel
from weighbridge.checker.fingerprint.devices.reads import INTEGERS, BitsRead, Read, ValuesRead
from weighbridge.checker.fingerprint.jobs import MAX_OFFSET, Job, count_bands

_SUMS_EACH = 16
_BASE = 3


def _random(shape: tuple[int, ...], dtype: torch.dtype, low: int = 0, high: int = 256) -> torch.Tensor:
    raw = np.random.default_rng(shape).integers(low, high, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
    return torch.from_numpy(raw).view(dtype)


def _bits(tensor: torch.Tensor, row: int, col: int, band_rows: int, limit: int = 0) -> BitsRead:
    bands, (matrices, rows, cols) = count_bands(row, tensor.shape[1], band_rows), tensor.shape
    place = (row, col, band_rows, bands, 0, limit, matrices * bands)
    matrix_stride, row_stride, col_stride = tensor.stride()
    steps = matrix_stride, row_stride, col_stride
    return BitsRead(Job(tensor.data_ptr(), tensor.element_size(), matrices, rows, cols, *steps, *place), tensor)


def _plain_cases(device: torch.device) -> Iterator[Read]:
    for width, dtype in INTEGERS.items():
        # Only the second matrix reaches the limit, and only in one element.
        host, limit = _random((2, 11, 48 // min(width, 4)), dtype), 0x7F << 8 * width - 8
        tops = host.view(torch.uint8)[..., width - 1 :: width]
        tops[tops & 0x7F == 0x7F] = 1
        tops[1, 9, 7] = 0xFF
        stack = host.to(device)
        yield _bits(stack, 5, 77, 8, limit)
        yield _bits(stack.mT, 3, 9, 20, limit)
        yield _bits(stack[:, 1:, 1:], 2**33 + 4, 2**31 - 9, 8, limit)
    yield _bits(_random((1, 2, 1040), torch.uint8).to(device), 0, 0, MAX_OFFSET)
    yield _bits(_random((2, 3, 80), torch.uint8).to(device), 0, 0, MAX_OFFSET, 0x80)


def _coded_cases(device: torch.device) -> Iterator[Read]:
    """No value is a NaN, whose bits differ between devices. Some are -0, and some subnormal."""

    def field(rows: int, cols: int, dtype: torch.dtype, low: int = 0, high: int = 256) -> torch.Tensor:
        return _random((2, rows, cols), dtype, low, high).to(device)

    def scales(rows: int, cols: int, dtype: torch.dtype, block: tuple[int, int]) -> Field:
        return Field(field(rows, cols, dtype, 40, 70), block)

    host = _random((2, 8, 64), torch.uint8)
    host.view(-1)[:256] = torch.arange(256, dtype=torch.uint8, device="cpu")
    codes, words, shape = host.masked_fill(host & 0x7F == 0x7F, 0x80).to(device), field(8, 8, torch.int32), (2, 8, 64)
    fp8, fp4 = Field(codes, number=Number.E4M3), Field(field(8, 32, torch.uint8), number=Number.E2M1, bits=4)
    int4 = Field(words, number=Number.LESS_8, bits=4)
    packed = Field(field(8, 1, torch.int32, 0, 3), (1, 32), Number.UE8M0, 8)
    outer = scales(8, 1, torch.float32, (1, 64))
    across = Field(field(64, 1, torch.int32).mT, number=Number.UNSIGNED, bits=4, packs_rows=True, interleaved=True)
    zeros = Field(field(2, 1, torch.int32).mT, (1, 32), Number.PLUS_1, 4, packs_rows=True)
    groups = Field(field(1, 64, torch.uint8, 0, 2))
    for coded in (
        Coded(shape, fp8, scales(2, 2, torch.float32, (4, 32))),
        Coded(shape, fp8, packed, agreeing_rows=4),
        Coded(shape, Field(codes, number=Number.INT8), scales(8, 1, torch.bfloat16, (1, 64))),
        Coded(shape, fp4, scales(8, 4, torch.float8_e4m3fn, (1, 16)), outer=outer, divides=True),
        Coded(shape, int4, scales(8, 2, torch.float16, (1, 32)), outer=outer),
        Coded(shape, across, scales(8, 2, torch.float16, (1, 32)), zeros, groups=groups),
    ):
        if coded.codes is fp8 or coded.codes is int4:  # Their bits are read along with their values.
            yield _bits(coded.codes.tensor[:, :3], 0, 0, 2)
            yield _bits(coded.codes.tensor[:, 3:], 3, 0, 2)
        yield ValuesRead(coded, 0)


def reads_on(device: torch.device) -> list[Read]:
    cases = [*_plain_cases(device), *_coded_cases(device)]
    return [
        read._replace(job=read.job.moved(-out)) if isinstance(read, BitsRead) else read._replace(out=out)
        for read, out in zip(cases, range(_BASE, _BASE + _SUMS_EACH * len(cases), _SUMS_EACH), strict=True)
    ]


def _answers(kernel: DeviceKernel, device: torch.device) -> list[int]:
    reads = reads_on(device)
    out = torch.zeros(_SUMS_EACH * len(reads), dtype=torch.int64, device=device)
    kernel(reads, out, _BASE)
    sums: list[int] = out.tolist()
    for read in reads:  # Of a count, only whether it is zero means anything.
        counts = range(read.out + 1, read.end, 2) if isinstance(read, ValuesRead) else range(read.job.found, read.end)
        for place in counts:
            sums[place - _BASE] = bool(sums[place - _BASE])
    return sums


@functools.cache
def _expected() -> list[int]:
    return _answers(reference.run, torch.device("cpu"))


def gives_known_answers(kernel: DeviceKernel, device: torch.device) -> bool:
    return _answers(kernel, device) == _expected()
