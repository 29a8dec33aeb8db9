"""One rank of DeepSeek-V3 at TP=8, in the shapes that SGLang gives it, and a count of what a check asks of its GPU."""

from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from tests.checker.quantisers import FP8, holder
from tests.support.device_mixing import pretending
from weighbridge.checker.fingerprint.devices import reference
from weighbridge.checker.fingerprint.devices.cuda import launch
from weighbridge.checker.fingerprint.devices.reads import BitsRead

HIDDEN, HEADS, VOCABULARY, EXPERTS, NARROW, WIDE = 7168, 128 // 8, 129280 // 8, 257, 2048 // 8, 18432 // 8
Q_RANK, KV_RANK, NOPE, ROPE, V_HEAD, POSITIONS = 1536, 512, 128, 64, 128, 163840


def _with(module, **facts):
    for name, value in facts.items():
        setattr(module, name, value)
    return module


def deepseek_v3(layers=61, *, packed=False):
    """Its large tensors are never written, so they take no memory. `packed`: scales as on Blackwell."""

    def bf16(*shape):
        return holder(weight=torch.empty(shape, dtype=torch.bfloat16))

    def fp8(*shape, prefix=""):
        *stack, rows, cols = shape
        if packed:
            scales = torch.empty(*stack, -(-cols // 512), rows, dtype=torch.int32).mT
        else:
            scales = torch.empty(*stack, -(-rows // 128), cols // 128)
        return {f"{prefix}weight": torch.empty(shape, dtype=FP8), f"{prefix}weight_scale_inv": scales}

    def linear(tensors, **facts):
        return _with(holder(**tensors), quant_method=SimpleNamespace(weight_block_size=[128, 128]), **facts)

    def fused(rows):
        return linear(fp8(2 * rows, HIDDEN), output_partition_sizes=[rows, rows], gather_output=False)

    def cache():
        return _with(holder(k_scale=torch.tensor(1.0), v_scale=torch.tensor(1.0)), k_scale_float=1.0, v_scale_float=1.0)

    def layer(index):
        attention = _with(
            nn.Module(),
            fused_qkv_a_proj_with_mqa=linear(fp8(Q_RANK + KV_RANK + ROPE, HIDDEN)),
            q_a_layernorm=bf16(Q_RANK),
            q_b_proj=linear(fp8(HEADS * (NOPE + ROPE), Q_RANK)),
            kv_a_layernorm=bf16(KV_RANK),
            kv_b_proj=linear(fp8(HEADS * (NOPE + V_HEAD), KV_RANK)),
            o_proj=linear(fp8(HIDDEN, HEADS * V_HEAD)),
            w_kc=torch.empty(HEADS, KV_RANK, NOPE, dtype=torch.bfloat16).mT,
            w_vc=torch.empty(HEADS, V_HEAD, KV_RANK, dtype=torch.bfloat16).mT,
            rotary_emb=rotary,
            attn_mqa=cache(),
            attn_mha=cache(),
        )
        if index < 3:
            mlp = _with(nn.Module(), gate_up_proj=fused(WIDE), down_proj=linear(fp8(HIDDEN, WIDE)))
        else:
            stacks = fp8(EXPERTS, 2 * NARROW, HIDDEN, prefix="w13_") | fp8(EXPERTS, HIDDEN, NARROW, prefix="w2_")
            facts = {"num_local_experts": EXPERTS, "num_fused_shared_experts": 1, "moe_tp_rank": 0, "moe_tp_size": 8}
            experts = linear(stacks, intermediate_size_per_partition=NARROW, layer_id=index, **facts)
            gate = holder(
                weight=torch.empty(256, HIDDEN, dtype=torch.bfloat16), e_score_correction_bias=torch.empty(256)
            )
            mlp = _with(nn.Module(), gate=gate, experts=experts)
        norms = {"input_layernorm": bf16(HIDDEN), "post_attention_layernorm": bf16(HIDDEN)}
        return _with(nn.Module(), self_attn=attention, mlp=mlp, **norms)

    rotary = nn.Module()
    rotary.register_buffer("cos_sin_cache", torch.empty(POSITIONS, ROPE), persistent=False)
    inner = _with(nn.Module(), embed_tokens=bf16(VOCABULARY, HIDDEN), norm=bf16(HIDDEN))
    inner.layers = nn.ModuleList(map(layer, range(layers)))
    return _with(nn.Module(), model=inner, lm_head=bf16(VOCABULARY, HIDDEN))


class Counts(NamedTuple):
    result: Any
    launches: int
    waits: int
    bytes: int


def counted(check):
    """All runs as on a GPU, up to the start of each Triton kernel. So the sums are 0, but for those of lone scales."""
    started = []

    def kernel(reads, out, base):
        launch.run(reads, out, base)
        lone = [read for read in reads if isinstance(read, BitsRead) and read.bytes <= 4]
        with torch._C.DisableTorchFunction():
            reference.run(lone, out, base)

    with (
        mock.patch.object(launch, "start", lambda one, *tensors: started.append(one)),
        mock.patch("torch.cuda.is_initialized", lambda: False),
        pretending(kernel, counting=True) as seen,
    ):
        result = check()
    assert not seen.refused, seen.refused
    size = seen.bytes + sum(one.bytes for one in started)
    return Counts(result, seen.launches.total() + len(started), seen.waits.total(), size)
