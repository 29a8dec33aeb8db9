"""Builds the report on one engine. Judging against a manifest and against replicas both write through it."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from weighbridge.checker.merge import held_digests, judge_arrivals
from weighbridge.checker.names import Patterns, spans
from weighbridge.checker.report import TARGET, Cause, Finding, Report, Unchecked
from weighbridge.checker.report.report import UNMAPPED
from weighbridge.checker.verify.judging.assembly import Assembled, RankSlice
from weighbridge.checker.verify.judging.locate import Fault
from weighbridge.checker.verify.reference.catalogue import tensor_of
from weighbridge.checker.verify.surveying.result import MOVED_EXPERTS, Survey, finding_on

MAX_LOCATED = 2000
"""Wrong tensors beyond this many are named, without the search for their rank and rows."""

_REMEDIES = (
    ("on the trainer's side", "send them in a format and to an engine that Weighbridge can read"),
    ("adapter", "name the adapter's own folder or manifest as its reference"),
    ("replica", "verify against a checkpoint or a manifest"),
    ("re-encoded", "verify against a checkpoint that the ranks can read, or start the engine with the plugin's seal"),
    ("not in the reference", "use a reference that has them, such as the checkpoint or a recorder with `base=`"),
    ("matched by no live tensor", "make the manifest from the tensors as they are sent, under the engine's names"),
    ("", "start the engine with the plugin's seal, or run a reload test (`weighbridge check`)"),
)
"""By words in the reason why a tensor is unmapped. Allowing it is no remedy: a fault in it would then pass."""


def _advice(reason: str) -> str:
    return "To check them, " + next(remedy for words, remedy in _REMEDIES if words in reason)


def ranks_text(ranks: Collection[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {spans(sorted(ranks))}"


class ReportBuilder:
    """What has been settled so far about one engine."""

    def __init__(self, surveys: Mapping[int, Survey], silent_ranks: Collection[int]) -> None:
        self.report = Report()
        self.unmapped = [item for survey in surveys.values() for item in survey.unmapped]
        self.poisoned = any(survey.poisoned for survey in surveys.values())
        self._surveys = surveys
        self._skip = tuple(dict.fromkeys(pattern for survey in surveys.values() for pattern in survey.skip))
        self._patterns = Patterns(self._skip)

        reasons = self.report.inconclusive_reasons
        width = max((survey.width for survey in surveys.values()), default=1)
        if silent_ranks:
            reasons.append(f"{ranks_text(silent_ranks)} did not answer")
        elif len(surveys) < width:
            reasons.append(f"the model is spread over {width} ranks or more, and {len(surveys)} took part")
        self.all_answered = not reasons
        for rank, survey in surveys.items():
            own = [reason for reason in survey.report.inconclusive_reasons if reason != MOVED_EXPERTS]
            reasons += [f"rank {rank}: {reason}" for reason in own]
            self.report.unchecked += survey.report.unchecked
            self.report.notes += survey.report.notes
            self.report.bytes_checked += survey.report.bytes_checked
            self.report.bytes_sealed += survey.report.bytes_sealed
            self.report.tensors_checked += survey.report.tensors_checked
        self.sees_everything = not reasons and not self.unmapped
        """If so, a piece that no rank reported is a piece that the engine lacks."""

    def skipped(self, model: str, name: str) -> bool:
        if not self._skip:
            return False
        tensor = tensor_of(name)
        # A weight's scales go with it.
        weight = tensor.rpartition(".weight_")[0] + ".weight" if ".weight_" in tensor else tensor
        return any(self._patterns.match(model, candidate) for candidate in {tensor, weight})

    def leave_out(self, name: str, reason: str, size: int, model: str = TARGET) -> None:
        self.report.unchecked.append(Unchecked(tensor_of(name), reason, size, model))

    def leave_unmapped(self, name: str, reason: str, size: int, model: str = TARGET) -> None:
        self.unmapped.append(Unchecked(tensor_of(name), reason, size, model))

    def add_gap(self, name: str, size: int, model: str, what: str) -> None:
        """An entry, or part of one, that should be on some rank and was reported by none."""
        if self.sees_everything:
            self.report.findings.append(finding_on(name, Cause.MISSING, f"no rank holds {what}", model))
        else:
            self.leave_unmapped(name, f"no rank reported {what}", size, model)

    def add_fault(self, held: Assembled, fault: Fault, cause: Cause, detail: str, other: str = "") -> None:
        ranks = fault.ranks
        if held.group.role:
            detail = f"as {held.group.role}, to which it is tied, {detail}"
        if len(ranks) > 1:
            detail += f", on one or more of {ranks_text(ranks)}"
        finding = finding_on(held.name, cause, detail, held.group.model, ranks[0] if len(ranks) == 1 else None)
        self.report.findings.append(replace(finding, rows=fault.rows, other=other))

    def add_mixture(self, held: Assembled, shards: list[RankSlice]) -> None:
        """An entry on whose form the ranks differ."""
        forms: dict[tuple[str, tuple[int, ...]], set[int]] = {}
        for shard in shards:
            forms.setdefault((shard.group.spec.dtype, shard.group.spec.shape), set()).add(shard.rank)
        if len(forms) == 1 or any(shard.group.doubt for shard in shards):
            doubt = next((shard.group.doubt for shard in shards if shard.group.doubt), "ranks hold it in unlike ways")
            self.leave_unmapped(held.name, doubt, held.group.spec.bytes, held.group.model)
            return
        cause = Cause.DTYPE_CHANGED if len({dtype for dtype, _ in forms}) > 1 else Cause.SHAPE_CHANGED
        told = "; ".join(f"{dtype} {list(shape)} on {ranks_text(ranks)}" for (dtype, shape), ranks in forms.items())
        self.report.findings.append(finding_on(held.name, cause, f"the ranks disagree: {told}", held.group.model))

    def close(self, allow_unmapped: bool) -> Report:
        report = self.report
        self._add_local_findings()
        self._follow_experts()
        if self.unmapped:
            report.unchecked += [replace(item, reason=UNMAPPED + item.reason) for item in self.unmapped]
            names = {item.tensor: item for item in self.unmapped}
            first = max(self.unmapped, key=lambda item: item.bytes)
            summary = f"{len(names)} tensor{'s' if len(names) > 1 else ''} could not be verified"
            if allow_unmapped:
                report.notes.append(f"{summary}, which was allowed. {_advice(first.reason)}")
            elif self.all_answered:
                report.inconclusive_reasons.append(
                    f"{summary}, such as {first.tensor} ({first.reason}). {_advice(first.reason)}"
                )
        if not report.reference_bytes_covered and not report.inconclusive_reasons:
            report.inconclusive_reasons.append("no live tensor was matched to the reference, so nothing was verified")
        report.notes = list(dict.fromkeys(report.notes))
        return report

    def _follow_experts(self) -> None:
        """Sealed experts that a load balancer has moved must be what the rank that they came from sealed."""
        evidence = {rank: survey.report.evidence for rank, survey in self._surveys.items()}
        if not any(own.arrived or own.departed for own in evidence.values()):
            return
        held, report = held_digests(evidence.values()), self.report
        for rank, own in evidence.items():
            findings: list[Finding] = []
            judge_arrivals(own, held, findings, report.inconclusive_reasons)
            report.findings += [replace(finding, rank=rank) for finding in findings]
        copies: Counter[tuple[str, str, int, int]] = Counter()
        for own in evidence.values():
            for holdings, change in ((own.held, 1), (own.arrived, 1), (own.departed, -1)):
                for one in holdings:
                    copies.update({(one.model, one.tensor, one.shard, expert): change for expert in one.experts})
        for (model, tensor, _, expert), count in copies.items():
            if count <= 0:
                self.add_gap(f"{tensor}[{expert}]", 0, model, "this expert")

    def _add_local_findings(self) -> None:
        wrong = {(finding.tensor, finding.rank) for finding in self.report.findings if finding.cause is not Cause.STALE}
        for rank, survey in self._surveys.items():
            for finding in survey.report.findings:
                if self.skipped(finding.model, finding.tensor):
                    continue
                if (finding.other, rank) in wrong or (finding.other, None) in wrong:
                    # A derived tensor that differs from a corrupt source may well be right.
                    self.leave_out(finding.tensor, "the tensor that it derives from is wrong", 0, finding.model)
                else:
                    self.report.findings.append(replace(finding, rank=rank))
