"""What is known of each engine, from the daemon's own state."""

import time

from weighbridge.server.commands.base import OBSTACLES, Parts
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.guarding.supervisor import Supervisor
from weighbridge.server.incidents.runs import MAX_LAG_SECONDS, MAX_LAG_VERSIONS, Lag
from weighbridge.server.wording import in_one_line, worst_verdict
from weighbridge.v1 import fleet_pb2 as pb
from weighbridge.v1.report_pb2 import VERDICT_FAIL, VERDICT_INCONCLUSIVE, VERDICT_PASS


def of_fleet(parts: Parts, supervisor: Supervisor, selector: str) -> pb.GetStatusResponse:
    engines = [of_engine(parts, supervisor, engine) for engine in parts.registry.select(selector)]
    for guard in () if selector else supervisor.guards.all:
        if guard.engine and guard.engine not in parts.registry.engines:
            incident = parts.incidents.open.get(guard.engine)
            absent = pb.EngineStatus(engine=guard.engine, summary="not attached", guard_id=guard.id, run=guard.run)
            absent.verdict = VERDICT_FAIL if incident else VERDICT_INCONCLUSIVE
            absent.incident_id = incident.message.id if incident else 0
            engines.append(absent)
    verdict = worst_verdict(engine.verdict for engine in engines)
    return pb.GetStatusResponse(verdict=verdict, engines=sorted(engines, key=lambda engine: engine.engine))


def of_engine(parts: Parts, supervisor: Supervisor, engine: Engine) -> pb.EngineStatus:
    standing, guard, (run, lag) = engine.standing, supervisor.guard_of(engine.name), supervisor.lag_of(engine)
    status = pb.EngineStatus(
        engine=engine.name,
        coverage=standing.coverage,
        weight_version=engine.weight_version,
        run=run,
        latest_version=parts.runs.latest(run),
        lag_versions=lag.versions if lag else None,
        lag_seconds=lag.seconds if lag else 0.0,
        quarantined=engine.name in supervisor.quarantines,
        guard_id=guard.id if guard else 0,
        unverified_updates=engine.tally.unverified_updates,
    )
    checked = standing.proved_at
    if incident := parts.incidents.open.get(engine.name):
        status.verdict, status.summary, status.incident_id = VERDICT_FAIL, incident.message.summary, incident.message.id
        checked = incident.state.failed_at
    elif doubt := _doubt(engine) or _lag_doubt(engine, guard, run, lag):
        status.verdict, status.summary = VERDICT_INCONCLUSIVE, doubt
    else:
        status.verdict, status.summary = VERDICT_PASS, standing.reference
    if checked:
        status.checked.FromNanoseconds(int(checked * 1e9))
        status.age_seconds = max(0.0, time.time() - checked)
    return status


def _doubt(engine: Engine) -> str:
    standing, slots = engine.standing, engine.connected
    obstacles = {rank: OBSTACLES.get(slot.status.state, "" if slot.alive else "silent") for rank, slot in slots.items()}
    if obstacles := engine.absent() | {rank: obstacle for rank, obstacle in obstacles.items() if obstacle}:
        return in_one_line(obstacles)
    if engine.poisoned:
        return "it holds poison from a reset"
    if standing.proved != engine.weights:
        changed = "its weights have changed since they were verified" if standing.proved else "never verified"
        return engine.problem or (f"{changed}: {standing.unproved}" if standing.unproved else changed)
    return engine.problem or standing.doubt


def _lag_doubt(engine: Engine, guard: pb.Guard | None, run: str, lag: Lag | None) -> str:
    """Only a guard fails an engine for its lag, since only a guard has been told how much is allowed."""
    limits = (guard.max_lag_versions, guard.max_lag_seconds) if guard else (MAX_LAG_VERSIONS, MAX_LAG_SECONDS)
    if lag and lag.missed and (lag.versions is None or lag.versions > limits[0] or lag.seconds > limits[1]):
        return lag.describe(engine.weight_version, run)
    return ""
