"""The tensors in the slots of SGLang's pool of LoRA adapters."""

from collections.abc import Iterator
from typing import Any

import torch

from weighbridge.agent.adapter_slots import Slot
from weighbridge.checker.model.adapters import ADAPTER_PREFIX

# The pool's attributes that map a module's name to a tensor of slots, or to one such tensor for each layer.
_BUFFERS = ("A_buffer", "B_buffer", "embedding_A_buffer", "embedding_B_buffer", "lm_head_A_buffer", "lm_head_B_buffer")


def slots_of(manager: Any) -> Iterator[tuple[Slot, torch.Tensor]]:
    for adapter_id, reference in manager.lora_refs.items() if manager else ():
        if (index := manager.memory_pool.uid_to_buffer_id.get(adapter_id)) is not None:
            for name, slots in _pool_tensors(manager.memory_pool):
                yield (adapter_id, ADAPTER_PREFIX + reference.lora_name, name), slots[index]


def _pool_tensors(pool: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for buffer in _BUFFERS:
        for module, held in getattr(pool, buffer).items():
            if isinstance(held, torch.Tensor):
                yield f"pool.{module}.{buffer}", held
            else:
                for layer, slots in enumerate(held):
                    if slots is not None:
                        yield f"pool.layers.{layer}.{module}.{buffer}", slots
