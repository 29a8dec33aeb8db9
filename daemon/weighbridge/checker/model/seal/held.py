"""The tensors that a step may read or write: a module's own, and those of its helper objects."""

import functools
import types
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from weighbridge.checker.fingerprint.tensors import unreadable
from weighbridge.checker.model import engines
from weighbridge.checker.model.seal.forms import NO_DIGITS, form_of, span_of
from weighbridge.checker.model.walk.search import (
    ATOMS,
    MODULE_FIELDS,
    LiveTensor,
    Search,
    attributes_of,
    fields_of,
    has_members,
    is_machinery,
)

NEAR = 3
"""How many helper objects deep `lone_parameters` looks."""


def own_tensors(module: nn.Module, model: str, prefix: str) -> dict[str, LiveTensor]:
    """By attribute."""
    found = {entry.attribute: entry for entry in _found_in(module, model, prefix)}
    for name, child in module._modules.items():
        if child is not None and child is engines.post_processor(module):
            found |= {f"{name}.{entry.attribute}": entry for entry in _found_in(child, model, f"{prefix}{name}.")}
    return {attribute: entry for attribute, entry in found.items() if _is_sealed(entry)}


class Held(NamedTuple):
    """A module's parameters."""

    tensors: dict[str, torch.Tensor]
    forms: tuple[object, ...]
    """Two modules that agree in these can be read alike."""
    addresses: list[int]
    facts: tuple[object, ...]
    """The other attributes of the module, its parameters and its helpers. What modules share is known by its id."""


def lone_parameters(module: nn.Module) -> Held | None:
    """None unless they are all that `own_tensors` can find, and each has all of its memory on the CPU."""
    if module._modules or module._buffers:
        return None
    tensors: dict[str, torch.Tensor] = {}
    forms: list[object] = []
    addresses, facts = [], list[object]()
    try:
        for name, tensor in module._parameters.items():
            if tensor is not None:
                form, storage, address = form_of(tensor), tensor.untyped_storage(), tensor.data_ptr()
                if not (tensor.is_cpu and address and address + span_of(form) <= storage.data_ptr() + storage.nbytes()):
                    return None
                if not _add_facts(facts, tensor.__dict__.items(), NEAR):
                    return None
                tensors[name] = tensor
                forms += name, type(tensor), form, tensor.is_neg()
                addresses.append(address)
        is_lone = tensors and _add_facts(facts, module.__dict__.items(), NEAR, MODULE_FIELDS)
        return Held(tensors, tuple(forms), addresses, tuple(facts)) if is_lone else None
    except Exception:  # A parameter may have no strides or no storage, and a helper may be any object at all.
        return None


def _add_facts(facts: list[object], fields: Iterable[tuple[Any, Any]], depth: int, but: Container[str] = ()) -> bool:
    """False if the fields may reach a tensor."""
    for name, value in fields:
        if name in but:
            continue
        kind: Any = type(value)
        if kind in ATOMS:
            facts += name, value.translate(NO_DIGITS) if kind is str and "." in value else value  # It may be a path.
        elif _is_dead_end(name if type(name) is str else "", value):
            is_listed = kind is list or kind is tuple
            facts += name, tuple(value) if is_listed else id(value.__func__ if kind is types.MethodType else value)
        elif not depth or issubclass(kind, torch.Tensor):
            return False
        else:
            is_plain = not has_members(kind) and not issubclass(kind, dict)
            facts += name, kind if is_plain else id(value)
            if not _add_facts(facts, attributes_of(value).items() if is_plain else fields_of(value), depth - 1):
                return False
    facts.append(None)
    return True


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
