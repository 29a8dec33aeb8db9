"""Looks for NaNs and infinities. The kernels do so while they fingerprint, by the limit that a job carries."""

import functools

import numpy as np
import numpy.typing as npt
import torch

from weighbridge.checker.fingerprint.spec import FIRST_NON_FINITE, first_nan
from weighbridge.checker.fingerprint.tensors import Batch, Piece

_ONLY_NAN = {"float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80, "float8_e8m0fnu": 0xFF}


@functools.cache
def limit_of(dtype: torch.dtype, *, only_nan: bool = False) -> int:
    """As `Job.limit`. 0 for a dtype that is always finite."""
    name = str(dtype).removeprefix("torch.")
    if name not in FIRST_NON_FINITE:
        return _ONLY_NAN.get(name, 0)
    return first_nan(name) if only_nan else FIRST_NON_FINITE[name]


def matrices_that_reach(limit: int, tensor: torch.Tensor, *, stacked: bool = False) -> npt.NDArray[np.bool_]:
    batch = Batch()
    place = batch.add(Piece(tensor, stacked=stacked), limit=limit)
    return batch.collect()[place + 1][:, 0] != 0


def non_finite_matrices(tensor: torch.Tensor, *, stacked: bool) -> npt.NDArray[np.bool_]:
    """(matrices, 2): whether each has a value that is not finite, and whether it has a NaN."""
    limits = limit_of(tensor.dtype), limit_of(tensor.dtype, only_nan=True)
    return np.stack([matrices_that_reach(limit, tensor, stacked=stacked) for limit in limits], axis=1)


def has_non_finite(tensor: torch.Tensor, *, is_scale: bool = False) -> bool:
    """`is_scale`: unsigned bytes are UE8M0."""
    limit = limit_of(torch.float8_e8m0fnu if is_scale and tensor.dtype is torch.uint8 else tensor.dtype)
    return bool(limit and matrices_that_reach(limit, tensor)[0])
