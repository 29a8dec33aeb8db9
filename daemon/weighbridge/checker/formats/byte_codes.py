"""What the formats with one byte for each code share."""

import torch

from weighbridge.checker.fingerprint.coded import NUMBER_OF, Coded, Field
from weighbridge.checker.formats import numbers
from weighbridge.checker.formats.base import Quantised


class ByteCodes(Quantised):
    """FP8 or INT8 codes under a grid of scales, one for each block."""

    is_rounded_into = True
    saturates = False

    def __init__(
        self, name: str, members: tuple[str, ...], codes: torch.Tensor, grid: torch.Tensor, block: tuple[int, int]
    ) -> None:
        self.name, self.members, self.device = name, members, codes.device
        self.bytes, self.dtype, self.block = codes.view(torch.uint8), codes.dtype, block
        self.matrices, self.rows, self.cols = codes.shape
        self._grid = grid
        self.zero_points: torch.Tensor | None = None

    def coded(self) -> Coded:
        codes = Field(self.bytes, number=NUMBER_OF[self.dtype])
        zeros = None if self.zero_points is None else Field(self.zero_points, self.block)
        return Coded(self.shape, codes, numbers.scale_field(self._grid, self.block), zeros)

    @property
    def spacing(self) -> numbers.Spacing:
        is_integer = self.dtype is torch.int8
        return numbers.INTEGER if is_integer else numbers.fp8_spacing(self.dtype, saturates=self.saturates)


def kind_of(codes: torch.Tensor) -> str | None:
    if codes.dim() not in (2, 3):
        return None
    return "FP8" if codes.dtype in numbers.FP8 else "INT8" if codes.dtype is torch.int8 else None
