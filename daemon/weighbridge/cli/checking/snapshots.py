"""`weighbridge snapshot`, `reset`, `restore` and `drop`: the commands that give no verdict."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from weighbridge.cli.checking.outcomes import Target, run_command, show_outcomes
from weighbridge.cli.common import Daemon, JsonOption, count, format_bytes, line, with_daemon
from weighbridge.cli.options import EngineOrSelector, NameOption, SelectorOption, SkipOption

if TYPE_CHECKING:
    from weighbridge.client.checker_calls import EngineCommand


@with_daemon
def snapshot(
    engine: EngineOrSelector = None,
    name: NameOption = "default",
    values: Annotated[
        bool, typer.Option("--values", help="Also keep a copy in each rank's host memory, so that `restore` works.")
    ] = False,
    on_disk: Annotated[bool, typer.Option("--on-disk", help="As --values, but keep the copy in files.")] = False,
    skip: SkipOption = None,
    selector: SelectorOption = None,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Fingerprint an engine's weights, for a later compare."""
    from weighbridge.v1 import checker_pb2 as pb

    keep = pb.KEEP_VALUES_DISK if on_disk else pb.KEEP_VALUES_MEMORY if values else pb.KEEP_VALUES_UNSPECIFIED
    request = pb.SnapshotRequest(snapshot=name, keep_values=keep, skip=skip)
    _run(daemon, request, Target.of(engine, selector), as_json, lambda done: f"took {describe_snapshot(done)}")


@with_daemon
def reset(
    engine: EngineOrSelector = None,
    name: NameOption = "default",
    no_undo: Annotated[
        bool, typer.Option("--no-undo", help="Go ahead without kept values. Only a reload then mends the engine.")
    ] = False,
    request_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Runs that share an id reset only once, so a script can retry.")
    ] = None,
    selector: SelectorOption = None,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """DESTROY an engine's weights, to test a reload.

    Overwrites all that a loader should rewrite with poison. It needs a snapshot, the engine's consent
    (WEIGHBRIDGE_ALLOW_RESET=1) and no running requests. Reload and `compare` next, or `restore`.
    """
    from weighbridge.v1.checker_pb2 import ResetTensorsRequest

    def describe(done: Any) -> str:
        way_back = "reload or restore it" if done.restorable else "only a reload can mend it"
        return f"poisoned {describe_size(done)}; {way_back}"

    request = ResetTensorsRequest(snapshot=name, no_undo=no_undo, request_id=request_id or "")
    _run(daemon, request, Target.of(engine, selector), as_json, describe)


@with_daemon
def restore(
    engine: EngineOrSelector = None,
    name: NameOption = "default",
    selector: SelectorOption = None,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Write a snapshot's kept values back."""
    from weighbridge.v1.checker_pb2 import RestoreRequest

    target = Target.of(engine, selector)
    _run(daemon, RestoreRequest(snapshot=name), target, as_json, lambda done: f"restored {describe_size(done)}")


@with_daemon
def drop(
    engine: EngineOrSelector = None,
    name: NameOption = "default",
    selector: SelectorOption = None,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Forget a snapshot and free its values."""
    from weighbridge.v1.checker_pb2 import DropSnapshotRequest

    target = Target.of(engine, selector)
    _run(daemon, DropSnapshotRequest(snapshot=name), target, as_json, lambda done: f"dropped snapshot {done.snapshot}")


def describe_size(sized: Any) -> str:
    return f"{count(sized.tensors, 'tensor')}, {format_bytes(sized.bytes)}"


def describe_snapshot(done: Any) -> str:
    from weighbridge.v1 import checker_pb2 as pb

    places = {pb.KEEP_VALUES_MEMORY: "values kept in memory", pb.KEEP_VALUES_DISK: "values kept on disk"}
    kept = places.get(done.snapshot.keep_values, "fingerprints only")
    ranks = f" on {done.ranks} ranks" if done.ranks > 1 else ""
    return f"snapshot {done.snapshot.name} of {describe_size(done.snapshot)}{ranks}; {kept}"


def _run(
    daemon: Daemon, command: "EngineCommand", target: Target, as_json: bool, describe: Callable[[Any], str]
) -> None:
    with daemon.connect() as client:
        outcomes = run_command(client, command, target)
    raise typer.Exit(
        show_outcomes(outcomes, target, as_json, lambda done: line((done.engine, "bold"), ": ", describe(done)))
    )
