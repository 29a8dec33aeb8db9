"""The history, and the snapshots, manifests, resets and ranks that must outlive the daemon's process."""

import asyncio
import dataclasses
import json
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from grpc import StatusCode

from weighbridge.server import defaults
from weighbridge.server.errors import Refusal, shorten
from weighbridge.server.store.database import Database
from weighbridge.server.store.fleet import FleetTables
from weighbridge.server.store.rows import Entry, ResetRow, ResetState, StoredManifest, StoredRank, StoredSnapshot
from weighbridge.v1.agent_pb2 import Hello
from weighbridge.v1.checker_pb2 import Record
from weighbridge.v1.report_pb2 import VERDICT_FAIL, VERDICT_PASS, VERDICT_UNSPECIFIED

_MAX_SUMMARY_BYTES = 1000
_RECORD_COLUMNS = "id, time_ns, kind, engine, caller, summary, verdict"


class Store:
    def __init__(
        self,
        folder: Path,
        *,
        keep_records: int,
        keep_manifests: int,
        keep_runs: int = defaults.KEEP_RUNS,
        keep_incidents: int = defaults.KEEP_INCIDENTS,
    ) -> None:
        self._db = Database(folder)
        self.fleet = FleetTables(self._db, keep_incidents)
        self._keep_runs = keep_runs
        self._keep_records = keep_records
        self._keep_manifests = keep_manifests

    @property
    def failed_writes(self) -> int:
        return self._db.failed_writes

    async def close(self) -> None:
        await self._db.close()

    # History

    async def add(self, entry: Entry) -> int:
        return await self._db.write(lambda db: self._insert(db, entry))

    async def records(self, *, engine: str, kind: str, before_id: int, limit: int) -> list[Record]:
        filters = {"engine = ?": engine, "kind = ?": kind, "id < ?": before_id}
        used = {clause: value for clause, value in filters.items() if value}
        sql = f"SELECT {_RECORD_COLUMNS} FROM records WHERE {' AND '.join(used) or 1} ORDER BY id DESC LIMIT ?"
        return [_record(row) for row in await self._db.select(sql, *used.values(), limit)]

    async def record(self, record_id: int) -> Record | None:
        for *row, report in await self._db.select(
            f"SELECT {_RECORD_COLUMNS}, report FROM records WHERE id = ?", record_id
        ):
            record = _record(row)
            if report is not None:
                record.report.ParseFromString(zlib.decompress(report))
                record.report.record_id = record_id
            return record
        return None

    async def document(self, record_id: int, rank: int) -> bytes | None:
        rows = await self._db.select(
            "SELECT document FROM fingerprints WHERE record_id = ? AND rank = ? "
            "UNION ALL SELECT document FROM manifests WHERE record_id = ?",
            *(record_id, rank, record_id),
        )
        return rows[0][0] if rows else None

    async def latest_checks(self, engine: str) -> tuple[int | None, float | None]:
        """Returns the id of the engine's latest failure if no pass has followed it, and its latest pass's time."""
        sql = "SELECT id, time_ns FROM records WHERE engine = ? AND verdict = ? AND id > ? ORDER BY id DESC LIMIT 1"
        passes = await self._db.select(sql, engine, VERDICT_PASS, 0)
        failures = await self._db.select(sql, engine, VERDICT_FAIL, passes[0][0] if passes else 0)
        return failures[0][0] if failures else None, passes[0][1] / 1e9 if passes else None

    # Snapshots

    async def add_snapshot(self, entry: Entry, name: str, snapshot: StoredSnapshot, documents: Sequence[bytes]) -> int:
        def work(db: Connection) -> int:
            record_id = self._insert(db, entry)
            db.execute("DELETE FROM snapshots WHERE engine = ? AND name = ?", (entry.engine, name))
            row = (record_id, entry.engine, name, snapshot.id, json.dumps(snapshot.processes))
            db.execute("INSERT INTO snapshots VALUES (?, ?, ?, ?, ?)", row)
            rows = ((record_id, rank, document) for rank, document in enumerate(documents))
            db.executemany("INSERT INTO fingerprints VALUES (?, ?, ?)", rows)
            return record_id

        return await self._db.write(work)

    async def drop_snapshot(self, entry: Entry, name: str) -> int:
        def work(db: Connection) -> int:
            db.execute("DELETE FROM snapshots WHERE engine = ? AND name = ?", (entry.engine, name))
            return self._insert(db, entry)

        return await self._db.write(work)

    async def snapshots(self, engine: str) -> dict[str, StoredSnapshot]:
        rows = await self._db.select("SELECT name, id, processes FROM snapshots WHERE engine = ?", engine)
        return {name: StoredSnapshot(snapshot_id, json.loads(processes)) for name, snapshot_id, processes in rows}

    # Manifests

    async def add_manifest(self, entry: Entry, run: str, manifest: StoredManifest, *, replace: bool) -> None:
        def work(db: Connection) -> None:
            key = (run, manifest.version)
            stored = db.execute("SELECT digest FROM manifests WHERE run = ? AND version = ?", key).fetchone()
            if stored and stored[0] == manifest.digest:
                return
            if stored and not replace:
                message = f"run {run} already has another manifest for version {manifest.version}; set `replace`"
                raise Refusal(StatusCode.ALREADY_EXISTS, message)
            row = (self._insert(db, entry), *key, manifest.digest, manifest.document)
            db.execute("DELETE FROM manifests WHERE run = ? AND version = ?", key)
            db.execute("INSERT INTO manifests VALUES (?, ?, ?, ?, ?)", row)
            db.execute("INSERT INTO publications VALUES (?, ?)", (row[0], time.time_ns()))
            db.execute(
                "DELETE FROM manifests WHERE record_id IN "
                "(SELECT record_id FROM manifests WHERE run = ? ORDER BY record_id DESC LIMIT -1 OFFSET ?)",
                (run, self._keep_manifests),
            )
            db.execute(
                "DELETE FROM manifests WHERE run NOT IN (SELECT run FROM guards) AND run IN "
                "(SELECT run FROM manifests GROUP BY run ORDER BY max(record_id) DESC LIMIT -1 OFFSET ?)",
                (self._keep_runs,),
            )

        await self._db.write(work)

    async def manifest_digest(self, run: str, version: str) -> str | None:
        rows = await self._db.select("SELECT digest FROM manifests WHERE run = ? AND version = ?", run, version)
        return rows[0][0] if rows else None

    async def manifest(self, run: str, version: str) -> StoredManifest | None:
        sql = "SELECT version, digest, document FROM manifests WHERE run = ? AND version = ?"
        rows = await self._db.select(sql, run, version)
        return StoredManifest(*rows[0]) if rows else None

    async def versions(self, run: str) -> list[str]:
        """The latest published comes first."""
        rows = await self._db.select("SELECT version FROM manifests WHERE run = ? ORDER BY record_id DESC", run)
        return [version for (version,) in rows]

    async def publications(self, run: str | None) -> tuple[set[str], dict[str, list[tuple[str, float]]]]:
        """The names of all runs, and for one or for each: its versions and their times in seconds, oldest first."""
        names = {name for (name,) in await self._db.select("SELECT DISTINCT run FROM manifests")}
        sql = (
            "SELECT run, version, time_ns FROM manifests JOIN publications USING (record_id) WHERE run = ifnull(?, run)"
        )
        published: dict[str, list[tuple[str, float]]] = {}
        for name, version, time_ns in await self._db.select(f"{sql} ORDER BY record_id", run):
            published.setdefault(name, []).append((version, time_ns / 1e9))
        return names | published.keys(), published

    # Resets

    async def begin_reset(self, reset: ResetRow) -> None:
        """Stores the intent, and sets `reset.record_id`."""
        entry = Entry("reset", reset.engine, reset.caller, reset.summary)
        details = json.dumps(dataclasses.asdict(reset))

        def work(db: Connection) -> int:
            # An intent whose outcome could not be written must not be taken up again over this newer reset.
            db.execute("UPDATE resets SET state = 'aborted' WHERE engine = ? AND state = 'pending'", (reset.engine,))
            record_id = self._insert(db, entry)
            row = (record_id, reset.engine, reset.request_id, ResetState.PENDING.value, details)
            db.execute("INSERT INTO resets VALUES (?, ?, ?, ?, ?)", row)
            return record_id

        reset.record_id = await self._db.write(work)

    async def update_reset(self, reset: ResetRow, *also: Entry) -> None:
        row = (reset.state.value, json.dumps(dataclasses.asdict(reset)), reset.record_id)
        summary = shorten(reset.summary, _MAX_SUMMARY_BYTES)

        def work(db: Connection) -> None:
            db.execute("UPDATE resets SET state = ?, details = ? WHERE record_id = ?", row)
            db.execute("UPDATE records SET summary = ? WHERE id = ?", (summary, reset.record_id))
            for entry in also:
                self._insert(db, entry)

        await self._db.write(work)

    async def reset(self, engine: str, request_id: str) -> ResetRow | None:
        found = await self._resets("engine = ? AND request_id = ? ORDER BY record_id DESC LIMIT 1", engine, request_id)
        return found[0] if found else None

    async def pending_resets(self) -> list[ResetRow]:
        return await self._resets("state = 'pending'")

    async def _resets(self, where: str, *values: str) -> list[ResetRow]:
        rows = await self._db.select(f"SELECT record_id, state, details FROM resets WHERE {where}", *values)
        return [
            ResetRow(**json.loads(details) | {"record_id": record_id, "state": ResetState(state)})
            for record_id, state, details in rows
        ]

    # Ranks

    def save_rank(self, rank: StoredRank, *, alone: bool = False) -> "asyncio.Future[None]":
        """With `alone`, the rank begins a new engine under an old name, whose other ranks are forgotten."""
        row = (rank.hello.engine, rank.hello.rank, rank.restarts, rank.hello.SerializeToString())

        def work(db: Connection) -> None:
            if alone:
                db.execute("DELETE FROM ranks WHERE engine = ?", row[:1])
            db.execute("INSERT OR REPLACE INTO ranks VALUES (?, ?, ?, ?)", row)

        return self._db.write(work)

    def forget_engine(self, engine: str) -> "asyncio.Future[None]":
        """The engine's records, snapshots and incidents stay: it may come back."""

        def work(db: Connection) -> None:
            for table in ("ranks", "standings", "quarantines"):
                db.execute(f"DELETE FROM {table} WHERE engine = ?", (engine,))

        return self._db.write(work)

    async def ranks(self) -> list[StoredRank]:
        rows = await self._db.select("SELECT hello, restarts FROM ranks")
        return [StoredRank(Hello.FromString(hello), restarts) for hello, restarts in rows]

    def _insert(self, db: Connection, entry: Entry) -> int:
        verdict = entry.report.verdict if entry.report else VERDICT_UNSPECIFIED
        report = zlib.compress(entry.report.SerializeToString(), 1) if entry.report else None
        shelf = f"{entry.kind}, failed" if verdict == VERDICT_FAIL else entry.kind
        (ordinal,) = db.execute("SELECT 1 + ifnull(max(ordinal), 0) FROM records WHERE shelf = ?", (shelf,)).fetchone()
        summary = shorten(entry.summary, _MAX_SUMMARY_BYTES)
        row = (shelf, ordinal, time.time_ns(), entry.kind, entry.engine, entry.caller, summary, verdict, report)
        record_id = db.execute("INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
        if ordinal > self._keep_records:
            self._prune(db, shelf, ordinal - self._keep_records)
        assert record_id is not None
        return record_id

    @staticmethod
    def _prune(db: Connection, shelf: str, last_ordinal: int) -> None:
        db.execute(
            "DELETE FROM records WHERE shelf = ? AND ordinal <= ? "
            "AND id NOT IN (SELECT record_id FROM resets WHERE state = 'pending')",
            (shelf, last_ordinal),
        )
        if shelf == "snapshot":
            db.execute(
                "DELETE FROM snapshots WHERE record_id NOT IN (SELECT id FROM records WHERE id = snapshots.record_id) "
                "AND engine NOT IN (SELECT engine FROM ranks)"
            )


def _record(row: Sequence[Any]) -> Record:
    record_id, time_ns, kind, engine, caller, summary, verdict = row
    record = Record(id=record_id, kind=kind, engine=engine, caller=caller, summary=summary, verdict=verdict)
    record.time.FromNanoseconds(time_ns)
    return record
