"""What differs from one model family to the next: how checkpoints name and fuse weights, and what loaders rewrite."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

_NOTHING = "^$"
_KDA_INPUTS = ("b_proj", "f_a_proj", "g_a_proj")
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "wk_weights_proj": ("wk", "weights_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_qkv", "in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkvbfg_a_proj": ("q_proj", "k_proj", "v_proj", *_KDA_INPUTS),
    "fused_bfg_a_proj": _KDA_INPUTS,
    "fused_fg_b_proj": ("f_b_proj", "g_b_proj"),
    "qkv_conv1d": ("q_conv1d", "k_conv1d", "v_conv1d"),
}


@dataclass(frozen=True)
class Family:
    """A row of `families/table.py`. Its patterns are searched for in live names."""

    renames: Mapping[str, str] = field(default_factory=dict)
    """Substitutions that lead, one after the other, from a live name to the checkpoint's."""
    rewrites: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """What the loader does to a tensor, as one of `families/transforms.py`."""
    unused: str = _NOTHING
    """Parameters that the engine makes and never reads, and that checkpoints lack."""
    zeros: str = _NOTHING
    """Biases that the engine adds although checkpoints lack them, and that must then be zero."""
    attributes: str = _NOTHING
    """Plain attributes that hold weights, because the loader deletes the parameters that they come from."""
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: _FUSED)
    """A fused module -> the checkpoint module that each segment comes from, unless the checkpoint is fused too."""
    fused_by_head: tuple[str, ...] = ("in_proj_qkvz", "in_proj_ba")
    """Modules that a checkpoint, if it fuses them, stores head by head. A rank then takes one run of rows."""
    transposed_experts: bool = False
    """Its checkpoints may stack experts as (inputs, outputs), so a seal fingerprints them that way too."""
    known: bool = True
    """The row is all that its loader does. Any other difference from the checkpoint is then a fault."""

    def renamed(self, name: str) -> str:
        for pattern, replacement in self._renames:
            name = pattern.sub(replacement, name)
        return name

    @cached_property
    def is_rewritten(self) -> Callable[[str], object]:
        """Whether the row has a transform for a live name."""
        return re.compile("|".join(self.rewrites) or "^$").search

    @cached_property
    def _renames(self) -> list[tuple[re.Pattern[str], str]]:
        return [(re.compile(pattern), replacement) for pattern, replacement in self.renames.items()]


USUAL = Family()
