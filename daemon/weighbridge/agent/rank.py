"""The agent of one rank: it joins an engine's adapter, the checker and the link."""

import logging
import time
from functools import partial
from typing import TYPE_CHECKING

import grpc

from weighbridge.agent import settings
from weighbridge.agent.base import Engine, Identity, Lifecycle
from weighbridge.agent.commands import Commands, failure
from weighbridge.agent.describe import device_of
from weighbridge.agent.inbox import Queued
from weighbridge.agent.link import Link
from weighbridge.agent.pacing.scrubbing import SERVING_GAP_SECONDS
from weighbridge.agent.pacing.slices import MAX_TRIES, Check, Overtaken, Slices
from weighbridge.agent.recovery.controls import Controls
from weighbridge.agent.warm_up import prepare_kernels
from weighbridge.agent.watch import Watch
from weighbridge.checker.report import TARGET
from weighbridge.v1 import agent_pb2

if TYPE_CHECKING:
    from weighbridge.checker import WeightChecker

# Long enough for a daemon to restart and its watchers to come back.
BASELINE_GRACE_SECONDS = 60.0
SLICED = ("snapshot", "compare", "survey")
"""The commands that only read. One that writes must not let a batch see half of its work."""

_log = logging.getLogger("weighbridge.agent")


class RankAgent:
    """Every method is called on the engine's thread. Without a channel there is no daemon, and `poll` does nothing."""

    def __init__(
        self,
        checker: "WeightChecker",
        engine: Engine,
        lifecycle: Lifecycle,
        identity: Identity,
        channel: grpc.Channel | None,
        max_pause_ms: float | None = None,
    ) -> None:
        prepare_kernels(checker)
        self.checker = checker
        self.commands = commands = Commands(checker, engine, lifecycle, identity)
        self._slices = Slices(
            engine,
            lambda: device_of(checker.models().get(TARGET)),
            (settings.max_pause_ms() if max_pause_ms is None else max_pause_ms) / 1000,
            lambda: (lifecycle.obstacle, lifecycle.update_count, lifecycle.wake_count, commands.write_count),
            lambda: lifecycle.rearrangement_count,
            lockstep=identity.world_size > 1,
        )
        self.controls = Controls(identity)
        self.link = Link(channel, identity, commands.status(), self.controls) if channel else None
        self._watch = Watch(checker, engine, lifecycle, commands, self.link.send_event) if self.link else None
        self._watched_at: float | None = None
        self._asked: tuple[Queued, Check[agent_pb2.CommandResult]] | None = None
        self._catching_up: Check[None] | None = None
        """The watch's own long work. It and a command never run together."""

    @property
    def is_checking(self) -> bool:
        """Whether a check is waiting for its next slice. An idle engine should then poll again at once."""
        return self._catching_up is not None or (self._asked is not None and not self._asked[0].lacks_lease)

    def poll(self, idle: bool, *, unbounded: bool = False) -> int:
        """A safe point. Goes on with the commands that were waiting, and returns how many ended. Never raises.

        `unbounded`: nothing waits for the engine's thread, so checks need not pause.
        """
        if self.link is None or self.link.is_inherited:
            return 0
        if not idle:
            self.commands.arrivals.note_serving()
        _, budget_ms = self.link.watch or (0, 0.0)
        self._slices.arrive(idle=idle, unbounded=unbounded, budget=budget_ms / 1000)
        if self._catching_up:
            self._catch_up(self._catching_up)
        ran = self._run_commands(self.link) if self._asked or (self.link.inbox and not self._catching_up) else 0
        if not (self._asked or self._catching_up) and (self.link.watch or self._watched_at is not None):
            self._step_watch(self.link.watch, idle)
        self._slices.leave()
        return ran

    def publish(self) -> None:
        """Tells the daemon the rank's state, if it has changed."""
        self._slices.notice_changes()
        self.commands.arrivals.notice_update()
        if self.link:
            self.link.set_status(self.commands.status())

    def close(self) -> None:
        if self.link and self.link.is_inherited:
            return
        self._slices.abandon()
        self._asked = self._catching_up = None
        if self.link:
            self.link.close()
        self.controls.flag.take_down(for_all=False)

    def _run_commands(self, link: Link) -> int:
        # Only those that wait now, so that a stream of commands cannot keep the engine from serving.
        waiting, ran = len(link.inbox) + (self._asked is not None), 0
        while ran < waiting and (queued := self._asked[0] if self._asked else link.inbox.take()):
            if queued.command.WhichOneof("action") not in SLICED and not queued.command.repair.dry_run:
                result = self.commands.run(queued.command)
            elif (ended := self._advance(queued)) is None:
                break
            else:
                result, self._asked = ended, None
            result.status.CopyFrom(self.commands.status())
            link.set_status(result.status)
            queued.reply(result)
            ran += 1
        return ran

    def _advance(self, queued: Queued) -> agent_pb2.CommandResult | None:
        """The check's result, once it has one. One that is given up has changed nothing."""
        _, check = self._asked = self._asked or (queued, Check(partial(self.commands.run, queued.command)))
        if queued.withdrawn or queued.is_late:
            self._slices.abandon()
            late = "DEADLINE_EXCEEDED", "the check, which pauses for the engine's batches, did not end by the deadline"
            result = failure(*(("CANCELLED", "cancelled before it ended") if queued.withdrawn else late))
        else:
            try:
                if queued.lacks_lease or not self._slices.advance(check):
                    return None
                assert check.result is not None
                result = check.result
            except Overtaken:
                result = failure("UNAVAILABLE", f"its weights changed during each of {MAX_TRIES} tries of the check")
            except Exception as error:
                _log.exception("Weighbridge could not run a check in slices")
                self._slices.abandon()
                result = failure("INTERNAL", f"{type(error).__name__}: {error}")
        result.id, result.seconds = queued.command.id, check.seconds
        return result

    def _step_watch(self, watch: tuple[int, float] | None, idle: bool) -> None:
        assert self._watch is not None
        if watch:
            self._watched_at = time.monotonic()
            watch_id, budget_ms = watch
            may_scrub = idle or bool(budget_ms) or self._slices.cadence.is_due(SERVING_GAP_SECONDS)
            try:
                if self._watch.step(watch_id, budget_ms / 1000, idle, may_scrub):
                    self._catch_up(Check(self._watch.catch_up))
            except Exception:
                _log.exception("Weighbridge's scrubbing failed")
        elif self._watched_at is not None and time.monotonic() - self._watched_at > BASELINE_GRACE_SECONDS:
            self._watched_at = None
            self._watch.forget()

    def _catch_up(self, check: Check[None]) -> None:
        self._catching_up = None
        try:
            self._catching_up = None if self._slices.advance(check) else check
        except Overtaken:
            pass  # The watch sees those updates at its next step.
        except Exception:
            _log.exception("Weighbridge's scrubbing failed")
            self._slices.abandon()
