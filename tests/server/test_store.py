import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.server.helpers import FAIL, PASS
from weighbridge.server.errors import Refusal, SetupError
from weighbridge.server.store import Entry, ResetRow, ResetState, Store, StoredManifest, StoredRank, StoredSnapshot
from weighbridge.server.store.database import FILE_NAME
from weighbridge.v1.agent_pb2 import Hello
from weighbridge.v1.report_pb2 import Report

SAMPLES = Path(__file__).parent / "samples"


def on_store(folder, work, keep=3):
    async def main():
        store = Store(folder, keep_records=keep, keep_manifests=keep)
        try:
            return await work(store)
        finally:
            await store.close()

    return asyncio.run(main())


def check(verdict, engine="policy"):
    return Entry("compare", engine, "ci", "a check", Report(verdict=verdict, engine=engine, bytes_checked=64))


def reset(request_id, engine="policy"):
    return ResetRow(engine, request_id, "ci", "default", "s", True, False, ["p"], [0])


async def everything(store, **filters):
    return await store.records(**{"engine": "", "kind": "", "before_id": 0, "limit": 1000} | filters)


def test_passes_push_out_neither_failures_nor_resets(tmp_path):
    async def work(store):
        await store.add(check(FAIL))
        await store.begin_reset(reset("r"))
        await asyncio.gather(*(store.add(check(PASS)) for _ in range(50)))
        return await everything(store)

    assert [record.id for record in on_store(tmp_path, work)] == [52, 51, 50, 2, 1]


def test_retention_keeps_a_reset_that_has_no_outcome_yet(tmp_path):
    async def work(store):
        await store.begin_reset(reset("open", engine="frozen"))
        for number in range(5):
            await store.begin_reset(reset(str(number)))
        assert [await store.reset("policy", number) is not None for number in "01234"] == [False, False, *[True] * 3]
        # A later reset of an engine closes its earlier intents.
        assert {row.request_id for row in await store.pending_resets()} == {"open", "4"}

    on_store(tmp_path, work)


def test_each_run_keeps_its_latest_manifests(tmp_path):
    async def work(store):
        for run, version in [("other", "1"), *(("run", str(number)) for number in range(8, 13))]:
            manifest = StoredManifest(version, version, b"body")
            await store.add_manifest(Entry("manifest", "", "ci", ""), run, manifest, replace=False)
        return await store.versions("run"), await store.versions("other")

    assert on_store(tmp_path, work) == (["12", "11", "10"], ["1"])


def test_retention_frees_the_fingerprints_of_forgotten_engines_only(tmp_path):
    async def work(store):
        await store.save_rank(StoredRank(Hello(engine="known"), 0))
        for engine in ("known", "forgotten", "a", "b", "c"):
            await store.add_snapshot(Entry("snapshot", engine, "ci", ""), "default", StoredSnapshot("s", ["p"]), [b"f"])
        return [await store.document(record_id, 0) for record_id in (1, 2, 3)]

    assert on_store(tmp_path, work) == [b"f", None, b"f"]


def test_refused_write_takes_no_other_write_of_its_batch_with_it(tmp_path):
    async def work(store):
        entry = Entry("manifest", "", "ci", "")
        writes = [store.add_manifest(entry, "run", StoredManifest("1", digest, b""), replace=False) for digest in "ab"]
        outcomes = await asyncio.gather(*writes, store.add(check(PASS)), return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [type(None), Refusal, int]
        assert [record.kind for record in await everything(store)] == ["compare", "manifest"]

    on_store(tmp_path, work)


def test_names_are_data_and_pages_do_not_overlap(tmp_path):
    names = ["'; DROP TABLE records; --", "%", '" OR 1=1', "é"]

    async def work(store):
        for name in names * 2:
            await store.add(check(PASS, name))
        for number, name in enumerate(names, 1):
            (newer,) = await everything(store, engine=name, limit=1)
            (older,) = await everything(store, engine=name, before_id=newer.id)
            assert (newer.id, older.id, older.engine) == (number + 4, number, name)

    on_store(tmp_path, work, keep=100)


@pytest.mark.parametrize("content, words", [("text", "not a database"), ("foreign", "another program's")])
def test_file_that_is_no_store_is_refused_and_left_alone(tmp_path, content, words):
    path = tmp_path / FILE_NAME
    if content == "text":
        path.write_text("notes " * 100)
    else:
        with closing(sqlite3.connect(path)) as db:
            db.execute("CREATE TABLE theirs (x)")
    before = path.read_bytes()
    with pytest.raises(SetupError, match=words):
        on_store(tmp_path, everything)
    assert path.read_bytes() == before


def test_store_of_version_1_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as db:
        db.executescript((SAMPLES / "store-1.sql").read_text())

    async def work(store):
        assert [record.kind for record in await everything(store)] == ["manifest", "reset", "compare", "snapshot"]
        assert (await store.record(2)).report == Report(verdict=FAIL, engine="policy", bytes_checked=64, record_id=2)
        assert await store.snapshots("policy") == {"default": StoredSnapshot("s", ["p"])}
        assert (await store.reset("policy", "r")).state is ResetState.PENDING
        assert await store.manifest("run", "1") == StoredManifest("1", "digest", b"body")
        assert await store.ranks() == [StoredRank(Hello(engine="policy", world_size=1), 2)]
        assert await store.latest_checks("policy") == (2, None)
        assert await store.add(check(PASS)) == 5

    on_store(tmp_path, work)
