"""`weighbridge watch`."""

import math
import time
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from weighbridge.cli import terminal
from weighbridge.cli.checking.reports import headline, show_body, verdict_cell
from weighbridge.cli.common import (
    CliError,
    Daemon,
    EngineArgument,
    Status,
    line,
    note,
    print_json,
    warn,
    with_daemon,
)
from weighbridge.cli.options import AllowUnmappedOption
from weighbridge.cli.signals import Signals
from weighbridge.cli.status import Interrupted, report_error, worst
from weighbridge.client.errors import DeadlineExceeded, NotFound, Unavailable, WeighbridgeError

if TYPE_CHECKING:
    from weighbridge.client import Client
    from weighbridge.v1.checker_pb2 import WatchRequest, WatchResponse

RECONNECT_SECONDS = 1.0
SECONDS_BETWEEN_CLEAN_SCRUBS = 60.0


@with_daemon
def watch(
    engine: EngineArgument,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="The training run whose manifests updates are verified against.")
    ] = None,
    budget_ms: Annotated[
        float | None, typer.Option(metavar="MS", help="The most time that scrubbing may add to a scheduler step.")
    ] = None,
    allow_unmapped: AllowUnmappedOption = False,
    exit_on_fail: Annotated[bool, typer.Option("--exit-on-fail", help="Stop at the first FAIL.")] = False,
    count: Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after this many results.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each result as a line of JSON.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show every result in full.")] = False,
    *,
    daemon: Daemon,
) -> None:
    """Keep checking an engine while it serves.

    Verifies after each weight update and each wake from sleep, and scrubs in between. It runs until Ctrl-C, or
    for --timeout seconds, and outlasts a restart of the daemon. The exit status is that of the worst result.
    """
    from weighbridge.v1.checker_pb2 import WatchRequest

    if budget_ms is not None and not 0 < budget_ms < math.inf:
        raise CliError("--budget-ms must be a positive number")
    request = WatchRequest(engine=engine, run=run or "", budget_ms=budget_ms or 0, allow_unmapped=allow_unmapped)
    printer = _Printer(verbose)
    tally: Counter[str] = Counter()
    statuses: set[int] = set()
    unverified = 0
    with daemon.connect() as client, Signals() as signals:
        try:
            with signals.interruptible(), closing(_events(client, request, daemon.timeout)) as events:
                for event in events:
                    if event is None:
                        statuses.add(Status.INCONCLUSIVE)
                        continue
                    verdict = verdict_cell(event.report.verdict)[0]
                    tally[verdict] += 1
                    statuses.add(Status[verdict])
                    if event.unverified_updates:
                        unverified += event.unverified_updates
                        statuses.add(Status.INCONCLUSIVE)
                    if as_json:
                        print_json(event, one_line=True)
                    else:
                        printer.show(event)
                    if tally.total() == count or (exit_on_fail and verdict == "FAIL") or terminal.stdout.error:
                        break
        except Interrupted:
            pass
        except WeighbridgeError as error:
            raise typer.Exit(worst([*statuses, report_error(error)])) from None
    totals = [f"{n:,} {verdict}" for verdict, n in tally.items()] + [f"{unverified:,} updates unverified"] * bool(
        unverified
    )
    note(f"Watched {engine}: " + (", ".join(totals) or "no results"))
    raise typer.Exit(worst(list(statuses)))


def _events(
    client: "Client", request: "WatchRequest", timeout: float | None
) -> "Generator[WatchResponse | None, None, None]":
    """The results, across lost connections. None marks a time in which nobody watched."""
    deadline = time.monotonic() + (timeout or math.inf)
    began = connected = False
    while (remaining := deadline - time.monotonic()) > 0:
        try:
            with client.stream(request, timeout=remaining) as stream:
                for event in stream:
                    if began and not connected:
                        note("Watching again.")
                    began = connected = True
                    yield event
            raise Unavailable("the daemon ended the watch")
        except DeadlineExceeded:
            return
        # A daemon that has just restarted may not know the engine yet.
        except (Unavailable, NotFound) as error:
            if not began:
                raise
            if connected:
                warn(f"{error.message}; trying again")
                connected = False
                yield None
            time.sleep(RECONNECT_SECONDS)


class _Printer:
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._quiet_until = 0.0

    def show(self, event: "WatchResponse") -> None:
        from weighbridge.v1.checker_pb2 import WatchTrigger

        report, verdict = event.report, verdict_cell(event.report.verdict)
        name = WatchTrigger.Name(event.trigger) if event.trigger in WatchTrigger.values() else "CHECK"
        trigger = name.removeprefix("WATCH_TRIGGER_").replace("_", " ").lower()
        # A small model is scrubbed many times a minute, which would bury all else.
        clean_scrub = trigger == "scrub" and verdict[0] == "PASS"
        if clean_scrub and not self._verbose and time.monotonic() < self._quiet_until:
            return
        self._quiet_until = time.monotonic() + SECONDS_BETWEEN_CLEAN_SCRUBS if clean_scrub else 0.0
        when = report.time.ToDatetime(UTC) if report.HasField("time") else datetime.now(UTC)
        in_full = self._verbose or verdict[0] == "FAIL"
        facts = [f"version {report.weight_version}"] * bool(report.weight_version)
        facts.append(f"against {report.reference}" if in_full else headline(report))
        facts += [f"{event.unverified_updates:,} before it unverified"] * bool(event.unverified_updates)
        line((f"{when:%H:%M:%S}Z", "dim"), f"  {trigger:6}  ", verdict, "  ", ", ".join(facts), hang=19)
        if in_full:
            show_body(report, self._verbose)
