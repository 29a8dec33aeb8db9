"""How a tensor is cut up, so that a fingerprint can say where it changed."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.tensors import Batch, Piece
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import LiveTensor
from weighbridge.checker.model.weights import PADDING, Rows

BAND_BYTES = 32 << 10
"""A band's sum takes 8 bytes, so a large tensor's sums are at most 1/4096 of its size."""
MIN_BANDS, MAX_BANDS, MAX_STACKED_BANDS = 8, 64, 16
MAX_COLUMN = 1 << 14
"""A vector up to this long is read as a column, which locates a change. A longer one is a row, which is fast."""
MAX_SMALL_STACK = 16

Mask = npt.NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Grid:
    """A tensor as matrices of rows, in bands that never straddle two parts."""

    matrices: int
    rows: int
    cols: int
    band_rows: int
    stacked: bool = False
    """Each matrix is keyed on its own, so that it is recognised in any slot."""
    column: bool = False
    experts: bool = False
    parts: tuple[Rows, ...] = ()

    @classmethod
    def of(cls, entry: LiveTensor, inventory: Inventory) -> "Grid":
        return cls.over(entry.tensor, bool(inventory.experts_of(entry)), inventory.rows_of(entry))

    @classmethod
    def over(cls, tensor: torch.Tensor, experts: bool = False, parts: tuple[Rows, ...] = ()) -> "Grid":
        return cls._of_form(tensor.shape, tensor.element_size(), experts, parts)

    @classmethod
    @functools.lru_cache(maxsize=4096)
    def _of_form(cls, shape: torch.Size, width: int, experts: bool, parts: tuple[Rows, ...]) -> "Grid":
        if not shape.numel():
            return cls(1, 1, 0, 1)
        stacked = experts or (
            len(shape) >= 3 and (shape[0] <= MAX_SMALL_STACK or shape.numel() * width >= shape[0] * BAND_BYTES)
        )
        column = len(shape) == 1 and not stacked and (bool(parts) or shape[0] <= MAX_COLUMN)
        inner = (*shape, 1) if column else tuple(shape[stacked:]) or (1,)
        rows, cols = math.prod(inner[:-1]), inner[-1]
        bands = rows * cols * width // BAND_BYTES
        bands = min(max(bands, 1), MAX_STACKED_BANDS) if stacked else min(max(bands, MIN_BANDS), MAX_BANDS)
        return cls(shape[0] if stacked else 1, rows, cols, -(-rows // bands), stacked, column, experts, parts)

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor with its columns last, and with a dimension for rows if it is a stack."""
        if self.column:
            return tensor.unsqueeze(1)
        while tensor.dim() < (3 if self.stacked else 1):
            tensor = tensor.unsqueeze(min(1, tensor.dim()))
        return tensor

    def whole(self, tensor: torch.Tensor) -> Piece:
        return Piece(self.view(tensor), 0, 0, self.band_rows if self.cols else 0, self.stacked)

    def pieces(self, tensor: torch.Tensor) -> list[Piece]:
        """Their sums, side by side, are the tensor's: an array of (matrices, bands)."""
        if not self.parts:
            return [self.whole(tensor)]
        view = self.view(tensor)
        return [
            Piece(view.narrow(-2, start, stop - start), start, 0, self.band_rows, self.stacked)
            for _, start, stop in self.parts
        ]

    def edges(self) -> npt.NDArray[np.int64]:
        """The first row of each band, and then the number of rows."""
        cuts = {*range(0, self.rows, self.band_rows), *(start for _, start, _ in self.parts), self.rows}
        return np.array(sorted(cuts), np.int64)

    def padding_bands(self) -> Mask:
        starts = self.edges()[:-1]
        padded = np.zeros(len(starts), np.bool_)
        for name, start, stop in self.parts:
            if name == PADDING:
                padded |= (start <= starts) & (starts < stop)
        return padded

    def rows_of(self, bands: Mask) -> Mask:
        """(matrices, rows) from (matrices, bands)."""
        return np.repeat(bands, np.diff(self.edges()), axis=1)


def add_tensor(batch: Batch, grid: Grid, tensor: torch.Tensor, limit: int = 0) -> list[int]:
    """A `limit` is looked for in each part by itself."""
    if limit or [start for _, start, _ in grid.parts if start % grid.band_rows]:
        return [batch.add(piece, checked=True, limit=limit) for piece in grid.pieces(tensor)]
    return [batch.add(grid.whole(tensor), checked=True)]


def join(collected: Sequence[Sums], places: Sequence[int]) -> Sums:
    return collected[places[0]] if len(places) == 1 else np.hstack([collected[place] for place in places])


def corner(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The part of a table that was there before it grew."""
    return tensor if tensor.shape == shape else tensor[tuple(slice(length) for length in shape)]


def has_grown(shape: Sequence[int], before: Sequence[int]) -> bool:
    """Whether one dimension got longer, and no other changed."""
    if shape == before or len(shape) != len(before) or 0 in before:
        return False
    changes = [now - then for now, then in zip(shape, before, strict=True) if now != then]
    return len(changes) == 1 and changes[0] > 0
