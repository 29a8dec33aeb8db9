"""Exit statuses, and the status and message that each kind of exception ends a command with."""

import os
import signal
import sys
import traceback
from enum import IntEnum

from weighbridge.cli.json_output import print_error
from weighbridge.cli.terminal import complain
from weighbridge.client.errors import DeadlineExceeded, Unauthenticated, Unreachable, WeighbridgeError


class Status(IntEnum):
    PASS = 0
    FAIL = 1
    USAGE = 2
    INCONCLUSIVE = 3


class CliError(Exception):
    """Ends the command with a message and no traceback."""

    def __init__(self, message: str, status: int = Status.USAGE) -> None:
        super().__init__(message)
        self.status = status


class Interrupted(BaseException):
    """A signal asked the command to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"interrupted by {signal.Signals(signal_number).name}")
        self.signal_number = signal_number


# The caller can mend these by asking differently. Any other error leaves the question open.
_USAGE_CODES = frozenset(
    {
        "INVALID_ARGUMENT",
        "NOT_FOUND",
        "ALREADY_EXISTS",
        "FAILED_PRECONDITION",
        "PERMISSION_DENIED",
        "UNAUTHENTICATED",
        "RESOURCE_EXHAUSTED",
        "OUT_OF_RANGE",
    }
)


def status_of_code(code: str) -> Status:
    return Status.USAGE if code in _USAGE_CODES else Status.INCONCLUSIVE


def worst(statuses: list[int]) -> int:
    """Wrong weights outrank everything else, and having no result is no success."""
    if Status.FAIL in statuses:
        return Status.FAIL
    return max(statuses, default=Status.INCONCLUSIVE)


def explain(error: BaseException) -> tuple[int, str]:
    """The exit status and the message. The status is never 0 or 1 by accident, because those are verdicts."""
    if isinstance(error, CliError):
        return error.status, str(error)
    if isinstance(error, WeighbridgeError):
        return status_of_code(error.code), error.message
    if isinstance(error, KeyboardInterrupt):
        error = Interrupted(signal.SIGINT)
    if isinstance(error, Interrupted):
        return 128 + error.signal_number, str(error)
    if isinstance(error, OSError) and error.filename:
        return Status.USAGE, f"{error.filename}: {error.strerror}"
    if isinstance(error, UnicodeEncodeError):
        return Status.USAGE, f"{error.object!r} is not valid UTF-8"
    # An error of the checker's can only have been raised if its module is loaded.
    checker_errors = sys.modules.get("weighbridge.checker.errors")
    if checker_errors and isinstance(error, checker_errors.CheckerError):
        return Status.USAGE, str(error)
    message = f"internal error: {type(error).__name__}: {error}\nSet WEIGHBRIDGE_DEBUG=1 for a traceback."
    return Status.INCONCLUSIVE, message


def code_of(error: BaseException) -> str:
    """The name of a gRPC status code, also for an error that no call raised."""
    if isinstance(error, WeighbridgeError):
        return error.code
    if isinstance(error, KeyboardInterrupt | Interrupted):
        return "CANCELLED"
    return "INVALID_ARGUMENT" if explain(error)[0] == Status.USAGE else "UNKNOWN"


def _hint(error: BaseException) -> str:
    """The way out, in the command line's terms, which the client's own message cannot use."""
    if isinstance(error, Unreachable) and "nothing is listening" in error.message:
        return "Start one with `weighbridge serve`, or set --address or WEIGHBRIDGE_ADDRESS."
    if isinstance(error, Unauthenticated):
        return "Give a token with --token-file, WEIGHBRIDGE_TOKEN_FILE or WEIGHBRIDGE_TOKEN."
    return "Allow more time with --timeout." if isinstance(error, DeadlineExceeded) else ""


def report_error(error: BaseException, *, printed: bool = False) -> int:
    """Prints an exception's message, and returns its exit status. `printed`: the JSON has it already."""
    status, message = explain(error)
    if os.environ.get("WEIGHBRIDGE_DEBUG"):
        traceback.print_exception(error)
    complain(f"{message}\n{_hint(error)}")
    if not printed:
        print_error(code_of(error), message)
    return status
