"""SGLang."""

from __future__ import annotations

from types import MappingProxyType

from tensor_cast import Layout
from tensor_cast.device import DeviceProfile
from tensor_cast.serving.engines.base import GIB, MIB, EngineProfile, Footprint, Limits

# Memory below this many GiB -> prefill chunk, largest decode graph with TP under 4, and with TP of 4 or more.
_TIERS = ((20, 2048, 8, 8), (60, 4096, 128, 160), (160, 8192, 256, 512), (float("inf"), 16384, 512, 512))
_PREFILL_GRAPHS_MIB = 480
_MLA_PREFILL_GRAPHS_MIB = 1536
_DEEPEP_MIB = 2048
_VISION_FACTOR = 0.95
_RUNNING_WITH_SPECULATION = 48  # over the whole server


class SGLang(EngineProfile):
    name = "sglang"
    display_name = "SGLang"
    aliases = ("sgl",)
    releases = MappingProxyType({
        (0, 4): 2024.95, (0, 4, 6): 2025.3, (0, 5): 2025.6, (0, 5, 3): 2025.75, (0, 5, 5): 2025.85, (0, 5, 6): 2025.9,
        (0, 5, 7): 2026.0, (0, 5, 8): 2026.05, (0, 5, 9): 2026.15, (0, 5, 10): 2026.25, (0, 5, 12): 2026.35,
        (1, 0): 2026.9,
    })  # fmt: skip
    memory_flag = "--mem-fraction-static"
    mixed_batches = False
    cap_sliding_window = False
    page_size = 1
    refuses_split_blocks = True
    sliding_pool_share = 0.8
    state_pool_share = 0.9 / 1.9
    state_slots_with_prefix_cache = 3

    def limits(self, device: DeviceProfile, layout: Layout, *, speculates: bool = False) -> Limits:
        _, chunk, narrow, wide = next(tier for tier in _TIERS if device.memory_bytes < tier[0] * GIB)
        running = max(_RUNNING_WITH_SPECULATION // layout.dp, 1) if speculates else 2048
        return Limits(max(1, chunk // layout.dp), running, narrow if layout.tp * layout.dp < 4 else wide)

    def picks_triton_experts(self, *, mla: bool) -> bool:
        # It chooses FlashInfer's family by family: for DeepSeek's first, and for most by 0.5.12.
        return not mla and self.release < (0, 5, 12)

    def graphed_prefill_tokens(self, device: DeviceProfile, limits: Limits) -> int:
        graphed = self.release >= (0, 5, 10) and device.vendor == "nvidia" and limits.cuda_graph_max_batch
        return min(limits.chunked_prefill_tokens, 8192) if graphed else 0

    def memory_fraction(
        self, device: DeviceProfile, layout: Layout, limits: Limits, *, mla: bool, vision: bool, role: str = "both"
    ) -> float:
        """SGLang does not measure its activations: it holds back a rule of thumb, in MiB."""
        graphs, prefills = limits.cuda_graph_max_batch, role != "decode"
        tokens = (limits.chunked_prefill_tokens if prefills else graphs) * layout.dp
        held = 512 + 1.5 * max(tokens, 2048) + 128 * layout.gpus + 2 * graphs
        if layout.dp > 1:
            held += graphs * layout.dp * (4.5 if graphs > 300 else 3)
        if graphs and prefills:
            held += _MLA_PREFILL_GRAPHS_MIB if mla else _PREFILL_GRAPHS_MIB
        if device.memory_bytes > 60 * GIB:
            held = max(held, 10 * 1024)
        if graphs and layout.dp > 1 and layout.ep > 1 and role != "prefill":
            held += _DEEPEP_MIB
        return round((1 - held * MIB / device.memory_bytes) * (_VISION_FACTOR if vision and prefills else 1), 3)

    def pool_bytes(self, footprint: Footprint, fraction: float) -> float:
        # A share of what is free once the ranks are joined, for weights and cache together.
        return fraction * (footprint.total - footprint.context - footprint.buffers) - footprint.weights
