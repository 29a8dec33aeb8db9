"""LoRA adapters of real PEFT models, held against their folders and their trainers' manifests."""

import copy
import json

import peft
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.cli.conftest import cli  # noqa: F401
from weighbridge.checker import BadInput, WeightChecker
from weighbridge.checker.verify import Manifest, SurveyPlan, judge_replicas, manifest_of_checkpoint, survey
from weighbridge.client import InvalidArgument, PermissionDenied
from weighbridge.trainer import manifest_of

pytestmark = pytest.mark.slow

Q_A, Q_B = (f"model.layers.0.self_attn.q_proj.lora_{half}" for half in "AB")


def base():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=40, **sizes)).bfloat16()


def trainer(**options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "up_proj"]} | options)
    return step(peft.get_peft_model(base(), config))


@torch.no_grad()
def step(model):
    for name, tensor in model.named_parameters():
        if "lora_" in name:
            tensor.add_(torch.randn_like(tensor))
    return model


def exported(model, dtype=torch.float32):
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {name: tensor.to(dtype, copy=True) for name, tensor in tensors.items()}


def engine(**adapters):
    return WeightChecker({"target": base()} | {f"lora:{name}": tensors for name, tensors in adapters.items()})


def key(factor):
    return f"base_model.model.{factor}.weight"


def found(report):
    return {(finding.model, finding.tensor, finding.cause) for finding in report.findings}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adapter_that_was_sent_passes_and_all_of_the_reference_is_covered(dtype):
    model = trainer(target_modules=["q_proj", "embed_tokens"])
    report = engine(policy=exported(model, dtype)).verify(manifest_of(model))
    assert report.ok, report
    assert report.reference_bytes_covered == report.reference_bytes
    assert not [item for item in report.unchecked if "lora" in item.tensor]


@pytest.mark.parametrize(
    ("damage", "tensor", "cause"),
    [
        (lambda held: held[key(Q_B)].zero_(), Q_B, "zeroed"),
        (lambda held: held[key(Q_A)].view(torch.int32)[1, 2].bitwise_xor_(1), Q_A, "changed"),
        (lambda held: held.pop(key(Q_B)), Q_B, "missing"),
        (lambda held: held.update({key(Q_A): held[key(Q_A)][:2]}), Q_A, "shape_changed"),
        (lambda held: held.update({key("lm_head.lora_A"): torch.ones(4, 32)}), "lm_head.lora_A", "added"),
    ],
)
def test_damaged_adapter_fails_against_a_manifest_and_a_folder(tmp_path, damage, tensor, cause):
    model = trainer()
    model.save_pretrained(tmp_path)
    damage(held := exported(model))
    checker = engine(policy=held)
    for report in (
        checker.verify(manifest_of(model), allow_unmapped=True),
        checker.verify(manifest_of(base()), adapters={"policy": tmp_path}),
    ):
        assert found(report) == {("lora:policy", tensor, cause)}
    assert checker.verify(manifest_of(model), skip=["q_proj", "lm_head"]).ok


def test_adapter_that_was_never_sent_fails_unless_it_adds_nothing():
    assert {cause for _, _, cause in found(engine().verify(manifest_of(trainer()), allow_unmapped=True))} == {"missing"}
    untrained = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["q_proj"]))
    assert engine().verify(manifest_of(untrained)).ok


def test_adapter_without_a_reference_is_listed_as_not_checked():
    report = engine(policy=exported(trainer())).verify(manifest_of(base()))
    assert report.ok
    assert sum("an adapter with no reference" in item.reason for item in report.unchecked) == 4


def test_trainers_adapter_is_found_beside_an_older_one():
    model = trainer()
    older = exported(model)
    assert engine(old=older, new=exported(step(model))).verify(manifest_of(model)).ok
    assert not engine(old=older, new=older).verify(manifest_of(model)).ok


def test_naming_another_adapters_reference_does_not_excuse_the_trainers():
    model = trainer()
    checker, own = engine(other=exported(model)), manifest_of(model)
    assert checker.verify(own, adapters={"other": own}).ok
    assert checker.verify(manifest_of(step(model)), adapters={"other": own}).verdict == "FAIL"


def test_diverged_adapter_fails_although_it_matches():
    model = trainer()
    model.get_parameter(f"base_model.model.{Q_A}.default.weight").data[0, 0] = torch.nan
    assert found(engine(policy=exported(model)).verify(manifest_of(model))) == {("lora:policy", Q_A, "non_finite")}


@pytest.mark.parametrize(
    "options",
    [{}, {"use_rslora": True}, {"alpha_pattern": {"up_proj": 3}, "rank_pattern": {r"layers\.0\.self_attn\.q_proj": 2}}],
)
def test_folders_scalings_are_pefts_own(tmp_path, options):
    model = trainer(**options)
    model.save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    scalings = Manifest.from_document(manifest_of_checkpoint(tmp_path).to_document()).scalings
    layers = {name: model.get_submodule(name.partition(".lora_")[0]) for name in scalings}
    assert len(layers) == 2
    assert scalings == {name: layer.scaling["default"] for name, layer in layers.items()}


@pytest.mark.parametrize("text", ["", "{", '{"r": 0}', '{"r": "8"}', '{"alpha_pattern": {"(": 1}}'])
def test_bad_adapter_config_is_named(tmp_path, text):
    trainer().save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(BadInput, match=r"adapter_config\.json is not a valid adapter config"):
        manifest_of_checkpoint(tmp_path)


def test_peft_model_as_the_engine_is_verified_with_its_scaling(tmp_path):
    model = trainer()
    model.save_pretrained(tmp_path)
    served = copy.deepcopy(model)

    def reports():
        checker = WeightChecker(served)
        return checker.verify(manifest_of(model)), checker.verify(manifest_of(base()), adapters={"default": tmp_path})

    assert all(reports()), reports()
    served.get_submodule("base_model.model.model.layers.0.self_attn.q_proj").scaling["default"] = 1.0
    for report in reports():
        assert found(report) == {("lora:default", Q_A, "scale_changed")}
        assert "scaling is 1, and 2 in the reference" in report.findings[0].detail


def test_replicas_vote_on_adapters_and_their_scalings():
    model = trainer()
    stale, right = exported(model) | {"scaling": 2}, exported(step(model)) | {"scaling": 2}
    held = {"a": right, "b": right, "c": right, "d": right, "stale": stale, "scaled": right | {"scaling": 4}}
    reports = judge_replicas({name: {0: survey(engine(x=own), SurveyPlan.make(None))} for name, own in held.items()})
    assert [name for name, report in reports.items() if not report.ok] == ["stale", "scaled"]
    assert "scaling differs" in reports["scaled"].findings[0].detail


def test_daemon_names_the_version_that_a_stale_adapter_holds(serve, client, name):
    model = trainer()
    serve({"target": base(), "lora:policy": exported(model)})
    client.publish_manifest(manifest_of(model), 1, run=name)
    client.publish_manifest(manifest_of(step(model)), 2, run=name)
    assert client.verify(name, weight_version=1, run=name).ok
    report = client.verify(name, weight_version=2, run=name)
    assert {(finding.model, finding.cause, finding.other) for finding in report.findings} == {
        ("lora:policy", "stale", "1")
    }


def test_client_and_command_name_an_adapters_reference(serve, client, daemon, name, tmp_path, cli):  # noqa: F811
    model = trainer()
    model.save_pretrained(folder := tmp_path / "adapter")
    manifest_of_checkpoint(folder).save(file := tmp_path / "adapter.manifest")
    manifest_of(base()).save(frozen := tmp_path / "base.manifest")
    serve({"target": base(), "lora:policy": exported(model) | {"scaling": 2}})
    for source in (folder, file, manifest_of(model)):
        report = client.verify(name, manifest=frozen, adapters={"policy": source})
        assert report.ok, report
        assert not [item for item in report.unchecked if "lora" in item.tensor]
    assert client.verify(name, manifest=frozen, adapters={"other": folder}).verdict == "FAIL"
    with pytest.raises(PermissionDenied):
        client.verify(name, manifest=frozen, adapters={"policy": tmp_path.parent.parent / "elsewhere"})
    with pytest.raises(InvalidArgument, match="holds no LoRA tensor"):
        client.verify(name, manifest=frozen, adapters={"policy": frozen})

    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 16}))
    assert client.verify(name, manifest=frozen, adapters={"policy": folder}).verdict == "FAIL"
    command = "verify", name, "--address", daemon.address, "--manifest", frozen, "--adapter"
    assert [cli(*command, text).status for text in (f"policy={file}", f"policy={folder}", "policy")] == [0, 1, 2]
