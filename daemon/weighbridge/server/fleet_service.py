"""FleetService: guards, status, incidents, quarantine and repair."""

import asyncio
from contextlib import suppress

from grpc import StatusCode
from grpc.aio import ServicerContext

from weighbridge.server import limits
from weighbridge.server.access import Right
from weighbridge.server.commands.base import Parts
from weighbridge.server.errors import Refusal, invalid
from weighbridge.server.gate import current_caller
from weighbridge.server.guarding import guards, quarantine, status
from weighbridge.server.guarding.quarantine import Holder
from weighbridge.server.guarding.supervisor import Supervisor
from weighbridge.v1 import fleet_pb2 as pb

_DEFAULT_PAGE = 50
_MAX_REASON_LENGTH = 1000
_NAMES_IN_A_WARNING = 3


class FleetService:
    """What changes anything is shielded: a caller who leaves must not stop it between the store and the ranks."""

    def __init__(self, parts: Parts, supervisor: Supervisor) -> None:
        self._parts, self._supervisor = parts, supervisor
        self._guards, self._quarantines = supervisor.guards, supervisor.quarantines

    async def AddGuard(self, request: pb.AddGuardRequest, context: ServicerContext) -> pb.AddGuardResponse:
        guard = guards.completed(request.guard, current_caller().name)
        for own in (guard, self._guards.with_target(guard.engine, guard.selector)):
            _require_rights_of(own)
        await asyncio.shield(self._change_guard("added", guard))
        return pb.AddGuardResponse(guard=self._at_work(guard))

    async def ListGuards(self, request: pb.ListGuardsRequest, context: ServicerContext) -> pb.ListGuardsResponse:
        return pb.ListGuardsResponse(guards=map(self._at_work, self._guards.all))

    async def RemoveGuard(self, request: pb.RemoveGuardRequest, context: ServicerContext) -> pb.RemoveGuardResponse:
        guard = self._guards.find(request)
        _require_rights_of(guard)
        response = pb.RemoveGuardResponse(guard=self._at_work(guard))
        await asyncio.shield(self._change_guard("removed", guard))
        return response

    async def GetStatus(self, request: pb.GetStatusRequest, context: ServicerContext) -> pb.GetStatusResponse:
        return status.of_fleet(self._parts, self._supervisor, request.selector)

    async def ListIncidents(
        self, request: pb.ListIncidentsRequest, context: ServicerContext
    ) -> pb.ListIncidentsResponse:
        limits.check_name("the engine's name", request.engine, required=False)
        for field in ("limit", "before_id", "id"):
            limits.check_amount(f"`{field}`", getattr(request, field))
        if request.id:
            return pb.ListIncidentsResponse(incidents=[await self._whole_incident(request)])
        limit = min(request.limit or _DEFAULT_PAGE, limits.MAX_INCIDENT_PAGE)
        filters = {"engine": request.engine, "only_open": request.open, "before_id": request.before_id}
        found = {one.id: one for one in await self._parts.store.fleet.incidents(**filters, limit=limit)}  # type: ignore[arg-type]
        # The store may be behind, if its disk is full.
        for incident in self._parts.incidents.in_memory:
            message = incident.message
            found.pop(message.id, None)
            is_older = not request.before_id or message.id < request.before_id
            if request.engine in ("", message.engine) and is_older and (message.open or not request.open):
                found[message.id] = message
        return pb.ListIncidentsResponse(incidents=[found[key] for key in sorted(found, reverse=True)[:limit]])

    async def DismissIncident(
        self, request: pb.DismissIncidentRequest, context: ServicerContext
    ) -> pb.DismissIncidentResponse:
        reason = limits.check_name("the reason", request.reason.strip(), max_length=_MAX_REASON_LENGTH)
        incidents, caller = self._parts.incidents, current_caller()
        incident = next((one for one in incidents.open.values() if one.message.id == request.id), None)
        if incident is None:
            raise Refusal(StatusCode.NOT_FOUND, f"no open incident has the id {request.id}")
        name = incident.message.engine
        if self._quarantines.holder(name) in (Holder.GUARD, Holder.REPAIR):
            caller.require(Right.QUARANTINE, "Dismissing the incident of an engine in quarantine")
        await incidents.collect(incident)
        if incident.message.open:
            await asyncio.shield(incidents.end(incident, "dismissed", caller.name, reason))
        if engine := self._parts.registry.engines.get(name):
            await asyncio.shield(self._quarantines.end_if_mended(engine))
        return pb.DismissIncidentResponse(incident=incident.message)

    async def Quarantine(self, request: pb.QuarantineRequest, context: ServicerContext) -> pb.QuarantineResponse:
        engine = self._parts.registry.get(request.engine)
        reason = limits.check_name("the reason", request.reason, max_length=_MAX_REASON_LENGTH, required=False)
        quarantine.require_consent(engine)
        await asyncio.shield(self._quarantines.begin(engine, Holder.OPERATOR, current_caller().name, reason))
        return pb.QuarantineResponse(engine=engine.name)

    async def Release(self, request: pb.ReleaseRequest, context: ServicerContext) -> pb.ReleaseResponse:
        engine = self._parts.registry.get(request.engine)
        was_held = engine.name in self._quarantines
        unconfirmed = await asyncio.shield(self._quarantines.end(engine, current_caller().name, "", overrules=was_held))
        incident = self._parts.incidents.open.get(engine.name)
        return pb.ReleaseResponse(
            engine=engine.name,
            was_quarantined=was_held,
            incident_id=incident.message.id if incident else 0,
            unconfirmed_ranks=unconfirmed,
        )

    async def Repair(self, request: pb.RepairRequest, context: ServicerContext) -> pb.RepairResponse:
        engine, caller = self._parts.registry.get(request.engine), current_caller()
        guard = self._supervisor.guard_of(engine.name)
        response = await asyncio.shield(self._supervisor.repairs.start(engine, request, caller.name, guard))
        mended = response.outcome == pb.REPAIR_OUTCOME_REPAIRED
        if mended and response.quarantined and Right.QUARANTINE in caller.rights:
            await asyncio.shield(self._quarantines.end(engine, caller.name, "it is repaired"))
            response.quarantined = False
        return response

    async def _change_guard(self, verb: str, guard: pb.Guard) -> None:
        caller = current_caller().name
        await (self._guards.add(guard) if verb == "added" else self._guards.remove(guard))
        self._supervisor.assign_all()
        with suppress(Refusal):
            await self._guards.audit(verb, guard, caller)

    async def _whole_incident(self, request: pb.ListIncidentsRequest) -> pb.Incident:
        whole = pb.Incident()
        if incident := next((one for one in self._parts.incidents.in_memory if one.message.id == request.id), None):
            await self._parts.incidents.collect(incident)
            whole.CopyFrom(incident.message)
            whole.request_ids.extend(incident.request_ids)
        elif row := await self._parts.store.fleet.incident(request.id):
            whole.CopyFrom(row.incident)
            whole.request_ids.extend(row.request_ids or ())
        if not whole.id or request.engine not in ("", whole.engine) or (request.open and not whole.open):
            raise Refusal(StatusCode.NOT_FOUND, f"there is no such incident with the id {request.id}")
        if request.before_id:
            raise invalid("`id` names one incident, so it takes no `before_id`")
        return whole

    def _at_work(self, stored: pb.Guard) -> pb.Guard:
        guard, engines = pb.Guard(), self._supervisor.engines_of(stored)
        guard.CopyFrom(stored)
        guard.engines.extend(engine.name for engine in engines)
        if not engines:
            guard.warnings.append("it has no engine yet: none that is attached matches, or another guard has them")
        lacking = {
            "quarantine (WEIGHBRIDGE_ALLOW_QUARANTINE=1)": (pb.ON_FAIL_QUARANTINE, "allow_quarantine"),
            "repair (WEIGHBRIDGE_ALLOW_RESET=1)": (pb.ON_FAIL_REPAIR, "allow_reset"),
        }
        for what, (action, consent) in lacking.items():
            names = [one.name for one in engines if not all(getattr(s.hello, consent) for s in one.slots.values())]
            if names and guard.on_fail >= action:
                more = f" and {len(names) - _NAMES_IN_A_WARNING} more" if len(names) > _NAMES_IN_A_WARNING else ""
                guard.warnings.append(f"no consent to {what} from {', '.join(names[:_NAMES_IN_A_WARNING])}{more}")
        _, most, attached = self._supervisor.room_of(stored)
        if guard.on_fail > pb.ON_FAIL_ALERT and attached and not most:
            guard.warnings.append(f"it may quarantine none of its {attached} engines; raise `max_quarantined`")
        return guard


def _require_rights_of(guard: pb.Guard | None) -> None:
    for right in guards.RIGHTS_OF[guard.on_fail] if guard else ():
        current_caller().require(right, "A guard that may quarantine or repair")
