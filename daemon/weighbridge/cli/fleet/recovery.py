"""`weighbridge quarantine`, `release` and `repair`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from weighbridge.cli.checking.reports import show_report
from weighbridge.cli.common import (
    CliError,
    Daemon,
    EngineArgument,
    JsonOption,
    Status,
    line,
    print_json,
    progress,
    say,
    warn,
    with_daemon,
)
from weighbridge.cli.options import VerboseOption


@with_daemon
def quarantine(
    engine: EngineArgument,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record.", show_default=False)] = "",
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Take an engine out of service.

    It fails its health routes until it is released, so that routers and Kubernetes drop it, and it still takes
    updates. It must have consented (WEIGHBRIDGE_ALLOW_QUARANTINE=1).
    """
    with daemon.connect() as client:
        response = client.quarantine(engine, reason)
    if as_json:
        print_json(response)
    else:
        line((engine, "bold"), ": in quarantine. `weighbridge release` ends it")


@with_daemon
def release(
    engine: EngineArgument,
    local: Annotated[
        bool, typer.Option("--local", help="Without the daemon: run it on the engine's host, as the engine's user.")
    ] = False,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Put an engine back in service, right or not."""
    from weighbridge.checker.names import counted
    from weighbridge.v1.fleet_pb2 import ReleaseResponse

    if local:
        from weighbridge.agent.recovery.flags import release_locally, root

        if not release_locally(engine):
            raise CliError(
                f"{root()} shows no engine named {engine!r} in quarantine; check the host, the user and TMPDIR"
            )
        response = ReleaseResponse(engine=engine, was_quarantined=True)
    else:
        with daemon.connect() as client:
            response = client.release(engine)
    if as_json:
        print_json(response)
    else:
        line((engine, "bold"), ": released" if response.was_quarantined else ": was not in quarantine")
    if response.incident_id:
        warn(f"incident {response.incident_id} is still open, so {engine} may serve wrong weights")
    if response.unconfirmed_ranks:
        warn(f"no answer from {counted('rank', response.unconfirmed_ranks)}; on the engine's host, use --local")


@with_daemon
def repair(
    engine: EngineArgument,
    snapshot: Annotated[
        str | None, typer.Option("--snapshot", "--name", metavar="NAME", help="Only from this snapshot's kept values.")
    ] = None,
    checkpoint: Annotated[str | None, typer.Option(metavar="PATH", help="Only from this checkpoint.")] = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="The training run whose manifest says what is right.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Try again after repeated repairs.")] = False,
    as_json: JsonOption = False,
    verbose: VerboseOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Rewrite wrong tensors, verify, and release.

    The values come from a snapshot that kept them, or the checkpoint. If only the trainer has them, it prints the
    names to send again, and exits with 1. The engine must have consented (WEIGHBRIDGE_ALLOW_RESET=1).
    """
    if "" in (snapshot, checkpoint, run):
        raise CliError("--snapshot, --checkpoint and --run cannot be empty")
    if checkpoint and os.path.exists(checkpoint):  # noqa: PTH110 (Path.exists raises for a folder that we may not enter)
        checkpoint = str(Path(checkpoint).absolute())
    with daemon.connect() as client, progress() as shown:
        shown.update("repairing")
        done = client.repair(engine, snapshot=snapshot or "", checkpoint=checkpoint or "", run=run or "", force=force)
    if as_json:
        print_json(done.message)
    else:
        line(
            (done.outcome.replace("_", " "), "bold green" if done.ok else "bold red"),
            "  ",
            (engine, "bold"),
            f"  {done.message.detail}",
        )
        for name in done.resend:
            say(name, indent=2)
        if done.message.HasField("report") and (verbose or done.outcome == "FAILED"):
            show_report(done.message.report, verbose)
    if done.message.quarantined:
        warn(f"{engine} is still in quarantine")
    raise typer.Exit(Status.PASS if done.ok else Status.FAIL)
