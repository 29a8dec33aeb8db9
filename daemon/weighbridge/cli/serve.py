"""`weighbridge serve`."""

import os
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from weighbridge.cli.common import CliError
from weighbridge.server import defaults


class LogFormat(StrEnum):
    JSON = "json"
    TEXT = "text"


class LogLevel(StrEnum):
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def _announce(lines: str) -> None:
    # In one write, and never fatal: a script may close the pipe as soon as it has the address.
    with suppress(OSError):
        os.write(1, os.fsencode(f"{lines}\n"))


def serve(
    listen: Annotated[
        list[str] | None,
        Option(metavar="ADDRESS", help=f"HOST:PORT or unix:PATH. May be repeated.  [default: {defaults.ADDRESS}]"),
    ] = None,
    state_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            envvar="WEIGHBRIDGE_STATE_DIR",
            help="Where the history and manifests are kept.  [default: ~/.local/state/weighbridge]",
        ),
    ] = None,
    allow_path: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="A folder whose checkpoints and configs the daemon may read. May be repeated."),
    ] = None,
    hub: Annotated[bool, Option(help="Whether requests may name models on the Hugging Face hub.")] = True,
    access: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file of callers, their tokens and their rights.")
    ] = None,
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="The daemon's certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's key.")] = None,
    tls_client_ca: Annotated[
        Path | None, Option(metavar="FILE", help="Demand client certificates that this authority signed.")
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback without TLS or without tokens.")
    ] = False,
    metrics_listen: Annotated[str | None, Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")] = None,
    public_metrics: Annotated[bool, Option("--public-metrics", help="Let metrics be served beyond loopback.")] = False,
    log_format: Annotated[
        LogFormat | None, Option(help="Of the log on stderr.  [default: text in a terminal, else json]")
    ] = None,
    log_level: Annotated[LogLevel, Option(help="The least severe events to log.")] = LogLevel.INFO,
    keep_records: Annotated[
        int, Option(metavar="N", min=1, max=1 << 62, help="Records to keep of each kind. Failures count apart.")
    ] = defaults.KEEP_RECORDS,
    keep_manifests: Annotated[
        int, Option(metavar="N", min=1, max=1 << 62, help="Manifests to keep of each run.")
    ] = defaults.KEEP_MANIFESTS,
    keep_runs: Annotated[
        int, Option(metavar="N", min=1, max=1 << 62, help="Runs to keep the manifests of, besides those of guards.")
    ] = defaults.KEEP_RUNS,
    keep_incidents: Annotated[
        int, Option(metavar="N", min=1, max=1 << 62, help="Incidents to keep, besides the open ones of listed engines.")
    ] = defaults.KEEP_INCIDENTS,
    webhook: Annotated[
        str | None, Option(metavar="URL", envvar="WEIGHBRIDGE_WEBHOOK", help="POST each change of an incident here.")
    ] = None,
    default_timeout: Annotated[
        float, Option(metavar="SECONDS", help="For calls that have no deadline.")
    ] = defaults.TIMEOUT,
    forget_after: Annotated[
        float, Option(metavar="SECONDS", help="How long an engine with no ranks stays listed.")
    ] = defaults.FORGET_AFTER,
    drain_timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long calls may go on after SIGTERM.")
    ] = defaults.DRAIN_TIMEOUT,
    judge_timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long reading a checkpoint, or judging, may make no progress.")
    ] = defaults.JUDGE_TIMEOUT,
    judge_memory_gib: Annotated[
        float, Option(metavar="GIB", help="The most memory that reading a checkpoint, or judging, may take.")
    ] = defaults.JUDGE_MEMORY_GIB,
    trace_workers: Annotated[
        int, Option(metavar="N", min=1, help="Processes that trace models for estimates.")
    ] = defaults.TRACE_WORKERS,
    trace_timeout: Annotated[
        float, Option(metavar="SECONDS", help="The most time that one trace may take.")
    ] = defaults.TRACE_TIMEOUT,
    trace_memory_gib: Annotated[
        float, Option(metavar="GIB", help="The most memory that one trace may take.")
    ] = defaults.TRACE_MEMORY_GIB,
) -> None:
    """Run the daemon.

    Any address but loopback or a Unix socket needs TLS with --access or --tls-client-ca, or else --insecure.
    """
    # Workers are started by exec, which needs none of gRPC's handlers for fork, and those print warnings.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    from weighbridge.server import logs
    from weighbridge.server.config import Address, Config, default_state_dir
    from weighbridge.server.errors import SetupError

    try:
        config = Config(
            listen=tuple(map(Address.parse, listen or [defaults.ADDRESS])),
            state_dir=state_dir or default_state_dir(),
            allowed_paths=tuple(allow_path or ()),
            allow_hub=hub,
            access_file=access,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_ca=tls_client_ca,
            insecure=insecure,
            metrics=None if metrics_listen is None else Address.parse(metrics_listen),
            public_metrics=public_metrics,
            keep_records=keep_records,
            keep_manifests=keep_manifests,
            keep_runs=keep_runs,
            keep_incidents=keep_incidents,
            webhook=webhook,
            default_timeout=default_timeout,
            forget_after=forget_after,
            drain_timeout=drain_timeout,
            judge_timeout=judge_timeout,
            judge_memory_gib=judge_memory_gib,
            trace_workers=trace_workers,
            trace_timeout=trace_timeout,
            trace_memory_gib=trace_memory_gib,
        )
        as_json = log_format is LogFormat.JSON if log_format else not os.isatty(2)
        logs.configure(as_json=as_json, level=log_level)
        from weighbridge.server.daemon import run

        run(config, _announce)
    except SetupError as error:
        raise CliError(str(error)) from None
