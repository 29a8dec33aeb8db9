"""What recording what arrived adds to an update, beside the copy that a loader makes of the same tensors.

    python benchmarks/received.py

Needs 2 GiB of memory. It counts the CPU time of one thread.
"""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.verify import MIB, Table, dense, mixture
from weighbridge.checker.verify.surveying.loads.ledger import Ledger

ROUNDS = 3


def cpu_seconds(action):
    start = time.process_time()
    action()
    return time.process_time() - start


def measure(table, name, tensors):
    ledger, live = Ledger(), {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}

    def record():
        with ledger.recording(tensors):
            pass

    def load():
        for key, tensor in tensors.items():
            live[key].copy_(tensor)

    added, copy = (min(cpu_seconds(action) for _ in range(ROUNDS)) for action in (record, load))
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert ledger.received().manifest.total_bytes == size
    table.row(f"record / copy, {name}, {size // MIB} MiB", f"{added / copy:.2f}x ({size / added / 1e9:.1f} GB/s)")


if __name__ == "__main__":
    torch.set_num_threads(1)
    table = Table()
    measure(table, "Qwen3-8B layers", dense(2, 4096, 32, 8, 128, 12288)[1])
    measure(table, "Qwen3-30B-A3B experts", mixture(2, 32, 2048, 768)[1])
