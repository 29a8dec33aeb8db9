"""One incident: what users read of it, and what the daemon needs to act on it and to close it."""

from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from weighbridge.server.errors import shorten
from weighbridge.server.incidents.coverage import Fault, errors_of
from weighbridge.server.incidents.requests import Served
from weighbridge.server.incidents.runs import Runs
from weighbridge.server.store.fleet import IncidentRow
from weighbridge.v1 import fleet_pb2 as pb
from weighbridge.v1.report_pb2 import Report

_MAX_FINDINGS = _MAX_VERSIONS = _MAX_EVENTS = 100
_FIRST_EVENTS = 20
_MAX_FAULTS = 32
_MAX_DETAIL_BYTES = 1000


class State(Struct):
    served: Served
    faults: list[Fault] = []
    failed_at: float = 0.0
    released: bool = False
    """An operator has put the engine back in service, so no guard acts again."""
    repairs: int = 0
    """Those that have begun to write."""
    repairing: bytes | None = None
    """The RepairRequest of one that has not ended."""


@dataclass(eq=False, slots=True)
class Incident:
    message: pb.Incident
    state: State
    request_ids: dict[str, None] = field(default_factory=dict)
    unsaved_events: list[pb.IncidentEvent] = field(default_factory=list)
    collected_at: float = 0.0
    no_pass_before: float = 0.0
    """A repair is writing, or the prefix cache may still hold what the wrong weights computed."""

    @classmethod
    def of_row(cls, row: IncidentRow) -> "Incident":
        return cls(row.incident, msgspec.json.decode(row.state, type=State), dict.fromkeys(row.request_ids or ()))

    @property
    def is_guards(self) -> bool:
        """Whether a guard's own check found it. Anyone who may read can make another check fail."""
        return any(fault.check.by_guard for fault in self.state.faults)

    def add_fault(self, fault: Fault, runs: Runs) -> bool:
        """Returns whether it says anything new."""
        faults = self.state.faults
        if known := next((one for one in faults if one.key == fault.key), None):
            is_new = not known.cut and not fault.tensors <= known.tensors
            known.absorb(fault, runs)
        elif is_new := len(faults) < _MAX_FAULTS or fault.check.by_guard:
            faults.append(fault)
        return is_new

    def add_findings(self, report: Report) -> bool:
        """Returns whether they are of another version."""
        message, version = self.message, report.weight_version
        self.state.failed_at = report.time.ToNanoseconds() / 1e9
        listed = {(one.model, one.tensor, one.cause, one.rank) for one in message.findings}
        new = [one for one in errors_of(report) if (one.model, one.tensor, one.cause, one.rank) not in listed]
        message.findings.extend(new[: _MAX_FINDINGS - len(message.findings)])
        is_new = bool(version) and version not in message.bad_versions and len(message.bad_versions) < _MAX_VERSIONS
        if is_new:
            message.bad_versions.append(version)
        return is_new

    def add_event(self, kind: str, caller: str, detail: str) -> None:
        """Says nothing twice in a row."""
        events = self.message.events
        event = pb.IncidentEvent(kind=kind, caller=caller, detail=shorten(detail, _MAX_DETAIL_BYTES))
        if events and (events[-1].kind, events[-1].detail) == (kind, event.detail):
            return
        event.time.GetCurrentTime()
        events.append(event)
        self.unsaved_events = [*self.unsaved_events[1 - _MAX_EVENTS :], event]
        if len(events) > _MAX_EVENTS:
            del events[_FIRST_EVENTS]
