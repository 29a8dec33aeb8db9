"""Finds Hugging Face's tensors in a Megatron-Core model's shards. No weight moves, and no converter runs."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint.tensors import is_plain
from weighbridge.checker.model.weights import LocalTensor
from weighbridge.trainer.megatron_names import GATE_AND_UP, KNOWN_FAMILIES, QKV, VOCABULARY, in_family, name_of

_RECORD_THE_STREAM = "record the tensors that the framework sends, with ManifestRecorder"

_Run = tuple[str, int, int]
"""Consecutive rows of Megatron's whole tensor: the projection that they belong to, their first row there, how many."""


def chunks_of(weights: object) -> list[nn.Module]:
    """Megatron's models under their wrappers, one for each virtual stage. Empty for anything else."""
    wrapped: Sequence[Any] = weights if isinstance(weights, list | tuple) else [weights]
    if not all(isinstance(one, nn.Module) for one in wrapped):
        return []
    found = (next((m for m in one.modules() if hasattr(m, "sharded_state_dict")), None) for one in wrapped)
    chunks = [chunk for chunk in found if chunk is not None and hasattr(getattr(chunk, "config", None), "num_layers")]
    return chunks if len(chunks) == len(wrapped) else []


class MegatronShards:
    """This rank's boxes of Hugging Face's tensors. `config` is the Hugging Face one, which has the real vocabulary."""

    def __init__(self, chunks: Sequence[Any], config: Mapping[str, Any]) -> None:
        self._settings = settings = chunks[0].config
        self._config = config = config.get("text_config") or config
        self._vocabulary: int | None = config.get("vocab_size") or getattr(settings, "vocab_size", None)
        self.notes: list[str] = []
        if not settings.gated_linear_unit or getattr(settings, "layernorm_zero_centered_gamma", False):
            raise BadInput(
                f"Megatron models with no gated MLP or with zero-centred norms are not mapped: {_RECORD_THE_STREAM}"
            )
        self.boxes = [box for chunk in chunks for shard in _sharded_tensors(chunk) for box in self._boxes(shard)]
        self.required = self._required()

    def _boxes(self, shard: Any) -> Iterator[LocalTensor]:
        axes = shard.prepend_axis_num
        name = name_of(shard.key, tuple(shard.global_offset[:axes]), self._settings)
        if name is None or getattr(shard, "flattened_range", None) is not None:
            raise BadInput(f"Megatron's {shard.key} has no known Hugging Face name: {_RECORD_THE_STREAM}")
        (first, *rest), (rows, *others) = shard.global_offset[axes:], shard.global_shape[axes:]
        runs, data = self._runs(name, rows), shard.data.detach()
        heights = {part: row + count for part, row, count in runs}
        top = 0
        for part, row, count in runs:
            start, stop = max(top, first), min(top + count, first + len(data))
            if start < stop:
                own = in_family(name.replace(QKV, part).replace(GATE_AND_UP, part), self._config)
                view = data[start - first : stop - first]
                yield LocalTensor(own, view, (row + start - top, *rest), (heights[part], *others))
            top += count

    def _runs(self, name: str, rows: int) -> list[_Run]:
        if GATE_AND_UP in name:
            return [("gate_proj", 0, rows // 2), ("up_proj", 0, rows // 2)]
        if QKV in name:
            return self._interleaved(name, rows)
        if name not in VOCABULARY:
            return [("", 0, rows)]
        if self._vocabulary is None:
            self.notes.append(f"the vocabulary was taken as Megatron's {rows:,} rows: if it is padded, pass config=")
        elif self._vocabulary > rows:
            raise BadInput(f"the config's vocabulary has {self._vocabulary:,} tokens, and {name} only {rows:,} rows")
        return [("", 0, self._vocabulary or rows)]

    def _interleaved(self, name: str, rows: int) -> list[_Run]:
        """For each KV group in turn: its query heads, their output gates if any, its key head and its value head."""
        settings = self._settings
        groups, size = settings.num_query_groups, settings.kv_channels
        heads, gated = settings.num_attention_heads // groups, getattr(settings, "attention_output_gate", False)
        runs: list[_Run] = []
        for group in range(groups):
            if gated:  # Hugging Face has each head's gate right after it.
                runs += [("q_proj", (2 * (group * heads + h) + g) * size, size) for g in (0, 1) for h in range(heads)]
            else:
                runs.append(("q_proj", group * heads * size, heads * size))
            runs += [("k_proj", group * size, size), ("v_proj", group * size, size)]
        if sum(count for *_, count in runs) != rows:
            raise BadInput(
                f"the heads in Megatron's config do not fit the {rows:,} rows of {name}: {_RECORD_THE_STREAM}"
            )
        return runs

    def _required(self) -> set[str]:
        """One tensor of every layer and expert. A stage that was left out must not pass for a frozen one."""
        names = {f"model.layers.{layer}.self_attn.o_proj.weight" for layer in range(self._settings.num_layers)}
        for layer in {box.name.split(".")[2] for box in self.boxes if ".experts." in box.name}:
            experts = range(self._settings.num_moe_experts)
            names.update(f"model.layers.{layer}.mlp.experts.{expert}.down_proj.weight" for expert in experts)
        return {in_family(name, self._config) for name in names}


def mapped_shards(model: object, config: Mapping[str, Any]) -> MegatronShards:
    """For an integration, which has the stream to fall back on: only where a mismatch is sure to be a fault."""
    if (family := config.get("model_type")) not in KNOWN_FAMILIES:
        raise BadInput(f"Megatron's layout is not known for {family}")
    if not (chunks := chunks_of(model)):
        raise BadInput("the trainer is no Megatron-Core model")
    shards = MegatronShards(chunks, config)
    for box in shards.boxes:
        if not is_plain(box.tensor):
            raise BadInput(f"{box.name} is a {type(box.tensor).__name__}, which does not show its bytes")
    return shards


def _sharded_tensors(chunk: Any) -> Iterator[Any]:
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = chunk.sharded_state_dict(metadata={"dp_cp_group": group})
    apply_factories(state)
    return (one for one in nested_values(state) if isinstance(one, ShardedTensor) and "_extra_state" not in one.key)


class Relocated:
    """The same boxes in copies of the parameters, for a framework that frees the model's memory and sends a backup."""

    def __init__(self, boxes: Iterable[LocalTensor], parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        owners = sorted((one.data_ptr(), name, one.nbytes if one.is_contiguous() else 0) for name, one in parameters)
        addresses = [address for address, *_ in owners]
        self._places = []
        for box in boxes:
            view = box.tensor
            address, owner, size = owners[max(0, bisect.bisect_right(addresses, view.data_ptr()) - 1)]
            if not address <= view.data_ptr() < address + size:
                raise BadInput(f"{box.name} lies in none of the parameters that the framework backs up")
            offset = (view.data_ptr() - address) // view.element_size()
            self._places.append((box.name, box.start, box.whole, owner, view.shape, view.stride(), offset))

    def boxes_in(self, copies: Mapping[str, torch.Tensor]) -> Iterator[LocalTensor]:
        for name, start, whole, owner, shape, strides, offset in self._places:
            copy = copies[owner].detach().contiguous()
            yield LocalTensor(name, copy.as_strided(shape, strides, copy.storage_offset() + offset), start, whole)
