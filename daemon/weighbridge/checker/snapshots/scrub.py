"""Checks the weights in the background, a slice at a time."""

import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
import torch

from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint.cpu.sums import Work
from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.slabs import slab_at
from weighbridge.checker.fingerprint.tensors import Batch, Piece, unreadable
from weighbridge.checker.hints import Hints
from weighbridge.checker.model.bands import Grid, corner
from weighbridge.checker.model.walk.inventory import UNREADABLE, Inventory
from weighbridge.checker.model.walk.listing import identity
from weighbridge.checker.model.walk.search import Identity, Key, LiveTensor, Search, Stop
from weighbridge.checker.pauses import paced
from weighbridge.checker.report import Report, Severity, Verdict
from weighbridge.checker.snapshots.compare import Comparison
from weighbridge.checker.snapshots.pairing import is_cache
from weighbridge.checker.snapshots.snapshot import take

MIN_SLICE_BYTES, MAX_SLICE_BYTES = 32 << 10, 256 << 20
FIRST_RATE = 1e9
"""Bytes a second on the CPU, until that has been measured."""
LONG_ROW = 256
DEVICE_RATE = 1e12
"""Bytes a second on an accelerator. Measuring it would mean waiting for the device."""
MARGIN_SECONDS = 20e-6
"""About what a step takes to visit a module or begin a tensor. It stops this long before its deadline."""


@dataclass(slots=True)
class _Seen:
    """A tensor as the last compare found it."""

    identity: Identity | None
    shape: torch.Size | None = None
    grid: Grid | None = None
    sums: Sums | None = None
    """One for each matrix. None under an alias, whose memory is read under its first name."""
    work: Work | None = None
    """Its addresses, ready for the CPU kernel. They are good for as long as `identity` is."""


class Scrubber:
    """Notices that something differs from its last look, and leaves the judging to a compare with its baseline.

    A step keeps to its budget unless it finds a difference. Then it runs that compare, at most twice in a pass.
    """

    def __init__(
        self, walk: Callable[[], Inventory], reach: Callable[[], tuple[Search, Hints]], first: Inventory
    ) -> None:
        self._walk, self._reach = walk, reach
        self._baseline = take("scrub", first, by_value=False)
        self._rates: dict[tuple[int, bool], float] = {}
        """Bytes a second on the CPU, by an element's width and by whether rows are long and contiguous."""
        self._deadline, self._device_batch = 0.0, Batch()
        self._work: Generator[Report | None, None, Report] | None = None
        self._device_seconds = 0.0
        self._look(first)

    @property
    def device_seconds(self) -> float:
        """About how long an accelerator takes for what the last step launched."""
        return self._device_seconds

    def step(self, budget_seconds: float) -> Report | None:
        """Goes on for about that long. Returns a report when a pass ends, and at once on a new fault."""
        if not budget_seconds >= 0:
            raise BadInput(f"a budget cannot be {budget_seconds} seconds")
        self._deadline = time.perf_counter() + budget_seconds - MARGIN_SECONDS
        self._device_seconds = 0.0
        work, self._work = self._work or self._pass(), None
        try:
            while (report := next(work)) is None and time.perf_counter() < self._deadline:
                pass
        except StopIteration as end:
            return end.value
        finally:
            self._device_batch.launch()  # The engine may free or unmap what would still be waiting to be read.
        self._work = work
        return report

    def full_pass(self) -> Report:
        """Checks everything now, and lets the next step begin a new pass."""
        self._work = None
        return self._look(self._walk())

    def _look(self, walk: Inventory) -> Report:
        comparison = Comparison(self._baseline, walk)
        self._report, self._maps = comparison.report, _frozen_maps(walk.hints)
        self._watched = {name for key, record in self._baseline.records.items() for name in (key, *record.aliases)}
        self._watched.update((one.model, one.tensor) for one in self._report.findings if one.severity is Severity.ERROR)
        self._unreadable = {key for key, entry in walk.left_out.items() if entry.excluded.startswith(UNREADABLE)}
        self._known = walk.left_out.keys() | walk.by_name.keys()
        self._seen = {
            key: _Seen(None if entry.is_copy else entry.identity or identity(entry.tensor))
            for key, entry in walk.by_name.items()
            if key in self._watched
        }
        for key, pair in paced(comparison.pairs.items()):
            seen, grid, sums = self._seen[key], pair.record.grid, pair.sums
            if sums is None:  # Its shape or dtype changed, which may be harmless, so its contents are still watched.
                grid = Grid.of(pair.entry, walk)
                batch = Batch()
                batch.add(Piece(grid.view(pair.entry.tensor), stacked=grid.stacked))
                sums = batch.collect()[0]
            seen.shape = pair.tensor.shape if pair.sums is not None else pair.entry.tensor.shape
            seen.grid, seen.sums = grid, sums.sum(axis=1, dtype=np.uint64)
        return self._report

    def _pass(self) -> Generator[Report | None, None, Report]:
        reach, hints = self._reach()
        looked, differs = False, _frozen_maps(hints) != self._maps
        met: set[Key] = set()
        device_batch = self._device_batch = Batch()
        on_device: list[tuple[_Seen, list[tuple[int, int]]]] = []
        for item in reach:
            if isinstance(item, LiveTensor) and not differs:
                met.add(item.key)
                differs = yield from self._differs(item, device_batch, on_device)
            elif isinstance(item, Stop) and item.serious:
                differs = differs or not self._report.inconclusive_reasons
            if differs and not looked:
                earlier, looked, differs = self._report, True, False
                report = self._look(self._walk())
                on_device.clear()
                if report.verdict is Verdict.FAIL and report.findings != earlier.findings:
                    yield report
            yield None
        if on_device:
            collected = device_batch.collect()
            differs = differs or any(_sums_differ(seen, places, collected) for seen, places in on_device)
        return self._look(self._walk()) if differs or not met >= self._seen.keys() else self._report

    def _differs(
        self, entry: LiveTensor, device_batch: Batch, on_device: list[tuple[_Seen, list[tuple[int, int]]]]
    ) -> Generator[None, None, bool]:
        seen, tensor = self._seen.get(entry.key), entry.tensor
        if seen is None:
            if entry.key in self._known or entry.excluded:
                return entry.key in self._unreadable and not unreadable(tensor)
            return entry.key in self._watched or not is_cache(entry)
        if _has_gone(tensor, seen):
            return True
        if seen.grid is None or seen.shape is None or seen.sums is None or not tensor.numel():
            return False
        on_host = device_batch.on_host(tensor)
        if on_host and seen.work is None and seen.identity is not None and _is_steppable(corner(tensor, seen.shape)):
            batch = Batch()
            batch.add(Piece(seen.grid.view(corner(tensor, seen.shape)), stacked=seen.grid.stacked), checked=True)
            seen.work = batch.host_work()
        batch, sums = Batch() if on_host else device_batch, np.zeros(len(seen.sums), np.uint64)
        places: list[tuple[int, int]] = []
        kind = tensor.element_size(), tensor.is_contiguous() and seen.grid.cols >= LONG_ROW
        done, size = 0, seen.shape.numel() * tensor.element_size()
        while True:
            began = time.perf_counter()
            rate = self._rates.get(kind, FIRST_RATE) if on_host else DEVICE_RATE
            allowance = int(min(max((self._deadline - began) * rate, MIN_SLICE_BYTES), MAX_SLICE_BYTES))
            if seen.work:
                read = min(allowance, size - done)
                seen.work.add(done, done + read, sums)
            else:
                read = _add_slice(seen.grid, corner(tensor, seen.shape), done, allowance, batch, places)
            if not on_host:
                self._deadline -= read / rate
                self._device_seconds += read / rate
            elif read >= MIN_SLICE_BYTES:
                self._rates[kind] = math.sqrt(rate * read / max(time.perf_counter() - began, 1e-6))
            done += read
            if done >= size:
                break
            yield None
            if _has_gone(tensor, seen):  # The engine has run since, and may have freed or rebound this memory.
                return True
        if not on_host:
            on_device.append((seen, places))
            return False
        return sums.tobytes() != seen.sums.tobytes() if seen.work else _sums_differ(seen, places, batch.collect())


def _has_gone(tensor: torch.Tensor, seen: _Seen) -> bool:
    return bool(unreadable(tensor)) or (seen.identity is not None and identity(tensor) != seen.identity)


def _is_steppable(tensor: torch.Tensor) -> bool:
    """Whether the kernel reads the tensor where it lies, with no copy."""
    is_simple = tensor.element_size() <= 8 and not (tensor.is_conj() or tensor.is_neg())
    return is_simple and (tensor.dim() <= 2 or tensor.is_contiguous())


def _add_slice(
    grid: Grid, tensor: torch.Tensor, done: int, allowance: int, batch: Batch, places: list[tuple[int, int]]
) -> int:
    """Adds at most `allowance` bytes from byte `done` on, and returns how many."""
    view, offset = grid.view(tensor), done // tensor.element_size()
    slab = slab_at(view, offset, allowance // tensor.element_size())
    matrix, within = divmod(offset, grid.rows * grid.cols)
    stacked = grid.stacked and slab.dim() == view.dim()
    piece = Piece(slab, *divmod(within, grid.cols), 0, stacked, temporary=batch.on_host(slab))
    places.append((matrix, batch.add(piece, checked=True)))
    return slab.nbytes


def _sums_differ(seen: _Seen, places: list[tuple[int, int]], collected: list[Sums]) -> bool:
    assert seen.sums is not None
    sums = np.zeros_like(seen.sums)
    for matrix, place in places:
        sums[matrix : matrix + len(collected[place])] += collected[place][:, 0]
    return sums.tobytes() != seen.sums.tobytes()


def _frozen_maps(hints: Hints) -> dict[tuple[str, int], tuple[int, ...]]:
    return {(model, layer): tuple(slots) for model, maps in hints.expert_maps.items() for layer, slots in maps.items()}
