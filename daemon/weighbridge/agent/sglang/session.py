"""Weighbridge inside one SGLang scheduler: it follows what the scheduler does to its weights."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS

from weighbridge.agent import settings
from weighbridge.agent.adapter_slots import SlotCheckingChecker
from weighbridge.agent.base import Lifecycle
from weighbridge.agent.rank import RankAgent
from weighbridge.agent.sglang import watchdog
from weighbridge.agent.sglang.board import Board
from weighbridge.agent.sglang.engine import SGLangEngine
from weighbridge.agent.sglang.prefix_cache import PrefixCacheGuard
from weighbridge.agent.sglang.release import Release, find
from weighbridge.agent.sglang.route.drop_in import DropIn
from weighbridge.agent.sglang.route.handler import Route
from weighbridge.agent.sglang.targets import PULL
from weighbridge.agent.sglang.updates import Updates
from weighbridge.agent.sglang.version_relay import VERSION_ID
from weighbridge.agent.warm_up import watching_for_scratch
from weighbridge.client.channel import open_channel

HEALTH_CHECK = "HEALTH_CHECK"
"""The ids of the requests that SGLang's health routes make begin with this."""


class _Admission:
    """Where one method both receives and broadcasts, the input blocker's place is the only one between the two."""

    def __init__(self, blocker: Any, admit: Callable[[Any], Any]) -> None:
        self._blocker = blocker
        self._admit = admit

    def handle(self, requests: list[Any] | None) -> Any:
        requests = self._admit(requests)
        return requests if self._blocker is None else self._blocker.handle(requests)


class Session:
    def __init__(self, scheduler: Any, port_args: Any) -> None:
        self._scheduler = scheduler
        self._release = release = Release(scheduler)
        board = Board()
        self.cache_guard = PrefixCacheGuard(scheduler, release, board)
        self._engine = engine = SGLangEngine(scheduler, release, self.cache_guard)
        self._life = Lifecycle(
            weight_version=engine.weight_version, sleep_discards=engine.sleep_discards, copy=engine.copy
        )
        self._life.set_checkpoint(engine.checkpoint)
        self.checker = SlotCheckingChecker(
            engine,
            skip=settings.items("WEIGHBRIDGE_SKIP"),
            scratch=settings.items("WEIGHBRIDGE_SCRATCH"),
            values_dir=settings.values_dir(),
        )
        identity = engine.identity(release.instance_id(port_args))
        address = settings.text("WEIGHBRIDGE_ADDRESS")
        self._agent = RankAgent(self.checker, engine, self._life, identity, open_channel(address) if address else None)
        self.route: Route | None = None
        if settings.flag("WEIGHBRIDGE"):
            self.route = Route(release, DropIn(self._agent, engine, board.rank, board.size), board)
        self.updates = Updates(engine, self._life, self._publish, self.cache_guard.weights_updated)
        self._guards_cache = release.is_io_rank and (identity.allow_reset or self.route is not None)
        if not find(PULL):
            scheduler.input_blocker = _Admission(scheduler.input_blocker, self.admit)
        watchdog.feed(scheduler, Board(own_connection=True))
        if sleeper := getattr(scheduler, "idle_sleeper", None):
            sleep = sleeper.maybe_sleep
            sleeper.maybe_sleep = lambda: self._agent.is_checking or sleep()
        self._served = False
        self._warmed_up: set[Any] = set()

    def safe_point(self) -> None:
        idle, self._served = not self._served, False
        self.cache_guard.notice_flush()
        if self._agent.poll(idle):
            self.cache_guard.set_poisoned(self.checker.poisoned is not None)
        if self.route:
            self.route.poll()

    def check_weights(self, request: Any) -> Any:
        assert self.route is not None
        reply = self.route.handle(request)
        self._publish()
        return reply

    def run_batch(self, batch: Any, run: Callable[[], Any]) -> Any:
        """The first batch of each kind, which is SGLang's own warm-up, shows which tensors are scratch."""
        self._served = True
        if self._release.is_io_rank:
            self._agent.controls.requests.note(one.rid for one in batch.reqs if not one.rid.startswith(HEALTH_CHECK))
        if batch.forward_mode in self._warmed_up:
            return run()
        self._warmed_up.add(batch.forward_mode)
        if self._life.obstacle:
            return run()
        with watching_for_scratch(self.checker, self._engine):
            return run()

    def admit(self, requests: list[Any] | None) -> list[Any] | None:
        """Between a rank's receiving requests and its broadcasting them."""
        if requests is not None and self._guards_cache:
            self.cache_guard.admit(requests)
        return requests

    def takes_abort(self, request: Any) -> bool:
        """Whether the abort is one of Weighbridge's own messages, which is then dealt with."""
        if self.cache_guard.owns(request):
            self.cache_guard.flush()
        elif request.rid == VERSION_ID:
            self.updates.set_version(request.abort_message)
        else:
            return False
        return True

    def wait_for_scrubbing(self) -> None:
        """Kernels that read the weights must end before their memory is released."""
        if self._scheduler.device != "cpu":
            torch.accelerator.synchronize()

    def rearranged(self) -> None:
        """Experts moved, or an adapter came or went: the tensors differ, and the version and checkpoint stand."""
        self._life.rearrangement_count += 1
        self._publish()

    def memory_changed(self) -> None:
        if GPU_MEMORY_TYPE_WEIGHTS in self._release.updater.offload_tags:
            self._life.asleep = True
        else:
            self._life.wake()
        self._publish()

    def _publish(self) -> None:
        self.cache_guard.set_poisoned(self.checker.poisoned is not None)
        self._agent.publish()
