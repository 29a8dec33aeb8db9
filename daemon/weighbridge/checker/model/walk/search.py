"""Finds every tensor that a model reaches, by every name. It is a generator, so a caller can take it in slices."""

import enum
import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from weighbridge.checker.fingerprint.tensors import is_plain
from weighbridge.checker.model import engines
from weighbridge.checker.model.engines.base import Derived
from weighbridge.checker.names import is_adapter

MAX_DEPTH = 32
"""Helper objects and containers between a module and a tensor."""
MAX_OBJECTS = 1_000_000
MAX_SCRATCH_DEPTH = 4
"""The same within a scratch owner, whose tensors are only being listed."""

MODULE_FIELDS = frozenset(vars(nn.Module()))
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})
_COLLECTIONS = list | tuple | deque | set | frozenset
_MACHINERY = (
    *("logging", "threading", "asyncio", "concurrent", "multiprocessing", "unittest", "weakref", "typing", "pathlib"),
    *("torch._ops", "torch._dynamo", "torch._inductor", "torch._library", "torch.fx", "triton", "numba", "zmq"),
)
"""Packages whose objects are the program's running gear, not its data."""

Key = tuple[str, str]
"""(model, name)"""
Identity = tuple[torch.device, int, torch.dtype, torch.Size, tuple[int, ...], bool, bool]
"""Equal for two tensors that are the same view of the same memory."""


class Kind(enum.StrEnum):
    PARAMETER = "parameter"
    BUFFER = "buffer"
    NON_PERSISTENT = "non-persistent buffer"
    ATTRIBUTE = "attribute"
    """Anything that `state_dict` does not show."""


@dataclass(slots=True, eq=False)
class LiveTensor:
    """A tensor, as found under one name."""

    model: str
    name: str
    tensor: torch.Tensor
    kind: Kind
    module: nn.Module | None
    """The nearest module that holds it."""
    attribute: str
    """The path from that module."""
    parent: nn.Module | None = None
    excluded: str = ""
    """Why it is not checked."""
    is_copy: bool = False
    """The real tensor is opaque, and this is a copy of its contents: its address means nothing."""
    shuffled: bool = False
    aliases: tuple[Key, ...] = ()
    identity: Identity | None = None
    """When it was listed. None if it is empty or cannot be read."""

    @property
    def key(self) -> Key:
        return self.model, self.name

    @property
    def prefix(self) -> str:
        """Its module's name, and a dot."""
        return self.name.rstrip("'").removesuffix(self.attribute)

    @property
    def derived(self) -> Derived | None:
        """How the engine computes it from a weight, if it does."""
        return engines.derived(self.module, self.attribute)

    @property
    def is_reloaded_copy(self) -> bool:
        """Whether it is computed from a weight at each load, as MLA's `w_kc` is."""
        return (rule := self.derived) is not None and rule.reloaded

    @property
    def is_table(self) -> bool:
        return self.attribute.endswith(engines.TABLES)

    @property
    def is_workspace(self) -> bool:
        return self.attribute.rpartition(".")[2] in engines.WORKSPACES

    @property
    def is_runtime_scale(self) -> bool:
        return self.attribute in engines.RUNTIME_SCALES and self.tensor.numel() == 1

    @property
    def is_marked(self) -> bool:
        """Whether the model says that no load writes it. It is not poisoned, and is checked like any other."""
        return engines.is_marked(self.module, self.attribute, self.tensor)

    @property
    def in_adapter(self) -> bool:
        return is_adapter(self.model)


@dataclass(frozen=True, slots=True)
class Stop:
    """A place where the search turned back. `serious`: weights may lie beyond it."""

    model: str
    name: str
    reason: str
    serious: bool


@dataclass(frozen=True, slots=True)
class _Place:
    model: str
    prefix: str
    module: nn.Module | None
    parent: nn.Module | None


class Search:
    """Yields entries, stops, and None after each bit of work that found neither."""

    def __init__(
        self,
        models: Mapping[str, Any],
        scratch: Iterable[Any] = (),
        engine: Any = None,
        ends_at: Callable[[str, Any], bool] | None = None,
    ) -> None:
        """`ends_at` is given a name and an object, and says that the search is not to go there."""
        self._models, self._ends_at = models, ends_at
        self._engine = engine
        self._scratch = {id(owner): owner for owner in scratch}
        self.seen: dict[int, Any] = {}
        self.entered: dict[int, Any] = {}
        """Every object whose contents decided what was found, even if it held nothing."""
        self.is_repeatable = True
        """False if those contents are not all that decided it."""
        self._queue: deque[tuple[_Place, str, Any, int, str]] = deque()
        self._budget = MAX_OBJECTS
        self._enters_modules = True

    def __iter__(self) -> Iterator[LiveTensor | Stop | None]:
        # Registered modules come first, so that a helper's reference to one never decides its name.
        for model, root in self._models.items():
            if isinstance(root, nn.Module):
                yield from self._modules(model, root)
            else:
                name = model if isinstance(root, torch.Tensor) else ""
                self._queue.append((_Place(model, "", None, None), name, root, 0, ""))
        while self._queue and self._budget > 0:
            yield from self._visit(*self._queue.popleft())
        if self._queue:
            yield self._too_many(self._queue[0][0].model)

    def within(self, owner: Any) -> Iterator[LiveTensor | Stop | None]:
        """The tensors of a scratch owner, short of any module."""
        self._enters_modules = False
        self._queue.append((_Place("", "", None, None), "", owner, 0, "scratch"))
        while self._queue and self._budget > 0:
            yield from self._visit(*self._queue.popleft())

    def of_module(self, module: nn.Module, model: str, prefix: str) -> Iterator[LiveTensor]:
        """The tensors of one module and of its helper objects."""
        self.seen[id(module)] = module
        yield from self._own(_Place(model, prefix, module, None), module, "")
        while self._queue and self._budget > 0:
            for item in self._visit(*self._queue.popleft()):
                if type(item) is LiveTensor:
                    yield item

    def _too_many(self, model: str) -> Stop:
        self.is_repeatable = False
        return Stop(model, "", f"the model reaches more than {MAX_OBJECTS:,} objects", True)

    def _modules(self, model: str, root: nn.Module) -> Iterator[LiveTensor | Stop | None]:
        """A shared module is listed under each of its names, so that it shows when they come apart."""
        stack: list[tuple[str, nn.Module, tuple[nn.Module, ...], str]] = [("", root, (), "")]
        while stack:
            prefix, module, ancestors, scratch = stack.pop()
            self._budget -= 1
            if self._budget <= 0:
                yield self._too_many(model)
                return
            self.seen[id(module)] = module
            self._enter(module)
            if id(module) in self._scratch:
                scratch = "scratch: the engine says so"
            yield from self._own(_Place(model, prefix, module, ancestors[-1] if ancestors else None), module, scratch)
            line = (*ancestors, module)
            for name, child in reversed(list(module._modules.items())):
                if child is not None and not any(child is ancestor for ancestor in line):
                    stack.append((f"{prefix}{name}.", child, line, scratch))
            yield None

    def _enter(self, value: Any) -> None:
        parts: Sequence[Any] = ()
        if issubclass(type(value), nn.Module):
            parts = value._parameters, value._buffers, value._modules
            parts = (*parts, value._non_persistent_buffers_set) if value._buffers else parts
            # TorchScript keeps them in objects of its own.
            self.is_repeatable &= isinstance(parts[0], dict)
        elif type(value) is types.FunctionType and value.__closure__:
            parts = value.__closure__, *value.__closure__
        elif type(value) is types.MappingProxyType:
            parts = gc.get_referents(value)
            self.is_repeatable &= isinstance(parts[0], dict)
        for part in (value, *parts):
            self.entered[id(part)] = part

    def _own(self, place: _Place, module: nn.Module, scratch: str) -> Iterator[LiveTensor]:
        """Its parameters and buffers. Its other attributes join the queue."""
        for name, parameter in list(module._parameters.items()):
            if parameter is not None:
                yield from self._tensor(place, name, parameter, Kind.PARAMETER, 0, "")
        for name, tensor in list(module._buffers.items()):
            if tensor is not None:
                kind = Kind.NON_PERSISTENT if name in module._non_persistent_buffers_set else Kind.BUFFER
                yield from self._tensor(place, name, tensor, kind, 0, scratch)
        fields = vars(module)
        names = [name for name, value in fields.items() if name not in MODULE_FIELDS and type(value) not in ATOMS]
        self._enqueue(place, "", [(name, fields[name]) for name in sorted(names)], 0, scratch)

    def _enqueue(self, place: _Place, path: str, items: Iterable[tuple[Any, Any]], depth: int, scratch: str) -> None:
        names: set[str] = set()
        for label, value in items:
            if type(value) in ATOMS:
                continue
            name = label if type(label) is str else _label(label)
            while name in names:  # Keys such as 1 and "1" must not hide one another.
                name += "'"
            names.add(name)
            if self._ends_at and self._ends_at(name, value):
                continue
            self._queue.append((place, f"{path}.{name}" if path else name, value, depth + 1, scratch))

    def _tensor(
        self, place: _Place, path: str, tensor: torch.Tensor, kind: Kind, depth: int, scratch: str
    ) -> Iterator[LiveTensor]:
        shuffled = engines.is_shuffled(tensor)
        plain = is_plain(tensor)
        self.entered[id(tensor)] = tensor
        self.is_repeatable &= plain and not is_lazy(tensor)
        for suffix, inner, is_copy in [("", tensor, False)] if plain else _unwrap(tensor):
            name = place.prefix + path + suffix
            yield LiveTensor(
                place.model, name, inner, kind, place.module, path + suffix, place.parent, scratch, is_copy, shuffled
            )
        if plain and tensor.__dict__ and id(tensor) not in self.seen:
            self.seen[id(tensor)] = tensor
            self._enqueue(place, path, list(tensor.__dict__.items()), depth, scratch)

    def _visit(
        self, place: _Place, path: str, value: Any, depth: int, scratch: str
    ) -> Iterator[LiveTensor | Stop | None]:
        self._budget -= 1
        name = place.prefix + path
        if issubclass(type(value), torch.Tensor):  # `isinstance` would ask a proxy, which may raise.
            yield from self._tensor(place, path, value, Kind.ATTRIBUTE, depth, scratch)
            return
        yield None
        if id(value) in self.seen or is_machinery(type(value)):  # type: ignore[arg-type]
            return
        try:
            fields = fields_of(value)
        except Exception as error:  # Any object at all can hang on a module, and none may break a check.
            self.is_repeatable = False
            if not scratch:
                yield Stop(place.model, name, f"it cannot be looked into ({error})", True)
            return
        is_engine = bool(fields) and (value is self._engine or engines.is_engine(attributes_of(value)))
        if not is_engine:
            self._enter(value)
        if not fields:
            return
        self.seen[id(value)] = value
        if is_engine:
            if not scratch:
                yield Stop(place.model, name, "it leads out of the model, into the engine", False)
            return
        if isinstance(value, nn.Module):
            if not self._enters_modules:
                return
        elif not scratch and (role := "the engine says so" if id(value) in self._scratch else _role(value)):
            scratch, depth = f"scratch: {role}", 0
        if scratch and depth >= MAX_SCRATCH_DEPTH:
            return
        if depth >= MAX_DEPTH:
            yield Stop(place.model, name, f"it lies more than {MAX_DEPTH} objects deep", True)
            return
        self._enqueue(place, path, fields, depth, scratch)


def _role(value: Any) -> str | None:
    role = engines.scratch_role(type(value))  # type: ignore[arg-type]
    return role and f"it belongs to {role}"


def _label(key: Any) -> str:
    """A name for a dictionary key that is the same in every walk and every process."""
    if isinstance(key, str | int | float | enum.Enum | torch.dtype | torch.device) or key is None:
        return str(key)
    return f"({','.join(map(_label, key))})" if isinstance(key, tuple) else f"<{type(key).__name__}>"


@functools.lru_cache(maxsize=4096)
def is_machinery(cls: type) -> bool:
    package = f"{cls.__module__}."
    return issubclass(cls, type | types.ModuleType | enum.Enum) or any(
        package.startswith(f"{name}.") for name in (*_MACHINERY, "weighbridge.checker", "weighbridge.agent")
    )


@functools.lru_cache(maxsize=4096)
def _slots(cls: type) -> tuple[tuple[str, Any], ...]:
    members = ((name, member) for base in cls.__mro__ for name, member in vars(base).items())
    return tuple((name, member) for name, member in members if isinstance(member, types.MemberDescriptorType))


def has_attributes(value: Any) -> bool:
    try:
        return isinstance(object.__getattribute__(value, "__dict__"), dict)
    except (AttributeError, TypeError):
        return False


@functools.lru_cache(maxsize=4096)
def has_members(cls: type) -> bool:
    """Whether a search finds more in such an object than its attributes and its items as a dictionary."""
    if issubclass(cls, torch.Tensor | nn.Module):
        return False
    containers = _COLLECTIONS | types.MappingProxyType | types.CellType
    return issubclass(cls, containers | types.FunctionType | types.MethodType) or bool(_slots(cls))  # type: ignore[arg-type]


def attributes_of(value: Any) -> dict[str, Any]:
    """The instance's dictionary, without running a `__getattr__` that might build or fetch something."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def fields_of(value: Any) -> list[tuple[Any, Any]]:
    """What an object holds. No property or other code of the object's own runs."""
    if isinstance(value, torch.ScriptObject):
        raise TypeError("TorchScript objects are opaque")
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = ((name, cell.cell_contents) for name, cell in cells if _is_filled(cell))
        return [(name, item) for name, item in held if isinstance(item, torch.Tensor)]
    if isinstance(value, types.MethodType):
        return [("__self__", value.__self__)]
    fields: list[tuple[Any, Any]] = []
    if isinstance(value, nn.Module):
        fields += [*value._parameters.items(), *value._buffers.items(), *value._modules.items()]
        return fields + [item for item in vars(value).items() if item[0] not in MODULE_FIELDS]
    if isinstance(value, dict):
        fields += dict.items(value)
    elif isinstance(value, types.MappingProxyType):
        fields += value.items()
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        fields += zip(value._fields, value, strict=False)
    elif isinstance(value, _COLLECTIONS) and not ATOMS.issuperset(map(type, value)):
        fields += enumerate(value)
    fields += attributes_of(value).items()
    for name, member in _slots(type(value)):  # type: ignore[arg-type]
        try:
            fields.append((name, member.__get__(value)))
        except AttributeError:
            continue
    return [field for field in fields if type(field[1]) not in ATOMS]


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _unwrap(tensor: torch.Tensor) -> list[tuple[str, torch.Tensor, bool]]:
    """(suffix, plain tensor, is it a copy) for what a wrapper holds; the wrapper itself if it cannot be opened."""
    inner: Mapping[str, Any] = {}
    is_copy = False
    if hasattr(tensor, "__tensor_flatten__"):
        inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        inner = attributes_of(tensor)
    elif tensor.is_meta:
        pass
    elif tensor.is_quantized:
        inner, is_copy = {"dequantized": tensor.dequantize()}, True
    elif tensor.is_nested:
        inner = {str(index): part for index, part in enumerate(tensor.detach().unbind())}
    elif tensor.layout is torch.sparse_coo:
        inner = {"indices": tensor.detach()._indices(), "values": tensor.detach()._values()}
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        inner = {"rows": tensor.crow_indices(), "cols": tensor.col_indices(), "values": tensor.detach().values()}
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        inner = {"cols": tensor.ccol_indices(), "rows": tensor.row_indices(), "values": tensor.detach().values()}
    elif tensor.is_mkldnn:
        inner, is_copy = {"dense": tensor.detach().to_dense()}, True
    found = [
        (f".{name}{suffix}", plain, is_copy or copied)
        for name, part in inner.items()
        if isinstance(part, torch.Tensor) and part is not tensor
        for suffix, plain, copied in ([("", part, False)] if is_plain(part) else _unwrap(part))
    ]
    return found or [("", tensor, False)]
