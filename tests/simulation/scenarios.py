"""Small sets of requests, and the batches that the simulator forms of them. Time is counted in steps."""

import random
from dataclasses import dataclass

import numpy as np

from tensor_cast.simulation.cluster import Load, Pool, simulate
from tensor_cast.simulation.schedulers import SCHEDULERS, SchedulerConfig

BLOCK = 16
VOCABULARY = 1000


@dataclass(frozen=True)
class Sent:
    step: int
    prompt: int
    output: int
    blocks: tuple = ()


@dataclass(frozen=True)
class Scenario:
    requests: tuple
    chunk: int = 256
    max_running: int = 32
    mixed: bool = False
    exact_lengths: bool = True  # ignore_eos, as benchmarks send it
    max_output: int = 0  # the max_tokens of requests that end sooner by themselves

    def tokens(self, number):
        """A prompt whose blocks depend only on their ids. Different blocks differ in their first token."""
        sent = self.requests[number]
        firsts = [10 + block for block in sent.blocks] + [VOCABULARY - 1 - number] * sent.prompt
        return [firsts[place // BLOCK] for place in range(sent.prompt)]


def at_once(*sizes):
    return tuple(Sent(0, *size) for size in sizes)


def drawn(seed, *, prefixes=False, **settings):
    """Requests that together overflow a cache of 512 tokens."""
    rng, step, requests = random.Random(seed), 0, []
    for _ in range(12):
        step += rng.choice([0, 0, 1, 3, 10])
        prompt, family = rng.randint(1, 120), rng.randrange(3)
        blocks = tuple(range(20 * family, 20 * family + rng.randint(0, prompt // BLOCK))) if prefixes else ()
        requests.append(Sent(step, prompt, rng.randint(1, 90), blocks))
    return Scenario(tuple(requests), chunk=rng.choice([32, 64, 256]), max_running=rng.choice([4, 32, 32]), **settings)


SCENARIOS = {
    "a few at once": Scenario(at_once((20, 5), (33, 9), (7, 1), (50, 3))),
    "late arrivals": Scenario((Sent(0, 20, 30), Sent(5, 40, 10), Sent(6, 10, 40), Sent(60, 30, 3))),
    "chunks": Scenario((Sent(0, 10, 20), Sent(2, 200, 4), Sent(2, 70, 6), Sent(3, 15, 2)), chunk=64),
    "a limit on running requests": Scenario(at_once(*[(12, 4 + 3 * n) for n in range(7)]), max_running=3),
    "a full cache": Scenario(at_once(*[(60 + n, 100 - 5 * n) for n in range(8)])),
    "a full cache, with outputs of unknown length": Scenario(
        at_once(*[(20 + n, 150 - 5 * n) for n in range(8)]), exact_lengths=False
    ),
    "outputs that end before their max_tokens": Scenario(
        at_once(*[(20 + n, 30 + 15 * n) for n in range(8)]), exact_lengths=False, max_output=160
    ),
    "prefix hits": Scenario(
        (Sent(0, 70, 3, (0, 1, 2, 3)), Sent(10, 50, 3, (0, 1)), Sent(10, 64, 3, (0, 1, 2, 3)), Sent(20, 40, 2, (0, 9)))
    ),
    "a prefix that one step shares": Scenario(at_once(*[(48, 4 + n, (0, 1, 2)) for n in range(4)]), chunk=100),
    "an evicted prefix": Scenario(
        (Sent(0, 100, 2, (0, 1, 2, 3, 4, 5)), Sent(5, 250, 9), Sent(6, 200, 9), Sent(40, 100, 2, (0, 1, 2, 3, 4, 5)))
    ),
}


class Watching:
    """Steps of one second. As each is timed, it notes what the scheduler has put into it."""

    def __init__(self, engine):
        self.engine, self.planned = engine, []

    def scheduler(self, config):
        scheduler = SCHEDULERS[self.engine](config)
        (self.batch,) = scheduler.batches
        return scheduler

    def decode(self, requests, context, share):
        batch = self.batch
        self.planned.append({req.index: (1, req.held + batch.step - req.joined - 1) for req in batch.members})
        return 1.0, 0.0, 1e9

    def prefill(self, chunks, requests, context, share):
        beside = self.planned.pop() if requests else {}
        self.planned.append({req.index: (tokens, before) for req, tokens, before in chunks} | beside)
        return 1.0


def simulated_batches(engine, scenario, kv_tokens, page_size):
    """For each step: {request: (tokens that it computes, tokens before them)}."""
    columns = np.array([(sent.step, sent.prompt, sent.output) for sent in scenario.requests]).T
    load = Load(
        columns[0].astype(float),
        *columns[1:],
        blocks=tuple(sent.blocks for sent in scenario.requests),
        block_tokens=BLOCK,
        exact_lengths=scenario.exact_lengths,
        max_output=scenario.max_output,
    )
    mixed = scenario.mixed or engine != "sglang"
    config = SchedulerConfig(scenario.chunk, scenario.max_running, kv_tokens, page_size, mixed)
    watching = Watching(engine)
    stretches = simulate(load, Pool(watching.scheduler, config, watching)).steps.steps
    return [
        {number: (tokens, before + later) for number, (tokens, before) in first.items()}
        for first, steps in zip(watching.planned, stretches, strict=True)
        for later in range(int(steps))
    ]


def was_preempted(batches):
    """A request went back to tokens that it had already computed."""
    reached = {}
    for batch in batches:
        for number, (tokens, before) in batch.items():
            if before < reached.get(number, 0):
                return True
            reached[number] = before + tokens
    return False
