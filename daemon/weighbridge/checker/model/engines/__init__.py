"""The only files that know engines' attribute names, and the questions that the rest of the checker puts to them."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from weighbridge.checker import formats
from weighbridge.checker.hints import Hints
from weighbridge.checker.model.engines.base import Conventions, Derived, Stack
from weighbridge.checker.model.engines.plain import Plain
from weighbridge.checker.model.engines.sglang import SGLang
from weighbridge.checker.model.engines.transformers import Transformers
from weighbridge.checker.model.engines.vllm import VLLM

ENGINES: tuple[Conventions, ...] = (VLLM(), SGLang(), Transformers(), Plain())
"""The most particular first."""


def _joined(table: str) -> tuple[Any, ...]:
    return tuple(item for engine in ENGINES for item in getattr(engine, table))


CACHES, WORKSPACES, RUNTIME_SCALES = _joined("caches"), _joined("workspaces"), _joined("runtime_scales")
TABLES, LOOSE_SCALES = _joined("tables"), _joined("loose_scales")
POWER_OF_TWO_FLAGS, NUMBER_SUFFIXES = _joined("power_of_two_flags"), _joined("number_suffixes")
MIRRORS = dict(_joined("mirrors"))
DERIVED = dict(sorted({name: rule for engine in ENGINES for name, rule in engine.derived.items()}.items()))
LOAD_METHOD, POST_PROCESS_METHOD = "load_weights", "process_weights_after_loading"
_SCRATCH_OWNERS, _SKIP_MARKS, _SHUFFLE_FLAGS = map(_joined, ("scratch_owners", "skip_marks", "shuffle_flags"))


@functools.lru_cache(maxsize=4096)
def scratch_role(cls: type) -> str | None:
    if cls.__module__.startswith("torch.distributed"):
        return "a communicator"
    return next((role for role, methods in _SCRATCH_OWNERS if all(hasattr(cls, name) for name in methods)), None)


def is_engine(fields: Mapping[str, Any]) -> bool:
    return any(engine.is_engine(fields) for engine in ENGINES)


def runner(holder: Any) -> tuple[dict[str, Any], Hints]:
    return next((found for engine in ENGINES if (found := engine.runner(holder))), ({}, Hints()))


def has_loader(root: Any) -> bool:
    return any(engine.has_loader(root) for engine in ENGINES)


def follows_its_family(root: Any) -> bool:
    return all(engine.follows_its_family(root) for engine in ENGINES)


def post_processor(module: nn.Module) -> Any:
    """The object whose POST_PROCESS_METHOD the engine calls with the module, if there is one."""
    for engine in ENGINES:
        if (found := engine.post_processor(module)) is not None:
            return found
    return None


def loads_buffers(root: Any) -> bool:
    return all(engine.loads_buffers(root) for engine in ENGINES)


def is_marked(module: nn.Module | None, attribute: str, tensor: torch.Tensor) -> bool:
    flags, fields = tensor.__dict__, {} if module is None else module.__dict__
    for flag, names in _SKIP_MARKS:
        if flags.get(flag) or attribute in (fields.get(names) or getattr(type(module), names, ())):
            return True
    return False


def is_shuffled(owner: Any) -> bool:
    fields = getattr(owner, "__dict__", None)
    return bool(fields) and any(fields.get(flag) is True for flag in _SHUFFLE_FLAGS)  # type: ignore[union-attr]


def derived(module: nn.Module | None, attribute: str) -> Derived | None:
    rule = DERIVED.get(attribute)
    if rule is None or module is None:
        return None
    first = rule.source.partition(".")[0]
    return rule if first in module._modules or first in module._parameters else None


def derived_names(module: nn.Module | None) -> list[str]:
    """Those of DERIVED that the module has."""
    if module is None:
        return []
    fields, buffers, parameters = vars(module), module._buffers, module._parameters
    return [name for name in DERIVED if name in fields or name in buffers or name in parameters]


def stack(module: nn.Module | None, attribute: str, tensor: torch.Tensor, name: str) -> Stack | None:
    """The slots of a tensor whose first axis counts experts."""
    if tensor.dim() < 3 and not _has_stack(module, tensor):
        return None
    for engine in ENGINES:
        if (found := engine.stack(module, attribute, tensor, name)) is not None:
            return found
    return None


def _has_stack(module: nn.Module | None, tensor: torch.Tensor) -> bool:
    """Scales and biases count experts only beside a stack of matrices."""
    for other in module._parameters.values() if module is not None and tensor.dim() else ():
        if other is not None and not is_lazy(other) and other.dim() >= 3 and other.shape[0] == tensor.shape[0]:
            return True
    return False


def states_padding(module: nn.Module | None, rows: int) -> bool:
    return any(engine.states_padding(module, rows) for engine in ENGINES)


def metadata(module: nn.Module | None, codes: str = "") -> formats.Metadata:
    return next((found for engine in ENGINES if (found := engine.metadata(module, codes))), formats.Metadata())


def recognise(
    source: nn.Module | Mapping[str, torch.Tensor], block_size: tuple[int, int] | None = None
) -> list[formats.Quantised]:
    """The quantised weights among a module's own tensors, or among tensors that belong together."""
    module = source if isinstance(source, nn.Module) else None
    held = {**vars(source), **source._buffers, **source._parameters} if isinstance(source, nn.Module) else source
    tensors = {name: tensor for name, tensor in held.items() if isinstance(tensor, torch.Tensor)}
    found = (
        formats.find(
            name, tensors, formats.Metadata((block_size[0], block_size[1])) if block_size else metadata(module, name)
        )
        for name, tensor in tensors.items()
        if tensor.dtype in formats.CODE_DTYPES and not (is_shuffled(tensor) or is_shuffled(module))
    )
    return [weight for weight in found if weight]
