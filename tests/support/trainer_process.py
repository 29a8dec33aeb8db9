"""Runs test code where Megatron-Core, DeepSpeed, TRL, verl and Ray can be imported.

`make test` keeps them in folders of their own, since transformers behaves otherwise wherever it finds some of them.
"""

import os
import sys
import tempfile
from pathlib import Path

from tests.support.child_call import ROOT, answer, call_in_child
from tests.support.own_network import in_own_network

SITES = [Path(sys.prefix) / name for name in ("trainers-site", "megatron-site")]


def trainer_environment(engine=None, *, megatron=False):
    """`engine` is the environment of an engine that the child imports too. No usage statistics are sent."""
    sites = SITES[: 1 + megatron]
    if not all(site.is_dir() for site in sites):
        raise RuntimeError(f"the trainers are not in {sites}; `make test` installs them")
    inherited = engine or {name: value for name, value in os.environ.items() if not name.startswith("WEIGHBRIDGE")}
    sources = [ROOT, *(ROOT / folder for folder in ("clients/python", "daemon", "tensorcast"))]
    path = [*sources, *(engine["PYTHONPATH"].split(os.pathsep) if engine else ()), *sites]
    return inherited | {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(map(str, path))),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "TORCHDYNAMO_DISABLE": "1",
    }


def call_with_trainers(function, *args, engine=None, megatron=False, env=None, own_network=False):
    """Returns `function(*args)`, run in a child. `function` is at a module's top level."""
    environment = trainer_environment(engine, megatron=megatron) | (env or {})
    return call_in_child(__name__, environment, function, args, 800, in_own_network([]) if own_network else ())


def on_ranks(count, function, *args):
    """Forks gloo ranks, so that they share this process's imports. Returns each one's `function(*args)`."""
    import torch
    import torch.distributed as dist

    def run(rank, folder):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=count)
        torch.save(function(*args), f"{folder}/{rank}")
        dist.barrier()
        os._exit(0)  # gloo's threads sometimes abort an orderly exit.

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (folder,), nprocs=count, start_method="fork")
        return [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(count)]


if __name__ == "__main__":
    answer()
