"""The results of checks. A bare message is always true, so `assert client.compare(...)` needs these classes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from weighbridge.client.errors import Inconclusive, WeightsWrong
from weighbridge.client.text import count, format_bytes, plain
from weighbridge.v1 import checker_pb2, fleet_pb2, report_pb2

MAX_SUMMARY_LINES = 30


class Verdict(StrEnum):
    PASS = "PASS"
    FAIL = "FAIL"
    INCONCLUSIVE = "INCONCLUSIVE"

    def __bool__(self) -> bool:
        return self is Verdict.PASS

    @classmethod
    def of(cls, wire: int) -> "Verdict":
        """Reads a `weighbridge.v1.Verdict`. One that is unset, or that a later release added, is no pass."""
        known = {int(report_pb2.VERDICT_PASS): cls.PASS, int(report_pb2.VERDICT_FAIL): cls.FAIL}
        return known.get(wire, cls.INCONCLUSIVE)

    @classmethod
    def worst(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """FAIL if any failed; PASS if all passed and there was at least one."""
        seen = set(verdicts)
        if cls.FAIL in seen:
            return cls.FAIL
        return cls.PASS if seen == {cls.PASS} else cls.INCONCLUSIVE


@dataclass(frozen=True, repr=False)
class Report:
    """The result of checking one engine. True only for PASS. `message` has every field."""

    message: report_pb2.Report

    @property
    def verdict(self) -> Verdict:
        return Verdict.of(self.message.verdict)

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def engine(self) -> str:
        return self.message.engine

    @property
    def weight_version(self) -> str:
        return self.message.weight_version

    @property
    def findings(self) -> Sequence[report_pb2.Finding]:
        return self.message.findings

    @property
    def groups(self) -> Sequence[report_pb2.FindingGroup]:
        return self.message.groups

    @property
    def unchecked(self) -> Sequence[report_pb2.Unchecked]:
        return self.message.unchecked

    @property
    def inconclusive_reasons(self) -> Sequence[str]:
        return self.message.inconclusive_reasons

    @property
    def ranks(self) -> Sequence[report_pb2.RankOutcome]:
        return self.message.ranks

    @property
    def bytes_checked(self) -> int:
        return self.message.bytes_checked

    @property
    def bytes_sealed(self) -> int:
        """How much of `bytes_checked` was proved through a seal. The rest was proved directly."""
        return self.message.bytes_sealed

    @property
    def tensors_checked(self) -> int:
        return self.message.tensors_checked

    @property
    def reference_bytes(self) -> int:
        return self.message.reference_bytes

    @property
    def reference_bytes_covered(self) -> int:
        return self.message.reference_bytes_covered

    @property
    def notes(self) -> Sequence[str]:
        return self.message.notes

    @property
    def shortfall(self) -> str:
        """What the verdict does not cover, in words. Empty when it covers everything."""
        parts = []
        if self.reference_bytes_covered < self.reference_bytes:
            # Rounded down, so that 100% would mean every byte.
            parts.append(f"{self.reference_bytes_covered * 1000 // self.reference_bytes / 10:g}% of the reference")
        if self.unchecked:
            tensors, size = sum(item.count for item in self.unchecked), sum(item.bytes for item in self.unchecked)
            unmapped = sum(item.bytes for item in self.unchecked if item.reason.startswith("unmapped: "))
            share = f" ({format_bytes(unmapped)} unmapped)" if unmapped else ""
            parts.append(f"not checked: {count(tensors, 'tensor')}, {format_bytes(size)}{share}")
        return "; ".join(parts)

    def require_pass(self) -> "Report":
        """Returns the report on PASS, and otherwise raises WeightsWrong or Inconclusive."""
        _require_pass(self)
        return self

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        size = f"{count(self.tensors_checked, 'tensor')}, {format_bytes(self.bytes_checked)}"
        lines = [*self.inconclusive_reasons, *(group.summary for group in self.groups)]
        if len(lines) > MAX_SUMMARY_LINES:
            lines[MAX_SUMMARY_LINES:] = [f"and {len(lines) - MAX_SUMMARY_LINES:,} more"]
        against = f" against {self.message.reference}" if self.message.reference else ""
        shortfall = f"; {self.shortfall}" if self.shortfall else ""
        return "\n  ".join(map(plain, [f"{self.verdict}: {self.engine}{against} ({size}){shortfall}", *lines]))

    def __repr__(self) -> str:
        return f"<Report {self}>"


@dataclass(frozen=True, repr=False)
class ReplicasReport:
    """How replicas compare. True only when every one of them passed."""

    message: checker_pb2.VerifyReplicasResponse

    @property
    def reports(self) -> list[Report]:
        return [Report(report) for report in self.message.reports]

    @property
    def verdict(self) -> Verdict:
        each = Verdict.worst(report.verdict for report in self.reports)
        return Verdict.worst([Verdict.of(self.message.verdict), each])

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def odd_ones_out(self) -> Sequence[str]:
        return self.message.odd_ones_out

    def require_pass(self) -> "ReplicasReport":
        """Returns the report on PASS, and otherwise raises WeightsWrong or Inconclusive."""
        _require_pass(self)
        return self

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        headline = f"{self.verdict}: {count(len(self.reports), 'replica')}"
        least = max(self.reports, key=lambda report: sum(item.bytes for item in report.unchecked), default=None)
        if least is not None and least.shortfall:
            headline += f"; on {plain(least.engine)}, {least.shortfall}"
        return "\n".join([headline, *(str(report) for report in self.reports if not report.ok)])

    def __repr__(self) -> str:
        return f"<ReplicasReport {self}>"


@dataclass(frozen=True)
class FleetStatus:
    """What is known of the engines. True only when there are some, and each is known to be right."""

    message: fleet_pb2.GetStatusResponse

    @property
    def engines(self) -> Sequence[fleet_pb2.EngineStatus]:
        return self.message.engines

    @property
    def verdict(self) -> Verdict:
        each = Verdict.worst(Verdict.of(engine.verdict) for engine in self.engines)
        return Verdict.worst([Verdict.of(self.message.verdict), each])

    @property
    def ok(self) -> bool:
        return self.verdict is Verdict.PASS

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class Repair:
    """How a repair ended. True only when the engine has passed."""

    message: fleet_pb2.RepairResponse

    @property
    def outcome(self) -> str:
        """NOT_NEEDED, REPAIRED, RESEND or FAILED."""
        known = self.message.outcome and self.message.outcome in fleet_pb2.RepairOutcome.values()
        return fleet_pb2.RepairOutcome.Name(self.message.outcome).removeprefix("REPAIR_OUTCOME_") if known else "FAILED"

    @property
    def ok(self) -> bool:
        return self.outcome in ("NOT_NEEDED", "REPAIRED")

    @property
    def resend(self) -> Sequence[str]:
        """The tensors that only the trainer has. With `resend_all`, send a whole update."""
        return self.message.resend

    @property
    def resend_all(self) -> bool:
        return self.message.resend_all

    def __bool__(self) -> bool:
        return self.ok


def _require_pass(report: Report | ReplicasReport) -> None:
    __tracebackhide__ = True
    if not report.ok:
        raise (WeightsWrong if report.verdict is Verdict.FAIL else Inconclusive)(report)
