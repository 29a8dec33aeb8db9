"""Weights that the engine cast, quantised or derived at load."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.verify.engine import (
    BLOCK,
    FP8,
    assert_fully_verified,
    block_fp8,
    dequantise,
    engine,
    faults,
    flip,
    is_projection,
    module,
    quantise,
    saved,
    surveys,
    unmapped,
    verify,
    weights,
)
from weighbridge.checker.verify import judge, manifest_of_checkpoint

pytestmark = pytest.mark.slow

L0 = "model.layers.0"
DOWN, ATTENTION = f"{L0}.mlp.down_proj.weight", f"{L0}.self_attn"
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def cast(tensors, dtype):
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def linears(ranks):
    return [
        own for rank in ranks for own in rank.model.modules() if "tp_group" in vars(own) and "weight" in own._parameters
    ]


def assign(owner, **tensors):
    for name, tensor in tensors.items():
        setattr(owner, name, nn.Parameter(tensor, requires_grad=False))


@pytest.mark.parametrize(("stored", "live"), [(a, b) for a in FLOATS for b in FLOATS if a != b], ids=str)
def test_cast_at_load_verifies_from_a_manifest_alone(stored, live, tmp_path):
    tensors = weights(dtype=stored, moe=True)
    ranks, folder = engine(cast(tensors, live), tp=2), saved(tensors, tmp_path)
    assert_fully_verified(verify(ranks, folder))
    flip(ranks[1][f"{L0}.mlp.experts.w2_weight"], 3, 0, 0)
    report = verify(ranks, folder)
    assert {(f.tensor, f.cause) for f in report.findings} == {(f"{L0}.mlp.experts.3.down_proj.weight", "changed")}
    assert report.findings[0].rank == (1 if torch.float32 in (stored, live) else None)


def test_widened_weights_are_cast_back_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("weighbridge.checker.verify.surveying.builder.CHUNK_ELEMENTS", 3000)
    tensors = weights(moe=True)
    assert_fully_verified(verify(engine(cast(tensors, torch.float32), tp=2), saved(tensors, tmp_path)))


def test_weights_rounded_through_a_narrower_dtype_fail(tmp_path):
    tensors = weights(dtype=torch.float32)
    assert (
        verify(engine(cast(cast(tensors, torch.bfloat16), torch.float32)), saved(tensors, tmp_path)).verdict == "FAIL"
    )


def test_float8_with_no_scale_is_a_changed_dtype(tmp_path):
    ranks = engine(weights() | {DOWN: weights()[DOWN].to(FP8)})
    assert faults(verify(ranks, saved(weights(), tmp_path))) == {(DOWN, "dtype_changed", 0)}


def test_wrong_block_scale_is_named(tmp_path):
    tensors = block_fp8(weights(moe=True))
    ranks = engine(tensors, tp=2)
    ranks[1][f"{L0}.mlp.experts.w13_weight_scale_inv"][5, -1] *= 1.01
    expected = {(f"{L0}.mlp.experts.5.up_proj.weight_scale_inv", "changed", 1)}
    assert faults(verify(ranks, saved(tensors, tmp_path))) == expected


def test_skipped_weight_takes_its_scale_along(tmp_path):
    tensors = block_fp8(weights())
    ranks = engine(tensors)
    ranks[0][f"{DOWN}_scale_inv"].mul_(2)
    assert verify(ranks, saved(tensors, tmp_path), skip=["*.0.mlp.down_proj.weight"]).verdict == "PASS"


def quantised_online(tensors, per_channel, **layout):
    """As SGLang's `--quantization fp8`: each rank scales its own fused shard, and keeps it transposed."""
    ranks = engine(tensors, **layout)
    for layer in linears(ranks):
        weight = layer.weight.float()
        scale = (weight.abs().amax(dim=1, keepdim=True) if per_channel else weight.abs().max()) / 448
        assign(layer, weight=(weight / scale).to(FP8).t(), weight_scale=scale.t().contiguous())
        layer.quant_method.is_checkpoint_fp8_serialized = False
    return ranks


@pytest.mark.parametrize("per_channel", [False, True])
def test_online_fp8_passes_within_rounding(per_channel, tmp_path, monkeypatch):
    monkeypatch.setattr("weighbridge.checker.verify.surveying.matching.by_value.CHUNK_ELEMENTS", 3000)
    report = verify(quantised_online(weights(), per_channel, tp=2), saved(weights(), tmp_path), values=True)
    assert_fully_verified(report)
    assert any("within rounding" in note for note in report.notes)


def inflate(layer):
    assign(layer, weight=torch.zeros_like(layer.weight), weight_scale=layer.weight_scale * 1e6)


def step_one_code(layer):
    codes = layer.weight.data.view(torch.uint8)
    row, col = divmod(int(layer.weight.float().abs().argmax()), codes.shape[1])
    codes[row, col] -= 2


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda layer: layer.weight_scale.mul_(1.1), "scale_changed"),
        (lambda layer: layer.weight_scale.mul_(1.02), "scale_changed"),
        (lambda layer: layer.weight_scale.fill_(torch.nan), "changed"),
        (step_one_code, "changed"),
        (inflate, "changed"),
    ],
)
def test_online_fp8_fails_beyond_rounding(damage, cause, tmp_path):
    ranks = quantised_online(weights(), False, tp=2)
    damage(ranks[1].model.model.layers[0].mlp.down_proj)
    report = verify(ranks, saved(weights(), tmp_path), values=True)
    scales = ranks[1].model.model.layers[0].mlp.down_proj.weight_scale
    assert faults(report) == {(DOWN, cause, 1), *([(f"{DOWN}_scale", "non_finite", 1)] if scales.isnan().any() else [])}
    assert report.findings[0].max_error is not None


def test_online_fp8_of_experts_names_the_expert(tmp_path):
    tensors = weights(moe=True)
    ranks, folder = engine(block_fp8(tensors), tp=4, ep=2), saved(tensors, tmp_path)
    assert_fully_verified(verify(ranks, folder, values=True))
    ranks[3][f"{L0}.mlp.experts.w2_weight_scale_inv"][1] *= 2
    assert faults(verify(ranks, folder, values=True)) == {(f"{L0}.mlp.experts.5.down_proj.weight", "scale_changed", 3)}


def test_requantised_weights_need_the_checkpoints_values(tmp_path):
    ranks, manifest = quantised_online(weights(), True), manifest_of_checkpoint(saved(weights(), tmp_path))
    for checkpoint, advice in ((None, "verify against the checkpoint"), (tmp_path / "elsewhere", "cannot read")):
        report = judge(manifest, surveys(ranks, manifest, checkpoint))
        assert (report.verdict, report.findings) == ("INCONCLUSIVE", [])
        assert DOWN in unmapped(report)
        assert advice in report.inconclusive_reasons[0]


def pack(scales, rows):
    """UE8M0 as DeepGEMM takes it: a byte for each row and block, four to a word."""
    exponents = (scales.log2().round() + 127).to(torch.uint8).repeat_interleave(BLOCK, 0)[:rows]
    return nn.functional.pad(exponents, (0, -exponents.shape[1] % 4)).view(torch.int32).t().contiguous().t()


def with_ue8m0(tensors, **layout):
    ranks = engine(tensors, **layout)
    for layer in linears(ranks):
        codes, scales = layer.weight, layer.weight_scale_inv
        if not scales.log2().frac().eq(0).all():
            codes, scales = quantise(dequantise(codes, scales).bfloat16(), power_of_two=True)
        assign(layer, weight=codes, weight_scale_inv=pack(scales, len(codes)))
    return ranks


def test_ue8m0_requantisation_passes_and_damaged_scales_fail(tmp_path):
    tensors = block_fp8(weights())
    ranks, folder = with_ue8m0(tensors, tp=2), saved(tensors, tmp_path)
    assert_fully_verified(verify(ranks, folder, values=True))
    ranks[1][f"{DOWN}_scale_inv"][5, 0] += 1
    assert {(tensor, rank) for tensor, _, rank in faults(verify(ranks, folder, values=True))} == {(DOWN, 1)}


def test_scales_that_were_only_packed_verify_from_a_manifest_alone(tmp_path):
    tensors = block_fp8(weights(), power_of_two=True)
    ranks, folder = with_ue8m0(tensors, tp=2), saved(tensors, tmp_path)
    assert_fully_verified(verify(ranks, folder))
    ranks[1][f"{DOWN}_scale_inv"][5, 0] += 1
    assert not verify(ranks, folder).ok


def test_engine_that_dequantised_the_checkpoint(tmp_path):
    stored = block_fp8(weights())
    values = {n: dequantise(stored[n], stored[f"{n}_scale_inv"]).bfloat16() for n in filter(is_projection, stored)}
    ranks, folder = engine(weights() | values, tp=2), saved(stored, tmp_path)
    assert_fully_verified(verify(ranks, folder, values=True))
    ranks[0][DOWN][0] *= 1.05
    assert faults(verify(ranks, folder, values=True)) == {(DOWN, "changed", 0)}


def per_tensor_fp8():
    """A checkpoint with a weight scale and an activation scale for each projection, and its engine as loaded."""
    stored = weights()
    for index, name in enumerate(list(filter(is_projection, stored))):
        scale = stored[name].float().abs().max() / 448
        stored[name], stored[f"{name}_scale"] = (stored[name].float() / scale).to(FP8), scale
        stored[name.replace(".weight", ".input_scale")] = torch.tensor(1.0 + index)
    ranks = engine({name: tensor for name, tensor in stored.items() if "scale" not in name}, tp=2)
    fused = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    for rank in ranks:
        for path, layer in rank.model.named_modules():
            if "tp_group" in vars(layer):
                above, _, name = path.rpartition(".")
                parts = [f"{above}.{part}" for part in fused.get(name, [name])]
                assign(layer, weight_scale=torch.stack([stored[f"{part}.weight_scale"] for part in parts]))
                assign(layer, input_scale=max(stored[f"{part}.input_scale"] for part in parts))
    return stored, ranks


@pytest.mark.parametrize("scales", ["for each segment", "for each channel", "the largest"])
def test_per_tensor_fp8_as_engines_keep_it(scales, tmp_path):
    stored, ranks = per_tensor_fp8()
    for layer in linears(ranks):
        sizes = torch.tensor(getattr(layer, "output_partition_sizes", [len(layer.weight)]))
        channels = layer.weight_scale.repeat_interleave(sizes)
        if scales == "for each channel":
            assign(layer, weight_scale=channels[:, None])
        elif scales == "the largest":
            codes = layer.weight.float() * channels[:, None] / channels.max()
            assign(layer, weight=codes.to(FP8), weight_scale=channels.max())
        assign(layer, weight=layer.weight.t())
    folder = saved(stored, tmp_path)
    assert_fully_verified(verify(ranks, folder, values=True))
    alone = verify(ranks, folder, skip=["input_scale"])
    assert (alone.verdict, alone.findings) == ("INCONCLUSIVE" if scales == "the largest" else "PASS", [])
    ranks[1].model.model.layers[0].mlp.down_proj.weight_scale.mul_(1.5)
    assert verify(ranks, folder, values=True).verdict == "FAIL"


def test_honest_requantisation_may_move_every_value_the_same_way(tmp_path):
    """Under a scale that is 3% larger, each code rounds back to itself."""
    scale = weights()[DOWN].float().abs().max() / 448
    codes = (weights()[DOWN].float() / scale).to(FP8)
    ranks, folder = engine(weights()), saved(weights() | {DOWN: codes, f"{DOWN}_scale": scale}, tmp_path)
    layer = ranks[0].model.model.layers[0].mlp.down_proj
    assign(layer, weight=(codes.float() / 1.03).to(FP8), weight_scale=(scale * 1.03).expand(64, 1).clone())
    assert_fully_verified(verify(ranks, folder, values=True))
    layer.weight.data.view(torch.uint8)[0, 0] ^= 0x40
    assert faults(verify(ranks, folder, values=True)) == {(DOWN, "changed", 0)}


@pytest.mark.parametrize("shapes", [[(64, 16), (2, 16), (2, 128)], [(8, 128), (2, 16), (2, 128)]], ids=["awq", "gptq"])
def test_packed_int4_is_cut_along_its_own_axes_and_never_raises_an_alarm(shapes, tmp_path):
    leaves, ranks = dict(zip(("qweight", "qzeros", "scales"), shapes, strict=True)), engine(weights(), tp=2)
    stored = {name: tensor for name, tensor in weights().items() if not name.startswith((f"{L0}.mlp.g", f"{L0}.mlp.u"))}
    for leaf, shape in leaves.items():
        pair = [torch.rand(shape).half() if leaf == "scales" else torch.randint(2**31, shape).int() for _ in range(2)]
        stored |= {f"{L0}.mlp.gate_proj.{leaf}": pair[0], f"{L0}.mlp.up_proj.{leaf}": pair[1]}
        for number, rank in enumerate(ranks):
            layer = rank.model.model.layers[0].mlp.gate_up_proj
            layer.weight = None
            assign(layer, **{leaf: torch.cat([whole.chunk(2, 1)[number] for whole in pair], dim=1)})
    folder = saved(stored, tmp_path)
    assert_fully_verified(verify(ranks, folder))
    flip(ranks[0][f"{L0}.mlp.gate_up_proj.qweight"], 0, 0)
    assert unmapped(verify(ranks, folder)) == {f"{L0}.mlp.gate_proj.qweight"}


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("attribute", ["w_kc", "w_vc"])
@pytest.mark.parametrize("cause", ["stale", "zeroed", "changed"])
def test_absorbed_mla_weight_is_held_against_its_source(cause, attribute, fp8, tmp_path):
    old, new = (block_fp8(weights(mla=True, seed=seed)) if fp8 else weights(mla=True, seed=seed) for seed in (1, 2))
    ranks, name = engine(new, tp=2), f"{ATTENTION}.{attribute}"
    if cause == "changed":
        ranks[1][name][1, 2, 3] += 1
    else:
        ranks[1][name].copy_(engine(old, tp=2)[1][name] if cause == "stale" else 0)
    report = verify(ranks, saved(new, tmp_path))
    assert faults(report) == {(name, cause, 1)}
    assert report.findings[0].other == f"{ATTENTION}.kv_b_proj.weight"


def test_derived_weight_is_not_blamed_for_its_corrupt_source(tmp_path):
    ranks, name = engine(weights(mla=True)), f"{ATTENTION}.kv_b_proj.weight"
    flip(ranks[0][name], 0, 0)
    assert faults(verify(ranks, saved(weights(mla=True), tmp_path))) == {(name, "changed", 0)}


def test_absorbed_weights_requantised_to_one_scale(tmp_path):
    tensors = block_fp8(weights(mla=True))
    ranks, folder = engine(tensors), saved(tensors, tmp_path)
    attention = ranks[0].model.model.layers[0].self_attn
    attention.w_scale = max(attention.w_kc.float().abs().max(), attention.w_vc.float().abs().max()) / 448
    attention.w_kc, attention.w_vc = ((w.float() / attention.w_scale).to(FP8) for w in (attention.w_kc, attention.w_vc))
    assert_fully_verified(verify(ranks, folder))
    attention.w_scale *= 1.1
    assert {finding.tensor for finding in verify(ranks, folder).findings} == {f"{ATTENTION}.w_{n}c" for n in "kv"}


def test_absorbed_weights_with_block_scales(tmp_path):
    tensors = block_fp8(weights(mla=True))
    ranks, folder = engine(tensors), saved(tensors, tmp_path)
    attention = ranks[0].model.model.layers[0].self_attn
    codes, scales = attention.kv_b_proj.weight.view(8, 48, 32), attention.kv_b_proj.weight_scale_inv.view(8, 3, 2)
    attention.w_kc, attention.w_vc = codes[:, :16].mT.contiguous(), codes[:, 16:].contiguous()
    attention.w_scale_k, attention.w_scale_v = scales[:, :1].mT.contiguous(), scales[:, 1:].contiguous()
    attention.use_deep_gemm_bmm = True
    assert_fully_verified(verify(ranks, folder))
    attention.w_scale_v *= 2
    assert faults(verify(ranks, folder)) == {(f"{ATTENTION}.w_scale_v", "stale", 0)}


def test_derived_weight_of_unknown_form_is_unmapped(tmp_path):
    ranks = engine(weights(mla=True))
    ranks[0].model.model.layers[0].self_attn.w_kc = torch.ones(8, 16, 16, dtype=torch.uint8)
    report = verify(ranks, saved(weights(mla=True), tmp_path))
    assert (report.verdict, unmapped(report)) == ("INCONCLUSIVE", {f"{ATTENTION}.w_kc"})


def test_cached_norm_weight_and_dequantised_copy_must_follow_their_sources(tmp_path):
    tensors = block_fp8(weights())
    ranks, folder = engine(tensors), saved(tensors, tmp_path)
    norm, layer = ranks[0].model.model.norm, ranks[0].model.model.layers[0].mlp.down_proj
    norm.register_buffer("gemma_weight", norm.weight + 1, persistent=False)
    layer._block_fp8_bf16_weight = dequantise(layer.weight, layer.weight_scale_inv).bfloat16()
    assert_fully_verified(verify(ranks, folder))
    norm.gemma_weight.fill_(1)
    layer._block_fp8_bf16_weight *= 2
    assert [finding.cause for finding in verify(ranks, folder).findings] == ["stale", "stale"]


def test_convolution_over_q_k_and_v_is_cut_segment_by_segment(tmp_path):
    whole, name = torch.randn(64, 1, 4), f"{L0}.linear_attn.conv1d.weight"
    ranks = engine(weights(), tp=2)
    for number, rank in enumerate(ranks):
        own = torch.cat([part.chunk(2)[number] for part in whole.split([16, 16, 32])])
        group = SimpleNamespace(rank_in_group=number, world_size=2)
        conv = module({"weight": own}, output_partition_sizes=[32], gather_output=False, tp_group=group)
        rank.model.model.layers[0].linear_attn = module(conv1d=conv, key_dim=16, value_dim=32)
    assert_fully_verified(verify(ranks, saved(weights() | {name: whole}, tmp_path)))
