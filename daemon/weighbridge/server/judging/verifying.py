"""Jobs on checkpoints, manifests and surveys. They run only in worker processes, which alone import the verifier."""

import functools
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from grpc import StatusCode

from weighbridge.checker import verify
from weighbridge.checker.report import Cause, Finding, Report, Severity, Verdict, codec
from weighbridge.checker.verify.judging.values import sizes_of, worth_measuring
from weighbridge.server import limits
from weighbridge.server.errors import Refusal
from weighbridge.server.judging.merging import parse_each
from weighbridge.server.judging.wire import MAX_REPORT_BYTES, to_message
from weighbridge.server.paths import AllowedPaths
from weighbridge.server.workers.progress import report_progress
from weighbridge.v1 import report_pb2 as pb

if TYPE_CHECKING:
    from weighbridge.checker.verify import Checkpoint, Manifest, Survey


def locate_checkpoint(source: str, paths: AllowedPaths) -> tuple[str, str, str, int, str]:
    """Returns the local path, its stamp, a random word if that could miss a write, its latest write, and its sample."""
    from weighbridge.checker.verify.reference import freshness

    checkpoint = _resolve(source, paths)
    once = "" if freshness.stamp_will_tell(checkpoint) else uuid.uuid4().hex
    written_ns, sample = freshness.written_ns(checkpoint), freshness.sample_of(checkpoint)
    return str(checkpoint.path), checkpoint.stamp, once, written_ns, sample


def fingerprint_checkpoint(source: str, paths: AllowedPaths, stamp: str) -> bytes:
    progress = functools.partial(report_progress, "reading the checkpoint", unit="bytes")
    manifest = verify.manifest_of_checkpoint(_resolve(source, paths), progress=progress)
    if _resolve(source, paths).stamp != stamp:
        raise Refusal(StatusCode.FAILED_PRECONDITION, f"{source} changed while the daemon was reading it")
    return _bounded(manifest).to_document()


def measure_manifest(document: bytes) -> tuple[int, int]:
    manifest = _manifest(document)
    return manifest.tensor_count, manifest.total_bytes


def join_received(documents: Mapping[int, bytes]) -> tuple[bytes, bytes]:
    """Returns the manifest of what arrived at an engine's ranks, and its gaps."""
    from weighbridge.checker.verify.reference.received import Received, join

    manifest, gaps = join({rank: Received.from_document(document) for rank, document in documents.items()})
    return _bounded(manifest).to_document(), codec.dumps(gaps)


def plan(document: bytes | None, checkpoint: str | None, skip: Sequence[str]) -> bytes:
    manifest = None if document is None else _manifest(document)
    return verify.SurveyPlan.make(manifest, checkpoint=checkpoint, skip=tuple(skip)).to_document()


def judge(
    document: bytes,
    documents: Mapping[int, bytes],
    world_size: int,
    earlier: Mapping[str, bytes],
    allow_unmapped: bool,
    adapters: Mapping[str, bytes],
    loaded_from: Mapping[str, bytes | str],
    gaps: bytes | None = None,
) -> bytes:
    """Returns a serialised weighbridge.v1.Report."""
    manifest = _manifest(document)
    surveys, unreadable = parse_each(documents, verify.Survey.from_document)
    report = Report(reference_bytes=manifest.total_bytes)
    if surveys:
        silent = [rank for rank in range(world_size) if rank not in surveys]
        read = verify.Manifest.from_document
        report = verify.judge(
            manifest,
            surveys,
            earlier=_Earlier(earlier),
            allow_unmapped=allow_unmapped,
            silent_ranks=silent,
            adapters={name: _bounded(read(body)) for name, body in adapters.items()},
            loaded_from={name: body if isinstance(body, str) else read(body) for name, body in loaded_from.items()},
        )
        if gaps is not None:
            from weighbridge.checker.verify.judging.against_received import Gaps, add_gaps

            add_gaps(report, codec.loads(gaps, Gaps), surveys, allow_unmapped=allow_unmapped)
    return _serialise(report, surveys, unreadable, MAX_REPORT_BYTES)


class _Earlier(Mapping[str, "Manifest"]):
    """Reads each when it is asked for: the search ends at the first that the engine holds."""

    def __init__(self, documents: Mapping[str, bytes]) -> None:
        self._documents = documents

    def __getitem__(self, version: str) -> "Manifest":
        return _manifest(self._documents[version])

    def __iter__(self) -> Iterator[str]:
        return iter(self._documents)

    def __len__(self) -> int:
        return len(self._documents)


def outdated(document: bytes, truth: bytes) -> list[str]:
    source, right = _manifest(document), _manifest(truth)
    entries = zip(source.catalogue.names, source.catalogue.specs, strict=True)
    return [
        name
        for name, spec in entries
        if source.fingerprint(name, spec.dtype, spec.shape) != right.fingerprint(name, spec.dtype, spec.shape)
    ]


def plan_to_measure(document: bytes, checkpoint: str, report: bytes) -> bytes:
    """A plan that asks how wrong the report's tensors are. Empty if there is nothing to ask."""
    manifest = _manifest(document)
    wrong = worth_measuring(_findings(pb.Report.FromString(report)), manifest)
    return replace(verify.SurveyPlan.make(manifest, checkpoint), measure=wrong).to_document() if wrong else b""


def add_sizes(report: bytes, documents: Mapping[int, bytes]) -> bytes:
    message = pb.Report.FromString(report)
    sizes = sizes_of(_findings(message), parse_each(documents, verify.Survey.from_document)[0])
    for finding, own in zip(message.findings, sizes, strict=True):
        finding.MergeFrom(pb.Finding(**own))
    return message.SerializeToString()


def _findings(report: pb.Report) -> list[Finding]:
    return [
        Finding(
            one.tensor,
            Cause(one.cause),
            model=one.model,
            rank=one.rank if one.HasField("rank") else None,
            experts=tuple(one.experts),
            share=one.share if one.HasField("share") else None,
        )
        for one in report.findings
    ]


def judge_replicas(
    documents: Mapping[str, Mapping[int, bytes]], world_sizes: Mapping[str, int], allow_unmapped: bool
) -> dict[str, bytes]:
    parse = functools.cache(verify.Survey.from_document)
    parsed = {name: parse_each(ranks, parse) for name, ranks in documents.items()}
    surveys = {name: ranks for name, (ranks, _) in parsed.items() if ranks}
    silent = {name: [rank for rank in range(world_sizes[name]) if rank not in surveys[name]] for name in surveys}
    if len(surveys) > 1:
        reports = verify.judge_replicas(surveys, allow_unmapped=allow_unmapped, silent_ranks=silent)
    else:
        reports = {name: Report(inconclusive_reasons=["no other replica answered"]) for name in surveys}
    share = min(MAX_REPORT_BYTES, limits.MAX_MESSAGE_BYTES // 4 // len(documents))
    return {name: _serialise(reports.get(name, Report()), *parsed[name], share) for name in documents}


def _serialise(report: Report, surveys: "Mapping[int, Survey]", unreadable: list[pb.RankOutcome], size: int) -> bytes:
    message = to_message(report, size)
    blamed = {finding.rank for finding in report.findings if finding.severity is Severity.ERROR}
    # Pieces are judged by their sum, so a rank is cleared only when every fault lies with some other rank.
    cleared = report.verdict is Verdict.PASS or (blamed and None not in blamed and not report.inconclusive_reasons)
    for rank, survey in surveys.items():
        verdict = pb.VERDICT_FAIL if rank in blamed else pb.VERDICT_PASS if cleared else pb.VERDICT_INCONCLUSIVE
        message.ranks.add(rank=rank, verdict=verdict, bytes_checked=survey.bytes_checked)
    message.ranks.extend(unreadable)
    return message.SerializeToString()


@functools.lru_cache(maxsize=2)
def _manifest(document: bytes) -> "Manifest":
    """A fleet is verified against one manifest, engine by engine."""
    return _bounded(verify.Manifest.from_document(document))


def _bounded(manifest: "Manifest") -> "Manifest":
    limits.check_count("tensors in the manifest", manifest.tensor_count, limits.MAX_MANIFEST_TENSORS)
    return manifest


def _resolve(source: str, paths: AllowedPaths) -> "Checkpoint":
    located = paths.locate(source)
    if isinstance(located, str):
        if not verify.is_hub_id(located):
            paths.resolve(located)
        return verify.resolve_checkpoint(located)
    # Before any header is read, since an error would quote it.
    for link in _links(located if located.is_dir() else located.parent):
        paths.check(link)
    # The name as given tells what kind of file it is: a hub cache links "model.safetensors" to a bare hash.
    checkpoint = verify.resolve_checkpoint(located if located.is_dir() else Path(source).absolute())
    for file in checkpoint.files:
        paths.resolve(file)
    return checkpoint


def _links(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        for count, entry in enumerate(entries, 1):
            limits.check_count(f"files in {folder}", count, limits.MAX_CHECKPOINT_FILES)
            if entry.is_symlink() and entry.name.endswith((".safetensors", ".json")):
                yield Path(entry.path)
