"""What a weight is on one rank. Engines' adapters write these records, and every check reads them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from weighbridge.checker.formats import Metadata
from weighbridge.checker.report import Cause

Rows = tuple[str, int, int]
"""A named range of a live tensor's rows."""
PADDING = "padding"
CODES = ("weight", "qweight", "weight_packed")

SHUFFLED = "the engine rearranged it for its kernels"
MAYBE_SHUFFLED = "engines may repack this format for their kernels"
REWRITTEN = "this model's loader rewrites it"


class Unmappable(Exception):
    """A live tensor has the name of a reference tensor, and not its form."""

    def __init__(self, reason: str, cause: Cause | None = None) -> None:
        """With a cause, no healthy load explains it."""
        super().__init__(reason)
        self.cause = cause


class Span(NamedTuple):
    """A run along one axis, counted in elements of the unquantised weight."""

    at: int
    """Where it begins in the live tensor."""
    size: int
    start: int
    """Where it begins in the checkpoint's tensor."""
    total: int
    """The length of the checkpoint's tensor."""

    @classmethod
    def shard(cls, size: int, index: int, count: int, at: int = 0) -> "Span":
        return cls(at, size, index * size, count * size)


class LocalTensor(NamedTuple):
    """A live tensor, or a view of one."""

    name: str
    tensor: torch.Tensor
    start: tuple[int, ...] | None = None
    """With `whole`: its place in a larger tensor, when it knows that by itself, as a DTensor does."""
    whole: tuple[int, ...] | None = None


class Part(NamedTuple):
    """The share of a weight that one checkpoint module supplies."""

    path: str
    """That module's name; for experts, that of expert 0."""
    span: Span | None = None
    """Along the output axis. None: all of it."""
    stacked: bool = False
    """The checkpoint has one tensor for all experts."""
    transposed: bool = False
    blocks: int = 0
    """The checkpoint gives each run of this many bytes of codes a row of its own, as gpt-oss's MXFP4 does."""
    paired: int = 0
    """In each head of this many rows, the checkpoint alternates between the live first half and second half."""
    flat: bool = False
    """The checkpoint's tensor has other axes, with the elements in the same order. All experts may be in it."""

    def name_of(self, leaf: str) -> str:
        if not self.stacked:
            return f"{self.path}.{leaf}" if self.path else leaf
        if self.blocks and leaf in ("weight", "weight_scale"):
            return f"{self.path}{'_blocks' if leaf == 'weight' else '_scales'}[0]"
        return f"{self.path}{'_bias' if leaf == 'bias' else leaf.removeprefix('weight')}[0]"


class StoredLayout(NamedTuple):
    """One way in which a checkpoint may store a weight."""

    parts: Sequence[Part]
    doubt: str = ""
    requires: tuple[tuple[str, int, int], ...] = ()
    """Tensors, an axis of each and its length, that tell this layout from another under the same names."""


class Rewrite(NamedTuple):
    """How a loader computes a tensor's live values."""

    apply: Callable[[torch.Tensor, torch.dtype], torch.Tensor]
    """Takes the stored values and the live dtype."""
    elementwise: bool = True
    """If not, it needs the whole tensor."""


@dataclass(slots=True)
class LiveWeight:
    """One weight on one rank, with its scales and its bias."""

    tensors: dict[str, LocalTensor]
    """By the last word of their checkpoint names."""
    layouts: list[StoredLayout]
    """The usual one first."""
    outputs: int = 0
    """The live output axis's length, padding included. Zero: the weight is not cut along it."""
    inputs: Span | None = None
    input_padding: int = 0
    labels: tuple[str, ...] = ()
    """What a report calls each fused part, such as `q`."""
    scales_reversed: bool = False
    """Scales of whole parts are held in the reverse order of the parts."""
    experts: Sequence[int] | None = None
    """The logical expert in each slot of the tensors' first axis."""
    first_slot: int = 0
    """Where the tensors begin in their module's stack of experts."""
    shard: tuple[int, int] = (0, 1)
    """This rank's index among those that split each matrix, and their number."""
    width: int = 1
    """How many ranks it takes to hold all of it."""
    features: tuple[int, int] = (0, 0)
    """The outputs and inputs of the whole layer, where it states them."""
    fused_from: tuple[str, ...] = ()
    """Checkpoint modules that it may be fused from, in sizes that only a reference can tell."""
    may_be_cut: bool = False
    """Its module states no sharding, though the engine has several ranks."""
    cut_by_head: Collection[str] = ()
    """Leaves that are then split along their first axis, as the attention heads are."""
    widened: Collection[str] = ()
    """Leaves that the engine holds in float32 on some GPUs, and in the checkpoint's bfloat16 on others."""
    zeros: Sequence[LocalTensor] = ()
    """Tensors that must be all zeros on this rank, because another rank holds their values."""
    optional: Collection[str] = ()
    """Leaves that the engine makes whether or not a checkpoint has them."""

    block: tuple[int, int] | None = None
    """The outputs and the inputs that share a scale, where the engine says so."""
    repeats: tuple[int, int] = (1, 1)
    """How often each of the checkpoint's scales is repeated along each axis, where ranks split its blocks."""
    group: int = 0
    """The same for the inputs of a format with a scale for each row."""
    post_processed: bool = False
    """The engine has a step for it after loading."""
    kernel_layout: str = ""
    """SHUFFLED or MAYBE_SHUFFLED, if the engine shows signs of having rearranged the bytes."""
    requantised: bool = False
    """The engine says that it rounded the codes anew, to scales that are powers of two."""
    own_scales: bool = False
    """Each rank quantised its shard by itself."""
    rewrite: Rewrite | None = None
    """Of its only tensor. It then has a doubt too, for checks that do not apply this."""
    doubt: str = ""
    """Any other reason why the live bytes may differ from the checkpoint's although nothing is wrong."""

    @property
    def main_leaf(self) -> str:
        return next((leaf for leaf in CODES if leaf in self.tensors), None) or next(iter(self.tensors))

    @property
    def metadata(self) -> Metadata:
        return Metadata(self.block, tuple(part.span.size for part in self.layouts[0].parts if part.span))

    def held(self) -> dict[str, torch.Tensor]:
        """The tensors that decide its values."""
        return {leaf: local.tensor for leaf, local in self.tensors.items() if leaf.startswith("weight")}

    def part_at(self, row: int) -> int:
        """The place among `labels` of the part that has this output."""
        found = (label for label, start, stop in self.rows(self.outputs) if start <= row < stop) if self.outputs else ()
        return next(map(self.labels.index, found), 0)

    def rows(self, length: int) -> tuple[Rows, ...]:
        """The fused parts of a tensor that has `length` rows for the weight's outputs. They tile it."""
        return _rows(tuple([part.span for part in self.layouts[0].parts]), self.labels, self.outputs, length)


@lru_cache(maxsize=1024)
def _rows(spans: tuple[Span | None, ...], labels: tuple[str, ...], outputs: int, length: int) -> tuple[Rows, ...]:
    starts = [span.at for span in spans if span]
    if len(starts) < 2 or len(starts) != len(labels):
        return ()
    ordered = sorted(zip(starts, labels, strict=True))
    edges = [*(start for start, _ in ordered), outputs]
    if any(edge * length % outputs for edge in edges):
        return ()
    edges = [edge * length // outputs for edge in edges]
    parts = zip(ordered, edges, edges[1:], strict=False)
    return tuple((label, start, stop) for (_, label), start, stop in parts if start < stop)
