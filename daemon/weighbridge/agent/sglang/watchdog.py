"""Keeps SGLang's watchdog from taking a long check, reset or restore for a hang."""

from contextlib import suppress
from typing import Any

from weighbridge.agent.sglang.board import Board
from weighbridge.checker import pauses


def feed(scheduler: Any, board: Board) -> None:
    """Progress feeds it, and not the mere running of a command, so a real hang is still caught."""
    for name in ("watchdog", "soft_watchdog"):
        watchdog: Any = getattr(scheduler, name, None)
        if hasattr(watchdog, "get_counter"):
            _count_progress(watchdog, board)


def _count_progress(watchdog: Any, board: Board) -> None:
    """It counts any rank's progress, since the others wait for that rank in their next forward pass."""
    steps, is_active = watchdog.get_counter, watchdog.is_active
    posted, shared = pauses.progress(), 0

    def look() -> Any:
        """The watchdog asks this at each look. A rank that has no batch must still tell those that have one."""
        nonlocal posted, shared
        own = pauses.progress()
        with suppress(RuntimeError):  # The store's host has gone, and the watchdog must outlive that.
            shared, posted = board.add("progress", int(own != posted)), own
        return is_active()

    watchdog.get_counter, watchdog.is_active = lambda: (steps(), pauses.progress(), shared), look
