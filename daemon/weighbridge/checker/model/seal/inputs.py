"""Fingerprints a module's weights just before the step, in every way that a later reference may store them."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from weighbridge.checker.fingerprint.finite import non_finite_matrices
from weighbridge.checker.fingerprint.keys import Sums, row_shift
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.model.family import Family
from weighbridge.checker.model.seal.record import Input, InputKey, Inputs
from weighbridge.checker.model.slices import Slice, add_slices, slices_for
from weighbridge.checker.model.weights import LiveWeight, Unmappable

SMALL_BYTES, SMALL_SHARE = 4096, 256
"""A tensor is copied if it is this small, or this many times smaller than its weight's largest."""

Slices = list[tuple[InputKey, int | None, Slice]]
"""With the place of each among its weight's parts."""


def slices_of(weights: Sequence[LiveWeight], family: Family) -> Slices:
    """In all layouts. Those that follow from finer bands are left out."""
    kept: Slices = []
    steps: dict[InputKey, list[int]] = {}
    for key, part, piece in sorted(_every_slice(weights, family), key=lambda item: item[2].band_rows):
        if all(piece.band_rows % step for step in steps.setdefault(key, [])):
            steps[key].append(piece.band_rows)
            kept.append((key, part, piece))
    return kept


def _every_slice(weights: Sequence[LiveWeight], family: Family) -> Iterator[tuple[InputKey, int | None, Slice]]:
    for at, weight in enumerate(weights):
        layouts = [
            layout
            for layout in weight.layouts
            # Reading across the grain is slow, and few families' checkpoints ask for it.
            if family.transposed_experts or not (layout.parts[0].stacked and layout.parts[0].transposed)
        ]
        for layout in layouts:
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


def add_inputs(slices: Slices, batch: Batch) -> Callable[[], Inputs]:
    """Layouts that put the same view at different rows share one reading of it."""
    views: dict[InputKey, Slices] = {}
    for item in slices:
        views.setdefault(item[0]._replace(corner=(0, item[0].corner[1])), []).append(item)
    firsts = [replace(sharers[0][2], by_rows=len(sharers) > 1) for sharers in views.values()]
    suspects: set[int] = set()  # A step that packs floats into integers hides a NaN from every later reading.
    sums = add_slices(firsts, batch, suspects)
    return lambda: _inputs(zip(views.values(), firsts, sums(), strict=True), suspects)


def _inputs(readings: Iterable[tuple[Slices, Slice, Sums]], suspects: Container[int]) -> Inputs:
    inputs: dict[InputKey, tuple[Input, ...]] = {}
    for at, (sharers, first, sums) in enumerate(readings):
        non_finite = non_finite_matrices(first.view, stacked=first.stacked) if at in suspects else None
        for key, part, piece in sharers:
            if first.by_rows:
                moved = piece.box[0] != first.box[0]
                rows = Input(part, 1, sums * row_shift(first.box[0], piece.box[0], sums.shape[1]) if moved else sums)
                own = rows.in_bands_of(piece.band_rows, piece.box[0]).copy()
            else:
                own = sums.copy()
            inputs[key] = (*inputs.get(key, ()), Input(part, piece.band_rows, own, None, non_finite))
    return inputs


def totals(inputs: Inputs, key: InputKey) -> Sums | None:
    """One sum for each expert."""
    return inputs[key][0].sums.sum(axis=1, dtype=np.uint64) if key in inputs else None


def agree(inputs: Inputs, others: Inputs) -> bool:
    """Whether each of the first has the same sums among the second."""
    pairs = ((totals(inputs, key), totals(others, key)) for key in inputs)
    return all(one is not None and other is not None and np.array_equal(one, other) for one, other in pairs)


def without_memory(weight: LiveWeight, *, copies: bool = True) -> LiveWeight:
    """Small tensors are copied to the host, since a reference may have them in any shape and dtype."""
    limit = max(SMALL_BYTES, max(local.tensor.nbytes for local in weight.tensors.values()) // SMALL_SHARE)

    def kept(tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        extent = empty.untyped_storage().nbytes()
        if not copies or tensor.is_meta or extent > limit:
            return empty
        # With the same strides, so that its slices have the same keys.
        memory = tensor.detach().as_strided((extent // tensor.element_size(),), (1,)).to("cpu", copy=True)
        return memory.as_subclass(torch.Tensor).as_strided(tensor.shape, tensor.stride())

    tensors = {leaf: local._replace(tensor=kept(local.tensor)) for leaf, local in weight.tensors.items()}
    return replace(weight, tensors=tensors, zeros=())
