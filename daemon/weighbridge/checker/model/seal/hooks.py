"""Puts the seal around an engine's post-processing. Whatever goes wrong here, the engine's own work goes on."""

import dis
import functools
import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from weighbridge.checker.errors import BadInput
from weighbridge.checker.hints import Hints
from weighbridge.checker.model import engines
from weighbridge.checker.model.describe import Describer, family_for, modules_of, weights_of
from weighbridge.checker.model.family import Family
from weighbridge.checker.model.seal.descriptions import Descriptions
from weighbridge.checker.model.seal.held import own_tensors
from weighbridge.checker.model.seal.history import without_proof
from weighbridge.checker.model.seal.passes import Logged, begin, finish
from weighbridge.checker.model.seal.record import SEALS, Loads, seal_of
from weighbridge.checker.model.seal.step import Step
from weighbridge.checker.model.seal.twins import TwinStep
from weighbridge.checker.report import TARGET

_log = logging.getLogger("weighbridge.checker")


Watcher = Callable[[nn.Module, Callable[[], Describer], Iterable[Any]], AbstractContextManager[Iterable[Any]]]
"""Entered around each load with the named tensors. The loader reads what it yields."""


class _Load(NamedTuple):
    """What is asked once for each load. That does for modules without experts, since only experts move."""

    number: int
    hints: Hints
    descriptions: Descriptions


@dataclass
class _Model:
    root: weakref.ref[nn.Module]
    name: str = TARGET
    hints: Callable[[], Hints] = Hints
    loads: Loads = field(default_factory=Loads)
    watcher: Watcher | None = None
    loading: bool = False
    family: Family | None = None
    latest: _Load | None = None

    def load(self) -> _Load:
        if self.latest is None or self.latest.number != self.loads.count:
            self.latest = _Load(self.loads.count, self.hints(), Descriptions())
        return self.latest

    def describer(self, root: nn.Module) -> Describer:
        return Describer(self.name, root, self.hints(), self.family)


class _Place(NamedTuple):
    model: _Model
    prefix: str
    parent: weakref.ref[nn.Module] | None


_MODELS: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
_PLACES: weakref.WeakKeyDictionary[nn.Module, _Place] = weakref.WeakKeyDictionary()
_WRAPPERS: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
_ONLY_RETURN = {"RESUME", "NOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST"}
_open = threading.local()


@contextmanager
def sealing(model: nn.Module, hints: Hints | None = None) -> Iterator[None]:
    """Around a step that repacks, shuffles or quantises a model's weights, once they are loaded.

    A verify then proves the result against the checkpoint or a manifest. `hints` are as for `WeightChecker`.
    """
    if not isinstance(model, nn.Module):
        raise BadInput(f"a {type(model).__name__} is not an nn.Module, so it cannot be sealed")
    note_load(model)
    describer, loads = Describer(TARGET, model, hints or Hints()), _model(model).loads
    places: dict[nn.Module, Step] = {}
    for prefix, module, parent in modules_of(model):
        if module not in places and (weights_of(module) or module in SEALS):
            places[module] = Step(describer, prefix, parent, loads)
    steps, inside = begin(places), _inside()
    inside.update(places)
    try:
        yield
    finally:
        inside.difference_update(places)
    now = {prefix: module for prefix, module, _ in modules_of(model)}
    finish({now[one.prefix]: steps.get(module) for module, one in places.items() if one.prefix in now})


def note_load(root: Any) -> None:
    """The model is being given weights. A difference from its seals is then put down to that."""
    if isinstance(root, nn.Module):
        _model(root).loads.count += 1


@contextmanager
def reloading(root: nn.Module) -> Iterator[None]:
    """Around a load that only writes again what the model should hold. It is no update, and nothing arrives."""
    model = _model(root)
    count, was_loading, model.loading = model.loads.count, model.loading, True
    try:
        yield
    finally:
        model.loads.count, model.loading = count, was_loading
        for module in root.modules():
            if (seal := seal_of(module)) is not None and seal.loads_then > count:
                SEALS[module] = replace(seal, loads_then=count)


def follow(root: nn.Module, name: str, hints: Callable[[], Hints], watcher: Watcher | None = None) -> None:
    """Seals each of the model's modules whenever its engine post-processes it. Call it before the first load."""
    model = _model(root)
    model.name, model.hints, model.watcher, model.latest = name, hints, watcher, None
    _wrap(type(root), engines.LOAD_METHOD, _around_load)
    _enlist(root, model)


def _model(root: nn.Module) -> _Model:
    return _MODELS.setdefault(root, _Model(weakref.ref(root)))


def _enlist(root: nn.Module, model: _Model) -> None:
    places: dict[nn.Module, _Place] = {}
    methods: dict[type, None] = {}
    for prefix, module, parent in modules_of(root):
        if module not in places and (method := engines.post_processor(module)) is not None:
            places[module] = _Place(model, prefix, None if parent is None else weakref.ref(parent))
            methods[type(method)] = None
    for cls in methods:
        if not _only_returns(getattr(cls, engines.POST_PROCESS_METHOD, None)):
            _wrap(cls, engines.POST_PROCESS_METHOD, _around_step)
    _PLACES.update(places)
    model.family = family_for(root)


def _only_returns(step: object) -> bool:
    """As SGLang's step for an embedding does. It leaves nothing to seal."""
    return inspect.isfunction(step) and _ONLY_RETURN.issuperset(map(dis.opname.__getitem__, step.__code__.co_code[::2]))


def _wrap(cls: type, name: str, around: Callable[..., Any]) -> None:
    """On the class, so that it holds on every path by which the engine gets there."""
    original = getattr(cls, name, None)
    if not callable(original) or original in _WRAPPERS:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(original, *args, **kwargs), *args, *kwargs.values())

    _WRAPPERS.add(wrapper)
    setattr(cls, name, wrapper)


def _around_load(load: functools.partial[Any], root: nn.Module, *given: Any) -> Any:
    model = _MODELS.get(root)
    if model is None:
        return load()
    if SEALS and not model.loads.count:
        _settle_provisional(root, model)
    model.loads.count += 1
    nested, model.loading = model.loading, True  # A loader may call that of its base class.
    try:
        if nested or model.watcher is None or not given:
            return load()
        with model.watcher(root, functools.partial(model.describer, root), given[0]) as tensors:
            if len(load.args) > 1:
                return load.func(root, tensors, *load.args[2:], **load.keywords)
            return load(**{next(iter(load.keywords)): tensors})
    finally:
        model.loading = nested
        if model.loads.count == 1:
            _enlist(root, model)  # Some models swap modules or methods as they load.


def _settle_provisional(root: nn.Module, model: _Model) -> None:
    for prefix, module, _ in modules_of(root):
        if (seal := seal_of(module)) is not None:
            del SEALS[module]
            try:
                SEALS[module] = without_proof(seal, own_tensors(module, model.name, prefix), model.hints())
            except Exception:
                _log.exception("Weighbridge could not read the seal of %s", prefix)


def _around_step(step: Callable[[], Any], *args: Any) -> Any:
    module = next((arg for arg in args[1:] if isinstance(arg, nn.Module)), None)
    place, inside = None if module is None else _PLACES.get(module), _inside()
    root = place.model.root() if place else None
    if module is None or place is None or root is None or module in inside:  # One method may call another's.
        return step()
    begun = None
    with Logged([place.prefix]):
        begun = _begin_one(module, place, root)
    inside.add(module)
    try:
        result = step()
    finally:
        inside.discard(module)
    with Logged([place.prefix]):
        if isinstance(begun, TwinStep) and begun.finish_alike(module):
            return result
    finish({module: begun})
    return result


def _begin_one(module: nn.Module, place: _Place, root: nn.Module) -> Step | None:
    model, load = place.model, place.model.load()
    where = place.prefix, place.parent() if place.parent else None, model.loads
    twin = TwinStep(Describer(model.name, root, load.hints, model.family), *where)
    if twin.begin_alike(module, load.descriptions):
        return twin
    return begin({module: Step(model.describer(root), *where)}).get(module)


def _inside() -> set[nn.Module]:
    inside: set[nn.Module] = vars(_open).setdefault("modules", set())
    return inside
