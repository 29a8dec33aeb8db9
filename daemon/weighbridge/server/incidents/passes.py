"""An engine's latest passes. A failure takes longer to judge, so it can come in after the pass that covers it."""

from dataclasses import dataclass

from msgspec import structs

from weighbridge.server.fleet.standing import Standing
from weighbridge.server.incidents.coverage import Check, Fault
from weighbridge.server.incidents.incident import Incident
from weighbridge.server.incidents.runs import Runs
from weighbridge.v1.report_pb2 import Report

_KEPT = 16


@dataclass(slots=True)
class Pass:
    report: Report
    check: Check
    before: Standing
    incident: Incident | None
    """The one that was open when it came in, or that a failure which it covers has opened since."""


class Passes:
    def __init__(self) -> None:
        self._kept: dict[Check, Pass] = {}

    @property
    def incidents(self) -> list[Incident]:
        return [one.incident for one in self._kept.values() if one.incident]

    def add(self, report: Report, check: Check, standing: Standing, incident: Incident | None) -> None:
        """Of those that repeat a check of the same weights, as scrubs do, the first is kept."""
        if (key := structs.replace(check, began=0.0)) not in self._kept:
            self._kept[key] = Pass(report, check, structs.replace(standing), incident)
        if len(self._kept) > _KEPT:
            del self._kept[next(iter(self._kept))]

    def covering(self, fault: Fault, runs: Runs) -> Pass | None:
        """Only one of later weights counts. One of the same weights may have been over before the fault was read."""
        failed = fault.check.weights
        later = (one for one in self._kept.values() if one.check.weights and one.check.weights.follow(failed))
        return next((one for one in later if fault.is_covered_by(one.report, one.check, runs)), None)
