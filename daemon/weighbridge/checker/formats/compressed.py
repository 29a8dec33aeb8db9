"""compressed-tensors' packed integers: `weight_packed` (N, K / 8) along K, with `weight_scale` (N, groups)."""

from collections.abc import Mapping
from typing import Self

import torch

from weighbridge.checker.fingerprint.coded import Coded, Field, Number
from weighbridge.checker.formats import numbers
from weighbridge.checker.formats.base import Metadata, Quantised, ceil_div, sibling, stack


class CompressedInt(Quantised):
    def __init__(
        self, members: tuple[str, ...], words: torch.Tensor, scales: torch.Tensor, bits: int, cols: int
    ) -> None:
        self.name, self.members, self.device = f"compressed-tensors INT{bits}", members, words.device
        self._words, self._scales, self._bits = words, scales, bits
        self._zeros: torch.Tensor | None = None
        self._order: torch.Tensor | None = None
        self.matrices, self.rows, self.cols = *words.shape[:2], cols

    @classmethod
    def find(cls, codes: str, tensors: Mapping[str, torch.Tensor], metadata: Metadata) -> Self | None:
        words, scale = tensors[codes], sibling(codes, tensors, "scale")
        if not codes.endswith("_packed") or words.dtype is not torch.int32 or words.dim() not in (2, 3) or not scale:
            return None
        if tensors[scale].dtype not in numbers.WIDE_FLOATS or tensors[scale].shape[:-1] != words.shape[:-1]:
            return None
        words, scales = stack(words), stack(tensors[scale])
        shape = sibling(codes, tensors, "shape")
        # The stored shape is that of the whole weight, which is no guide to a shard of its columns.
        cols = metadata.in_features or (int(tensors[shape].flatten()[-1]) if shape else 0)
        bits = next((bits for bits in (4, 8) if ceil_div(cols * bits, 32) == words.shape[2]), 0)
        bits, cols = (bits, cols) if bits else (4, words.shape[2] * 8)
        if cols % scales.shape[2]:
            return None
        found = cls((codes, scale), words, scales, bits, cols)
        if zero := sibling(codes, tensors, "zero_point"):
            found._zeros = zeros = stack(tensors[zero])
            rows = ceil_div(found.rows * bits, 32) if zeros.dtype is torch.int32 else found.rows
            if zeros.shape != (len(words), rows, scales.shape[2]):
                return None
            found.members += (zero,)
        if (order := sibling(codes, tensors, "g_idx")) and tensors[order].numel():
            if tensors[order].numel() != len(words) * cols:
                return None
            found._order = tensors[order].detach().reshape(len(words), cols)
            found.members += (order,)
        return found

    def coded(self) -> Coded:
        block = (1, self.cols // self._scales.shape[2])
        codes = Field(self._words, number=Number.LESS_8 if self._bits == 4 else Number.LESS_128, bits=self._bits)
        zeros = None if self._zeros is None else Field(self._zeros, block)
        if zeros and zeros.tensor.dtype is torch.int32:
            zeros = zeros._replace(number=codes.number, bits=self._bits, packs_rows=True)
        groups = None if self._order is None else Field(self._order[:, None])
        return Coded(self.shape, codes, Field(self._scales, block), zeros, groups=groups)
