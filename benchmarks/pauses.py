"""The longest pause that a check causes in a serving engine, through a real daemon.

    python benchmarks/pauses.py

The engine is a program that runs a step of a few milliseconds, then polls. Needs 4 GiB of memory and 2 GiB in the
temporary folder. Exits 1 if a target is missed.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from safetensors.torch import save_file
from torch import nn

from benchmarks.checker_common import MIB, PROJECTIONS, in_bf16, in_block_fp8, model_of, show, size_of
from tests.checker.quantisers import holder, normal
from tests.support.daemon import Daemon
from weighbridge.agent import attach
from weighbridge.client import Client

LONGEST_MS = 100
STEP_SECONDS = 0.01
"""The host waits this long for its device in each step."""


def while_serving(agent, check):
    """Returns the length of each poll, and the time that the check took."""
    polls, began = [], time.perf_counter()
    with ThreadPoolExecutor(1) as pool, agent.busy():
        answer = pool.submit(check)
        while not answer.done():
            time.sleep(STEP_SECONDS)
            start = time.perf_counter()
            agent.poll()
            polls.append(time.perf_counter() - start)
    assert getattr(answer.result(), "ok", True), str(answer.result())
    return polls, time.perf_counter() - began


def figures(daemon, client, name, model, stored, folder):
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    stored.clear()
    checks = {
        "verify": lambda: client.verify(name, checkpoint=folder),
        "snapshot": lambda: client.snapshot(name),
        "snapshot that keeps values": lambda: client.snapshot(name, values=True),
        "compare": lambda: client.compare(name),
    }
    with attach(model, name, daemon.address) as agent:
        agent.wait_until_attached()
        for what, check in checks.items():
            polls, seconds = while_serving(agent, check)
            cost = f"held the engine for {sum(polls):.2f} s of {seconds:.2f}"
            yield f"{what}, which {cost}: longest pause", 1e3 * max(polls), " ms", "<", LONGEST_MS


def measure(folder):
    with Daemon(folder, "--allow-path", str(folder)) as daemon, Client(daemon.address) as client:
        layers = -(-1024 * MIB // sum(rows * cols for rows, cols in PROJECTIONS.values()))
        shapes = {f"proj_{at}": shape for at, shape in enumerate(PROJECTIONS.values())}
        with torch.random.fork_rng():  # So that the checkpoint gets the same values.
            model = model_of(layers, lambda weight: in_block_fp8(weight.bfloat16()), shapes)
        yield f"{size_of(model) / MIB:,.0f} MiB of FP8, verified by value against twice that in bf16"
        yield from figures(daemon, client, "fp8", model, model_of(layers, in_bf16, shapes).state_dict(), folder / "fp8")

        template = normal(64, 64, dtype=torch.bfloat16)
        model = nn.ModuleList(nn.ModuleList(holder(weight=template.clone()) for _ in range(10)) for _ in range(1000))
        yield "10,000 small tensors"
        yield from figures(daemon, client, "small", model, model.state_dict(), folder / "small")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if show(measure(Path(temporary))) else 1)
