"""What goes into the store and comes out of it."""

from dataclasses import dataclass
from enum import StrEnum

from weighbridge.v1.agent_pb2 import Hello
from weighbridge.v1.report_pb2 import Report

KINDS = (
    *("snapshot", "drop", "reset", "restore", "compare", "verify", "watch", "manifest"),
    *("guard", "quarantine", "repair"),
)


@dataclass(frozen=True, slots=True)
class Entry:
    """A history record before it has an id."""

    kind: str
    engine: str
    caller: str
    summary: str
    report: Report | None = None


@dataclass(frozen=True, slots=True)
class StoredSnapshot:
    id: str
    processes: list[str]


@dataclass(frozen=True, slots=True)
class StoredManifest:
    version: str
    digest: str
    document: bytes


@dataclass(frozen=True, slots=True)
class StoredRank:
    hello: Hello
    restarts: int


class ResetState(StrEnum):
    PENDING = "pending"
    DONE = "done"
    NOT_RUN = "not_run"
    ABORTED = "aborted"


@dataclass(slots=True)
class ResetRow:
    """A reset's intent and outcome: enough for another daemon process to finish what this one began."""

    engine: str
    request_id: str
    caller: str
    snapshot: str
    snapshot_id: str
    restorable: bool
    was_poisoned: bool
    processes: list[str]
    update_counts: list[int]
    state: ResetState = ResetState.PENDING
    summary: str = ""
    tensors: int = 0
    bytes: int = 0
    record_id: int = 0
