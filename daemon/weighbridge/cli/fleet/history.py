"""`weighbridge history`."""

from collections.abc import Callable
from datetime import UTC
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer

from weighbridge.cli.checking.reports import show_report, verdict_cell
from weighbridge.cli.common import Cell, CliError, Daemon, JsonOption, note, print_json, print_table, say, with_daemon

if TYPE_CHECKING:
    from weighbridge.v1.checker_pb2 import Record

MAX_ID = 2**63 - 1
PAGE_SIZE = 500
Kind = Literal[
    "snapshot", "drop", "reset", "restore", "compare", "verify", "watch", "manifest", "guard", "quarantine", "repair"
]


@with_daemon
def history(
    engine: Annotated[
        str | None, typer.Argument(metavar="[ENGINE]", help="Only this engine's records.", show_default=False)
    ] = None,
    kind: Annotated[Kind | None, typer.Option(metavar="KIND", help=f"One of {', '.join(get_args(Kind))}.")] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", metavar="N", min=1, help="The most records to list.")] = 20,
    before: Annotated[
        int | None, typer.Option(metavar="ID", min=1, max=MAX_ID, help="Only records older than this one.")
    ] = None,
    record_id: Annotated[
        int | None, typer.Option("--id", metavar="ID", min=1, max=MAX_ID, help="Show this record, with its report.")
    ] = None,
    as_json: JsonOption = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also show who asked; with --id, every finding.")
    ] = False,
    *,
    daemon: Daemon,
) -> None:
    """List what the daemon did, newest first."""
    from weighbridge.v1.checker_pb2 import ListHistoryResponse

    if record_id and (engine or kind or before):
        raise CliError("--id names one record, so it takes no engine, --kind or --before")
    with daemon.connect() as client:
        records = (
            [client.get_record(record_id)]
            if record_id
            else read_pages(partial(client.list_history, engine or "", kind=kind or ""), limit, before or 0)
        )
    if as_json:
        print_json(ListHistoryResponse(records=records))
    elif record_id:
        _show_record(records[0], verbose)
    elif records:
        headers = [">ID", "TIME (UTC)", "ENGINE", "KIND", *["CALLER"] * verbose, "RESULT"]
        print_table(
            headers,
            [
                (str(each.id), _time(each), each.engine or "-", each.kind, *[each.caller] * verbose, _result(each))
                for each in records
            ],
        )
    else:
        note("No records match." if engine or kind or before else "No records yet.")


def read_pages(read: Callable[..., list[Any]], limit: int, before: int = 0) -> list[Any]:
    records: list[Any] = []
    while len(records) < limit:
        page = read(limit=min(limit - len(records), PAGE_SIZE), before_id=before)
        if not page:
            break
        records += page
        before = page[-1].id
    return records


def _show_record(record: "Record", verbose: bool) -> None:
    facts: dict[str, Cell] = {
        "record": str(record.id),
        "time": f"{_time(record)} UTC",
        "engine": record.engine,
        "kind": record.kind,
        "caller": record.caller,
        "result": "" if record.HasField("report") else _result(record),
    }
    print_table(["", ""], [((name, "dim"), value) for name, value in facts.items() if value])
    if record.HasField("report"):
        say()
        show_report(record.report, verbose)


def _time(record: "Record") -> str:
    return f"{record.time.ToDatetime(UTC):%Y-%m-%d %H:%M:%S}"


def _result(record: "Record") -> Cell:
    if not record.verdict:
        return record.summary
    verdict, style = verdict_cell(record.verdict)
    text = record.summary if record.summary.startswith(verdict) else f"{verdict}: {record.summary}"
    return text, style.removeprefix("bold ")
