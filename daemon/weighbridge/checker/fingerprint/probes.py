"""The bits of a few elements of a tensor, spread evenly. They show most changes for almost nothing."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from weighbridge.checker.fingerprint.cpu.intrinsics import kernel, load8, prefetch
from weighbridge.checker.fingerprint.jobs import steps_of
from weighbridge.checker.fingerprint.tensors import as_bits

PROBES, PROBES_FOR_EACH_SLOT = 256, 32

Probe = npt.NDArray[np.uint8]
"""(elements, the bytes of each)."""


class Gather(NamedTuple):
    """Every `step`th element of a matrix on the CPU, in the order of their indices."""

    count: int  # type: ignore[assignment]
    width: int
    step: int = 1
    cols: int = 1
    row_stride: int = 0
    col_stride: int = 0


@kernel
def gather(address: Any, step: Any, cols: Any, row_stride: Any, col_stride: Any, out: Any) -> None:
    places, width = np.empty(len(out), np.int64), out.shape[1]
    for index in range(len(out)):  # Each is in a page of its own, and they can all be on their way at once.
        row, col = divmod(index * step, cols)
        places[index] = address + (row * row_stride + col * col_stride) * width
        prefetch(places[index])
    for index in range(len(out)):
        for byte in range(width):
            out[index, byte] = load8(places[index], byte)


def _step_for(shape: torch.Size) -> int:
    return shape.numel() // max(PROBES, PROBES_FOR_EACH_SLOT * shape[0] if len(shape) > 2 else 0) | 1


def gather_for(tensor: torch.Tensor) -> Gather | None:
    """What probes the tensor, if the kernel can."""
    shape, width = tensor.shape, tensor.element_size()
    steps, step = steps_of(shape, tensor.stride(), False), _step_for(shape)
    if steps and tensor.is_cpu and width <= 8 and not (tensor.is_conj() or tensor.is_neg()):
        return Gather(-(-shape.numel() // step), width, step, steps[2], steps[4], steps[5])
    return None


def probe(tensor: torch.Tensor) -> Probe:
    """The tensor must not be `unreadable`."""
    if own := gather_for(tensor):
        out = np.empty(own[:2], np.uint8)
        gather(tensor.data_ptr(), *own[2:], out)
        return out
    bits, step = as_bits(tensor), _step_for(tensor.shape)
    if bits.is_contiguous():
        taken = bits.view(-1)[::step].clone(memory_format=torch.contiguous_format)
    else:
        taken = bits.take(torch.arange(0, bits.numel(), step, device=bits.device))
    return taken.cpu().numpy().view(np.uint8).reshape(-1, bits.element_size())


def are_equal(one: Probe, other: Probe) -> bool:
    return one.shape == other.shape and one.tobytes() == other.tobytes()
