"""Asks CUDA's driver whether an address has memory behind it.

Engines sleep by unmapping their weights and keeping the addresses, so the tensors look as they did. One read of such
an address ends the process's use of the GPU for good.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch

_MAPPED, _INVALID_VALUE = 13, 1
"""CU_POINTER_ATTRIBUTE_MAPPED, and the error for an address of which the driver knows nothing."""


def is_unmapped(tensor: torch.Tensor) -> bool:
    """False wherever the driver cannot say."""
    if not (tensor.is_cuda and tensor.numel()):
        return False
    ask = _asker(tensor.device)
    return ask is not None and ask(tensor.data_ptr())


def unmapped_among(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Their indices. It costs nothing in a process that has not used CUDA."""
    return [at for at, tensor in enumerate(tensors) if is_unmapped(tensor)] if torch.cuda.is_initialized() else []


def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _asker(device: torch.device) -> Callable[[int], bool] | None:
    try:
        get_attribute = load_driver().cuPointerGetAttribute
    except OSError:  # ROCm's devices are called cuda too.
        return None
    get_attribute.argtypes = ctypes.POINTER(ctypes.c_uint64), ctypes.c_int, ctypes.c_uint64

    def ask(address: int) -> bool:
        mapped = ctypes.c_uint64(0)
        status: int = get_attribute(mapped, _MAPPED, address)
        return status == _INVALID_VALUE or (status == 0 and not mapped.value)

    # A driver that disowns memory which is certainly there would make every check inconclusive.
    known = torch.empty(1, device=device)
    return None if ask(known.data_ptr()) else ask
