"""What arrived, on a model that loads itself. Real servers are in tests/vllm and tests/sglang."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from weighbridge.checker import WeightChecker
from weighbridge.checker.errors import WrongState
from weighbridge.checker.report import Cause, Verdict
from weighbridge.checker.verify import SurveyPlan, judge, manifest_of_checkpoint, survey
from weighbridge.checker.verify.judging.against_received import add_gaps
from weighbridge.checker.verify.reference.received import Received, join
from weighbridge.checker.verify.surveying.loads.ledger import Ledger

NAMES = [f"layers.{layer}.mlp.{name}.weight" for layer in range(3) for name in ("fc1", "fc2")]


def version(seed, without=()):
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: torch.randn(8, 8, generator=generator) for name in NAMES}
    return {name: tensor for name, tensor in tensors.items() if name not in without}


class Rank:
    def __init__(self, share=(0, 1)):
        def layer():
            return nn.ModuleDict({"mlp": nn.ModuleDict({name: nn.Linear(8, 8, bias=False) for name in ("fc1", "fc2")})})

        self.model = nn.ModuleDict({"layers": nn.ModuleList(layer() for _ in range(3))})
        self.ledger = Ledger(share)
        self.load(version(0))
        self.ledger.start()

    def load(self, tensors, drops=()):
        with self.ledger.recording(iter(tensors.items())) as stream:
            held = self.model.state_dict()
            for name, tensor in stream:
                if name in held and name not in drops:
                    held[name].copy_(tensor)

    def load_one_by_one(self, tensors):
        for name, tensor in tensors.items():
            self.load({name: tensor})


def joined(*ranks):
    return join({at: Received.from_document(rank.ledger.received().to_document()) for at, rank in enumerate(ranks)})


def verified(*ranks, skip=(), allow_unmapped=False):
    manifest, gaps = joined(*ranks)
    plan = SurveyPlan.make(manifest, skip=skip)
    surveys = {at: survey(WeightChecker(rank.model), plan) for at, rank in enumerate(ranks)}
    report = judge(manifest, surveys, allow_unmapped=allow_unmapped)
    add_gaps(report, gaps, surveys, allow_unmapped=allow_unmapped)
    return report


def faults(report):
    return {(finding.tensor, finding.cause) for finding in report.findings}


def test_ranks_that_divide_the_first_load_make_the_checkpoints_manifest_together(tmp_path):
    save_file(version(0), tmp_path / "model.safetensors")
    ranks = [Rank((at, 3)) for at in range(3)]
    assert sum(rank.ledger.received().manifest.tensor_count for rank in ranks) == len(NAMES)
    ours, theirs = joined(*ranks)[0], manifest_of_checkpoint(tmp_path)
    for name in NAMES:
        assert ours.fingerprint(name, "float32", (8, 8)) == theirs.fingerprint(name, "float32", (8, 8)) is not None


@pytest.mark.parametrize("send", [Rank.load, Rank.load_one_by_one])
def test_whole_updates_pass_in_any_buckets_and_any_order(send):
    rank = Rank()
    for seed in (1, 2, 2, 3):
        send(rank, dict(sorted(version(seed).items(), reverse=seed == 3)))
        assert verified(rank).verdict is Verdict.PASS


def test_a_tensor_that_the_loader_drops_is_named():
    rank = Rank()
    rank.load(version(1), drops=[NAMES[2]])
    assert faults(verified(rank)) == {(NAMES[2], Cause.CHANGED)}


@pytest.mark.parametrize("send", [Rank.load, Rank.load_one_by_one])
@pytest.mark.parametrize("name", [NAMES[0], NAMES[3], NAMES[-1]])
def test_a_tensor_that_an_update_leaves_out_is_stale_until_one_brings_it(send, name):
    rank = Rank()
    send(rank, version(1))
    send(rank, version(2, without=[name]))
    assert faults(verified(rank)) == {(name, Cause.STALE)}
    assert verified(rank, skip=[name]).verdict is Verdict.PASS
    send(rank, version(3))
    assert verified(rank).verdict is Verdict.PASS


def test_a_tensor_that_no_update_brings_may_be_frozen():
    rank = Rank()
    for seed in (1, 2):
        rank.load(version(seed, without=[NAMES[1]]))
        report = verified(rank)
        assert report.verdict is Verdict.INCONCLUSIVE
        assert NAMES[1] in report.inconclusive_reasons[0]
        assert verified(rank, allow_unmapped=True).verdict is Verdict.PASS


def test_tensors_that_training_did_not_change_still_count_as_sent():
    rank = Rank()
    rank.load_one_by_one(version(1))
    rank.load_one_by_one(version(2) | {name: version(1)[name] for name in NAMES[:2]})
    assert verified(rank).verdict is Verdict.PASS


@pytest.mark.parametrize("again", [Rank.load, Rank.load_one_by_one])
@pytest.mark.parametrize("without", [[], NAMES[:1], NAMES[2:3]])
def test_sending_the_same_values_twice_neither_hides_nor_invents_a_tensor_left_out(again, without):
    rank = Rank()
    rank.load(version(1))
    again(rank, version(1))
    rank.load_one_by_one(version(2, without))
    assert faults(verified(rank)) == {(name, Cause.STALE) for name in without}


def test_serving_between_the_buckets_of_an_update_does_not_end_it():
    rank = Rank()
    for seed in (1, 2):
        for name, tensor in version(seed).items():
            rank.load({name: tensor})
            rank.ledger.note_serving()
    assert verified(rank).verdict is Verdict.PASS


def test_a_name_that_the_loader_does_not_know_is_no_pass():
    rank = Rank()
    rank.load({name.replace("fc2", "fc3"): tensor for name, tensor in version(1).items()})
    report = verified(rank)
    assert report.verdict is Verdict.INCONCLUSIVE
    assert {"layers.0.mlp.fc2.weight", "layers.0.mlp.fc3.weight"} <= {item.tensor for item in report.unchecked}


def test_a_wrappers_prefix_that_makes_the_loader_skip_everything_fails():
    rank = Rank()
    rank.load({f"_orig_mod.{name}": tensor for name, tensor in version(1).items()})
    assert faults(verified(rank)) == {(name, Cause.CHANGED) for name in NAMES}


def test_a_stack_of_experts_replaces_the_single_experts_that_came_before_it():
    ledger = Ledger()
    for tensors in (
        {f"layers.0.mlp.experts.{at}.down_proj.weight": torch.randn(4, 4) for at in range(2)},
        {"layers.0.mlp.experts.down_proj": torch.randn(2, 4, 4)},
    ):
        with ledger.recording(tensors):
            pass
        ledger.start()
    received = ledger.received()
    assert received.manifest.catalogue.names == [f"layers.0.mlp.experts.down_proj[{at}]" for at in range(2)]
    assert not received.left_out


def test_ranks_that_got_different_values_are_named():
    ranks = Rank(), Rank()
    ranks[0].load(version(1))
    ranks[1].load(version(1) | {NAMES[4]: torch.randn(8, 8)})
    report = verified(*ranks)
    assert {finding.tensor for finding in report.findings} == {NAMES[4]}
    assert any("other values at rank 0 than at rank 1" in finding.detail for finding in report.findings)


def test_a_tensor_is_read_before_the_loader_can_change_it():
    rank, tensors = Rank(), version(1)
    with rank.ledger.recording(iter(tensors.items())) as stream:
        for name, tensor in stream:
            rank.model.state_dict()[name].copy_(tensor.mul_(2) if name == NAMES[0] else tensor)
    assert faults(verified(rank)) == {(NAMES[0], Cause.CHANGED)}


def test_a_ledger_that_was_bypassed_says_why_it_has_nothing():
    rank = Rank()
    rank.ledger.forget("restored")
    with pytest.raises(WrongState, match="restored"):
        rank.ledger.received()
    rank.load(version(1))
    assert verified(rank).verdict is Verdict.PASS
