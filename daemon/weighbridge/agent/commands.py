"""Carries out the daemon's commands on one rank."""

import functools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from weighbridge.agent.base import MAX_VERSION_LENGTH, Engine, Identity, Lifecycle
from weighbridge.agent.received import Arrivals
from weighbridge.agent.reload_tests import ReloadTests
from weighbridge.checker.errors import BadInput, NoRoom, NoSuchSnapshot, WrongState
from weighbridge.checker.pauses import aside
from weighbridge.checker.report import TARGET
from weighbridge.client.text import bounded, plain
from weighbridge.v1 import agent_pb2, checker_pb2

if TYPE_CHECKING:
    from weighbridge.checker import Snapshot, WeightChecker

DEFAULT_SNAPSHOT = "default"

_KEEP: dict[int, Literal[False, "memory", "disk"]] = {
    checker_pb2.KEEP_VALUES_UNSPECIFIED: False,
    checker_pb2.KEEP_VALUES_MEMORY: "memory",
    checker_pb2.KEEP_VALUES_DISK: "disk",
}
_KEPT = {
    None: checker_pb2.KEEP_VALUES_UNSPECIFIED,
    "memory": checker_pb2.KEEP_VALUES_MEMORY,
    "disk": checker_pb2.KEEP_VALUES_DISK,
}
_CODES = {
    NoSuchSnapshot: "NOT_FOUND",
    WrongState: "FAILED_PRECONDITION",
    NoRoom: "RESOURCE_EXHAUSTED",
    BadInput: "INVALID_ARGUMENT",
}

_log = logging.getLogger("weighbridge.agent")


class Refusal(Exception):
    """A command that is not carried out, with the name of a gRPC status code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Commands:
    def __init__(self, checker: "WeightChecker", engine: Engine, lifecycle: Lifecycle, identity: Identity) -> None:
        self._checker = checker
        self._engine = engine
        self._lifecycle = lifecycle
        self._identity = identity
        self._origins: dict[str, tuple[str, Lifecycle]] = {}
        """By snapshot: its id, and where its weights came from."""
        self._reload_tests = ReloadTests()
        self.arrivals = Arrivals(checker.models().get(TARGET), lifecycle)
        self.write_count = 0
        """Resets, restores and repairs so far, from any caller."""

    def run(self, command: agent_pb2.Command) -> agent_pb2.CommandResult:
        """Never raises: a failed check must not take the engine down."""
        started = time.perf_counter()
        try:
            result = self._dispatch(command)
        except Refusal as refusal:
            result = failure(refusal.code, str(refusal))
        except tuple(_CODES) as error:
            result = failure(next(code for kind, code in _CODES.items() if isinstance(error, kind)), str(error))
        except Exception as error:
            _log.exception("Weighbridge's %s command failed", command.WhichOneof("action"))
            result = failure("INTERNAL", f"{type(error).__name__}: {error}")
        result.id = command.id
        result.seconds = time.perf_counter() - started
        return result

    def status(self) -> agent_pb2.RankStatus:
        life = self._lifecycle
        state = checker_pb2.RANK_STATE_UPDATING if life.updating else checker_pb2.RANK_STATE_READY
        return agent_pb2.RankStatus(
            state=checker_pb2.RANK_STATE_ASLEEP if life.asleep else state,
            poisoned_snapshot=self._checker.poisoned or "",
            weight_version=_short_version(life.weight_version),
            update_count=life.update_count,
            write_count=self.write_count,
            wake_count=life.wake_count,
            copy=life.copy,
            rearrangement_count=life.rearrangement_count,
            unversioned_update=life.unversioned_update,
            checkpoint=life.checkpoint,
            checkpoint_loaded_unix_ns=life.checkpoint_loaded_unix_ns,
            checkpoint_sample=life.checkpoint_sample,
            adapters=self._engine.adapters(),
            snapshots=[self._describe(snapshot) for snapshot in self._checker.snapshots.values()],
        )

    def reach_weights(self) -> None:
        """Refuses unless the weights are at rest. Reading those of a sleeping engine would crash it."""
        if obstacle := self._lifecycle.obstacle:
            raise Refusal("UNAVAILABLE", obstacle)
        self._engine.wait_for_device()

    @contextmanager
    def overwriting(self) -> Iterator[None]:
        """Around a reset or a restore. One that raised may have written something, unless the checker refused it."""
        if obstacle := self._engine.write_obstacle():
            raise Refusal("FAILED_PRECONDITION", obstacle)
        refused = False
        try:
            yield
        except tuple(_CODES):
            refused = True
            raise
        finally:
            if not refused:
                self.write_count += 1
                self._engine.weights_overwritten()

    def _dispatch(self, command: agent_pb2.Command) -> agent_pb2.CommandResult:
        if command.HasField("if_update_count") and command.if_update_count != self._lifecycle.update_count:
            raise Refusal("FAILED_PRECONDITION", "the weights have been updated since the command was meant to run")
        match command.WhichOneof("action"):
            case "snapshot":
                return agent_pb2.CommandResult(snapshot=self._snapshot(command.snapshot))
            case "drop_snapshot":
                name = command.drop_snapshot.snapshot or DEFAULT_SNAPSHOT
                if name == self._checker.poisoned:
                    self.reach_weights()  # The checker looks for what is left of the poison.
                self._checker.drop(name)
                self._origins.pop(name, None)
                self._reload_tests.forget(name)
                return agent_pb2.CommandResult()
            case "reset_tensors":
                return agent_pb2.CommandResult(written=self._reset(command.reset_tensors))
            case "restore":
                return agent_pb2.CommandResult(written=self._restore(command.restore))
            case "repair":
                return agent_pb2.CommandResult(repaired=self._repair(command.repair))
            case "compare":
                return agent_pb2.CommandResult(report=self._compare(command.compare))
            case "survey":
                return agent_pb2.CommandResult(survey=self._survey(command.survey))
            case "received":
                self.reach_weights()
                return agent_pb2.CommandResult(received=self.arrivals.document())
            case "describe":
                description = self._engine.describe()
                description.rank = self._identity.rank
                return agent_pb2.CommandResult(description=description)
        raise Refusal("UNIMPLEMENTED", "this engine's Weighbridge is older than the daemon, and lacks the command")

    def _snapshot(self, command: agent_pb2.SnapshotCommand) -> agent_pb2.SnapshotResult:
        request = command.request
        if request.keep_values not in _KEEP:
            raise Refusal("INVALID_ARGUMENT", f"keep_values is {request.keep_values}, which this engine does not know")
        self.reach_weights()
        name = request.snapshot or DEFAULT_SNAPSHOT
        snapshot = self._checker.snapshot(name, values=_KEEP[request.keep_values], skip=tuple(request.skip))
        self._origins[name] = command.id, replace(self._lifecycle)
        self._reload_tests.forget(name)
        return agent_pb2.SnapshotResult(info=self._describe(snapshot), fingerprints=snapshot.to_document())

    def _reset(self, request: checker_pb2.ResetTensorsRequest) -> agent_pb2.Written:
        self._require_consent()
        name = request.snapshot or DEFAULT_SNAPSHOT
        snapshot = self._checker.snapshots.get(name)
        if snapshot and not snapshot.values and not request.no_undo:
            raise Refusal(
                "FAILED_PRECONDITION",
                f"snapshot {name!r} kept no values, so the reset could not be undone; keep values, or ask for no_undo",
            )
        self.reach_weights()
        if self._engine.has_requests():
            raise Refusal("FAILED_PRECONDITION", "requests are running; let them finish, then reset")
        with self.overwriting():
            written = self._checker.reset_tensors(name)
        self._reload_tests.reset(name, request.request_id)
        return agent_pb2.Written(tensors=written.tensors, bytes=written.bytes)

    def _restore(self, request: checker_pb2.RestoreRequest) -> agent_pb2.Written:
        self._require_consent()
        self.reach_weights()
        name = request.snapshot or DEFAULT_SNAPSHOT
        with self.overwriting():
            if name in self._checker.snapshots and self._checker.snapshots[name].values:
                self._reload_tests.restored(name)  # First, since a restore that fails has written what it could.
            written = self._checker.restore(name)
        self.arrivals.note_restore()
        self._lifecycle.roll_back_to(self._origin(name)[1])
        return agent_pb2.Written(tensors=written.tensors, bytes=written.bytes)

    def _repair(self, command: agent_pb2.RepairCommand) -> agent_pb2.Repaired:
        from weighbridge.agent.recovery.repair import plan

        self._require_consent()
        self.reach_weights()
        if obstacle := self._engine.write_obstacle():
            raise Refusal("FAILED_PRECONDITION", obstacle)
        repair = plan(self._checker, self._engine, self._lifecycle, lambda name: self._origin(name)[1], command)
        if not command.dry_run:
            with self.overwriting():  # Also on a rank with nothing to write, whose cache the others' faults spoiled.
                self._reload_tests.repaired()
                repair.write()
        return agent_pb2.Repaired(tensors=map(plain, repair.sizes), bytes=sum(repair.sizes.values()))

    def _compare(self, request: checker_pb2.CompareRequest) -> bytes:
        self.reach_weights()
        name = request.snapshot or DEFAULT_SNAPSHOT
        report = self._checker.compare(
            name,
            allow_quant_error=request.allow_quant_error,
            skip=tuple(request.skip),
            expect_changed=tuple(request.expect_changed),
            partial=self._identity.world_size > 1,
        )
        self._reload_tests.qualify(report, name, request.after_reset)
        report.findings += self._engine.warnings()
        return report.to_document()

    def _survey(self, command: agent_pb2.SurveyCommand) -> bytes:
        from weighbridge.checker.verify import SurveyPlan, survey

        self.reach_weights()
        self._checker.clear_poison()  # So that an engine which passes is not listed as poisoned.
        with aside():
            plan = SurveyPlan.from_document(command.plan)
        result = survey(self._checker, plan)
        result.report.findings += self._engine.warnings()
        with aside():
            document: bytes = result.to_document()
        return document

    def _require_consent(self) -> None:
        if not self._identity.allow_reset:
            message = f"the engine has not consented to having its weights overwritten; {self._engine.consent_hint}"
            raise Refusal("PERMISSION_DENIED", message)

    def _origin(self, name: str) -> tuple[str, Lifecycle]:
        # SGLang's own route takes its snapshots on all ranks in one step, so their names serve as ids.
        return self._origins.get(name) or (name, Lifecycle(unversioned_update=True))

    def _describe(self, snapshot: "Snapshot") -> checker_pb2.SnapshotInfo:
        return checker_pb2.SnapshotInfo(
            name=snapshot.name,
            id=self._origin(snapshot.name)[0],
            keep_values=_KEPT[snapshot.values],
            tensors=snapshot.tensors,
            bytes=snapshot.bytes,
        )


@functools.lru_cache(maxsize=1)
def _short_version(version: str) -> str:
    return bounded(version, MAX_VERSION_LENGTH)


def failure(code: str, message: str) -> agent_pb2.CommandResult:
    return agent_pb2.CommandResult(
        error=checker_pb2.CommandError(code=code, message=message.encode(errors="backslashreplace").decode())
    )
