"""How the daemon is set up, and which set-ups it refuses."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from weighbridge.server import defaults
from weighbridge.server.errors import SetupError

_WEBHOOK = re.compile(
    r"https?://(\[[0-9a-fA-F:.]+\]|\w[\w-]{0,62}(\.\w[\w-]{0,62})*\.?)(:\d{1,5})?([/?][!-~]*)?", re.ASCII
)


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "weighbridge"


@dataclass(frozen=True, slots=True)
class Address:
    """A host and a port, or the path of a Unix socket."""

    host: str = ""
    port: int = 0
    path: Path | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:") and (path := text.removeprefix("unix:").removeprefix("//")):
            return cls(path=Path(path).absolute())
        host, _, port = text.rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        if not host or (":" in host) != bracketed or not (port.isascii() and port.isdigit()) or int(port) > 0xFFFF:
            raise SetupError(f"cannot read the address {text!r}; write HOST:PORT, [IPV6]:PORT or unix:PATH")
        return cls(host.strip("[]"), int(port))

    @property
    def is_local(self) -> bool:
        """Host names are not looked up: what one means can change while the daemon runs."""
        try:
            return self.path is not None or self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """`weighbridge serve --help` describes the fields."""

    listen: tuple[Address, ...]
    state_dir: Path = field(default_factory=default_state_dir)
    allowed_paths: tuple[Path, ...] = ()
    allow_hub: bool = True
    access_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    insecure: bool = False
    metrics: Address | None = None
    public_metrics: bool = False
    keep_records: int = defaults.KEEP_RECORDS
    keep_manifests: int = defaults.KEEP_MANIFESTS
    keep_runs: int = defaults.KEEP_RUNS
    keep_incidents: int = defaults.KEEP_INCIDENTS
    webhook: str | None = field(default=None, repr=False)
    default_timeout: float = defaults.TIMEOUT
    forget_after: float = defaults.FORGET_AFTER
    drain_timeout: float = defaults.DRAIN_TIMEOUT
    judge_timeout: float = defaults.JUDGE_TIMEOUT
    judge_memory_gib: float = defaults.JUDGE_MEMORY_GIB
    trace_workers: int = defaults.TRACE_WORKERS
    trace_timeout: float = defaults.TRACE_TIMEOUT
    trace_memory_gib: float = defaults.TRACE_MEMORY_GIB

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SetupError("--tls-cert and --tls-key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise SetupError("--tls-client-ca needs --tls-cert and --tls-key")
        guarded = self.tls_cert and (self.access_file or self.tls_client_ca)
        for address in self.listen:
            if not (address.is_local or guarded or self.insecure):
                raise SetupError(
                    f"other hosts can reach {address}, and a caller can destroy an engine's weights. Give --tls-cert "
                    "and --tls-key with --access (tokens) or --tls-client-ca (mutual TLS), or else --insecure"
                )
        if self.metrics and self.metrics.path:
            raise SetupError("--metrics-listen needs HOST:PORT")
        if self.metrics and not (self.metrics.is_local or self.public_metrics or self.insecure):
            raise SetupError(
                f"other hosts can reach {self.metrics}, and metrics name engines with no TLS or token; "
                "give --public-metrics to allow that"
            )
        if self.webhook is not None and not _WEBHOOK.fullmatch(self.webhook):
            raise SetupError("--webhook needs a URL such as https://HOST/PATH, in ASCII and with no user or password")
        for folder in self.allowed_paths:
            if not folder.is_dir():
                raise SetupError(f"--allow-path {folder} is not a folder")
        worker_limits = ("judge_timeout", "judge_memory_gib", "trace_timeout", "trace_memory_gib")
        for name in ("default_timeout", "forget_after", "drain_timeout", *worker_limits):
            if not 0 < getattr(self, name) < 1e9:
                raise SetupError(f"--{name.replace('_', '-')} must be a number above zero")
