"""MXFP4: two E2M1 codes to a byte, with one UE8M0 scale for every 32 along a row."""

from collections.abc import Mapping
from typing import Self

import torch

from weighbridge.checker.fingerprint.coded import Coded, Field, Number
from weighbridge.checker.formats import numbers
from weighbridge.checker.formats.base import Metadata, Quantised, scale_of, stack

GROUP = 32


class Mxfp4(Quantised):
    name = "MXFP4"
    is_rounded_into = swizzles = True

    def __init__(self, members: tuple[str, ...], pairs: torch.Tensor, scales: torch.Tensor) -> None:
        self.members, self.device = members, pairs.device
        self._pairs, self._scales = pairs, scales
        self.matrices, self.rows, self.cols = *scales.shape[:2], scales.shape[2] * GROUP

    @classmethod
    def find(cls, codes: str, tensors: Mapping[str, torch.Tensor], metadata: Metadata) -> Self | None:
        pairs, scale = tensors[codes], scale_of(codes, tensors)
        if pairs.dtype not in numbers.FP4_PAIRS or not scale or tensors[scale].dim() not in (2, 3):
            return None
        scales = tensors[scale]
        # Engines also hold these scales as floats, but int8 codes under float scales are plain INT8.
        if scales.dtype not in numbers.UE8M0 + (() if pairs.dtype is torch.int8 else numbers.WIDE_FLOATS):
            return None
        # gpt-oss gives each group's 16 bytes a dimension of their own.
        if pairs.shape not in ((*scales.shape[:-1], scales.shape[-1] * GROUP // 2), (*scales.shape, GROUP // 2)):
            return None
        pairs = pairs.detach().view(torch.uint8)
        return cls((codes, scale), pairs if scales.dim() == 3 else pairs[None], stack(scales))

    def coded(self) -> Coded:
        codes = Field(self._pairs.flatten(2), number=Number.E2M1, bits=4)
        return Coded(self.shape, codes, numbers.scale_field(self._scales, (1, GROUP)))

    @property
    def spacing(self) -> numbers.Spacing:
        return numbers.SATURATING_FP4
