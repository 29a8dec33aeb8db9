"""Clients of the Weighbridge daemon. Nothing here imports torch."""

import importlib
from typing import TYPE_CHECKING, Any

from weighbridge.client.errors import (
    Aborted,
    AlreadyExists,
    Cancelled,
    CheckFailed,
    DeadlineExceeded,
    FailedPrecondition,
    Inconclusive,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    RestoreFailed,
    Unauthenticated,
    Unavailable,
    Unreachable,
    WeighbridgeError,
    WeightsWrong,
)

# These load gRPC and protobuf, which `weighbridge --help` and an estimate in process should not wait for.
_LAZY = {
    "AsyncClient": "clients",
    "AsyncStream": "streams",
    "Client": "clients",
    "FleetStatus": "reports",
    "ReloadCheck": "reload",
    "Repair": "reports",
    "ReplicasReport": "reports",
    "Report": "reports",
    "Stream": "streams",
    "Tls": "endpoint",
    "Verdict": "reports",
}

if TYPE_CHECKING:
    from weighbridge.client.clients import AsyncClient, Client
    from weighbridge.client.endpoint import Tls
    from weighbridge.client.reload import ReloadCheck
    from weighbridge.client.reports import FleetStatus, Repair, ReplicasReport, Report, Verdict
    from weighbridge.client.streams import AsyncStream, Stream
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Aborted",
    "AlreadyExists",
    "AsyncClient",
    "AsyncStream",
    "Cancelled",
    "CheckFailed",
    "Client",
    "DeadlineExceeded",
    "FailedPrecondition",
    "FleetStatus",
    "Inconclusive",
    "InvalidArgument",
    "NotFound",
    "PermissionDenied",
    "ReloadCheck",
    "Repair",
    "ReplicasReport",
    "Report",
    "ResourceExhausted",
    "RestoreFailed",
    "Stream",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "Unreachable",
    "Verdict",
    "WeighbridgeError",
    "WeightsWrong",
]
