"""Long checks on a server that is serving, and whose watchdog is short."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.sglang.servers import WATCHDOG_SECONDS

OUTLASTS = 2 * WATCHDOG_SECONDS
"""SGLang looks twice in each timeout, so it notices a hang within one and a half."""


@contextlib.contextmanager
def slowed(server):
    """Rank 0's next command takes that long, as if the model were large, and goes on steadily meanwhile."""
    seconds = OUTLASTS

    def slow_down(scheduler):
        from weighbridge.agent.commands import Commands
        from weighbridge.checker.pauses import pause_point

        def reach_weights(self, original=Commands.reach_weights):
            Commands.reach_weights = original
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                time.sleep(0.005)
                pause_point()
            original(self)

        Commands.reach_weights = reach_weights

    server.on_scheduler(slow_down)
    began = time.monotonic()
    yield
    assert time.monotonic() - began >= OUTLASTS


@contextlib.contextmanager
def traffic(server):
    """Yields the list of answers so far."""
    answers, stop = [], threading.Event()

    def send():
        while not stop.is_set() and len(answers) < 1000:
            answers.append(server.generate(tokens=32))

    with ThreadPoolExecutor(2) as pool:
        senders = [pool.submit(send) for _ in range(2)]
        try:
            yield answers
        finally:
            stop.set()
        for sender in senders:
            sender.result()


def test_requests_are_answered_during_a_verify_that_outlasts_the_watchdog(servers, client):
    server = servers["watchdog"]
    with traffic(server) as answers, slowed(server):
        report = client.verify(server.name, checkpoint=str(server.checkpoint))
        assert len(answers) > 2  # More than could have been on their way.
    assert report.verdict == "PASS"


def test_no_rank_is_killed_by_a_restore_that_outlasts_the_watchdog(servers, client):
    """Rank 1 waits in a forward pass meanwhile, and rank 0 may or may not have had a batch when it began."""
    server = servers["watchdog"]
    client.snapshot(server.name, values=True)
    with traffic(server), slowed(server):
        client.restore(server.name)
    assert "watchdog timeout" not in server.log
    assert client.compare(server.name).verdict == "PASS"


def test_traffic_does_not_make_the_checker_search_the_model_again(servers, client):
    server = servers["watchdog"]

    def searched(scheduler):
        from sglang.srt.managers.scheduler import Scheduler

        from weighbridge.checker.model.walk import listing

        if not hasattr(Scheduler, "searches"):
            Scheduler.searches, search = [], listing.list_tensors
            listing.list_tensors = lambda *args: Scheduler.searches.append(1) or search(*args)
        return len(Scheduler.searches)

    client.snapshot(server.name)
    client.compare(server.name)
    before = server.on_scheduler(searched)
    server.generate("Another prompt, of another length", tokens=5)
    assert client.compare(server.name).verdict == "PASS"
    assert server.on_scheduler(searched) == before
