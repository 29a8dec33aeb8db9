"""`weighbridge status`."""

import shutil
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from weighbridge.cli import terminal
from weighbridge.cli.checking.reports import verdict_cell
from weighbridge.cli.common import (
    Cell,
    Daemon,
    JsonOption,
    Status,
    count,
    note,
    print_json,
    print_table,
    say,
    with_daemon,
)
from weighbridge.cli.options import SelectorOption
from weighbridge.cli.signals import Signals
from weighbridge.cli.status import Interrupted
from weighbridge.client.errors import Unavailable

if TYPE_CHECKING:
    from weighbridge.client import Client, FleetStatus
    from weighbridge.v1.fleet_pb2 import EngineStatus

REFRESH_SECONDS = 1.0
_OTHER_SCREEN, _OWN_SCREEN, _CLEAR = "\x1b[?1049h", "\x1b[?1049l", "\x1b[H\x1b[J"
_LINES_BESIDE_ROWS = 5


@with_daemon
def status(
    selector: SelectorOption = None,
    live: Annotated[
        bool | None,
        typer.Option(
            "--live/--once",
            help="Redraw until Ctrl-C, or print once.  [default: live in a terminal]",
            show_default=False,
        ),
    ] = None,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Show what is known of each engine.

    It asks no rank. The exit status is 0 only if every engine is known to be right.
    """
    in_terminal = terminal.is_terminal(sys.stdout) and not as_json
    if live is None:
        live = in_terminal and terminal.is_terminal(sys.stdin)
    with daemon.connect() as client:
        latest: FleetStatus | None = client.status(selector or "")
        if live and latest is not None:
            latest = _follow(client, selector or "", latest, as_json, in_terminal)
    if latest is None:
        raise Unavailable(f"lost the connection to the daemon at {client.address}")
    if not live or in_terminal:
        _show(latest, as_json)
    raise typer.Exit(Status[latest.verdict])


def _follow(
    client: "Client", selector: str, first: "FleetStatus", as_json: bool, in_terminal: bool
) -> "FleetStatus | None":
    """Returns the last that was shown. An old screen must not stay up while the daemon is away."""
    latest: FleetStatus | None = first
    terminal.write(_OTHER_SCREEN * in_terminal)
    try:
        with Signals() as signals, signals.interruptible():
            while not terminal.stdout.error:
                terminal.write(_CLEAR * in_terminal)
                if latest is None:
                    note(f"The daemon at {client.address} does not answer, so nothing is being checked.", "bold red")
                else:
                    _show(
                        latest,
                        as_json,
                        shutil.get_terminal_size().lines - _LINES_BESIDE_ROWS if in_terminal else None,
                        True,
                    )
                time.sleep(REFRESH_SECONDS)
                try:
                    latest = client.status(selector)
                except Unavailable:
                    latest = None
    except Interrupted:
        pass
    finally:
        terminal.write(_OWN_SCREEN * in_terminal)
    return latest


def _show(fleet: "FleetStatus", as_json: bool, most_rows: int | None = None, one_line: bool = False) -> None:
    if as_json:
        print_json(fleet.message, one_line)
        return
    if not fleet.engines:
        note("No engine is attached, or none matches, so none is known to be right.")
        return
    order = {"FAIL": 0, "INCONCLUSIVE": 1, "PASS": 2}
    engines = sorted(fleet.engines, key=lambda engine: order[verdict_cell(engine.verdict)[0]])
    shown = engines[: None if most_rows is None else max(most_rows, 1)]
    headers = ["ENGINE", "VERDICT", ">AGE", ">COVERAGE", "VERSION", ">LAG", ">INCIDENT", "STATE", "WHY"]
    print_table(headers, (_row(engine, brief=most_rows is not None) for engine in shown))
    tally = Counter(verdict_cell(engine.verdict)[0] for engine in engines)
    totals = [f"{number:,} {verdict}" for verdict, number in tally.items()]
    totals += [f"{held:,} in quarantine"] if (held := sum(engine.quarantined for engine in engines)) else []
    totals += [f"{len(engines) - len(shown):,} not shown"] if len(shown) < len(engines) else []
    say()
    say(f"{count(len(engines), 'engine')}: {', '.join(totals)}", "bold")


def _row(engine: "EngineStatus", brief: bool) -> list[Cell]:
    # Rounded down, so that 100% means every byte.
    coverage = f"{int(engine.coverage * 1000) / 10:g}%" if engine.HasField("coverage") else "-"
    lag = str(engine.lag_versions) if engine.HasField("lag_versions") else "?" if engine.lag_seconds else "-"
    state: Cell = ("QUARANTINED", "bold red") if engine.quarantined else "guarded" if engine.guard_id else "unguarded"
    missed = f"; {count(engine.unverified_updates, 'update')} unverified" if engine.unverified_updates else ""
    return [
        engine.engine,
        verdict_cell(engine.verdict),
        duration(engine.age_seconds) if engine.HasField("age_seconds") else "-",
        coverage,
        engine.weight_version or "-",
        lag + (f" ({duration(engine.lag_seconds)})" if engine.lag_seconds else ""),
        str(engine.incident_id or "-"),
        state,
        "" if brief and verdict_cell(engine.verdict)[0] == "PASS" and not missed else engine.summary + missed,
    ]


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"
