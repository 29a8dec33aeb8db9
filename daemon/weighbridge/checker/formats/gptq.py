"""GPTQ INT4 and INT8: `qweight` (K / 8, N) packed along K, `qzeros` packed along N, `scales`, and perhaps `g_idx`."""

from collections.abc import Mapping
from typing import Self

import torch

from weighbridge.checker.fingerprint.coded import Coded, Field, Number
from weighbridge.checker.formats.base import Metadata, Quantised, ceil_div, sibling, stack


class Gptq(Quantised):
    def __init__(self, members: tuple[str, ...], tensors: Mapping[str, torch.Tensor], bits: int) -> None:
        self.name, self.members, self._bits = f"GPTQ INT{bits}", members, bits
        self._words, self._scales, self._zeros = (stack(tensors[name]) for name in members[:3])
        self._order = tensors[members[3]].detach().reshape(len(self._words), -1) if len(members) > 3 else None
        self.device = self._words.device
        self.matrices, self.rows, self.cols = len(self._words), self._words.shape[2], self._words.shape[1] * 32 // bits

    @classmethod
    def find(cls, codes: str, tensors: Mapping[str, torch.Tensor], metadata: Metadata) -> Self | None:
        scale, zero = sibling(codes, tensors, "scales"), sibling(codes, tensors, "qzeros")
        if not scale or not zero or {tensors[name].dim() for name in (codes, scale, zero)} not in ({2}, {3}):
            return None
        words, scales, zeros = (stack(tensors[name]) for name in (codes, scale, zero))
        matrices, groups, channels = scales.shape
        if {words.dtype, zeros.dtype} != {torch.int32} or (len(words), words.shape[2]) != (matrices, channels):
            return None
        bits = next((bits for bits in (4, 8) if zeros.shape == (matrices, groups, channels * bits / 32)), 0)
        if not bits or not groups:
            return None
        cols, order = words.shape[1] * 32 // bits, sibling(codes, tensors, "g_idx")
        if order and tensors[order].numel():
            return (
                cls((codes, scale, zero, order), tensors, bits) if tensors[order].numel() == matrices * cols else None
            )
        return cls((codes, scale, zero), tensors, bits) if cols % groups == 0 else None

    def coded(self) -> Coded:
        block = (1, ceil_div(self.cols, self._scales.shape[1]))
        codes = Field(self._words.mT, number=Number.UNSIGNED, bits=self._bits)
        # The format stores each zero point less one.
        zeros = Field(self._zeros.mT, block, Number.PLUS_1, self._bits, packs_rows=True)
        groups = None if self._order is None else Field(self._order[:, None])
        return Coded(self.shape, codes, Field(self._scales.mT, block), zeros, groups=groups)
