"""Fingerprints the tensors that a trainer holds, whole or as shards, into the bands of a manifest."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint import keys
from weighbridge.checker.fingerprint.cpu import openmp
from weighbridge.checker.fingerprint.cpu.threads import ALONE
from weighbridge.checker.fingerprint.spec import (
    FIRST_NON_FINITE,
    ITEM_BYTES,
    LOSSY_CASTS,
    Spec,
    bands_of,
    spec_of,
    stacks_experts,
)
from weighbridge.checker.fingerprint.tensors import as_bits, unreadable
from weighbridge.checker.model.slices import FLOATS, dtype_name
from weighbridge.checker.model.weights import LocalTensor
from weighbridge.checker.verify.reference.band_kernel import MAX_SIDE, add_bands, add_flaws
from weighbridge.checker.verify.reference.flaws import Flaw, signs_of

BLOCK_ELEMENTS = 1 << 20
"""The most that is cast or copied at once on the CPU. An accelerator takes 16 times as many."""

Banded = tuple[str, Spec, torch.Tensor]
"""An entry, and this shard's share of its bands: int64 (len(spec.dtypes), spec.marks + len(Flaw)), on its device."""


def banded(member: LocalTensor, dtype: torch.dtype | None) -> Iterator[Banded]:
    """The entries of one tensor. `dtype` is what floats will be cast to on their way to the engine."""
    name, tensor = member.name, member.tensor.detach()
    if reason := unreadable(tensor):
        raise BadInput(f"{name} cannot be fingerprinted: {reason}")
    held = dtype_name(tensor)
    if held not in ITEM_BYTES:
        raise BadInput(f"{name} is {held}, which no checkpoint can hold")
    stored = str(dtype).removeprefix("torch.") if dtype is not None and held in FLOATS else held
    # An engine may keep in float32 what it is sent in float32, whatever `dtype` says of the rest.
    casts = LOSSY_CASTS[stored] if stored == "float32" else ("float32",) if held == "float32" else ()
    whole, start = member.whole or tuple(tensor.shape), member.start or (0,) * tensor.dim()
    if not stacks_experts(name, whole):
        spec = spec_of(stored, whole, bands_of(name), casts)
        yield name, spec, _bands(spec, tensor, start)
        return
    spec = spec_of(stored, whole[1:], bands_of(f"{name}[0]"), casts)
    for slot, expert in enumerate(tensor if tensor.numel() else ()):
        yield f"{name}[{start[0] + slot}]", spec, _bands(spec, expert, start[1:])


def _bands(spec: Spec, tensor: torch.Tensor, start: tuple[int, ...]) -> torch.Tensor:
    shape = len(spec.dtypes), spec.marks + len(Flaw)
    if tensor.is_cpu or tensor.element_size() == 8:
        blocks = list(_blocks(tensor, start, spec.shape))
        # Casts and copies use torch's own threads.
        team = openmp.team() if tensor.is_cpu and len(spec.dtypes) == 1 and tensor.is_contiguous() else ALONE
        each = team.share(
            len(blocks),
            lambda: np.zeros(shape, np.uint64),
            lambda sums, number: _add_on_host(sums, spec, *blocks[number]),
        )
        return torch.from_numpy(np.add.reduce(each).view(np.int64)).to(tensor.device)
    bands = torch.zeros(shape, dtype=torch.int64, device=tensor.device)
    for block, row, col in _blocks(tensor, start, spec.shape):
        for own, dtype in zip(bands, spec.dtypes, strict=True):
            bits = as_bits(block.to(getattr(torch, dtype))).contiguous()
            add_bands_with_torch(own, spec, bits, row, col)
            if dtype == spec.dtype and dtype in FIRST_NON_FINITE:
                own[spec.marks :] += flaws_with_torch(spec, bits)
    return bands


def _add_on_host(sums: np.ndarray, spec: Spec, block: torch.Tensor, row: int, col: int) -> None:
    for own, dtype in zip(sums, spec.dtypes, strict=True):
        bits = as_bits(block.to(getattr(torch, dtype))).contiguous()
        unsigned = bits.cpu().numpy().view(f"u{bits.element_size()}")
        add_bands(own[: spec.marks], spec, unsigned, row, col)
        if dtype == spec.dtype:
            add_flaws(own[spec.marks :], spec, unsigned)


def flaws_with_torch(spec: Spec, bits: torch.Tensor) -> torch.Tensor:
    return torch.stack(signs_of((bits & ((1 << (8 * bits.element_size() - 1)) - 1)).max().long(), spec))


def _blocks(
    tensor: torch.Tensor, start: tuple[int, ...], whole: tuple[int, ...]
) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Matrices of bounded size that make up a shard, with their corners in the whole tensor's matrix."""
    if not tensor.numel():
        return
    if tensor.dim() < 2:
        tensor, start, whole = tensor.reshape(1, -1), (0, *(start or (0,))), (1, *(whole or (1,)))
    # Rows follow one another only from the last axis that is cut, so the axes before it are taken apart.
    apart = max((axis for axis in range(tensor.dim() - 1) if tensor.shape[axis] != whole[axis]), default=0)
    steps = [math.prod(whole[axis + 1 : -1]) for axis in range(tensor.dim() - 1)]
    width = min(tensor.shape[-1], MAX_SIDE)
    height = min(MAX_SIDE, BLOCK_ELEMENTS * (1 if tensor.is_cpu else 16) // width)
    for index in itertools.product(*map(range, tensor.shape[:apart])):
        offsets = itertools.zip_longest(start[:-1], index, fillvalue=0)
        corner = sum((first + offset) * step for (first, offset), step in zip(offsets, steps, strict=True))
        matrix = tensor[index].flatten(0, -2)
        for row, col in itertools.product(range(0, len(matrix), height), range(0, matrix.shape[1], width)):
            yield matrix[row : row + height, col : col + width], corner + row, start[-1] + col


def add_bands_with_torch(bands: torch.Tensor, spec: Spec, bits: torch.Tensor, row: int, col: int) -> None:
    """`band_kernel.add_bands` for any device, on integers of up to 4 bytes. int64 wraps around as uint64 does."""
    (rows, cols), (height, width), device = spec.axes, bits.shape, bits.device
    row_keys = torch.from_numpy(keys.row_keys(row, height).view(np.int64)).to(device)
    col_keys = torch.from_numpy(keys.column_keys(col, width).astype(np.int64)).to(device)
    terms = bits.long().bitwise_and_((1 << 8 * bits.element_size()) - 1).mul_(row_keys[:, None]).mul_(col_keys)
    bands.index_add_(0, torch.arange(row, row + height, device=device) // rows.step, terms.sum(dim=1))
    bands.index_add_(0, torch.arange(col, col + width, device=device) // cols.step + rows.bands, terms.sum(dim=0))
