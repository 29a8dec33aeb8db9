"""Fingerprints of numpy arrays, such as views of a checkpoint file. Imports no torch, and releases the GIL."""

from typing import Any

import numpy as np
import numpy.typing as npt

from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint.cpu.sums import Work
from weighbridge.checker.fingerprint.cpu.threads import Team
from weighbridge.checker.fingerprint.jobs import Job, steps_of, sums_for
from weighbridge.checker.fingerprint.keys import Sums


def fingerprint_array(array: npt.NDArray[Any], row: int = 0, col: int = 0, *, threads: int = 1) -> int:
    """The fingerprint of a shard whose corner is at (row, col) of the whole tensor."""
    return int(array_band_sums(array, 0, row, col, threads=threads)[0])


def array_band_sums(array: npt.NDArray[Any], band_rows: int, row: int = 0, col: int = 0, *, threads: int = 1) -> Sums:
    """The fingerprint in parts, one for each band of the whole tensor that the shard touches. 0 rows: one band."""
    if array.dtype.hasobject or array.itemsize not in (1, 2, 4, 8, 16):
        raise BadInput(f"an array of {array.dtype} has no fingerprint")
    array = np.atleast_1d(array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.itemsize == 16:
        array, col = np.ascontiguousarray(array).view(np.uint64), 2 * col
    width = array.itemsize
    if any(step % width for step in array.strides) or steps_of(array.shape, array.strides, False) is None:
        array = np.ascontiguousarray(array)
    _, bands, band_rows = sums_for(array.shape, False, row, col, band_rows)
    sums = np.zeros(bands, np.uint64)
    if array.size:
        steps = steps_of(array.shape, tuple(step // width for step in array.strides), False)
        assert steps is not None
        job = Job._make((array.ctypes.data, width, *steps, row, col, band_rows, bands, 0, 0, 0))
        Work([job]).add_all(sums, Team(threads))
    return sums
