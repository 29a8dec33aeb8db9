"""What a LoRA adapter is on one rank."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from weighbridge.checker.lora import Factor
from weighbridge.checker.model.weights import CODES, LiveWeight, Span
from weighbridge.checker.names import unwrapped

ADAPTER_PREFIX = "lora:"
SLOT = "device slot"


class LiveFactor(NamedTuple):
    """A whole factor, as a view of the engine's host copy."""

    factor: Factor
    tensor: torch.Tensor
    scaling: float | None = None
    """What the engine multiplies the product by, if it says."""
    unless: str = ""
    """It is a part of this fused factor, and stands aside if the reference has that one."""
    optional: bool = False
    """It is fused, and counts only if the reference has it so."""


class Copy(NamedTuple):
    """Memory that the engine filled from a factor, and that kernels read."""

    factor: Factor
    where: str
    live: torch.Tensor
    source: torch.Tensor | None
    """None: it must be zeros."""
    scale: float = 1.0


@dataclass
class LiveAdapter:
    name: str
    model: str
    """The model of the walk that its tensors are in."""
    factors: list[LiveFactor] = field(default_factory=list)
    """Only those that the engine applies, as far as this rank can tell."""
    copies: list[Copy] = field(default_factory=list)
    unread: list[tuple[str, int]] = field(default_factory=list)
    """Copies in a layout that is not known, with their sizes."""
    path: str = ""
    """Where the engine loaded it from."""


def peft_scalings(model: Any) -> Iterator[tuple[str, float]]:
    """The unwrapped name of each A factor in a PEFT model, and what its layer multiplies the product by."""
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        scalings = vars(module).get("scaling")
        for adapter, scaling in scalings.items() if isinstance(scalings, dict) else ():
            if adapter in getattr(module, "lora_A", ()):
                yield unwrapped(f"{path}.lora_A.{adapter}.weight"), float(scaling)
            elif adapter in getattr(module, "lora_embedding_A", ()):
                yield unwrapped(f"{path}.lora_embedding_A.{adapter}"), float(scaling)


def folder_of(source: str | None) -> str:
    """Empty for an adapter that came from the hub, or as tensors."""
    path = Path(source or "")
    return str(path.absolute()) if path.is_absolute() or (source and path.is_dir()) else ""


def base_weight(describer: Any, path: str, base: nn.Module) -> LiveWeight | None:
    """The weight of the layer that an adapter adds to. Its shards are the adapter's too."""
    layer = describer.layer(f"{path}.", base, describer.root.get_submodule(path.rpartition(".")[0]))
    return next((weight for weight in describer.weights(layer) if any(leaf in weight.tensors for leaf in CODES)), None)


def cut(whole: torch.Tensor, axis: int, span: Span | None) -> torch.Tensor:
    rows = slice(None) if span is None else slice(span.start, span.start + span.size)
    return whole[:, rows] if axis else whole[rows]


def rows_of(weight: LiveWeight) -> tuple[list[Span], list[int]]:
    """This rank's runs of the stacked B's rows, and the rows of each module in the stack."""
    parts = [(part.path, part.span) for part in weight.layouts[0].parts if part.span]
    totals = {path: span.total for path, span in parts}
    starts = dict(zip(totals, accumulate(totals.values(), initial=0), strict=False))
    rows = [span._replace(start=starts[path] + span.start) for path, span in parts]
    return rows, list(totals.values()) if len(totals) == len(parts) else [span.size * weight.shard[1] for span in rows]
