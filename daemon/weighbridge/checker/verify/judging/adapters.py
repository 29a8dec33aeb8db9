"""Finds each LoRA adapter's reference, and holds the ranks' fingerprints and scalings against it."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from weighbridge.checker.errors import BadInput
from weighbridge.checker.lora import factor_of
from weighbridge.checker.names import is_adapter
from weighbridge.checker.report import Cause, Finding, Severity
from weighbridge.checker.verify.judging.builder import ReportBuilder
from weighbridge.checker.verify.reference.flaws import Flaw
from weighbridge.checker.verify.reference.manifest import TRAINER, Manifest
from weighbridge.checker.verify.surveying.result import Survey, SurveyedAdapter, SurveyedFactor, finding_on

SKIPPED = "skipped by request"
NO_REFERENCE = "an adapter with no reference"
SCALING_TOLERANCE = 1e-6

_Copies = dict[int, SurveyedAdapter]
"""One adapter, by rank."""


@dataclass
class _Reference:
    manifest: Manifest
    names: dict[str, str] = field(default_factory=dict)
    """From a factor's name to the manifest's."""

    def size(self, name: str) -> int:
        catalogue = self.manifest.catalogue
        return catalogue.specs[catalogue.index[self.names[name]]].bytes

    def is_zero(self, name: str) -> bool:
        return not self.manifest.entry(self.names[name]).sums[0]

    def matches(self, row: SurveyedFactor) -> bool:
        name = self.names.get(row.name, "")
        return any(self.manifest.fingerprint(name, dtype, row.shape) == value for dtype, value in row.sums.items())

    def rows(self, adapter: SurveyedAdapter) -> Iterator[SurveyedFactor]:
        """Fused or in parts, as this reference has them."""
        for row in adapter.factors:
            if row.unless not in self.names and (row.name in self.names or not row.optional):
                yield row


def _references_in(manifest: Manifest) -> dict[str, _Reference]:
    """By PEFT's name for each, which is empty in a file."""
    found: dict[str, _Reference] = {}
    for name in manifest.catalogue.names:
        if "lora_" in name and (factor := factor_of(name)):
            found.setdefault(factor.adapter, _Reference(manifest)).names[factor.name] = name
    return found


def _gather(builder: ReportBuilder, surveys: Mapping[int, Survey]) -> dict[str, _Copies]:
    """Ranks list adapters' tensors as unchecked, for a judge that knows no better. This takes them off that list."""
    live: defaultdict[str, _Copies] = defaultdict(dict)
    for rank, survey in surveys.items():
        for adapter in survey.adapters:
            live[adapter.name][rank] = adapter
    if models := {adapter.model for copies in live.values() for adapter in copies.values()}:
        unchecked = builder.report.unchecked
        unchecked[:] = [item for item in unchecked if item.model not in models or not _is_factor(item.tensor)]
    return live


def _is_factor(name: str) -> bool:
    return factor_of(name.partition("#")[0]) is not None


def _first(copies: _Copies) -> SurveyedAdapter:
    return next(iter(copies.values()))


def _leave_out(builder: ReportBuilder, copies: _Copies, reason: str, done: Collection[str] = ()) -> None:
    rows = {row.name: row for adapter in copies.values() for row in adapter.factors if not row.optional}
    for row in rows.values():
        if row.name not in done:
            builder.leave_out(row.name, reason if row.sums else SKIPPED, row.bytes, _first(copies).label)


class AdapterJudge:
    def __init__(
        self, builder: ReportBuilder, manifest: Manifest, surveys: Mapping[int, Survey], earlier: Mapping[str, Manifest]
    ) -> None:
        self._builder, self._manifest, self._surveys, self._earlier = builder, manifest, surveys, earlier
        self._live = _gather(builder, surveys)
        # A checkpoint's own LoRA tensors, as some multimodal models have, are weights like any other.
        self._bundled = _references_in(manifest) if manifest.scalings or manifest.source == TRAINER else {}
        self._held: set[str] = set()

    def run(self, held: Iterable[str], named: Mapping[str, Manifest], loaded: Mapping[str, Manifest | str]) -> set[str]:
        """`held` are the manifest's entries that were judged as the model's own. Returns those that are judged here."""
        self._held = {name for name in held if "lora_" in name} if self._live or self._bundled else set()
        waiting = {name: copies for name, copies in self._live.items() if name not in named}
        for name, manifest in named.items():
            self._weigh_own(name, manifest)
        for name, reference in sorted(self._bundled.items(), key=lambda item: item[0] not in waiting):
            chosen, free = self._choose(name, reference, waiting, named), {*waiting, *named}
            if chosen == name and name in named:
                self._builder.report.notes.append(f"adapter {chosen} was held against the reference named for it")
                self._builder.report.reference_bytes -= sum(map(reference.size, reference.names))
            else:
                waiting.pop(chosen, None)
                self._weigh(chosen, self._live.get(chosen, {}) if chosen in free else {}, reference, bundled=True)
        for name, copies in waiting.items():
            source = loaded.get(name, "none was named, and the engine names no folder")
            if isinstance(source, str):
                own = [factor for entry in self._held if (factor := factor_of(entry))]
                done = {factor.name for factor in own if not is_adapter(_first(copies).model)}
                _leave_out(self._builder, copies, f"{NO_REFERENCE}: {source}. Name its folder or manifest", done)
            else:
                self._weigh_own(name, source)
        return {entry for reference in self._bundled.values() for entry in reference.names.values()}

    def _choose(self, name: str, reference: _Reference, waiting: Mapping[str, _Copies], named: Collection[str]) -> str:
        """Trainers call their adapter `default`, and engines serve it under any name, maybe beside older ones."""
        if name in waiting or name in named:
            return name

        def likeness(candidate: str) -> tuple[int, int]:
            rows = [row for adapter in self._live[candidate].values() for row in reference.rows(adapter)]
            return sum(map(reference.matches, rows)), sum(row.name in reference.names for row in rows)

        return max(
            [*waiting, *(other for other in named if other in self._live)], key=likeness, default=name or "default"
        )

    def _weigh_own(self, name: str, manifest: Manifest) -> None:
        found = _references_in(manifest)
        if not found or (len(found) > 1 and name not in found):
            what = f"the adapters {', '.join(found)}" if found else "no LoRA tensor"
            raise BadInput(f"the reference for adapter {name} ({manifest.source}) holds {what}")
        reference, copies = found.get(name) or next(iter(found.values())), self._live.get(name, {})
        self._builder.report.reference_bytes += sum(map(reference.size, reference.names))
        self._builder.report.notes.append(f"adapter {name} was held against {manifest.source}")
        self._weigh(name, copies, reference, bundled=False)
        others = [entry for entry in manifest.catalogue.names if not factor_of(entry) and ".base_layer." not in entry]
        if manifest.source == TRAINER:  # Its manifest may be of the whole model.
            others = [entry for entry in others if "lora_" in entry]
        for entry in others:
            size, label = manifest.entry(entry).spec.bytes, _first(copies).label if copies else f"lora:{name}"
            if self._builder.skipped(label, entry):
                self._builder.leave_out(entry, SKIPPED, size, label)
            else:
                self._builder.leave_unmapped(entry, "it is saved with an adapter, and is no LoRA factor", size, label)

    def _weigh(self, name: str, copies: _Copies, reference: _Reference, *, bundled: bool) -> None:
        builder, report = self._builder, self._builder.report
        label = _first(copies).label if copies else f"lora:{name}"
        # In a PEFT model they are parameters, and have been judged with the rest.
        done = {own for own, entry in reference.names.items() if bundled and entry in self._held}
        faults: defaultdict[Finding, list[int]] = defaultdict(list)
        seen, compared = set(done), set()
        for rank, adapter in copies.items():
            for row in reference.rows(adapter):
                if not row.sums or builder.skipped(label, row.name):
                    if row.name not in seen:
                        builder.leave_out(row.name, SKIPPED, row.bytes, label)
                    seen.add(row.name)
                    continue
                seen.add(row.name)
                if wrong := self._wrong_scaling(row, reference, label):
                    faults[wrong].append(rank)
                if row.name in done:
                    continue
                if doubt := _incomparable(row, reference):
                    builder.leave_unmapped(row.name, doubt, row.bytes, label)
                    continue
                report.tensors_checked += 1
                report.bytes_checked += row.bytes
                compared.add(row.name)
                if wrong := self._wrong_values(row, reference, label, bundled):
                    faults[wrong].append(rank)
        for finding, ranks in faults.items():
            everywhere = len(set(ranks)) == len(self._surveys) > 1
            report.findings += [finding] if everywhere else [replace(finding, rank=rank) for rank in sorted(set(ranks))]
        report.reference_bytes_covered += sum(reference.size(own) for own in compared if own in reference.names)
        self._report_lacking(label, copies, reference, [own for own in reference.names if own not in seen])
        stated = any(row.scaling is not None for adapter in copies.values() for row in adapter.factors)
        if compared and not (stated and reference.manifest.scalings):
            silent = "reference" if stated else "engine"
            report.notes.append(f"the scaling of adapter {name} was not checked, since the {silent} states none")

    def _report_lacking(self, label: str, copies: _Copies, reference: _Reference, lacking: list[str]) -> None:
        builder = self._builder
        if (
            copies
            and (absent := [rank for rank in self._surveys if rank not in copies])
            and is_adapter(_first(copies).model)
        ):
            detail = "this rank lacks the adapter, and others hold it: load it again"
            builder.report.findings += [
                Finding(label, Cause.MISSING, detail=detail, model=label, rank=r) for r in absent
            ]
        # Before training, B is zero, and an engine without the adapter computes the same.
        idle = not copies and all(reference.is_zero(own) for own in reference.names if ".lora_B" in own)
        for own in lacking:
            size = reference.size(own)
            if builder.skipped(label, own):
                builder.leave_out(own, SKIPPED, size, label)
            elif idle or not size:
                builder.leave_out(own, "the engine lacks it, and it adds nothing while B is zero", size, label)
            elif not builder.all_answered:
                builder.leave_unmapped(own, "no rank reported this part of the adapter", size, label)
            else:
                detail = "the engine does not apply it: load the adapter again, with this among the target modules"
                detail = detail if copies else "the engine holds no such adapter: load it, or send merged weights"
                builder.report.findings.append(finding_on(own, Cause.MISSING, detail, label))

    @staticmethod
    def _wrong_scaling(row: SurveyedFactor, reference: _Reference, label: str) -> Finding | None:
        right = reference.manifest.scalings.get(reference.names.get(row.name, ""))
        if right is None or row.scaling is None or math.isclose(right, row.scaling, rel_tol=SCALING_TOLERANCE):
            return None
        detail = (
            f"the adapter's scaling is {row.scaling:g}, and {right:g} in the reference: "
            "check how the engine reads lora_alpha, r, use_rslora and alpha_pattern"
        )
        return finding_on(row.name, Cause.SCALE_CHANGED, detail, label)

    def _wrong_values(self, row: SurveyedFactor, reference: _Reference, label: str, bundled: bool) -> Finding | None:
        if row.name not in reference.names:
            detail = "the engine applies it, and the reference has no such part: load the adapter again"
            return None if row.is_zero else finding_on(row.name, Cause.ADDED, detail, label)
        entry = reference.names[row.name]
        if reference.matches(row):
            detail = "it holds NaN or infinity, and so does the reference: the trainer has diverged"
            flaw = (reference.manifest.flaws or {}).get(entry)
            flawed = flaw is not None and (flaw is not Flaw.OVERFLOW or "float16" in row.sums)
            return finding_on(row.name, Cause.NON_FINITE, detail, label) if flawed else None
        if row.shape != (shape := reference.manifest.entry(entry).spec.shape):
            detail = f"its shape is {list(row.shape)}, and {list(shape)} in the reference"
            return finding_on(row.name, Cause.SHAPE_CHANGED, detail, label)
        for version in self._earlier if bundled else ():
            if _Reference(self._earlier[version], reference.names).matches(row):
                detail = f"it still holds the values of weight version {version}: send the adapter again"
                return replace(finding_on(row.name, Cause.STALE, detail, label), other=version)
        if row.is_zero:
            detail = "it holds zeros where the reference does not: send the adapter again"
            return finding_on(row.name, Cause.ZEROED, detail, label)
        return finding_on(row.name, Cause.CHANGED, "it differs from the reference: send the adapter again", label)


def _incomparable(row: SurveyedFactor, reference: _Reference) -> str:
    spec = reference.manifest.catalogue.get(reference.names.get(row.name, ""))
    # Float32 values that the reference's 16 bits cannot hold are not the reference's.
    if (
        spec is None
        or spec.shape != row.shape
        or "float32" in row.sums
        or row.is_zero
        or set(spec.dtypes) & set(row.sums)
    ):
        return ""
    return f"it is {next(iter(row.sums))}, and the adapter's reference has no fingerprint in that dtype"


def vote_on_adapters(replicas: Mapping[str, tuple[ReportBuilder, Mapping[int, Survey]]]) -> None:
    """Adapters of one name should agree. Replicas need not hold the same set of them."""
    live = {engine: _gather(builder, surveys) for engine, (builder, surveys) in replicas.items()}
    for name in dict.fromkeys(name for own in live.values() for name in own):
        holders = {engine: own[name] for engine, own in live.items() if name in own}
        label = _first(next(iter(holders.values()))).label
        if len(holders) == 1:
            for engine, copies in holders.items():
                _leave_out(replicas[engine][0], copies, "no other replica has this adapter")
            continue
        for engine in replicas.keys() - holders.keys():
            detail = f"{len(holders)} other replicas hold this adapter, and this one does not"
            replicas[engine][0].report.findings.append(Finding(label, Cause.MISSING, Severity.WARNING, detail, label))
        ballots = {engine: _ballot(replicas[engine][0], copies) for engine, copies in holders.items()}
        if not all(replicas[engine][0].all_answered for engine in holders):
            shared = set.intersection(*map(set, ballots.values()))
            ballots = {engine: {own: ballot[own] for own in shared} for engine, ballot in ballots.items()}
        for factor in dict.fromkeys(factor for ballot in ballots.values() for factor in ballot):
            votes = {engine: ballot.get(factor, frozenset()) for engine, ballot in ballots.items()}
            votes = {engine: vote for engine, vote in votes.items() if vote is not None}
            for engine, detail in _outvoted(votes):
                replicas[engine][0].report.findings.append(finding_on(factor, Cause.CHANGED, detail, label))


_Vote = frozenset[tuple[float | None, tuple[int, ...], int]]
"""The scaling, shape and fingerprint of each distinct copy on an engine's ranks."""


def _ballot(builder: ReportBuilder, copies: _Copies) -> dict[str, _Vote | None]:
    """None for what was skipped. Zeros count as nothing, since engines fill in what an adapter lacks."""
    ballot: dict[str, _Vote | None] = {}
    for adapter in copies.values():
        in_model = not is_adapter(adapter.model)  # Its values are put to the vote with the other parameters.
        for row in (row for row in adapter.factors if not row.optional):
            if not row.sums or builder.skipped(adapter.label, row.name):
                builder.leave_out(row.name, SKIPPED, row.bytes, adapter.label)
                ballot[row.name] = None
                continue
            builder.report.tensors_checked += not in_model
            builder.report.bytes_checked += 0 if in_model else row.bytes
            value = row.sums.get("bfloat16", row.sums.get("float16", next(iter(row.sums.values()))))
            own = {(row.scaling, (), 0)} if in_model else {(row.scaling, row.shape, value)} if value else set()
            ballot[row.name] = (ballot.get(row.name) or frozenset()) | own
    return ballot


def _outvoted(votes: Mapping[str, _Vote | None]) -> Iterator[tuple[str, str]]:
    counts = Counter(votes.values())
    for engine, vote in votes.items():
        rival = max((other for other in votes if votes[other] != vote), key=lambda e: counts[votes[e]], default=None)
        if vote and len(vote) > 1:
            yield engine, "the copies on this engine's ranks differ from each other: load the adapter again"
        elif rival is not None and counts[vote] * 2 <= len(votes) and len(theirs := votes[rival] or ()) <= 1:
            same_values = {one[1:] for one in vote or ()} == {one[1:] for one in theirs}
            yield engine, f"the adapter's {'scaling differs' if same_values else 'values differ'} from those on {rival}"
