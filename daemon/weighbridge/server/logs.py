"""Structured logs: one event a line on stderr. Fields are chosen one by one, so no request's metadata gets in."""

import asyncio
import json
import logging
import os
import queue
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

_MAX_UNWRITTEN = 10_000
_FLUSH_SECONDS = 2.0

_logger = logging.getLogger("weighbridge.server")


def log_event(event: str, level: int = logging.INFO, *, exc_info: bool = False, **fields: object) -> None:
    _logger.log(level, event, exc_info=exc_info, extra={"fields": fields})


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, event = record.levelname.lower(), record.getMessage()
        fields = dict(getattr(record, "fields", {"logger": record.name}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps({"time": time, "level": level, "event": event, **fields}, default=str)
        # JSON's quoting keeps a name from starting a line of its own, or steering a terminal.
        pairs = [f"{key}={json.dumps(value, default=str)}" for key, value in fields.items()]
        return " ".join([time, level, json.dumps(event)[1:-1], *pairs])


class _Handler(logging.Handler):
    """Writes on a thread of its own, so that a log collector that stalls costs lines and never holds up a check."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | threading.Event] = queue.Queue(_MAX_UNWRITTEN)
        threading.Thread(target=self._write_forever, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def flush(self) -> None:
        written = threading.Event()
        with suppress(queue.Full):
            self._lines.put_nowait(written)
            written.wait(_FLUSH_SECONDS)

    def _write_forever(self) -> None:
        while True:
            if isinstance(line := self._lines.get(), threading.Event):
                line.set()
                continue
            # Not through sys.stderr, whose lock a stalled write would hold when the interpreter exits.
            unwritten = f"{line}\n".encode(errors="replace")
            with suppress(OSError):
                while unwritten:
                    unwritten = unwritten[os.write(2, unwritten) :]


def configure(*, as_json: bool, level: str) -> None:
    handler = _Handler()
    handler.setFormatter(Formatter(as_json))
    # Libraries stay at WARNING whatever the level: HTTP clients log their headers at DEBUG.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("weighbridge").setLevel(level.upper())
    logging.captureWarnings(True)


def log_crash(task: "asyncio.Future[Any]") -> None:
    """A callback for tasks that nobody awaits."""
    if not task.cancelled() and (error := task.exception()):
        _logger.error("a background task failed", exc_info=error, extra={"fields": {}})


def log_failed_write(write: "asyncio.Future[Any]") -> None:
    """A callback for writes to the store that nobody awaits."""
    if not write.cancelled() and (error := write.exception()):
        log_event("cannot store an engine's state", logging.ERROR, error=str(error))
