"""The reload test: snapshot, reset, the caller's reload, compare; and a restore unless that passes."""

import logging
import re
import secrets
import time
from collections.abc import Iterable
from typing import Self

from weighbridge.client.checker_calls import Values, as_list
from weighbridge.client.clients import Client
from weighbridge.client.errors import (
    ITS_VERDICT,
    UNSTORED_REPORT,
    UNSTORED_RESTORE,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    RestoreFailed,
    Unavailable,
    WeighbridgeError,
)
from weighbridge.client.reports import Report, Verdict
from weighbridge.client.rpcs import DEFAULT_TIMEOUT
from weighbridge.v1 import checker_pb2 as pb

RESTORE_PATIENCE = 30.0
"""Seconds for which a restore is tried again, to outlast a daemon's restart or the end of an update."""
_RETRY_PAUSE = 0.5
_OWN_SNAPSHOT = re.compile(r"check-[0-9a-f]{8}")

_log = logging.getLogger("weighbridge.client")


class ReloadCheck:
    """Poisons an engine's weights on entry, and on exit requires that the block has loaded the same ones again.

    If the block raises or the compare does not pass, the weights are restored; then the block's exception,
    WeightsWrong or Inconclusive is raised. RestoreFailed takes their place if the weights could not be put back.
    """

    def __init__(
        self,
        client: Client,
        engine: str,
        *,
        on_disk: bool = False,
        allow_quant_error: bool = False,
        skip: Iterable[str] = (),
        restore_patience: float = RESTORE_PATIENCE,
    ) -> None:
        self.engine = engine
        # A name of its own, so that it never replaces or drops a snapshot of the user's.
        self.snapshot_name = f"check-{secrets.token_hex(4)}"
        self.report: Report | None = None
        self.restored = False
        self.snapshot_left = False
        self.unstored = ""
        """Why the daemon's history lacks the restore, although it ran. Usually empty."""
        self._client = client
        self._on_disk = on_disk
        self._allow_quant_error = allow_quant_error
        self._skip = as_list(skip)
        self._patience = restore_patience
        self._needs_restore = False
        self._reset_in_doubt = False
        self._reset_id = ""
        self._snapshot_seconds = 0.0

    def __enter__(self) -> Self:
        try:
            self.take_snapshot()
            self.reset()
        except BaseException:
            self._finish()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        __tracebackhide__ = True
        try:
            report = None if kind else self.compare()
        finally:
            self._finish()
        if report is not None:
            report.require_pass()

    def take_snapshot(self) -> pb.SnapshotResponse:
        self.report, self.restored = None, False
        # Find out before copying a whole model that the reset, or the compare, would be refused.
        self._require_available()
        self.snapshot_left = True
        started = time.monotonic()
        try:
            values: Values = "disk" if self._on_disk else "memory"
            return self._client.snapshot(self.engine, self.snapshot_name, values=values, skip=self._skip)
        except (NotFound, PermissionDenied, InvalidArgument):
            self.snapshot_left = False
            raise
        finally:
            self._snapshot_seconds = time.monotonic() - started

    def reset(self) -> pb.ResetTensorsResponse:
        # Of two checks that start together, at least one now sees the other's snapshot.
        self._require_available()
        self._needs_restore = self._reset_in_doubt = True
        self._reset_id = secrets.token_hex(16)
        done = self._client.reset_tensors(self.engine, self.snapshot_name, request_id=self._reset_id)
        self._reset_in_doubt = False
        return done

    def compare(self) -> Report:
        self.report = self._client.compare(
            self.engine,
            self.snapshot_name,
            allow_quant_error=self._allow_quant_error,
            skip=self._skip,
            after_reset=self._reset_id,
        )
        self._needs_restore = not self.report.ok
        return self.report

    def clean_up(self) -> None:
        """Restores the weights unless they are known to be right, and drops the snapshot. Raises RestoreFailed."""
        if self._needs_restore:
            self._restore()
            self._needs_restore = False
        if self.snapshot_left:
            self._drop()

    def _require_available(self) -> None:
        for engine in (each for each in self._client.list_engines() if each.name == self.engine):
            if not engine.allow_reset and all(rank.state != pb.RANK_STATE_DISCONNECTED for rank in engine.ranks):
                raise PermissionDenied(
                    f"engine {engine.name} does not allow resets; "
                    "start it with WEIGHBRIDGE_ALLOW_RESET=1, or attach(allow_reset=True)"
                )
            # The other check's reload or restore would mend what ours missed, and so give a false pass.
            for name in {each.name for each in engine.snapshots} - {self.snapshot_name}:
                if _OWN_SNAPSHOT.fullmatch(name):
                    remedy = "restore and drop" if engine.poisoned else "drop"
                    raise FailedPrecondition(
                        f"engine {engine.name} holds the snapshot {name} of another reload check; "
                        f"wait for that check, or {remedy} the snapshot if it has ended"
                    )

    def _finish(self) -> None:
        self.clean_up()
        if self.snapshot_left:
            _log.warning("Snapshot %r of %r could not be dropped.", self.snapshot_name, self.engine)

    def _restore(self) -> None:
        give_up = time.monotonic() + self._patience
        # Copying the weights back takes about as long as copying them out did.
        timeout = max(self._client.timeout or DEFAULT_TIMEOUT, 3 * self._snapshot_seconds)
        while True:
            try:
                # Even a refusal may be that of a retry whose first try ran, so only the ranks can tell. If they hold
                # no poison, a restore could only undo somebody else's update.
                if self._reset_in_doubt and not self._client.describe_engine(self.engine).engine.poisoned:
                    return
                self._reset_in_doubt = False
                self._write_back(timeout)
                # A reload can do damage that writing the old bytes back does not mend, such as adding a tensor.
                after = self._client.compare(self.engine, self.snapshot_name, skip=self._skip)
                if after.ok:
                    self.restored = True
                    return
                reason = "; ".join(text.strip() for text in str(after).split("\n")[1:4])
                reason, passing = f"it is not shown to match the snapshot: {reason}", after.verdict is not Verdict.FAIL
            except WeighbridgeError as error:
                if _passed_unstored(error):
                    self.restored, self.unstored = (
                        True,
                        error.message.removeprefix(UNSTORED_REPORT).partition(ITS_VERDICT)[0],
                    )
                    return
                reason, passing = error.message, isinstance(error, Unavailable | FailedPrecondition)
            if not passing or time.monotonic() + _RETRY_PAUSE > give_up:
                raise RestoreFailed(self.engine, self.snapshot_name, reason)
            time.sleep(_RETRY_PAUSE)

    def _write_back(self, timeout: float) -> None:
        try:
            self._client.restore(self.engine, self.snapshot_name, timeout=timeout)
        except WeighbridgeError as error:
            if not error.message.startswith(UNSTORED_RESTORE):
                raise
            self.unstored = error.message.removeprefix(UNSTORED_RESTORE)

    def _drop(self) -> None:
        try:
            self._client.drop_snapshot(self.engine, self.snapshot_name)
            self.snapshot_left = False
        except WeighbridgeError as error:
            self.snapshot_left = not isinstance(error, NotFound)


def _passed_unstored(error: WeighbridgeError) -> bool:
    return error.message.startswith(UNSTORED_REPORT) and error.message.partition(ITS_VERDICT)[2].startswith("PASS,")
