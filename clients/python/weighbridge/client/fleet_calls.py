"""The calls of FleetService. fleet.proto says in full what each does."""

import os
from typing import Literal

from weighbridge.client.binding import Call
from weighbridge.client.endpoint import StrPath
from weighbridge.client.errors import InvalidArgument
from weighbridge.client.reports import FleetStatus, Repair
from weighbridge.v1 import fleet_pb2 as pb

OnFail = Literal["alert", "quarantine", "repair"]
_ON_FAIL = {"alert": pb.ON_FAIL_ALERT, "quarantine": pb.ON_FAIL_QUARANTINE, "repair": pb.ON_FAIL_REPAIR}


def add_guard(
    engine: str = "",
    *,
    selector: str = "",
    run: str = "",
    on_fail: OnFail = "alert",
    max_lag_versions: int | None = None,
    max_lag_seconds: float | None = None,
    max_quarantined: float | None = None,
    budget_ms: float = 0,
    allow_unmapped: bool = False,
    timeout: float | None = None,
) -> Call[pb.Guard]:
    """Has the daemon keep checking an engine, or all that match now or later. Replaces the guard of the same target."""
    if on_fail not in _ON_FAIL:
        raise InvalidArgument(f"on_fail must be one of {', '.join(_ON_FAIL)}, not {on_fail!r}")
    guard = pb.Guard(
        engine=engine,
        selector=selector,
        run=run,
        on_fail=_ON_FAIL[on_fail],
        max_lag_versions=max_lag_versions,
        max_lag_seconds=max_lag_seconds,
        max_quarantined=max_quarantined,
        budget_ms=budget_ms,
        allow_unmapped=allow_unmapped,
    )
    return Call(pb.AddGuardRequest(guard=guard), timeout, lambda response: response.guard)


def list_guards(*, timeout: float | None = None) -> Call[list[pb.Guard]]:
    """Lists the guards, each with the engines that it has now."""
    return Call(pb.ListGuardsRequest(), timeout, lambda response: list(response.guards))


def remove_guard(guard: int | str = 0, *, selector: str = "", timeout: float | None = None) -> Call[pb.Guard]:
    """Forgets a guard, given its id, the engine that it names, or its selector."""
    guard_id, engine = (guard, "") if isinstance(guard, int) else (0, guard)
    request = pb.RemoveGuardRequest(id=guard_id, engine=engine, selector=selector)
    return Call(request, timeout, lambda response: response.guard)


def status(selector: str = "", *, timeout: float | None = None) -> Call[FleetStatus]:
    """Says what is known of each engine. The result is true only if every one is known to be right."""
    return Call(pb.GetStatusRequest(selector=selector), timeout, FleetStatus)


def list_incidents(
    engine: str = "", *, open: bool = False, limit: int = 0, before_id: int = 0, timeout: float | None = None
) -> Call[list[pb.Incident]]:
    """Returns one page of incidents, newest first, without their request ids."""
    request = pb.ListIncidentsRequest(engine=engine, open=open, limit=limit, before_id=before_id)
    return Call(request, timeout, lambda response: list(response.incidents))


def get_incident(incident_id: int, *, timeout: float | None = None) -> Call[pb.Incident]:
    """Returns one incident, with the ids of the requests that the engine served meanwhile."""
    if incident_id <= 0:
        raise InvalidArgument(f"incident ids start at 1, so there is no incident {incident_id}")
    return Call(pb.ListIncidentsRequest(id=incident_id), timeout, lambda response: response.incidents[0])


def dismiss_incident(incident_id: int, reason: str, *, timeout: float | None = None) -> Call[pb.Incident]:
    """Closes an incident as a false alarm."""
    return Call(pb.DismissIncidentRequest(id=incident_id, reason=reason), timeout, lambda response: response.incident)


def quarantine(engine: str, reason: str = "", *, timeout: float | None = None) -> Call[pb.QuarantineResponse]:
    """Makes an engine fail its health routes until it is released. It still takes updates."""
    return Call(pb.QuarantineRequest(engine=engine, reason=reason), timeout)


def release(engine: str, *, timeout: float | None = None) -> Call[pb.ReleaseResponse]:
    """Ends a quarantine, whether or not the engine is right."""
    return Call(pb.ReleaseRequest(engine=engine), timeout)


def repair(
    engine: str,
    *,
    snapshot: str = "",
    checkpoint: StrPath = "",
    run: str = "",
    force: bool = False,
    timeout: float | None = None,
) -> Call[Repair]:
    """Rewrites the wrong tensors, verifies and releases. The result is true only if the engine has then passed."""
    request = pb.RepairRequest(engine=engine, snapshot=snapshot, checkpoint=os.fspath(checkpoint), run=run, force=force)
    return Call(request, timeout, Repair)
