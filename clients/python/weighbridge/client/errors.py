"""The client's errors: one class for each gRPC status that the daemon uses, and a few for verdicts."""

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from weighbridge.client.reports import ReplicasReport, Report

# How the daemon says that a command ran, and only its record is lost. The first release wrote the same words.
UNSTORED_RESTORE = "the weights ARE restored, but that is not stored: "
UNSTORED_REPORT = "cannot store the report: "
ITS_VERDICT = ". Its verdict was "


class WeighbridgeError(Exception):
    """A call failed. `code` is the gRPC status code's name, and `message` names the cause."""

    default_code: ClassVar[str] = "UNKNOWN"

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.default_code


class InvalidArgument(WeighbridgeError):
    """The request, a file that it names, or a connection setting is malformed."""

    default_code = "INVALID_ARGUMENT"


class NotFound(WeighbridgeError):
    """There is no such engine, snapshot, manifest, record or file."""

    default_code = "NOT_FOUND"


class AlreadyExists(WeighbridgeError):
    """Another manifest is stored under that weight version."""

    default_code = "ALREADY_EXISTS"


class FailedPrecondition(WeighbridgeError):
    """The engine is not in a state that allows the command."""

    default_code = "FAILED_PRECONDITION"


class PermissionDenied(WeighbridgeError):
    """The caller lacks the right, the engine has not consented, or the path is not allowed."""

    default_code = "PERMISSION_DENIED"


class Unauthenticated(WeighbridgeError):
    """The token is missing or unknown."""

    default_code = "UNAUTHENTICATED"


class ResourceExhausted(WeighbridgeError):
    """A limit was passed, or there is no room for values or records."""

    default_code = "RESOURCE_EXHAUSTED"


class Unavailable(WeighbridgeError):
    """A rank is not connected or did not answer, or the daemon is stopping."""

    default_code = "UNAVAILABLE"


class Unreachable(Unavailable):
    """No connection to the daemon could be made, or it broke."""


class DeadlineExceeded(WeighbridgeError):
    """The deadline passed. A command that had not started by then never runs."""

    default_code = "DEADLINE_EXCEEDED"


class Aborted(WeighbridgeError):
    """A reset reached only some ranks. The message says what became of them."""

    default_code = "ABORTED"


class Cancelled(WeighbridgeError):
    """The call was cancelled."""

    default_code = "CANCELLED"


class CheckFailed(AssertionError):
    """A check that had to pass did not. Test runners show it as a failure, not as an error."""

    def __init__(self, report: "Report | ReplicasReport") -> None:
        super().__init__(report)
        self.report = report


class WeightsWrong(CheckFailed):
    """The verdict was FAIL."""


class Inconclusive(CheckFailed):
    """The verdict was neither PASS nor FAIL."""


class RestoreFailed(WeighbridgeError):
    """A reload check could not put the weights back, so the engine must not serve. The snapshot is kept."""

    def __init__(self, engine: str, snapshot: str, reason: str) -> None:
        super().__init__(
            f"{engine!r} was not restored, and must not serve: {reason}. "
            f"Reload its weights, or restore the snapshot {snapshot!r}."
        )
        self.engine = engine
        self.snapshot = snapshot
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        return type(self), (self.engine, self.snapshot, self.reason)


_BY_CODE = {
    kind.default_code: kind
    for kind in (
        InvalidArgument,
        NotFound,
        AlreadyExists,
        FailedPrecondition,
        PermissionDenied,
        Unauthenticated,
        ResourceExhausted,
        Unavailable,
        DeadlineExceeded,
        Aborted,
        Cancelled,
    )
}


def error_for(code: str, message: str) -> WeighbridgeError:
    """The typed error for a status code's name, such as that of a `run` event's `error`."""
    return _BY_CODE.get(code, WeighbridgeError)(message, code)
