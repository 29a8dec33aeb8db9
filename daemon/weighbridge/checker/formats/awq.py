"""AWQ INT4: `qweight` (K, N / 8), `qzeros` (groups, N / 8) and `scales` (groups, N), packed along N."""

from collections.abc import Mapping
from typing import Self

import torch

from weighbridge.checker.fingerprint.coded import Coded, Field, Number
from weighbridge.checker.formats.base import Metadata, Quantised, sibling, stack


class Awq(Quantised):
    name = "AWQ INT4"

    def __init__(
        self, members: tuple[str, ...], words: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor
    ) -> None:
        self.members, self.device = members, words.device
        self._words, self._scales, self._zeros = words, scales, zeros
        self.matrices, self.rows, self.cols = len(words), scales.shape[2], words.shape[1]
        self._group = self.cols // scales.shape[1]

    @classmethod
    def find(cls, codes: str, tensors: Mapping[str, torch.Tensor], metadata: Metadata) -> Self | None:
        scale, zero = sibling(codes, tensors, "scales"), sibling(codes, tensors, "qzeros")
        if not scale or not zero or {tensors[name].dim() for name in (codes, scale, zero)} not in ({2}, {3}):
            return None
        words, scales, zeros = (stack(tensors[name]) for name in (codes, scale, zero))
        matrices, groups, channels = scales.shape
        if {words.dtype, zeros.dtype} != {torch.int32} or not groups or words.shape[1] % groups:
            return None
        if (len(words), words.shape[2] * 8) != (matrices, channels) or zeros.shape != (matrices, groups, channels // 8):
            return None
        return cls((codes, scale, zero), words, scales, zeros)

    def coded(self) -> Coded:
        block = (1, self._group)
        codes = Field(self._words.mT, number=Number.UNSIGNED, bits=4, packs_rows=True, interleaved=True)
        zeros = codes._replace(tensor=self._zeros.mT, block=block)
        return Coded(self.shape, codes, Field(self._scales.mT, block), zeros)
