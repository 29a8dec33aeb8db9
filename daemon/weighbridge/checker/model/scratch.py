"""Tells scratch memory by how it behaves: a forward pass writes to it."""

import numpy as np
import torch

from weighbridge.checker.fingerprint.tensors import Piece, band_sums
from weighbridge.checker.model.bands import corner, has_grown
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.listing import identity
from weighbridge.checker.model.walk.search import Key, Kind, LiveTensor


class Observation:
    """The tensors that could be scratch, before some forward passes."""

    def __init__(self, walk: Inventory) -> None:
        entries = [entry for entry in walk.entries if _could_be_scratch(entry)]
        # Holding the old memory keeps a tensor that is allocated anew from landing at the same address.
        self._before = [(entry.key, entry.tensor.detach(), _version(entry.tensor)) for entry in entries]
        self._sums = band_sums(Piece(entry.tensor) for entry in entries)

    def written(self, walk: Inventory) -> set[Key]:
        """A pass may write what a workspace already held, so a write counts even if it changes nothing."""
        scratch, unsettled = set(), []
        for (key, old, version), sums in zip(self._before, self._sums, strict=True):
            entry = walk.by_name.get(key)
            if entry is None:
                scratch.add(key)
            elif old.numel() and (entry.tensor.dtype, entry.tensor.device) != (old.dtype, old.device):
                continue  # A table that is cast or moved at its first use is no scratch.
            elif has_grown(entry.tensor.shape, old.shape):
                unsettled.append((key, corner(entry.tensor, old.shape), sums))
            elif identity(entry.tensor) != identity(old) or _version(entry.tensor) != version:
                scratch.add(key)
            else:
                unsettled.append((key, entry.tensor, sums))
        after = band_sums(Piece(tensor) for _, tensor, _ in unsettled)
        return scratch | {
            key for (key, _, old), new in zip(unsettled, after, strict=True) if not np.array_equal(old, new)
        }


def _could_be_scratch(entry: LiveTensor) -> bool:
    is_weight = entry.kind is Kind.PARAMETER or entry.is_reloaded_copy
    return not (is_weight or entry.is_copy or entry.in_adapter)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
