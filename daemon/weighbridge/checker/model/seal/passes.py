"""The pass over some modules before the step, and the one after it. A module that cannot be sealed is left out."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch
from torch import nn

from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.gc_pause import collector_paused
from weighbridge.checker.model.describe import Describer
from weighbridge.checker.model.seal import ahead
from weighbridge.checker.model.seal.record import SEALS, Loads
from weighbridge.checker.model.seal.step import Pending, Step

T = TypeVar("T")

MOST_SUMS = 1 << 17
"""A batch is read when it has this many. A fused weight takes one for each row, and each thread has its own."""

_log = logging.getLogger("weighbridge.checker")


@collector_paused()
def begin(
    describer: Describer, places: Mapping[nn.Module, tuple[str, nn.Module | None]], loads: Loads
) -> dict[nn.Module, Step]:
    """`places` has each module's prefix and parent."""

    def add(module: nn.Module, batch: Batch) -> Pending[Step]:
        prefix, parent = places[module]
        return Step(describer, prefix, parent, loads).begin(module, batch)

    return _read_together({module: prefix for module, (prefix, _) in places.items()}, add, "before")


@collector_paused()
def finish(steps: Mapping[nn.Module, Step | None]) -> None:
    """A module that could not be sealed loses its earlier seal, and is compared as it is."""
    for module in steps:
        SEALS.pop(module, None)
    begun = {module: step for module, step in steps.items() if step}
    prefixes = {module: step.prefix for module, step in begun.items()}
    SEALS.update(_read_together(prefixes, lambda module, batch: begun[module].finish(module, batch), "after"))


def _read_together(
    prefixes: Mapping[nn.Module, str], add: Callable[[nn.Module, Batch], Pending[T]], side: str
) -> dict[nn.Module, T]:
    """`add` puts a module's reads into the batch."""
    modules, batch = list(prefixes)[::-1], Batch()
    results: dict[nn.Module, T] = {}
    pending: dict[nn.Module, Pending[T]] = {}

    def add_some() -> None:
        while modules and batch.size < MOST_SUMS:
            module = modules.pop()
            with _Logged([prefixes[module]]):
                pending[module] = add(module, batch)

    def meanwhile() -> None:
        for module in list(pending):
            with _Logged([prefixes[module]]):
                (own := pending.pop(module)).meanwhile()
                pending[module] = own

    def conclude() -> None:
        for module, own in pending.items():
            with _Logged([prefixes[module]]):
                results[module] = own.result()

    with torch.no_grad():
        if len(modules) == 1:
            with _Logged(prefixes.values()):
                ahead.collect(batch, add_some, meanwhile, modules[0], f"{side} {prefixes[modules[0]]}")
                conclude()
            return results
        while modules:
            batch, pending = Batch(), {}
            add_some()
            with _Logged(prefixes[module] for module in pending):
                batch.collect(meanwhile)
                conclude()
    return results


class _Logged:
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
