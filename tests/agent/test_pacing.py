import random
from types import SimpleNamespace

import pytest
import torch

from tests.checker.quantisers import holder
from weighbridge.agent import watch
from weighbridge.agent.base import Lifecycle
from weighbridge.agent.pacing import task
from weighbridge.agent.pacing.cadence import Cadence
from weighbridge.agent.pacing.scrubbing import Pacer
from weighbridge.checker import WeightChecker
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.pauses import pause_point
from weighbridge.checker.snapshots import scrub


def simulate(step_seconds, *, idle=False, budget=0.0, overrun=1.0, steps=20_000):
    """Returns scrubbing's share of all the time, and its longest allowance."""
    now = scrubbing = longest = 0.0
    pacer = Pacer(now)
    for _ in range(steps):
        now += step_seconds
        allowance = pacer.allowance(now, idle=idle, budget=budget)
        longest = max(longest, allowance)
        pacer.charge(allowance * overrun)
        scrubbing += allowance * overrun
        now += allowance * overrun
    return scrubbing / now, longest


@pytest.mark.parametrize("step_seconds", [0.001, 0.01, 0.1])
@pytest.mark.parametrize("overrun", [1.0, 10.0])
def test_default_takes_one_percent_of_a_serving_engine_even_when_slices_overrun(step_seconds, overrun):
    share, longest = simulate(step_seconds, overrun=overrun)
    assert share == pytest.approx(0.01, rel=0.05)
    assert longest <= 0.002


def test_a_budget_is_given_at_every_step_and_never_exceeded():
    share, longest = simulate(0.009, budget=0.001)
    assert share == pytest.approx(0.1)
    assert longest == pytest.approx(0.001)


def test_idle_engine_is_scrubbed_faster():
    share, _ = simulate(0.001, idle=True)
    assert share == pytest.approx(0.1, rel=0.05)


def due_steps(step_seconds, gap, *, idle_polls=0):
    cadence, now, due = Cadence(), 0.0, set()
    for _ in range(idle_polls):
        cadence.arrive(now, idle=True)
        cadence.leave(now)
    for step, seconds in enumerate(step_seconds, 1):
        now += seconds
        cadence.arrive(now, idle=False)
        if cadence.is_due(gap):
            due.add(step)
            now += gap
        cadence.leave(now)
    return due


def test_ranks_with_other_clocks_and_other_idle_times_pause_at_the_same_steps():
    noise = random.Random(0)
    ranks = [due_steps([0.01 * noise.uniform(0.9, 1.1) for _ in range(200)], 0.05, idle_polls=n) for n in range(1, 9)]
    assert ranks == [set(range(8, 201, 8))] * 8


def test_a_rank_that_pauses_less_often_pauses_only_with_the_other():
    seldom, often = (due_steps([seconds] * 200, 0.05, idle_polls=1) for seconds in (0.012, 0.013))
    assert seldom < often


def test_steps_that_are_longer_than_a_slice_are_each_followed_by_one():
    assert due_steps([0.2] * 5, 0.05) == {1, 2, 3, 4, 5}


def test_a_slice_counts_the_time_that_a_device_takes_for_what_was_launched(monkeypatch):
    """Launching takes the host no time here, and each launch takes the device 4 ms."""
    clock, queued, slices = [0.0], [], [0]

    def finish_launches():
        clock[0] += 0.004 * len(queued)
        queued.clear()

    def work():
        for _ in range(30):
            queued.append(1)
            slices[-1] += 1
            pause_point(launched=True)

    monkeypatch.setattr(task, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    running = task.Task(work, finish_launches=finish_launches)
    while running.run(clock[0] + 0.05, 0.0) or not running.outcome.done():
        slices.append(0)

    assert slices == [12, 12, 6]


def test_scrubbing_on_a_device_takes_its_share_of_the_devices_time(monkeypatch):
    """The host's clock stands still during a step, as it nearly does while launches are queued."""
    clock, launched = [0.0], []
    stopped = SimpleNamespace(monotonic=lambda: clock[0], perf_counter=lambda: clock[0])
    for module in (watch, scrub):
        monkeypatch.setattr(module, "time", stopped)
    monkeypatch.setattr(scrub, "DEVICE_RATE", 1e8)
    monkeypatch.setattr(Batch, "on_host", lambda self, tensor: False)
    engine = SimpleNamespace(is_paused=lambda: False, wait_for_device=lambda: None)
    commands = SimpleNamespace(write_count=0, status=lambda: None)
    checker = WeightChecker(holder(weight=torch.ones(2048, 1024)))
    watching = watch.Watch(checker, engine, Lifecycle(), commands, lambda event: None)
    assert watching.step(1, 0.0, False, True)
    watching.catch_up()
    add = scrub._add_slice
    monkeypatch.setattr(scrub, "_add_slice", lambda *args: launched.append(add(*args)) or launched[-1])

    for _ in range(500):
        clock[0] += 0.01
        watching.step(1, 0.0, False, True)

    assert 0.009 < sum(launched) / 1e8 / clock[0] < 0.011
