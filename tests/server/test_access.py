"""Who may call what. Whatever listens or connects here is on loopback or a Unix socket."""

import hashlib
import json
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.client.certificates import Authority
from tests.server.helpers import PASS, PATIENCE, Api, eventually, refused, serve
from tests.server.scripted import GOOD, ScriptedRank
from tests.support.daemon import Daemon
from weighbridge.server.access import Access, Right
from weighbridge.server.config import Address, Config
from weighbridge.server.errors import SetupError
from weighbridge.v1 import agent_pb2, checker_pb2, fleet_pb2, tensorcast_pb2

TOKENS = {right: f"secret-{right}-0123456789" for right in Right}
CHECKER = "/weighbridge.v1.WeightCheckerService/"
FLEET = "/weighbridge.v1.FleetService/"
NEEDS = {
    **{FLEET + method: "write" for method in ("AddGuard", "RemoveGuard", "DismissIncident")},
    **{FLEET + method: "quarantine" for method in ("Quarantine", "Release")},
    FLEET + "Repair": "reset",
    **{CHECKER + method: "write" for method in ("Snapshot", "DropSnapshot", "PublishManifest")},
    **{CHECKER + method: "reset" for method in ("ResetTensors", "Restore")},
    "/weighbridge.v1.AgentService/Attach": "attach",
}
METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in (checker_pb2, fleet_pb2, agent_pb2, tensorcast_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    if method.name != "Run"
] + ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]
ELSEWHERE = ["0.0.0.0:7420", "[::]:7420", "192.0.2.1:7420", "localhost.example:7420", "127.0.0.1.example:7420"]


def write_access(path, **callers):
    tables = [
        "\n".join([f"[callers.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())])
        for name, table in callers.items()
    ]
    path.write_text("\n".join(tables))
    return path


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    callers = {right: {"token": token, "rights": [right]} for right, token in TOKENS.items()}
    callers["read"] = {"token_sha256": hashlib.sha256(TOKENS["read"].encode()).hexdigest(), "rights": ["read"]}
    with Daemon(folder, "--access", write_access(folder / "access.toml", **callers), "--no-hub") as daemon:
        yield daemon
    assert "secret-" not in daemon.log()


def code_of(daemon, method, token):
    """Sends bytes that are no request, so that a caller who is let in gets no further than that."""
    with Api(daemon.address, token) as api:
        call = api.channel.stream_stream(method)(iter([b"\xff"]), metadata=api.metadata, timeout=PATIENCE)
        with pytest.raises(grpc.RpcError):
            list(call)
        assert "secret-" not in call.details()
        return call.code().name


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_each_method_admits_only_the_token_with_its_right(guarded, method):
    for token in (None, "secret-unknown-0123456789", TOKENS["reset"][:-1]):
        assert code_of(guarded, method, token) == "UNAUTHENTICATED"
    admitted = [right for right, token in TOKENS.items() if code_of(guarded, method, token) != "PERMISSION_DENIED"]
    assert admitted == [NEEDS.get(method, "read")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, needs",
    {
        "snapshot": "write",
        "drop_snapshot": "write",
        "reset_tensors": "reset",
        "restore": "reset",
        "compare": "read",
        "verify": "read",
    }.items(),
)
def test_run_needs_the_right_of_its_command(guarded, command, needs):
    for right, token in TOKENS.items():
        with Api(guarded.address, token) as api, refused("NOT_FOUND" if right == needs else "PERMISSION_DENIED"):
            list(api.Run(selector="no=engine", **{command: {}}))


@pytest.mark.slow
def test_health_needs_no_token_and_the_history_names_who_reset(guarded, start_ranks):
    start_ranks(guarded.address, "policy", token=TOKENS["attach"])
    reader, writer, resetter = (Api(guarded.address, TOKENS[right]) for right in ("read", "write", "reset"))
    with reader, writer, resetter:
        assert health_pb2_grpc.HealthStub(reader.channel).Check(health_pb2.HealthCheckRequest()).status == 1
        writer.keep("policy")
        resetter.ResetTensors(engine="policy")
        resetter.Restore(engine="policy")
        assert reader.compare("policy").verdict == PASS
        assert [record.caller for record in reader.ListHistory().records] == ["read", "reset", "reset", "write"]
    assert not [path for path in guarded.state_dir.glob("*.db*") if b"secret-" in path.read_bytes()]


@pytest.mark.slow
def test_sighup_reads_the_tokens_again_and_keeps_them_if_the_file_is_bad(tmp_path):
    access = write_access(tmp_path / "access.toml", ci={"token": TOKENS["read"], "rights": ["read"]})
    with Daemon(tmp_path, "--access", access) as daemon:
        write_access(access, ci={"token": TOKENS["write"], "rights": ["read"]})
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: "read the access file again" in daemon.log())
        access.write_text("")
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: "kept the earlier callers" in daemon.log())
        with Api(daemon.address, TOKENS["read"]) as old, refused("UNAUTHENTICATED"):
            old.ListEngines()
        with Api(daemon.address, TOKENS["write"]) as new:
            new.ListEngines()


@pytest.mark.slow
def test_sighup_ends_the_open_streams_that_are_no_longer_allowed_and_no_others(tmp_path):
    tokens = {name: f"secret-{name}-0123456789" for name in ("revoked", "demoted", "kept")}
    callers = {name: {"token": token, "rights": list(Right)} for name, token in tokens.items()}
    access = write_access(tmp_path / "access.toml", **callers)
    with Daemon(tmp_path, "--access", access) as daemon, ExitStack() as stack:
        revoked, demoted, kept = (stack.enter_context(Api(daemon.address, token)) for token in tokens.values())
        lost, rank = (stack.enter_context(ScriptedRank(api, name)) for api, name in ((revoked, "a"), (kept, "b")))
        watch = demoted.Watch(engine="a")
        watch.initial_metadata()
        assert next(lost.stream).HasField("watch")
        running = kept.later.Compare(engine="b")

        demotions = {"demoted": ["write"], "kept": ["read", "attach"]}
        write_access(access, **{name: callers[name] | {"rights": rights} for name, rights in demotions.items()})
        daemon.process.send_signal(signal.SIGHUP)
        with refused("UNAUTHENTICATED", "does not know this token"):
            list(lost.stream)
        with refused("PERMISSION_DENIED", "Watch needs the right `read`"):
            list(watch)
        rank.answer(report=GOOD)
        assert running.result().report.verdict == PASS
        assert kept.states("a") == ["DISCONNECTED"]
    assert "secret-" not in daemon.log()


@pytest.mark.slow
def test_mutual_tls_gives_each_certificate_its_rights(tmp_path):
    authority = Authority(tmp_path)
    (tmp_path / "other").mkdir()
    cert, key = authority.issue("127.0.0.1")
    access = write_access(tmp_path / "access.toml", ci={"certificate": "ci.example", "rights": ["read"]})

    def connect(issued=None):
        chain, private = (path.read_bytes() for path in issued) if issued else (None, None)
        return Api(daemon.address, credentials=grpc.ssl_channel_credentials(authority.ca.read_bytes(), private, chain))

    tls = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.ca]
    with Daemon(tmp_path, *tls, "--access", access) as daemon:
        with connect(authority.issue("ci.example")) as api:
            api.ListEngines()
            with refused("PERMISSION_DENIED", "caller ci has: read"):
                api.ResetTensors(engine="policy")
        with connect(authority.issue("stranger.example")) as api, refused("UNAUTHENTICATED"):
            api.ListEngines()
        for api in (connect(), connect(Authority(tmp_path / "other").issue("ci.example")), Api(daemon.address)):
            with api, refused("UNAVAILABLE"):
                api.ListEngines(wait_for_ready=False)

    mismatched = ["--tls-cert", cert, "--tls-key", tmp_path / "ci.example.key"]
    assert "not a PEM certificate and its" in serve(*mismatched, "--state-dir", tmp_path, "--listen", "127.0.0.1:0")


@pytest.mark.slow
def test_agent_attaches_over_tls_with_a_token(tmp_path, start_ranks):
    authority, token = Authority(tmp_path), TOKENS["attach"]
    cert, key = authority.issue("127.0.0.1")
    access = write_access(tmp_path / "access.toml", all={"token": token, "rights": list(Right)})
    credentials = grpc.ssl_channel_credentials(authority.ca.read_bytes())
    with Daemon(tmp_path, "--tls-cert", cert, "--tls-key", key, "--access", access) as daemon:
        start_ranks(daemon.address, "policy", env={"WEIGHBRIDGE_TLS_CA": str(authority.ca), "WEIGHBRIDGE_TOKEN": token})
        with Api(daemon.address, token, credentials) as api:
            assert api.Snapshot(engine="policy").ranks == 1
        with Api(daemon.address, None, credentials) as api, refused("UNAUTHENTICATED"):
            api.ListEngines()


@pytest.mark.slow
def test_unix_socket_serves_survives_kill_9_and_is_not_stolen(tmp_path, start_ranks):
    # A socket's path must be short, and tmp_path need not be.
    with tempfile.TemporaryDirectory() as short, Daemon(tmp_path, "--listen", f"unix:{short}/s") as daemon:
        start_ranks(daemon.address, "policy")
        assert "in use" in serve("--listen", daemon.address, "--state-dir", tmp_path / "second")
        daemon.kill()
        daemon.start()
        with Api(daemon.address) as api:
            api.wait_for("policy", "READY")


@pytest.mark.slow
def test_serve_refuses_an_unguarded_address_before_it_touches_anything(tmp_path):
    assert "--insecure" in serve("--listen", "0.0.0.0:0", "--state-dir", tmp_path / "state")
    assert not (tmp_path / "state").exists()


FILE = Path("unread")
TLS = {"tls_cert": FILE, "tls_key": FILE}


@pytest.mark.parametrize("address", ELSEWHERE)
def test_other_addresses_need_tls_and_callers_or_insecure(address):
    listen = (Address.parse("127.0.0.1:0"), Address.parse(address))
    for too_little in ({}, TLS, {"access_file": FILE}, {"public_metrics": True}):
        with pytest.raises(SetupError, match="other hosts can reach"):
            Config(listen=listen, **too_little)
    for enough in (TLS | {"access_file": FILE}, TLS | {"tls_client_ca": FILE}, {"insecure": True}):
        Config(listen=listen, **enough)
    with pytest.raises(SetupError, match="--public-metrics"):
        Config(listen=listen[:1], metrics=listen[1])


@pytest.mark.parametrize("address", ["127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "localhost:1", "unix:/run/w.sock"])
def test_local_addresses_need_nothing(address):
    assert str(Config(listen=(Address.parse(address),)).listen[0]) == address


@pytest.mark.parametrize("address", ["", "7420", ":7420", "::1:7420", "host", "host:x", "host:65536", "unix:", "[a]:1"])
def test_malformed_address_is_refused(address):
    with pytest.raises(SetupError, match="cannot read the address"):
        Address.parse(address)


@pytest.mark.parametrize(
    "text, words",
    [
        ("secret-token-on-its-own", "is not TOML"),
        ("", r"\[callers.NAME\]"),
        ('callers = "secret-0123456789abcdef"', r"\[callers.NAME\]"),
        ('[callers]\nci = "secret-0123456789abcdef"', "exactly one of"),
        ('[callers.ci]\ntoken = "secret-0123456789abcdef"', "must have `rights`"),
        ('[callers.ci]\ntoken = "secret-short"\nrights = []', "at least 16"),
        ('[callers.ci]\ntoken = "secret-0123456789abcdef"\nrights = ["admin"]', "list of rights"),
        ('[callers.ci]\ntoken = "secret-0123456789abcdef"\nrights = "read"', "list of rights"),
        ('[callers.ci]\ntoken_sha256 = "secret-0123456789abcdef"\nrights = []', "64 hexadecimal"),
        ("".join(f'[callers.{n}]\ntoken = "secret-0123456789abcdef"\nrights = []\n' for n in "ab"), "same credential"),
    ],
)
def test_bad_access_file_is_refused_without_quoting_a_token(tmp_path, text, words):
    (tmp_path / "access.toml").write_text(text)
    with pytest.raises(SetupError, match=words) as caught:
        Access.load(tmp_path / "access.toml")
    assert "secret-" not in str(caught.value)


def test_access_file_from_a_windows_editor_loads(tmp_path):
    text = f'\ufeff[callers.ci]\r\ntoken = "{TOKENS["read"]}"\r\nrights = ["read"]\r\n'
    (tmp_path / "access.toml").write_bytes(text.encode())
    assert Access.load(tmp_path / "access.toml").identify(f"bearer {TOKENS['read']}").name == "ci"
