"""Small parts that need no daemon."""

import asyncio
import json
import logging
import time
from types import SimpleNamespace

import pytest

from tests.server.helpers import FAIL, INCONCLUSIVE, PASS
from weighbridge.checker.report import Cause, Finding, Report, Severity, Unchecked
from weighbridge.server import logs
from weighbridge.server.commands.base import Parts
from weighbridge.server.errors import Busy, Refusal
from weighbridge.server.fleet.engine import Engine
from weighbridge.server.fleet.link import Link
from weighbridge.server.fleet.registry import Registry
from weighbridge.server.fleet.selector import Selector
from weighbridge.server.incidents.coverage import Check, Kind, Result
from weighbridge.server.incidents.incidents import Incidents
from weighbridge.server.incidents.runs import Runs
from weighbridge.server.judging.sharing import Memo, Room
from weighbridge.server.judging.wire import MAX_REPORT_BYTES, to_message
from weighbridge.server.paths import AllowedPaths
from weighbridge.server.store import Store
from weighbridge.server.watching.feed import MAX_UNREAD, Feed
from weighbridge.server.wording import name_ranks
from weighbridge.v1 import agent_pb2, report_pb2
from weighbridge.v1 import checker_pb2 as pb

LABELS = {"pool": "rollout", "zone": "a", "canary": ""}


@pytest.mark.parametrize(
    "text, matches",
    [
        ("", True),
        ("pool=rollout", True),
        ("pool == rollout , zone != b", True),
        ("pool=rollout,zone=b", False),
        ("pool=roll", False),
        ("rack!=1", True),
        ("rack=", False),
        ("canary", True),
        ("canary=", True),
        ("!canary", False),
        ("!rack", True),
    ],
)
def test_selector_matches_as_kubernetes_does(text, matches):
    assert Selector(text).matches(LABELS) is matches


@pytest.mark.parametrize("text", [" ", ",", "a=b,", "=b", "a=b=c", "!a=b", "zone in (a)", "a!"])
def test_malformed_selector_is_refused_and_never_matches_everything(text):
    with pytest.raises(Refusal, match="in the selector"):
        Selector(text)


def test_ranks_are_named_in_runs():
    assert [name_ranks(ranks) for ranks in ([1], [1, 0], [7, 0, 1, 2])] == ["rank 1", "ranks 0, 1", "ranks 0-2, 7"]


def test_report_stays_small_when_nothing_in_it_groups():
    names = [f"{'é' * 600}{''.join(chr(97 + int(digit)) for digit in str(number))}" for number in range(1500)]
    findings = [Finding(name, Cause.REENCODED, Severity.NOTE, detail=name) for name in names]
    findings.append(Finding("bad\udc80", Cause.CHANGED, rows=tuple((2 * row, 2 * row + 1) for row in range(5000))))
    report = Report(findings, [Unchecked(name, name, 2) for name in names], names, names, bytes_checked=1)
    message = to_message(report)
    assert message.ByteSize() < MAX_REPORT_BYTES + 10_000
    assert (message.verdict, message.findings[0].cause, message.findings[0].rows[-1].stop) == (FAIL, "changed", 9999)
    assert sum(group.count for group in message.groups) == message.finding_count == len(findings)
    assert sum(entry.bytes for entry in message.unchecked) == 2 * len(names)


def test_message_that_was_held_up_never_makes_a_deadline_later():
    now = time.monotonic()
    link = Link(time.monotonic_ns() - 60 * 10**9)
    assert link.on_agent_clock(now) < (now - 59) * 1e9
    link.heard(time.monotonic_ns())
    link.heard(time.monotonic_ns() - 60 * 10**9)
    assert (now - 30) * 1e9 < link.on_agent_clock(now) <= now * 1e9


def test_command_that_is_withdrawn_in_time_is_never_sent():
    async def main():
        link = Link(0)
        first, second = (link.submit(agent_pb2.Command(restore={}), time.monotonic() + 60) for _ in range(2))
        first.withdraw()
        assert first.result.result().error.code == "CANCELLED"
        assert (await link.next_message()).command.id == second.id

    asyncio.run(main())


def test_daemon_that_was_frozen_does_not_take_a_live_rank_for_a_silent_one(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, monotonic_ns=lambda: 0, time=lambda: clock.now)
    for module in ("engine", "link", "registry"):
        monkeypatch.setattr(f"weighbridge.server.fleet.{module}.time", clock)

    def hello(group):
        return agent_pb2.Hello(engine="policy", group_id=group, process_id=group, world_size=1)

    async def main():
        store = Store(tmp_path, keep_records=1, keep_manifests=1)
        registry = Registry(store, forget_after=600)
        registry.attach(hello("first"), Link(0))
        clock.now += 60
        with pytest.raises(Refusal, match="another engine"):
            registry.attach(hello("second"), Link(0))
        for _ in range(5):
            clock.now += 1
            registry.keep_house()
        registry.attach(hello("second"), Link(0))
        await store.close()

    asyncio.run(main())


def test_slow_reader_of_a_watch_loses_no_alarm_and_holds_little(tmp_path):
    async def main():
        store = Store(tmp_path, keep_records=1000, keep_manifests=1)
        registry, runs, engine = Registry(store, forget_after=600), Runs(store), Engine(agent_pb2.Hello(engine="a"))
        incidents = Incidents(store, registry, runs, None)
        feed, check = Feed(Parts(registry, store, None, runs, incidents, 1), "ci", engine), Check(Kind.SCRUB, 1, None)
        await feed.post(pb.WATCH_TRIGGER_SCRUB, Result(report_pb2.Report(verdict=FAIL, groups=[{}]), check))
        for trigger, verdict, times in (("UPDATE", INCONCLUSIVE, 2 * MAX_UNREAD), ("SCRUB", PASS, 1000)):
            for _ in range(times):
                result = Result(report_pb2.Report(verdict=verdict), check)
                await feed.post(getattr(pb, f"WATCH_TRIGGER_{trigger}"), result)
        feed.end(Refusal(None, "over"))
        read = []
        with pytest.raises(Refusal):
            while True:
                read.append((await feed.next()).report)
        stored = await store.records(engine="", kind="watch", before_id=0, limit=1000)
        await incidents.close()
        await store.close()
        return read, stored

    read, stored = asyncio.run(main())
    assert [report.verdict for report in read] == [FAIL, *[INCONCLUSIVE] * (MAX_UNREAD - 2), PASS]
    assert "slow reader" in read[0].notes[0]
    assert len(stored) == 2 * MAX_UNREAD + 2


def test_shared_work_runs_once_outlives_one_caller_and_stops_with_the_last():
    async def main():
        memo, started, finish = Memo(1), [], asyncio.Event()

        async def work(_):
            started.append(asyncio.current_task())
            await finish.wait()
            return "result"

        leaver, stayer, alone = (asyncio.create_task(memo.get(key, work)) for key in "aab")
        while len(started) < 2:
            await asyncio.sleep(0)
        for caller in (leaver, alone):
            caller.cancel()
        await asyncio.wait([leaver, alone, started[1]])
        finish.set()
        assert (await stayer, await memo.get("a", work)) == ("result", "result")
        assert [task.cancelled() for task in started] == [False, True]

    asyncio.run(main())


def test_room_admits_only_what_fits_and_a_giant_alone():
    async def main():
        room, later = Room(10), time.monotonic() + 60
        async with room.take(6, later), room.take(4, later):
            with pytest.raises(Busy):
                async with room.take(1, time.monotonic() + 0.01):
                    pytest.fail("there was no room")
        async with room.take(1000, later):
            pass

    asyncio.run(main())


def test_hub_id_that_is_also_a_folder_must_be_an_allowed_one(tmp_path, monkeypatch):
    (tmp_path / "org/model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert AllowedPaths().locate("org/other@v1") == "org/other@v1"
    assert AllowedPaths([tmp_path]).locate("org/model") == tmp_path.resolve() / "org/model"
    for source in ("org/model", "org/..", "~", "a/b/c"):
        with pytest.raises(Refusal, match="--allow-path"):
            AllowedPaths().locate(source)


@pytest.mark.parametrize("as_json", [True, False])
def test_name_cannot_forge_a_log_line_or_steer_a_terminal(as_json):
    name = 'a\n{"level": "error"}\x1b[2J\x9b'
    record = logging.makeLogRecord({"msg": "check", "levelname": "INFO", "fields": {"engine": name}})
    line = logs.Formatter(as_json).format(record)
    assert line.isprintable()
    assert not as_json or json.loads(line)["engine"] == name
