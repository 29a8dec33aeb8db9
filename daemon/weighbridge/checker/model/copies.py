"""Copies of weights that an engine keeps under names of its own: cast, dequantised, transposed, cut or joined.

A forward pass may read the copy, and an update may rewrite only the weight. No name tells a copy, so it is learnt by
value while it still is one, and is held against its sources from then on.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from weighbridge.checker.fingerprint.slabs import slab_limit
from weighbridge.checker.fingerprint.tensors import Piece, as_bits, fingerprints
from weighbridge.checker.formats import Quantised, numbers
from weighbridge.checker.model.derived import FEW
from weighbridge.checker.model.seal.record import seal_of
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import Kind, LiveTensor
from weighbridge.checker.pauses import paced
from weighbridge.checker.report import Cause

CORNER, DISTINCT = 3, 4
"""A copy is looked up by the square of this side at its corner, which must hold this many values to mean anything."""
SMALLEST = 16

_Place = tuple[int, str]
"""A module's id, and an attribute."""


@dataclass(frozen=True, slots=True)
class _Block:
    """Where one source lies in a copy."""

    module: weakref.ref[nn.Module]
    attribute: str
    decoded: bool
    """The copy has the values of a quantised weight, and not its codes."""
    order: tuple[int, ...] = ()
    """For a copy of all of the source: the order of its axes. The rest of the fields are for one of some rows."""
    rows: tuple[int, int] = (0, 0)
    turned: bool = False
    """The copy has them as columns."""
    side_by_side: bool = False
    """The copy's blocks are joined along its last axis, and not its first."""
    at: int = 0

    @property
    def place(self) -> _Place:
        return id(self.module()), self.attribute


@dataclass(slots=True)
class _Known:
    form: tuple[torch.dtype, torch.Size]
    state: tuple[int, int]
    digest: int | None
    blocks: tuple[_Block, ...]
    """Empty for a tensor that was no copy, at that address and version and with that digest."""
    proved: list[int] = field(default_factory=list)
    """Its fingerprint and its sources', when they last agreed."""


# Kept with the modules and not with a checker, so that what one checker has learnt serves the next.
_KNOWN: weakref.WeakKeyDictionary[nn.Module, dict[str, _Known]] = weakref.WeakKeyDictionary()


def _known(entry: LiveTensor) -> _Known | None:
    known = _KNOWN.get(entry.module, {}).get(entry.attribute) if _KNOWN and entry.module is not None else None
    return known if known and known.form == (entry.tensor.dtype, entry.tensor.shape) else None


class _Source:
    """A weight as a matrix, or as a vector in one column."""

    def __init__(self, entry: LiveTensor, weight: Quantised | None = None) -> None:
        self.entry, self.weight = entry, weight
        self.matrix = None if weight else _as_matrix(entry.tensor)
        self.shape = weight.shape[1:] if weight else () if self.matrix is None else tuple(self.matrix.shape)

    def rows(self, start: int, stop: int) -> torch.Tensor:
        if self.weight is not None:
            return self.weight.values(0, start, stop)
        assert self.matrix is not None
        return self.matrix[start:stop]


class Copies:
    """The copies among one inventory's tensors."""

    def __init__(self, walk: Inventory) -> None:
        self._walk = walk
        self._corners: dict[tuple[str, bool], tuple[list[_Source], torch.Tensor]] = {}

    def learn(self, digest: Callable[[LiveTensor], int] | None = None) -> None:
        """A tensor that was no copy is looked at again when torch has seen a write to it, or its `digest` is new."""
        for entry in filter(_may_be_copy, paced(self._walk.entries)):
            known, tensor = _known(entry), entry.tensor
            state = tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
            contents = digest(entry) if digest else known.digest if known else None
            if known is None or not (known.blocks or (known.state, known.digest) == (state, contents)):
                blocks = tuple(self._whole(entry) or self._joined(entry, _as_matrix(tensor)))
                found = _Known((tensor.dtype, tensor.shape), state, contents, blocks)
                _KNOWN.setdefault(entry.module, {})[entry.attribute] = found  # type: ignore[arg-type]

    def sources(self, entry: LiveTensor) -> list[LiveTensor]:
        """Empty if it is no copy, or if one of its sources is not being checked."""
        known = _known(entry)
        found = [self._by_place.get(block.place) for block in known.blocks] if known else []
        return [] if None in found else [source for source in found if source]

    def fault(self, entry: LiveTensor) -> tuple[Cause, str, LiveTensor] | None:
        """For a tensor that has `sources`: what is wrong with it, and against which."""
        known, sources = _known(entry), self.sources(entry)
        assert known is not None
        decoded = any(block.decoded for block in known.blocks)
        sums = [] if decoded else fingerprints(Piece(one.tensor) for one in (entry, *sources))
        if sums and sums == known.proved:
            return None
        for block, source in zip(known.blocks, sources, strict=True):
            differing = self._differing(entry, block, source)
            if differing is None or differing > FEW:
                return Cause.STALE, f"it was a copy of {source.name}, and does not hold its present values", source
            if differing:
                return Cause.CHANGED, f"it is a copy of {source.name}, and differs from it in a few values", source
        known.proved = sums
        return None

    @cached_property
    def _by_place(self) -> dict[_Place, LiveTensor]:
        return {(id(entry.module), entry.attribute): entry for entry in self._walk.entries}

    @cached_property
    def _weights(self) -> list[LiveTensor]:
        return [entry for entry in self._walk.entries if entry.kind is Kind.PARAMETER and _is_sizeable(entry)]

    def _source(self, entry: LiveTensor, decoded: bool) -> _Source | None:
        weight = self._walk.format_of(entry)[0] if decoded else None
        source = _Source(entry, weight)
        return source if source.shape and (not decoded or (weight and weight.matrices == 1)) else None

    def _whole(self, entry: LiveTensor) -> list[_Block]:
        """All of one weight with more than two axes, or in another shape."""
        copy = entry.tensor.detach()
        for source in paced(self._weights):
            tensor = source.tensor.detach()
            is_other_form = copy.dim() > 2 or tensor.dim() != copy.dim() or sorted(tensor.shape) != sorted(copy.shape)
            if source.model != entry.model or tensor.numel() != copy.numel() or not is_other_form:
                continue
            for order in itertools.permutations(range(tensor.dim())) if tensor.dim() <= 4 else ():
                block = _Block(weakref.ref(source.module), source.attribute, False, order)  # type: ignore[arg-type]
                views = _whole_views(copy, tensor, order)
                if views and _means_much(views[0]) and self._differing(entry, block, source, stop_early=True) == 0:
                    return [block]
        return []

    def _joined(self, entry: LiveTensor, matrix: torch.Tensor | None) -> list[_Block]:
        best: list[_Block] = []
        for side_by_side in (False, True) if matrix is not None else ():
            assert matrix is not None
            view, blocks, at = matrix.mT if side_by_side else matrix, [], 0
            while len(view) - at >= CORNER and (block := self._block_at(entry, view, at, side_by_side)):
                blocks.append(block)
                at += self._height(block)
            if at == len(view):
                return blocks
            best = best or blocks
        return best

    def _height(self, block: _Block) -> int:
        source = self._source(self._by_place[block.place], block.decoded)
        assert source is not None
        return source.shape[1] if block.turned != block.side_by_side else block.rows[1] - block.rows[0]

    def _block_at(self, entry: LiveTensor, view: torch.Tensor, at: int, side_by_side: bool) -> _Block | None:
        corner, (room, width) = _corner(view[at:]), view[at:].shape
        if len(corner.unique()) < DISTINCT:
            return None
        for source, first, across in self._candidates(entry, view[at:], corner):
            height, cols = source.shape
            rows = first, (first + width if across else min(height, first + room))
            if rows[1] <= height and (cols <= room if across else cols == width):
                module = weakref.ref(source.entry.module)
                how = across != side_by_side, side_by_side, at
                block = _Block(module, source.entry.attribute, source.weight is not None, (), rows, *how)  # type: ignore[arg-type]
                if self._differing(entry, block, source.entry, stop_early=True) == 0:
                    return block
        return None

    def _candidates(
        self, entry: LiveTensor, view: torch.Tensor, corner: torch.Tensor
    ) -> Iterator[tuple[_Source, int, bool]]:
        """Sources, the row of each at which the view may begin, and whether the view's rows are its columns."""
        dtype = entry.tensor.dtype
        for across in (False, True):
            sources, corners = self._corners_of(entry.model, across)
            for at in (corners.to(dtype).float() == corner).all(dim=1).nonzero()[:, 0].tolist():
                yield sources[at], 0, across
        # A weight nearby may have been cut anywhere.
        family = {id(entry.module), *map(id, entry.module.children())} if entry.module is not None else set()
        for source in self._corners_of(entry.model, False)[0]:
            if id(source.entry.module) in family and source.matrix is not None and source.matrix.device == view.device:
                for across, line in ((False, view[0]), (True, view[:, 0])):
                    count = min(len(line), source.shape[1], CORNER)
                    same = source.matrix[:, :count].to(dtype).float() == line[:count].float()
                    yield from ((source, row, across) for row in same.all(dim=1).nonzero()[:FEW, 0].tolist() if row)

    def _corners_of(self, model: str, across: bool) -> tuple[list[_Source], torch.Tensor]:
        if (model, across) not in self._corners:
            weights = [entry for entry in self._weights if entry.model == model]
            found = [self._source(entry, False) for entry in paced(weights) if entry.tensor.dtype in _COPIED]
            found += [
                self._source(entry, True) for entry in paced(weights) if entry.tensor.dtype not in numbers.WIDE_FLOATS
            ]
            sources = [source for source in found if source and source.shape[0] >= CORNER]
            heads = (source.rows(0, min(source.shape[0], CORNER**2)) for source in paced(sources))
            corners = [_corner(head.mT if across else head) for head in heads]
            self._corners[model, across] = sources, torch.stack(corners) if corners else torch.zeros(0, CORNER**2)
        return self._corners[model, across]

    def _differing(self, entry: LiveTensor, block: _Block, live: LiveTensor, stop_early: bool = False) -> int | None:
        """How many elements differ. None if the two no longer fit together."""
        differing = 0
        pairs = self._pairs(entry.tensor.detach(), block, live)
        for held, wanted in paced(pairs or ()):
            differing += int((as_bits(held) != as_bits(wanted.to(held.device, held.dtype))).count_nonzero())
            if differing > (0 if stop_early else FEW):
                break
        return None if pairs is None else differing

    def _pairs(
        self, copy: torch.Tensor, block: _Block, live: LiveTensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]] | None:
        """Matching parts of the copy and its source. The first is small, so that a wrong guess costs little."""
        if block.order:
            views = _whole_views(copy, live.tensor.detach(), block.order)
            return views and ((views[0][a:b], views[1][a:b]) for a, b in _steps(views[0]))
        source, matrix = self._source(live, block.decoded), _as_matrix(copy)
        if source is None or matrix is None or block.rows[1] > source.shape[0]:
            return None
        (first, last), cols = block.rows, source.shape[1]
        length = cols if block.turned != block.side_by_side else last - first
        held = matrix[:, block.at : block.at + length] if block.side_by_side else matrix[block.at : block.at + length]
        held = held.mT if block.turned else held
        if held.shape != (last - first, cols):
            return None
        return ((held[a:b], source.rows(first + a, first + b)) for a, b in _steps(held))


_COPIED = (*numbers.WIDE_FLOATS, *numbers.FP8, torch.int8, torch.uint8, torch.int32)


def _is_sizeable(entry: LiveTensor) -> bool:
    return entry.module is not None and entry.tensor.numel() >= SMALLEST and entry.tensor.dtype in _COPIED


def _may_be_copy(entry: LiveTensor) -> bool:
    if entry.kind is Kind.PARAMETER or entry.is_copy or not _is_sizeable(entry):
        return False
    seal = seal_of(entry.module)
    return not (entry.is_table or entry.in_adapter or entry.derived or (seal and entry.attribute in seal.outputs))


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor | None:
    tensor = tensor.detach().as_subclass(torch.Tensor)
    if tensor.dim() <= 2:
        return tensor if tensor.dim() == 2 else tensor[:, None]
    return tensor.flatten(0, -2) if tensor.is_contiguous() else None


def _corner(matrix: torch.Tensor) -> torch.Tensor:
    """Float32 on the host. Of a matrix that is too narrow or too low for a square, its first values."""
    is_square = min(matrix.shape) >= CORNER
    side = CORNER if is_square else CORNER**2
    values = matrix[:side, :side].float().flatten()[: CORNER**2].cpu().nan_to_num(0.0)
    return values if len(values) == CORNER**2 else nn.functional.pad(values, (0, CORNER**2 - len(values)))


def _whole_views(
    copy: torch.Tensor, source: torch.Tensor, order: tuple[int, ...]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    if len(order) != source.dim() or source.numel() != copy.numel():
        return None
    wanted = source.permute(order)
    if copy.shape != wanted.shape and not copy.is_contiguous():
        return None
    return copy if copy.shape == wanted.shape else copy.view(wanted.shape), wanted


def _means_much(tensor: torch.Tensor) -> bool:
    return len(tensor[(slice(CORNER if tensor.dim() > 1 else SMALLEST),) * tensor.dim()].float().unique()) >= DISTINCT


def _steps(tensor: torch.Tensor) -> Iterator[tuple[int, int]]:
    step = max(1, slab_limit(tensor) // max(1, tensor[0].numel()))
    edges = [0, *range(min(CORNER, step), len(tensor), step), len(tensor)]
    return itertools.pairwise(edges)
