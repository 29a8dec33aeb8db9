"""A family that is made up here, with a loader that rewrites one weight in each of the ways that a row can state."""

import logging
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.families.cases import recorded, trained
from tests.families.sweep import flip, rows
from weighbridge.checker import WeightChecker
from weighbridge.checker.hints import Hints
from weighbridge.checker.model.families import transforms as to
from weighbridge.checker.model.family import Family
from weighbridge.checker.model.seal.hooks import follow
from weighbridge.checker.verify import SurveyPlan, judge, survey
from weighbridge.checker.verify.surveying.loads.arrivals import watching

SPECIAL, PLAIN = "layers.1.special.weight", "layers.1.plain.weight"
REWRITES = {
    "offset": (lambda w: w + 1, to.offset(1.0)),
    "scale": (lambda w: w * 0.7, to.scaled(lambda c: 0.7)),
    "exponential": (lambda w: -torch.exp(w.float()), to.negative_exponential),
    "normalise": (lambda w: w / w.norm(dim=0, keepdim=True), to.normalised(dim=0)),
    "transpose": (lambda w: w.T, to.transposed),
    "roll": (lambda w: w.view(4, 8, 32).roll(2, 1).flatten(0, 1), to.rolled(lambda c: 8, lambda c: 2, "")),
    "per-head QKV": (lambda w: torch.cat([w[:8], w[16:24], w[8:12], w[24:28], w[12:16], w[28:]]), to.qkv_by_head),
}
"""What the loader does, written without the transform, and the transform."""
LOSSY = ("offset", "scale", "exponential", "normalise")


class NovelForCausalLM(nn.Module):
    config = SimpleNamespace(num_attention_heads=4, num_key_value_heads=2)

    def __init__(self, rewrite, drops=()):
        super().__init__()
        self.rewrite, self.drops = rewrite, drops
        layers = ({name: nn.Linear(32, 32, bias=False) for name in ("special", "plain")} for _ in range(2))
        self.layers = nn.ModuleList(map(nn.ModuleDict, layers)).bfloat16()

    def load_weights(self, weights):
        for name, tensor in weights:
            if name not in self.drops:
                self.get_parameter(name).data.copy_(self.rewrite(tensor) if "special" in name else tensor)


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return {name: torch.randn(32, 32).bfloat16() for name in NovelForCausalLM(None).state_dict()}


@pytest.fixture
def folder(tensors, tmp_path):
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


@pytest.fixture(params=REWRITES)
def rewrite(request):
    """The loader's rewrite, while the table has the family's one row."""
    loader, transform = REWRITES[request.param]
    with rows({"NovelForCausalLM": Family(rewrites={r"\.special\.": transform})}):
        yield loader


lossy = pytest.mark.parametrize("rewrite", LOSSY, indirect=True)
each_loader = pytest.mark.parametrize("loader", [pair[0] for pair in REWRITES.values()], ids=REWRITES)


def loaded(rewrite, tensors, watched=True, **options):
    model = NovelForCausalLM(rewrite, **options)
    if watched:
        follow(model, "target", Hints, watching)
    model.load_weights(iter(tensors.items()))
    return model


def verify(model, reference):
    return WeightChecker(model).verify(reference)


def faults(report):
    return {(finding.tensor, finding.cause) for finding in report.findings}


def test_one_row_makes_a_rewritten_weight_verify_against_a_manifest_alone(rewrite, tensors):
    model = loaded(rewrite, tensors)
    report = verify(model, recorded(tensors))
    assert report.ok
    assert report.reference_bytes_covered == report.reference_bytes
    flip(model.get_parameter(SPECIAL), 77)
    assert faults(verify(model, recorded(tensors))) == {(SPECIAL, "changed")}


def test_against_the_checkpoint_no_load_need_have_been_watched(rewrite, tensors, folder):
    model = loaded(rewrite, tensors, watched=False)
    report = verify(model, folder)
    assert (report.verdict, report.bytes_sealed) == ("PASS", 0)
    flip(model.get_parameter(SPECIAL), 77, bit=1)
    assert faults(verify(model, folder)) == {(SPECIAL, "changed")}


def test_a_weight_that_was_copied_in_without_its_rewrite_fails(rewrite, tensors, folder):
    model = loaded(rewrite, tensors)
    model.get_parameter(SPECIAL).data.copy_(tensors[SPECIAL])
    for reference in (folder, recorded(tensors)):
        assert {name for name, _ in faults(verify(model, reference))} == {SPECIAL}


def test_a_rewritten_weight_that_an_update_left_out_is_stale(rewrite, tensors):
    model, step = loaded(rewrite, tensors), trained(tensors)
    model.drops = [SPECIAL]
    model.load_weights(weights=list(step.items()))
    manifest = recorded(step)
    surveys = {0: survey(WeightChecker(model), SurveyPlan.make(manifest))}
    assert faults(judge(manifest, surveys, earlier={"1": recorded(tensors)})) == {(SPECIAL, "stale")}


@lossy
def test_computed_values_count_as_sealed(rewrite, tensors):
    assert verify(loaded(rewrite, tensors), recorded(tensors)).bytes_sealed == 2 * tensors[SPECIAL].nbytes


@lossy
def test_computed_values_that_nobody_saw_arrive_need_the_checkpoint(rewrite, tensors):
    report = verify(loaded(rewrite, tensors, watched=False), recorded(tensors))
    assert report.verdict == "INCONCLUSIVE"
    assert "verify against the checkpoint" in report.inconclusive_reasons[0]


@lossy
def test_computed_values_verify_after_a_restore(rewrite, tensors):
    model = loaded(rewrite, tensors)
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_weights(trained(tensors).items())
    model.load_state_dict(saved)
    assert verify(model, recorded(tensors)).ok


def test_a_known_familys_loader_is_not_excused_for_what_its_row_does_not_state(tensors, folder):
    with rows({"NovelForCausalLM": Family()}):
        assert verify(loaded(torch.t, tensors), folder).verdict == "FAIL"


@each_loader
def test_without_a_row_a_healthy_engine_does_not_fail_and_a_flipped_bit_does_not_pass(loader, tensors, folder):
    model = loaded(loader, tensors)
    report = verify(model, folder)
    assert report.verdict == "INCONCLUSIVE"
    assert "the loader of NovelForCausalLM, an unknown family" in report.inconclusive_reasons[0]
    flip(model.get_parameter(SPECIAL), 77)
    assert not verify(model, folder).ok
    flip(model.get_parameter(PLAIN), 77)
    assert faults(verify(model, folder)) == {(PLAIN, "changed")}


def test_without_a_row_a_loader_that_only_copies_passes_and_stale_weights_fail(tensors, folder):
    model = loaded(torch.clone, tensors)
    assert verify(model, folder).ok
    assert len(faults(verify(model, recorded(trained(tensors))))) == len(tensors)


def test_without_a_row_a_dropped_tensor_fails(tensors, folder):
    assert faults(verify(loaded(torch.clone, tensors, drops=[PLAIN]), folder)) == {(PLAIN, "changed")}


def test_without_a_row_rewrites_are_learnt_from_an_update_in_buckets(tensors, folder):
    model = loaded(torch.t, {})
    for pair in reversed(tensors.items()):
        model.load_weights([pair])
    assert {item.tensor for item in verify(model, folder).unchecked} == {SPECIAL, SPECIAL.replace("1", "0")}


def test_a_subclass_that_does_not_rewrite_as_its_base_does_never_fails(rewrite, tensors, folder):
    model = type("NewerForCausalLM", (NovelForCausalLM,), {})(torch.clone)
    follow(model, "target", Hints, watching)
    model.load_weights(tensors.items())
    assert verify(model, folder).verdict != "FAIL"


def test_a_loader_gets_the_very_mapping_that_it_was_called_with(tensors, folder):
    class ByNameForCausalLM(NovelForCausalLM):
        def load_weights(self, weights):
            super().load_weights((name, weights[name]) for name in self.state_dict())

    model = ByNameForCausalLM(torch.t)
    follow(model, "target", Hints, watching)
    model.load_weights(tensors)
    assert verify(model, folder).verdict == "INCONCLUSIVE"


@lossy
def test_a_tensor_without_memory_is_not_read_on_its_way_in(rewrite, tensors):
    model = loaded(rewrite, tensors, drops=())
    model.drops = list(tensors)
    model.load_weights((name, tensor.to("meta")) for name, tensor in tensors.items())
    assert verify(model, recorded(tensors)).ok


def test_a_failure_to_follow_a_load_leaves_the_load_whole(tensors, caplog):
    model = NovelForCausalLM(torch.clone)
    follow(model, "target", lambda: 1 / 0, watching)
    with caplog.at_level(logging.ERROR):
        model.load_weights(tensors.items())
    assert "could not follow a load" in caplog.text
    assert all(model.get_parameter(name).equal(tensor) for name, tensor in tensors.items())
