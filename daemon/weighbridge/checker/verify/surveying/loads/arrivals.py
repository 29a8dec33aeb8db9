"""Watches the tensors that go into a model's loader. What it rewrites can then be proved against a manifest alone.

reference == the tensor that arrived --(the family's transform)--> what we made of it == live bytes now
"""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from weighbridge.checker.fingerprint.tensors import unreadable
from weighbridge.checker.model.describe import Describer, modules_of, weights_of
from weighbridge.checker.model.families.spellings import spelling
from weighbridge.checker.model.slices import slice_of
from weighbridge.checker.names import kind_of, unwrapped
from weighbridge.checker.verify.surveying.loads.first_load import FirstLoad
from weighbridge.checker.verify.surveying.matching.rewritten import ARRIVALS, Arrival, Target

KEPT = 4
"""A restore brings back what an earlier load made."""

_log = logging.getLogger("weighbridge.checker")


@dataclass
class _Watch:
    targets: dict[str, tuple[Target, deque[Arrival]]]
    """By the spelling of their checkpoint names."""
    kinds: set[str] | None
    """For a family without a row: the kinds of tensor that its loader has been seen to load."""
    first: FirstLoad | None = None
    """During a load that brings another kind."""
    new_kinds: set[str] = field(default_factory=set)


_WATCHES: weakref.WeakKeyDictionary[nn.Module, _Watch] = weakref.WeakKeyDictionary()


@contextmanager
def watching(root: nn.Module, describe: Callable[[], Describer], tensors: Iterable[Any]) -> Iterator[Iterable[Any]]:
    """Around one load. Yields what the loader is to read in place of `tensors`."""
    if root not in _WATCHES:
        _WATCHES[root] = _Watch({}, None)
        with _harmless():
            _WATCHES[root] = _begin(describe())
    watch = _WATCHES[root]
    if not watch.targets and watch.kinds is None:
        yield tensors
        return

    def noted(item: Any) -> Any:
        with _harmless():
            _note(watch, describe, *item[:2])
        return item

    try:
        if isinstance(tensors, Collection):  # A loader may read it twice, or by name.
            for item in tensors.items() if isinstance(tensors, Mapping) else tensors:
                noted(item)
        yield map(noted, tensors) if isinstance(tensors, Iterator) else tensors
        if watch.first is not None and watch.kinds is not None:
            watch.kinds |= watch.new_kinds
            with _harmless():
                watch.first.finish()
    finally:
        watch.first, watch.new_kinds = None, set()


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Exception:
        _log.exception("Weighbridge could not follow a load")


def _begin(describer: Describer) -> _Watch:
    watch = _Watch({}, None if describer.family.known else set())
    arrivals = ARRIVALS[describer.root] = {}
    for prefix, module, parent in modules_of(describer.root):
        if not any(describer.family.is_rewritten(prefix + leaf) for leaf in weights_of(module)):
            continue
        for weight in describer.weights(describer.layer(prefix, module, parent)):
            if weight.rewrite is None:
                continue
            (leaf, local), layout = next(iter(weight.tensors.items())), weight.layouts[0]
            name = layout.parts[0].name_of(leaf)
            if piece := slice_of(weight, layout, 0, leaf, local, [name], None):
                target = Target(weight.rewrite, replace(piece, view=piece.view.new_empty(0)))
                kept = arrivals.setdefault(unwrapped(local.name), deque(maxlen=KEPT))
                watch.targets[spelling(describer.family.renamed(name))] = target, kept
    return watch


def _note(watch: _Watch, describe: Callable[[], Describer], name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor) or unreadable(tensor):
        return
    if watch.targets and ".experts." not in name and (found := watch.targets.get(spelling(name))):
        target, kept = found
        if tensor.shape == target.piece.spec.shape:
            kept.appendleft(target.arrival(tensor))
        else:
            kept.clear()
    if watch.kinds is not None and (kind := kind_of(name)) not in watch.kinds:
        watch.new_kinds.add(kind)
        watch.first = watch.first or FirstLoad(describe())
        watch.first.note(name, tensor)
