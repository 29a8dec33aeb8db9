"""The views of a weight that must be read before the step, so that any layout of a later reference has its sums."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from weighbridge.checker.fingerprint.keys import Sums, row_shift
from weighbridge.checker.model.family import Family
from weighbridge.checker.model.seal.forms import MOST_FORMS, NO_DIGITS, Form, blank, form_of
from weighbridge.checker.model.seal.record import InputKey, band_starts
from weighbridge.checker.model.slices import Slice, slices_for
from weighbridge.checker.model.weights import LiveWeight, LocalTensor, Part, Span, StoredLayout, Unmappable


class Cuts(NamedTuple):
    """All of a weight that decides its slices. It is the same in each layer."""

    tensors: tuple[tuple[str, Form, tuple[int, ...] | None, tuple[int, ...] | None], ...]
    layouts: tuple[tuple[tuple[object, ...], ...], ...]
    slots: int | None
    labels: tuple[str, ...]
    outputs: int
    inputs: Span | None
    input_padding: int
    scales_reversed: bool
    block: tuple[int, int] | None
    repeats: tuple[int, int]
    group: int

    @classmethod
    def of(cls, weight: LiveWeight, family: Family) -> Self:
        return cls(
            tuple([(leaf, form_of(own.tensor), own.start, own.whole) for leaf, own in weight.tensors.items()]),
            tuple(
                [
                    tuple([(part.path.translate(NO_DIGITS), *part[1:]) for part in parts])
                    for parts, _, _ in weight.layouts
                    # Reading across the grain is slow, and few families' checkpoints ask for it.
                    if family.transposed_experts or not (parts[0].stacked and parts[0].transposed)
                ]
            ),
            None if weight.experts is None else len(weight.experts),
            *_own_cuts(weight),
        )

    def weight(self, tensors: Sequence[torch.Tensor]) -> LiveWeight:
        """It has nothing but these facts, so that nothing else can have gone into readings that are used again."""
        pairs = zip(self.tensors, tensors, strict=True)
        return LiveWeight(
            {leaf: LocalTensor(leaf, tensor, start, whole) for (leaf, _, start, whole), tensor in pairs},
            [StoredLayout(list(map(Part._make, parts))) for parts in self.layouts],
            experts=None if self.slots is None else range(self.slots),
            **{name: getattr(self, name) for name in self._fields[3:]},
        )


_own_cuts = operator.attrgetter(*Cuts._fields[3:])


class Share(NamedTuple):
    """One input that a reading gives."""

    key: InputKey
    part: int | None
    band_rows: int
    factors: Sums | None
    """They key the rows' sums for where this layout puts them."""
    starts: npt.NDArray[np.intp] | None
    """The first row of each band, if the reading has a sum for each row."""


class _Reading(NamedTuple):
    """Layouts that put the same view at different rows share one reading of it."""

    piece: Slice
    view: tuple[torch.Size, tuple[int, ...], int] | None
    """Its shape, strides and offset in its tensor. None if it is the tensor."""
    shares: list[Share]


def readings_of(at: int, weight: LiveWeight, family: Family) -> Iterator[tuple[Slice, list[Share]]]:
    """Each slice to read, and what it gives. `at` is the weight's place in its seal."""
    cuts = Cuts.of(weight, family)
    if (readings := _for_any_memory(at, cuts)) is None:
        readings = _readings(at, cuts.weight([own.tensor for own in weight.tensors.values()]))
    for piece, place, shares in readings:
        view = piece.view
        if view.is_meta:
            view = weight.tensors[shares[0].key.leaf].tensor
            view = view.as_strided(*place[:2], view.storage_offset() + place[2]) if place else view
        yield replace(piece, view=view), shares


@functools.lru_cache(maxsize=MOST_FORMS)
def _for_any_memory(at: int, cuts: Cuts) -> list[_Reading] | None:
    """None if a slice is a copy, and not a view."""
    weight = cuts.weight([blank(form) for _, form, _, _ in cuts.tensors])
    readings = _readings(at, weight)
    pairs = ((one.piece.view, weight.tensors[one.shares[0].key.leaf].tensor) for one in readings)
    return readings if all(view.untyped_storage() is tensor.untyped_storage() for view, tensor in pairs) else None


def _readings(at: int, weight: LiveWeight) -> list[_Reading]:
    """Slices that follow from finer bands are left out."""
    views: dict[InputKey, list[tuple[InputKey, int | None, Slice]]] = {}
    steps: dict[InputKey, list[int]] = {}
    for key, part, piece in sorted(_every_slice(at, weight), key=lambda item: item[2].band_rows):
        if all(piece.band_rows % step for step in steps.setdefault(key, [])):
            steps[key].append(piece.band_rows)
            views.setdefault(key._replace(corner=(0, key.corner[1])), []).append((key, part, piece))
    readings = []
    for sharers in views.values():
        (key, _, first), shares = sharers[0], []
        first.by_rows, (top, bottom) = len(sharers) > 1, first.box[:2]
        for own_key, part, piece in sharers:
            factors = None if piece.box[0] == top else row_shift(top, piece.box[0], bottom - top)
            starts = band_starts(piece.box[0], bottom - top, piece.band_rows) if first.by_rows else None
            shares.append(Share(own_key, part, piece.band_rows, factors, starts))
        is_whole = not key.offset and form_of(first.view) == form_of(weight.tensors[key.leaf].tensor)
        readings.append(_Reading(first, None if is_whole else (*form_of(first.view)[1:], key.offset), shares))
    return readings


def _every_slice(at: int, weight: LiveWeight) -> Iterator[tuple[InputKey, int | None, Slice]]:
    """With the place of each among its weight's parts."""
    for layout in weight.layouts:
        for index, part in enumerate(layout.parts):
            for leaf, local in weight.tensors.items():
                names = [part.name_of(leaf)] * len(weight.experts or (0,))
                try:
                    pieces = slices_for(weight, layout, index, leaf, local, names, None)
                except Unmappable:
                    continue
                for piece in pieces:
                    place = index if len(layout.parts) == len(weight.labels) else None
                    yield InputKey.of(at, leaf, local.tensor, piece), place, piece
