"""Splits a weight's tensors into views, and maps each to a slice of a checkpoint tensor."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from weighbridge.checker.fingerprint.finite import limit_of
from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.spec import ITEM_BYTES, Box, Spec, bands_of, matrix_of, spec_of
from weighbridge.checker.fingerprint.tensors import Batch, Piece
from weighbridge.checker.model.bands import Mask
from weighbridge.checker.model.weights import LiveWeight, LocalTensor, Span, StoredLayout, Unmappable
from weighbridge.checker.report import Cause

_AXES = {"qweight": (1, 0), "qzeros": (1, 0), "scales": (1, 0), "g_idx": (None, 0), "weight_g_idx": (None, 0)}
"""Leaf -> its output axis and its input axis, where these are not the first and the last."""
_UNITS = tuple(1 << power for power in range(1, 13))
"""How many weights may share one element of a scale or of a packed tensor."""

_SAME_BITS = {"int8", "uint8", "float4_e2m1fn_x2", "float8_e8m0fnu"}
"""Dtypes under which engines and files keep the same packed bytes."""
_WIDER = {
    "float32": {"bfloat16", "float16", "float8_e8m0fnu"},
    "float64": {"bfloat16", "float16", "float32"},
    "int64": {"int32"},
    "int32": {"int64"},
}
"""Live dtype -> the stored dtypes that it can be turned back into, if it came from them."""
FLOATS = ("float64", "float32", "bfloat16", "float16")


@dataclass(slots=True)
class Slice:
    names: list[str]
    view: torch.Tensor
    """With a first axis over `names`, if `stacked`."""
    stacked: bool
    spec: Spec
    box: Box
    narrow: bool = False
    """The view must be cast back to `spec.dtype` first."""
    inner: tuple[int, int] | None = None
    """The view holds only this range of the last axis but one, so its rows are spread over the box."""
    sums: Sums | None = None
    """From a seal, which stands in for the view."""
    alternatives: Sums | None = None
    """With those: for each name, another whole sum that is as good."""
    non_finite: Mask | None = None
    """With those: what `non_finite_matrices` said, if it found anything."""
    by_rows: bool = False
    """It is read with a band for each row."""

    @property
    def band_rows(self) -> int:
        return self.spec.axes[0].step

    def pieces(self) -> Iterator[Piece]:
        """Their sums, one below the other, are the slice's: an array of (names, bands)."""
        band_rows = 1 if self.by_rows else self.band_rows
        view = self.view.to(getattr(torch, self.spec.dtype)) if self.narrow else self.view
        if self.inner is None:
            yield Piece(view, self.box[0], self.box[2], band_rows, self.stacked, self.narrow)
            return
        for matrix in view if self.stacked else [view]:
            # Zeros add nothing to a fingerprint.
            spread = torch.nn.functional.pad(matrix, (0, 0, self.inner[0], self.spec.shape[-2] - self.inner[1]))
            yield Piece(spread, self.box[0], self.box[2], band_rows, temporary=True)


def sums_of(slices: Sequence[Slice]) -> list[Sums]:
    """In one pass."""
    batch = Batch()
    sums = add_slices(slices, batch)
    batch.collect()
    return sums()


def add_slices(slices: Sequence[Slice], batch: Batch, non_finite: set[int] | None = None) -> Callable[[], list[Sums]]:
    """What it returns gives their sums, once the batch is collected. No slice is made of a tensor that cannot be read.

    `non_finite`, if given, then gains the index of each slice that may hold a NaN or an infinity.
    """
    scanned, places = [], []
    for index, own in enumerate(slices):
        at = []
        for piece in own.pieces() if own.sums is None else ():
            limit = 0 if non_finite is None else limit_of(piece.tensor.dtype)
            at.append(batch.add(piece, checked=True, limit=limit))
            scanned += [(index, at[-1] + 1)] if limit else []
        places.append(at)

    def sums() -> list[Sums]:
        collected = batch.collected
        if non_finite is not None:
            non_finite.update(index for index, place in scanned if np.count_nonzero(collected[place]))
        return [
            own.sums
            if own.sums is not None
            else collected[at[0]]
            if len(at) == 1
            else np.vstack([collected[i] for i in at])
            for own, at in zip(slices, places, strict=True)
        ]

    return sums


_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype
}


def dtype_name(tensor: torch.Tensor) -> str:
    return _DTYPE_NAMES[tensor.dtype]


def slices_for(
    weight: LiveWeight,
    layout: StoredLayout,
    index: int,
    leaf: str,
    local: LocalTensor,
    names: list[str],
    stored: Spec | None,
) -> list[Slice]:
    """The views that one part's tensor supplies. Each repeat of a scale is a copy, which must agree with the others."""
    is_repeated = weight.repeats != (1, 1) and leaf.startswith("weight_scale") and local.tensor.is_floating_point()
    fine = slice_of(weight, layout, index, leaf, local, names, None if is_repeated else stored)
    if fine is None or not is_repeated or len(fine.spec.shape) != 2:
        return [fine] if fine else []
    repeats = weight.repeats[:: -1 if layout.parts[index].transposed else 1]
    whole = [-(-length // repeat) for length, repeat in zip(fine.spec.shape, repeats, strict=True)]
    return [
        _conform(fine.view[..., rows, cols], fine.stacked, [row, col], whole, names, stored, weight)
        for rows, row in _copies(*fine.box[:2], repeats[0])
        for cols, col in _copies(*fine.box[2:], repeats[1])
    ]


def _copies(start: int, stop: int, repeat: int) -> Iterator[tuple[slice, int]]:
    """Runs of distinct scales among these repeated ones, and the place of each in the checkpoint's tensor."""
    first = min(-(-start // repeat) * repeat, stop)
    last = max(stop // repeat * repeat, first)
    for place in (*range(start, first), *range(last, stop)):  # Blocks that this rank shares with a neighbour.
        yield slice(place - start, place - start + 1), place // repeat
    for offset in range(repeat if first < last else 0):
        yield slice(first - start + offset, last - start, repeat), first // repeat


def slice_of(
    weight: LiveWeight,
    layout: StoredLayout,
    index: int,
    leaf: str,
    local: LocalTensor,
    names: list[str],
    stored: Spec | None,
) -> Slice | None:
    """The view that one part's tensor supplies. None if this rank holds nothing of it."""
    part, view = layout.parts[index], local.tensor
    stacked = weight.experts is not None or names[0].endswith("]")
    if stacked and (not view.dim() or len(view) != len(names)):
        raise Unmappable(
            f"it has the shape {list(view.shape)}, and should have a slot for each of {len(names)} experts"
        )
    whole = list((local.whole or view.shape)[stacked:])
    start = list(local.start[stacked:]) if local.start else [0] * len(whole)

    out_axis, in_axis = _AXES.get(leaf, (0, len(whole) - 1 if len(whole) > 1 else None))
    cuts = [(out_axis, part.span, 0), (in_axis, weight.inputs, 1)] if whole and leaf != "weight_shape" else []
    for axis, span, side in cuts:
        length = weight.inputs.size + weight.input_padding if side and weight.inputs else weight.outputs
        if axis is None or span is None or axis >= len(whole) or span.size == span.total == length:
            continue
        if whole[axis] != length:
            if side == 0 and whole == [len(layout.parts)] and "scale" in leaf:  # One scale for each segment.
                return _conform(
                    view.select(-1, -1 - index if weight.scales_reversed else index),
                    stacked,
                    [],
                    [],
                    names,
                    stored,
                    weight,
                )
            if whole[axis] == 1 and _is_shared(weight, leaf, stored, -1 if side else 0):
                continue
            if side and weight.group > 0 and leaf in ("scales", "qzeros") and whole[axis] * weight.group == span.total:
                continue  # Under GPTQ's reordering of inputs, each rank keeps the scales of all groups.
            others = [span] if side else [other.span for other in layout.parts if other.span]
            span = _scaled(span, others, length, whole[axis], weight.block[side] if weight.block else None, local, leaf)
        if not span.size:
            return None
        if span.size != whole[axis]:
            view = view.narrow(axis + stacked, span.at, span.size)
        start[axis], whole[axis] = span.start, span.total
    if part.flat and stored is not None and view.numel():
        view, start, whole = _unflattened(view, stacked, start, whole, stored.shape)
        return _conform(view, stacked, start, whole, names, stored, weight, as_matrix=True)
    if part.transposed and len(whole) == 2:
        view, start, whole = view.transpose(-1, -2), start[::-1], whole[::-1]
    if not view.numel():
        return None
    if part.paired and part.span and whole[:1] == [part.span.total]:
        found = _conform(view, stacked, start, whole, names, stored, weight)
        pairs = found.view.unflatten(0, (-1, 2, part.paired // 2)).transpose(1, 2)
        found.view = pairs if len(whole) > 1 else pairs.flatten()
        return found
    if not (part.blocks and leaf == "weight" and len(whole) == 2):
        return _conform(view, stacked, start, whole, names, stored, weight)
    view, first, count = view.unflatten(-1, (-1, part.blocks)), start[1] // part.blocks, whole[1] // part.blocks
    spread = view[..., :1, :].expand(*view.shape[:-2], count, part.blocks)
    found = _conform(spread, stacked, [start[0], 0, 0], [whole[0], count, part.blocks], names, stored, weight)
    found.view, found.inner = view, None if view.shape[-2] == count else (first, first + view.shape[-2])
    return found


def _unflattened(
    view: torch.Tensor, stacked: bool, start: list[int], whole: list[int], shape: tuple[int, ...]
) -> tuple[torch.Tensor, list[int], list[int]]:
    """With rows as long as the last axis of `shape`, where whole live rows can be cut into such."""
    cols = matrix_of(shape)[1]
    if len(whole) != 2 or whole[1] == cols or whole[1] % cols or view.shape[-1] != whole[1]:
        return view, start, whole
    each = whole[1] // cols
    return view.reshape(*view.shape[:stacked], -1, cols), [start[0] * each, 0], [whole[0] * each, cols]


def _is_shared(weight: LiveWeight, leaf: str, stored: Spec | None, axis: int) -> bool:
    """Whether an axis of length one holds a scale for all ranks, and not this rank's only block."""
    if stored is not None:
        return not stored.shape or stored.shape[axis] == 1
    return weight.block is None and leaf in ("weight_scale", "input_scale")


def _scaled(
    span: Span, spans: Sequence[Span], length: int, actual: int, block: int | None, local: LocalTensor, leaf: str
) -> Span:
    """A span in the elements of a tensor that has one for every few weights."""
    if leaf in ("weight", "bias") and dtype_name(local.tensor) in FLOATS:
        raise Unmappable(f"it has the shape {list(local.tensor.shape)}, which does not fit the sizes of its module")
    if not span.size:
        return span
    padding = length - sum(other.size for other in spans)
    for unit in (block, *_UNITS) if block else _UNITS:
        if actual in (sum(-(-other.size // unit) for other in spans) + padding // unit, padding and length / unit):
            ends_inside = span.size % unit and span.start + span.size < span.total
            if not (span.at % unit or span.start % unit or ends_inside):
                return Span(span.at // unit, -(-span.size // unit), span.start // unit, -(-span.total // unit))
            break
    raise Unmappable(f"its shape {list(local.tensor.shape)} does not divide as its module's weight does")


def _conform(
    view: torch.Tensor,
    stacked: bool,
    start: list[int],
    whole: list[int],
    names: list[str],
    stored: Spec | None,
    weight: LiveWeight,
    as_matrix: bool = False,
) -> Slice:
    shape, dtype, narrow = tuple(whole), dtype_name(view), False
    if stored is not None:
        if shape != stored.shape and not (as_matrix and shape == matrix_of(stored.shape)):
            view, start = _reshaped(view, stacked, start, shape, stored.shape, weight)
            shape = stored.shape
        # What was rounded to float16 on the way has no fingerprint in float32, as what was rounded to bfloat16 has.
        is_half = (
            (dtype, stored.dtype) == ("float32", "float16") and not view.is_meta and view.half().float().equal(view)
        )
        if dtype not in stored.dtypes or is_half:
            narrow = _must_narrow(dtype, stored.dtype)
            dtype = stored.dtype
    elif dtype not in ITEM_BYTES:
        raise Unmappable(f"no checkpoint holds {dtype}")
    row = 0
    for axis, (first, length) in enumerate(zip(start[:-1], shape[:-1], strict=True)):
        if view.shape[axis + stacked] != length and math.prod(view.shape[stacked : axis + stacked]) > 1:
            raise Unmappable("it is sharded along an inner axis")
        row = row * length + first
    spec = spec_of(dtype, stored.shape, stored.bands) if stored else spec_of(dtype, shape, bands_of(names[0]))
    (height, width), col = matrix_of(view.shape[stacked:]), start[-1] if start else 0
    return Slice(names, view, stacked, spec, (row, row + height, col, col + width), narrow)


def _reshaped(
    view: torch.Tensor,
    stacked: bool,
    start: list[int],
    shape: tuple[int, ...],
    wanted: tuple[int, ...],
    weight: LiveWeight,
) -> tuple[torch.Tensor, list[int]]:
    """Adds and drops axes of length one. Any other difference is Unmappable."""
    axes = [(first, held) for first, held, n in zip(start, view.shape[stacked:], shape, strict=True) if n != 1]
    if [n for n in shape if n != 1] != [n for n in wanted if n != 1]:
        # Engines pad what does not divide among ranks, and lay out the same elements in other shapes.
        padded = weight.width > 1 and len(shape) == len(wanted) and all(map(int.__ge__, shape, wanted))
        arranged = weight.post_processed and math.prod(shape) == math.prod(wanted)
        cause = None if padded or arranged else Cause.SHAPE_CHANGED
        raise Unmappable(f"its shape is {list(shape)}, and {list(wanted)} in the reference", cause)
    placed = [(0, 1) if n == 1 else axes.pop(0) for n in wanted]
    return view.reshape((*view.shape[:stacked], *(held for _, held in placed))), [first for first, _ in placed]


def _must_narrow(live: str, stored: str) -> bool:
    if {live, stored} <= _SAME_BITS:
        return False
    if stored in _WIDER.get(live, ()):
        return True
    if live in FLOATS and stored in FLOATS:
        raise Unmappable(f"it is {live}, and the reference has no fingerprint of its {stored} values in that dtype")
    raise Unmappable(f"its dtype is {live}, and {stored} in the reference", Cause.DTYPE_CHANGED)
