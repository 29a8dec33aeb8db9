"""Checks on a serving engine. With a limit this small they pause wherever they can, so nothing is timed."""

import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.checker.quantisers import block_fp8, holder, normal
from tests.support.toy_engine import toy_model
from weighbridge.agent import attach
from weighbridge.agent.pacing.task import Task
from weighbridge.checker.pauses import pause_point
from weighbridge.client import WeighbridgeError

pytestmark = pytest.mark.slow


class Served:
    """A program that serves a request, and whose every step the test takes."""

    def __init__(self, agent, pool):
        self.agent, self._pool = agent, pool

    def begin(self, call, slices=1):
        """Returns once the check has had that many slices."""
        answer = self._pool.submit(call)
        self.until(lambda: self.agent._rank.is_checking or answer.done())
        for _ in range(slices):
            self.step()
        assert self.agent._rank.is_checking
        return answer

    def step(self):
        time.sleep(0.0005)
        return self.agent.poll()

    def until(self, condition, each=lambda: None):
        deadline, steps = time.monotonic() + 120, 0
        while not condition():
            assert time.monotonic() < deadline
            each()
            self.step()
            steps += self.agent._rank.is_checking
        return steps

    def finish(self, answer, each=lambda: None):
        self.slices = self.until(answer.done, each)
        return answer.result()

    def run(self, call):
        return self.finish(self._pool.submit(call))

    def until_walked(self):
        """The check now holds the tensors."""
        self.until(lambda: (running := self.agent._rank._slices._running) and running[1].guards)


@pytest.fixture
def served(daemon, name):
    agents = []

    def start(model, max_pause_ms=1e-6, **options):
        agent = attach(model, name, daemon.address, max_pause_ms=max_pause_ms, **options)
        agent.wait_until_attached(60)
        agents.append((agent, agent.busy()))
        agents[-1][1].__enter__()
        return Served(agent, pool)

    with ThreadPoolExecutor(2) as pool:
        yield start
        for agent, _ in agents:
            agent.close()


def saved(model, folder):
    folder.mkdir(exist_ok=True)
    save_file({key: one.clone() for key, one in model.state_dict().items()}, folder / "model.safetensors")
    return str(folder)


def last(model):
    return list(model.named_parameters())[-1]


def test_each_check_takes_many_slices_and_gives_its_usual_verdict(served, client, name, tmp_path):
    model = toy_model()
    engine, checkpoint = served(model), saved(model, tmp_path)
    engine.run(lambda: client.snapshot(name, values=True))
    assert engine.slices > 5
    checks = lambda: client.compare(name), lambda: client.verify(name, checkpoint=checkpoint)
    for check in checks:
        assert engine.run(check).verdict == "PASS"
        assert engine.slices > 5
    last(model)[1].data.view(-1)[0] += 1
    for check in checks:
        assert [finding.tensor for finding in engine.run(check).findings] == [last(model)[0]]


def test_with_no_limit_a_check_never_pauses(served, client, name):
    engine = served(toy_model(), max_pause_ms=0)
    engine.run(lambda: client.snapshot(name))
    assert engine.slices == 0


def test_a_program_that_seldom_polls_gets_the_whole_check_in_one_call(daemon, client, name):
    with attach(toy_model(), name, daemon.address, max_pause_ms=1e-6) as agent, ThreadPoolExecutor() as pool:
        agent.wait_until_attached(60)
        answer = pool.submit(client.snapshot, name)
        assert agent.poll(timeout=60) == 1
        answer.result()


@pytest.mark.parametrize("slices", [1, 10, 25])
def test_an_update_in_the_middle_restarts_a_snapshot(served, client, name, slices):
    model = toy_model()
    engine = served(model)
    answer = engine.begin(lambda: client.snapshot(name), slices)
    with engine.agent.updating("2"):
        for parameter, new in zip(model.parameters(), toy_model(1).parameters(), strict=True):
            parameter.data.copy_(new)
    engine.finish(answer)

    report = engine.run(lambda: client.compare(name))
    assert (report.verdict, report.weight_version) == ("PASS", "2")


def test_a_fault_that_an_update_puts_behind_the_check_is_found(served, client, name):
    model = toy_model()
    engine = served(model)
    engine.run(lambda: client.snapshot(name))
    engine.run(lambda: client.compare(name))
    engine.run(lambda: client.compare(name))
    answer = engine.begin(lambda: client.compare(name), engine.slices - 3)
    with engine.agent.updating():
        next(model.parameters()).data.view(-1)[0] += 1

    assert engine.finish(answer).verdict == "FAIL"


def test_updates_that_never_let_a_check_end_make_it_inconclusive(served, client, name):
    engine = served(toy_model())
    engine.run(lambda: client.snapshot(name))

    def update():
        with engine.agent.updating():
            pass

    report = engine.finish(engine.begin(lambda: client.compare(name)), each=update)
    assert report.verdict == "INCONCLUSIVE"
    assert "changed during each of 3 tries" in report.inconclusive_reasons[0]


def test_a_program_that_trains_without_saying_so_still_gets_a_snapshot_of_one_moment(served, client, name):
    model = nn.ModuleList(holder(weight=torch.zeros(64)) for _ in range(20))
    engine = served(model, allow_reset=True)

    def train():
        for parameter in model.parameters():
            parameter.add_(1)

    engine.finish(engine.begin(lambda: client.snapshot(name, values=True)), each=train)
    engine.run(lambda: client.restore(name))
    assert len({float(parameter[0]) for parameter in model.parameters()}) == 1


@pytest.mark.parametrize("announced", [True, False])
def test_memory_that_is_released_in_the_middle_is_not_read(served, client, name, announced):
    model = holder(weight=torch.ones(1 << 24))  # Large enough to be unmapped when it is freed.
    engine = served(model)
    engine.run(lambda: client.snapshot(name))
    answer = engine.begin(lambda: client.compare(name), 0)
    engine.until_walked()
    if announced:
        engine.agent.sleep()
    model.weight.untyped_storage().resize_(0)

    assert engine.finish(answer).verdict == ("INCONCLUSIVE" if announced else "FAIL")


def test_an_update_can_free_the_tensors_that_a_check_was_reading(served, client, name):
    model = holder(weight=torch.ones(64))
    engine, old = served(model), weakref.ref(model.weight)
    answer = engine.begin(lambda: client.snapshot(name), 0)
    engine.until_walked()
    with engine.agent.updating():
        model.weight = nn.Parameter(torch.zeros(64))
        assert old() is None
        assert gc.isenabled()
    engine.finish(answer)


def test_a_check_whose_caller_has_left_stops_and_changes_nothing(served, client, name):
    engine = served(toy_model())
    answer = engine.begin(lambda: client.snapshot(name, timeout=2))
    with pytest.raises(WeighbridgeError):
        answer.result()

    assert engine.until(lambda: not engine.agent._rank.is_checking) == 0
    assert not engine.agent._rank.checker.snapshots
    engine.until(lambda: "weighbridge-check" not in [thread.name for thread in threading.enumerate()])


def test_the_engine_serves_while_the_checkpoint_is_being_read(served, client, name, tmp_path, monkeypatch):
    values = normal(256, 256, dtype=torch.bfloat16)
    checkpoint = saved(nn.ModuleDict({"proj": holder(weight=values)}), tmp_path)
    codes, scales = block_fp8(values)
    engine = served(nn.ModuleDict({"proj": holder(weight=codes, weight_scale_inv=scales)}), max_pause_ms=50)
    readers, may_read, preadv = set(), threading.Event(), os.preadv

    def stalled_disk(*args):
        readers.add(threading.current_thread())
        assert may_read.wait(60)
        return preadv(*args)

    monkeypatch.setattr(os, "preadv", stalled_disk)
    answer = engine.begin(lambda: client.verify(name, checkpoint=checkpoint), 0)
    engine.until(lambda: readers)
    assert [engine.step() for _ in range(50)] == [0] * 50
    may_read.set()

    assert engine.finish(answer).verdict == "PASS"
    assert threading.current_thread() not in readers


def test_the_programs_own_functions_run_on_its_thread(served, client, name):
    model, callers = toy_model(), set()

    def current():
        callers.add(threading.current_thread())
        return model

    served(current).run(lambda: client.snapshot(name))
    assert callers == {threading.current_thread()}


def test_a_bad_limit_is_refused(daemon, monkeypatch):
    monkeypatch.setenv("WEIGHBRIDGE_MAX_PAUSE_MS", "soon")
    with pytest.raises(ValueError, match="WEIGHBRIDGE_MAX_PAUSE_MS is 'soon'"):
        attach(toy_model(), "bad", daemon.address)
    with pytest.raises(ValueError, match="max_pause_ms cannot be -1"):
        attach(toy_model(), "bad", daemon.address, max_pause_ms=-1)


def test_a_watchs_budget_bounds_the_slices_of_its_verify(served, client, name, tmp_path):
    model = toy_model()
    engine = served(model, max_pause_ms=0, checkpoint=saved(model, tmp_path))
    with client.watch(name, budget_ms=1e-6, timeout=120) as stream:
        assert engine.run(lambda: next(stream)).report.bytes_checked
    assert engine.slices > 20


@pytest.mark.parametrize("enabled", [True, False])
def test_what_a_check_keeps_is_collected_slice_by_slice_unless_the_program_has_stopped_the_collector(enabled):
    young = []

    def work():
        kept = []
        for _ in range(3):
            kept.append([[] for _ in range(30_000)])
            pause_point()
            young.append(len(gc.get_objects(0)) + len(gc.get_objects(1)))

    (gc.enable if enabled else gc.disable)()
    try:
        task = Task(work)
        while not task.outcome.done():
            task.run(0.0, 0.0)
        task.outcome.result()
    finally:
        gc.enable()
    assert max(young) < 10_000 if enabled else young[-1] > 90_000
