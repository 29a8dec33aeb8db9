"""verl's real adapter quantises a trainer's weights, and sends them to a real SGLang of the release that it pins."""

from tests.sglang.helpers import engine_of
from tests.sglang.servers import SERVERS
from tests.support.sglang_process import sglang_environment
from tests.support.trainer_process import call_with_trainers


def train(*arguments):
    from tests.trainer import verl_run

    return verl_run.run(*arguments)


def test_each_sync_verifies_from_the_masters_to_the_live_codes(servers, daemon, client, tmp_path):
    server = servers["verl"]
    env = {"VERL_USE_EXTERNAL_MODULES": "weighbridge.integrations.verl", "WEIGHBRIDGE_ADDRESS": daemon.address}
    env |= {"RANK": "0", "RAY_LOCAL_WORLD_SIZE": "1", "VERL_DISABLE_TRITON_FP8": "1"}
    arguments = server.name, server.url, str(server.checkpoint), servers.checkpoint("qwen3"), tmp_path / "store"
    seen = call_with_trainers(train, *arguments, engine=sglang_environment(SERVERS[server.name]["release"]), env=env)
    assert engine_of(client, server).weight_version == "4"
    for metrics, error in seen["healthy"]:
        assert (error, metrics["weighbridge/pass"], metrics["reward"]) == (None, 1, 1)
        assert metrics["weighbridge/bytes_checked"] > 0
    for case, words in {
        "scales": "2 times its input",
        "dropped": "model.norm.weight: it still holds the values",
    }.items():
        metrics, error = seen[case]
        assert metrics["weighbridge/engines_failed"] == 1
        assert words in error
