"""Steps through a tensor in views of bounded size, so that no check needs a second copy of it."""

import math
from collections.abc import Iterator

import torch

from weighbridge.checker.pauses import pause_point

SLAB_ELEMENTS = 1 << 20
"""The most elements that are copied or converted at once on the CPU. An accelerator takes four times as many."""


def slab_at(tensor: torch.Tensor, offset: int, limit: int) -> torch.Tensor:
    """The largest view of at most `limit` elements that goes on from element `offset`, counting in C order."""
    each = math.prod(tensor.shape[1:])
    index, within = divmod(offset, each)
    if within or each > limit:
        return slab_at(tensor[index], within, limit)
    return tensor[index : index + limit // each]


def slab_limit(tensor: torch.Tensor) -> int:
    return SLAB_ELEMENTS * (1 if tensor.is_cpu else 4)


def slabs(tensor: torch.Tensor, limit: int = 0) -> Iterator[tuple[int, torch.Tensor]]:
    """(offset, view) in C order. Each view is whole rows, or a part of one row."""
    tensor, offset, limit = torch.atleast_1d(tensor), 0, limit or slab_limit(tensor)
    while offset < tensor.numel():
        pause_point()
        slab = slab_at(tensor, offset, limit)
        yield offset, slab
        offset += slab.numel()
