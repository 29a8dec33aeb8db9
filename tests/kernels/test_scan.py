"""The loop that sums rows and looks for non-finite values at once."""

import itertools

import numba
import numpy as np
import pytest
import torch

from tests.kernels.test_fingerprint import by_definition, random_tensor
from weighbridge.checker.fingerprint import keys
from weighbridge.checker.fingerprint.cpu import vectors
from weighbridge.checker.fingerprint.finite import limit_of
from weighbridge.checker.fingerprint.tensors import Batch, Piece


def scanned(tensor, **place):
    batch = Batch()
    at = batch.add(Piece(tensor, **place), limit=limit_of(tensor.dtype))
    sums, found = batch.collect()[at : at + 2]
    return int(sums.sum(dtype=np.uint64)), bool(found.any())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("rows", [4, 7, 262])
def test_a_scan_changes_no_sum(rows, dtype):
    tensor = random_tensor((rows, 131), dtype)[:, 3:]
    assert scanned(tensor, row=5, col=9, band_rows=3)[0] == by_definition(tensor, 5, 9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_lone_nan_is_found_at_every_place_and_none_beside_the_view(dtype):
    largest = torch.finfo(dtype).max
    whole = torch.tensor([largest, -largest]).repeat(10, 33).to(dtype)
    for row, col in itertools.product(range(10), range(66)):
        before, whole[row, col] = whole[row, col].clone(), torch.nan if col % 2 else -torch.nan
        assert scanned(whole[:9, 1:65])[1] == (row < 9 and 1 <= col < 65)
        whole[row, col] = before


@pytest.mark.parametrize("register_bytes", [32, 64], ids=["AVX2", "AVX-512"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_both_sizes_of_vector_give_the_same_on_any_processor(dtype, register_bytes):
    info, table = np.iinfo(dtype), keys.column_keys(0, 192)
    rows = np.random.default_rng(0).integers(0, info.max, (4, 192), dtype) & dtype(info.max ^ 1 << info.bits - 2)
    rows[2, 150] = info.max - 1
    scan = vectors.row_scanner(rows.itemsize, register_bytes)
    found = numba.njit(lambda a, b, c, d: scan(a, b, c, d))(rows.ctypes.data, *[rows[0].nbytes] * 2, table.ctypes.data)
    assert list(found) == [*(rows.astype(np.uint64) @ table.astype(np.uint64)), info.max // 2 - 1]
