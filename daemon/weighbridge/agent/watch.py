"""A rank's side of a watch: it scrubs the weights against a baseline, and says when the daemon should verify."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from weighbridge.agent.base import Engine, Lifecycle
from weighbridge.agent.commands import Commands
from weighbridge.agent.pacing.scrubbing import Pacer
from weighbridge.agent.tables import Tables
from weighbridge.checker.names import is_adapter
from weighbridge.checker.pauses import at_once
from weighbridge.checker.report import Report, Verdict
from weighbridge.v1 import agent_pb2
from weighbridge.v1.checker_pb2 import (
    WATCH_TRIGGER_SCRUB,
    WATCH_TRIGGER_START,
    WATCH_TRIGGER_UPDATE,
    WATCH_TRIGGER_WAKE,
    WatchTrigger,
)

if TYPE_CHECKING:
    from weighbridge.checker import Scrubber, WeightChecker

# An update may come in parts. It has settled once the engine serves again, or has been left alone for this long.
QUIET_SECONDS = 0.5
PAUSED_QUIET_SECONDS = 5.0
REST_BETWEEN_PASSES_SECONDS = 1.0


class _Generation(NamedTuple):
    """Counts of all that gives a watch reason for a new baseline."""

    updates: int
    overwrites: int
    rearrangements: int


class Watch:
    def __init__(
        self,
        checker: "WeightChecker",
        engine: Engine,
        lifecycle: Lifecycle,
        commands: Commands,
        send: Callable[[agent_pb2.WatchEvent], None],
    ) -> None:
        self._checker = checker
        self._engine = engine
        self._life = lifecycle
        self._commands = commands
        self._send = send
        self._pacer = Pacer(time.monotonic())
        self._scrubber: Scrubber | None = None
        self._tables = Tables()
        self._watch_id: int | None = None
        self._announce: WatchTrigger.ValueType | None = None
        """The trigger that the daemon is owed once the weights have settled."""
        self._seen = self._baseline = self._generation()
        self._version = lifecycle.weight_version
        self._wake_count = lifecycle.wake_count
        self._changed_at = self._rest_until = 0.0
        self._awaited_wake = -1
        self._due: tuple[Callable[[], None] | None, object] = None, None

    def step(self, watch_id: int, budget_seconds: float, idle: bool, may_scrub: bool) -> bool:
        """Does what is due at this safe point. Returns whether `catch_up` has work."""
        if watch_id != self._watch_id:
            self._watch_id, self._announce = watch_id, WATCH_TRIGGER_START
        with self._owning_up():
            if work := self._long_work(idle):
                self._due = work, self._state()
                return True
            if may_scrub and not (self._life.obstacle or self._life.discarded or self._announce is not None):
                self._scrub(time.monotonic(), budget_seconds, idle)
        return False

    def catch_up(self) -> None:
        """Takes a baseline, or checks all weights after a wake. If the engine has moved on, `step` decides anew."""
        work, state = self._due
        if work and state == self._state():
            with self._owning_up():
                work()

    def forget(self) -> None:
        """Drops the baseline once nobody has watched for a while: it holds on to tensors that the engine may free."""
        self._scrubber = self._watch_id = None
        self._tables = Tables()

    @contextmanager
    def _owning_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Without a baseline the watch stays quiet until the next update, so it must say so.
            self._scrubber = self._announce = None
            self._wake_count = self._life.wake_count
            self._tell(WATCH_TRIGGER_SCRUB, Report(inconclusive_reasons=[f"scrubbing stopped: {error!r}"]))
            raise

    def _long_work(self, idle: bool) -> Callable[[], None] | None:
        if self._life.obstacle:
            return None
        now = time.monotonic()
        self._notice_changes(now)
        if not idle:
            self._life.discarded = False  # It serves these weights, so they are judged.
        if self._life.discarded:
            self._await_update()
            return None
        if self._announce is not None:
            return self._settle if self._has_settled(now, idle) else None
        return self._check_wake if self._life.wake_count != self._wake_count else None

    def _state(self) -> object:
        return self._generation(), self._life.wake_count, self._life.obstacle

    def _generation(self) -> _Generation:
        return _Generation(self._life.update_count, self._commands.write_count, self._life.rearrangement_count)

    def _notice_changes(self, now: float) -> None:
        seen, version = self._generation(), self._life.weight_version
        if (seen, version) == (self._seen, self._version):
            return
        only_reset = seen.updates == self._seen.updates and seen != self._seen and self._checker.poisoned
        self._seen, self._version, self._changed_at = seen, version, now
        if only_reset:
            # Someone asked for this, so it is no alarm. There is nothing to hold the weights against until a reload.
            self._scrubber = self._announce = None
            self._tell(WATCH_TRIGGER_SCRUB, Report(inconclusive_reasons=["poisoned by a reset, and not yet reloaded"]))
        elif self._announce is None:
            self._announce = WATCH_TRIGGER_UPDATE

    def _has_settled(self, now: float, idle: bool) -> bool:
        if self._engine.is_paused():
            return now - self._changed_at >= PAUSED_QUIET_SECONDS
        # Experts move a few layers at each step, while the engine serves.
        moved = self._seen.rearrangements != self._baseline.rearrangements
        return (not idle and not moved) or now - self._changed_at >= QUIET_SECONDS

    def _settle(self) -> None:
        assert self._announce is not None
        self._engine.wait_for_device()
        # A baseline outlives a new version's name and a reconnect. Taking it again would adopt any fault since.
        if self._scrubber is None or self._baseline != self._seen:
            only_moved = self._baseline._replace(rearrangements=self._seen.rearrangements) == self._seen
            # The new baseline comes first, so that the old one sees any fault that it may have adopted.
            scrubber = self._checker.scrubber()
            if self._scrubber is not None and only_moved:
                self._check_rearranged(self._scrubber)
            walk = self._checker.walk()
            with at_once():
                self._tables.rebase(walk)
            self._scrubber, self._baseline = scrubber, self._seen
            if self._tables.damaged:
                woke = self._life.wake_count != self._wake_count
                self._tell(WATCH_TRIGGER_WAKE if woke else WATCH_TRIGGER_SCRUB, self._tables.complete(Report()))
            self._wake_count = self._life.wake_count
        self._tell(self._announce)
        self._announce = None

    def _check_rearranged(self, scrubber: "Scrubber") -> None:
        """Moving experts or adapters excuses nothing else that has changed since the old baseline."""
        report = self._tables.complete(scrubber.full_pass())
        # An adapter may have come, gone, or been replaced under its name.
        faults = [finding for finding in report.findings if not is_adapter(finding.model)]
        rest = Report(findings=faults, bytes_checked=report.bytes_checked, tensors_checked=report.tensors_checked)
        if rest.verdict is Verdict.FAIL:
            self._tell(WATCH_TRIGGER_SCRUB, rest)

    def _await_update(self) -> None:
        if self._awaited_wake != self._life.wake_count:
            self._awaited_wake = self._life.wake_count
            reason = "woke without its weights, and awaits an update"
            self._tell(WATCH_TRIGGER_WAKE, Report(inconclusive_reasons=[reason]))

    def _check_wake(self) -> None:
        if self._scrubber is not None:
            self._tell(WATCH_TRIGGER_WAKE, self._tables.complete(self._scrubber.full_pass()))
        self._wake_count = self._life.wake_count

    def _scrub(self, now: float, budget_seconds: float, idle: bool) -> None:
        if self._scrubber is None or now < self._rest_until:
            return
        if allowance := self._pacer.allowance(now, idle=idle, budget=budget_seconds):
            report = self._scrubber.step(allowance)
            if report is not None:
                self._tell(WATCH_TRIGGER_SCRUB, self._tables.complete(report))
                self._rest_until = now + REST_BETWEEN_PASSES_SECONDS
            self._pacer.charge(time.monotonic() - now + self._scrubber.device_seconds)

    def _tell(self, trigger: WatchTrigger.ValueType, report: Report | None = None) -> None:
        document = b"" if report is None else report.to_document()
        self._send(agent_pb2.WatchEvent(trigger=trigger, status=self._commands.status(), report=document))
