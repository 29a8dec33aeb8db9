"""Lets a command choose where a signal may interrupt it, so that its clean-up never is."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from weighbridge.cli.status import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Signals:
    """Within it, a stop signal raises Interrupted only in the current or the next `interruptible` block."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._armed = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._armed = True
        try:
            if self.received is not None:
                raise Interrupted(self.received)
            yield
        finally:
            self._armed = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within an `interruptible` block, around starting something and noting that it must be stopped."""
        armed, self._armed = self._armed, False
        try:
            yield
        finally:
            self._armed = armed
        if armed and self.received is not None:
            self._handle(self.received, None)

    def _handle(self, number: int, _: object) -> None:
        self.received = self.received or number
        if self._armed:
            self._armed = False
            raise Interrupted(self.received)
