"""The pool of workers, on real processes, and the limits on judging in a real daemon."""

import asyncio
import os
import pickle
import signal
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from grpc import StatusCode

from tests.server.checkpoints import manifest_of, write_checkpoint
from tests.server.helpers import PASS, Api, refused
from tests.support.daemon import Daemon
from weighbridge.server.errors import Refusal
from weighbridge.server.workers.pool import Pool
from weighbridge.server.workers.process import WorkerLost
from weighbridge.server.workers.settings import PoolSettings

pytestmark = pytest.mark.slow

JOBS = "tests.server.worker_jobs:"
SETTINGS = PoolSettings(
    name="testing",
    workers=1,
    waiting=2,
    silent_seconds=60,
    memory_bytes=256 << 20,
    idle_seconds=60,
    time_option="--time",
    memory_option="--memory",
    crash_code=StatusCode.UNAVAILABLE,
    environment={"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])},
)


def with_pool(scenario, **changes):
    async def main():
        pool = Pool(replace(SETTINGS, **changes))
        try:
            async with asyncio.timeout(120):
                return await scenario(pool)
        finally:
            await pool.close()

    return asyncio.run(main())


async def ended(pid):
    while psutil.pid_exists(pid):
        await asyncio.sleep(0.02)


async def blocked(pool, gate):
    """Starts a job that lasts until the file `gate` exists. Returns its task and its process's id."""
    started = asyncio.get_running_loop().create_future()
    task = asyncio.create_task(pool.run(JOBS + "wait_for", gate, on_event=started.set_result))
    return task, await started


def test_one_worker_serves_job_after_job_whatever_they_print_or_raise(caplog):
    async def scenario(pool):
        first = await pool.run(JOBS + "pid")
        for job, code, words in [
            ("refuse", StatusCode.NOT_FOUND, "no such thing"),
            ("divide", StatusCode.INTERNAL, "ZeroDivisionError"),
            ("exhaust", StatusCode.RESOURCE_EXHAUSTED, "out of memory"),
        ]:
            with pytest.raises(Refusal, match=words) as caught:
                await pool.run(JOBS + job)
            assert caught.value.code is code
        assert await pool.run(JOBS + "pid") == first != os.getpid()
        return first

    assert not psutil.pid_exists(with_pool(scenario))
    [record] = caplog.records
    assert "return 1 / 0" in record.fields["traceback"]


def test_the_time_limit_ends_a_silent_job_and_spares_one_that_makes_progress():
    async def scenario(pool):
        began = time.monotonic()
        worker = await pool.run(JOBS + "tick", 35, 0.1)
        assert time.monotonic() - began > 3
        with pytest.raises(WorkerLost, match=r"testing worker .* 3 s \(--time\)") as caught:
            await pool.run(JOBS + "tick", 1, 600)
        assert caught.value.code is StatusCode.RESOURCE_EXHAUSTED
        assert not psutil.pid_exists(worker)
        assert await pool.run(JOBS + "pid") != worker

    with_pool(scenario, silent_seconds=3)


def test_the_memory_limit_ends_a_job_and_the_job_behind_it_runs():
    async def scenario(pool):
        worker = await pool.run(JOBS + "keep", 16, 0.3)
        greedy, behind = await asyncio.gather(
            pool.run(JOBS + "keep", 300, 600), pool.run(JOBS + "pid"), return_exceptions=True
        )
        assert greedy.code is StatusCode.RESOURCE_EXHAUSTED
        assert "0.25 GiB of memory (--memory)" in greedy.message
        assert psutil.pid_exists(behind) and not psutil.pid_exists(worker)

    with_pool(scenario)


def test_memory_that_short_jobs_leave_behind_costs_a_worker_and_no_job():
    async def scenario(pool):
        return {await pool.run(JOBS + "keep", 2, 0.02) for _ in range(80)}

    assert len(with_pool(scenario)) > 1


@pytest.mark.parametrize("code", [StatusCode.UNAVAILABLE, StatusCode.INTERNAL])
def test_a_crash_fails_its_own_job_and_an_idle_workers_death_fails_none(code):
    async def scenario(pool):
        with pytest.raises(WorkerLost, match=r"crashed \(signal 9") as caught:
            await pool.run(JOBS + "crash")
        assert caught.value.code is code
        idle = await pool.run(JOBS + "pid")
        os.kill(idle, signal.SIGKILL)
        await ended(idle)
        await asyncio.sleep(0.2)
        assert await pool.run(JOBS + "pid") != idle

    with_pool(scenario, crash_code=code)


def test_a_cancelled_job_keeps_its_worker_only_if_it_ends_soon(tmp_path):
    async def scenario(pool):
        task, worker = await blocked(pool, tmp_path / "soon")
        task.cancel()
        await asyncio.wait([task])
        (tmp_path / "soon").touch()
        task, same = await blocked(pool, tmp_path / "never")
        assert same == worker
        task.cancel()
        await ended(worker)

    with_pool(scenario)


def test_the_queue_is_bounded_and_a_job_cancelled_in_it_never_runs(tmp_path):
    async def scenario(pool):
        running, worker = await blocked(pool, tmp_path / "gate")
        withdrawn = asyncio.create_task(pool.run("os:mkdir", tmp_path / "ran"))
        waiting = asyncio.create_task(pool.run(JOBS + "pid"))
        await asyncio.sleep(0.05)
        with pytest.raises(Refusal, match="2 jobs already wait") as caught:
            await pool.run(JOBS + "pid")
        assert caught.value.code is StatusCode.RESOURCE_EXHAUSTED
        withdrawn.cancel()
        await asyncio.wait([withdrawn])
        (tmp_path / "gate").touch()
        assert await running == await waiting == worker

    with_pool(scenario)
    assert not (tmp_path / "ran").exists()


def test_a_slow_reader_of_a_stream_holds_no_worker():
    async def scenario(pool):
        events = pool.stream(JOBS + "tick", 5, 0)
        worker = await anext(events)
        assert await pool.run(JOBS + "pid") == worker
        assert [event async for event in events] == [worker] * 4

    with_pool(scenario)


def test_an_idle_worker_ends():
    async def scenario(pool):
        worker = await pool.run(JOBS + "pid")
        assert psutil.pid_exists(worker)
        await ended(worker)

    with_pool(scenario, idle_seconds=0.5)


def test_a_job_outlives_sigterm_and_ends_with_its_pool(tmp_path):
    async def scenario(pool):
        task, worker = await blocked(pool, tmp_path / "never")
        os.kill(worker, signal.SIGTERM)
        os.kill(worker, signal.SIGINT)
        await asyncio.sleep(0.3)
        assert not task.done()
        await pool.close()
        assert not psutil.pid_exists(worker)
        for call in (task, pool.run(JOBS + "pid")):
            with pytest.raises(Refusal, match="stopping"):
                await call

    with_pool(scenario)


def test_a_worker_gets_its_niceness_and_no_token(monkeypatch):
    monkeypatch.setenv("WEIGHBRIDGE_TOKEN", "secret")
    monkeypatch.setenv("HF_HOME", "kept")
    environment, niceness = with_pool(lambda pool: pool.run(JOBS + "surroundings"), niceness=3)
    assert ("WEIGHBRIDGE_TOKEN" in environment, environment["HF_HOME"]) == (False, "kept")
    assert niceness == min(19, os.nice(0) + 3)


def test_a_workers_reply_runs_nothing_in_the_daemon(tmp_path):
    with pytest.raises(pickle.UnpicklingError, match="plain data"):
        with_pool(lambda pool: pool.run(JOBS + "reply_with_a_call", str(tmp_path / "made")))
    assert not (tmp_path / "made").exists()


def test_judging_past_the_memory_limit_is_refused_by_name_and_compares_go_on(tmp_path, start_ranks):
    with Daemon(tmp_path, "--judge-memory-gib", "0.01") as daemon, Api(daemon.address) as api:
        (rank,) = start_ranks(daemon.address, "policy")
        api.Snapshot(engine="policy")
        with refused("RESOURCE_EXHAUSTED", "0.01 GiB of memory (--judge-memory-gib)"):
            api.Verify(engine="policy", checkpoint=write_checkpoint(rank, tmp_path / "model", seed=0))
        assert api.compare("policy").verdict == PASS


def test_a_stuck_judge_is_replaced_at_the_time_limit(tmp_path, start_ranks):
    with Daemon(tmp_path, "--judge-timeout", "8") as daemon, Api(daemon.address) as api:
        (rank,) = start_ranks(daemon.address, "policy")
        manifest = manifest_of(rank, tmp_path, seed=0)
        assert api.Verify(engine="policy", manifest=manifest).report.verdict == PASS
        (judge,) = psutil.Process(daemon.pid).children()
        judge.suspend()
        with refused("RESOURCE_EXHAUSTED", "8 s (--judge-timeout)"):
            # With the same options, the first verdict would serve again.
            api.Verify(engine="policy", manifest=manifest, allow_unmapped=True)
        assert not judge.is_running()
        assert api.Verify(engine="policy", manifest=manifest).report.verdict == PASS


def test_a_checkpoint_from_the_hub_is_fetched_apart_from_reading_and_judging(tmp_path, start_ranks):
    repository, commit = tmp_path / "hub" / "models--Some--Model", "0" * 40
    offline = {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
    with Daemon(tmp_path, env=offline) as daemon, Api(daemon.address) as api:
        (rank,) = start_ranks(daemon.address, "policy")
        write_checkpoint(rank, repository / "snapshots" / commit, seed=0)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
        assert api.Verify(engine="policy", checkpoint="Some/Model").report.verdict == PASS
        pools = {worker.cmdline()[-1] for worker in psutil.Process(daemon.pid).children()}
        assert pools == {"downloading", "reading", "judging"}
