"""Streams that repeat a name, and trainers that hold only part of the served model."""

import pytest
import torch

from tests.verify.engine import assert_fully_verified, engine, saved, weights
from tests.verify.test_layouts import stacked
from tests.verify.test_trainer import DOWN, contents, judged
from weighbridge.checker.errors import BadInput
from weighbridge.trainer import ManifestRecorder, manifest_of


def test_a_name_that_goes_by_twice_with_other_values_is_refused():
    stream = [(name.replace("experts.2.", "experts.0."), one) for name, one in weights(moe=True).items()]
    with pytest.raises(BadInput, match=r"experts\.0\.\w+\.weight went by twice.*numbered over all ranks"):
        manifest_of(stream)


def test_a_name_may_come_again_with_the_same_values_or_in_the_next_update():
    recorder = ManifestRecorder()
    list(recorder.record([*weights().items(), *weights().items()]))
    assert contents(recorder.manifest()) == contents(manifest_of(weights()))
    recorder.add(DOWN, weights(seed=1)[DOWN])
    assert contents(recorder.manifest()) == contents(manifest_of(weights() | {DOWN: weights(seed=1)[DOWN]}))


def test_a_checkpoint_supplies_what_the_trainer_does_not_hold(tmp_path):
    tower = {"visual.proj.weight": torch.ones(4, 4)}
    nested = {name.replace("model.", "model.language_model."): one for name, one in weights().items()}
    made = manifest_of(weights(seed=1), base=saved(nested | tower, tmp_path))
    assert contents(made) == contents(manifest_of(weights(seed=1) | tower))


@pytest.mark.parametrize("trainer_stacks", [True, False])
def test_experts_replace_the_bases_whether_or_not_they_are_stacked(trainer_stacks):
    old, new = weights(moe=True), weights(moe=True, seed=1)
    base, held = (old, stacked(new, transposed=False)) if trainer_stacks else (stacked(old, transposed=False), new)
    assert_fully_verified(judged(manifest_of(held, base=manifest_of(base)), engine(new)))


def test_a_base_does_not_keep_the_old_copy_of_a_tied_head_or_the_scales_of_a_weight_sent_as_floats():
    held = {name: one for name, one in weights(seed=1).items() if name != "lm_head.weight"}
    base = manifest_of(weights() | {f"{DOWN}_scale_inv": torch.ones(1, 1)}, config={"tie_word_embeddings": True})
    assert contents(manifest_of(held, base=base)) == contents(manifest_of(held))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"weights": {DOWN: torch.empty(0)}}, "gather it first"),
        ({"weights": {"model._flat_param": torch.ones(3)}}, "gather it first"),
        ({"weights": [torch.nn.Linear(1, 1)]}, "a name and a tensor, not a Linear"),
        ({"weights": {"w": torch.ones(1)}, "base": {}}, "base must be a manifest"),
    ],
)
def test_what_is_not_a_whole_model_is_refused(arguments, cause):
    with pytest.raises(BadInput, match=cause):
        manifest_of(**arguments)
