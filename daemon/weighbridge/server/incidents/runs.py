"""The order of each run's published versions, and how far an engine is behind."""

import time
from typing import NamedTuple

from weighbridge.server.fleet.engine import Engine
from weighbridge.server.store import Store
from weighbridge.v1.checker_pb2 import RANK_STATE_READY

LATEST = "latest"
MAX_LAG_VERSIONS = 1
MAX_LAG_SECONDS = 600.0
_GRACE_SECONDS = 1.0
"""News of an update may arrive just after the next manifest does."""


class Lag(NamedTuple):
    versions: int | None
    """None for an engine that has never held a version of the run."""
    seconds: float
    missed: list[tuple[str, float]]
    """The later versions, each with the time from which the engine could have had it."""

    def overdue(self, max_versions: int, max_seconds: float) -> str | None:
        """The version that the engine must reach to be within these limits, if it is beyond them."""
        now, due = time.time(), -1
        if self.versions is not None:
            due = sum(now - since > _GRACE_SECONDS for _, since in self.missed) - max_versions - 1
        due = max(due, sum(now - since > max_seconds for _, since in self.missed) - 1)
        return self.missed[due][0] if due >= 0 else None

    def describe(self, version: str, run: str) -> str:
        held, latest = f"version {version}" if version else "no version", self.missed[-1][0]
        behind = "none of its versions" if self.versions is None else f"{self.versions} behind"
        return f"it reports {held}, and run {run} is at {latest} ({behind}, for {self.seconds:.0f} s)"


class Runs:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._published: dict[str, list[tuple[str, float]]] = {}
        self._places: dict[str, dict[str, int]] = {}

    async def load(self, run: str | None = None) -> None:
        """Reads all runs, or the one that has changed."""
        names, published = await self._store.publications(run)
        places = {name: {version: at for at, (version, _) in enumerate(own)} for name, own in published.items()}
        self._published = {name: own for name, own in (self._published | published).items() if name in names}
        self._places = {name: own for name, own in (self._places | places).items() if name in names}

    def latest(self, run: str) -> str:
        return self._published[run][-1][0] if run in self._published else ""

    def has(self, run: str, version: str) -> bool:
        return version in self._places.get(run, ())

    def is_before(self, run: str, version: str, other: str) -> bool:
        """False unless the run has both."""
        places = self._places.get(run, {})
        return version in places and other in places and places[version] < places[other]

    def lag(self, engine: Engine, run: str, *, belongs: bool) -> Lag | None:
        """None if nothing can be told. `belongs`: it is known to follow the run, whatever version it reports."""
        published, slots = self._published.get(run), engine.connected.values()
        if not published or not slots:
            return None
        if (at := self._places[run].get(engine.weight_version)) is not None:
            missed, counted = published[at + 1 :], True
        elif not belongs or not engine.at_rest:
            return None
        else:
            # A manifest may come just after its update, so the first one since then may be the engine's own.
            missed = [one for one in published if one[1] > engine.updated_at][1:]
            if not (counted := bool(missed) or any(slot.status.update_count for slot in slots)):
                missed = published[-1:] if published[-1][1] > engine.updated_at else published[:1] + published[1:][-1:]
        now = time.time()
        awake = engine.awake_at if all(slot.status.state == RANK_STATE_READY for slot in slots) else now
        missed = [(version, max(since, awake)) for version, since in missed]
        return Lag(len(missed) if counted else None, max(0.0, now - missed[0][1]) if missed else 0.0, missed)
