"""What the daemon accepts. docs/operations.md states the same figures."""

import math
from collections.abc import Collection

from grpc import StatusCode

from weighbridge.server.errors import Refusal, invalid

MAX_MESSAGE_BYTES = 64 << 20
MAX_CONCURRENT_CALLS = 4096
MAX_ENGINES = 4096
MAX_WORLD_SIZE = 4096
MAX_STREAMS = 16384
MAX_QUEUE_DEPTH = 32
MAX_UNANSWERED_COMMANDS = 256
MAX_WAITING_JOBS = 8192
MAX_WATCHES_PER_ENGINE = 16
MAX_SNAPSHOTS_PER_ENGINE = 64
MAX_ADAPTERS = 256
MAX_REPLICAS = 256
MAX_MANIFEST_TENSORS = 500_000
MAX_CHECKPOINT_FILES = 20_000
MAX_NAME_LENGTH = 256
MAX_PATH_LENGTH = 4096
MAX_LABELS = 64
MAX_PATTERNS = 1024
MAX_HISTORY_PAGE = 1000
MAX_INCIDENT_PAGE = 200
MAX_GUARDS = 4096
MAX_REQUEST_IDS = 10_000


def check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"too many {what}: {count:,}, and the limit is {limit:,}")


def check_amount(what: str, amount: float, most: float = math.inf) -> float:
    if not (math.isfinite(amount) and 0 <= amount <= most):
        raise invalid(f"{what} is {amount}; it must be {'zero or more' if most == math.inf else f'from 0 to {most:g}'}")
    return amount


def check_name(what: str, name: str, *, max_length: int = MAX_NAME_LENGTH, required: bool = True) -> str:
    """Names reach terminals and logs, so they hold no control characters."""
    if required and not name:
        raise invalid(f"{what} is empty")
    if len(name) > max_length:
        raise invalid(f"{what} has {len(name):,} characters, and the limit is {max_length:,}")
    if not name.isprintable():
        raise invalid(f"{what} holds a character that cannot be printed: {name!r}")
    return name


def check_patterns(field: str, patterns: Collection[str]) -> None:
    check_count(f"patterns in `{field}`", len(patterns), MAX_PATTERNS)
    for pattern in patterns:
        # An empty substring would match every tensor.
        check_name(f"a pattern in `{field}`", pattern)
