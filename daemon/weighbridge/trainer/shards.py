"""The fingerprints of one rank's shards, and how those of all ranks add up to a manifest's entries."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint.spec import Spec
from weighbridge.checker.model.weights import LocalTensor
from weighbridge.checker.verify.reference.from_tensors import banded
from weighbridge.checker.verify.reference.manifest import ManifestEntry

T = TypeVar("T")
R = TypeVar("R")

_DIFFERENT = "different values"


class Shard(NamedTuple):
    """What one rank knows of one box of a tensor."""

    corner: tuple[int, ...]
    held: int
    """Its elements."""
    total: int
    entries: list[tuple[str, Spec, Any]]
    """With their bands: on the tensor's device at first, so that recording waits for nothing."""

    @classmethod
    def of(cls, local: LocalTensor, dtype: torch.dtype | None) -> "Shard":
        entries, tensor = list(banded(local, dtype)), local.tensor
        return cls(local.start or (0,) * tensor.dim(), tensor.numel(), math.prod(local.whole or tensor.shape), entries)

    def on_host(self) -> "Shard":
        def host(bands: Any) -> np.ndarray:
            return bands.cpu().numpy().view(np.uint64) if isinstance(bands, torch.Tensor) else bands

        return self._replace(entries=[(name, spec, host(bands)) for name, spec, bands in self.entries])

    def equals(self, other: "Shard") -> bool:
        pairs = zip(self.entries, other.entries, strict=False)
        return self.held == other.held and all(a[:2] == b[:2] and np.array_equal(a[2], b[2]) for a, b in pairs)


Shards = dict[str, list[Shard]]
"""By tensor. A name that went by twice has two with one corner."""


def on_host(shards: Shards) -> Shards:
    return {name: [shard.on_host() for shard in own] for name, own in shards.items()}


def add_up(ranks: Sequence[Shards]) -> list[ManifestEntry]:
    """Adds up distinct shards, and holds copies against each other."""
    distinct: dict[str, dict[tuple[int, ...] | None, tuple[int, Shard]]] = {}
    for rank, shards in enumerate(ranks):
        for name, own in shards.items():
            for shard in own:
                place = shard.corner if shard.held else None
                first_rank, first = distinct.setdefault(name, {}).setdefault(place, (rank, shard))
                if first is not shard and not first.equals(shard):
                    raise BadInput(_disagreement(name, first_rank, rank))
    return [entry for name, parts in distinct.items() for entry in _whole(name, [one for _, one in parts.values()])]


def is_disagreement(error: BadInput) -> bool:
    """Whether `add_up` found a fault in the weights, and not an obstacle to reading them."""
    return _DIFFERENT in str(error)


def _disagreement(name: str, first: int, second: int) -> str:
    hint = "Experts must be numbered over all ranks, not within each" if "experts" in name else ""
    if first == second:
        hint = hint or "Pipeline stages must number their layers over all stages, and each update needs its manifest()"
        return f"{name} went by twice with {_DIFFERENT}, so one overwrites the other in the engine. {hint}"
    hint = hint or "If it is sharded, it must be a DTensor. If it is replicated, the ranks have drifted apart"
    return f"trainer ranks {first} and {second} hold {_DIFFERENT} for the same part of {name}. {hint}"


def _whole(name: str, parts: list[Shard]) -> Iterable[ManifestEntry]:
    if (held := sum(part.held for part in parts)) != parts[0].total:
        raise BadInput(f"the ranks of the group hold {held:,} elements of {name}, which has {parts[0].total:,}")
    sums: dict[str, tuple[Spec, np.ndarray]] = {}
    for entry, spec, bands in (item for part in parts for item in part.entries):
        if entry in sums and sums[entry][0] != spec:
            raise BadInput(f"trainer ranks disagree on the dtype or the shape of {name}")
        sums[entry] = spec, bands + sums[entry][1] if entry in sums else bands
    return (ManifestEntry.of_bands(entry, spec, bands) for entry, (spec, bands) in sums.items())


def on_first_rank(own: T, work: Callable[[list[T]], R], group: dist.ProcessGroup | None) -> R:
    """Every rank gets what `work` makes of all ranks' values, or its error. Only the first holds them all at once."""
    first = 0 if group is None else dist.get_global_rank(group, 0)
    gathered: list[Any] | None = [None] * dist.get_world_size(group) if dist.get_rank() == first else None
    dist.gather_object(own, gathered, dst=first, group=group)
    answer: list[Any] = [None, None]
    if gathered is not None:
        try:
            answer[0] = work(gathered)
        except Exception as error:  # The others are waiting for an answer.
            answer[1] = error
    dist.broadcast_object_list(answer, src=first, group=group)
    if answer[1] is not None:
        raise answer[1]
    result: R = answer[0]
    return result
