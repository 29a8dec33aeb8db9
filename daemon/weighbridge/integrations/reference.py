"""Makes the manifest of one sync: from the model's shards where that is exact, and otherwise from what is sent."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from weighbridge.checker.errors import BadInput
from weighbridge.checker.lora import factor_of
from weighbridge.checker.report import Cause
from weighbridge.checker.verify import Manifest
from weighbridge.checker.verify.reference.manifest import SenderFault
from weighbridge.integrations.settings import Settings
from weighbridge.integrations.verifier import log
from weighbridge.trainer.megatron import chunks_of, mapped_shards
from weighbridge.trainer.models import ModelRecorder
from weighbridge.trainer.peft import Adapter


class Stopwatch:
    """Adds up the time that is spent inside it."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter()


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def must_use_stream(obstacle: str, settings: Settings, group: dist.ProcessGroup | None = None) -> bool:
    """If any rank has a reason not to read its shards, none does. Every rank must call this."""
    obstacles: list[Any] = ["WEIGHBRIDGE_REFERENCE says so" if settings.reference == "stream" else obstacle]
    if dist.is_initialized():
        own, obstacles = obstacles[0], [None] * dist.get_world_size(group)
        dist.all_gather_object(obstacles, own, group=group)
    if any(obstacles) and is_first_rank():
        log.warning("Weighbridge verifies what is sent, and not how it was made: %s", next(filter(None, obstacles)))
    return any(obstacles)


def obstacle_in(model: Any, config: Mapping[str, Any]) -> str:
    """Why the model's own manifest may differ from healthy engines."""
    if chunks_of(model):
        try:
            mapped_shards(model, config)
        except BadInput as error:
            return str(error)
        return ""
    if not isinstance(model, nn.Module):
        return f"the trainer holds a {type(model).__name__}"
    if _has_fsdp1(model):
        return "FSDP 1 shows its weights only by gathering them"
    if (adapter := Adapter(model)) and not adapter.ways():
        return "the adapter's base is quantised"
    if adapter and any(hasattr(one, "placements") for one in model.parameters()):
        return "merging an adapter into shards may round in a way of its own"
    return ""


def _has_fsdp1(model: nn.Module) -> bool:
    return any("_fsdp_wrapped_module" in module._modules for module in model.modules())


def shards_manifest(model: Any, **options: Any) -> Manifest | BadInput:
    """Every rank must call this. Copies on data-parallel ranks are held against each other."""
    recorder = ModelRecorder(**options)
    if chunks := chunks_of(model):
        recorder.add_megatron(chunks)
    else:
        recorder.add_module(model, merge=True)
    return finished(recorder, dist.group.WORLD if dist.is_initialized() else None)


def finished(recorder: ModelRecorder, group: dist.ProcessGroup | None = None) -> Manifest | BadInput:
    try:
        return recorder.manifest(group=group)
    except BadInput as error:
        return error


def recorded(
    stream: Iterable[tuple[str, torch.Tensor]], recorder: ModelRecorder, watch: Stopwatch
) -> Iterator[tuple[str, torch.Tensor]]:
    for item in stream:
        with watch:
            recorder.add_all([item])
        yield item


def unmerged_manifest(model: Any, dtype: torch.dtype | None) -> Manifest | None:
    """For `note_bare_base`, if the model has an adapter and shows its shards. Every rank must call this."""
    if not isinstance(model, nn.Module) or _has_fsdp1(model) or not (adapter := Adapter(model)) or adapter.is_merged:
        return None
    recorder = ModelRecorder(dtype=dtype)
    recorder.add_module(model, merge=False)
    made = finished(recorder)
    return made if isinstance(made, Manifest) else None


def note_bare_base(sent: Manifest, unmerged: Manifest) -> None:
    """A stream that should be merged vouches for itself. But it cannot be the base alone, once B has left zero."""
    factors = {name: factor_of(name) for name in unmerged.catalogue.names}
    adapted = {f"{f.module}.weight" for n, f in factors.items() if f and f.half == "B" and unmerged.entry(n).sums[0]}
    entries = [sent.entry(name) for name in sorted(adapted) if name in sent.catalogue.index]
    # One weight may round to what it was. All of them do not.
    if entries and all(unmerged.fingerprint(e.name, e.spec.dtype, e.spec.shape) == e.sums[0] for e in entries):
        detail = "the bare base was sent, without the adapter merged into it"
        sent.faults += [SenderFault(entry.name, Cause.STALE, detail) for entry in entries]


def set_scalings(manifest: Manifest, adapter: Mapping[str, Any]) -> None:
    """A stream does not say what its adapter's product is multiplied by. `adapter` is PEFT's config, as a mapping."""
    if adapter.get("alpha_pattern") or adapter.get("rank_pattern"):
        return  # The report then says that the scaling was not checked.
    scaling = adapter["lora_alpha"] / adapter["r"] ** (0.5 if adapter.get("use_rslora") else 1)
    factors = {name: factor_of(name) for name in manifest.catalogue.names}
    manifest.scalings = {name: scaling for name, factor in factors.items() if factor and factor.half == "A"}
