"""A PEFT trainer's manifest, against engines that get merged weights. PEFT's own `merge_and_unload` is the oracle."""

import copy

import pytest
import torch

from weighbridge.checker import WeightChecker
from weighbridge.checker.verify import Manifest, SurveyPlan, judge, survey
from weighbridge.trainer import manifest_of

pytestmark = pytest.mark.slow

ADAPTERS = {
    "LoRA": {"target_modules": "all-linear"},
    "rank-stabilised": {"target_modules": ["q_proj", "up_proj"], "use_rslora": True, "rank_pattern": {"up_proj": 4}},
    "DoRA": {"target_modules": ["q_proj"], "use_dora": True},
    "embedding": {"target_modules": ["embed_tokens"]},
    "a head saved whole": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "stacked experts": {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    "IA3": None,
}


def base(kind="llama", dtype=torch.bfloat16):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": False}
    sizes |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16} if "moe" in kind else {}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes), dtype=dtype)


def adapted(name="LoRA", **options):
    import peft

    config = peft.LoraConfig(r=2, **ADAPTERS[name]) if ADAPTERS[name] else peft.IA3Config()
    return stepped(peft.get_peft_model(base("qwen3_moe" if "experts" in name else "llama", **options), config))


def stepped(trainer):
    for parameter in trainer.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    return trainer


def merged(trainer, **options):
    return copy.deepcopy(trainer).merge_and_unload(**options)


def verified(engine, manifest):
    return WeightChecker(engine).verify(Manifest.from_document(manifest.to_document()))


@pytest.mark.parametrize("name", ADAPTERS)
def test_merged_weights_pass_however_they_round_and_others_do_not(name):
    trainer = adapted(name)
    before = copy.deepcopy(trainer.state_dict())
    manifest = manifest_of(trainer)
    assert all(torch.equal(one, before[key]) for key, one in trainer.state_dict().items())
    for safe in (False, True):
        report = verified(merged(trainer, safe_merge=safe), manifest)
        assert (report.verdict, report.reference_bytes_covered) == ("PASS", report.reference_bytes)
    assert verified(copy.deepcopy(trainer).unload(), manifest).verdict == "FAIL"
    assert verified(merged(stepped(trainer)), manifest).verdict == "FAIL"


def test_the_trainer_itself_still_passes():
    trainer = adapted("a head saved whole")
    assert verified(trainer, manifest_of(trainer)).ok


def test_an_earlier_merge_is_stale():
    trainer = adapted()
    earlier, engine = manifest_of(trainer), WeightChecker(merged(trainer))
    latest = manifest_of(stepped(trainer))
    report = judge(latest, {0: survey(engine, SurveyPlan.make(latest))}, earlier={"6": earlier})
    assert {str(finding.cause) for finding in report.findings} == {"stale"}
    assert "the engine holds weight version 6, whole" in report.notes


def test_an_adapter_that_is_both_merged_and_applied_fails():
    import peft

    trainer = adapted()
    twice = {"target": merged(trainer), "lora:policy": peft.get_peft_model_state_dict(trainer)}
    assert verified(twice, manifest_of(trainer)).verdict == "FAIL"
    trainer.merge_adapter()
    assert verified(twice["target"], manifest_of(trainer)).ok
    assert verified(twice, manifest_of(trainer)).verdict == "FAIL"


def test_without_merge_the_manifest_asks_for_the_adapter():
    trainer = adapted()
    assert verified(merged(trainer), manifest_of(trainer, merge=False)).verdict == "FAIL"


def test_a_stream_of_the_bare_base_is_a_fault_of_the_sender():
    from weighbridge.integrations import reference

    trainer = adapted(dtype=torch.float32)
    unmerged = reference.unmerged_manifest(trainer, torch.bfloat16)
    for engine, verdict in ((merged(trainer), "PASS"), (base(dtype=torch.float32), "FAIL")):
        sent = manifest_of(engine.bfloat16().state_dict())
        reference.note_bare_base(sent, unmerged)
        assert verified(engine, sent).verdict == verdict
