"""Derived tensors whose source is sealed. An engine derives them before the step at load, and after it on updates."""

from contextlib import suppress

import numpy as np

from weighbridge.checker.hints import Hints
from weighbridge.checker.model.derived import derived_fault, source_module
from weighbridge.checker.model.seal.outputs import read
from weighbridge.checker.model.seal.record import seal_of
from weighbridge.checker.model.walk.search import LiveTensor
from weighbridge.checker.model.weights import Unmappable
from weighbridge.checker.report import Cause


def fault_of_derived(entry: LiveTensor, source: str, *, exact: bool = False) -> tuple[tuple[Cause, str] | None, bool]:
    """As `derived_fault`, and whether it took the seal to say."""
    module, name = entry.module, entry.attribute
    seal = seal_of(source_module(module, name))
    if seal is None or not seal.changed or name not in seal.derived:
        # With a seal, the tensor did not follow from the source's inputs, so rounding excuses nothing.
        exact |= bool(seal and seal.changed and entry.is_reloaded_copy and not seal.provisional)
        return derived_fault(module, name, source, exact=exact), False
    reading = read({name: seal.derived[name]}, {name: entry}, Hints())[name]
    if reading.same:
        return None, True
    with suppress(Unmappable):
        fault = derived_fault(module, name, source, exact=True)
        if fault is None or reading.differs is None or np.count_nonzero(reading.differs) > 1:
            return fault, False
    if seal.updated and (reading.differs is None or np.count_nonzero(reading.differs) > 1):
        raise Unmappable("the engine rearranged its source for its kernels")
    return (Cause.CHANGED, f"it has changed since it was derived from {source}"), True
