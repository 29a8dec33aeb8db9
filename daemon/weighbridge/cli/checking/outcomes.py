"""Runs one command on one engine or on many, and turns what came back into output and an exit status."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from weighbridge.cli.common import CliError, Status, complain, count, print_json, progress
from weighbridge.cli.status import explain, report_error, worst
from weighbridge.client.errors import Unavailable, WeighbridgeError, error_for

if TYPE_CHECKING:
    from weighbridge.client import Client, Report
    from weighbridge.client.checker_calls import EngineCommand
    from weighbridge.v1.checker_pb2 import RunResponse


@dataclass(frozen=True)
class Target:
    """One engine, or all that match a selector."""

    engine: str
    selector: str

    @classmethod
    def of(cls, engine: str | None, selector: str | None) -> "Target":
        if engine is not None and selector is not None:
            raise CliError("name an engine or give --selector, not both")
        if not (engine or selector or "").strip():
            raise CliError("name an engine or give --selector; `weighbridge engines` lists them")
        return cls(engine or "", selector or "")

    def __str__(self) -> str:
        return self.engine or self.selector


@dataclass(frozen=True)
class Outcome:
    """How a command ended on one engine: with a response message, or with an error."""

    engine: str
    response: Any = None
    error: BaseException | None = None
    seconds: float = 0.0

    @property
    def report(self) -> "Report | None":
        from weighbridge.client import Report

        return Report(self.response.report) if hasattr(self.response, "report") else None

    @property
    def status(self) -> int:
        if self.error is not None:
            return explain(self.error)[0]
        report = self.report
        return Status.PASS if report is None else Status[report.verdict]


def run_command(client: "Client", command: "EngineCommand", target: Target) -> list[Outcome]:
    """Results that arrived before the stream broke are kept, and one more outcome stands for those that did not."""
    command.engine = target.engine
    outcomes: dict[str, Outcome] = {}
    answer = _field_for(command)
    expected, started = 1, time.monotonic()
    problem: WeighbridgeError = Unavailable("the daemon ended the call without a result")
    try:
        with progress() as shown, client.run(command, selector=target.selector) as events:
            for event in events:
                expected = max(expected, event.engine_count)
                if event.WhichOneof("event") in (answer, "error"):
                    outcomes[event.engine] = _outcome(event, time.monotonic() - started)
                if expected > 1:
                    shown.update(event.progress.stage or "running", len(outcomes), expected, "engines")
                elif event.HasField("progress"):
                    shown.update(event.progress.stage, event.progress.done, event.progress.total, event.progress.unit)
    except WeighbridgeError as error:
        problem = error
    ordered = [outcomes[name] for name in sorted(outcomes)]
    if missing := expected - len(outcomes):
        if expected > 1:
            problem = Unavailable(f"no result from {missing:,} of {count(expected, 'engine')}: {problem.message}")
        ordered.append(Outcome(target.engine, error=problem, seconds=time.monotonic() - started))
    return ordered


def _field_for(command: "EngineCommand") -> str:
    """The field that holds the command in a RunRequest, and its result in a RunResponse."""
    from weighbridge.client.checker_calls import RUN_FIELDS

    return str(RUN_FIELDS[command.DESCRIPTOR])


def _outcome(event: "RunResponse", seconds: float) -> Outcome:
    if event.HasField("error"):
        return Outcome(event.engine, error=error_for(event.error.code, event.error.message), seconds=seconds)
    return Outcome(event.engine, getattr(event, str(event.WhichOneof("event"))), seconds=seconds)


def show_outcomes(outcomes: list[Outcome], target: Target, as_json: bool, show: Callable[[Any], None]) -> int:
    """Prints each response with `show`, or as JSON, and each error. Returns the exit status."""
    for outcome in outcomes:
        if as_json and target.selector:
            print_json(_as_event(outcome, len(outcomes)), one_line=True)
        if outcome.error is not None and target.selector and outcome.engine:
            message = explain(outcome.error)[1]
            named = message.startswith((f"engine {outcome.engine} ", f"engine {outcome.engine}:"))
            complain(message if named else f"{outcome.engine}: {message}")
        elif outcome.error is not None:
            report_error(outcome.error, printed=as_json and bool(target.selector))
        elif not as_json:
            show(outcome.response)
        elif not target.selector:
            print_json(outcome.response)
    return worst([outcome.status for outcome in outcomes])


def _as_event(outcome: Outcome, engine_count: int) -> "RunResponse":
    from weighbridge.v1.checker_pb2 import RunResponse

    event = RunResponse(engine=outcome.engine, engine_count=engine_count)
    if outcome.error is not None:
        event.error.code = getattr(outcome.error, "code", "UNKNOWN")
        event.error.message = explain(outcome.error)[1]
    for field in event.DESCRIPTOR.oneofs_by_name["event"].fields:
        if outcome.response is not None and field.message_type is outcome.response.DESCRIPTOR:
            getattr(event, field.name).CopyFrom(outcome.response)
    return event
