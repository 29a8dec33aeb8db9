"""Block FP8 whose power-of-two scales are repeated for every row, and packed four to an int32 along K."""

from collections.abc import Mapping
from typing import Self

import torch

from weighbridge.checker.fingerprint.coded import Coded, Field, Number, look_up, unpack
from weighbridge.checker.formats.base import Metadata, ceil_div, scale_of, stack
from weighbridge.checker.formats.byte_codes import ByteCodes, kind_of
from weighbridge.checker.pauses import paced

BLOCK_COLS = (128, 32, 64, 256)


class PackedUe8m0(ByteCodes):
    """Each row decodes with its own copy of the scale, as it does in the GEMM."""

    block_rows: int | None = None
    """Rows that must agree. None where the engine does not say, since scales for single rows pack the same way."""

    @classmethod
    def find(cls, codes: str, tensors: Mapping[str, torch.Tensor], metadata: Metadata) -> Self | None:
        scale = scale_of(codes, tensors)
        if kind_of(tensors[codes]) != "FP8" or not scale or tensors[scale].dtype is not torch.int32:
            return None
        if tensors[scale].shape[:-1] != tensors[codes].shape[:-1]:
            return None
        weight, words = stack(tensors[codes]), stack(tensors[scale])
        declared = metadata.block_size
        for cols in (*(declared or ())[1:], *BLOCK_COLS):
            if ceil_div(weight.shape[2], 4 * cols) == words.shape[2]:
                found = cls("block FP8 with packed UE8M0 scales", (codes, scale), weight, words, (1, cols))
                found.block_rows = declared[0] if declared and declared[1] == cols else None
                found.saturates = cols == 32
                return found
        return None

    def coded(self) -> Coded:
        scales = Field(self._grid, self.block, Number.UE8M0, bits=8)
        return super().coded()._replace(scales=scales, agreeing_rows=self.block_rows or 0)

    def block_scales(self, block_rows: int = 128) -> torch.Tensor:
        """The inverse of the packing: float32 (matrices, ceil(N / block_rows), ceil(K / k))."""
        return look_up(unpack(self._grid[:, ::block_rows], 8)[..., : ceil_div(self.cols, self.block[1])], Number.UE8M0)

    def defect(self) -> str | None:
        if not self.block_rows:
            return None
        count = ceil_div(self.cols, self.block[1])
        firsts = torch.arange(self.rows, device=self.device) // self.block_rows * self.block_rows
        total = torch.zeros((), dtype=torch.int64, device=self.device)
        for words in paced(self._grid):
            total += unpack(words ^ words[firsts], 8)[:, :count].any(dim=1).sum()
        return f"{rows} of its rows disagree with their block about its scale" if (rows := int(total)) else None
