"""`weighbridge engines`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from weighbridge.cli.checking.reports import verdict_cell
from weighbridge.cli.common import (
    Cell,
    CliError,
    Daemon,
    JsonOption,
    format_bytes,
    line,
    note,
    print_json,
    print_table,
    say,
    warn,
    with_daemon,
)
from weighbridge.cli.options import SelectorOption

if TYPE_CHECKING:
    from weighbridge.v1.checker_pb2 import Engine, Rank

_ATTACH_HINT = "Start SGLang with WEIGHBRIDGE_ADDRESS={} set, or call weighbridge.agent.attach(model)."


@with_daemon
def engines(
    engine: Annotated[
        str | None,
        typer.Argument(metavar="[ENGINE]", help="Show this engine's ranks and snapshots.", show_default=False),
    ] = None,
    selector: SelectorOption = None,
    as_json: JsonOption = False,
    *,
    daemon: Daemon,
) -> None:
    """List the attached engines."""
    from weighbridge.v1.checker_pb2 import ListEnginesResponse

    with daemon.connect() as client:
        found = client.list_engines(selector or "")
    if engine is not None:
        found = [candidate for candidate in found if candidate.name == engine]
        if not found:
            raise CliError(f"no engine named {engine!r} is attached{' with those labels' if selector else ''}")
    if as_json:
        print_json(ListEnginesResponse(engines=found))
    elif engine is not None:
        _show_one(found[0])
    elif found:
        _show_all(found)
    elif selector:
        note(f"No engine matches {selector}.")
    else:
        note("No engine is attached.")
        note(_ATTACH_HINT.format(client.address))
    for contested in (candidate for candidate in found if candidate.problem):
        warn(f"{contested.name}: {contested.problem}")


def _show_all(found: "list[Engine]") -> None:
    columns: dict[str, list[Cell]] = {
        "ENGINE": [engine.name for engine in found],
        "STATE": [_state(engine) for engine in found],
        ">RANKS": [f"{sum(map(_connected, engine.ranks))}/{engine.world_size}" for engine in found],
        "VERDICT": [_verdict(engine) for engine in found],
        "VERSION": [engine.weight_version for engine in found],
        "SNAPSHOTS": [", ".join(snapshot.name for snapshot in engine.snapshots) for engine in found],
        "LABELS": [_labels(engine) for engine in found],
        "MODEL": [engine.model for engine in found],
    }
    filled = {header: [cell or "-" for cell in cells] for header, cells in columns.items() if any(cells)}
    print_table(list(filled), zip(*filled.values(), strict=True))


def _show_one(engine: "Engine") -> None:
    from weighbridge.v1.checker_pb2 import KeepValues

    line((engine.name, "bold"), "  ", _state(engine))
    facts: dict[str, Cell] = {
        "verdict": _verdict(engine),
        "kind": engine.kind,
        "model": engine.model,
        "weight version": engine.weight_version,
        "labels": _labels(engine),
        "reset": "allowed" if engine.allow_reset else "not allowed",
        "quarantine": "allowed" if engine.allow_quarantine else "not allowed",
    }
    print_table(["", ""], [((name, "dim"), value) for name, value in facts.items() if value], indent=2)
    say()
    print_table(
        [">RANK", "STATE", "HOST", ">PID", "DEVICE", "VERSION"],
        [
            (
                str(rank.rank),
                _rank_state(rank) + ", poisoned" * rank.poisoned,
                rank.host or "-",
                str(rank.pid or "-"),
                rank.device or "-",
                rank.weight_version or "-",
            )
            for rank in engine.ranks
        ],
    )
    if engine.snapshots:
        say()
        print_table(
            ["SNAPSHOT", ">TENSORS", ">SIZE", "VALUES"],
            [
                (
                    info.name,
                    f"{info.tensors:,}",
                    format_bytes(info.bytes),
                    _word(KeepValues, info.keep_values, "not kept"),
                )
                for info in engine.snapshots
            ],
        )


def _labels(engine: "Engine") -> str:
    return " ".join(f"{key}={value}" for key, value in sorted(engine.labels.items()))


def _state(engine: "Engine") -> Cell:
    states = sorted({_rank_state(rank) for rank in engine.ranks} - {"ready"})
    alarms = {"POISONED": engine.poisoned, "QUARANTINED": engine.quarantined}
    if raised := [word for word, is_so in alarms.items() if is_so] or ["failing"] * bool(engine.incident_id):
        return ", ".join([*raised, *states]), "bold red"
    return (", ".join(states), "yellow") if states else ("ready", "green")


def _verdict(engine: "Engine") -> Cell:
    """Empty from a daemon that has none to give."""
    verdict, style = verdict_cell(engine.verdict)
    return (verdict + f" (incident {engine.incident_id})" * bool(engine.incident_id), style) if engine.verdict else ""


def _rank_state(rank: "Rank") -> str:
    from weighbridge.v1.checker_pb2 import RankState

    return _word(RankState, rank.state, "unknown")


def _connected(rank: "Rank") -> bool:
    return _rank_state(rank) != "disconnected"


def _word(enum: Any, value: int, unset: str) -> str:
    return enum.Name(value).rpartition("_")[2].lower() if value and value in enum.values() else unset
