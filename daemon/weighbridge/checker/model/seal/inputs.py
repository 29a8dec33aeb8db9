"""Fingerprints a module's weights just before the step, in every way that a later reference may store them."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from weighbridge.checker.fingerprint.finite import limit_of, non_finite_matrices
from weighbridge.checker.fingerprint.keys import Sums, row_shift
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.model.bands import Mask
from weighbridge.checker.model.family import Family
from weighbridge.checker.model.seal.forms import MOST_FORMS, NO_DIGITS, Form, blank, form_of, span_of
from weighbridge.checker.model.seal.record import Input, InputKey, Inputs, band_starts
from weighbridge.checker.model.slices import Slice, slices_for
from weighbridge.checker.model.weights import LiveWeight, LocalTensor, Part, Span, StoredLayout, Unmappable

SMALL_BYTES, SMALL_SHARE = 4096, 256
"""A tensor is copied if it is this small, or this many times smaller than its weight's largest."""

_stand_in = functools.lru_cache(maxsize=MOST_FORMS)(blank)


class _Cuts(NamedTuple):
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
        """It has nothing but these facts, so that nothing else can have gone into a plan that is used again."""
        pairs = zip(self.tensors, tensors, strict=True)
        return LiveWeight(
            {leaf: LocalTensor(leaf, tensor, start, whole) for (leaf, _, start, whole), tensor in pairs},
            [StoredLayout(list(map(Part._make, parts))) for parts in self.layouts],
            experts=None if self.slots is None else range(self.slots),
            **{name: getattr(self, name) for name in self._fields[3:]},
        )


_own_cuts = operator.attrgetter(*_Cuts._fields[3:])


class _Share(NamedTuple):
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
    shares: list[_Share]


class Read(NamedTuple):
    """The sums of a module's readings. It holds none of the module's memory."""

    readings: list[tuple[Sums, Mask | None, list[_Share]]]

    def inputs(self) -> Inputs:
        found: dict[InputKey, tuple[Input, ...]] = {}
        for sums, non_finite, shares in self.readings:
            for key, part, band_rows, factors, starts in shares:
                own = sums if factors is None else sums * factors
                own = own.copy() if starts is None else np.add.reduceat(own, starts, axis=1)
                found[key] = (*found.get(key, ()), Input(part, band_rows, own, None, non_finite))
        return found


def add_inputs(weights: Sequence[LiveWeight], family: Family, batch: Batch) -> Callable[[], Read]:
    """Call what it returns once the batch is collected, and before the step."""
    pending = []
    for at, weight in enumerate(weights):
        cuts = _Cuts.of(weight, family)
        if (readings := _for_any_memory(at, cuts)) is None:
            readings = _readings(at, cuts.weight([own.tensor for own in weight.tensors.values()]))
        for piece, place, shares in readings:
            view = piece.view
            if view.is_meta:
                view = weight.tensors[shares[0].key.leaf].tensor
                view = view.as_strided(*place[:2], view.storage_offset() + place[2]) if place else view
            # A step that packs floats into integers hides a NaN from every later reading.
            limit = limit_of(view.dtype)
            places = [batch.add(one, checked=True, limit=limit) for one in piece.pieces(view)]
            pending.append((view, piece.stacked, places, limit, shares))

    def read() -> Read:
        collected, readings = batch.collected, []
        for view, stacked, places, limit, shares in pending:
            sums = collected[places[0]] if len(places) == 1 else np.vstack([collected[at] for at in places])
            is_suspect = limit and any(any(collected[at + 1].flat) for at in places)
            readings.append((sums, non_finite_matrices(view, stacked=stacked) if is_suspect else None, shares))
        return Read(readings)

    return read


@functools.lru_cache(maxsize=MOST_FORMS)
def _for_any_memory(at: int, cuts: _Cuts) -> list[_Reading] | None:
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
            shares.append(_Share(own_key, part, piece.band_rows, factors, starts))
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


def totals(inputs: Inputs, key: InputKey) -> Sums | None:
    """One sum for each expert."""
    return inputs[key][0].sums.sum(axis=1, dtype=np.uint64) if key in inputs else None


def agree(inputs: Inputs, others: Inputs) -> bool:
    """Whether each of the first has the same sums among the second."""
    pairs = ((totals(inputs, key), totals(others, key)) for key in inputs)
    return all(one is not None and other is not None and np.array_equal(one, other) for one, other in pairs)


def without_memory(weight: LiveWeight) -> LiveWeight:
    """With no copies either."""
    return replace(weight, tensors=_kept(weight, 0), zeros=())


def let_go(weight: LiveWeight) -> None:
    """Takes its memory from it. Small tensors are copied, since a reference may have them in any shape and dtype."""
    largest = max([local.tensor.nbytes for local in weight.tensors.values()])
    weight.tensors, weight.zeros = _kept(weight, max(SMALL_BYTES, largest // SMALL_SHARE)), ()


def _kept(weight: LiveWeight, limit: int) -> dict[str, LocalTensor]:
    kept = {}
    for leaf, (name, tensor, start, whole) in weight.tensors.items():
        form = form_of(tensor)
        own, extent = _stand_in(form), span_of(form)
        if extent <= limit and not tensor.is_meta:
            # With the same strides, so that its slices have the same keys.
            memory = tensor.detach().as_strided((extent // tensor.element_size(),), (1,)).to("cpu", copy=True)
            own = memory.as_subclass(torch.Tensor).as_strided(tensor.shape, tensor.stride())
        kept[leaf] = LocalTensor(name, own, start, whole)
    return kept
