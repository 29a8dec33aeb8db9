"""The pass over some modules before the step, and the one after it. A module that cannot be sealed is left out."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch
from torch import nn

from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.gc_pause import collector_paused
from weighbridge.checker.model.seal.record import SEALS
from weighbridge.checker.model.seal.step import Pending, Step

T = TypeVar("T")

MOST_SUMS = 1 << 17
"""A batch is read when it has this many. A fused weight takes one for each row, and each thread has its own."""

_log = logging.getLogger("weighbridge.checker")


@collector_paused()
def begin(steps: Mapping[nn.Module, Step]) -> dict[nn.Module, Step]:
    prefixes = {module: step.prefix for module, step in steps.items()}
    return _read_together(prefixes, lambda module, batch: steps[module].begin(module, batch))


@collector_paused()
def finish(steps: Mapping[nn.Module, Step | None]) -> None:
    """A module that could not be sealed loses its earlier seal, and is compared as it is."""
    for module in steps:
        SEALS.pop(module, None)
    begun = {module: step for module, step in steps.items() if step}
    prefixes = {module: step.prefix for module, step in begun.items()}
    SEALS.update(_read_together(prefixes, lambda module, batch: begun[module].finish(module, batch)))


def _read_together(
    prefixes: Mapping[nn.Module, str], add: Callable[[nn.Module, Batch], Pending[T]]
) -> dict[nn.Module, T]:
    """`add` puts a module's reads into the batch."""
    modules = list(prefixes)[::-1]
    results: dict[nn.Module, T] = {}
    pending: dict[nn.Module, Pending[T]] = {}

    def meanwhile() -> None:
        for module in list(pending):
            with Logged([prefixes[module]]):
                (own := pending.pop(module)).meanwhile()
                pending[module] = own

    with torch.no_grad():
        while modules:
            batch, pending = Batch(), {}
            while modules and batch.size < MOST_SUMS:
                module = modules.pop()
                with Logged([prefixes[module]]):
                    pending[module] = add(module, batch)
            with Logged(prefixes[module] for module in pending):
                batch.collect(meanwhile)
                for module, own in pending.items():
                    with Logged([prefixes[module]]):
                        results[module] = own.result()
    return results


class Logged:
    """Logs and swallows whatever goes wrong with these modules."""

    def __init__(self, prefixes: Iterable[str]) -> None:
        self._prefixes = prefixes

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            names = ", ".join(one.rstrip(".") or "the model" for one in self._prefixes)
            _log.error("Weighbridge could not seal %s", names, exc_info=error)
        return isinstance(error, Exception)
