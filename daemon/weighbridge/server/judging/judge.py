"""The event loop's way to the jobs in this package."""

import asyncio
import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

from grpc import StatusCode

from weighbridge.server.incidents.coverage import Kind
from weighbridge.server.judging import merging
from weighbridge.server.judging.sharing import Memo, Room
from weighbridge.server.limits import MAX_WAITING_JOBS
from weighbridge.server.paths import AllowedPaths
from weighbridge.server.workers.pool import Pool
from weighbridge.server.workers.progress import Progress
from weighbridge.server.workers.settings import PoolSettings
from weighbridge.v1.agent_pb2 import LoadedAdapter, RankStatus
from weighbridge.v1.report_pb2 import Report

_INLINE_BYTES = 64 << 10
"""Reports of this size merge in a few milliseconds, which is less than a trip to a worker saves."""
_MAX_JUDGES = 8
_READERS = 2
_IDLE_SECONDS = 600.0
_LEAST_DOWNLOAD_SECONDS = 6 * 3600.0
"""A download from the hub reports no progress, and may be of a terabyte."""
# Jobs build many small objects and next to no cycles, so at the default of 700 collecting takes much of their time.
_GC_ALLOCATIONS = 100_000
_RUN = f"{__package__}.jobs:run"
_CACHED_MANIFESTS = 8
_CACHED_VERDICTS = 16
_SURVEY_BYTES = 256 << 20
RECEIVED = "what arrived"


@dataclass(frozen=True, slots=True)
class Reference:
    """What a verify holds the weights against."""

    label: str
    manifest: bytes
    digest: str
    checkpoint: str | None = None
    written_ns: int = 0
    sample: str = ""
    run: str | None = None
    version: str | None = None
    gaps: bytes | None = None
    """For what arrived: what the last update left out, and what the ranks disagree on."""

    @property
    def kind(self) -> Kind:
        if self.gaps is not None:
            return Kind.RECEIVED
        return Kind.PUBLISHED if self.run else Kind.CHECKPOINT if self.checkpoint else Kind.MANIFEST

    @property
    def identity(self) -> str:
        """As `Check.identity`. What arrived is one reference, whatever it holds."""
        return "" if self.gaps is not None else self.version or self.checkpoint or self.digest

    def changed_since_loaded(self, statuses: Collection[RankStatus | LoadedAdapter]) -> bool:
        """Whether this checkpoint is known to differ from the one that the ranks loaded from the same place."""
        loaded = [status for status in statuses if status.checkpoint_loaded_unix_ns]
        return any(
            self.written_ns > status.checkpoint_loaded_unix_ns or status.checkpoint_sample not in ("", self.sample)
            for status in loaded
        )


async def digest_of(document: bytes) -> str:
    return (await asyncio.to_thread(hashlib.sha256, document)).hexdigest()


@dataclass(frozen=True, slots=True)
class Surveys:
    """One engine's. Replicas with the same layout and weights send the same bytes, and so have the same digest."""

    documents: Mapping[int, bytes]
    digest: str

    @classmethod
    async def of(cls, documents: Mapping[int, bytes]) -> "Surveys":
        def digest() -> str:
            sums = sorted((rank, hashlib.sha256(document).digest()) for rank, document in documents.items())
            return hashlib.sha256(repr(sums).encode()).hexdigest()

        is_small = sum(map(len, documents.values())) <= _INLINE_BYTES
        return cls(documents, digest() if is_small else await asyncio.to_thread(digest))


class Judge:
    def __init__(self, paths: AllowedPaths, *, seconds: float, memory_bytes: int) -> None:
        self._paths = paths
        judging = PoolSettings(
            name="judging",
            workers=min(os.cpu_count() or 1, _MAX_JUDGES),
            waiting=MAX_WAITING_JOBS,
            silent_seconds=seconds,
            memory_bytes=memory_bytes,
            idle_seconds=_IDLE_SECONDS,
            time_option="--judge-timeout",
            memory_option="--judge-memory-gib",
            crash_code=StatusCode.UNAVAILABLE,
            gc_threshold=_GC_ALLOCATIONS,
        )
        reading = replace(judging, name="reading", workers=_READERS)
        downloading = replace(reading, name="downloading", silent_seconds=max(seconds, _LEAST_DOWNLOAD_SECONDS))
        # Apart, so that reading a terabyte never holds up a verdict.
        self._judges, self._readers, self._downloaders = Pool(judging), Pool(reading), Pool(downloading)
        self._locations = Memo(0)
        self._manifests = Memo(_CACHED_MANIFESTS)
        self._readings = Memo(0)
        self._plans = Memo(_CACHED_MANIFESTS)
        self.published = Memo(_CACHED_MANIFESTS)
        self._verdicts = Memo(_CACHED_VERDICTS)
        self._room = Room(_SURVEY_BYTES)

    async def close(self) -> None:
        await asyncio.gather(self._judges.close(), self._readers.close(), self._downloaders.close())

    def room_for(self, reference: Reference, world_size: int, deadline: float) -> AbstractAsyncContextManager[None]:
        """Held from asking for an engine's surveys until they are judged. A survey is about a manifest's size."""
        return self._room.take(len(reference.manifest) * world_size, deadline)

    async def merge(self, documents: Mapping[int, bytes]) -> Report:
        if sum(map(len, documents.values())) <= _INLINE_BYTES:
            return Report.FromString(merging.merge(documents))
        return Report.FromString(await self._judges.run(_RUN, "merging.merge", documents))

    async def read_checkpoint(self, source: str, progress: Progress) -> Reference:
        located = self._paths.locate(source)
        progress("opening the checkpoint", 0, 0, "bytes")
        # A hub id may mean a download.
        pool = self._downloaders if isinstance(located, str) else self._judges
        path, stamp, once, written_ns, sample = await self._locations.get(
            source, lambda _: pool.run(_RUN, "verifying.locate_checkpoint", source, self._paths), progress
        )

        async def fingerprint(tell: Progress) -> tuple[bytes, str]:
            job = "verifying.fingerprint_checkpoint"
            manifest = await self._readers.run(_RUN, job, source, self._paths, stamp, on_event=lambda at: tell(*at))
            return manifest, await digest_of(manifest)

        # Where a write can leave the stamp as it was, only callers who located it together share a reading.
        memo = self._readings if once else self._manifests
        manifest, digest = await memo.get((path, stamp, once, sample), fingerprint, progress)
        return Reference(
            f"checkpoint {source}", manifest, digest, checkpoint=path, written_ns=written_ns, sample=sample
        )

    async def received(self, documents: Mapping[int, bytes]) -> Reference:
        """The label tells whether two engines got the same."""
        manifest, gaps = await self._judges.run(_RUN, "verifying.join_received", documents)
        digest = await digest_of(manifest)
        return Reference(f"{RECEIVED} ({digest[:12]})", manifest, digest, gaps=gaps)

    async def measure(self, manifest: bytes) -> tuple[int, int]:
        """Refuses a document that is no manifest. Returns its tensors and their bytes."""
        return await self._judges.run(_RUN, "verifying.measure_manifest", manifest)

    async def plan(self, reference: Reference | None, skip: Sequence[str]) -> bytes:
        digest, manifest, checkpoint = (None, None, None)
        if reference:
            digest, manifest, checkpoint = reference.digest, reference.manifest, reference.checkpoint
        return await self._plans.get(
            (digest, checkpoint, *skip),
            lambda _: self._judges.run(_RUN, "verifying.plan", manifest, checkpoint, list(skip)),
        )

    async def surveys(
        self,
        reference: Reference,
        surveys: Surveys,
        world_size: int,
        *,
        earlier: Sequence[Reference],
        allow_unmapped: bool,
        adapters: Mapping[str, bytes],
        loaded_from: Mapping[str, bytes | str],
    ) -> Report:
        """Engines whose surveys are equal are judged once."""
        if not surveys.documents:
            return Report()
        older = {one.version: one.manifest for one in earlier}
        rest = (allow_unmapped, adapters, loaded_from, reference.gaps)
        key = (
            (reference.digest, surveys.digest, world_size, allow_unmapped, reference.gaps),
            tuple((one.version, one.digest) for one in earlier),
            *(tuple(references.items()) for references in (adapters, loaded_from)),
        )
        arguments = (reference.manifest, surveys.documents, world_size, older, *rest)
        return Report.FromString(
            await self._verdicts.get(key, lambda _: self._judges.run(_RUN, "verifying.judge", *arguments))
        )

    async def outdated(self, source: Reference, truth: Reference) -> list[str]:
        """The source's tensors that are not the truth's."""
        if source.digest == truth.digest:
            return []
        return list(await self._judges.run(_RUN, "verifying.outdated", source.manifest, truth.manifest))

    async def plan_to_measure(self, reference: Reference, report: Report) -> bytes:
        arguments = (reference.manifest, reference.checkpoint, report.SerializeToString())
        return bytes(await self._judges.run(_RUN, "verifying.plan_to_measure", *arguments))

    async def add_sizes(self, report: Report, surveys: Mapping[int, bytes]) -> Report:
        return Report.FromString(
            await self._judges.run(_RUN, "verifying.add_sizes", report.SerializeToString(), surveys)
        )

    async def replicas(
        self, surveys: Mapping[str, Mapping[int, bytes]], world_sizes: Mapping[str, int], *, allow_unmapped: bool
    ) -> dict[str, Report]:
        # Equal documents become one object, which pickle sends once.
        known: dict[bytes, bytes] = {}
        surveys = {
            name: {rank: known.setdefault(one, one) for rank, one in own.items()} for name, own in surveys.items()
        }
        reports = await self._judges.run(_RUN, "verifying.judge_replicas", surveys, world_sizes, allow_unmapped)
        return {name: Report.FromString(report) for name, report in reports.items()}
