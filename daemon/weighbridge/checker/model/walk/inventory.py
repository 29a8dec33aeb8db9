"""Sorts the tensors that a model reaches into those to check, their aliases, and those left out."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from weighbridge.checker import formats
from weighbridge.checker.fingerprint.devices.mapped import unmapped_among
from weighbridge.checker.fingerprint.tensors import is_plain, unreadable
from weighbridge.checker.hints import Hints
from weighbridge.checker.model import engines
from weighbridge.checker.model.describe import Describer, modules_of, rows_of
from weighbridge.checker.model.experts import logical_experts
from weighbridge.checker.model.sharding import Layer
from weighbridge.checker.model.walk.listing import Lister, list_tensors
from weighbridge.checker.model.walk.search import Key, Kind, LiveTensor, Search
from weighbridge.checker.model.weights import SHUFFLED, LiveWeight, Rows
from weighbridge.checker.names import Patterns, layer_of
from weighbridge.checker.pauses import guard, is_sliced, paced
from weighbridge.checker.report import Unchecked

UNREADABLE = "unreadable"
MAX_GAPS = 5
"""Named in a report; the rest are counted."""


@dataclass(slots=True)
class Inventory:
    """The tensors of an engine's models at one moment."""

    models: Mapping[str, Any]
    hints: Hints
    entries: list[LiveTensor] = field(default_factory=list)
    """One for each distinct tensor that is to be checked."""
    by_name: dict[Key, LiveTensor] = field(default_factory=dict)
    """The same, under every name."""
    left_out: dict[Key, LiveTensor] = field(default_factory=dict)
    unchecked: list[Unchecked] = field(default_factory=list)
    holes: dict[Key, str] = field(default_factory=dict)
    """Places where weights may have been missed, and why. A check with holes cannot pass."""
    notes: Callable[[], dict[str, Any]] = dict
    """What earlier checks worked out. It is empty unless only values have changed since."""
    _modules: dict[str, list[tuple[str, nn.Module, nn.Module | None]]] = field(default_factory=dict)
    _describers: dict[str, Describer] = field(default_factory=dict)
    _layers: dict[Key, tuple[Layer, dict[str, LiveWeight]]] = field(default_factory=dict)
    _siblings: defaultdict[Key, dict[str, LiveTensor]] | None = None

    @property
    def gaps(self) -> list[str]:
        """The holes, as a short list of reasons."""
        return describe_holes(self.holes)

    def modules(self, model: str) -> list[tuple[str, nn.Module, nn.Module | None]]:
        """As `modules_of` gives them. Empty for a model that is no module."""
        if model not in self._modules:
            root = self.models[model]
            self._modules[model] = list(modules_of(root)) if isinstance(root, nn.Module) else []
        return self._modules[model]

    def describer(self, model: str) -> Describer:
        if model not in self._describers:
            self._describers[model] = Describer(model, self.models[model], self.hints)
        return self._describers[model]

    def weight_of(self, entry: LiveTensor) -> LiveWeight | None:
        """The weight that the tensor is a part of. A module is described when it is first asked about."""
        return None if entry.module is None else self._described(entry)[1].get(entry.name)

    def rows_of(self, entry: LiveTensor) -> tuple[Rows, ...]:
        """The tensor's fused parts, or a vocabulary and its padding."""
        if entry.module is None:
            return ()
        if entry.tensor.dim() < 2:  # Describing its module would take longer than reading it, and add nothing.
            layer = self.describer(entry.model).layer(entry.prefix, entry.module, entry.parent, {})
            return rows_of(layer, None, entry.attribute, entry.tensor)
        layer, weights = self._described(entry)
        return rows_of(layer, weights.get(entry.name), entry.attribute, entry.tensor)

    def states_padding(self, entry: LiveTensor, rows: int) -> bool:
        return engines.states_padding(entry.module, rows)

    def experts_of(self, entry: LiveTensor) -> tuple[int, ...]:
        """The logical expert in each slot of the tensor's first axis. Empty if that does not count experts."""
        return experts_of(entry, self.hints)

    def format_of(self, entry: LiveTensor) -> tuple[formats.Quantised | None, formats.Metadata, bool]:
        """The weight whose codes the tensor is, what the engine says of it, and whether it has scales at all."""
        if entry.tensor.dtype not in formats.CODE_DTYPES:
            return None, formats.Metadata(), False
        codes, siblings = entry.name.rpartition(".")[2], self.siblings(entry.key)
        scales, metadata = formats.companions(codes, entry.tensor, siblings), engines.metadata(entry.module, codes)
        if not scales:
            return None, metadata, False
        weight = self.weight_of(entry)
        if (weight and weight.kernel_layout == SHUFFLED) or any(siblings[name].shuffled for name in (codes, *scales)):
            return None, metadata, True
        return formats.find(codes, {name: one.tensor for name, one in siblings.items()}, metadata), metadata, True

    def is_loaded(self, entry: LiveTensor) -> bool:
        """Whether a reload is meant to rewrite the tensor."""
        root = self.models[entry.model]
        if entry.is_marked:
            return False
        if entry.in_adapter or (entry.kind is Kind.BUFFER and not engines.loads_buffers(root)):
            return False
        if entry.kind in (Kind.PARAMETER, Kind.BUFFER):
            return not entry.is_runtime_scale
        rule = entry.derived
        # If the source is skipped, it is not going to be loaded, and neither is what derives from it.
        return bool(
            rule
            and rule.reloaded
            and engines.has_loader(root)
            and (entry.model, entry.prefix + rule.source) not in self.left_out
        )

    def _described(self, entry: LiveTensor) -> tuple[Layer, dict[str, LiveWeight]]:
        if (key := (entry.model, entry.prefix)) not in self._layers:
            describer = self.describer(entry.model)
            layer = describer.layer(key[1], entry.module, entry.parent)
            weights = reversed(describer.weights(layer))  # Routed experts come before the shared one in their stack.
            self._layers[key] = layer, {local.name: weight for weight in weights for local in weight.tensors.values()}
        return self._layers[key]

    def siblings(self, key: Key) -> dict[str, LiveTensor]:
        """The tensors with the same holder, by the last part of their names."""
        if self._siblings is None:
            self._siblings = defaultdict(dict)
            for (model, name), entry in self.by_name.items():
                holder, _, last = name.rpartition(".")
                self._siblings[model, holder][last] = entry
        return self._siblings[key[0], key[1].rpartition(".")[0]]

    def skip(self, patterns: Patterns, reason: str = "skipped") -> None:
        """Leaves out the tensors that match, and the scales of quantised weights among them."""
        if not patterns:
            return
        self.holes = outside(self.holes, patterns, None)
        for entry in paced(self.entries):
            if pattern := patterns.match(entry.model, entry.name):
                siblings = self.siblings(entry.key) if entry.tensor.dtype in formats.CODE_DTYPES else {}
                scales = formats.companions(entry.name.rpartition(".")[2], entry.tensor, siblings)
                for member in (entry, *(siblings[name] for name in scales)):
                    member.excluded = member.excluded or f"{reason}: matches {pattern!r}"
        self.set_aside()

    def only(self, models: Collection[str] | None) -> None:
        """Leaves out the other models. A tensor that two models share belongs to the first."""
        if models is not None:
            self.holes = outside(self.holes, Patterns(), models)
            for entry in self.entries:
                if entry.model not in models:
                    entry.excluded = "its model was not selected"
            self.set_aside()

    def set_aside(self) -> None:
        """Moves the entries that have been given a reason out of those to check."""
        for entry in self.entries:
            if entry.excluded:
                self.unchecked.append(Unchecked(entry.name, entry.excluded, size_of(entry.tensor), entry.model))
                for key in (entry.key, *entry.aliases):
                    self.left_out[key] = self.by_name.pop(key)
        self.entries = [entry for entry in self.entries if not entry.excluded]
        self._siblings = None


def experts_of(entry: LiveTensor, hints: Hints) -> tuple[int, ...]:
    stack = engines.stack(entry.module, entry.attribute, entry.tensor, entry.name)
    if stack is None:
        return ()
    layer = layer_of(entry.name) if stack.layer is None else stack.layer
    rank = hints.placement.ep_rank if stack.rank is None else stack.rank
    return logical_experts(hints, entry.model, layer, len(entry.tensor), stack.shared, rank)


def size_of(tensor: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()


def walk(
    models: Mapping[str, Any],
    hints: Hints,
    *,
    scratch: Patterns | None = None,
    observed: Collection[Key] = (),
    engine: Any = None,
    lister: Lister | None = None,
) -> Inventory:
    """`scratch` is the user's word, `observed` what changed in warm-up passes, and `engine` an object not to enter."""
    if lister is None:
        listing = list_tensors(Search(models, hints.scratch, engine), hints.scratch)
    else:
        listing = lister.listing(models, hints.scratch, engine)
    result = Inventory(models, hints, listing.entries, listing.by_name, notes=cache(listing.notes))
    for stop in listing.stops:
        result.unchecked.append(Unchecked(stop.name, f"not searched: {stop.reason}", model=stop.model))
        if stop.serious and not (stop.name and scratch and scratch.match(stop.model, stop.name)):
            where = f" at {stop.name}" if stop.name else ""
            result.holes[stop.model, stop.name] = f"the search for tensors stopped{where}: {stop.reason}"

    named, pooled = _scratch_memory(hints, listing.reached, result)
    shared = (listing.by_name[first] for _, first in listing.in_scratch)
    pooled |= {_storage(entry.tensor) for entry in (*shared, *(one for one in listing.entries if one.excluded))} - {0}
    for entry in paced(listing.entries):
        if scratch and (pattern := scratch.match(entry.model, entry.name)):
            entry.excluded = f"scratch: matches {pattern!r}"
        elif entry.kind is not Kind.PARAMETER and not entry.excluded:
            entry.excluded = _scratch_reason(entry, observed, named, pooled)
    for key, first in listing.in_scratch:
        if (entry := result.by_name[first]).excluded and key not in result.by_name:
            result.by_name[key] = entry
            entry.aliases += (key,)
    for key, problem in listing.problems.items():
        if not (entry := result.by_name[key]).excluded:
            entry.excluded = f"{UNREADABLE}: {problem}"
            result.holes[key] = f"{entry.name} cannot be read: {problem}"
    result.set_aside()
    if is_sliced():
        guard(_still_there(result.entries))
    return result


def _still_there(entries: list[LiveTensor]) -> Callable[[], bool]:
    """Between slices an engine may, without a word, free a tensor's memory or write to a parameter."""
    tensors = [entry.tensor for entry in entries if entry.identity]
    addresses = [entry.identity[1] for entry in entries if entry.identity]
    with torch._C.DisableTorchFunctionSubclass():
        counted = [one.tensor for one in entries if one.kind is Kind.PARAMETER and not one.tensor.is_inference()]
        versions = [tensor._version for tensor in counted]

    def holds() -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            if unmapped_among(tensors):
                return False
            return list(map(torch.Tensor.data_ptr, tensors)) == addresses and [t._version for t in counted] == versions

    return holds


def outside(holes: Mapping[Key, str], skip: Patterns, models: Collection[str] | None) -> dict[Key, str]:
    """The holes that lie in what the caller wants checked. One without a name may lie anywhere."""
    return {
        (model, name): reason
        for (model, name), reason in holes.items()
        if not name or not (skip.match(model, name) or (models is not None and model not in models))
    }


def describe_holes(holes: Mapping[Key, str]) -> list[str]:
    rest = [f"{len(holes) - MAX_GAPS} more tensors or objects could not be read"] if len(holes) > MAX_GAPS else []
    return list(holes.values())[:MAX_GAPS] + rest


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) and not unreadable(tensor) else 0


def _scratch_memory(hints: Hints, reached: Collection[int], result: Inventory) -> tuple[set[int], set[int]]:
    """The tensors that the engine names as scratch, and the storages of its scratch owners."""
    named: set[int] = set()
    pooled: set[int] = set()
    for owner in hints.scratch:
        tensors = [item.tensor for item in paced(Search({}).within(owner)) if isinstance(item, LiveTensor)]
        storages = {_storage(tensor): tensor for tensor in tensors}
        storages.pop(0, None)
        if isinstance(owner, torch.Tensor | list | tuple | dict):
            named.update(map(id, tensors))
        elif id(owner) not in reached and (fresh := storages.keys() - pooled):
            size = sum(storages[address].untyped_storage().nbytes() for address in fresh)
            result.unchecked.append(
                Unchecked(f"<{type(owner).__name__}>", "scratch: the engine says so", size, count=len(fresh))
            )
        pooled.update(storages)
    return named, pooled


def _scratch_reason(entry: LiveTensor, observed: Collection[Key], named: set[int], pooled: set[int]) -> str:
    if entry.key in observed:
        return "scratch: it changed during warm-up passes"
    if any(cache in entry.attribute for cache in engines.CACHES):
        return "scratch: only loading reads it"
    if id(entry.tensor) in named:
        return "scratch: the engine says so"
    # An attention backend may well point at the RoPE table or at a derived weight. That makes neither of them scratch.
    is_view = pooled and entry.kind is Kind.ATTRIBUTE and _storage(entry.tensor) in pooled
    if not is_view or entry.is_table or entry.in_adapter or entry.derived:
        return ""
    return "scratch: it is a view of scratch memory"
