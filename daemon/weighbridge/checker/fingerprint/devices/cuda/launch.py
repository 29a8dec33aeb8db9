"""Launches the Triton kernels. They add into device memory, and nothing here waits for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from weighbridge.checker.fingerprint import keys
from weighbridge.checker.fingerprint.coded import TABLES
from weighbridge.checker.fingerprint.devices.cuda import bits, tiles, values
from weighbridge.checker.fingerprint.devices.cuda.tiles import Variant
from weighbridge.checker.fingerprint.devices.reads import Read

KERNELS: dict[Variant, Any] = {
    Variant.ROWS: bits.sum_rows,
    Variant.COLUMNS: bits.sum_columns,
    Variant.STRIDED: bits.sum_strided,
    Variant.BYTE_CODES: values.sum_byte_codes,
    Variant.NIBBLE_CODES: values.sum_nibble_codes,
    Variant.ANY_CODES: values.sum_any_codes,
}
"""Each is compiled once: all that differs between tensors comes from the table."""

_ROW_KEYS = keys.row_keys(0, tiles.KEYS).view(np.int64)
_COLUMN_KEYS = keys.column_keys(0, tiles.KEYS).view(np.int64)
_TABLES = TABLES.numpy().view(np.int64).ravel()


def options(variant: Variant) -> dict[str, Any]:
    # A fused multiply-add would round a tiny negative value to -0, where the CPU gives 0.
    chosen = {"num_warps": 1, "enable_fp_fusion": False}
    # Left to itself, the assembler of Triton 3.6 spills a few of this one's registers to save some.
    return chosen | {"maxnreg": 128} if variant is Variant.BYTE_CODES and not torch.version.hip else chosen


def upload(parts: Sequence[tiles.Integers], device: torch.device) -> Sequence[torch.Tensor]:
    """In one copy. It is from pinned memory, since a copy from any other may wait for the device."""
    sizes = [len(part) // 2 * 2 + 2 for part in parts]  # Each stays aligned, or Triton would compile anew.
    host = torch.empty(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=torch.cuda.is_initialized())
    for place, part in zip(host.split(sizes), parts, strict=True):
        place.numpy()[: len(part)] = part
    return host.to(device, non_blocking=True).split(sizes)


def start(launch: tiles.Launch, table: torch.Tensor, out: torch.Tensor, *constants: torch.Tensor) -> None:
    with torch.cuda.device(out.device if out.is_cuda else -1):
        kernel = KERNELS[launch.variant][(launch.programs,)]
        kernel(table, launch.start, launch.tasks, out, *constants, **options(launch.variant))


def run(reads: Sequence[Read], out: torch.Tensor, base: int) -> None:
    """A `DeviceKernel`. The keys go along each time, for the reason that `TABLES` gives."""
    plan = tiles.plan(reads, base)
    parts = plan.table, _ROW_KEYS[: plan.rows], _COLUMN_KEYS[: -(-plan.cols // 2)], _TABLES
    table, row_keys, column_keys, tables = upload(parts, out.device)
    for launch in plan.launches:
        start(launch, table, out, row_keys, column_keys.view(torch.int32), tables.view(torch.float32))
