"""The manifest of a whole model, whichever library holds it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from weighbridge.checker.errors import BadInput
from weighbridge.checker.model.adapters import peft_scalings
from weighbridge.checker.model.weights import LocalTensor
from weighbridge.checker.names import unwrapped
from weighbridge.checker.verify.reference.manifest import Manifest
from weighbridge.trainer.assembly import Recording
from weighbridge.trainer.megatron import MegatronShards, chunks_of
from weighbridge.trainer.peft import Adapter
from weighbridge.trainer.placement import boxes_of
from weighbridge.trainer.recorder import ManifestRecorder, NamedTensors, pairs
from weighbridge.trainer.shards import Shards


def manifest_of(
    weights: nn.Module | Sequence[nn.Module] | NamedTensors,
    *,
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
    config: Any = None,
    base: Manifest | str | Path | None = None,
    merge: bool = True,
) -> Manifest:
    """The manifest of a model, Megatron's list of model chunks, a state dict, or (name, tensor) pairs.

    With Megatron, ZeRO-3 or DTensors, call it on every rank of `group`, by default the world: each fingerprints its own
    shards, and one small collective adds them up. Pass `group` too when ranks hold different tensors, as pipeline
    stages do. `dtype` is what floats are cast to on their way to the engine; float32 weights match an engine in
    bfloat16 or float16 without it. `config` and `base` are as the recorder's. A transformers model brings its own
    config. With `merge`, a PEFT model's manifest also fits an engine that got merged weights.
    """
    if config is None and isinstance(weights, nn.Module):
        config = _config_in(weights)
    recorder = ModelRecorder(dtype=dtype, config=config, base=base)
    if chunks := chunks_of(weights):
        recorder.add_megatron(chunks)
    elif isinstance(weights, nn.Module):
        recorder.add_module(weights, merge=merge)
    else:
        recorder.add_all(weights)  # type: ignore[arg-type]
    return recorder.manifest(group=group)


class ModelRecorder(ManifestRecorder):
    """Keeps a rank's error for the collective, where every rank learns of it."""

    @contextmanager
    def deferring(self) -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            self._recording.problem = self._recording.problem or str(error)

    def recording(self) -> Recording:
        """For a process other than this one to assemble."""
        return self._recording.on_host()

    def add_all(self, tensors: NamedTensors) -> None:
        for item in pairs(tensors):
            with self.deferring():
                if not isinstance(item, tuple | list) or len(item) != 2:
                    raise BadInput(f"expected a name and a tensor, not a {type(item).__name__}")
                self.add(*item)

    def add_megatron(self, chunks: Sequence[nn.Module]) -> None:
        self._spread = True
        with self.deferring():
            shards = MegatronShards(chunks, self._config or (self._base.config if self._base else {}))
            self.add_boxes(shards.boxes, shards.required)
            self._recording.notes += shards.notes

    def add_boxes(self, boxes: Iterable[LocalTensor], required: set[str]) -> None:
        self._recording.required = required
        self._read(self._recording.sent, boxes)

    def add_module(self, model: nn.Module, *, merge: bool) -> None:
        self._recording.scalings = dict(peft_scalings(model))
        # ZeRO-3 keeps its partitions on the parameters themselves. Modules may keep anything in their extra state.
        state = model.state_dict(keep_vars=any(hasattr(one, "ds_shape") for one in model.parameters()))
        self.add_all({name: value for name, value in state.items() if not name.endswith("_extra_state")})
        if (adapter := Adapter(model)) and (merge or adapter.is_merged):
            self._add_merged(adapter)

    def _add_merged(self, adapter: Adapter) -> None:
        recording = self._recording
        recording.adapter, recording.already_merged = list(adapter.own_names()), adapter.is_merged
        for safe in adapter.ways():
            form: Shards = {}
            try:
                for name, tensor in adapter.merged(safe=safe):
                    self._read(form, boxes_of(unwrapped(name), tensor))
            except (ValueError, RuntimeError) as error:  # Not every kind of adapter can be merged.
                recording.notes.append(f"the manifest fits no merged engine, since PEFT cannot merge: {error}")
                return
            recording.merged.append(form)


def _config_in(model: nn.Module) -> Any:
    """Under whatever wraps the model. Megatron's own config has no `model_type`, and other names for its fields."""
    configs = (vars(module).get("config") for module in model.modules())
    return next((one for one in configs if hasattr(one, "model_type") and hasattr(one, "to_dict")), None)
