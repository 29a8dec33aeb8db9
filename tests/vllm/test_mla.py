"""DeepSeek-V3, with MLA and experts, at TP=2. Its processes are spawned, so each loads the plugin itself."""

from tests.sglang.helpers import errors
from tests.vllm.common import OnEveryServer

SERVER = {"model": "deepseek_v3", "args": ["--tensor-parallel-size", "2"], "env": {"TEST_START_METHOD": "spawn"}}


def absorbed(model):
    return model.model.layers[0].self_attn.mla_attn.mla_attn.W_UV


def detach(worker):
    absorbed(worker.get_model()).data = absorbed(worker.get_model()).data.clone()


class TestMLA(OnEveryServer):
    pass


def test_a_bit_of_one_expert_is_put_down_to_its_rank(server, client, versions):
    with server.flipped(lambda model: model.model.layers[1].mlp.experts.routed_experts.w13_weight, rank=1):
        found = errors(client.verify(server.name, checkpoint=versions[0]))
    assert [(tensor, rank) for tensor, _, rank in found] == [("model.layers.1.mlp.experts.3.up_proj.weight", 1)]


def test_an_absorbed_weight_that_no_longer_follows_from_its_source_is_named(server, client, versions):
    server.on_workers(detach)  # A copy, as it is beside quantised weights.
    with server.flipped(absorbed):
        found = errors(client.verify(server.name, checkpoint=versions[0]))
    assert [tensor.rpartition(".")[2] for tensor, _, _ in found] == ["W_UV"]


def test_an_absorbed_weight_is_repaired_through_vllms_own_loader(server, client, versions):
    def spoil(worker):
        detach(worker)
        absorbed(worker.get_model()).data.mul_(-50)

    right = server.generate()
    assert client.verify(server.name, checkpoint=versions[0]).ok
    for incident in client.list_incidents(server.name, open=True):
        client.dismiss_incident(incident.id, "another test's")
    server.on_workers(spoil)
    repair = client.repair(server.name, checkpoint=str(versions[0]))
    assert repair.outcome == "REPAIRED", repair.message
    assert client.verify(server.name, checkpoint=versions[0]).ok and server.generate() == right


def test_without_the_variable_the_route_is_still_vllms_own(server):
    checksums = server.must("/weight_checker", action="checksum")["checksums"]
    assert {len(value) for value in checksums.values()} == {64}
