"""What the manifest and the verify add to a sync of 1 GiB, and what checking a quantiser costs.

    python benchmarks/rl_sync.py

The trainer broadcasts over gloo, on loopback, to an attached engine in another process, which copies each tensor from a
buffer into its weights as a loader does. Needs 3 GiB of memory. Exits 1 if the target is missed.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist

from benchmarks.verify import MIB, Table, dense, weight
from tests.checker.quantisers import block_fp8
from tests.support.daemon import Daemon
from weighbridge.agent import attach
from weighbridge.integrations.settings import Settings
from weighbridge.integrations.verifier import Verifier
from weighbridge.trainer import ManifestRecorder, manifest_of

ROUNDS = 5


def join(rank, folder):
    """Returns eleven layers of Qwen3-1.7B, as an engine holds them and under the checkpoint's names."""
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    return dense(11, 2048, 16, 8, 128, 6144)


def serve(folder, orders):
    model, tensors = join(1, folder)
    buffer = torch.zeros(max(tensor.numel() for tensor in tensors.values()), dtype=torch.bfloat16)
    with attach(model, "policy") as agent, torch.no_grad():
        while True:
            while not orders.poll():
                agent.poll(timeout=0.005)
            with agent.updating(orders.recv()):
                for tensor in tensors.values():
                    dist.broadcast(arrived := buffer[: tensor.numel()].view(tensor.shape), 0)
                    tensor.copy_(arrived)
            orders.send("loaded")


def send(tensors, version, orders):
    orders.send(version)
    for tensor in tensors.values():
        dist.broadcast(tensor, 0)
    orders.recv()


def timed(action, *arguments):
    began = time.perf_counter()
    result = action(*arguments)
    return result, time.perf_counter() - began


def measure_sync(table, tensors, orders):
    verifier, rounds = Verifier(Settings.from_environment()), []
    for step in range(1 + ROUNDS):
        for tensor in tensors.values():
            tensor.detach().view(torch.int16).view(-1)[step] ^= 1
        manifest, making = timed(manifest_of, tensors)
        _, sync = timed(send, tensors, str(step), orders)
        outcome = verifier.check(manifest, str(step), 1)
        assert outcome.verdict and outcome.bytes_checked >= manifest.total_bytes, outcome
        rounds.append((sync, making, outcome.verify_seconds))
    sync, making, verifying = map(statistics.median, zip(*rounds[1:], strict=True))
    for what, seconds in {"the sync": sync, "the manifest": making, "publishing and verifying": verifying}.items():
        table.row(f"{what}, {manifest.total_bytes // MIB} MiB", f"{seconds * 1e3:.0f} ms")
    table.row("added to the sync", f"{(making + verifying) / sync:.0%}", "< 10%", making + verifying < sync / 10)


def measure_quantiser(table, matrix):
    def check(codes, scales):
        ManifestRecorder().add_quantised({"w.weight": matrix}, {"w.weight": codes, "w.weight_scale_inv": scales})

    made, quantising = min((timed(block_fp8, matrix) for _ in range(ROUNDS)), key=lambda pair: pair[1])
    checking = min(timed(check, *made)[1] for _ in range(ROUNDS))
    table.row(
        "checking block FP8 / quantising", f"{checking / quantising:.2f}x ({matrix.nbytes / checking / 1e9:.1f} GB/s)"
    )


def main():
    table = Table()
    with tempfile.TemporaryDirectory() as folder, Daemon(folder) as daemon:
        os.environ.update(WEIGHBRIDGE_ADDRESS=daemon.address, GLOO_SOCKET_IFNAME="lo")
        orders, theirs = multiprocessing.Pipe()
        engine = multiprocessing.get_context("spawn").Process(target=serve, args=(folder, theirs), daemon=True)
        engine.start()
        theirs.close()
        try:
            measure_sync(table, join(0, folder)[1], orders)
        finally:
            engine.kill()
    measure_quantiser(table, weight(6144, 2048))
    return int(table.missed)


if __name__ == "__main__":
    sys.exit(main())
