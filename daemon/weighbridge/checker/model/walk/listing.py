"""Lists the distinct tensors that models reach, and uses the list again for as long as nothing has moved."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from weighbridge.checker.fingerprint.devices.mapped import unmapped_among
from weighbridge.checker.fingerprint.tensors import unreadable
from weighbridge.checker.model import engines
from weighbridge.checker.model.walk.search import Identity, Key, Kind, LiveTensor, Search, Stop
from weighbridge.checker.model.walk.trail import STRIDE, Followed, Trail
from weighbridge.checker.pauses import paced, pause_point, slices_so_far

_FACTS: tuple[Callable[[torch.Tensor], Any], ...] = (
    *map(operator.attrgetter, ("device", "dtype", "shape")),
    *(torch.Tensor.data_ptr, torch.Tensor.stride, torch.Tensor.is_conj, torch.Tensor.is_neg),
)


def identity(tensor: torch.Tensor) -> Identity:
    shape, strides = tensor.shape, tensor.stride()
    return tensor.device, tensor.data_ptr(), tensor.dtype, shape, strides, tensor.is_conj(), tensor.is_neg()


@dataclass(slots=True)
class Listing:
    entries: list[LiveTensor] = field(default_factory=list)
    """One for each distinct tensor."""
    by_name: dict[Key, LiveTensor] = field(default_factory=dict)
    in_scratch: list[tuple[Key, Key]] = field(default_factory=list)
    """Further names that lie in a scratch owner, each with the tensor's first name."""
    problems: dict[Key, str] = field(default_factory=dict)
    """Why an entry cannot be read."""
    stops: list[Stop] = field(default_factory=list)
    reached: frozenset[int] = frozenset()
    """The ids of the scratch owners that are part of a model."""
    notes: Callable[[], dict[str, Any]] = dict
    """Call it once at most. See `Memo`."""


def list_tensors(reach: Search, scratch: Sequence[Any]) -> Listing:
    listing, found = Listing(), []
    for item in paced(reach):
        if isinstance(item, LiveTensor):
            found.append(item)
        elif item is not None:
            listing.stops.append(item)
    distinct: dict[Identity, LiveTensor] = {}
    # Of a tensor's names, the one that a loader knows decides what it is, and one in a scratch owner never does.
    for entry in paced(sorted(found, key=lambda one: (one.kind is not Kind.PARAMETER, bool(one.excluded)))):
        while entry.key in listing.by_name:
            entry.name += "'"
        if problem := unreadable(entry.tensor):
            listing.problems[entry.key] = problem
        elif entry.tensor.numel():
            entry.identity = identity(entry.tensor)
        first = distinct.setdefault(entry.identity, entry) if entry.identity else entry
        if first is not entry and entry.excluded:
            listing.in_scratch.append((entry.key, first.key))
            continue
        listing.by_name[entry.key] = first
        if first is entry:
            listing.entries.append(entry)
        else:
            first.aliases += (entry.key,)
    listing.reached = frozenset(reach.seen.keys() & map(id, scratch))
    return listing


class _Template:
    """A listing in which places on a trail stand for the engine's objects."""

    def __init__(self, listing: Listing, objects: Sequence[Any], scratch: Sequence[Any]) -> None:
        place = {id(one): at for at, one in paced(enumerate(objects))} | {id(None): -1}
        order = {id(entry): at for at, entry in enumerate(listing.entries)}

        def column(name: str) -> list[Any]:
            pause_point()
            return list(map(operator.attrgetter(name), listing.entries))

        self.ids = frozenset(place)
        self.owners = self.ids.intersection(map(id, scratch))
        self.memo = Memo()
        self._tensors = [at for at, one in paced(enumerate(objects)) if issubclass(type(one), torch.Tensor)]
        self._held = [[place[id(one)] for one in column(name)] for name in ("tensor", "module", "parent")]
        self._plain = list(
            map(column, ("model", "name", "kind", "attribute", "excluded", "is_copy", "aliases", "identity"))
        )
        self._names, self._named = list(listing.by_name), [order[id(one)] for one in listing.by_name.values()]
        self._rest = listing.in_scratch, listing.problems, listing.stops, listing.reached

    def tensors(self, objects: Sequence[Any]) -> list[torch.Tensor]:
        return list(map(objects.__getitem__, self._tensors))

    def fill(self, found: Followed) -> Listing:
        at = [*found.objects, None].__getitem__
        tensors, modules, parents = (list(map(at, places)) for places in self._held)
        models, names, kinds, attributes, excluded, copies, aliases, identities = self._plain
        shuffled = [bool(tensor.__dict__) and engines.is_shuffled(tensor) for tensor in tensors]
        columns = models, names, tensors, kinds, modules, attributes, parents, excluded, copies, shuffled, aliases
        entries = list(paced(map(LiveTensor, *columns, identities)))
        by_name = dict(zip(self._names, map(entries.__getitem__, self._named), strict=True))
        return Listing(entries, by_name, *self._rest, partial(self.memo.notes, found.constants))


def _facts_of(tensors: Sequence[torch.Tensor]) -> list[list[Any]]:
    """All that decides whether each can be read, and which are the same."""
    facts: list[list[Any]] = []
    for first in paced(range(0, len(tensors), STRIDE)):
        some = tensors[first : first + STRIDE]
        with torch._C.DisableTorchFunctionSubclass():
            facts += [list(map(fact, some)) for fact in _FACTS]
            facts.append(list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, some))))
            facts.append(unmapped_among(some))
    return facts


class Memo:
    """What checks have worked out about the models. It lasts while the same tensors lie in the same places."""

    def __init__(self) -> None:
        self._constants: list[Any] = []
        self._notes: dict[str, Any] = {}

    def notes(self, constants: Iterable[Any]) -> dict[str, Any]:
        """They are emptied when a number, a flag or a word that the models hold has changed."""
        if (now := list(constants)) != self._constants:
            self._constants, self._notes = now, {}
        return self._notes


class _Last(NamedTuple):
    roots: tuple[list[str], int]
    trail: Trail
    facts: list[list[Any]]
    template: _Template | None


class Lister:
    """Lists one checker's models."""

    def __init__(self) -> None:
        self._last: _Last | None = None

    def listing(self, models: Mapping[str, Any], scratch: Sequence[Any], engine: Any) -> Listing:
        roots, names, last, unmoved = [*models.values()], (list(models), id(engine)), self._last, False
        if last and last.roots == names and (found := last.trail.follow(roots)):
            template = last.template
            unmoved = (
                _facts_of(template.tensors(found.objects) if template else _tensors_among(found.objects)) == last.facts
            )
            if template and unmoved and template.owners == template.ids.intersection(map(id, scratch)):
                return template.fill(found)

        self._last, began, reach = None, slices_so_far(), Search(models, scratch, engine)
        listing = list_tensors(reach, scratch)
        trail = Trail(roots, reach.entered, reach.seen.keys() - reach.entered.keys()) if reach.is_repeatable else None
        if trail and (found := trail.follow(roots)) and reach.entered.keys() <= set(map(id, found.objects)):
            facts, template = _facts_of(_tensors_among(found.objects)), None
            # If the engine ran during the search, only a trail that was the same before it vouches for it.
            if slices_so_far() == began or (last and unmoved and trail.is_like(last.trail) and facts == last.facts):
                template = _Template(listing, found.objects, scratch)
                listing.notes = partial(template.memo.notes, found.constants)
            self._last = _Last(names, trail, facts, template)
        return listing


def _tensors_among(objects: Sequence[Any]) -> list[torch.Tensor]:
    return [one for one in paced(objects) if issubclass(type(one), torch.Tensor)]
