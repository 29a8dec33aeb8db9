"""The tensors that a step may read or write: a module's own, and those of its helper objects."""

import functools
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from weighbridge.checker.fingerprint.tensors import is_plain, unreadable
from weighbridge.checker.model import engines
from weighbridge.checker.model.walk.search import (
    ATOMS,
    MODULE_FIELDS,
    Kind,
    LiveTensor,
    Search,
    attributes_of,
    has_members,
    is_machinery,
)

QUICK_DEPTH = 2
"""Helpers that lie deeper are left to a search."""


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
    """It is asked twice at each update. Most modules hold only plain parameters, which takes no search to see."""
    fields = [field for field in vars(module).items() if field[0] not in MODULE_FIELDS]
    entries = []
    for name, tensor in module._parameters.items():
        if tensor is not None:
            fields += vars(tensor).items() if is_plain(tensor) else [("", tensor)]
            shuffled = engines.is_shuffled(tensor)
            entries.append(LiveTensor(model, prefix + name, tensor, Kind.PARAMETER, module, name, shuffled=shuffled))
    if module._buffers or _may_reach_tensors(fields, QUICK_DEPTH):
        return Search({}, ends_at=_is_dead_end).of_module(module, model, prefix)
    return entries


def _may_reach_tensors(fields: Iterable[tuple[Any, Any]], depth: int) -> bool:
    for name, value in fields:
        kind: Any = type(value)
        if kind in ATOMS or _is_dead_end(str(name), value):
            continue
        if not (depth and _has_only_attributes(kind)) or _may_reach_tensors(attributes_of(value).items(), depth - 1):
            return True
    return False


@functools.lru_cache(maxsize=4096)
def _has_only_attributes(cls: type) -> bool:
    return not (has_members(cls) or issubclass(cls, dict | torch.Tensor))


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
