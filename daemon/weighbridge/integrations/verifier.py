"""Publishes a sync's manifest, verifies every engine against it, and decides whether the run goes on."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from weighbridge.checker.errors import BadInput
from weighbridge.checker.verify import Manifest
from weighbridge.client import Client, Verdict
from weighbridge.client.errors import WeighbridgeError
from weighbridge.integrations.errors import SetupError, SyncFailed
from weighbridge.integrations.settings import Settings, require_daemon
from weighbridge.trainer.shards import is_disagreement
from weighbridge.v1.checker_pb2 import RANK_STATE_DISCONNECTED, Engine

MAX_AT_ONCE = 16
MAX_REPORTS_SHOWN = 3

Filter = Callable[[Engine], bool]

log = logging.getLogger("weighbridge.sync")


@dataclass
class Outcome:
    """Of one sync. It is plain data, since the rank that verifies hands it to the others."""

    version: str
    verdicts: list[Verdict]
    """One for each engine."""
    complaints: list[str] = field(default_factory=list)
    bytes_checked: int = 0
    manifest_seconds: float = 0.0
    verify_seconds: float = 0.0

    @property
    def verdict(self) -> Verdict:
        return Verdict.worst(self.verdicts)

    @property
    def metrics(self) -> dict[str, float]:
        figures = {
            "pass": self.verdict is Verdict.PASS,
            "engines": len(self.verdicts),
            "engines_failed": self.verdicts.count(Verdict.FAIL),
            "engines_inconclusive": self.verdicts.count(Verdict.INCONCLUSIVE),
            "bytes_checked": self.bytes_checked,
            "manifest_seconds": self.manifest_seconds,
            "verify_seconds": self.verify_seconds,
        }
        return {f"weighbridge/{name}": float(value) for name, value in figures.items()}

    def __str__(self) -> str:
        passed = f"{self.verdicts.count(Verdict.PASS)} of {len(self.verdicts)} engines passed"
        cost = f"{self.manifest_seconds:.2f} s for the manifest, {self.verify_seconds:.2f} s to verify"
        more = len(self.complaints) - MAX_REPORTS_SHOWN
        lines = [f"Weighbridge: {self.verdict} for weight version {self.version}: {passed} ({cost})"]
        return "\n".join(lines + self.complaints[:MAX_REPORTS_SHOWN] + [f"and {more} more"] * (more > 0))

    def enforce(self, settings: Settings, *, quiet: bool = False) -> None:
        """Logs it, and raises if the run is to stop. Ranks that only heard of it are `quiet`."""
        if not quiet:
            log.log(logging.INFO if self.verdict else logging.WARNING, "%s", self)
        action = settings.on_fail if self.verdict is Verdict.FAIL else settings.on_inconclusive
        if not self.verdict and action == "stop":
            raise SyncFailed(str(self))


class Verifier:
    """One process of a job has one. `model` is the path that the policy's engines were started from, if it is known."""

    def __init__(self, settings: Settings, model: str = "") -> None:
        require_daemon()
        self._settings, self._model = settings, model
        self._client = Client()
        self._has_seen_engines = False

    def check(self, manifest: Manifest | BadInput, version: str, expected: int, belongs: Filter = bool) -> Outcome:
        """`expected` engines serve the policy. An error in place of the manifest says why there is none."""
        began = time.perf_counter()
        outcome = Outcome(version, [])
        try:
            if isinstance(manifest, BadInput):
                outcome.complaints.append(f"the trainer has no manifest to offer: {manifest}")
                outcome.verdicts = [Verdict.FAIL if is_disagreement(manifest) else Verdict.INCONCLUSIVE] * expected
            else:
                # A resumed run comes to the same versions again, with other weights.
                self._client.publish_manifest(manifest, version, run=self._settings.run, replace=True)
                self._verify(outcome, self._engines(version, expected, belongs), expected)
        except WeighbridgeError as error:
            if not self._has_seen_engines:
                raise SetupError(f"Weighbridge cannot use its daemon: {error}") from None
            outcome.verdicts, outcome.complaints = [Verdict.INCONCLUSIVE] * expected, [f"the daemon failed: {error}"]
        outcome.verify_seconds = time.perf_counter() - began
        return outcome

    def _verify(self, outcome: Outcome, engines: Sequence[str], expected: int) -> None:
        own = self._settings

        def verify(name: str) -> tuple[Verdict, str, int]:
            try:
                report = self._client.verify(
                    name, run=own.run, weight_version=outcome.version, allow_unmapped=own.allow_unmapped, skip=own.skip
                )
            except WeighbridgeError as error:
                return Verdict.INCONCLUSIVE, f"INCONCLUSIVE: {name}: {error}", 0
            first = next(iter(report.findings), None)
            detail = [f"first: {first.tensor}: {first.detail}"] if first else []
            return report.verdict, "\n  ".join([str(report), *detail, *report.notes]), report.bytes_checked

        with ThreadPoolExecutor(MAX_AT_ONCE) as pool:
            results = sorted(pool.map(verify, engines), key=lambda result: result[0] is not Verdict.FAIL)
        outcome.verdicts = [verdict for verdict, _, _ in results] + [Verdict.INCONCLUSIVE] * (expected - len(results))
        outcome.complaints = [text for verdict, text, _ in results if not verdict]
        outcome.bytes_checked = sum(size for _, _, size in results)
        if len(engines) < expected:
            outcome.complaints.insert(0, f"only {len(engines)} of the job's {expected} engines are attached")
        elif len(engines) > expected and outcome.complaints:
            hint = "if some do not serve the policy, leave them out with WEIGHBRIDGE_SELECTOR"
            outcome.complaints.insert(0, f"{len(engines)} engines were found for the job's {expected}: {hint}")

    def _engines(self, version: str, expected: int, belongs: Filter) -> list[str]:
        deadline = time.monotonic() + self._settings.attach_seconds
        while len(found := self._attached(version, expected, belongs)) < expected and time.monotonic() < deadline:
            time.sleep(0.2)
        if len(found) < expected and not self._has_seen_engines:
            selector = f" with the labels {self._settings.selector}" if self._settings.selector else ""
            raise SetupError(
                f"{len(found)} of the job's {expected} engines attached to {self._client.address}{selector} within "
                f"{self._settings.attach_seconds:g} s. Each needs Weighbridge installed, WEIGHBRIDGE_ADDRESS in its "
                "own environment (Ray's actors do not inherit a shell's), and a WEIGHBRIDGE_ENGINE of its own or none"
            )
        self._has_seen_engines = True
        return [engine.name for engine in found]

    def _attached(self, version: str, expected: int, belongs: Filter) -> list[Engine]:
        listed = self._client.list_engines(self._settings.selector)
        found = [one for one in listed if belongs(one) and _is_whole(one)]
        # A job may also run frozen models, such as a reward model. If it cannot tell them apart, it verifies them all.
        if same_model := [one for one in found if one.model == self._model]:
            found = same_model
        updated = [one for one in found if one.weight_version == version]
        return updated if len(updated) == expected and all(map(_is_policy_or_unversioned(updated), found)) else found


def _is_whole(engine: Engine) -> bool:
    return sum(rank.state != RANK_STATE_DISCONNECTED for rank in engine.ranks) == engine.world_size


def _is_policy_or_unversioned(updated: list[Engine]) -> Filter:
    """An engine with an earlier version has missed the update, and must not be taken for a frozen one."""
    return lambda engine: engine in updated or engine.weight_version in ("", "default")
