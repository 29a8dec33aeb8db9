"""What a check looked at, and whether its pass covers what an earlier check found."""

import hashlib
import re
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, structs

from weighbridge.checker.names import Patterns, is_adapter
from weighbridge.checker.report import Cause
from weighbridge.checker.report.grouping import any_index
from weighbridge.checker.report.report import UNMAPPED
from weighbridge.server.fleet.standing import Weights
from weighbridge.server.incidents.runs import Runs
from weighbridge.v1.report_pb2 import SEVERITY_ERROR, Finding, FindingGroup, Report, Unchecked

MAX_TENSORS = 1000
_UNSEEN_BY_VALUE = frozenset({Cause.STORAGE_MOVED, Cause.ALIAS_BROKEN, Cause.ADDED, Cause.CONFIG_DIFFERS})
"""Right values prove nothing about these."""
_BY_CHOICE = re.compile(rf"skipped|{UNMAPPED}|more, ")
"""The reasons of tensors that another check could have read."""


class Kind(StrEnum):
    """What a check held the weights against."""

    SNAPSHOT = "snapshot"
    SCRUB = "scrub"
    RECEIVED = "received"
    REPLICAS = "replicas"
    CHECKPOINT = "checkpoint"
    MANIFEST = "manifest"
    PUBLISHED = "published"
    LAG = "lag"


TRUTHS = frozenset({Kind.CHECKPOINT, Kind.MANIFEST, Kind.PUBLISHED})
UNCHANGED = frozenset({Kind.SNAPSHOT, Kind.SCRUB})
"""These show only whether the weights have changed, and use the engine's own names."""


class Check(Struct, frozen=True):
    kind: Kind
    began: float
    """No weight was read before this, in seconds since 1970."""
    weights: Weights | None
    identity: str = ""
    """A snapshot's or a baseline's id, a checkpoint's path, a manifest's digest, or a published version."""
    digest: str = ""
    run: str = ""
    peers: frozenset[str] = frozenset()
    skip: frozenset[str] = frozenset()
    expect_changed: frozenset[str] = frozenset()
    lenient: bool = False
    """It accepted differences within rounding."""
    adapters: frozenset[str] = frozenset()
    """The digests of the references that it had for adapters."""
    vouched: bool = False
    """For a scrub: its baseline was verified."""
    by_guard: bool = False
    mended: frozenset[str] = frozenset()
    """The engine's names of the tensors that a repair has just rewritten."""

    @property
    def proves(self) -> bool:
        """Whether a pass shows the weights to be right, and not only unchanged."""
        return self.vouched or self.kind not in UNCHANGED


class Result(NamedTuple):
    report: Report
    check: Check | None = None
    """None if no rank was asked."""


class Fault(Struct):
    """What one kind of check found against one reference, and no pass has covered since."""

    check: Check
    reference: str
    tensors: set[tuple[str, str]]
    """Models and names."""
    cut: bool
    """More were wrong than are listed."""
    by_value: bool
    excused: set[str]
    """What the failed check left out too."""

    @classmethod
    def of(cls, report: Report, check: Check) -> "Fault":
        found = errors_of(report)
        causes = {one.cause for one in found} | {group.cause for group in _error_groups(report)}
        by_value = causes.isdisjoint(_UNSEEN_BY_VALUE)
        tensors, excused = {(one.model, one.tensor) for one in found}, set(map(_digest, report.unchecked))
        return cls(check, report.reference, tensors, is_cut(report), by_value, excused)

    @property
    def key(self) -> tuple[object, ...]:
        """Faults with the same key are one, and the later check stands for both."""
        check = self.check
        if check.kind in (Kind.PUBLISHED, Kind.LAG, Kind.SCRUB, Kind.RECEIVED):
            return check.kind, check.run, check.adapters
        return check.kind, check.identity, check.peers, check.expect_changed, check.adapters

    def absorb(self, later: "Fault", runs: Runs) -> None:
        """Whatever covers the result covers both."""
        old, new = self.check, later.check
        is_older = new.kind in (Kind.PUBLISHED, Kind.LAG) and runs.is_before(new.run, new.identity, old.identity)
        self.reference = self.reference if is_older else later.reference
        self.check = structs.replace(
            new,
            began=max(old.began, new.began),
            identity=old.identity if is_older else new.identity,
            digest=old.digest if is_older else new.digest,
            skip=old.skip & new.skip,
            lenient=old.lenient and new.lenient,
            by_guard=old.by_guard or new.by_guard,
        )
        tensors = self.tensors | later.tensors
        self.cut |= later.cut or len(tensors) > MAX_TENSORS
        self.tensors = self.tensors if len(tensors) > MAX_TENSORS else tensors
        self.by_value &= later.by_value
        self.excused &= later.excused

    def is_covered_by(self, report: Report, check: Check, runs: Runs) -> bool:
        """For a check that passed."""
        if check.began <= self.check.began or check.weights is None:
            return False
        return self._is_answered_by(check, check.weights, runs) and self._was_read_by(report, check)

    def _is_answered_by(self, check: Check, now: Weights, runs: Runs) -> bool:
        """Whether the pass was against the same reference, or one that counts for as much."""
        failed = self.check
        rewritten, restarted = now.rewritten_since(failed.weights), now.restarted_since(failed.weights)
        if failed.kind in (Kind.PUBLISHED, Kind.LAG) and runs.is_before(failed.run, now.version, failed.identity):
            # Weights that pass against the later version's own manifest merely have an outdated name.
            return failed.kind is Kind.PUBLISHED and failed.digest == check.digest
        if failed.kind is Kind.LAG:
            return check.proves and (rewritten or runs.has(failed.run, now.version))
        if self._is_repeated_by(check, runs):
            return True
        if failed.kind in UNCHANGED and restarted:
            return True  # What was changed in memory has gone with the process.
        if not (self.by_value or restarted):
            return False
        if failed.kind in UNCHANGED:
            return self._was_mended(check) or check.kind in (*TRUTHS, Kind.RECEIVED) or (check.vouched and rewritten)
        if failed.kind is Kind.REPLICAS and check.kind is Kind.PUBLISHED:
            return rewritten or runs.latest(check.run) == check.identity  # An odd one out may simply lag.
        if failed.kind is Kind.CHECKPOINT and check.kind is Kind.RECEIVED:
            return rewritten
        if failed.kind is Kind.REPLICAS and check.kind in (Kind.REPLICAS, Kind.RECEIVED):
            return rewritten and check.kind is Kind.REPLICAS
        # Any reference passes some weights, so another one counts only for other weights.
        return check.kind in TRUTHS and rewritten and check.adapters >= failed.adapters - self._moved_on(now)

    def _moved_on(self, now: Weights) -> frozenset[str]:
        """The adapters' references that need not apply any more."""
        then = self.check.weights
        return (
            self.check.adapters
            if then is None or (then.moves, then.processes) != (now.moves, now.processes)
            else frozenset()
        )

    def _is_repeated_by(self, check: Check, runs: Runs) -> bool:
        failed = self.check
        if (check.lenient and not failed.lenient) or check.expect_changed != failed.expect_changed:
            return False
        if not check.adapters >= failed.adapters:
            return False
        if failed.digest and failed.digest == check.digest and check.kind in TRUTHS:
            return True
        if check.kind is not failed.kind:
            return False
        if check.kind is Kind.PUBLISHED:
            later = runs.is_before(check.run, failed.identity, check.identity)
            return check.run == failed.run and (later or check.identity == failed.identity)
        return check.identity == failed.identity and check.peers >= failed.peers

    def _was_mended(self, check: Check) -> bool:
        return bool(check.mended) and not self.cut and {name for _, name in self.tensors} <= check.mended

    def _was_read_by(self, report: Report, check: Check) -> bool:
        """Whether the pass left out none of the wrong tensors."""
        if self.check.kind is Kind.LAG:
            return not check.skip
        skipped = Patterns(check.skip - self.check.skip)
        if any(skipped.match(*tensor) for tensor in self.tensors):
            return False
        left_out = [one for one in report.unchecked if _digest(one) not in self.excused]
        # A snapshot's names are the engine's, and a reference's are the checkpoint's.
        same_names = (check.kind in UNCHANGED) == (self.check.kind in UNCHANGED) and not self.cut
        if not (same_names or self._was_mended(check)) and (skipped or any(map(_is_by_choice, left_out))):
            return False
        wrong = {(model, spelt) for model, name in self.tensors for spelt in (name, any_index(name))}
        adapters = {model for model, _ in self.tensors if is_adapter(model)}
        return not any(
            (one.model, one.tensor) in wrong or one.model in adapters or one.tensor == "*" for one in left_out
        )


def errors_of(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.severity == SEVERITY_ERROR]


def is_cut(report: Report) -> bool:
    """Whether the report has errors that it does not list."""
    return sum(group.count for group in _error_groups(report)) > len(errors_of(report))


def has_unmapped(report: Report) -> bool:
    return any(one.reason.startswith(UNMAPPED) for one in report.unchecked)


def _error_groups(report: Report) -> list[FindingGroup]:
    return [group for group in report.groups if group.severity == SEVERITY_ERROR]


def _is_by_choice(entry: Unchecked) -> bool:
    return _BY_CHOICE.match(entry.reason) is not None


def _digest(entry: Unchecked) -> str:
    return hashlib.blake2b(entry.SerializeToString(), digest_size=8).hexdigest()
