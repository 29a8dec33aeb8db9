"""vLLM's LoRA adapters: the whole copy on the host, and this rank's shards of it in a slot of each layer.

vLLM multiplies B by the scaling as it loads an adapter, and then forgets both the scaling and the file's names. So
those are noted on arrival. The shards are worked out from each layer's own sizes, never by vLLM's slicing.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from weighbridge.checker.lora import Factor, factor_of
from weighbridge.checker.model.adapters import SLOT, Copy, LiveAdapter, LiveFactor, base_weight, cut, rows_of
from weighbridge.checker.model.weights import Span

HOST = "host copy"
SLOTS = (
    *(f"{stack}lora_{half}_stacked" for stack in ("", "w13_", "w2_") for half in "ab"),
    *("full_weight_stacked", "full_bias_stacked", "full_module_enabled", "adapter_enabled"),
)
"""Each has a row for every adapter that fits on the device, or is a sequence of such tensors."""
_STACKED_EXPERTS = re.compile(r"\.experts(?:\.[a-z]\w*)?$")

_Pair = tuple[torch.Tensor, torch.Tensor]
"""A, and B times the scaling."""


class Arrived(NamedTuple):
    """One module's factors, as the adapter had them."""

    module: str
    """The adapter's own name for it."""
    scaling: float
    a: torch.Tensor | None
    """Kept only for stacks of experts, which vLLM rearranges."""
    b: torch.Tensor | None
    """Kept for those, and where dividing by the scaling would not give it back."""


def arrived(adapter: Any, names: Mapping[str, str]) -> dict[str, Arrived]:
    """For an adapter that vLLM has read and not yet merged. `names` has a tensor's name for each of vLLM's modules."""
    found = {}
    for path, weights in adapter.loras.items():
        a, b, scaling = weights.lora_a, weights.lora_b, float(weights.scaling)
        if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
            continue
        factor = factor_of(names.get(path, "")) or factor_of(f"{path}.lora_A") or Factor(path, "A")
        is_stack = _STACKED_EXPERTS.search(path) is not None
        comes_back = not is_stack and torch.equal(b * scaling / scaling, b)
        found[path] = Arrived(
            factor.module, scaling, a.clone() if is_stack else None, None if comes_back else b.clone()
        )
    return found


class Reader:
    """Fills in one `LiveAdapter`. `manager` is vLLM's LoRAModelManager."""

    def __init__(
        self, manager: Any, describer: Any, adapter: Any, came: Mapping[str, Arrived], live: LiveAdapter
    ) -> None:
        self._manager, self._describer, self._adapter, self._came, self._live = manager, describer, adapter, came, live
        active = manager.lora_index_to_id
        self._slot = active.index(adapter.id) if adapter.id in active else None

    def read(self, *, slots: bool) -> LiveAdapter:
        """`slots`: whether they are in memory."""
        self._slot = self._slot if slots else None
        for path, module in self._manager.modules.items():
            weights = self._manager._get_lora_layer_weights(self._adapter, path)
            if "w13_lora_a_stacked" in vars(module):
                self._experts(path, module, weights)
            elif "lora_a_stacked" in vars(module):
                self._layer(path, module, weights)
        return self._live

    def _host(self, path: str, a: torch.Tensor, b: torch.Tensor) -> str:
        """Adds one module's factors, and returns the adapter's name for the module."""
        # A pooling model's adapter, or a language model's in a larger one, names its modules less fully.
        tails = (path.split(".", depth)[-1] for depth in range(3))
        came = next((self._came[tail] for tail in tails if tail in self._came), None)
        if came is None:
            self._live.unread.append((path, a.nbytes + b.nbytes))
            return path
        unscaled = b / came.scaling if came.b is None else came.b
        for half, tensor in (("A", a), ("B", unscaled)):
            self._live.factors.append(LiveFactor(Factor(came.module, half), tensor, came.scaling))
        self._live.copies.append(Copy(Factor(came.module, "B"), HOST, b, unscaled, came.scaling))
        return came.module

    def _hold(self, factor: Factor, slot: torch.Tensor, shard: torch.Tensor | None) -> None:
        """Kernels read all of a slot, so it must be zeros beyond the shard."""
        rows, cols = (0, 0) if shard is None else shard.shape
        parts = (slot[:rows, :cols], shard), (slot[:rows, cols:], None), (slot[rows:], None)
        self._live.copies += [Copy(factor, SLOT, live, source) for live, source in parts]

    def _layer(self, path: str, module: Any, weights: Any) -> None:
        packed = weights is not None and isinstance(weights.lora_a, list)
        pairs = [] if weights is None else [(weights.lora_a, weights.lora_b)]
        pairs = list(zip(weights.lora_a, weights.lora_b, strict=True)) if packed else pairs
        paths = self._manager.packed_modules.get(path, ()) if packed else [path]
        names = [own if a is None else self._host(own, a, b) for own, (a, b) in zip(paths, pairs, strict=False)]
        if self._slot is None:
            return
        held = [module.lora_a_stacked, module.lora_b_stacked]
        is_vocabulary = isinstance(held[0], torch.Tensor)
        slots = [(a[self._slot], b[self._slot, 0]) for a, b in ([held] if is_vocabulary else zip(*held, strict=True))]
        slots = [(a[0] if a.dim() == 3 else a.T, b) for a, b in slots]  # An embedding has A transposed.
        if weights is None:
            names, shards = [path] * len(slots), [None] * len(slots)
        else:
            shards = pairs if is_vocabulary else self._shards(path, module, pairs, slots)  # type: ignore[assignment]
        if shards is None or not len(names) == len(shards) == len(slots):
            self._live.unread.append((path, sum(a.nbytes + b.nbytes for a, b in slots)))
            return
        for name, views, parts in zip(names, slots, shards, strict=True):
            for half, view, part in zip("AB", views, parts or (None, None), strict=True):
                self._hold(Factor(name, half), view, part)

    def _shards(self, path: str, module: Any, pairs: list[Any], slots: list[_Pair]) -> list[_Pair | None] | None:
        """This rank's part of each pair. None if the layer's layout is not known."""
        weight = base_weight(self._describer, path, module.base_layer)
        if weight is None or weight.doubt:
            return None
        rows, sizes = rows_of(weight)
        if len(pairs) == 1:
            spans = [rows]
        elif len(pairs) == len(rows) == len(sizes):
            spans = [[span._replace(start=span.start - sum(sizes[:at]))] for at, span in enumerate(rows)]
        elif module.tp_size == 1:
            spans = [[]] * len(pairs)
        else:
            return None
        shards: list[_Pair | None] = []
        for (a, b), own, slot in zip(pairs, spans, slots, strict=False):
            if a is not None:
                b = torch.cat([cut(b, 0, span) for span in own]) if own else b
            shards.append(None if a is None else self._fully_sharded(module, cut(a, 1, weight.inputs), b, slot))
        return shards

    def _experts(self, path: str, module: Any, weights: Any) -> None:
        """Slots of (experts, rows, columns). The host has stacks of this rank's experts for gate, down and up."""
        stacks = [(module.w13_lora_a_stacked[0], module.w13_lora_b_stacked[0])]
        stacks.append((module.w2_lora_a_stacked[0], module.w2_lora_b_stacked[0]))
        stacks += zip(module.w13_lora_a_stacked[1:], module.w13_lora_b_stacked[1:], strict=True)
        if weights is None:
            for half, stack in ((half, stack) for pair in stacks for half, stack in zip("AB", pair, strict=True)):
                if self._slot is not None:
                    self._live.copies.append(Copy(Factor(path, half), SLOT, stack[self._slot], None))
            return
        if whole := [came for own, came in self._came.items() if came.a is not None and own.startswith(path)]:
            for came in whole:
                factors = Factor(came.module, "A"), Factor(came.module, "B")
                self._live.factors += map(LiveFactor, factors, (came.a, came.b), [came.scaling] * 2)  # type: ignore[arg-type]
            self._live.unread.append((path, sum(one.nbytes for one in (*weights.lora_a, *weights.lora_b))))
            return
        paths, count = self._manager.packed_modules[path], len(weights.lora_a[0])
        each = len(paths) // module.global_num_experts
        first = 0 if count == module.global_num_experts else module.ep_rank * count
        config = module.base_layer.moe_config
        width = config.intermediate_size_per_partition_unpadded or config.intermediate_size_per_partition
        inner = Span.shard(width, module.tp_rank, module.tp_size)
        for expert, (kind, stack) in ((expert, item) for expert in range(count) for item in enumerate(stacks[:each])):
            a, b = weights.lora_a[kind][expert], weights.lora_b[kind][expert]
            name = self._host(paths[(first + expert) * each + kind], a, b)
            if self._slot is not None:
                views = stack[0][self._slot, expert], stack[1][self._slot, expert]
                a, b = (cut(a, 1, inner), b) if kind == 1 else (a, cut(b, 0, inner))
                for half, view, part in zip("AB", views, self._fully_sharded(module, a, b, views), strict=True):
                    self._hold(Factor(name, half), view, part)
        if self._slot is not None:
            switch = module.adapter_enabled[self._slot :][:1]
            self._live.copies.append(Copy(Factor(path, "B"), "switch", switch, torch.ones_like(switch)))

    def _fully_sharded(self, module: Any, a: torch.Tensor, b: torch.Tensor, slot: _Pair) -> _Pair:
        """With `--fully-sharded-loras`, the factor that would be whole on each rank is cut by rows too."""
        config, (height_a, height_b) = self._manager.lora_config, map(len, slot)
        if not config.fully_sharded_loras or module.tp_size == 1:
            return a, b
        if height_a < config.max_lora_rank:
            return a[module.tp_rank * height_a :][:height_a], b
        return a, b[module.tp_rank * height_b :][:height_b] if height_b < len(b) else b


def adapter_slots(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors whose first axis counts the device's slots for adapters."""
    for prefix, module in model.named_modules():
        facts = vars(module)
        # A layer of experts lists views of its slots under the names that other layers use.
        for name in SLOTS[2:] if "w13_lora_a_stacked" in facts else SLOTS:
            if isinstance(held := facts.get(name), torch.Tensor):
                yield f"{prefix}.{name}", held
            else:
                yield from ((f"{prefix}.{name}.{part}", tensor) for part, tensor in enumerate(held or ()))
