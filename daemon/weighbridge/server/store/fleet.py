"""The store's guards, incidents, quarantines and standings, and the webhook's backlog."""

import asyncio
import json
import zlib
from dataclasses import dataclass
from sqlite3 import Connection

from weighbridge.server.store.database import Database
from weighbridge.v1.fleet_pb2 import Guard, Incident

MAX_BACKLOG = 10_000


@dataclass(frozen=True, slots=True)
class IncidentRow:
    incident: Incident
    """Without its request ids."""
    state: bytes
    request_ids: list[str] | None = None
    """None: as they are stored."""


class FleetTables:
    """A write takes its place in the queue when it is called, so writes keep their order, awaited or not."""

    def __init__(self, db: Database, keep_incidents: int) -> None:
        self._db, self._keep_incidents = db, keep_incidents

    # Guards

    def add_guard(self, guard: Guard) -> "asyncio.Future[int]":
        row = (guard.engine, guard.selector, guard.run, guard.SerializeToString())
        return self._db.write(
            lambda db: db.execute("INSERT OR REPLACE INTO guards VALUES (NULL, ?, ?, ?, ?)", row).lastrowid or 0
        )

    def remove_guard(self, guard_id: int) -> "asyncio.Future[None]":
        return self._db.execute("DELETE FROM guards WHERE id = ?", guard_id)

    async def guards(self) -> dict[int, Guard]:
        rows = await self._db.select("SELECT id, guard FROM guards ORDER BY id")
        return {guard_id: Guard.FromString(guard) for guard_id, guard in rows}

    # Incidents

    def save_incident(self, row: IncidentRow, notices: list[bytes]) -> "asyncio.Future[None]":
        """`notices` join the webhook's backlog in the same transaction."""
        incident, ids = row.incident, None if row.request_ids is None else list(row.request_ids)
        values = (incident.id, incident.engine, incident.open, incident.SerializeToString(), row.state)

        def work(db: Connection) -> None:
            db.execute(
                "INSERT INTO incidents VALUES (?, ?, ?, ?, ?, NULL) ON CONFLICT (id) DO UPDATE "
                "SET open = excluded.open, incident = excluded.incident, state = excluded.state",
                values,
            )
            if ids is not None:
                packed = zlib.compress(json.dumps(ids).encode(), 1)
                db.execute("UPDATE incidents SET request_ids = ? WHERE id = ?", (packed, values[0]))
            db.execute(
                "DELETE FROM incidents WHERE id <= ? AND id != ? "
                "AND NOT (open AND engine IN (SELECT engine FROM ranks))",
                (values[0] - self._keep_incidents, values[0]),
            )
            for notice in notices:
                last = db.execute("INSERT INTO notices VALUES (NULL, ?)", (notice,)).lastrowid or 0
                db.execute("DELETE FROM notices WHERE id <= ?", (last - MAX_BACKLOG,))

        return self._db.write(work)

    async def incidents(self, *, engine: str, only_open: bool, before_id: int, limit: int) -> list[Incident]:
        filters = {"engine = ?": engine, "open = ?": only_open, "id < ?": before_id}
        used = {clause: value for clause, value in filters.items() if value}
        sql = f"SELECT incident FROM incidents WHERE {' AND '.join(used) or 1} ORDER BY id DESC LIMIT ?"
        return [Incident.FromString(incident) for (incident,) in await self._db.select(sql, *used.values(), limit)]

    async def incident(self, incident_id: int) -> IncidentRow | None:
        return next(iter(await self._whole("id = ?", incident_id)), None)

    async def open_incidents(self) -> list[IncidentRow]:
        return await self._whole("open ORDER BY id")

    async def last_incident_id(self) -> int:
        return int((await self._db.select("SELECT ifnull(max(id), 0) FROM incidents"))[0][0])

    async def _whole(self, where: str, *values: object) -> list[IncidentRow]:
        rows = await self._db.select(f"SELECT incident, state, request_ids FROM incidents WHERE {where}", *values)
        return [
            IncidentRow(Incident.FromString(incident), state, json.loads(zlib.decompress(ids)) if ids else [])
            for incident, state, ids in rows
        ]

    # The webhook's backlog

    async def oldest_notice(self) -> tuple[int, bytes, int] | None:
        """Its id, its body, and how many there are."""
        rows = await self._db.select("SELECT id, body, (SELECT count(*) FROM notices) FROM notices ORDER BY id LIMIT 1")
        return rows[0] if rows else None

    def drop_notice(self, notice_id: int) -> "asyncio.Future[None]":
        return self._db.execute("DELETE FROM notices WHERE id = ?", notice_id)

    # By engine, for as long as it is listed

    def save_standing(self, engine: str, standing: bytes) -> "asyncio.Future[None]":
        return self._db.execute("INSERT OR REPLACE INTO standings VALUES (?, ?)", engine, standing)

    async def standings(self) -> dict[str, bytes]:
        return dict(await self._db.select("SELECT engine, standing FROM standings"))

    def save_quarantine(self, engine: str, quarantine: bytes) -> "asyncio.Future[None]":
        return self._db.execute("INSERT OR REPLACE INTO quarantines VALUES (?, ?)", engine, quarantine)

    async def quarantines(self) -> dict[str, bytes]:
        return dict(await self._db.select("SELECT engine, quarantine FROM quarantines"))
