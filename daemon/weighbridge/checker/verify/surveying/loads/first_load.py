"""Learns which tensors the loader of a family without a row rewrites, so that a healthy engine does not fail by them.

A few elements of each tensor are kept as it arrives, and looked for in the live weights right after the load.
"""

from functools import lru_cache

import torch

from weighbridge.checker.fingerprint.probes import are_equal, probe
from weighbridge.checker.fingerprint.spec import (
    ITEM_BYTES,
    LOSSY_CASTS,
    Spec,
    bands_of,
    matrix_of,
    spec_of,
    stacks_experts,
)
from weighbridge.checker.fingerprint.tensors import as_bits, unreadable
from weighbridge.checker.model.describe import UNEXPLAINED, Describer, modules_of, weights_of
from weighbridge.checker.model.slices import FLOATS, Slice, dtype_name, slice_of
from weighbridge.checker.model.weights import LiveWeight, StoredLayout, Unmappable
from weighbridge.checker.names import kind_of
from weighbridge.checker.verify.reference.catalogue import Catalogue, expert_of
from weighbridge.checker.verify.surveying.lookup import NameLookup
from weighbridge.checker.verify.surveying.matching.entries import entries_for, fitted, layout_in
from weighbridge.checker.verify.surveying.matching.rewritten import arrivals_of, live_slice

SAMPLES = 512


@lru_cache(maxsize=256)
def _places(rows: int, cols: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows and the columns of elements that are spread over both axes, with the two far corners among them."""
    if rows * cols <= SAMPLES:
        every = torch.arange(rows * cols, device="cpu")
        return every // cols, every % cols
    chance = torch.Generator().manual_seed(0)
    down, across = (torch.randint(length, (SAMPLES,), generator=chance, device="cpu") for length in (rows, cols))
    down[0], across[0], down[1], across[1] = 0, 0, rows - 1, cols - 1
    return down, across


class FirstLoad:
    """Made before the loader has had any of the tensors that it is to follow."""

    def __init__(self, describer: Describer) -> None:
        self._describer = describer
        self._specs: dict[str, Spec] = {}
        self._samples: dict[str, torch.Tensor] = {}
        weights = self._weights()
        self._before = {local.name: probe(local.tensor) for weight in weights for local in weight.tensors.values()}
        # One expert stands for a stack. Reading the others would page in files that this rank has no use for.
        self._experts = {None, *(weight.experts[0] for weight in weights if weight.experts)}

    def note(self, name: str, tensor: torch.Tensor) -> None:
        if not tensor.numel() or (dtype := dtype_name(tensor)) not in ITEM_BYTES:
            return
        stacked = stacks_experts(name, tuple(tensor.shape))
        for entry, one in ((f"{name}[{at}]", own) for at, own in enumerate(tensor)) if stacked else [(name, tensor)]:
            self._specs[entry] = spec_of(dtype, tuple(one.shape), bands_of(entry), LOSSY_CASTS.get(dtype, ()))
            if expert_of(entry) in self._experts:
                rows, cols = matrix_of(one.shape)
                down, across = _places(rows, cols)
                self._samples[entry] = as_bits(one).take((down * cols + across).to(one.device)).view(one.dtype)

    def finish(self) -> None:
        describer = self._describer
        lookup = NameLookup(Catalogue(list(self._specs), list(self._specs.values())), family=describer.family)
        for described in self._weights():
            for weight in fitted(lookup, described, describer.hints.placement):
                layout = layout_in(lookup, weight)
                for leaf, local in weight.tensors.items():
                    if layout is not None and self._is_rewritten(lookup, weight, layout, leaf):
                        UNEXPLAINED.setdefault(describer.root, set()).add(kind_of(local.name))

    def _weights(self) -> list[LiveWeight]:
        describer, weights = self._describer, []
        for prefix, module, parent in modules_of(describer.root):
            if weights_of(module):
                layer = describer.layer(prefix, module, parent)
                held = layer.tensors.items()
                layer.tensors = {leaf: own for leaf, own in held if own.tensor.numel() and not unreadable(own.tensor)}
                weights += describer.weights(layer) if layer.tensors else []
        return weights

    def _is_rewritten(self, lookup: NameLookup, weight: LiveWeight, layout: StoredLayout, leaf: str) -> bool:
        local = weight.tensors[leaf]
        for index, part in enumerate(layout.parts):
            try:
                names, spec = entries_for(lookup, weight, part, leaf) or ([], None)
                if spec is None:
                    continue
                if weight.rewrite is not None:  # By the row of a base class, whose loader this one may not call.
                    piece = live_slice(weight, names, spec)
                    return piece is not None and arrivals_of(self._describer.root, local.name, piece)[1] is None
                piece = slice_of(weight, layout, index, leaf, local, names, spec)
            except Unmappable as unmappable:
                if unmappable.cause is not None:
                    return True
                continue
            if piece and piece.inner is None and names[0] in self._samples and not self._arrived(piece):
                return not self._was_dropped(local.name, local.tensor, self._samples[names[0]])
        return False

    def _arrived(self, piece: Slice) -> bool:
        (top, bottom, left, right), view = piece.box, piece.view[0] if piece.stacked else piece.view
        down, across = _places(*matrix_of(piece.spec.shape))
        inside = (top <= down) & (down < bottom) & (left <= across) & (across < right)
        places = ((down - top) * (right - left) + across - left)[inside]
        held, sample = as_bits(view).take(places.to(view.device)).cpu(), self._samples[piece.names[0]].cpu()
        return torch.equal(held, as_bits(sample.to(view.dtype) if dtype_name(view) in FLOATS else sample)[inside])

    def _was_dropped(self, name: str, tensor: torch.Tensor, sample: torch.Tensor) -> bool:
        """No rewrite of varied values gives just what the memory held before."""
        same = name in self._before and are_equal(self._before[name], probe(tensor))
        return same and len(as_bits(sample).unique()) > 1
