import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch

from weighbridge.checker import Hints, Severity
from weighbridge.checker.model.seal import hooks, twins
from weighbridge.checker.model.seal.record import SEALS, seal_of
from weighbridge.checker.report import TARGET


def errors(report):
    return {(finding.tensor, str(finding.cause)) for finding in report.findings if finding.severity is Severity.ERROR}


def causes(report):
    return {cause for _, cause in errors(report)}


def assert_proved(report):
    assert report.ok, report
    assert report.reference_bytes_covered == report.reference_bytes > 0


@contextlib.contextmanager
def flipped(tensor, element=0):
    """Flips a bit of one element in memory's order. Like a fault in memory, it leaves the version counter alone."""
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    at = (tensor.storage_offset() + element) * tensor.element_size()
    memory[at] ^= 1
    try:
        yield
    finally:
        memory[at] ^= 1


def process_in_turn(model, modules, step, hints=Hints):
    """As an engine with the plugin does after a load."""

    class Method:
        def process_weights_after_loading(self, module):
            step(module)

    for module in modules:
        module.quant_method = Method()
    hooks.follow(model, TARGET, hints)
    hooks.note_load(model)
    for module in modules:
        module.quant_method.process_weights_after_loading(module)


def without_twins():
    return mock.patch.object(twins.TwinStep, "begin_alike", lambda *_: False)


def replayed(model):
    """The names of the modules whose seals are a twin's, and have not been used yet."""
    return [name for name, module in model.named_modules() if callable(SEALS.get(module))]


def seals(model):
    """Every field of every seal, in a form that `==` compares."""
    return {name: _plain(seal_of(module)) for name, module in model.named_modules()}


def _plain(value):
    if isinstance(value, torch.Tensor):
        bits = None if value.is_meta else _plain(value.flatten().contiguous().view(torch.uint8).numpy())
        return str(value.dtype), tuple(value.shape), value.stride(), bits
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    return value.__qualname__ if callable(value) else value
