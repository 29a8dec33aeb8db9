"""Holds an engine's surveys against a manifest."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType

from weighbridge.checker.report import TARGET, Cause, Report
from weighbridge.checker.verify.judging.adapters import AdapterJudge
from weighbridge.checker.verify.judging.arithmetic import note_unchecked_config
from weighbridge.checker.verify.judging.assembly import Assembled, Assembly
from weighbridge.checker.verify.judging.builder import MAX_LOCATED, ReportBuilder
from weighbridge.checker.verify.judging.locate import Expected, Fault, alternatives_fit, find_faults
from weighbridge.checker.verify.judging.merged import InForm, applied_twice, form_served
from weighbridge.checker.verify.judging.values import is_rounded, value_faults
from weighbridge.checker.verify.reference.catalogue import expert_of, family_of, tensor_of
from weighbridge.checker.verify.reference.manifest import Manifest
from weighbridge.checker.verify.surveying.lookup import why_never_loaded
from weighbridge.checker.verify.surveying.result import Basis, Survey, finding_on

SKIPPED = "skipped by request"


def judge(
    manifest: Manifest,
    surveys: Mapping[int, Survey],
    *,
    earlier: Mapping[str, Manifest] = MappingProxyType({}),
    allow_unmapped: bool = False,
    silent_ranks: Collection[int] = (),
    adapters: Mapping[str, Manifest] = MappingProxyType({}),
    loaded_from: Mapping[str, Manifest | str] = MappingProxyType({}),
) -> Report:
    """Gives the verdict on the ranks' surveys. `earlier` holds older versions, newest first, and is read lazily.

    `adapters` are references that the caller names for adapters. `loaded_from` serves for those that neither they nor
    the manifest describe: the manifest of the folder that each came from, or why there is none.
    """
    if (form := form_served(manifest, surveys)) is not None:
        manifest, earlier = manifest.merged(form), InForm(earlier, form)
    trial = _Judge(manifest, surveys, ReportBuilder(surveys, silent_ranks))
    trial.weigh()
    held = (held.name for held in trial.assembly.held)
    factors = AdapterJudge(trial.builder, manifest, surveys, earlier).run(held, adapters, loaded_from)
    trial.list_unheld({layer for survey in surveys.values() for layer in survey.spare_layers}, factors)
    trial.find_stale(earlier)
    trial.report_faults()
    trial.report_sender()
    trial.builder.report.findings += applied_twice(manifest, surveys)
    note_unchecked_config(trial.builder.report, manifest, surveys)
    return trial.builder.close(allow_unmapped)


@dataclass
class _Mismatch:
    """A fault that awaits its cause."""

    held: Assembled
    fault: Fault | None
    """None when there are too many to locate each."""
    version: str | None = None


class _Judge:
    def __init__(self, manifest: Manifest, surveys: Mapping[int, Survey], builder: ReportBuilder) -> None:
        self.manifest = manifest
        self.assembly = Assembly(surveys)
        self.builder = builder
        self.cases: list[_Mismatch] = []
        self._right: list[Assembled] = []
        self._rounded: list[Assembled] = []
        builder.report.notes += manifest.notes
        builder.report.reference_bytes = manifest.total_bytes

    def weigh(self) -> None:
        covered = {held.name for held in self.assembly.held if self._settle(held)}
        self.builder.report.findings += value_faults(self.manifest, self._right, self._rounded)
        catalogue = self.manifest.catalogue
        self.builder.report.reference_bytes_covered = sum(catalogue.specs[catalogue.index[n]].bytes for n in covered)

    def _settle(self, held: Assembled) -> bool:
        """Returns whether all of the entry was compared."""
        name, group, builder = held.name, held.group, self.builder
        spec = group.spec
        expected = self.manifest.fingerprint(name, spec.dtype, spec.shape)
        if group.basis is Basis.SKIPPED or builder.skipped(group.model, name):
            builder.leave_out(name, SKIPPED, spec.bytes, group.model)
        elif not held.uniform:
            builder.add_mixture(held, self.assembly.shards(held))
        elif group.basis is Basis.UNSETTLED:
            builder.leave_unmapped(name, group.doubt, spec.bytes, group.model)
        elif expected is None:
            builder.leave_unmapped(name, "the survey was made for another manifest", spec.bytes, group.model)
        elif held.tiled and (group.basis is Basis.VALUES or self._adds_up(held, expected)):
            self._right.append(held)
            return True
        elif is_rounded(self.manifest, held) and self.manifest.catalogue.get(name).dtype == "bfloat16":  # type: ignore[union-attr]
            self._rounded.append(held)  # The trainer said that it casts on the way.
            return True
        elif group.doubt:
            builder.leave_unmapped(name, group.doubt, spec.bytes, group.model)
        else:
            if not held.tiled:
                builder.add_gap(name, spec.bytes, group.model, "some of its rows or columns")
            if group.basis is Basis.FINGERPRINT:
                self._open_cases(held)
            return held.tiled
        return False

    def _adds_up(self, held: Assembled, expected: int) -> bool:
        if held.agreed and held.total == expected:
            return True
        return self.assembly.has_alternatives and alternatives_fit(self.assembly.shards(held), expected)

    def _open_cases(self, held: Assembled) -> None:
        if len(self.cases) < MAX_LOCATED or not (held.tiled and held.agreed):
            expected = Expected.of_entry(self.manifest.entry(held.name), held.group.spec.dtype)
            faults = find_faults(self.assembly.shards(held), expected, tiled=held.tiled, agreed=held.agreed)
            self.cases += [_Mismatch(held, fault) for fault in faults]
        else:
            self.cases.append(_Mismatch(held, None))

    def list_unheld(self, spare_layers: set[int], judged: set[str]) -> None:
        catalogue = self.manifest.catalogue
        held = {held.name for held in self.assembly.held}
        unheld = [name for name in catalogue.names if name not in held and name not in judged]
        if not unheld:
            return
        families = {family_of(name) for name in held} if any(expert_of(n) is not None for n in unheld) else set()
        for name in unheld:
            size = catalogue.specs[catalogue.index[name]].bytes
            if not size:
                continue
            if self.builder.skipped(TARGET, name):
                self.builder.leave_out(name, SKIPPED, size)
            elif families and family_of(name) in families:
                self.builder.add_gap(name, size, TARGET, "this expert")
            elif reason := why_never_loaded(name, spare_layers):
                self.builder.leave_out(name, reason, size)
            else:
                self.builder.leave_unmapped(name, "in the reference, and matched by no live tensor", size)

    def find_stale(self, earlier: Mapping[str, Manifest]) -> None:
        if not self.cases:
            return
        for version in earlier:
            manifest = earlier[version]
            if self._holds_whole(manifest):
                for case in self.cases:
                    case.version = version
                self.builder.report.notes.append(f"the engine holds weight version {version}, whole")
                return
            for case in self.cases:
                if case.version is None and _is_from(manifest, case):
                    case.version = version
                    self.builder.report.notes.append(f"the engine holds weight version {version} in part")
            if all(case.version is not None for case in self.cases):
                return

    def _holds_whole(self, manifest: Manifest) -> bool:
        wrong = {id(case.held) for case in self.cases}
        return all(
            _matches(manifest, held)
            for held in self.assembly.held
            if id(held) in wrong or _matches(self.manifest, held)
        )

    def report_faults(self) -> None:
        for case in self.cases:
            held = case.held
            cause, detail, other = self._diagnose(case)
            if case.fault is not None:
                self.builder.add_fault(held, case.fault, cause, detail, other)
            else:
                finding = finding_on(held.name, cause, detail, held.group.model)
                self.builder.report.findings.append(replace(finding, other=other))

    def report_sender(self) -> None:
        for fault in self.manifest.faults:
            if self.builder.skipped(TARGET, fault.tensor):
                continue
            detail = f"on the trainer's side, {fault.detail}"
            if fault.cause is None:
                self.builder.leave_unmapped(fault.tensor, detail, 0)
            else:
                self.builder.report.findings.append(finding_on(fault.tensor, fault.cause, detail))

    def _diagnose(self, case: _Mismatch) -> tuple[Cause, str, str]:
        held, fault = case.held, case.fault
        if case.version is not None:
            return Cause.STALE, f"it still holds the values of weight version {case.version}", case.version
        if fault.zeroed if fault else held.total == 0:
            return Cause.ZEROED, "it holds zeros where the reference does not", ""
        if is_rounded(self.manifest, held):
            return Cause.PRECISION_LOST, "it holds the reference's float32 values, rounded to bfloat16", ""
        spec = held.group.spec
        copies = [shard.sum for shard in fault.shards if shard.group.place == (spec.box, None)] if fault else []
        owners = self._owners.get((spec.dtype, spec.shape, copies[0] if copies else held.total), [])
        # Values that many tensors share, such as a norm's initial ones, point at none of them.
        if 0 < len(owners) <= 2 and held.name not in owners:
            return Cause.SWAPPED, f"it holds the values of {owners[0]}", tensor_of(owners[0])
        return Cause.CHANGED, "it differs from the reference", ""

    @cached_property
    def _owners(self) -> dict[tuple[str, tuple[int, ...], int | None], list[str]]:
        owners: dict[tuple[str, tuple[int, ...], int | None], list[str]] = {}
        for name, spec in zip(self.manifest.catalogue.names, self.manifest.catalogue.specs, strict=True):
            for dtype in spec.dtypes:
                key = dtype, spec.shape, self.manifest.fingerprint(name, dtype, spec.shape)
                owners.setdefault(key, []).append(name)
        return owners


def _matches(manifest: Manifest, held: Assembled) -> bool:
    spec = held.group.spec
    whole = held.tiled and held.agreed and held.group.basis is Basis.FINGERPRINT
    return whole and (
        manifest.fingerprint(held.name, spec.dtype, spec.shape) == held.total or is_rounded(manifest, held)
    )


def _is_from(manifest: Manifest, case: _Mismatch) -> bool:
    held, spec = case.held, case.held.group.spec
    if _matches(manifest, held):
        return True
    if case.fault is None or manifest.fingerprint(held.name, spec.dtype, spec.shape) is None:
        return False
    entry = manifest.entry(held.name)
    return entry.spec.bands == spec.bands and case.fault.explained_by(Expected.of_entry(entry, spec.dtype))
