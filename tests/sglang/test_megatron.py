"""A real Megatron-Core trainer on four gloo ranks updates real servers, in the order of slime's and miles' calls."""

from tests.support.trainer_process import call_with_trainers, on_ranks
from tests.trainer.test_megatron_sync import assert_passed, assert_stopped


def train(*servers):
    from tests.support.sglang_server import SGLangServer
    from tests.trainer import megatron_run

    return on_ranks(4, megatron_run.on_real_servers, *(SGLangServer(*one) for one in servers))


def test_each_step_verifies_and_a_wrong_converter_is_named(servers, daemon):
    engines = servers["qwen3_tp2"], servers["qwen3_moe"]
    handles = [(one.name, one.checkpoint, one.url, one.folder, one.ranks) for one in engines]
    try:
        ranks = call_with_trainers(train, *handles, megatron=True, env={"WEIGHBRIDGE_ADDRESS": daemon.address})
    finally:
        for server in engines:
            server.reload(weight_version="default")
    assert len(ranks) == 4
    for seen in ranks:
        for step in (*seen["dense"], *seen["moe"]):
            assert_passed(step)
        assert_stopped(seen["gate and up"], "mlp.gate_proj.weight", "mlp.up_proj.weight", "swapped")
        assert_stopped(seen["experts"], "mlp.experts.{1-2}.down_proj.weight", "swapped")
