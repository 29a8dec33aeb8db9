"""A rank that holds poison never passes, whatever the verify leaves out and whatever its replicas hold."""

from weighbridge.checker.model.walk.search import LiveTensor
from weighbridge.checker.report import Cause
from weighbridge.checker.verify.surveying.result import Survey, finding_on


def note_poison(result: Survey, left: list[LiveTensor], *, among_replicas: bool) -> None:
    if not left:
        return
    result.poisoned = True
    more = f" and {len(left) - 1} more hold" if len(left) > 1 else " holds"
    result.report.inconclusive_reasons.append(
        f"{left[0].name}{more} poison from a reset: reload or restore the weights"
    )
    if among_replicas:  # Against a reference, the difference itself is the finding.
        result.report.findings += [
            finding_on(entry.name, Cause.NEVER_WRITTEN, "it still holds poison from a reset", entry.model)
            for entry in left
            if not entry.excluded
        ]
