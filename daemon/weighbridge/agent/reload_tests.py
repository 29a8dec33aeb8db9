"""Follows each reset to its compare. If a command of ours wrote the weights in between, a match proves no reload."""

from dataclasses import dataclass

from weighbridge.checker.report import Report, Verdict


@dataclass
class _Test:
    request_id: str
    intruder: str = ""
    """The latest command that wrote to the weights after the reset."""
    undone: bool = False
    """That command restored this very snapshot, which is how a reload test is given up."""
    passed: bool = False


class ReloadTests:
    def __init__(self) -> None:
        self._tests: dict[str, _Test] = {}

    def reset(self, snapshot: str, request_id: str) -> None:
        self._intrude(f"a reset against snapshot {snapshot}", undoes=None)
        self._tests[snapshot] = _Test(request_id)

    def restored(self, snapshot: str) -> None:
        self._intrude(f"a restore of snapshot {snapshot}", undoes=snapshot)

    def repaired(self) -> None:
        self._intrude("a repair", undoes=None)

    def forget(self, snapshot: str) -> None:
        self._tests.pop(snapshot, None)

    def qualify(self, report: Report, snapshot: str, after_reset: str) -> None:
        """`after_reset` is the request id of the reset whose reload the compare is meant to prove, if any."""
        test = self._tests.get(snapshot)
        if after_reset and (test is None or test.request_id != after_reset):
            report.inconclusive_reasons.append(
                f"request {after_reset} is not the latest reset against snapshot {snapshot}, so this proves no reload"
            )
        elif test is None:
            return
        elif not test.intruder:
            test.passed |= report.verdict is not Verdict.FAIL and not report.inconclusive_reasons
        elif test.undone and not after_reset:
            report.notes.append(f"{test.intruder} undid the reset, so this compare says nothing about a reload")
        else:
            report.inconclusive_reasons.append(
                f"{test.intruder} wrote to the weights after the reset, so this proves no reload: begin the test again"
            )

    def _intrude(self, command: str, undoes: str | None) -> None:
        for snapshot, test in self._tests.items():
            # A test that has ended, well or by its own restore, is not disturbed by what follows.
            if not (test.passed or test.undone):
                test.intruder, test.undone = command, snapshot == undoes
