"""Calls a test's function in a child process that has an environment of its own."""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def call_in_child(entry, environment, function, args, timeout, prefix=()):
    """`entry` is a module whose main calls `answer`, and `function` is at a module's top level."""
    import torch

    module = function.__module__
    if module == "__main__":
        module = ".".join(Path(sys.argv[0]).resolve().relative_to(ROOT).with_suffix("").parts)
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange"
        torch.save(args, exchange)
        command = [*prefix, sys.executable, "-m", entry, module, function.__name__, str(exchange)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
        if child.returncode:
            raise RuntimeError(f"{function.__name__} failed in {entry}:\n{child.stderr[-6000:]}")
        return torch.load(exchange, weights_only=False)


def answer():
    import torch

    module, name, exchange = sys.argv[1:]
    function = getattr(importlib.import_module(module), name)
    torch.save(function(*torch.load(exchange, weights_only=False)), exchange)
