"""A real Megatron-Core trainer syncs through the integrations of slime and miles, into small attached engines."""

import pytest

from tests.support import sglang_checkpoints as checkpoints
from tests.support.daemon import Daemon
from tests.support.trainer_process import call_with_trainers, on_ranks
from weighbridge.integrations import SetupError, SyncFailed


def train(checkpoint):
    from tests.trainer import megatron_run

    return on_ranks(4, megatron_run.on_small_engines, checkpoint)


def assert_passed(step):
    metrics, error = step
    assert error is None
    assert (metrics["weighbridge/pass"], metrics["weighbridge/engines"], metrics["perf/update_weights_time"]) == (
        1,
    ) * 3
    assert all(metrics[f"weighbridge/{name}"] > 0 for name in ("bytes_checked", "manifest_seconds", "verify_seconds"))


def assert_stopped(step, *words):
    metrics, error = step
    assert isinstance(error, SyncFailed)
    assert metrics["weighbridge/engines_failed"] == 1
    assert all(word in str(error) for word in ("FAIL", *words)), error


@pytest.mark.slow
def test_streams_quantisers_and_settings_give_every_rank_the_same_outcome(tmp_path):
    checkpoint = checkpoints.tiny("qwen3_moe", tmp_path / "model", vocab_size=257)
    with Daemon(tmp_path) as daemon:
        ranks = call_with_trainers(train, checkpoint, megatron=True, env={"WEIGHBRIDGE_ADDRESS": daemon.address})
    assert len(ranks) == 4
    for seen in ranks:
        for case in ("mended", "stream", "quantised"):
            assert_passed(seen[case])
        assert_stopped(seen["local numbers"], "experts.0.", "went by twice")
        assert_stopped(seen["drift"], "ranks 0 and 1 hold different values", "drifted apart")
        assert_stopped(seen["scales"], "on the trainer's side", "2 times its input")
        assert_stopped(seen["quantised gate and up"], "on the trainer's side", "gate_proj.weight", "swapped")
        metrics, error = seen["only warned"]
        assert (metrics["weighbridge/pass"], metrics["weighbridge/engines_failed"], error) == (0, 1, None)
        _, error = seen["one never attached"]
        assert isinstance(error, SetupError)
        assert "1 of the job's 2 engines attached" in str(error)
