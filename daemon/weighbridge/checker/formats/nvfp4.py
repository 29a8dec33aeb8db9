"""NVFP4: two E2M1 codes to a byte, one FP8 scale for every 16 along a row, and a float32 scale over those."""

from collections.abc import Mapping
from typing import Self

import torch

from weighbridge.checker.fingerprint.coded import Coded, Field, Number
from weighbridge.checker.formats import numbers
from weighbridge.checker.formats.base import Metadata, Quantised, per_row, scale_of, sibling, stack

GROUP = 16


class Nvfp4(Quantised):
    name = "NVFP4"
    is_rounded_into = swizzles = True

    def __init__(
        self, members: tuple[str, ...], pairs: torch.Tensor, scales: torch.Tensor, outer: torch.Tensor
    ) -> None:
        self.members, self.device = members, pairs.device
        self._pairs, self._scales = pairs, scales
        self.matrices, self.rows, self.cols = *scales.shape[:2], scales.shape[2] * GROUP
        self._outer = outer.expand(-1, self.rows, 1)

    @classmethod
    def find(cls, codes: str, tensors: Mapping[str, torch.Tensor], metadata: Metadata) -> Self | None:
        pairs, scale = tensors[codes], scale_of(codes, tensors)
        if pairs.dtype not in numbers.FP4_PAIRS or not scale or tensors[scale].dtype is not torch.float8_e4m3fn:
            return None
        scales = tensors[scale]
        if scales.dim() not in (2, 3) or pairs.shape != (*scales.shape[:-1], scales.shape[-1] * GROUP // 2):
            return None
        pairs, scales = stack(pairs).view(torch.uint8), stack(scales)
        name = sibling(codes, tensors, "scale_2", "global_scale", "per_tensor_scale")
        if name is None:
            return cls((codes, scale), pairs, scales, torch.ones(len(pairs), 1, 1, device=pairs.device))
        outer = per_row(tensors[name], len(scales), scales.shape[1], metadata.widths)
        return None if outer is None else cls((codes, scale, name), pairs, scales, outer)

    @property
    def _divides(self) -> bool:
        """compressed-tensors stores the reciprocal of what ModelOpt and torchao store."""
        return self.members[-1].endswith("global_scale")

    def coded(self) -> Coded:
        codes, scales = Field(self._pairs, number=Number.E2M1, bits=4), Field(self._scales, (1, GROUP))
        return Coded(self.shape, codes, scales, outer=Field(self._outer, (1, self.cols)), divides=self._divides)

    @property
    def spacing(self) -> numbers.Spacing:
        return numbers.FP4
