"""Prometheus metrics, read from the daemon's state at each scrape, so that a forgotten engine leaves no series."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from weighbridge.server.commands.base import Parts
from weighbridge.server.config import Address
from weighbridge.server.errors import SetupError
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.gate import Gate
from weighbridge.server.guarding import status
from weighbridge.server.guarding.supervisor import Supervisor
from weighbridge.server.wording import verdict_name
from weighbridge.v1 import fleet_pb2 as pb
from weighbridge.v1.report_pb2 import VERDICT_FAIL, VERDICT_INCONCLUSIVE, VERDICT_PASS

_SCRAPE_SECONDS = 10.0
_CHECKS = [
    (kind, verdict)
    for kind in ("compare", "verify", "watch")
    for verdict in (VERDICT_PASS, VERDICT_FAIL, VERDICT_INCONCLUSIVE)
]


def _good_check_age(engine: Engine) -> float:
    return max(0.0, time.time() - (engine.standing.passed_at or engine.tally.known_since))


_ENGINE_GAUGES = {
    "last_good_check_age_seconds": (
        "Time since a check passed, or else since the engine was seen.",
        _good_check_age,
    ),
    "engine_poisoned": ("1 while any rank holds poison from a reset.", lambda engine: engine.poisoned),
    "engine_ranks": ("Ranks that the engine should have.", lambda engine: engine.world_size),
    "engine_ranks_connected": ("Ranks that are attached.", lambda engine: len(engine.connected)),
    "engine_queue_depth": ("Commands that are running or waiting.", lambda engine: engine.queue_depth),
    "engine_watches": ("Callers' watches.", lambda engine: sum(not one.is_guard for one in engine.watchers)),
}
_STATUS_GAUGES: dict[str, tuple[str, Callable[[pb.EngineStatus], float | None]]] = {
    "engine_failing": ("1 while it has an open incident.", lambda known: known.verdict == VERDICT_FAIL),
    "engine_verified": ("1 while it is known to be right.", lambda known: known.verdict == VERDICT_PASS),
    "engine_guarded": ("1 while a guard has it.", lambda known: known.guard_id > 0),
    "engine_quarantined": ("1 while it is in quarantine.", lambda known: known.quarantined),
    "engine_coverage_ratio": (
        "The share of the reference's bytes that its latest verify covered.",
        lambda known: known.coverage if known.HasField("coverage") else None,
    ),
    "engine_lag_versions": (
        "Versions that its run has published since its own.",
        lambda known: known.lag_versions if known.HasField("lag_versions") else None,
    ),
    "engine_lag_seconds": ("Time for which it has been awake and behind its run.", lambda known: known.lag_seconds),
}
_REPAIRS = {
    pb.REPAIR_OUTCOME_REPAIRED: "repaired",
    pb.REPAIR_OUTCOME_RESEND: "resend",
    pb.REPAIR_OUTCOME_FAILED: "failed",
}


class Metrics(Collector):
    def __init__(self, parts: Parts, supervisor: Supervisor, gate: Gate, address: Address) -> None:
        self._parts, self._supervisor, self._gate = parts, supervisor, gate
        self._loop = asyncio.get_running_loop()
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server, _ = start_http_server(address.port, address.host, registry)
        except OSError as error:
            raise SetupError(f"cannot serve metrics on {address}: {error.strerror}") from None
        self.address = dataclasses.replace(address, port=self._server.server_port)

    async def close(self) -> None:
        await asyncio.to_thread(self._server.shutdown)
        self._server.server_close()

    def collect(self) -> Iterable[Metric]:
        """Runs on the HTTP server's thread, and the state belongs to the event loop."""

        async def read() -> list[Metric]:
            return list(self._families())

        return asyncio.run_coroutine_threadsafe(read(), self._loop).result(_SCRAPE_SECONDS)

    def _families(self) -> Iterator[Metric]:
        engines = list(self._parts.registry.engines.values())
        checks = CounterMetricFamily("weighbridge_checks", "Checks made.", labels=["engine", "kind", "verdict"])
        size = CounterMetricFamily("weighbridge_checked_bytes", "Bytes of weights checked.", labels=["engine"])
        for engine in engines:
            size.add_metric([engine.name], engine.tally.bytes_checked)
            # Zeros too: increase() cannot see a first failure in a series that begins at 1.
            for kind, verdict in _CHECKS:
                checks.add_metric(
                    [engine.name, kind, verdict_name(verdict).lower()], engine.tally.checks[kind, verdict]
                )
        yield from (checks, size)
        for name, (documentation, value) in _ENGINE_GAUGES.items():
            gauge = GaugeMetricFamily(f"weighbridge_{name}", documentation, labels=["engine"])
            for engine in engines:
                gauge.add_metric([engine.name], value(engine))
            yield gauge
        yield from self._of_guards(engines)
        yield GaugeMetricFamily("weighbridge_engines", "Engines that are known.", len(engines))
        calls = CounterMetricFamily("weighbridge_calls", "RPCs that have ended.", labels=["method", "code"])
        for labels, count in self._gate.calls.items():
            calls.add_metric(labels, count)
        yield calls
        failures = self._parts.store.failed_writes
        yield CounterMetricFamily("weighbridge_store_failures", "Writes that the store could not make.", failures)

    def _of_guards(self, engines: list[Engine]) -> Iterator[Metric]:
        statuses = [status.of_engine(self._parts, self._supervisor, engine) for engine in engines]
        for name, (documentation, read) in _STATUS_GAUGES.items():
            gauge = GaugeMetricFamily(f"weighbridge_{name}", documentation, labels=["engine"])
            for known in statuses:
                if (value := read(known)) is not None:
                    gauge.add_metric([known.engine], value)
            yield gauge
        opened = CounterMetricFamily("weighbridge_incidents", "Incidents opened.", labels=["engine"])
        missed = CounterMetricFamily(
            "weighbridge_unverified_updates", "Updates replaced before a verify.", labels=["engine"]
        )
        repairs = CounterMetricFamily("weighbridge_repairs", "Repairs that have ended.", labels=["engine", "outcome"])
        for engine in engines:
            opened.add_metric([engine.name], engine.tally.incidents)
            missed.add_metric([engine.name], engine.tally.unverified_updates)
            for outcome, word in _REPAIRS.items():
                repairs.add_metric([engine.name, word], engine.tally.repairs[outcome])
        yield from (opened, missed, repairs)
        webhook = self._parts.incidents.webhook
        yield GaugeMetricFamily(
            "weighbridge_webhook_backlog", "Changes not yet taken.", webhook.backlog if webhook else 0
        )
        yield CounterMetricFamily(
            "weighbridge_webhook_failures", "Posts that failed.", webhook.failures if webhook else 0
        )
