"""`weighbridge manifest`."""

import gc
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from weighbridge.cli.common import (
    CliError,
    Daemon,
    JsonOption,
    check_writable,
    count,
    format_bytes,
    print_json,
    progress,
    say,
    warn,
    with_daemon,
    write_or_rescue,
)
from weighbridge.client.errors import PermissionDenied

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from weighbridge.checker.verify import Manifest


@with_daemon
def manifest(
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="A safetensors folder or file, or a hub id.", show_default=False)
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write it to this file.")
    ] = None,
    publish: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Store it in the daemon under this weight version.")
    ] = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="With --publish: the training run.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="With --publish: replace another manifest of that version.")
    ] = False,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """Fingerprint a checkpoint, for `verify --manifest`.

    It runs in this process, or under torchrun in all ranks together. Only --publish needs the daemon.
    """
    from weighbridge.checker.verify.reference.torchrun import torchrun_group

    if output is None and publish is None:
        raise CliError("say where the manifest goes: -o FILE, --publish VERSION, or both")
    if publish is None and (run is not None or replace):
        raise CliError("--run and --replace go with --publish")
    if "" in (checkpoint, publish):
        raise CliError("the checkpoint and the version cannot be empty")
    with torchrun_group() as group:
        if group is not None and group.rank():
            _read_a_share(checkpoint, group)
            return
        if output is not None:
            check_writable(output)
        if publish is not None and output is None:
            # With no file to keep the work, find out first whether the daemon is there.
            with daemon.connect() as client, suppress(PermissionDenied):
                client.list_history(limit=1)
        made = make_manifest(checkpoint, output, group)
    document = made.to_document()
    facts: dict[str, Any] = {"source": made.source, "tensors": made.tensor_count, "bytes": made.total_bytes}
    size = f"{count(made.tensor_count, 'tensor')}, {format_bytes(made.total_bytes)}"
    if output is not None:
        write_or_rescue(output, document)
        facts["path"] = str(output)
        if not as_json:
            say(f"Wrote {output} ({format_bytes(len(document))}), the fingerprints of {size}")
    if publish is not None:
        with daemon.connect() as client:
            key = client.publish_manifest(document, publish, run=run or "", replace=replace).key
        facts["key"] = {"run": key.run, "weight_version": key.weight_version}
        if not as_json:
            say(f"Published version {key.weight_version} of run {key.run}: {size}")
    if as_json:
        print_json(facts)
    # Spares a quarter of a second of collecting numba's objects at exit. Where Triton is loaded, it would report leaks.
    gc.freeze()


def _read_a_share(source: str, group: "ProcessGroup") -> None:
    from weighbridge.checker.verify import manifest_of_checkpoint

    try:
        manifest_of_checkpoint(source, group=group)
    except RuntimeError as error:
        raise CliError("another rank has stopped: see its message") from error


def make_manifest(source: str, output: Path | None = None, group: "ProcessGroup | None" = None) -> "Manifest":
    from weighbridge.checker.verify import manifest_of_checkpoint, resolve_checkpoint

    checkpoint = resolve_checkpoint(source)
    if output is not None and output.exists() and any(output.samefile(file) for file in checkpoint.files):
        raise CliError(f"{output} is part of the checkpoint, and writing the manifest there would destroy it")
    with progress() as shown:
        made = manifest_of_checkpoint(
            checkpoint,
            progress=lambda done, total: shown.update("reading the checkpoint", done, total, "bytes"),
            group=group,
        )
    for text in made.notes:
        warn(text)
    return made
