"""Guards, quarantine and repair, on real servers."""

import contextlib
import os

import pytest

from tests.fleet.helpers import forget_repairs
from tests.sglang.helpers import eventually
from tests.support.repair_stages import STAGES, kill_at
from tests.support.router import Traffic, healthy, router
from tests.support.sglang_server import flip_bit
from weighbridge.agent.recovery import flags
from weighbridge.client import FailedPrecondition
from weighbridge.v1.report_pb2 import VERDICT_PASS

SAMPLING = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def flip_exponent(model):
    """One bit, which makes one weight 2**128 times too large."""
    import torch

    model.model.layers[1].mlp.down_proj.weight.data[3, 5].view(torch.int16).bitwise_xor_(1 << 14)


def is_right(client):
    status = client.status("pool=routed")
    return all(engine.verdict == VERDICT_PASS and not engine.quarantined for engine in status.engines)


def assert_sound(client, server):
    """Other tests share the server, and may have left an incident open."""
    assert client.verify(server.name, checkpoint=server.checkpoint).ok
    for incident in client.list_incidents(server.name, open=True):
        client.dismiss_incident(incident.id, "another test's")


@contextlib.contextmanager
def guarded(client, on_fail):
    client.add_guard(selector="pool=routed", on_fail=on_fail)
    try:
        eventually(lambda: is_right(client))
        yield
    finally:
        client.remove_guard(selector="pool=routed")


def flag_folder():
    return flags.folder_of(os.environ[flags.SERVER_VARIABLE])


def test_behind_a_router_a_flipped_bit_moves_traffic_until_it_is_repaired(servers, client, daemon, tmp_path):
    servers.start("routed_b")
    faulty, sound = servers["routed_a"], servers["routed_b"]
    for server in (faulty, sound):
        server.reload(weight_version=server.name)  # Each reply names its version, and so its server.
    right, served_by = faulty.generate_afresh(), {}
    good = [right[:4], faulty.generate(tokens=4)["output_ids"]]  # Without and with a cached prefix.

    def send(number):
        body = {"text": "The capital of France is", "sampling_params": SAMPLING}
        reply = http.post("/generate", json=body).raise_for_status().json()
        served_by[reply["meta_info"]["id"]] = reply["meta_info"]["weight_version"]
        return reply["meta_info"]["id"], reply["output_ids"]

    def servers_of(replies):
        return {served_by[reply.id] for reply in replies}

    with router([faulty.url, sound.url], tmp_path) as http, Traffic(send) as traffic, guarded(client, "quarantine"):
        before = traffic.next(6)
        assert servers_of(before) == {faulty.name, sound.name}
        faulty.on_model(flip_exponent)
        eventually(lambda: healthy(http) == {sound.url})
        assert servers_of(traffic.next(4)) == {sound.name}
        assert faulty.generate_afresh() != right

        daemon.kill()
        assert servers_of(traffic.next(4)) == {sound.name}
        daemon.start()
        servers[faulty.name]
        client.add_guard(selector="pool=routed", on_fail="repair")
        eventually(lambda: is_right(client) and len(healthy(http)) == 2)
        after = traffic.next(6)
        assert servers_of(after) == {faulty.name, sound.name}
        assert faulty.generate_afresh() == right
        (first,) = (client.get_incident(one.id) for one in client.list_incidents(faulty.name))

        for number, stage in enumerate(STAGES, 2):
            faulty.on_scheduler(lambda _, stage=stage, pid=daemon.pid: kill_at(stage, pid, flag_folder()))
            faulty.on_model(flip_exponent)
            eventually(lambda: daemon.process.poll() is not None)
            try:
                eventually(lambda: healthy(http) == {sound.url})
                assert servers_of(traffic.next(3)) == {sound.name}, stage
                forget_repairs(daemon)
            finally:
                daemon.start()  # Other tests share it.
            assert len(client.list_incidents(faulty.name)) == number, stage
            servers[faulty.name]
            eventually(lambda: is_right(client) and len(healthy(http)) == 2)
            assert faulty.generate_afresh() == right, stage

    assert all(reply.tokens in good for reply in (*before, *after))
    incidents = [client.get_incident(one.id) for one in client.list_incidents(faulty.name)]
    assert [(one.open, one.requests_missing) for one in incidents] == [(False, "")] * (1 + len(STAGES))
    assert {finding.tensor for one in incidents for finding in one.findings} == {"model.layers.1.mlp.down_proj.weight"}
    listed = {id for one in incidents for id in one.request_ids}
    assert {reply.id for reply in traffic.replies if reply.tokens not in good} <= listed
    assert not {id for id, name in served_by.items() if name == sound.name} & listed
    assert not {reply.id for reply in after} & set(first.request_ids)


@pytest.mark.parametrize(
    "name, path",
    [
        ("deepseek", "model.layers.1.self_attn.w_kc"),
        ("deepseek", "model.layers.1.mlp.experts.w13_weight"),
        ("fp8", "model.layers.1.self_attn.qkv_proj.weight"),
        ("qwen3_tp2", "model.layers.1.self_attn.qkv_proj.weight"),
    ],
)
def test_what_the_engine_fused_or_derived_is_repaired_from_the_checkpoint(servers, client, name, path):
    server, (module, _, attribute) = servers[name], path.rpartition(".")
    assert_sound(client, server)
    client.snapshot(server.name)
    server.on_model(lambda model: flip_bit(getattr(model.get_submodule(module), attribute).data), server.ranks - 1)
    repair = client.repair(server.name, checkpoint=str(server.checkpoint), force=True)
    assert (repair.outcome, repair.message.quarantined) == ("REPAIRED", False), repair.message
    assert (report := client.compare(server.name)).ok, str(report)


def test_what_was_requantised_to_ue8m0_is_repaired_only_from_kept_values(servers, client):
    server = servers["ue8m0"]
    assert_sound(client, server)
    client.snapshot(server.name, values=True)
    server.on_model(lambda model: flip_bit(model.model.layers[1].self_attn.qkv_proj.weight.data))
    with pytest.raises(FailedPrecondition, match="only kept values"):
        client.repair(server.name, checkpoint=str(server.checkpoint))
    assert client.repair(server.name).outcome == "REPAIRED"
    assert client.verify(server.name, checkpoint=server.checkpoint).ok
