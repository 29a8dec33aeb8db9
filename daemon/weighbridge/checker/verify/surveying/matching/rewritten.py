"""Weights whose loader computed new values, from which the checkpoint's bytes cannot be had again."""

import weakref
from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.spec import Spec, matrix_of, spec_of
from weighbridge.checker.fingerprint.tensors import as_bits, fingerprint
from weighbridge.checker.model.slices import FLOATS, Slice, dtype_name, slice_of, sums_of
from weighbridge.checker.model.weights import LiveWeight, Rewrite, Unmappable
from weighbridge.checker.names import unwrapped
from weighbridge.checker.report import Cause
from weighbridge.checker.verify.surveying.builder import SurveyBuilder
from weighbridge.checker.verify.surveying.matching.by_value import CheckpointReader
from weighbridge.checker.verify.surveying.result import Basis

SMALL = 1 << 20
"""A tensor of up to this many elements is also rewritten on the engine's device, which may round otherwise."""


class Arrival(NamedTuple):
    """This rank's share of a tensor that went into the loader."""

    spec: Spec
    sums: Sums
    made: tuple[int, ...]
    """The fingerprints that the live tensor may have after that load."""


class Target(NamedTuple):
    rewrite: Rewrite
    piece: Slice
    """The live slice. Of its view, only the dtype and the device are read."""

    def made_of(self, stored: torch.Tensor) -> list[torch.Tensor]:
        """What a healthy loader may make of a whole tensor, as matrices."""
        live, apply = self.piece.view, self.rewrite.apply
        if not self.rewrite.elementwise:
            return [self._cut(apply(stored, live.dtype)).to(live.dtype)]
        share = self._cut(stored)
        devices = {share.device, live.device} if share.numel() <= SMALL else {share.device}
        return [apply(share.to(device), live.dtype).to(live.dtype) for device in devices]

    def arrival(self, tensor: torch.Tensor) -> Arrival:
        spec = spec_of(dtype_name(tensor), self.piece.spec.shape, self.piece.spec.bands)
        top, _, left, _ = self.piece.box
        (sums,) = sums_of([replace(self.piece, view=self._cut(tensor), spec=spec)])
        return Arrival(spec, sums.copy(), tuple(fingerprint(made, top, left) for made in self.made_of(tensor)))

    def _cut(self, whole: torch.Tensor) -> torch.Tensor:
        top, bottom, left, right = self.piece.box
        return whole.detach().reshape(matrix_of(whole.shape))[top:bottom, left:right]


ARRIVALS: weakref.WeakKeyDictionary[nn.Module, dict[str, deque[Arrival]]] = weakref.WeakKeyDictionary()
"""For each model whose loads are watched: a live name -> its last few arrivals, newest first."""


def arrivals_of(root: Any, name: str, live: Slice) -> tuple[bool, Arrival | None]:
    """Whether a tensor has been seen to arrive, and the arrival that the live slice was made from."""
    kept = ARRIVALS.get(root, {}).get(unwrapped(name)) if isinstance(root, nn.Module) else None
    if not kept:
        return False, None
    held = int(sums_of([live])[0].sum(dtype=np.uint64))
    return True, next((arrival for arrival in kept if held in arrival.made), None)


def as_it_arrived(root: Any, name: str, sealed: Slice) -> Slice | None:
    """What went into the loader, given a seal's slice of what came out of it."""
    arrival = arrivals_of(root, name, sealed)[1]
    if arrival is None or (arrival.spec.dtype, arrival.spec.axes) != (sealed.spec.dtype, sealed.spec.axes):
        return None
    return replace(sealed, sums=arrival.sums, alternatives=None)


def live_slice(weight: LiveWeight, names: list[str], stored: Spec) -> Slice | None:
    leaf, local = next(iter(weight.tensors.items()))
    if stored.dtype not in FLOATS:
        raise Unmappable("the reference has it quantised")
    as_held = spec_of(dtype_name(local.tensor), stored.shape, stored.bands)
    return slice_of(weight, weight.layouts[0], 0, leaf, local, names, as_held)


def match_rewritten(
    builder: SurveyBuilder, source: CheckpointReader, root: Any, weight: LiveWeight, names: list[str], stored: Spec
) -> None:
    """Settles the weight's one tensor, or raises Unmappable having recorded nothing."""
    local, piece = weight.tensors[weight.main_leaf], live_slice(weight, names, stored)
    if piece is None or weight.rewrite is None:
        return
    watched, arrival = arrivals_of(root, local.name, piece)
    if arrival and arrival.spec.dtype in stored.dtypes and arrival.spec.axes == stored.axes:
        builder.add_slice(replace(piece, spec=arrival.spec, sums=arrival.sums))
        builder.count(local.tensor, sealed=True)
        return
    try:
        candidates = Target(weight.rewrite, piece).made_of(source.read(names[0], stored))
    except Unmappable:
        if arrival or not watched:
            raise
        fault = "it is not what the loader makes of the tensor that it was last given"
    else:
        fault = _difference(piece.view, candidates, exact=weight.rewrite.elementwise or (watched and not arrival))
    if fault:
        builder.find(names[0], Cause.CHANGED if piece.view.any() else Cause.ZEROED, fault)
    builder.count(local.tensor)
    builder.settle(names, stored, Basis.VALUES, box=piece.box)


def _difference(live: torch.Tensor, candidates: list[torch.Tensor], exact: bool) -> str:
    pairs = [(as_bits(live).to(made.device).reshape(made.shape), as_bits(made)) for made in candidates]
    if any(torch.equal(*pair) for pair in pairs):
        return ""
    held, expected = pairs[0]
    differs = held != expected
    if not exact and (held[differs].long() - expected[differs].long()).abs().max() <= 1:
        raise Unmappable("it differs in last bits only, as a sum taken in another order would")
    return f"{int(differs.sum()):,} of {held.numel():,} values are not what the loader makes of the checkpoint's"
