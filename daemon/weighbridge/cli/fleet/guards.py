"""`weighbridge guard add`, `list` and `remove`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from weighbridge.cli.checking.outcomes import Target
from weighbridge.cli.common import (
    CliError,
    Daemon,
    JsonOption,
    count,
    note,
    print_json,
    print_table,
    say,
    warn,
    with_daemon,
)
from weighbridge.cli.fleet.history import MAX_ID
from weighbridge.cli.options import AllowUnmappedOption, EngineOrSelector, SelectorOption

if TYPE_CHECKING:
    from weighbridge.v1.fleet_pb2 import Guard


@with_daemon
def add(
    engine: EngineOrSelector = None,
    selector: SelectorOption = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="The training run whose manifests and versions it follows.")
    ] = None,
    on_fail: Annotated[
        Literal["alert", "quarantine", "repair"], typer.Option(help="What to do when a check fails.")
    ] = "alert",
    max_lag_versions: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, max=MAX_ID, help="Fail an engine that is further behind the run.  [default: 1]"
        ),
    ] = None,
    max_lag_seconds: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="Fail one that is behind for longer.  [default: 600]")
    ] = None,
    max_quarantined: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", min=0, max=1, help="The most of its engines to quarantine.  [default: 0.5; 1 for ENGINE]"
        ),
    ] = None,
    budget_ms: Annotated[
        float | None,
        typer.Option(metavar="MS", min=0, help="The most time that scrubbing may add to a scheduler step."),
    ] = None,
    allow_unmapped: AllowUnmappedOption = False,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Guard an engine, or all that match, now or later.

    The daemon verifies each update and scrubs in between, with no client, and goes on after a restart.
    A guard of the same engine or selector is replaced.
    """
    from weighbridge.v1.fleet_pb2 import AddGuardResponse

    target = Target.of(engine, selector)
    if run == "":
        raise CliError("--run cannot be empty")
    with daemon.connect() as client:
        guard = client.add_guard(
            target.engine,
            selector=target.selector,
            run=run or "",
            on_fail=on_fail,
            max_lag_versions=max_lag_versions,
            max_lag_seconds=max_lag_seconds,
            max_quarantined=max_quarantined,
            budget_ms=budget_ms or 0,
            allow_unmapped=allow_unmapped,
        )
    if as_json:
        print_json(AddGuardResponse(guard=guard))
    else:
        say(f"Guard {guard.id} of {target} has {count(len(guard.engines), 'engine')}. On a failure: {_action(guard)}.")
    _warn_of(guard)


@with_daemon
def list_(as_json: JsonOption = False, *, daemon: Daemon) -> None:
    """List the guards."""
    from weighbridge.v1.fleet_pb2 import ListGuardsResponse

    with daemon.connect() as client:
        guards = client.list_guards()
    if as_json:
        print_json(ListGuardsResponse(guards=guards))
    elif guards:
        headers = [">ID", "OF", "RUN", "ON FAIL", "MAX LAG", ">MAX QUARANTINED", ">ENGINES"]
        print_table(headers, map(_row, guards))
    else:
        note("No guards. Add one with `weighbridge guard add`.")
    for guard in guards:
        _warn_of(guard)


@with_daemon
def remove(
    guard: Annotated[
        str | None,
        typer.Argument(metavar="[GUARD]", help="The engine that it names, or else its id.", show_default=False),
    ] = None,
    selector: Annotated[str | None, typer.Option("--selector", "-l", metavar="LABELS", help="Its selector.")] = None,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Remove a guard. Its quarantines last until their incidents close."""
    from weighbridge.client import NotFound
    from weighbridge.v1.fleet_pb2 import RemoveGuardResponse

    if bool(guard) == bool(selector):
        raise CliError("give a guard's id or engine, or --selector; `weighbridge guard list` lists them")
    with daemon.connect() as client:
        try:
            removed = client.remove_guard(guard or 0, selector=selector or "")
        except NotFound:
            if not (guard and guard.isascii() and guard.isdigit() and 0 < int(guard[:20]) <= MAX_ID):
                raise
            removed = client.remove_guard(int(guard))
    if as_json:
        print_json(RemoveGuardResponse(guard=removed))
    else:
        say(f"Removed guard {removed.id} of {removed.engine or removed.selector}.")


guard = {"add": add, "list": list_, "remove": remove}
HELP = "Have the daemon keep checking engines, with no client."


def _action(guard: "Guard") -> str:
    from weighbridge.v1.fleet_pb2 import OnFail

    return OnFail.Name(guard.on_fail).rpartition("_")[2].lower() if guard.on_fail in OnFail.values() else "unknown"


def _row(guard: "Guard") -> tuple[str, ...]:
    lag = f"{count(guard.max_lag_versions, 'version')}, {guard.max_lag_seconds:g} s"
    share = "-" if _action(guard) == "alert" else f"{guard.max_quarantined:.0%}"
    return str(guard.id), guard.engine or guard.selector, guard.run, _action(guard), lag, share, str(len(guard.engines))


def _warn_of(guard: "Guard") -> None:
    for warning in guard.warnings:
        warn(f"guard {guard.id}: {warning}")
