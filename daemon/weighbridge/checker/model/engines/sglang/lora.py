"""SGLang's LoRA adapters: the whole copy on the host, and this rank's shards of it in a slot of the device's pool.

The shards are worked out from each layer's own sizes. SGLang's slicing is never called, so a fault in it shows.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from weighbridge.checker.lora import Factor, factor_of
from weighbridge.checker.model.adapters import (
    ADAPTER_PREFIX,
    SLOT,
    Copy,
    LiveAdapter,
    LiveFactor,
    base_weight,
    cut,
    folder_of,
    rows_of,
)
from weighbridge.checker.model.weights import LiveWeight

PINNED = "pinned copy"
_STACKED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj": ("gate_proj", "x_proj"),
    "in_proj_qkvz": ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"),
    "qkvr": ("wq_du", "wk_dv", "wv_dv", "wr_du"),
}
"""On the host, the factors of these modules are stacked by rows, with zeros for one that the adapter lacks."""

_Host = tuple[Factor, str, torch.Tensor]
"""With its key in SGLang's dictionary."""


def read_adapters(manager: Any, describer: Any, models: Collection[str]) -> Iterator[LiveAdapter]:
    layouts: dict[int, LiveWeight | None] = {}
    for key, adapter in manager.loras.items():
        reference = manager.lora_refs[key]
        model = ADAPTER_PREFIX + reference.lora_name
        live = LiveAdapter(
            reference.lora_name, model if model in models else "lora", path=folder_of(reference.lora_path)
        )
        _Reader(manager, describer, layouts, adapter, manager.memory_pool.uid_to_buffer_id.get(key), live).read()
        yield live


class _Reader:
    def __init__(
        self,
        manager: Any,
        describer: Any,
        layouts: dict[int, LiveWeight | None],
        adapter: Any,
        slot: int | None,
        live: LiveAdapter,
    ) -> None:
        """`slot` is None until traffic asks for the adapter. `layouts` is shared by the readers of one survey."""
        self._manager, self._pool, self._describer, self._layouts = manager, manager.memory_pool, describer, layouts
        self._adapter, self._slot, self._live = adapter, slot, live
        self._rank, self._scaling = adapter.config.r, float(adapter.scaling)
        self._spaced = getattr(self._pool, "max_rank_spaced_layout", False)

    def read(self) -> None:
        for number, (layer, modules) in enumerate(zip(self._adapter.layers, self._manager.lora_modules, strict=False)):
            hosts, pinned = _hosts(layer.weights), getattr(layer, "pinned_weights", {})
            routed = [host for host in hosts if ".experts." in host[0].module]
            # SGLang gives a layer's tensors to its modules by the last words of their names alone.
            dense = {(self._target(h[0].module), h[0].half): h for h in hosts if ".experts." not in h[0].module}
            for path, module in modules.items():
                base = getattr(module, "base_layer", module)
                if hasattr(base, "moe_tp_rank"):
                    is_shared = getattr(base, "is_shared_fused_moe", False)
                    shared = [host for host in hosts if "shared_experts." in host[0].module]
                    self._experts(number, path, module, shared if is_shared else routed, pinned, known=not is_shared)
                elif target := self._target(path):
                    buffers = self._pool.A_buffer[target][number], self._pool.B_buffer[target][number]
                    self._linear(path, base, [dense.get((target, half)) for half in "AB"], buffers, pinned)
        hosts, pinned = _hosts(self._adapter.embedding_layers), getattr(self._adapter, "pinned_embedding_layers", {})
        for name, kind in (("embed_tokens", "embedding"), ("lm_head", "lm_head")):
            if (module := getattr(self._manager, f"{name}_module")) is not None:
                own = {host[0].half: host for host in hosts if name in host[0].module}
                a, b = (getattr(self._pool, f"{kind}_{half}_buffer")[name] for half in "AB")
                self._linear(name, module.base_layer, [own.get("A"), own.get("B")], (a, b), pinned)
        if self._slot is None:  # Slot 0 has lent its shapes, for the sake of the pinned copies.
            self._live.copies, self._live.unread = [copy for copy in self._live.copies if copy.where != SLOT], []

    def _target(self, path: str) -> str:
        return max((target for target in self._pool.A_buffer if target in path), key=len, default="")

    def _linear(
        self,
        path: str,
        base: Any,
        hosts: list[_Host | None],
        buffers: tuple[torch.Tensor, torch.Tensor],
        pinned: Mapping[str, torch.Tensor],
    ) -> None:
        weight = None if path == "embed_tokens" else self._layout(path, base)
        rows, sizes = rows_of(weight) if weight else ([], [])
        for present in filter(None, hosts):
            self._add_host(present, sizes)
        if self._slot is None and not pinned:
            return
        a, b = buffers[0][self._slot or 0], buffers[1][self._slot or 0][:, : self._rank]
        if path != "embed_tokens" and (weight is None or weight.doubt):
            self._live.unread.append((path, a.nbytes + b.nbytes))
            return
        blocks = len(a) // self._pool.max_lora_rank
        for half, host, views in zip("AB", hosts, (self._blocks(a, blocks), [b]), strict=True):
            if host is None:  # Whatever the slot's last adapter had here would be added to this one.
                self._live.copies += [Copy(Factor(path, half), SLOT, view, None) for view in views]
                continue
            factor, key, whole = host
            if half == "A":
                span = weight.inputs if weight else None
                shards = list(cut(whole, 1, span).split(self._rank))
                # An embedding's slot has room for added tokens.
                views = [view[:, : whole.shape[1]] for view in views] if weight is None else views
            else:
                shards = [cut(whole, 0, span) for span in rows] or [whole]
                views = [b[span.at : span.at + span.size] for span in rows] or views
            if len(views) != len(shards):
                self._live.unread.append((factor.name, whole.nbytes))
                continue
            parts = self._parts(factor, len(shards))
            self._live.copies += map(Copy, parts, [SLOT] * len(views), views, shards)
            # With overlapped loading, the slot is filled from this each time that the adapter comes back to it.
            for copy in (tensor for name, tensor in pinned.items() if name.partition("#")[0] == key):
                self._live.copies.append(Copy(factor, PINNED, copy, torch.cat(shards)))

    def _experts(
        self, layer: int, path: str, module: Any, hosts: list[_Host], pinned: Mapping[str, torch.Tensor], *, known: bool
    ) -> None:
        """Buffers of (slots, experts, rows, columns). SGLang multiplies B by the scaling as it fills them."""
        base = getattr(module, "base_layer", module)
        if "down_proj_moe" not in self._pool.A_buffer:
            return
        gated = getattr(getattr(base, "moe_runner_config", None), "is_gated", True)
        held: dict[tuple[str, str, int | None], tuple[Factor, torch.Tensor, torch.Tensor | None]] = {}
        # A key is the host's, and then words such as `#moe_tp1#expert3`.
        spare = {(key.partition("#")[0], key.partition("#expert")[2]): copy for key, copy in pinned.items()}
        for host in hosts:
            factor, key, whole = host
            self._add_host(host, [whole.shape[-2] // 2] * 2 if gated else [])
            number, _, leaf = factor.module.rpartition("experts.")[2].rpartition(".")
            each = enumerate(whole) if whole.dim() == 3 else [(int(number) if number.isdigit() else None, whole)]
            for expert, matrix in each:
                named = factor._replace(expert=f"[{expert}]") if whole.dim() == 3 else factor
                held[leaf, factor.half, expert] = named, matrix, spare.get((key, str(expert)), spare.get((key, "")))
        if self._slot is None and not pinned:
            return
        if not known:
            self._live.unread += [(factor.name, whole.nbytes) for factor, _, whole in hosts]
            return
        width = base.intermediate_size_per_partition
        inner = slice(base.moe_tp_rank * width, (base.moe_tp_rank + 1) * width)
        for leaf, half in ((leaf, half) for leaf in ("gate_up_proj", "down_proj") for half in "AB"):
            buffer = getattr(self._pool, f"{half}_buffer")[f"{leaf}_moe"][layer][self._slot or 0]
            outer = (leaf, half) in (("gate_up_proj", "A"), ("down_proj", "B"))
            one_for_all = outer and getattr(self._pool, "experts_shared_outer_loras", False)
            is_local = getattr(self._pool, "moe_use_local_expert_ids", False) and not one_for_all
            first = self._pool.moe_ep_rank * len(buffer) if is_local else 0
            for expert, matrix in enumerate(buffer, first):
                found = held.get((leaf, half, expert))
                if one_for_all:
                    found = next((value for key, value in held.items() if key[:2] == (leaf, half)), None)
                if found is None:
                    self._live.copies.append(Copy(Factor(f"{path}.{expert}.{leaf}", half), SLOT, matrix, None))
                    continue
                factor, whole, copy = found
                # The kernels read every rank up to the pool's, so the rest must be zeros.
                if half == "A":
                    whole = whole if outer else whole[:, inner]
                    shards = whole.split(self._rank)
                    for part, block, shard in zip(
                        self._parts(factor, len(shards)), matrix.split(self._pool.max_lora_rank), shards, strict=False
                    ):
                        self._live.copies.append(Copy(part, SLOT, block[: self._rank], shard))
                        self._live.copies.append(Copy(part, SLOT, block[self._rank :], None))
                else:
                    if not outer:
                        halves = [part[inner] for part in whole.chunk(2 if gated else 1)]
                        interleaved = getattr(module, "_uses_interleaved_gate_up", False)
                        whole = torch.stack(halves, dim=int(interleaved)).flatten(0, 1)
                    self._live.copies.append(Copy(factor, SLOT, matrix[:, : self._rank], whole, self._scaling))
                    self._live.copies.append(Copy(factor, SLOT, matrix[:, self._rank :], None))
                if copy is not None:
                    scale = self._scaling if half == "B" else 1.0
                    self._live.copies.append(Copy(factor, PINNED, copy.flatten(0, -2), whole, scale))

    def _blocks(self, matrix: torch.Tensor, count: int) -> list[torch.Tensor]:
        step = self._pool.max_lora_rank if self._spaced else self._rank
        return [matrix[index * step : index * step + self._rank] for index in range(count)]

    @staticmethod
    def _parts(factor: Factor, count: int) -> list[Factor]:
        above, dot, leaf = factor.module.rpartition(".")
        names = _STACKED.get(leaf, ())
        return (
            [factor._replace(module=above + dot + name) for name in names] if len(names) == count else [factor] * count
        )

    def _add_host(self, host: _Host, sizes: list[int]) -> None:
        """`sizes` are the rows of each of B's parts. An adapter may have been trained on the parts or on the whole."""
        factor, _, whole = host
        names = _STACKED.get(factor.module.rpartition(".")[2], ())
        sizes = [self._rank] * len(names) if factor.half == "A" else sizes
        add = self._live.factors.append
        if not names or len(sizes) != len(names) or sum(sizes) != whole.shape[-2]:
            renamed = factor.module.endswith(".gate_up_proj")  # from `gate_proj`, for experts that have no gate
            add(LiveFactor(factor, whole, self._scaling, optional=renamed))
            if renamed:
                add(LiveFactor(self._parts(factor, 2)[0], whole, self._scaling, unless=factor.name))
            return
        parts = whole.split(sizes, dim=-2)
        for part, tensor in zip(self._parts(factor, len(parts)), parts, strict=True):
            add(LiveFactor(part, tensor, self._scaling, unless=factor.name))
        for tensor in parts if factor.half == "A" else [whole]:
            add(LiveFactor(factor, tensor, self._scaling, optional=True))

    def _layout(self, path: str, base: Any) -> LiveWeight | None:
        if id(base) not in self._layouts:
            self._layouts[id(base)] = base_weight(self._describer, path, base)
        return self._layouts[id(base)]


def _hosts(weights: Mapping[str, torch.Tensor]) -> list[_Host]:
    return [(factor, key, tensor) for key, tensor in weights.items() if (factor := factor_of(key))]
