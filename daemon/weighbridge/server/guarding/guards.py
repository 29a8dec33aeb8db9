"""The stored guards, and which of them has each engine."""

from collections.abc import Iterable

from grpc import StatusCode

from weighbridge.server import limits
from weighbridge.server.access import Right
from weighbridge.server.commands.base import DEFAULT_NAME
from weighbridge.server.errors import Refusal, invalid
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.fleet.selector import Selector
from weighbridge.server.incidents.runs import MAX_LAG_SECONDS, MAX_LAG_VERSIONS
from weighbridge.server.store import Entry, Store
from weighbridge.v1 import fleet_pb2 as pb

DEFAULT_SHARE = 0.5
RIGHTS_OF = {
    pb.ON_FAIL_ALERT: (),
    pb.ON_FAIL_QUARANTINE: (Right.QUARANTINE,),
    pb.ON_FAIL_REPAIR: (Right.QUARANTINE, Right.RESET),
}


def completed(asked: pb.Guard, caller: str) -> pb.Guard:
    """Checks a guard, and fills in its defaults."""
    if bool(asked.engine) == bool(asked.selector):
        raise invalid("a guard needs either an engine or a selector")
    Selector(asked.selector)
    if asked.on_fail and asked.on_fail not in RIGHTS_OF:
        raise invalid(f"`on_fail` is {asked.on_fail}, which this daemon does not know")
    guard = pb.Guard(
        engine=limits.check_name("the engine's name", asked.engine, required=False),
        selector=asked.selector,
        run=limits.check_name("the run's name", asked.run or DEFAULT_NAME),
        on_fail=asked.on_fail or pb.ON_FAIL_ALERT,
        budget_ms=limits.check_amount("`budget_ms`", asked.budget_ms),
        allow_unmapped=asked.allow_unmapped,
        caller=caller,
    )
    for field, default, most in (
        ("max_lag_versions", MAX_LAG_VERSIONS, float("inf")),
        ("max_lag_seconds", MAX_LAG_SECONDS, float("inf")),
        ("max_quarantined", DEFAULT_SHARE if asked.selector else 1.0, 1.0),
    ):
        value = getattr(asked, field) if asked.HasField(field) else default  # type: ignore[arg-type]
        setattr(guard, field, limits.check_amount(f"`{field}`", value, most))
    return guard


def describe(guard: pb.Guard) -> str:
    action = pb.OnFail.Name(guard.on_fail).removeprefix("ON_FAIL_").lower()
    return f"guard {guard.id} of {guard.engine or guard.selector} (run {guard.run}, on failure: {action})"


class Guards:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._guards: dict[int, tuple[pb.Guard, Selector]] = {}

    @property
    def all(self) -> list[pb.Guard]:
        return [guard for guard, _ in self._guards.values()]

    async def load(self) -> None:
        for guard_id, guard in (await self._store.fleet.guards()).items():
            self._enter(guard_id, guard)

    def of(self, engine: Engine) -> pb.Guard | None:
        """The strongest, so that nobody can switch a guard off by adding a weaker one."""
        labels = engine.labels
        matching = (
            guard
            for guard, selector in self._guards.values()
            if (guard.engine == engine.name if guard.engine else selector.matches(labels))
        )
        return max(matching, key=lambda guard: (guard.on_fail, bool(guard.engine), guard.id), default=None)

    def with_target(self, engine: str, selector: str) -> pb.Guard | None:
        return next((guard for guard in self.all if (guard.engine, guard.selector) == (engine, selector)), None)

    def find(self, request: pb.RemoveGuardRequest) -> pb.Guard:
        if bool(request.id) + bool(request.engine) + bool(request.selector) != 1:
            raise invalid("say which guard: by its id, its engine or its selector")
        by_id = self._guards.get(request.id, (None,))[0]
        if guard := by_id or self.with_target(request.engine, request.selector):
            return guard
        raise Refusal(StatusCode.NOT_FOUND, f"there is no such guard ({_listed(self.all)})")

    async def add(self, guard: pb.Guard) -> None:
        if self.with_target(guard.engine, guard.selector) is None:
            limits.check_count("guards", len(self._guards) + 1, limits.MAX_GUARDS)
        guard_id = await self._store.fleet.add_guard(guard)
        if replaced := self.with_target(guard.engine, guard.selector):
            del self._guards[replaced.id]
        self._enter(guard_id, guard)

    async def remove(self, guard: pb.Guard) -> None:
        await self._store.fleet.remove_guard(guard.id)
        self._guards.pop(guard.id, None)

    async def audit(self, verb: str, guard: pb.Guard, caller: str) -> None:
        await self._store.add(Entry("guard", guard.engine, caller, f"{verb} {describe(guard)}"))

    def _enter(self, guard_id: int, guard: pb.Guard) -> None:
        guard.id = guard_id
        self._guards[guard_id] = guard, Selector(guard.selector)


def _listed(guards: Iterable[pb.Guard]) -> str:
    names = [f"{guard.id} of {guard.engine or guard.selector}" for guard in guards]
    return f"there are: {', '.join(names)}" if names else "there is none"
