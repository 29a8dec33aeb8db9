"""Tells whether a search for tensors would still find the same, in a fraction of the time that searching takes.

It keeps none of the engine's objects, which an update may want to free. It reaches each again from the one that holds
it, so an object that has merely been given a dead one's address is looked into like any other.
"""

import enum
import gc
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from weighbridge.checker.model.walk.search import ATOMS, has_attributes, has_members
from weighbridge.checker.pauses import paced, pause_point

STRIDE = 512
"""Objects that are looked into at a time."""


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: [items[at] for at in places]


class _Stretch:
    """Some of the trail's objects, and what they hold."""

    def __init__(self, objects: list[Any], places: Iterable[int], entered: Collection[int], known: set[int]) -> None:
        """Adds to `objects` and `known` those that join the trail here."""
        self._holders = list(map(_picker, _holders(objects, places)))
        held, outline = self._contents(objects)
        kinds = list(map(type, held))
        constants = {kind for kind in set(kinds) if kind in ATOMS or issubclass(kind, enum.Enum | type)}
        self._is_constant = bytes(map(constants.__contains__, kinds))
        followed, repeated = [], []
        for at in itertools.compress(itertools.count(), map(operator.not_, self._is_constant)):
            if (key := id(held[at])) in known:
                repeated.append(at)
            elif key in entered:
                known.add(key)
                followed.append(at)
        self._followed, self._met = len(followed), _picker(followed + repeated)
        self.outline = outline, list(map(id, self._met(held)))
        objects += self._met(held)[: self._followed]

    def follow(self, objects: list[Any]) -> Iterator[Any] | None:
        """Adds to `objects` those that join the trail here. Returns the numbers, flags and words among what is held."""
        try:
            held, outline = self._contents(objects)
        except (AttributeError, TypeError):  # An object's class was changed during a pause, or a key's hash.
            return None
        if outline != self.outline[0] or list(map(id, met := self._met(held))) != self.outline[1]:
            return None
        objects += met[: self._followed]
        return itertools.compress(held, self._is_constant)

    def _contents(self, objects: Sequence[Any]) -> tuple[list[Any], tuple[object, ...]]:
        """What they hold, and all that a search goes by but the identity of that: sizes, keys and types."""
        owners, items, others, sets = (pick(objects) for pick in self._holders)
        dicts = [*items, *map(object.__getattribute__, owners, itertools.repeat("__dict__"))]
        sizes, members = list(map(dict.__len__, dicts)), list(map(gc.get_referents, others))
        dicts = list(itertools.compress(dicts, sizes))
        held = list(itertools.chain(*map(dict.values, dicts), *members))
        keys = hash(tuple(itertools.chain(*map(dict.keys, dicts), *map(set.__iter__, sets))))
        return held, (sizes, list(map(len, members)), keys, list(map(type, held)))


class Followed(NamedTuple):
    objects: list[Any]
    constants: Iterator[Any]
    """The numbers, flags and words that they hold, which decide nothing about a search."""


class Trail:
    def __init__(self, roots: Sequence[Any], entered: Collection[int], passed: Collection[int]) -> None:
        """It leads through the objects with the ids `entered`. A search knew those `passed`, and did not enter them."""
        self._roots, self._stretches = [(id(root), type(root)) for root in roots], []
        objects, known, done = list(roots), {*map(id, roots), *passed}, 0
        while done < len(objects):
            pause_point()
            places, done = range(done, min(done + STRIDE, len(objects))), min(done + STRIDE, len(objects))
            self._stretches.append(
                _Stretch(objects, [at for at in places if id(objects[at]) in entered], entered, known)
            )

    def is_like(self, other: "Trail") -> bool:
        return [one.outline for one in self._stretches] == [one.outline for one in other._stretches]

    def follow(self, roots: Sequence[Any]) -> Followed | None:
        """None if any object on the trail holds something else than it did."""
        if [(id(root), type(root)) for root in roots] != self._roots:
            return None
        objects, constants = list(roots), []
        for stretch in paced(self._stretches):
            if (own := stretch.follow(objects)) is None:
                return None
            constants.append(own)
        return Followed(objects, itertools.chain(*constants))


def _holders(objects: Sequence[Any], places: Iterable[int]) -> list[list[int]]:
    """The places of those with attributes, of dictionaries, of those with other members, and of sets."""
    groups: list[list[int]] = [[], [], [], []]
    for at in places:
        kind: Any = type(objects[at])
        if kind is dict:
            groups[1].append(at)
            continue
        tests = has_attributes(objects[at]), issubclass(kind, dict), has_members(kind), issubclass(kind, set)
        for group in itertools.compress(groups, tests):
            group.append(at)
    return groups
