"""Gets every kernel ready, so that no check compiles or loads one while an engine waits."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from weighbridge.checker.errors import CheckerError
from weighbridge.checker.fingerprint import devices
from weighbridge.checker.fingerprint.arrays import fingerprint_array
from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.fingerprint.cpu import decoding, samples
from weighbridge.checker.fingerprint.cpu.differences import Window
from weighbridge.checker.fingerprint.cpu.sums import Work
from weighbridge.checker.fingerprint.cpu.threads import ALONE
from weighbridge.checker.fingerprint.devices.known_answers import gives_known_answers
from weighbridge.checker.fingerprint.devices.mapped import is_unmapped
from weighbridge.checker.fingerprint.devices.reads import BitsRead, Read
from weighbridge.checker.fingerprint.probes import Gather, probe
from weighbridge.checker.fingerprint.recording import Recording
from weighbridge.checker.fingerprint.spec import Spec
from weighbridge.checker.formats.rounding import Allowance, Tally, largest_in, may_be_beyond
from weighbridge.checker.verify.reference import band_kernel


@functools.cache
def prepare(device: torch.device) -> None:
    """Compiles or loads all the kernels of this device and of the CPU, and has each give known answers.

    A GPU whose kernels fail gets slower ones, with a warning. The CPU has no others, so that raises CheckerError.
    """
    if device.type == "cpu":
        if not (gives_known_answers(_on_host, device) and _tallies() and _samples() and _playback() and _bands()):
            raise CheckerError("the CPU's kernels gave a wrong answer to a known case")
    elif device.type != "meta":
        prepare(torch.device("cpu"))
        devices.kernel_for(device)
        is_unmapped(torch.empty(1, device=device))


def _on_host(reads: Sequence[Read], out: torch.Tensor, base: int) -> None:
    sums, values = out.numpy().view(np.uint64), decoding.ValueWork()
    Work([read.job.moved(base) for read in reads if isinstance(read, BitsRead)]).add_all(sums, ALONE)
    for read in reads:
        if not isinstance(read, BitsRead):
            values.add(read.coded, read.out - base)
    values.add_all(sums, ALONE)


def _tallies() -> bool:
    both = torch.arange(-100.0, 50.0, dtype=torch.float32, device="cpu").repeat(2, 1, 1)
    both[1, 0, 7] += 10
    expected, actual = (Window(Coded.plain(both), matrix, range(1), range(150)) for matrix in (0, 1))
    tally = Tally()
    tally.add_windows(expected, actual, Allowance())
    verdicts = [may_be_beyond(expected, other, Allowance()) for other in (expected, actual)]
    return (tally.beyond, tally.max_error, largest_in(expected), verdicts) == (1, 10.0, 100.0, [False, True])


def _samples() -> bool:
    values = torch.arange(120.0, dtype=torch.float32, device="cpu").view(1, 3, 40)
    points = samples.Lattice(Coded.plain(values), np.array([0, 2]), 15).points()
    before, largest = samples.take(points, 100.0)
    values[0, 2, 15::15] += 10
    found = samples.departures(before, points, 100.0, Allowance().rule())
    is_probed = probe(values).tobytes() == values.numpy().tobytes()
    return is_probed and (before.tolist(), largest, found[:4]) == ([[0, 15, 30], [80, 95, 110]], 95, (1, 1, 0, 0))


def _playback() -> bool:
    values = torch.arange(120.0, dtype=torch.float32, device="cpu").view(1, 3, 40)
    stencil = samples.Lattice(Coded.plain(values), np.array([0, 2]), 15).points().stencil([values])
    recording, addresses = Recording([], [], [(0, Gather(1, 8))], stencil, 100.0), [values.data_ptr()]
    before = recording.play(addresses, None)
    values[0, 2, 15::15] += 10
    after = recording.play(addresses, None, before, Allowance().rule())
    found = before and after and (before.gathered(0), before.largest, list(after.departures))
    return found == (values.numpy().tobytes()[:8], 95, [1, 1, 0, 0])


def _bands() -> bool:
    """Those that fingerprint the tensors of an update as they arrive."""
    for dtype, bits in (("float8_e4m3fn", "u1"), ("bfloat16", "u2"), ("float32", "u4"), ("float64", "u8")):
        spec, block = Spec(dtype, (3, 40), 1), np.arange(120, dtype=bits).reshape(3, 40)
        bands, flaws = np.zeros(spec.marks, np.uint64), np.zeros(3, np.uint64)
        band_kernel.add_bands(bands, spec, block, 0, 0)
        band_kernel.add_flaws(flaws, spec, block)
        if bands.tolist() != [fingerprint_array(block)] * 2 or flaws.any():
            return False
    return True
