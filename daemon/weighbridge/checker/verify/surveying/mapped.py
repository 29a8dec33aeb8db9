"""Remembers how modules map to a reference's entries, so that the next verify only reads them.

That holds only for a module whose tensors are stored as they are held, and whose mapping no value decides.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from weighbridge.checker.fingerprint.jobs import Job
from weighbridge.checker.fingerprint.rereading import Rereading
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.model.describe import UNEXPLAINED
from weighbridge.checker.model.slices import Slice
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import Key, LiveTensor
from weighbridge.checker.verify.reference.catalogue import Catalogue
from weighbridge.checker.verify.surveying.result import SliceGroup


class Mapped(NamedTuple):
    """It holds no reference to a module or a tensor."""

    layouts: dict[str, str | None]
    """By each module's prefix: what its seal showed of its kernel layout."""
    keys: list[Key]
    """Of their tensors."""
    memory: set[tuple[int, int]]
    """The address and the size of each."""
    groups: list[SliceGroup]
    sources: list[Key]
    """For each group, the tensor that it is a part of."""
    rereading: Rereading
    width: int


@dataclass
class MappedSoFar:
    """Gathers a `Mapped` during a survey."""

    layouts: dict[str, str | None] = field(default_factory=dict)
    keys: list[Key] = field(default_factory=list)
    memory: set[tuple[int, int]] = field(default_factory=set)
    groups: list[SliceGroup] = field(default_factory=list)
    sources: list[Key] = field(default_factory=list)
    jobs: list[list[Job]] = field(default_factory=list)
    width: int = 1

    def add(
        self, prefix: str, layout: str | None, entries: list[LiveTensor], slices: list[tuple[SliceGroup, Slice]]
    ) -> bool:
        """Takes the module if each slice is a plain view of one of its tensors, and each tensor has one."""
        batch, jobs, sources = Batch(), [], []
        for group, piece in slices:
            if piece.narrow or piece.inner or piece.sums is not None or group.doubt or not piece.view.numel():
                return False
            job = batch.job_of(batch.add(next(piece.pieces()), checked=True))
            source = next((entry for entry in entries if job and _holds(entry.tensor, job)), None)
            if job is None or source is None:
                return False
            jobs.append([job])
            sources.append(source.key)
        if set(sources) != {entry.key for entry in entries}:
            return False
        self.layouts[prefix] = layout
        self.keys += dict.fromkeys(sources)
        self.memory.update((entry.tensor.data_ptr(), entry.tensor.nbytes) for entry in entries)
        self.groups += [group for group, _ in slices]
        self.sources += sources
        self.jobs += jobs
        return True

    def close(self) -> Mapped:
        return Mapped(self.layouts, self.keys, self.memory, self.groups, self.sources, Rereading(self.jobs), self.width)


def _holds(tensor: torch.Tensor, job: Job) -> bool:
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return job.width == tensor.element_size() and 0 <= job.address - tensor.data_ptr() <= last * job.width


def notes_for(walk: Inventory, model: str, catalogue: Catalogue) -> dict[str, Mapped]:
    """Where the model's `Mapped` is kept, for as long as all else that decides a mapping is the same."""
    root, hints, notes = walk.models[model], walk.hints, walk.notes()
    experts = {layer: list(slots) for layer, slots in hints.expert_maps.get(model, {}).items()}
    given: Any = catalogue.names, catalogue.specs, hints.placement, experts, set(UNEXPLAINED.get(root, ()))
    if notes.get("mapped by") != given:
        notes["mapped by"], notes["mapped"] = given, {}
    kept: dict[str, Mapped] = notes["mapped"]
    return kept
