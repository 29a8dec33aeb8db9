"""Which threads read the weights, and what their caller may do meanwhile."""

import subprocess
import sys
import threading

import pytest
import torch

from tests.kernels.kernel_cases import sums_by
from weighbridge.checker.fingerprint.cpu import openmp
from weighbridge.checker.fingerprint.cpu.threads import Team
from weighbridge.checker.fingerprint.devices import reference
from weighbridge.checker.fingerprint.tensors import Batch, Piece, band_sums

IN_A_NEW_PROCESS = """
import os, signal, sys, torch
from weighbridge.checker.fingerprint.tensors import fingerprint
torch.set_num_threads(3)
data = torch.arange(1 << 23, dtype=torch.int32).view(-1, 1024)
fingerprint(data[:1])
data.clone()
threads = set(os.listdir("/proc/self/task"))
before = fingerprint(data)
assert set(os.listdir("/proc/self/task")) == threads, "a thread was started or ended"
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(fingerprint(data) != before)
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.slow
def test_tensors_are_read_on_the_threads_of_torch_and_after_a_fork_on_others():
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], check=True, timeout=600)


@pytest.fixture(params=["torch's threads", "the pool"])
def pieces(request, threads, monkeypatch):
    """Enough for many tasks, with bands that several threads add to."""
    threads(3)
    if request.param == "the pool":
        monkeypatch.setattr(openmp, "team", lambda: Team(3))
    data = torch.randint(-100, 100, (3000, 2048), dtype=torch.int16, generator=torch.Generator().manual_seed(0))
    return [Piece(data), Piece(data[7:, 1:], 7, 1, 1000)]


def batch_of(pieces):
    batch = Batch()
    for piece in pieces:
        batch.add(piece)
    return batch


def listed(sums):
    return [one.tolist() for one in sums]


def test_caller_may_use_torch_and_read_other_tensors_meanwhile(pieces):
    found = []
    sums = batch_of(pieces).collect(lambda: found.append(band_sums([Piece(pieces[0].tensor.clone())])))
    expected = listed(sums_by(reference.run, pieces))
    assert listed(sums) == expected
    assert list(map(listed, found)) == [expected[:1]]


def test_interrupt_meanwhile_leaves_the_threads_fit_for_work(pieces):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        batch_of(pieces).collect(interrupt)
    assert not openmp._runtime.omp_in_parallel()
    assert listed(band_sums(pieces)) == listed(sums_by(reference.run, pieces))


def test_caller_has_its_turn_though_there_is_nothing_to_read():
    calls = []
    batch_of([Piece(torch.empty(0, 4))]).collect(lambda: calls.append("once"))
    assert calls == ["once"]


@pytest.mark.parametrize("team", [lambda: Team(3), openmp.team], ids=["the pool", "torch's threads"])
def test_error_on_another_thread_reaches_the_caller(team, threads):
    threads(3)
    caller, failed = threading.get_ident(), threading.Event()

    def work(state, task):
        if threading.get_ident() == caller:
            assert failed.wait(60)
        else:
            failed.set()
            raise LookupError

    with pytest.raises(LookupError):
        team().share(10, list, work)
    states = team().share(100, list, list.append)
    assert sorted(task for state in states for task in state) == list(range(100))
