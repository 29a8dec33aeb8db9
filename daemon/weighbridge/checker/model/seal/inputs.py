"""Fingerprints a module's weights just before the step, in every way that a later reference may store them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from weighbridge.checker.fingerprint.finite import non_finite_matrices
from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.model.bands import Mask
from weighbridge.checker.model.family import Family
from weighbridge.checker.model.seal.forms import MOST_FORMS, blank, form_of, span_of
from weighbridge.checker.model.seal.readings import Share, readings_of
from weighbridge.checker.model.seal.record import Input, InputKey, Inputs
from weighbridge.checker.model.slices import add_slices
from weighbridge.checker.model.weights import LiveWeight, LocalTensor

SMALL_BYTES, SMALL_SHARE = 4096, 256
"""A tensor is copied if it is this small, or this many times smaller than its weight's largest."""

_stand_in = functools.lru_cache(maxsize=MOST_FORMS)(blank)


def add_inputs(weights: Sequence[LiveWeight], family: Family, batch: Batch) -> Callable[[], Inputs]:
    """Call what it returns once the batch is collected, and before the step."""
    readings = [one for at, weight in enumerate(weights) for one in readings_of(at, weight, family)]
    suspects: set[int] = set()  # A step that packs floats into integers hides a NaN from every later reading.
    sums_of_slices = add_slices([piece for piece, _ in readings], batch, suspects)

    def inputs() -> Inputs:
        found: dict[InputKey, tuple[Input, ...]] = {}
        for at, ((piece, shares), sums) in enumerate(zip(readings, sums_of_slices(), strict=True)):
            non_finite = non_finite_matrices(piece.view, stacked=piece.stacked) if at in suspects else None
            share_out(found, shares, sums, non_finite)
        return found

    return inputs


def share_out(
    found: dict[InputKey, tuple[Input, ...]], shares: Sequence[Share], sums: Sums, non_finite: Mask | None = None
) -> None:
    """Adds the inputs that one reading gives."""
    for key, part, band_rows, factors, starts in shares:
        own = sums if factors is None else sums * factors
        own = own.copy() if starts is None else np.add.reduceat(own, starts, axis=1)
        found[key] = (*found.get(key, ()), Input(part, band_rows, own, None, non_finite))


def totals(inputs: Inputs, key: InputKey) -> Sums | None:
    """One sum for each expert."""
    return inputs[key][0].sums.sum(axis=1, dtype=np.uint64) if key in inputs else None


def agree(inputs: Inputs, others: Inputs) -> bool:
    """Whether each of the first has the same sums among the second."""
    pairs = ((totals(inputs, key), totals(others, key)) for key in inputs)
    return all(one is not None and other is not None and np.array_equal(one, other) for one, other in pairs)


def without_memory(weight: LiveWeight) -> LiveWeight:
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
