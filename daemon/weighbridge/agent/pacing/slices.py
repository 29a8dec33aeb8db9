"""Runs one check at a time, in slices between an engine's batches."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from weighbridge.agent.base import Engine
from weighbridge.agent.pacing.cadence import Cadence
from weighbridge.agent.pacing.task import Task

T = TypeVar("T")

MAX_TRIES = 3
READ_PATIENCE_SECONDS = 0.01
"""A serving engine waits this long for a read, which from the page cache is enough, and then goes on."""


class Overtaken(Exception):
    """The engine changed its weights during each try."""


@dataclass
class Check(Generic[T]):
    work: Callable[[], T]
    """It changes nothing before its last pause point, so it can be started again."""
    seconds: float = 0.0
    """For which it has held the engine."""
    result: T | None = None
    updates: int = 0
    """Tries that an update or a sleep ended."""
    moves: int = 0
    """Tries that ended because tensors moved, which traffic alone can cause."""


class Slices:
    """Every method is called on the engine's thread.

    `weights` gives something that changes at each update, sleep and overwrite, and `places` at each rearrangement.
    """

    def __init__(
        self,
        engine: Engine,
        device: Callable[[], torch.device],
        max_pause: float,
        weights: Callable[[], object],
        places: Callable[[], object],
        *,
        lockstep: bool,
    ) -> None:
        self.cadence = Cadence()
        self._engine, self._device, self._max_pause = engine, device, max_pause or math.inf
        self._weights, self._places = weights, places
        self._first_gap = self._gap = max_pause if lockstep else 0.0
        self._running: tuple[Check[Any], Task[Any], object, object] | None = None
        self._idle = self._unbounded = False
        self._left = 0.0

    def arrive(self, *, idle: bool, unbounded: bool, budget: float = 0.0) -> None:
        """At each safe point. `unbounded`: nothing waits for the engine's thread. `budget` is a watch's."""
        self.cadence.arrive(time.monotonic(), idle=idle)
        self._idle, self._unbounded, self._left = idle, unbounded, self._max_pause
        if budget and not idle:
            self._left = min(self._left, budget)

    def leave(self) -> None:
        self.cadence.leave(time.monotonic())

    def advance(self, check: Check[T]) -> bool:
        """Gives the check its slice, if one is due. Returns whether it has ended. Raises what the work raised."""
        self.notice_changes()
        if check.updates >= MAX_TRIES:
            raise Overtaken
        # A thread cannot always be started once the main one has ended.
        cannot_pause = check.moves >= MAX_TRIES - 1 or not threading.main_thread().is_alive()
        at_once = cannot_pause or self._unbounded or self._left == math.inf or self._engine.is_paused()
        if not at_once and (self._left <= 0 or not (self._idle or self.cadence.is_due(self._gap))):
            return False
        began = time.monotonic()
        try:
            if at_once and self._running is None:
                check.result = check.work()
                return True
            return self._slice(check, math.inf if at_once else self._left)
        finally:
            spent = time.monotonic() - began
            check.seconds += spent
            self._left -= spent
            self._gap = spent if self._running else self._first_gap

    def notice_changes(self) -> None:
        """Call it as soon as the engine begins to change its weights, so that the check does not keep the old ones."""
        if self._running:
            check, _, weights, places = self._running
            updated, moved = weights != self._weights(), places != self._places()
            if updated or moved:
                check.updates, check.moves = check.updates + updated, check.moves + (not updated)
                self.abandon()

    def abandon(self) -> None:
        if self._running:
            self._running[1].abandon()
            self._running = None

    def _slice(self, check: Check[T], seconds: float) -> bool:
        device = self._device()
        stream = None if device.type in ("cpu", "meta") else torch.accelerator.current_stream(device)
        if self._running is None:
            setting = _as_on_this_thread(stream, torch.is_inference_mode_enabled(), torch.is_grad_enabled())
            task = Task(check.work, setting, stream.synchronize if stream else lambda: None)
            self._running = check, task, self._weights(), self._places()
        task = self._running[1]
        if stream:  # The engine's own kernels are not part of the pause.
            self._engine.wait_for_device()
            stream.synchronize()
        task.run(time.monotonic() + seconds, math.inf if self._idle or seconds == math.inf else READ_PATIENCE_SECONDS)
        if not task.outcome.done():
            return False
        self._running = None
        if task.outcome.cancelled():
            check.moves += 1
            return False
        check.result = task.outcome.result()
        return True


@contextmanager
def _as_on_this_thread(stream: torch.Stream | None, inference: bool, gradients: bool) -> Iterator[None]:
    """torch keeps these for each thread."""
    if stream:
        torch.accelerator.set_stream(stream)
    with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
        yield
