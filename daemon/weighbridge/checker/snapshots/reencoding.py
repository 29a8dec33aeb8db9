"""Judges a quantised weight whose bytes differ by the values that it decodes to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from weighbridge.checker import formats
from weighbridge.checker.fingerprint.slabs import slab_limit, slabs
from weighbridge.checker.formats import Quantised, rounding
from weighbridge.checker.formats.value_sums import value_sums
from weighbridge.checker.model.experts import ELSEWHERE
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import Key
from weighbridge.checker.report import Cause
from weighbridge.checker.snapshots.pairing import Pair
from weighbridge.checker.snapshots.snapshot import Encoding, beside


@dataclass(slots=True)
class Decoded:
    """The live weight, beside the snapshot's."""

    weight: Quantised
    members: list[Key]
    changed: list[int]
    """The matrices whose values differ."""
    defect: str | None


@dataclass(slots=True)
class Rounding:
    cause: Cause | None = None
    """None if rounding explains every difference."""
    detail: str = "it was quantised again, and differs only by rounding"
    matrices: list[int] = field(default_factory=list)
    max_error: float = 0.0
    mean_error: float = 0.0
    share: float = 0.0
    relative_error: float = 0.0
    """Of the worst matrix."""


def decode(codes: Pair, encoding: Encoding, walk: Inventory) -> Decoded | None:
    """None if the live tensors cannot be read as the same weight."""
    weight = walk.format_of(codes.entry)[0]
    if weight is None or (weight.shape, weight.transposed) != (encoding.shape, encoding.transposed):
        return None
    before = [codes.before(matrix) for matrix in range(weight.matrices)]
    if ELSEWHERE in before:  # Other ranks know those experts by their bytes alone.
        return None
    changed = np.flatnonzero(value_sums(weight) != encoding.value_sums[before]).tolist()
    members = [(codes.key[0], beside(codes.key[1], member)) for member in weight.members]
    return Decoded(weight, members, changed, weight.defect())


def kept_weight(codes: Pair, encoding: Encoding, copies: Mapping[Key, torch.Tensor]) -> Quantised | None:
    """The snapshot's weight, decoded from its kept values."""
    model, name = codes.record.key
    if any((model, member) not in copies for member in encoding.members):
        return None
    tensors = {member.rpartition(".")[2]: copies[model, member] for member in encoding.members}
    attribute = name.rpartition(".")[2]
    if encoding.transposed:  # The copy is contiguous, and the format goes by the strides.
        tensors[attribute] = tensors[attribute].mT.contiguous().mT
    metadata = encoding.metadata
    if not metadata.in_features:
        metadata = formats.Metadata(metadata.block_size, metadata.widths, encoding.shape[2])
    weight = formats.find(attribute, tensors, metadata)
    return weight if weight and weight.shape == encoding.shape else None


def measure(codes: Pair, old: Quantised, live: Decoded) -> Rounding:
    result = Rounding()
    for matrix in live.changed:
        same_codes = codes.same or (codes.differs is not None and not _codes_differ(codes, matrix))
        tally, cause, detail = rounding.judge(old, codes.before(matrix), live.weight, matrix, same_codes=same_codes)
        result.max_error = max(result.max_error, tally.max_error)
        result.mean_error += tally.mean_error * tally.count / math.prod(old.shape)
        result.share += tally.beyond / math.prod(old.shape)
        result.relative_error = max(result.relative_error, tally.sizes()["relative_error"] or 0.0)
        if cause:
            result.matrices.append(matrix)
            if result.cause is None:
                result.cause, result.detail = cause, detail
    return result


def within(old: torch.Tensor, live: torch.Tensor, slack: float) -> bool:
    """Whether a kept tensor and a live one differ only as rounding does, by at most `slack`."""
    tally, limit = rounding.Tally(), slab_limit(live)
    for (_, before), (_, after) in zip(slabs(old, limit), slabs(live.detach(), limit), strict=True):
        tally.add(before.to(after.device), after, slack)
    return tally.cause() is None


def _codes_differ(codes: Pair, matrix: int) -> bool:
    return codes.differs is not None and (not codes.record.grid.stacked or bool(codes.differs[matrix].any()))
