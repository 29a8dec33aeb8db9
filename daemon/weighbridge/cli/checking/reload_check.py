"""`weighbridge check ENGINE -- COMMAND`."""

import math
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from weighbridge.cli.checking.junit import verdict_of
from weighbridge.cli.checking.outcomes import Outcome
from weighbridge.cli.checking.reports import show_report
from weighbridge.cli.checking.snapshots import describe_size
from weighbridge.cli.children import Child
from weighbridge.cli.common import (
    CliError,
    Daemon,
    EngineArgument,
    JsonOption,
    Status,
    complain,
    line,
    note,
    print_json,
    progress,
    warn,
    with_daemon,
)
from weighbridge.cli.options import AllowQuantErrorOption, JunitOption, SkipOption, VerboseOption
from weighbridge.cli.signals import Signals
from weighbridge.cli.status import report_error
from weighbridge.client.errors import RestoreFailed

if TYPE_CHECKING:
    from weighbridge.client import ReloadCheck


@with_daemon
def check(
    engine: EngineArgument,
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND...", help="Reloads the weights, and ends when that is done.", show_default=False
        ),
    ],
    on_disk: Annotated[
        bool, typer.Option("--on-disk", help="Keep the copy of the weights in files, not in host memory.")
    ] = False,
    allow_quant_error: AllowQuantErrorOption = False,
    skip: SkipOption = None,
    command_timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Stop the command, and restore, if it takes longer.")
    ] = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
    verbose: VerboseOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Test a reload: snapshot, reset, run COMMAND, compare.

    The weights are poisoned first, so a tensor that the reload misses cannot pass. They are restored unless the
    compare passes, also when the command fails or you interrupt it. The engine must allow resets and be idle.
    """
    from weighbridge.client import ReloadCheck

    with Signals() as signals, verdict_of("check", engine, junit) as outcomes:
        if command_timeout is not None and not 0 < command_timeout < math.inf:
            raise CliError("--command-timeout must be a positive number of seconds")
        if shutil.which(command[0]) is None:
            hint = "\nIt runs without a shell; for one, use: sh -c '...'" if " " in command[0] else ""
            raise CliError(f"cannot run {command[0].partition(' ')[0]!r}: no such executable{hint}")
        with daemon.connect() as client:
            steps = ReloadCheck(client, engine, on_disk=on_disk, allow_quant_error=allow_quant_error, skip=skip or ())
            run = _Run(steps, signals)
            outcome = run.reload_and_compare(command, command_timeout, as_json)
            if outcome.error is not None:
                report_error(outcome.error)
            failure = run.clean_up()
        outcomes.append(outcome)
        if outcome.response is not None and as_json:
            print_json(outcome.response)
        elif outcome.response is not None:
            show_report(outcome.response.report, verbose)
        options = shlex.join([engine, "--name", steps.snapshot_name, *daemon.as_arguments()])
        if failure is not None:
            outcomes.append(Outcome(f"{engine} (restore)", error=CliError(failure.message, Status.INCONCLUSIVE)))
            complain(f"THE RESTORE FAILED. Do not let {engine} serve.\n{failure.reason}")
            note("The snapshot is kept. Reload the weights, or try again:")
            line(f"weighbridge restore {options}", indent=2, to_stderr=True, wrap=False)
        elif steps.snapshot_left:
            warn("the snapshot could not be dropped. To free its copy of the weights:")
            line(f"weighbridge drop {options}", indent=2, to_stderr=True, wrap=False)


class _Run:
    """The steps of a ReloadCheck around a command, with their progress on stderr."""

    def __init__(self, steps: "ReloadCheck", signals: Signals) -> None:
        self._steps = steps
        self._signals = signals
        self._child: Child | None = None

    def reload_and_compare(self, command: list[str], timeout: float | None, as_json: bool) -> Outcome:
        from weighbridge.v1.checker_pb2 import CompareResponse

        steps, started = self._steps, time.monotonic()
        try:
            with self._waiting("taking a snapshot"):
                taken = steps.take_snapshot()
            _step("snapshot", f"{describe_size(taken.snapshot)}, as {steps.snapshot_name}")
            with self._waiting("poisoning the weights"):
                poisoned = steps.reset()
            _step("reset", f"poisoned {describe_size(poisoned)}")
            self._run_command(command, timeout, as_json)
            with self._waiting("comparing"):
                report = steps.compare()
            if not report.ok:
                _step("compare", "did not pass")
            outcome = Outcome(steps.engine, CompareResponse(report=report.message))
        except BaseException as error:
            outcome = Outcome(steps.engine, error=error)
        return replace(outcome, seconds=time.monotonic() - started)

    def clean_up(self) -> RestoreFailed | None:
        """No signal interrupts this."""
        steps = self._steps
        # Whatever the command left running could write after the restore.
        if self._child is not None and not steps.report and not self._child.stop():
            warn("part of the command could not be stopped, and may still change the weights")
        try:
            with progress() as shown:
                shown.update("cleaning up" if steps.report else "restoring; please wait")
                steps.clean_up()
        except RestoreFailed as failure:
            return failure
        if steps.restored:
            _step("restore", "the weights are as they were before the check")
        if steps.unstored:
            warn(f"the daemon could not record the restore: {steps.unstored}")
        return None

    @contextmanager
    def _waiting(self, stage: str) -> Iterator[None]:
        with progress() as shown:
            shown.update(stage)
            with self._signals.interruptible():
                yield

    def _run_command(self, command: list[str], timeout: float | None, as_json: bool) -> None:
        # Its arguments often hold an API key, so they are never printed.
        program = command[0]
        with self._signals.interruptible():
            _step("reload", f"running {program}")
        try:
            self._child = Child(command, stdout=sys.stderr if as_json else None)
        except OSError as error:
            raise CliError(f"cannot run {program!r}: {error.strerror}") from None
        try:
            with self._signals.interruptible():
                status = self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise CliError(f"{program} did not end within {timeout:g} s", Status.INCONCLUSIVE) from None
        # Its output may end in the middle of a line, as curl's does.
        line(to_stderr=as_json)
        if status:
            ending = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
            raise CliError(f"the reload failed: {program} {ending}", Status.INCONCLUSIVE)


def _step(name: str, text: str) -> None:
    line((f"{name:10}", "dim"), text, hang=10, to_stderr=True)
