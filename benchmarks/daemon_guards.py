"""The daemon at the size of a large RL run.

Run as `python -m benchmarks.daemon_guards ranks`, `stale` or `replicas`. As in `daemon_fleet`, each rank is a real
stream on a loopback connection of its own, and answers at once with a document that the real checker made beforehand.

- `ranks`: 10,000 ranks join a guard. They are verified, updated and scrub, and one of them has a flipped bit.
- `stale`: 128 engines of 8 ranks and 92,160 tensors claim a version, and hold an earlier one.
- `replicas`: 32 such engines are compared with each other.
"""

import asyncio
import gc
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import grpc

from benchmarks.daemon_fleet import OPTIONS, RANKS, Documents, make_documents, peak_bytes
from tests.support.daemon import Daemon
from weighbridge.agent.link import HEARTBEAT_SECONDS
from weighbridge.client import AsyncClient
from weighbridge.v1 import agent_pb2, agent_pb2_grpc, checker_pb2_grpc
from weighbridge.v1 import checker_pb2 as pb
from weighbridge.v1.report_pb2 import VERDICT_FAIL, VERDICT_PASS

GUARDED_ENGINES, STALE_ENGINES, REPLICAS = 1250, 128, 32
SELECTOR = "pool=all"
TIMEOUT = 600
MOST_BYTES = 2 << 30
MOST_RATIO = 5

Model = tuple[list[bytes], list[bytes]]
"""A manifest for each version, and each rank's survey of the first."""


class Rank:
    def __init__(self, engine: int, rank: int, survey: bytes) -> None:
        self.survey, self.attached = survey, asyncio.Event()
        self.status = agent_pb2.RankStatus(state=pb.RANK_STATE_READY, weight_version="1")
        name = f"engine-{engine}"
        self._hello = agent_pb2.Hello(
            engine=name, group_id=name, process_id=f"{name}/{rank}", rank=rank, world_size=RANKS, status=self.status
        )
        self._hello.labels["pool"] = "all"
        self._writing, self._sent_at = asyncio.Lock(), 0.0

    async def run(self, address: str) -> None:
        # It is never closed, since grpc looks through all of the process's tasks to close each channel.
        self._channel = grpc.aio.insecure_channel(address, OPTIONS)
        self._stream = agent_pb2_grpc.AgentServiceStub(self._channel).Attach(wait_for_ready=True)
        await self._send(hello=self._hello)
        heart = asyncio.create_task(self._beat())
        try:
            async for message in self._stream:
                self.attached.set()
                if message.watch.enabled:
                    await self.tell(pb.WATCH_TRIGGER_START)
                elif message.HasField("command"):
                    kind = message.command.WhichOneof("action")
                    outcome = {"survey": self.survey} if kind == "survey" else {}
                    await self._send(result={"id": message.command.id, "status": self.status, **outcome})
        finally:
            heart.cancel()
            self._stream.cancel()

    async def update(self, version: int) -> None:
        self.status.weight_version, self.status.update_count = str(version), self.status.update_count + 1
        await self.tell(pb.WATCH_TRIGGER_UPDATE)

    async def tell(self, trigger: int, report: bytes = b"") -> None:
        await self._send(watch_event={"trigger": trigger, "status": self.status, "report": report})

    async def _send(self, **fields: object) -> None:
        self._sent_at = time.monotonic()
        async with self._writing:
            await self._stream.write(agent_pb2.AttachRequest(clock_ns=time.monotonic_ns(), **fields))

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self._sent_at + HEARTBEAT_SECONDS - time.monotonic())
            if time.monotonic() >= self._sent_at + HEARTBEAT_SECONDS:
                await self._send()


class Fleet:
    def __init__(self, daemon: Daemon, client: AsyncClient, channel: grpc.aio.Channel) -> None:
        self.daemon, self.client, self.stub = daemon, client, checker_pb2_grpc.WeightCheckerServiceStub(channel)
        self.ranks: list[Rank] = []
        self.tasks: list[asyncio.Task[None]] = []

    async def grow_to(self, engines: int, surveys: Sequence[bytes]) -> None:
        for engine in range(len(self.ranks) // RANKS, engines):
            ranks = [Rank(engine, rank, survey) for rank, survey in enumerate(surveys)]
            self.ranks += ranks
            self.tasks += [asyncio.create_task(rank.run(self.daemon.address)) for rank in ranks]
            if engine % 32 == 0 or engine == engines - 1:
                await asyncio.gather(*(rank.attached.wait() for rank in ranks))

    async def publish(self, version: int, manifest: bytes) -> None:
        request = pb.PublishManifestRequest(key={"weight_version": str(version)}, manifest=manifest)
        await self.stub.PublishManifest(request, timeout=TIMEOUT)

    async def until(self, condition: Callable[[list], bool]) -> None:
        while not condition((await self.client.status()).engines):
            await asyncio.sleep(0.5)

    async def verify_stale(self, version: int) -> float:
        started = time.perf_counter()
        request = pb.RunRequest(selector=SELECTOR, verify={"published": {"weight_version": str(version)}})
        ends = [event async for event in self.stub.Run(request, timeout=TIMEOUT) if not event.HasField("progress")]
        seconds = time.perf_counter() - started
        assert len(ends) * RANKS == len(self.ranks)
        for event in ends:
            assert {group.cause for group in event.verify.report.groups} == {"stale"}, str(event)[:2000]
        return seconds

    def is_small_enough(self) -> bool:
        peak = peak_bytes(self.daemon.pid)
        print(f"peak memory         {peak / 2**20:,.0f} MiB with workers   target: under {MOST_BYTES >> 20:,} MiB")
        return peak < MOST_BYTES


def all_pass(version: str) -> Callable[[list], bool]:
    return lambda engines: {(one.verdict, one.weight_version) for one in engines} == {(VERDICT_PASS, version)}


async def guard_many_ranks(fleet: Fleet, documents: Documents) -> bool:
    await fleet.publish(1, documents.manifest)
    await fleet.client.add_guard(selector=SELECTOR)
    started = time.perf_counter()
    await fleet.grow_to(GUARDED_ENGINES, [documents.surveys[False]] * RANKS)
    await fleet.until(all_pass("1"))
    verified, started = time.perf_counter() - started, time.perf_counter()
    await fleet.publish(2, documents.manifest)
    await asyncio.gather(*(rank.update(2) for rank in fleet.ranks))
    await fleet.until(all_pass("2"))
    updated = time.perf_counter() - started
    faulty, started = fleet.ranks[-3], time.perf_counter()
    await asyncio.gather(
        *(rank.tell(pb.WATCH_TRIGGER_SCRUB, documents.reports[rank is faulty]) for rank in fleet.ranks)
    )
    await fleet.until(lambda engines: any(one.verdict == VERDICT_FAIL for one in engines))
    found = time.perf_counter() - started
    (incident,) = await fleet.client.list_incidents()
    assert (incident.engine, incident.findings[0].rank) == (f"engine-{GUARDED_ENGINES - 1}", RANKS - 3)
    print(f"{len(fleet.ranks):,} guarded ranks of 1,000 tensors: all verified, and one incident")
    print(f"attach to all PASS  {verified:.1f} s")
    print(f"update to all PASS  {updated:.1f} s")
    print(f"scrub to incident   {found:.1f} s, with every rank reporting at once")
    return fleet.is_small_enough()


def large_model(versions: int) -> Model:
    from benchmarks.verify import mixture, write
    from weighbridge.checker import WeightChecker, verify

    shape, manifests = (120, 256, 16, 16), []
    stored = mixture(*shape)[1]
    for version in range(1, versions + 1):
        with tempfile.TemporaryDirectory() as folder:
            write({name: tensor * version for name, tensor in stored.items()}, Path(folder) / "model.safetensors")
            manifests.append(verify.manifest_of_checkpoint(verify.resolve_checkpoint(folder)))
    plan = verify.SurveyPlan.make(manifests[0])
    checkers = (WeightChecker(mixture(*shape, rank, RANKS)[0]) for rank in range(RANKS))
    return [one.to_document() for one in manifests], [verify.survey(one, plan).to_document() for one in checkers]


async def verify_stale_engines(fleet: Fleet, model: Model) -> bool:
    """Each timing is against a version of its own, so that none is helped by the verdict of another."""
    manifests, surveys = model
    await fleet.grow_to(1, surveys)
    times = []
    for version, manifest in enumerate(manifests, 1):
        await fleet.publish(version, manifest)
        await fleet.grow_to(STALE_ENGINES if version == len(manifests) else 1, surveys)
        await asyncio.gather(*(rank.update(version) for rank in fleet.ranks))
        times += [await fleet.verify_stale(version)] if version > 1 else []
    _, one, many = times  # The first starts the workers.
    print(f"{RANKS} ranks of 92,160 tensors, all stale, each with a survey of {len(surveys[0]) / 2**20:.2f} MiB")
    print(f"one engine          {one:.1f} s")
    print(f"{STALE_ENGINES} engines         {many:.1f} s, {many / one:.1f}x   target: at most {MOST_RATIO}x")
    return fleet.is_small_enough() and many <= MOST_RATIO * one


async def compare_replicas(fleet: Fleet, model: Model) -> bool:
    await fleet.grow_to(REPLICAS, model[1])
    started = time.perf_counter()
    stream = fleet.stub.VerifyReplicas(pb.VerifyReplicasRequest(selector=SELECTOR), timeout=TIMEOUT)
    assert (await stream).verdict == VERDICT_PASS
    print(f"{REPLICAS} replicas of {RANKS} ranks and 92,160 tensors   {time.perf_counter() - started:.1f} s")
    return fleet.is_small_enough()


PARTS = {
    "ranks": (make_documents, guard_many_ranks),
    "stale": (lambda: large_model(4), verify_stale_engines),
    "replicas": (lambda: large_model(1), compare_replicas),
}


async def measure(daemon: Daemon, part: str) -> bool:
    prepare, run = PARTS[part]
    documents = prepare()
    async with (
        asyncio.timeout(TIMEOUT),
        AsyncClient(daemon.address) as client,
        grpc.aio.insecure_channel(daemon.address, OPTIONS) as channel,
    ):
        fleet = Fleet(daemon, client, channel)
        try:
            return await run(fleet, documents)
        finally:
            for task in fleet.tasks:
                task.cancel()
            await asyncio.gather(*fleet.tasks, return_exceptions=True)


def main() -> int:
    if len(sys.argv) != 2 or sys.argv[1] not in PARTS:
        sys.exit(__doc__)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()
    with tempfile.TemporaryDirectory() as folder, Daemon(folder) as daemon:
        return 0 if asyncio.run(measure(daemon, sys.argv[1])) else 1


if __name__ == "__main__":
    sys.exit(main())
