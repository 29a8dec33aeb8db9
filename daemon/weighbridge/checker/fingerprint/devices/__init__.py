"""Chooses each accelerator's kernel, and trusts it only after it has given known answers there."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch

from weighbridge.checker.fingerprint.arrays import array_band_sums
from weighbridge.checker.fingerprint.devices import reference
from weighbridge.checker.fingerprint.devices.known_answers import gives_known_answers
from weighbridge.checker.fingerprint.devices.queue import DeviceKernel
from weighbridge.checker.fingerprint.jobs import Job
from weighbridge.checker.pauses import at_once


@functools.cache
def kernel_for(device: torch.device) -> DeviceKernel:
    with at_once():
        return choose(device, _triton if device.type == "cuda" else None)


def _triton() -> DeviceKernel:
    from weighbridge.checker.fingerprint.devices.cuda import launch  # optional, and slow to import

    return launch.run


def choose(device: torch.device, load_fast: Callable[[], DeviceKernel] | None) -> DeviceKernel:
    if load_fast is not None:
        try:
            fast = load_fast()
            if gives_known_answers(fast, device):
                return fast
            problem = "it gave a wrong answer to a known case"
        except Exception as error:  # Triton fails in many ways: no module, no compiler, an unknown GPU.
            problem = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"the Triton fingerprint kernel cannot be used on {device} ({problem}); using slower torch ops",
            RuntimeWarning,
            stacklevel=2,
        )
    return reference.run if gives_known_answers(reference.run, device) else through_host


def _add_on_host(bits: torch.Tensor, job: Job, out: torch.Tensor) -> None:
    step = max(1, reference.CHUNK_ELEMENTS // job.cols)
    for matrix in range(job.matrices):
        for top in range(0, job.rows, step):
            part = array_band_sums(bits[matrix, top : top + step].cpu().numpy(), job.band_rows, job.row + top, job.col)
            first = job.out + matrix * job.bands + (job.row + top) // job.band_rows - job.row // job.band_rows
            place = out[first : first + len(part)]
            place.copy_(place.cpu() + torch.from_numpy(part.view(np.int64)))


through_host = functools.partial(reference.run, add=_add_on_host)
"""For a device whose own 64-bit arithmetic does not wrap as it should."""
