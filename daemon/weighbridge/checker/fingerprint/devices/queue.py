"""Gathers what is to be read on one accelerator, so that few launches cover it all, and one wait."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from weighbridge.checker.fingerprint.devices.reads import Read
from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.pauses import is_sliced, pause_point

SLICE_BYTES = 4 << 30
"""What is launched at a time while an engine waits: a few milliseconds of a GPU's memory."""

DeviceKernel = Callable[[Sequence[Read], torch.Tensor, int], None]
"""Adds to int64 sums on the device, the first of which has the given place. It does not wait for the device."""


class DeviceQueue:
    def __init__(self, device: torch.device, kernel: DeviceKernel) -> None:
        self._device, self._kernel = device, kernel
        self._waiting: list[Read] = []
        self._launched: list[tuple[int, torch.Tensor]] = []

    def add(self, read: Read, *, at_once: bool = False) -> None:
        if at_once:
            self._launch([read])
        else:
            self._waiting.append(read)

    def launch(self) -> None:
        waiting, self._waiting = self._waiting, []
        for reads in _portions(waiting) if is_sliced() else filter(None, [waiting]):
            self._launch(reads)

    def collect(self) -> list[tuple[int, Sums]]:
        """Runs of sums, each with the place of its first."""
        if not self._launched:
            return []
        starts, parts = zip(*self._launched, strict=True)
        joined = (torch.cat(parts) if len(parts) > 1 else parts[0]).cpu().numpy().view(np.uint64)
        return list(
            zip(starts, np.split(joined, np.cumsum([len(part) for part in parts[:-1]], dtype=int)), strict=True)
        )

    def _launch(self, reads: Sequence[Read]) -> None:
        start, end = min(read.out for read in reads), max(read.end for read in reads)
        out = torch.zeros(end - start, dtype=torch.int64, device=self._device)
        self._kernel(reads, out, start)
        self._launched.append((start, out))
        pause_point(launched=True)


def _portions(reads: Sequence[Read]) -> Iterator[Sequence[Read]]:
    start = size = 0
    for stop, read in enumerate(reads, 1):
        size += read.bytes
        if size >= SLICE_BYTES or stop == len(reads):
            yield reads[start:stop]
            start, size = stop, 0
