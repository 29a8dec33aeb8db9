"""The contract of a quantised format: a weight is a stack of matrices, and each value is a code times a scale."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch

from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.formats import numbers

CHUNK_ELEMENTS = 1 << 20
"""The most values that are decoded at once on the CPU. An accelerator takes four times as many."""
_SCALE_ROLES = ("scale_inv", "scale", "scales")


@dataclass(frozen=True, slots=True)
class Metadata:
    """What the engine says about a layer. It settles what the tensors' shapes leave open."""

    block_size: tuple[int, int] | None = None
    widths: tuple[int, ...] = ()
    """The rows of each projection in a fused layer."""
    in_features: int = 0


class Quantised(ABC):
    """One weight. It holds views of the live tensors, and decodes on their device, a few rows at a time."""

    name: str
    members: tuple[str, ...]
    """The names of the tensors that decide its values, the codes first."""
    matrices: int
    rows: int
    cols: int
    device: torch.device
    transposed = False
    """The tensor of codes is the transposed view of the weight."""
    swizzles = False
    """Kernels may want its scales in another order, under the same shape."""
    is_rounded_into = False
    """Engines quantise weights to this format as they load them."""

    @classmethod
    @abstractmethod
    def find(cls, codes: str, tensors: Mapping[str, torch.Tensor], metadata: Metadata) -> Self | None:
        """The weight whose codes are `tensors[codes]`, if it is in this format."""

    @abstractmethod
    def coded(self) -> Coded:
        """Where its codes and scales lie. Torch and the kernels all decode it from this."""

    @property
    def spacing(self) -> numbers.Spacing:
        return numbers.INTEGER

    def defect(self) -> str | None:
        """What makes these bytes an invalid encoding, if anything does."""
        return None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.matrices, self.rows, self.cols

    def values(self, matrix: int, start: int, stop: int) -> torch.Tensor:
        coded = self.coded()
        return coded.codes_of(matrix, start, stop) * coded.scales_of(matrix, start, stop)

    def row_chunks(self) -> Iterator[tuple[int, int]]:
        step = max(1, CHUNK_ELEMENTS * (1 if self.device.type == "cpu" else 4) // self.cols)
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def chunks(self) -> Iterator[tuple[int, int, int]]:
        return ((matrix, *rows) for matrix in range(self.matrices) for rows in self.row_chunks())


def stack(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix as a stack of one."""
    tensor = tensor.as_subclass(torch.Tensor).detach()
    return tensor if tensor.dim() == 3 else tensor[None]


def ceil_div(length: int, block: int) -> int:
    return -(-length // block)


@functools.lru_cache(maxsize=1024)
def _spellings(codes: str, roles: tuple[str, ...]) -> tuple[str, ...]:
    names = [f"{codes.removesuffix('_packed').removesuffix('_blocks')}_{role}" for role in roles]
    if codes.endswith(("qweight", "qdata")):
        names += [codes.removesuffix("qweight").removesuffix("qdata") + role for role in roles]
    return tuple(names)


def sibling(codes: str, tensors: Mapping[str, object], *roles: str) -> str | None:
    """The name of the first of these companions that the codes have: `weight_scale` for `weight` and `scale`."""
    names = _spellings(codes, roles)
    if codes == "weight" and tensors.keys().isdisjoint(_spellings(codes, _SCALE_ROLES)):
        names += roles
    return next(filter(tensors.__contains__, names), None)


def scale_of(codes: str, tensors: Mapping[str, object]) -> str | None:
    return sibling(codes, tensors, *_SCALE_ROLES)


def per_row(scale: torch.Tensor, matrices: int, rows: int, widths: tuple[int, ...]) -> torch.Tensor | None:
    """(matrices, rows or 1, 1) from one scale for each matrix, fused projection or row."""
    if not scale.numel() or scale.numel() % matrices:
        return None
    grid = scale.detach().reshape(matrices, -1, 1)
    count = grid.shape[1]
    if count in (1, rows):
        return grid
    if len(widths) != count or sum(widths) != rows:
        if count != 2 or rows % 2:
            return None
        widths = (rows // 2, rows // 2)
    return torch.cat([grid[:, part, None].expand(-1, width, 1) for part, width in enumerate(widths)], dim=1)
