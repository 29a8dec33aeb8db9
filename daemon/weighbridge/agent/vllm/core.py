"""Weighbridge inside vLLM's engine core, which alone knows the requests, the weight version and the prefix cache."""

import logging
import threading
import time
import weakref
from pkgutil import resolve_name
from typing import Any, NamedTuple

from weighbridge.agent import settings
from weighbridge.agent.vllm import targets

IDLE_SECONDS = 0.02
"""Between the safe points of an idle worker."""
BUSY_SECONDS = 1.0
"""Between looks at whether a restore has voided the prefix cache, while requests run."""
ROUTE_METHODS = ("compute_weight_checksums", "reset_weights")
"""What `POST /weight_checker` asks of the workers."""

_log = logging.getLogger("weighbridge.agent")


class CoreState(NamedTuple):
    stepping: bool = False
    has_requests: bool = False
    """Also those that a pause holds with their KV cache."""
    paused: bool = False
    weight_version: str = ""
    flushes: int = 0
    """Times that the prefix cache has been reset."""


class CoreLink:
    """Tells the workers what the core knows, whenever that changes."""

    def __init__(self, core: Any) -> None:
        self._core = weakref.proxy(core)
        self._told: CoreState | None = None
        self._epochs: list[int] | None = None
        self._may_overwrite = settings.flag("WEIGHBRIDGE_ALLOW_RESET")
        self._next_look = 0.0
        self._flushes = 0
        self._awake = False
        self._knocked = threading.Event()
        self._hurry = threading.Event()
        """A worker's check is waiting for its next slice."""

    @classmethod
    def of(cls, core: Any) -> "CoreLink":
        link: CoreLink | None = vars(core).get("_weighbridge")
        if link is None:
            link = core._weighbridge = cls(core)
        return link

    def keep_awake(self) -> None:
        """An idle core sleeps on its queue. Workers that have no loop of their own need it to call them."""
        if not self._awake:
            self._awake = True
            if not hasattr(self._core.model_executor, "rpc_broadcast_mq") and settings.text("WEIGHBRIDGE_ADDRESS"):
                threading.Thread(target=self._knock, name="weighbridge-wake", daemon=True).start()

    def sync(self, *, always: bool = False) -> None:
        state, now = self._state(), time.monotonic()
        self._knocked.clear()
        if not (always or state != self._told or (self._may_overwrite and now >= self._next_look)):
            return
        self._told, self._next_look = state, now + BUSY_SECONDS
        epochs, checking = map(list, zip(*self._call("weighbridge_sync", *state), strict=True))
        if any(checking):
            self._hurry.set()
        if epochs != (self._epochs or [0] * len(epochs)) and self._flush():
            self._epochs = epochs

    def version_set(self) -> None:
        self._call("weighbridge_version", self._state().weight_version)

    def flushed(self) -> None:
        self._flushes += 1
        self._call("weighbridge_sync", *self._state())

    def check(self, method: str) -> list[Any]:
        """A worker that raised would leave the other workers' replies unread, so they return their errors."""
        answers = self._call("weighbridge_check", method)
        self.sync(always=True)
        if errors := [f"rank {rank}: {answer}" for rank, answer in enumerate(answers) if isinstance(answer, str)]:
            raise RuntimeError(f"Weighbridge: {'; '.join(errors)}")
        return answers

    def _call(self, method: str, *args: Any) -> list[Any]:
        return list(self._core.model_executor.collective_rpc(method, args=args))

    def _state(self) -> CoreState:
        core = self._core
        stepping = bool(core.scheduler.has_unfinished_requests())
        version = str(core.get_weight_version()) if hasattr(core, "get_weight_version") else ""
        holds = stepping or core.scheduler.get_request_counts()[0] > 0
        return CoreState(stepping, holds, core.is_scheduler_paused(), version, self._flushes)

    def _flush(self) -> bool:
        """Drops what poisoned or replaced weights computed. Running requests start again from their tokens."""
        try:
            self._core.reset_encoder_cache()
            return bool(self._core.reset_prefix_cache(reset_running_requests=True))
        except Exception:
            _log.exception("Weighbridge could not reset the prefix cache, and will try again")
            return False

    def _knock(self) -> None:
        wakeup = resolve_name(targets.WAKEUP)
        while self._core.is_running():
            self._hurry.wait(IDLE_SECONDS)
            self._hurry.clear()
            if not self._knocked.is_set() and not (self._told and self._told.stepping):
                self._knocked.set()
                self._core.input_queue.put_nowait((wakeup, None))
