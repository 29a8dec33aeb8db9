"""`weighbridge compare` and `verify`: the checks that change nothing."""

import os
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from weighbridge.cli.checking.junit import verdict_of
from weighbridge.cli.checking.outcomes import Outcome, Target, run_command, show_outcomes
from weighbridge.cli.checking.reports import headline, show_report, verdict_cell
from weighbridge.cli.common import (
    CliError,
    Daemon,
    JsonOption,
    Status,
    count,
    line,
    note,
    print_json,
    progress,
    say,
    with_daemon,
)
from weighbridge.cli.manifest import make_manifest
from weighbridge.cli.options import (
    AllowQuantErrorOption,
    AllowUnmappedOption,
    EngineOrSelector,
    JunitOption,
    NameOption,
    SelectorOption,
    SkipOption,
    VerboseOption,
)
from weighbridge.client.errors import NotFound, PermissionDenied, Unavailable, error_for

if TYPE_CHECKING:
    from weighbridge.client import Client, ReplicasReport
    from weighbridge.v1.checker_pb2 import AdapterReference, VerifyReplicasRequest, VerifyRequest
    from weighbridge.v1.report_pb2 import Report


@with_daemon
def compare(
    engine: EngineOrSelector = None,
    name: NameOption = "default",
    allow_quant_error: AllowQuantErrorOption = False,
    skip: SkipOption = None,
    expect_changed: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Tensors that must have changed. Can be repeated.")
    ] = None,
    after_reset: Annotated[
        str, typer.Option(metavar="ID", help="A reset's --request-id: pass only if no reset or restore followed it.")
    ] = "",
    selector: SelectorOption = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
    verbose: VerboseOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Compare an engine's weights with a snapshot."""
    from weighbridge.v1.checker_pb2 import CompareRequest

    with verdict_of("compare", engine or selector or "", junit) as outcomes:
        target = Target.of(engine, selector)
        request = CompareRequest(
            snapshot=name,
            allow_quant_error=allow_quant_error,
            skip=skip,
            expect_changed=expect_changed,
            after_reset=after_reset,
        )
        with daemon.connect() as client:
            outcomes += run_command(client, request, target)
        _show(outcomes, target, as_json, verbose)


@with_daemon
def verify(
    engines: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ENGINE]", help="The engine's name; several with --replicas.", show_default=False),
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="PATH", help="Against a safetensors folder or file, or a hub id.")
    ] = None,
    manifest: Annotated[Path | None, typer.Option(metavar="FILE", help="Against a manifest file.")] = None,
    replicas: Annotated[
        bool, typer.Option("--replicas", help="Against the other engines that hold the same model.")
    ] = False,
    received: Annotated[
        bool, typer.Option("--received", help="Against the tensors that arrived at the engine's loader.")
    ] = False,
    published: Annotated[
        bool, typer.Option("--published", help="Against the manifest published for the engine's weight version.")
    ] = False,
    weight_version: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Against the manifest published for this version, or `latest`."),
    ] = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="The training run that published it.")] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="A LoRA adapter's PEFT folder or manifest file. Can be repeated."),
    ] = None,
    allow_unmapped: AllowUnmappedOption = False,
    skip: SkipOption = None,
    selector: SelectorOption = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
    verbose: VerboseOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Check live weights against the truth.

    The truth is a checkpoint, a manifest, a trainer's published manifest, what arrived, or the other replicas.
    It changes nothing, and is safe while the engine serves.
    """
    from weighbridge.v1.checker_pb2 import ManifestKey, VerifyRequest

    names = engines or []
    with verdict_of("verify", " ".join(names) or selector or "", junit) as outcomes:
        published = published or weight_version is not None or run is not None
        if (checkpoint is not None) + (manifest is not None) + replicas + received + published != 1:
            raise CliError(
                "give exactly one of --checkpoint, --manifest, --received, --replicas "
                "and --published (or --weight-version)"
            )
        if "" in (checkpoint, weight_version, run):
            raise CliError("--checkpoint, --weight-version and --run cannot be empty")
        if len(names) > 1 and not replicas:
            raise CliError("only --replicas takes several engines; use --selector to verify many at once")
        if adapter and replicas:
            raise CliError("--replicas compares adapters with each other, and takes no --adapter")
        adapters = [_adapter_reference(text) for text in adapter or ()]
        with daemon.connect() as client:
            if replicas:
                outcomes += _verify_replicas(client, names, selector, allow_unmapped, skip or [], as_json, verbose)
                return
            target = Target.of(names[0] if names else None, selector)
            request = VerifyRequest(allow_unmapped=allow_unmapped, skip=skip, adapters=adapters)
            if checkpoint is not None:
                outcomes += _verify_checkpoint(client, request, target, checkpoint)
            else:
                if manifest is not None:
                    request.manifest = _read_manifest(manifest)
                elif received:
                    request.received.SetInParent()
                else:
                    request.published.CopyFrom(ManifestKey(run=run or "", weight_version=weight_version or ""))
                outcomes += run_command(client, request, target)
        _show(outcomes, target, as_json, verbose)


def _adapter_reference(text: str) -> "AdapterReference":
    """An adapter is small, so one that lies on this host is read here, and needs no leave from the daemon."""
    from weighbridge.client.checker_calls import is_manifest_file
    from weighbridge.v1.checker_pb2 import AdapterReference

    name, _, source = text.partition("=")
    if not (name and source):
        raise CliError(f"--adapter takes NAME=PATH, not {text!r}")
    source = os.path.expanduser(source)  # noqa: PTH111 (the shell leaves a ~ after the = as it is)
    if is_manifest_file(source):
        return AdapterReference(name=name, manifest=_read_manifest(Path(source)))
    if os.path.exists(source):  # noqa: PTH110
        return AdapterReference(name=name, manifest=make_manifest(str(Path(source).absolute())).to_document())
    if source.startswith("."):
        raise CliError(f"there is no file or folder {source}")
    return AdapterReference(name=name, folder=source)


def _read_manifest(path: Path) -> bytes:
    from weighbridge.client.endpoint import read_file

    if path.is_dir() or path.suffix == ".safetensors":
        raise CliError(f"{path} is not a manifest file; for a checkpoint, use --checkpoint")
    return read_file(path, "manifest")


def _verify_checkpoint(client: "Client", request: "VerifyRequest", target: Target, checkpoint: str) -> list[Outcome]:
    """The daemon reads the checkpoint if it can, since it caches the manifest and lets ranks see the values."""
    path = Path(checkpoint)
    exists = os.path.exists(path)  # noqa: PTH110 (Path.exists raises for a folder that only the daemon may enter)
    if not exists and checkpoint.startswith("."):
        raise CliError(f"there is no file or folder {checkpoint}")
    request.checkpoint = str(path.absolute()) if exists else checkpoint
    outcomes = run_command(client, request, target)
    if not exists or not all(isinstance(each.error, NotFound | PermissionDenied) for each in outcomes):
        return outcomes
    if not any(target.engine in ("", engine.name) for engine in client.list_engines(target.selector)):
        return outcomes
    note("The daemon cannot read that path (see `serve --allow-path`), so it is read here.", "dim")
    request.manifest = make_manifest(str(path.absolute())).to_document()
    return run_command(client, request, target)


def _verify_replicas(
    client: "Client",
    names: list[str],
    selector: str | None,
    allow_unmapped: bool,
    skip: list[str],
    as_json: bool,
    verbose: bool,
) -> list[Outcome]:
    from weighbridge.v1.checker_pb2 import VerifyReplicasRequest, VerifyResponse

    if not names:
        Target.of(None, selector)
    started = time.monotonic()
    request = VerifyReplicasRequest(engines=names, selector=selector or "", allow_unmapped=allow_unmapped, skip=skip)
    result = _await_replicas(client, request)
    seconds = time.monotonic() - started
    outcomes = [Outcome(each.engine, VerifyResponse(report=each), seconds=seconds) for each in result.message.reports]
    if not result.ok and all(outcome.status == Status.PASS for outcome in outcomes):
        outcomes.append(Outcome("", error=CliError("the replicas were not shown to agree", Status[result.verdict])))
    if as_json:
        print_json(result.message)
        return outcomes
    for report in result.message.reports:
        _show_briefly(report, verbose)
    say()
    say(_tally(outcomes), "bold")
    if result.odd_ones_out:
        say(f"Odd {'one' if len(result.odd_ones_out) == 1 else 'ones'} out: {', '.join(result.odd_ones_out)}", "bold")
    return outcomes


def _await_replicas(client: "Client", request: "VerifyReplicasRequest") -> "ReplicasReport":
    from weighbridge.client import ReplicasReport

    with progress() as shown, client.run(request) as events:
        for event in events:
            if event.HasField("error"):
                raise error_for(event.error.code, event.error.message)
            if event.HasField("verify_replicas"):
                return ReplicasReport(event.verify_replicas)
            shown.update(event.progress.stage, event.progress.done, event.progress.total, event.progress.unit)
    raise Unavailable("the daemon ended the call without a result")


def _show(outcomes: list[Outcome], target: Target, as_json: bool, verbose: bool) -> None:
    show = _show_briefly if len(outcomes) > 1 else show_report
    show_outcomes(outcomes, target, as_json, lambda response: show(response.report, verbose))
    if len(outcomes) > 1 and not as_json:
        say()
        say(_tally(outcomes), "bold")


def _show_briefly(report: "Report", verbose: bool) -> None:
    verdict = verdict_cell(report.verdict)
    if verdict[0] == "PASS" and not verbose and not report.findings:
        line(verdict, "  ", (report.engine, "bold"), f"  {headline(report)}")
    else:
        show_report(report, verbose)


def _tally(outcomes: list[Outcome]) -> str:
    words: dict[int, str] = {Status.PASS: "passed", Status.FAIL: "failed"}
    tally = Counter("without a result" if each.error else words.get(each.status, "inconclusive") for each in outcomes)
    if any(not each.engine for each in outcomes):
        tally["without a result"] -= 1
        return ", ".join([*(f"{number:,} {word}" for word, number in (+tally).items()), "the rest gave no result"])
    return f"{count(len(outcomes), 'engine')}: " + ", ".join(f"{number:,} {word}" for word, number in tally.items())
