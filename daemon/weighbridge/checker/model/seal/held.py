"""The tensors that a step may read or write: a module's own, and those of its helper objects."""

import functools
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from weighbridge.checker.fingerprint.tensors import unreadable
from weighbridge.checker.model import engines
from weighbridge.checker.model.walk.search import ATOMS, LiveTensor, Search, is_machinery


def own_tensors(module: nn.Module, model: str, prefix: str) -> dict[str, LiveTensor]:
    """By attribute."""
    found = {entry.attribute: entry for entry in _found_in(module, model, prefix)}
    for name, child in module._modules.items():
        if child is not None and child is engines.post_processor(module):
            found |= {f"{name}.{entry.attribute}": entry for entry in _found_in(child, model, f"{prefix}{name}.")}
    return {attribute: entry for attribute, entry in found.items() if _is_sealed(entry)}


def _is_sealed(entry: LiveTensor) -> bool:
    return not (
        entry.is_workspace
        or entry.is_runtime_scale
        or entry.is_table
        or entry.is_reloaded_copy
        or any(map(entry.attribute.__contains__, engines.CACHES))
        or unreadable(entry.tensor)
        or not entry.tensor.numel()
    )


def _found_in(module: nn.Module, model: str, prefix: str) -> Iterable[LiveTensor]:
    return Search({}, ends_at=_is_dead_end).of_module(module, model, prefix)


def _is_dead_end(name: str, value: Any) -> bool:
    """Other modules, scratch owners and configs, and what plainly holds no tensor."""
    kind: Any = type(value)
    if kind is list or kind is tuple:
        return ATOMS.issuperset(map(type, value))
    if kind is types.FunctionType:
        return not value.__closure__
    if kind is types.MethodType:
        kind = type(value.__self__)
    # Modules share their configs.
    return _is_foreign(kind) or (name.endswith("config") and not issubclass(kind, torch.Tensor))


@functools.lru_cache(maxsize=4096)
def _is_foreign(cls: Any) -> bool:
    is_apart = is_machinery(cls) or engines.scratch_role(cls) is not None
    return issubclass(cls, nn.Module) or (is_apart and not issubclass(cls, torch.Tensor))
