"""`weighbridge incidents`."""

from datetime import UTC
from typing import TYPE_CHECKING, Annotated, Any

import typer

from weighbridge.cli.checking.reports import show_findings
from weighbridge.cli.common import Cell, CliError, Daemon, JsonOption, note, print_json, print_table, say, with_daemon
from weighbridge.cli.fleet.history import MAX_ID, read_pages
from weighbridge.cli.fleet.overview import duration

if TYPE_CHECKING:
    from weighbridge.v1.fleet_pb2 import Incident

_SHOWN_NAMES = 5


@with_daemon
def incidents(
    engine: Annotated[
        str | None, typer.Argument(metavar="[ENGINE]", help="Only this engine's incidents.", show_default=False)
    ] = None,
    only_open: Annotated[bool, typer.Option("--open", help="Only those that are open.")] = False,
    limit: Annotated[int, typer.Option("--limit", "-n", metavar="N", min=1, help="The most to list.")] = 20,
    incident_id: Annotated[
        int | None, typer.Option("--id", metavar="ID", min=1, max=MAX_ID, help="Show this one in full.")
    ] = None,
    requests: Annotated[
        bool, typer.Option("--requests", help="With --id: print only the ids of the requests that it served.")
    ] = False,
    dismiss: Annotated[str | None, typer.Option(metavar="REASON", help="With --id: close it as a false alarm.")] = None,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """List the times when engines held wrong weights."""
    from weighbridge.v1.fleet_pb2 import DismissIncidentResponse, ListIncidentsResponse

    if incident_id and (engine or only_open):
        raise CliError("--id names one incident, so it takes no engine and no --open")
    if (requests or dismiss is not None) and not incident_id:
        raise CliError("--requests and --dismiss need --id")
    if requests and (as_json or dismiss is not None):
        raise CliError("--requests goes with neither --json, which has the ids too, nor --dismiss")
    with daemon.connect() as client:
        if incident_id and dismiss is not None:
            found = [client.dismiss_incident(incident_id, dismiss)]
        elif incident_id:
            found = [client.get_incident(incident_id)]
        else:
            found = read_pages(lambda **page: client.list_incidents(engine or "", open=only_open, **page), limit)
            if as_json:  # A trainer that reads these wants the requests.
                found = [client.get_incident(one.id) for one in found]
    if as_json:
        print_json(
            ListIncidentsResponse(incidents=found) if dismiss is None else DismissIncidentResponse(incident=found[0])
        )
    elif requests:
        for request in found[0].request_ids:
            say(request)
        if gap := _gap(found[0]):
            note(gap)
    elif incident_id:
        _show_one(found[0])
    elif found:
        print_table([">ID", "ENGINE", "STATE", "FIRST BAD (UTC)", ">FOR", ">REQUESTS", "WHAT"], map(_row, found))
    else:
        note("No incidents match." if engine or only_open else "No incidents.")


def _row(incident: "Incident") -> list[Cell]:
    from google.protobuf.timestamp_pb2 import Timestamp

    end = Timestamp()
    end.GetCurrentTime() if incident.open else end.CopyFrom(incident.closed)
    lasted = duration(max(0.0, (end.ToNanoseconds() - incident.first_bad.ToNanoseconds()) / 1e9))
    return [
        str(incident.id),
        incident.engine,
        _state(incident),
        _time(incident.first_bad),
        lasted,
        _served(incident),
        incident.summary,
    ]


def _show_one(incident: "Incident") -> None:
    good = _time(incident.last_good) if incident.HasField("last_good") else "never"
    facts: dict[str, Cell] = {
        "incident": str(incident.id),
        "engine": incident.engine,
        "state": _state(incident),
        "last good": good + f", at version {incident.last_good_version}" * bool(incident.last_good_version),
        "first bad": _time(incident.first_bad) + f", in record {incident.record_id}" * bool(incident.record_id),
        "bad versions": ", ".join(incident.bad_versions),
        "closed": "" if incident.open else _time(incident.closed),
        "requests": "; ".join(filter(None, [_served(incident), _some(incident.request_ids), _gap(incident)])),
        "to resend": "a whole update" if incident.resend_all else _some(incident.resend),
    }
    print_table(["", ""], [((name, "dim"), value) for name, value in facts.items() if value])
    say()
    show_findings(incident.findings)
    say()
    rows = [(_time(one.time), one.kind.replace("_", " "), one.caller, one.detail) for one in incident.events]
    print_table(["TIME (UTC)", "EVENT", "BY", "DETAIL"], rows)


def _state(incident: "Incident") -> Cell:
    dismissed = any(event.kind == "dismissed" for event in incident.events)
    return ("OPEN", "bold red") if incident.open else "dismissed" if dismissed else "closed"


def _served(incident: "Incident") -> str:
    return f"{incident.request_count:,}{'+' if incident.requests_missing else ''}"


def _gap(incident: "Incident") -> str:
    cut = 0 < len(incident.request_ids) < incident.request_count
    listed = f"only {len(incident.request_ids):,} of {incident.request_count:,} requests are listed" if cut else ""
    return "; ".join(filter(None, [listed, incident.requests_missing]))


def _some(names: Any) -> str:
    return ", ".join(names[:_SHOWN_NAMES]) + ", ..." * (len(names) > _SHOWN_NAMES)


def _time(time: Any) -> str:
    return f"{time.ToDatetime(UTC):%Y-%m-%d %H:%M:%S}"
