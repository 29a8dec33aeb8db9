"""The pass over some modules before the step, and the one after it. A module that cannot be sealed is left out."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.gc_pause import collector_paused
from weighbridge.checker.model.describe import Describer
from weighbridge.checker.model.seal.record import SEALS, Loads
from weighbridge.checker.model.seal.step import Step

T = TypeVar("T")

MOST_SUMS = 1 << 17
"""A batch is read when it has this many. A fused weight takes one for each row, and each thread has its own."""

_log = logging.getLogger("weighbridge.checker")


def begin(
    describer: Describer, places: Mapping[nn.Module, tuple[str, nn.Module | None]], loads: Loads
) -> dict[nn.Module, Step]:
    """`places` has each module's prefix and parent."""

    def add(module: nn.Module, batch: Batch) -> Callable[[], Step]:
        prefix, parent = places[module]
        return Step(describer, prefix, module, parent, loads, batch).begun

    return _read_together({module: prefix for module, (prefix, _) in places.items()}, add)


def finish(steps: Mapping[nn.Module, Step | None]) -> None:
    """A module that could not be sealed loses its earlier seal, and is compared as it is."""
    for module in steps:
        SEALS.pop(module, None)
    begun = {module: step for module, step in steps.items() if step}
    prefixes = {module: step.prefix for module, step in begun.items()}
    SEALS.update(_read_together(prefixes, lambda module, batch: begun[module].finish(module, batch)))


def _read_together(
    prefixes: Mapping[nn.Module, str], add: Callable[[nn.Module, Batch], Callable[[], T]]
) -> dict[nn.Module, T]:
    """`add` puts a module's reads into the batch, and returns what makes the result from their sums."""
    results, modules = {}, list(prefixes)[::-1]
    with torch.no_grad(), collector_paused():
        while modules:
            batch, pending = Batch(), {}
            while modules and batch.size < MOST_SUMS:
                module = modules.pop()
                with _logged([prefixes[module]]):
                    pending[module] = add(module, batch)
            with _logged(prefixes[module] for module in pending):
                batch.collect()
                for module, result in pending.items():
                    with _logged([prefixes[module]]):
                        results[module] = result()
    return results


@contextmanager
def _logged(prefixes: Iterable[str]) -> Iterator[None]:
    try:
        yield
    except Exception:
        _log.exception("Weighbridge could not seal %s", ", ".join(one.rstrip(".") or "the model" for one in prefixes))
