"""What an engine's profile has to say. Its overheads are fitted, and live in the calibration."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from tensor_cast import Layout
from tensor_cast.device import DeviceProfile

MIB = 2**20
GIB = 2**30
Release = tuple[int, ...]
_NUMBERED = re.compile(r"v?(\d{1,3})\.(\d{1,3})(?:\.(\d{1,3}))?")
_DATED = re.compile(r"(?<![0-9a-f])(20[2-9]\d)-?(0[1-9]|1[0-2])(?:-?[0-3]\d)?(?![0-9a-f])")


@dataclass(frozen=True)
class Limits:
    """Per attention-DP rank."""

    chunked_prefill_tokens: int
    max_running_requests: int
    cuda_graph_max_batch: int


@dataclass(frozen=True)
class Footprint:
    """Bytes on one GPU before any cache is made."""

    total: int
    weights: int
    activations: int  # peak of the largest step
    context: int  # the CUDA context, there before the engine starts
    buffers: int  # communication and library workspaces, which the engine finds on its first step
    graphs: int = 0


class EngineProfile(ABC):
    name: str
    display_name: str
    aliases: tuple[str, ...] = ()
    # The year, with its fraction, in which each release came out. The defaults are those of the last.
    releases: ClassVar[Mapping[Release, float]]
    memory_flag: str  # the engine's own name for the memory fraction
    mixed_batches: bool
    cap_sliding_window: bool
    page_size: int
    overlap_scheduling: bool = True
    reserves_output: bool = False  # a request is admitted only if its whole output will fit
    sliding_pool_share: float = 1.0  # tokens held by uncapped sliding-window layers, over those of full layers
    state_pool_share: float | None = None  # of the pool, set aside for recurrent states; None: they share it
    state_slots_with_prefix_cache: int = 1
    logit_copies: float = 2  # float32 copies of the logits that sampling holds at its peak
    library_bytes: int = 100 * MIB  # cuBLAS and attention workspaces
    communicator_bytes: int = GIB  # NCCL and the engine's own all-reduce buffers
    refuses_split_blocks: bool = False  # it will not load block-FP8 weights under a layout that cuts through a block

    def __init__(self, version: str = "") -> None:
        """`version` is a release's number, or holds the date of a nightly build. `year` is None if it is neither."""
        known = self.releases
        self.release, self.year = max(known), None
        if found := _NUMBERED.match(version.strip().lower().lstrip("<=>~ ")):
            if (number := tuple(int(part or 0) for part in found.groups())) >= min(known):
                self.release = max(release for release in known if release <= number)
                self.year = known[self.release]
        elif found := _DATED.search(version):
            self.year = year = int(found[1]) + (int(found[2]) - 0.5) / 12
            self.release = max((release for release in known if known[release] <= year), default=min(known))

    @abstractmethod
    def limits(self, device: DeviceProfile, layout: Layout, *, speculates: bool = False) -> Limits: ...

    @abstractmethod
    def pool_bytes(self, footprint: Footprint, fraction: float) -> float:
        """The cache that the engine would make at this memory fraction; linear in it, and negative if none."""

    def memory_fraction(
        self, device: DeviceProfile, layout: Layout, limits: Limits, *, mla: bool, vision: bool, role: str = "both"
    ) -> float:
        return 0.9

    def picks_triton_experts(self, *, mla: bool) -> bool:
        """With no flag, it runs 8-bit and 16-bit experts on Triton's kernels even on a GPU that has better ones."""
        return False

    def graphed_prefill_tokens(self, device: DeviceProfile, limits: Limits) -> int:
        """Steps with prefill run as CUDA graphs between their attention kernels, up to this size."""
        return 0
