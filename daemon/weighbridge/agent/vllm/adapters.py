"""Follows the LoRA adapters that a vLLM worker loads."""

from collections.abc import Callable, Iterator
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from weighbridge.agent.adapter_slots import Slot
from weighbridge.agent.base import just_loaded
from weighbridge.agent.vllm import targets
from weighbridge.checker.model.adapters import ADAPTER_PREFIX, LiveAdapter, folder_of
from weighbridge.checker.model.engines.vllm.lora import Arrived, Reader, adapter_slots, arrived
from weighbridge.v1 import agent_pb2


class _Load(NamedTuple):
    source: agent_pb2.LoadedAdapter
    modules: dict[str, Arrived]


class Adapters:
    """`loader` is the worker's `lora_manager`, or None."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._loads: dict[int, _Load] = {}
        self._names: dict[str, str] = {}
        self.asleep = False
        """The slots are not among the weights, and may wake after them."""
        if loader:
            targets.require(targets.missing([f"{targets.LORA_MODEL}:parse_fine_tuned_lora_name"]))
            targets.around(loader, "_load_adapter", self._load)
            targets.around(resolve_name(targets.LORA_MODEL), "parse_fine_tuned_lora_name", self._note_name)

    def held(self) -> dict[int, Any]:
        return dict(self._loader._adapter_manager.list_adapters()) if self._loader else {}

    def by_name(self) -> dict[str, Any]:
        """Workers never hear of an unload, so a name may have come again under a later id."""
        held = sorted(self.held().items())
        return {self._loads[key].source.name if key in self._loads else str(key): adapter for key, adapter in held}

    def sources(self) -> list[agent_pb2.LoadedAdapter]:
        """For the same reason, a folder speaks only for the last adapter that came from it."""
        loads = (self._loads.get(adapter.id) for adapter in sorted(self.by_name().values(), key=lambda one: one.id))
        return list({load.source.checkpoint: load.source for load in loads if load and load.source.checkpoint}.values())

    def slots(self, model: torch.nn.Module) -> Iterator[tuple[Slot, torch.Tensor]]:
        for name, adapter in () if self.asleep else self.by_name().items():
            active = self._loader._adapter_manager.lora_index_to_id
            for tensor, slots in adapter_slots(model) if adapter.id in active else ():
                yield (str(adapter.id), ADAPTER_PREFIX + name, tensor), slots[active.index(adapter.id)]

    def read(self, describer: Any, _: Any) -> Iterator[LiveAdapter]:
        folders = {source.name: source.checkpoint for source in self.sources()}
        for name, adapter in self.by_name().items():
            live = LiveAdapter(name, ADAPTER_PREFIX + name, path=folders.get(name, ""))
            came = self._loads[adapter.id].modules if adapter.id in self._loads else {}
            yield Reader(self._loader._adapter_manager, describer, adapter, came, live).read(slots=not self.asleep)

    def _load(self, call: Callable[[], Any], lora_request: Any) -> Any:
        self._names, source = {}, just_loaded(lora_request.lora_name, folder_of(lora_request.lora_path))
        adapter, held = call(), self.held()
        self._loads = {key: load for key, load in self._loads.items() if key in held}
        self._loads[lora_request.lora_int_id] = _Load(source, arrived(adapter, self._names))
        return adapter

    def _note_name(self, call: Callable[[], Any], name: str, *_: Any, **__: Any) -> Any:
        parsed = call()
        self._names[parsed[0]] = name
        return parsed
