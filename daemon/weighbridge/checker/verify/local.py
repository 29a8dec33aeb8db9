"""Verifies the model in this process, with no daemon."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from weighbridge.checker import envelope
from weighbridge.checker.errors import BadInput
from weighbridge.checker.gc_pause import collector_paused
from weighbridge.checker.report import Report
from weighbridge.checker.verify.judging.against_manifest import judge
from weighbridge.checker.verify.judging.values import sizes_of, worth_measuring
from weighbridge.checker.verify.reference.checkpoint import CHECKPOINT_SUFFIXES, Checkpoint, resolve_checkpoint
from weighbridge.checker.verify.reference.from_checkpoint import manifest_of_checkpoint
from weighbridge.checker.verify.reference.manifest import Manifest
from weighbridge.checker.verify.surveying.plan import SurveyPlan
from weighbridge.checker.verify.surveying.rank import survey


def verify_local(
    checker: Any,
    path: str | Path | Checkpoint | Manifest,
    *,
    allow_unmapped: bool = False,
    skip: Iterable[str] = (),
    adapters: Mapping[str, str | Path | Manifest] | None = None,
) -> Report:
    """Holds a WeightChecker's models against a checkpoint, a hub id, a manifest file or a Manifest."""
    checkpoint = None
    if isinstance(path, Manifest):
        manifest = path
    elif not isinstance(path, Checkpoint) and _is_manifest(path):
        manifest = Manifest.load(path)
    else:
        checkpoint = resolve_checkpoint(path)
        manifest = manifest_of_checkpoint(checkpoint)
    plan = SurveyPlan.make(manifest, checkpoint.path if checkpoint else None, skip)
    named = {name: _adapter_manifest(source) for name, source in (adapters or {}).items()}
    with collector_paused():  # Not before: reading a checkpoint can take minutes.
        report = _verify(checker, manifest, plan, named, allow_unmapped)
    # This process need not be rank 0 of anything.
    report.findings = [replace(finding, rank=None) for finding in report.findings]
    report.inconclusive_reasons = [reason.removeprefix("rank 0: ") for reason in report.inconclusive_reasons]
    return report


def _verify(
    checker: Any, manifest: Manifest, plan: SurveyPlan, named: Mapping[str, Manifest], allow_unmapped: bool
) -> Report:
    own = survey(checker, plan)
    loaded_from: dict[str, Manifest | str] = {}
    for adapter in own.adapters:
        if adapter.path and adapter.name not in named:
            try:
                loaded_from[adapter.name] = manifest_of_checkpoint(Path(adapter.path))
            except BadInput as error:
                loaded_from[adapter.name] = f"its folder cannot be used: {error}"
    report = judge(manifest, {0: own}, allow_unmapped=allow_unmapped, adapters=named, loaded_from=loaded_from)
    if plan.checkpoint and (wrong := worth_measuring(report.findings, manifest)):
        sizes = sizes_of(report.findings, {0: survey(checker, replace(plan, measure=wrong))})
        report.findings = [replace(finding, **size) for finding, size in zip(report.findings, sizes, strict=True)]
    return report


def _adapter_manifest(source: str | Path | Manifest) -> Manifest:
    if isinstance(source, Manifest):
        return source
    return Manifest.load(source) if _is_manifest(source) else manifest_of_checkpoint(source)


def _is_manifest(path: str | Path) -> bool:
    """Any file that is not named as a checkpoint is taken for one, so that a damaged manifest is reported as such."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)
    try:
        if not file.is_file():
            return False
        with file.open("rb") as stream:
            start = stream.read(64)
    except OSError:
        return False
    return envelope.is_document(start) or (start[8:9] != b"{" and file.suffix not in CHECKPOINT_SUFFIXES)
