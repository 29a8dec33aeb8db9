import copy
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.checker import quantisers
from tests.checker.engines import Engine
from tests.checker.fault_cases import add_adapter, add_draft, balanced, rebalance
from tests.checker.helpers import causes, snapshotted
from tests.checker.quantisers import holder, normal
from tests.kernels.test_fingerprint import DTYPES, random_tensor
from weighbridge.checker import NoRoom, NoSuchSnapshot, WeightChecker, WrongState
from weighbridge.checker.fingerprint import slabs
from weighbridge.checker.fingerprint.tensors import as_bits
from weighbridge.checker.snapshots import saved_values


def contents(checker):
    return {entry.key: (entry.tensor.data_ptr(), as_bits(entry.tensor).tolist()) for entry in checker.walk().entries}


def rewritten(checker, **options):
    before = contents(checker)
    checker.reset_tensors(**options)
    after = contents(checker)
    assert [address for address, _ in before.values()] == [address for address, _ in after.values()]
    return {key for key in before if before[key] != after[key]}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["memory", "disk"])
def test_restore_brings_back_the_exact_bytes_of_every_dtype_and_layout(where, tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_ELEMENTS", 60)
    model = nn.Module()
    for index, dtype in enumerate(DTYPES):
        model.register_buffer(f"plain_{index}", random_tensor((6, 20), dtype, index))
        model.register_buffer(f"strided_{index}", random_tensor((3, 6, 4), dtype, index).permute(2, 0, 1)[:, :, ::2])
    for name, odd in {
        "scalar": torch.tensor(2.0),
        "empty": torch.ones(0, 2),
        "expanded": normal(3).expand(2, 3),
    }.items():
        model.register_buffer(name, odd)
    checker = snapshotted(model, where, values_dir=tmp_path / "values")
    before = contents(checker)
    checker.reset_tensors()
    assert set(causes(checker.compare()).values()) == {"never_written"}
    assert checker.restore().bytes == checker.snapshots["default"].bytes
    assert contents(checker) == before and checker.poisoned is None
    assert list(tmp_path.glob("values/*")) == []


def test_a_snapshot_of_a_cpu_tensor_is_a_copy():
    checker = snapshotted(model := holder(weight=torch.ones(4)), values=True)
    model.weight.data.mul_(3)
    assert checker.compare().findings[0].max_error == 2


def test_reset_writes_only_what_a_loader_rewrites():
    engine = Engine()
    add_draft(engine)
    add_adapter(engine)
    engine.attention.table = torch.ones(4)
    engine.attention.k_scale = nn.Parameter(torch.tensor(1.0))
    loaded = {("target", name) for name, _ in engine.target.named_parameters() if "k_scale" not in name}
    derived = {("target", f"model.layers.{layer}.self_attn.{name}") for layer in (0, 1) for name in ("w_kc", "w_vc")}
    assert rewritten(snapshotted(engine.models)) == loaded | derived | {("draft", "fc.weight")}


def test_a_draft_alone_can_be_reset_without_touching_the_embedding_that_it_shares():
    engine = Engine()
    add_draft(engine)
    assert rewritten(snapshotted(engine.models), models=["draft"]) == {("draft", "fc.weight")}


def test_derived_tensors_are_poisoned_only_if_something_will_recompute_them():
    engine = Engine()
    assert not any("w_kc" in name for _, name in rewritten(snapshotted(engine.target), skip=["kv_b_proj"]))
    assert not any("w_kc" in name for _, name in rewritten(snapshotted(Engine().attention)))


def test_a_loader_that_does_not_recompute_derived_tensors_is_caught():
    engine = Engine()
    saved, checker = copy.deepcopy(engine.target.state_dict()), snapshotted(engine.target)
    checker.reset_tensors()
    engine.target.load_state_dict(saved)
    assert set(causes(checker.compare()).values()) == {"never_written"}
    for layer in engine.layers:
        layer.self_attn.w_kc, layer.self_attn.w_vc = layer.self_attn.absorbed()
    report = checker.compare()
    assert report.ok and set(causes(report).values()) <= {"storage_moved"} and checker.poisoned is None


def test_reset_spares_what_the_snapshot_did_not_cover():
    checker = WeightChecker(nn.Linear(4, 4))
    checker.snapshot(skip=["bias"])
    assert rewritten(checker) == {("target", "weight")}


def test_padding_is_left_alone_whether_declared_or_merely_zero():
    model = nn.Module()
    model.head = holder(weight=normal(16, 8))
    model.head.shard_indices = SimpleNamespace(num_org_elements=11, num_org_vocab_padding=5)
    stack = torch.zeros(2, 16, 8)
    stack[:, :6, :7], stack[:, 8:14, :7] = normal(2, 6, 7), normal(2, 6, 7, seed=1)
    model.experts = holder(w13_weight=stack.clone(), lora_b=torch.zeros(4, 4))
    written = snapshotted(model).reset_tensors()
    assert (model.head.weight != normal(16, 8)).all(dim=1).tolist() == [True] * 11 + [False] * 5
    assert torch.equal(model.experts.w13_weight != stack, stack != 0)
    assert model.experts.lora_b.all()
    assert written.bytes == 4 * (11 * 8 + 2 * 12 * 7 + 16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_forward_pass_on_poison_stays_finite_and_in_range(dtype):
    model = (
        nn.Sequential(nn.Embedding(7, 512), nn.Linear(512, 512), nn.BatchNorm1d(512), nn.Linear(512, 7))
        .to(dtype)
        .eval()
    )
    model.register_buffer("routing", torch.arange(500) % 5 + 2)
    snapshotted(model).reset_tensors()
    assert set(model.routing.tolist()) <= {2, 3, 4, 5, 6} and not torch.equal(model.routing, torch.arange(500) % 5 + 2)
    assert model(model.routing[:4]).isfinite().all()


def test_poison_is_seeded_and_differs_between_tensors():
    first, second = (holder(a=normal(8, 8, seed=seed), b=normal(8, 8, seed=seed)) for seed in (1, 2))
    for model in (first, second):
        snapshotted(model).reset_tensors()
    assert torch.equal(first.a, second.a) and not torch.equal(first.a, first.b)


@pytest.mark.parametrize("unwritten", [(slice(None), slice(96, None)), (5, slice(None))], ids=["columns", "one row"])
def test_any_stretch_that_the_loader_missed_is_never_written(unwritten):
    checker = snapshotted(model := holder(weight=normal(200, 128, dtype=torch.bfloat16)))
    checker.reset_tensors()
    poison = model.weight[unwritten].clone()
    model.weight.data.copy_(normal(200, 128))[unwritten] = poison
    assert causes(checker.compare()) == {"weight": "never_written"}
    assert causes(checker.compare(expect_changed=["weight"])) == {"weight": "never_written"}


def test_a_constant_packed_scale_that_the_loader_skips_is_caught():
    codes, words = quantisers.block_fp8(normal(128, 512))[0], quantisers.pack_ue8m0(torch.ones(1, 4), 128)
    checker = snapshotted(model := holder(weight=codes.clone(), weight_scale_inv=words))
    checker.reset_tensors()
    model.weight.data.copy_(codes)
    assert causes(checker.compare()) == {"weight_scale_inv": "never_written"}


def test_no_checker_takes_a_snapshot_of_poison():
    checker = snapshotted(model := nn.Sequential(nn.Linear(16, 16)))
    checker.reset_tensors()
    checker.reset_tensors()
    model[0].bias.data.normal_()
    for refused in (checker.snapshot, checker.scrubber, checker.drop, WeightChecker(model[0]).snapshot):
        with pytest.raises(WrongState, match="poison"):
            refused()
    assert checker.poisoned == "default"


def test_loading_other_weights_after_a_reset_does_not_leave_the_engine_stuck():
    checker = snapshotted(model := nn.Linear(16, 16))
    checker.reset_tensors()
    model.reset_parameters()
    assert not checker.compare().ok and checker.poisoned == "default"
    checker.snapshot()
    assert checker.poisoned is None and checker.compare().ok


def test_skipping_the_poisoned_tensor_does_not_make_the_engine_healthy():
    model = nn.Linear(16, 16)
    weight, checker = model.weight.data.clone(), snapshotted(model)
    checker.reset_tensors()
    model.weight.data.copy_(weight)
    report = checker.compare(skip=["bias"])
    assert not report.ok and "bias" in report.inconclusive_reasons[0]
    assert checker.poisoned == "default"


@pytest.mark.parametrize("built_in", [torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("checked_in", [torch.inference_mode, torch.enable_grad])
def test_writes_work_in_and_out_of_inference_mode(built_in, checked_in):
    with built_in():
        model = nn.Linear(16, 16)
    with checked_in():
        checker = snapshotted(model, values=True)
        checker.reset_tensors()
        assert not checker.compare().ok
        checker.restore()
        assert checker.compare().ok


def test_restore_undoes_a_loader_that_changed_dtypes_and_broke_ties():
    engine = Engine()
    checker = snapshotted(engine.target, values=True)
    expected = engine.attention.o_proj.weight.data.clone()
    engine.attention.o_proj.weight.data = torch.zeros(3)
    engine.target.lm_head.weight = nn.Parameter(torch.zeros_like(engine.target.lm_head.weight))
    checker.restore()
    assert torch.equal(engine.attention.o_proj.weight, expected)
    assert torch.equal(engine.target.lm_head.weight, engine.target.model.embed_tokens.weight)


def test_restore_follows_the_expert_map():
    engine = Engine()
    balanced(engine)
    checker = snapshotted(engine.models, values=True, hints=engine.hints)
    rebalance([1, 1, 3, 0])(engine)
    checker.reset_tensors()
    checker.restore()
    assert checker.compare().ok


def test_restore_writes_all_that_it_can_and_names_the_rest():
    checker = snapshotted(model := nn.Linear(16, 16), values=True)
    checker.reset_tensors()
    model.bias = None
    with pytest.raises(WrongState, match=r"restored 1 tensors, but not bias \(it is gone\)"):
        checker.restore()
    assert causes(checker.compare()) == {"bias": "missing"}


def test_a_damaged_copy_is_not_restored():
    checker = snapshotted(nn.Linear(4, 4), values=True)
    checker.snapshots["default"].copies["target", "bias"][0] += 1
    with pytest.raises(WrongState, match="nothing was restored"):
        checker.restore()
    assert checker.compare().ok


def test_lack_of_room_is_found_first_and_the_old_snapshot_stays(tmp_path, monkeypatch):
    checker = snapshotted(nn.Linear(4, 4), values=True, values_dir=tmp_path)
    assert saved_values.available_memory() > 0
    monkeypatch.setattr(saved_values, "available_memory", lambda: 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    for where in ("memory", "disk"):
        with pytest.raises(NoRoom, match="1000 bytes is free"):
            checker.snapshot(values=where)
    assert checker.restore().tensors == 2


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NoRoom, match="file/values"):
        snapshotted(nn.Linear(4, 4), "disk", values_dir=tmp_path / "file" / "values")


def test_commands_say_what_they_need():
    checker = WeightChecker(nn.Linear(4, 4))
    for command in (checker.reset_tensors, checker.compare, checker.restore, checker.drop):
        with pytest.raises(NoSuchSnapshot, match="take one first"):
            command()
    checker.snapshot(values=True)
    checker.release_values()
    for command in (checker.restore, lambda: checker.compare(allow_quant_error=True)):
        with pytest.raises(WrongState, match="kept values"):
            command()
    assert checker.compare().ok


def test_buffers_are_poisoned_only_if_the_models_own_loader_looks_at_them():
    class OnlyParameters(nn.BatchNorm1d):
        def load_weights(self, weights):
            return dict(self.named_parameters())

    class AlsoBuffers(nn.BatchNorm1d):
        def load_weights(self, weights):
            return dict(self.named_buffers())

    assert ("target", "running_mean") not in rewritten(snapshotted(OnlyParameters(4)))
    assert ("target", "running_mean") in rewritten(snapshotted(AlsoBuffers(4)))
