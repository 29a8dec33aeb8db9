"""Stores that real daemons wrote, by `scripts/make_store_sample.py`, under today's daemon."""

import asyncio
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.fleet.helpers import WRONG
from tests.server.helpers import FAIL, Api
from tests.support.daemon import Daemon
from weighbridge.server.store import schema
from weighbridge.server.store.database import Database
from weighbridge.v1.checker_pb2 import ListHistoryResponse
from weighbridge.v1.fleet_pb2 import Incident

SAMPLES = sorted((Path(__file__).parents[1] / "server/samples").glob("store-*-*.sql"))


def write_store(sample, folder):
    folder.mkdir()
    with closing(sqlite3.connect(folder / "weighbridge.db")) as db:
        db.executescript(sample.read_text())
    return folder / "weighbridge.db"


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], set(db.iterdump())


def unasked(rows):
    """Without `requests_missing`: a daemon asks at once for an open incident's requests, and nobody answers."""

    def cleared(found):
        incident = Incident.FromString(bytes.fromhex(found[2]))
        incident.ClearField("requests_missing")
        return found[1] + incident.SerializeToString().hex()

    return {re.sub(r"""^(INSERT INTO "incidents" VALUES\(\d+,'\w+',1,X')(\w+)""", cleared, row) for row in rows}


def test_each_version_has_a_sample():
    assert {int(sample.name.split("-")[1]) for sample in SAMPLES} == set(range(1, schema.VERSION + 1))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.stem)
def test_opening_a_store_keeps_every_row(sample, tmp_path):
    path = write_store(sample, tmp_path / "state")
    _, before = dump(path)

    async def open_and_close():
        await Database(path.parent).close()

    asyncio.run(open_and_close())
    version, after = dump(path)
    assert (version, before - after) == (schema.VERSION, set())


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.stem)
def test_a_store_opens_whole_and_its_failing_engine_still_fails(sample, allowed, fleet_on, tmp_path):
    path = write_store(sample, tmp_path / "state")
    _, before = dump(path)
    told = ListHistoryResponse.FromString(sample.with_suffix(".binpb").read_bytes()).records
    with Daemon(allowed, "--state-dir", path.parent, "--no-hub") as daemon, Api(daemon.address) as api:
        version, after = dump(path)
        assert (version, unasked(before) - unasked(after)) == (schema.VERSION, set())
        for record in told:
            rank = 0 if record.document else None
            assert api.ListHistory(id=record.id, document_of_rank=rank).records[0] == record

        fleet = fleet_on(daemon)
        fleet.name = "wrong"
        (incident,) = fleet.client.list_incidents(open=True)
        assert (incident.engine, incident.findings[0].tensor, fleet.status().verdict) == ("wrong", WRONG, FAIL)
        fleet.start(version="2")
        assert api.Verify(engine="wrong", published={"run": "grpo"}).report.record_id > told[0].id
        fleet.until_right()


def test_a_migration_that_fails_leaves_the_store_as_it_was(tmp_path):
    path = write_store(SAMPLES[0], tmp_path / "state")
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE quarantines (x)")  # In the way of the migration's last statement.
    before = dump(path)
    with pytest.raises(Exception, match="quarantines"):
        Database(path.parent)
    assert dump(path) == before
