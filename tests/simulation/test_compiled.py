"""The simulator as the install compiles it, against its own sources as Python runs them."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensor_cast.simulation import server
from tensor_cast.simulation.cluster import simulate
from tensor_cast.simulation.router import ROUTERS
from tests.simulation.test_queueing import ENGINES, Linear, load, poisson, pool

pytestmark = [pytest.mark.slow, pytest.mark.skipif(server.__file__.endswith(".py"), reason="`make setup` compiles it")]

FROM_SOURCES = """
import pickle, sys
import tensor_cast.simulation as package
from tensor_cast.simulation import compiled
compiled.FOLDER /= "none"
del package.__path__[0]
from tests.simulation.test_compiled import drawn_run, server
from tensor_cast.simulation.schedulers import base
assert server.__file__.endswith(".py") and base.__file__.endswith(".py")
pickle.dump([drawn_run(seed) for seed in range(int(sys.argv[1]))], sys.stdout.buffer)
"""
RUNS = 90


def drawn_run(seed):
    """Every feature, in some mix, with a cache that overflows."""
    rng = np.random.default_rng(seed)

    def either(*choices):
        return choices[rng.integers(len(choices))]

    prompts, outputs, drafts = rng.integers(1, 900, 50), rng.integers(1, 600, 50), either(0, 0, 2)
    blocks = tuple(tuple(range(99 * rng.integers(3), 999))[: rng.integers(prompt // 64 + 1)] for prompt in prompts)
    requests = load(
        poisson(either(5, 500), 50), prompts, outputs, blocks=either(blocks, ()), block_tokens=64,
        clients=either(np.inf, 9), pace=1 / (1 + drafts / 2), exact_lengths=either(True, False),
        max_output=either(0, 0, 5000), intake_seconds=1e-3,
    )  # fmt: skip
    config = {"kv_tokens": either(1920, 6400), "page_size": either(1, 16), "chunk_tokens": either(128, 2048)}
    config |= {"microbatches": either(1, 1, 2), "draft_tokens": drafts, "tokens_per_step": 1 + drafts / 2}
    config |= {"servers": either(1, 3), "ranks": either(1, 2), "overlaps": either(True, False)}
    roles = either(["both"], ["both"], ["prefill", "decode"])
    pools = [pool(Linear(0.01, 1e-4, 1e-4, 1e-6), ENGINES[seed % 3], role=role, **config) for role in roles]
    run = simulate(requests, pools[0], router=either(*ROUTERS), decode_pool=pools[1] if pools[1:] else None)
    return np.concatenate([*run.requests, *run.steps])


def test_the_compiled_simulator_gives_the_records_of_its_sources_to_the_bit():
    command = [sys.executable, "-c", FROM_SOURCES, str(RUNS)]
    expected = pickle.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert [seed for seed in range(RUNS) if not np.array_equal(drawn_run(seed), expected[seed])] == []
