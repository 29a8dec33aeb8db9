"""`vllm.LLM` in the caller's own process, as colocated trainers run it, and the plugin's refusals."""

import itertools
import json
import os
import sys

import torch
from safetensors.torch import load_file, save_file

from tests.support import sglang_checkpoints as checkpoints
from tests.support.vllm_process import call_with_vllm


def plugin_when_off_and_when_a_hook_is_gone():
    from importlib.metadata import entry_points

    (plugin,) = entry_points(group="vllm.general_plugins", name="weighbridge")
    plugin.load()()
    imported = [
        name for name in sys.modules if name.startswith(("weighbridge.checker", "weighbridge.agent.vllm.hooks"))
    ]
    from vllm.v1.engine.core import EngineCore

    from weighbridge.agent.vllm import doctor

    assert [check.status for check in doctor.checks()] == ["ok"]
    del EngineCore.reset_prefix_cache
    (problem,) = doctor.checks()
    assert (problem.status, "EngineCore.reset_prefix_cache" in problem.found) == ("problem", True)
    os.environ["WEIGHBRIDGE"] = "1"
    try:
        plugin.load()()
    except RuntimeError as error:
        return imported, str(error)
    return imported, ""


def test_the_plugin_costs_nothing_when_off_and_refuses_a_release_that_it_cannot_hook():
    imported, refusal = call_with_vllm(plugin_when_off_and_when_a_hook_is_gone)
    assert imported == []
    assert "does not support vLLM 0.33.0" in refusal
    assert "EngineCore.reset_prefix_cache" in refusal


def with_a_draft_and_a_packing_step(target, draft):
    """The step stands in for a GPU's: it reverses the rows of each linear weight."""
    os.environ |= {"WEIGHBRIDGE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from vllm import LLM
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    from weighbridge.agent.vllm.hooks import Rank

    def pack(self, layer, inner=UnquantizedLinearMethod.process_weights_after_loading):
        layer.weight.data.copy_(layer.weight.data.flip(0))
        inner(self, layer)

    UnquantizedLinearMethod.process_weights_after_loading = pack
    llm = LLM(
        target,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        max_model_len=256,
        kv_cache_memory_bytes=64 << 20,
        speculative_config={"method": "draft_model", "model": draft, "num_speculative_tokens": 2},
    )
    checker, seen = Rank.latest.session.checker, {}

    def verdict(checkpoint):
        report = checker.verify(checkpoint)
        return report.verdict.name, report.bytes_sealed > 0, {(one.tensor, one.cause.value) for one in report.findings}

    seen["at the start"] = verdict(target)
    checker.snapshot()
    with torch.no_grad():
        checker.models()["draft"].model.norm.weight[0] += 1
    seen["draft"] = [(one.model, one.tensor) for one in checker.compare().findings]
    llm.collective_rpc("reload_weights", kwargs={"weights_path": draft})
    seen["reloaded"] = verdict(draft)
    name = "model.layers.0.mlp.down_proj.weight"
    llm.apply_model(lambda model: model.load_weights([(name, load_file(f"{draft}/model.safetensors")[name])]))
    seen["written directly"] = verdict(draft)
    return seen


def with_kv_scales(checkpoint, other):
    """No layer is quantised but the cache, since FP8 products need a GPU."""
    os.environ |= {"WEIGHBRIDGE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from vllm import LLM

    from weighbridge.agent.vllm.hooks import Rank

    torch.cpu._is_avx512_supported = lambda: True  # vLLM asks for it with an FP8 cache, for kernels that do not run.
    options = {"compilation_config": {"custom_ops": ["none"]}, "max_model_len": 256, "kv_cache_memory_bytes": 64 << 20}
    llm = LLM(checkpoint, enforce_eager=True, kv_cache_dtype="fp8", **options)
    checker = Rank.latest.session.checker
    reports = [checker.verify(checkpoint), checker.verify(other)]
    llm.apply_model(lambda model: setattr(model.model.layers[0].self_attn.attn, "_v_scale_float", 1.0))
    reports.append(checker.verify(checkpoint))
    errors = [{one.tensor for one in report.findings if one.severity.name == "ERROR"} for report in reports]
    return [(report.verdict.name, own, str(report)) for report, own in zip(reports, errors, strict=True)]


def test_kv_scales_are_held_against_the_checkpoints(tmp_path):
    folders = []
    for last in (0.25, 0.5):
        folder = checkpoints.tiny("qwen3", tmp_path / str(last))
        tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
        ignored = [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "ignored_layers": ignored,
        }
        for name, scale in zip(itertools.product("01", "kv"), (0.02, 0.03, 0.04, last), strict=True):
            tensors["model.layers.{0}.self_attn.{1}_proj.{1}_scale".format(*name)] = torch.tensor(scale)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        folders.append(str(folder))

    right, other, stale = call_with_vllm(with_kv_scales, *folders)
    assert right[:2] == ("PASS", set()), right[2]
    assert other[:2] == ("FAIL", {"model.layers.1.self_attn.v_proj.v_scale"})
    assert stale[:2] == ("FAIL", {"model.layers.0.self_attn.attn._v_scale"})


def test_packed_weights_are_proved_through_the_seal_and_a_draft_is_checked(tmp_path):
    target, draft = (str(checkpoints.tiny("qwen3", tmp_path / str(seed), seed)) for seed in range(2))
    seen = call_with_vllm(with_a_draft_and_a_packing_step, target, draft)
    assert seen["at the start"] == seen["reloaded"] == ("PASS", True, set())
    assert seen["draft"] == [("draft", "model.norm.weight")]
    assert seen["written directly"][::2] == ("FAIL", {("model.layers.0.mlp.down_proj.weight", "not_post_processed")})
