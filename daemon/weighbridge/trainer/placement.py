"""Which boxes of a whole tensor a rank holds: all of it, a DTensor's shard, or a ZeRO-3 partition."""

import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from weighbridge.checker.errors import BadInput
from weighbridge.checker.model.engines.plain import is_distributed, local_shard
from weighbridge.checker.model.weights import LocalTensor
from weighbridge.checker.names import unwrapped

_NESTED_FACTOR = re.compile(r"(?:base_layer\.)+lora_[AB]\.")
_MEGATRON_NAME = re.compile(r"decoder\.layers\.\d+\.self_attention\.linear_")


def plain_name(name: str) -> str:
    """Without wrappers. PEFT nests the adapters of one module's parameters, and only the nesting tells them apart."""
    nested = _NESTED_FACTOR.search(name)
    return unwrapped(name[: nested.start()]) + name[nested.start() :] if nested else unwrapped(name)


def is_partitioned(tensor: torch.Tensor) -> bool:
    """A ZeRO-3 parameter that is not gathered now."""
    return hasattr(tensor, "ds_shape") and tensor.numel() != math.prod(tensor.ds_shape)


def is_spread(tensor: torch.Tensor) -> bool:
    return is_distributed(tensor) or is_partitioned(tensor)


def boxes_of(name: str, tensor: torch.Tensor) -> list[LocalTensor]:
    if is_distributed(tensor):
        return [local_shard(name, tensor)]
    if is_partitioned(tensor):
        return _partition(name, tensor)
    if not torch.nn.parameter.is_lazy(tensor) and tensor.shape == (0,) and name.endswith(".weight"):
        raise BadInput(
            f"{name} is empty, as ZeRO-3 and FSDP leave a parameter in a state dict: pass the model, or gather it first"
        )
    if name.endswith("_flat_param"):
        raise BadInput(f"{name} is a shard of FSDP's flat parameter: pass the model, or gather it first")
    if _MEGATRON_NAME.search(name) and _is_model_parallel():
        raise BadInput(f"{name} is one rank's shard under Megatron's name: pass the model to manifest_of")
    return [LocalTensor(name, tensor)]


def gathered(tensor: Any) -> torch.Tensor:
    """A copy of the whole tensor. Every rank that holds a part of it must call this."""
    if is_distributed(tensor):
        return tensor.detach().full_tensor().clone()
    if not is_partitioned(tensor):
        return tensor.detach().clone()
    parts = [own := tensor.ds_tensor.detach().to(tensor.device)]
    if dist.is_initialized():
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size(_group_of(tensor)))]
        dist.all_gather(parts, own, group=_group_of(tensor))
    return torch.cat(parts)[: math.prod(tensor.ds_shape)].view(tuple(tensor.ds_shape))


def _is_model_parallel() -> bool:
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return False
    axes = ("tensor", "pipeline", "expert")
    return any(getattr(state, f"get_{axis}_model_parallel_world_size")() > 1 for axis in axes)


def _group_of(parameter: Any) -> dist.ProcessGroup | None:
    return getattr(parameter, "ds_process_group", None)


def _partition(name: str, parameter: Any) -> list[LocalTensor]:
    """ZeRO-3 pads the flattened parameter, and gives each rank an equal run of it."""
    whole, own = tuple(parameter.ds_shape), getattr(parameter, "ds_tensor", None)
    rank, ranks = 0, 1
    if dist.is_initialized():
        rank, ranks = dist.get_rank(_group_of(parameter)), dist.get_world_size(_group_of(parameter))
    if own is None or own.numel() != -(-math.prod(whole) // ranks) or own.dtype != parameter.dtype:
        raise BadInput(
            f"this rank's ZeRO-3 partition of {name} is not in memory as plain values: "
            "gather it with deepspeed.zero.GatheredParameters, and record it while it is gathered"
        )
    first = rank * own.numel()
    run = own.detach().reshape(-1)[: max(0, math.prod(whole) - first)]
    boxes = [LocalTensor(name, view, start, whole) for view, start in _boxes_in(run, first, whole)]
    return boxes or [LocalTensor(name, run.view((0,) * max(1, len(whole))), (0,) * len(whole), whole)][: len(whole)]


def _boxes_in(run: torch.Tensor, first: int, whole: tuple[int, ...]) -> Iterator[tuple[torch.Tensor, tuple[int, ...]]]:
    """Cuts a run of a flattened tensor into the end of a row, whole rows, and the start of a row."""
    if not whole:
        yield from [(run.view(()), ())] if len(run) else ()
        return
    step = math.prod(whole[1:])
    while len(run):
        row, inside = divmod(first, step)
        taken = min(len(run), step - inside) if inside or len(run) < step else len(run) // step * step
        if taken >= step:
            yield run[:taken].view(-1, *whole[1:]), (row, *(0,) * len(whole[1:]))
        else:
            yield from ((view[None], (row, *start)) for view, start in _boxes_in(run[:taken], inside, whole[1:]))
        run, first = run[taken:], first + taken
