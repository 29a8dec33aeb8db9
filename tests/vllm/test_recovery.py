"""A guard, quarantine and repair, under traffic."""

from pathlib import Path

from tests.fleet.helpers import forget_repairs
from tests.sglang.helpers import eventually
from tests.support.repair_stages import STAGES, kill_at
from tests.support.router import Traffic
from tests.support.vllm_server import PROMPT
from weighbridge.v1.report_pb2 import VERDICT_PASS

SERVER = {"model": "qwen3", "args": [], "env": {"WEIGHBRIDGE_ALLOW_QUARANTINE": "1"}}


def flip_exponent(worker):
    import torch

    worker.get_model().model.layers[1].mlp.down_proj.weight.data[3, 5].view(torch.int16).bitwise_xor_(1 << 14)


def test_a_flipped_bit_fails_the_health_route_until_it_is_repaired(server, client, daemon):
    def send(number):
        options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = server.must("/v1/completions", model="model", prompt=PROMPT, **options)
        return reply["id"], reply["choices"][0]["token_ids"]

    def is_right():
        return [engine.verdict for engine in client.status().engines] == [VERDICT_PASS] and server.health() == 200

    right = server.generate()
    client.add_guard(server.name, on_fail="quarantine")
    eventually(is_right)
    with Traffic(send) as traffic:
        traffic.next(2)
        server.on_workers(flip_exponent)
        eventually(lambda: server.health() == server.health("/ping") == 503)
        assert all(reply.tokens != right for reply in traffic.next(2))
        client.add_guard(server.name, on_fail="repair")
        eventually(is_right)
        assert all(reply.tokens == right for reply in traffic.next(3))

        (folder,) = map(Path, server.on_workers(lambda worker: worker.weighbridge_flag_folder()))
        for number, stage in enumerate(STAGES, 2):
            server.on_workers(lambda _, stage=stage, pid=daemon.pid: kill_at(stage, pid, folder))
            server.on_workers(flip_exponent)
            eventually(lambda: daemon.process.poll() is not None)
            assert server.health() == 503, stage
            forget_repairs(daemon)
            daemon.start()
            assert len(client.list_incidents(server.name)) == number, stage
            eventually(is_right)
            assert all(reply.tokens == right for reply in traffic.next(3)), stage
    client.remove_guard(server.name)

    incidents = [client.get_incident(one.id) for one in client.list_incidents(server.name)]
    assert [(one.open, one.requests_missing) for one in incidents] == [(False, "")] * (1 + len(STAGES))
    assert {finding.tensor for one in incidents for finding in one.findings} == {"model.layers.1.mlp.down_proj.weight"}
    # vLLM adds a suffix to the id that its caller sees.
    wrong = [reply.id for reply in traffic.replies if reply.tokens != right]
    assert all(any(listed.startswith(id) for one in incidents for listed in one.request_ids) for id in wrong)
