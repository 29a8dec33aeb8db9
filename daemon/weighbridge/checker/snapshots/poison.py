"""Seeded values that replace the weights before a reload, and that can be recognised after it.

The engine may run a forward pass on them, so they must be harmless: floats are small and finite, scales are positive,
and integers are drawn from the tensor's own values, so that an index stays in range.
"""

import math
import weakref
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from weighbridge.checker import formats
from weighbridge.checker.fingerprint import keys
from weighbridge.checker.fingerprint.slabs import slabs
from weighbridge.checker.fingerprint.tensors import as_bits
from weighbridge.checker.formats import numbers
from weighbridge.checker.model.bands import Grid, Mask
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import LiveTensor

PERIOD = 8191
"""The pattern repeats after this many elements. It is prime, so that rows differ."""
SAMPLE, MAX_PALETTE = 4096, 256
CERTAINTY_BITS = 20
"""Real weights pass for poison in about one tensor in 2**20."""


@dataclass(frozen=True, slots=True)
class Pattern:
    """Enough to make one tensor's poison again."""

    seed: int
    dtype: torch.dtype
    shape: torch.Size
    signed: bool = False
    palette: tuple[int, ...] = ()
    """The bit patterns to draw from. Empty for a float."""

    def tile(self) -> torch.Tensor:
        """The bits of one period."""
        words = keys.row_keys(self.seed * PERIOD, min(PERIOD, self.shape.numel()))
        if self.palette:
            choices = torch.tensor(self.palette, dtype=as_bits(torch.empty(0, dtype=self.dtype)).dtype, device="cpu")
            return choices[torch.from_numpy(((words >> np.uint64(32)) % np.uint64(len(choices))).astype(np.int64))]
        # FP8 codes are multiplied by a scale later, and have no precision to spare on small values.
        values = (1 + (words >> np.uint64(11)) / 2.0**53) * (1.0 if self.dtype in numbers.FP8 else 2.0**-7)
        if self.signed:
            values = np.where(words & np.uint64(2), -values, values)
        return as_bits(torch.from_numpy(values).to(self.dtype))

    @property
    def run(self) -> int:
        """How many elements in a row must match before that is no coincidence."""
        bits = math.log2(len(self.palette) or (1 + self.signed) / torch.finfo(self.dtype).eps)
        count = self.shape.numel()
        return min(count, math.ceil((math.log2(count) + CERTAINTY_BITS) / bits))

    def fits(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype is self.dtype and tensor.shape == self.shape


class Stream:
    """A pattern laid over a tensor's elements in C order."""

    def __init__(self, pattern: Pattern, device: torch.device) -> None:
        self._run, self._tiles = pattern.run, pattern.tile().to(device)

    def like(self, slab: torch.Tensor, offset: int) -> torch.Tensor:
        start, count = offset % PERIOD, slab.numel()
        if start + count > len(self._tiles):
            self._tiles = self._tiles[:PERIOD].repeat(count // PERIOD + 2)
        return self._tiles[start : start + count].view(slab.shape)

    def found_in(self, slab: torch.Tensor, offset: int) -> torch.Tensor:
        """Which elements of a slab of bits lie in a run of poison, flattened."""
        equal = (slab == self.like(slab, offset)).flatten()
        matches = int(equal.count_nonzero())
        if matches < self._run or matches == len(equal):
            return equal if matches >= self._run else equal.zero_()
        whole = len(equal) // self._run * self._run
        runs = equal[:whole].view(torch.uint8).view(-1, self._run).amin(dim=1).view(torch.bool)
        tail = equal[-self._run :].all()
        return torch.cat([runs.repeat_interleave(self._run), tail.expand(len(equal) - whole)])


# Kept with the modules and not with a checker, so that no second checker can take poison for weights.
_WRITTEN: weakref.WeakKeyDictionary[nn.Module, dict[str, Pattern]] = weakref.WeakKeyDictionary()


def is_about() -> bool:
    """Whether any tensor in this process may hold poison."""
    return bool(_WRITTEN)


def pattern_of(entry: LiveTensor) -> Pattern | None:
    """The poison that was written to the tensor, and that has not yet been seen to be gone."""
    return _WRITTEN.get(entry.module, {}).get(entry.attribute) if _WRITTEN and entry.module is not None else None


def forget(entry: LiveTensor) -> None:
    if pattern_of(entry) and entry.module is not None:
        del _WRITTEN[entry.module][entry.attribute]
        if not _WRITTEN[entry.module]:
            del _WRITTEN[entry.module]


def remains(entry: LiveTensor) -> bool:
    """Whether any of the tensor is still poison."""
    pattern = pattern_of(entry)
    if pattern and pattern.fits(entry.tensor):
        stream = Stream(pattern, entry.tensor.device)
        if any(stream.found_in(slab, offset).any() for offset, slab in slabs(as_bits(entry.tensor))):
            return True
    forget(entry)
    return False


def write(entry: LiveTensor, walk: Inventory, salt: int) -> int:
    """Poisons the tensor in place, and returns how many bytes that was."""
    tensor = entry.tensor
    repeats = any(step == 0 and length > 1 for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    if not tensor.numel() or entry.is_copy or repeats or tensor.is_complex() or entry.module is None:
        return 0
    pattern = pattern_of(entry)
    if not pattern or not pattern.fits(tensor):
        pattern = _choose(entry, walk, salt)
    if pattern is None:
        return 0
    _WRITTEN.setdefault(entry.module, {})[entry.attribute] = pattern
    with torch.inference_mode():
        grid = Grid.of(entry, walk)
        bits = grid.view(as_bits(tensor))
        rows, cols = _loaded_region(bits, grid)
        stream, everything = Stream(pattern, tensor.device), rows.all() and cols == grid.cols
        for offset, slab in slabs(bits):
            poison = stream.like(slab, offset)
            if not everything:
                top, left = divmod(offset, grid.cols)
                height = slab.numel() // slab.shape[-1]
                in_rows = torch.from_numpy(rows[np.arange(top, top + height) % grid.rows]).to(slab.device)
                in_cols = torch.arange(left, left + slab.shape[-1], device=slab.device) < cols
                poison = torch.where((in_rows[:, None] & in_cols).view(slab.shape), poison, slab)
            slab.copy_(poison)
    return grid.matrices * int(rows.sum()) * cols * tensor.element_size()


def _choose(entry: LiveTensor, walk: Inventory, salt: int) -> Pattern | None:
    tensor = entry.tensor
    seed = zlib.crc32(f"{salt}:{entry.model}:{entry.name}".encode())
    if tensor.dtype in numbers.WIDE_FLOATS + numbers.FP8:
        signed = tensor.dim() >= 2 and "scale" not in entry.attribute
        return Pattern(seed, tensor.dtype, tensor.shape, signed)
    _, first = next(slabs(as_bits(tensor)))
    sample = first.flatten()[:: max(1, first.numel() // SAMPLE) | 1].cpu().unique()
    palette = sample[:: -(-len(sample) // MAX_PALETTE)].tolist()
    if len(palette) == 1 and _is_quantised(entry, walk):
        palette.append(palette[0] ^ 1)
    # An integer tensor that holds one value, such as a counter, has no other value that is known to be safe.
    return Pattern(seed, tensor.dtype, tensor.shape, palette=tuple(palette)) if len(palette) > 1 else None


def _is_quantised(entry: LiveTensor, walk: Inventory) -> bool:
    """Whether it holds codes, scales or zero points, for which any bits are safe."""
    siblings, own = walk.siblings(entry.key), entry.name.rpartition(".")[2]
    groups = ((name, *formats.companions(name, one.tensor, siblings)) for name, one in siblings.items())
    return not own.endswith("g_idx") and any(own in group for group in groups if len(group) > 1)


def _loaded_region(bits: torch.Tensor, grid: Grid) -> tuple[Mask, int]:
    """The rows of each matrix that a loader writes, and how many of its columns.

    Besides the padding that a module declares, zeros at the end of a part are taken for padding, since kernels
    pad weights in ways that nothing declares. A tensor that is all zeros has none.
    """
    rows, cols = ~grid.rows_of(grid.padding_bands()[None])[0], grid.cols
    if grid.column or bits.dim() != 2 + grid.stacked:
        return rows, cols
    parts = [(start, stop) for _, start, stop in grid.parts if rows[start]] or [(0, grid.rows)]
    if all(bits[..., stop - 1, :].any() for _, stop in parts) and bits[..., -1].any():
        return rows, cols
    used_rows, used_cols = np.zeros(grid.matrices * grid.rows, np.bool_), np.zeros(grid.cols, np.bool_)
    for offset, slab in slabs(bits):
        used, (top, left) = (slab != 0).reshape(-1, slab.shape[-1]), divmod(offset, grid.cols)
        used_rows[top : top + len(used)] |= used.any(dim=1).cpu().numpy()
        used_cols[left : left + used.shape[1]] |= used.any(dim=0).cpu().numpy()
    if not used_cols.any():
        return rows, cols
    for start, stop in parts:
        filled = np.flatnonzero(used_rows.reshape(grid.matrices, -1)[:, start:stop].any(axis=0))
        if len(filled):
            rows[start + filled[-1] + 1 : stop] = False
    return rows, int(np.flatnonzero(used_cols)[-1]) + 1
