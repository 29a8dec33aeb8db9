"""Exit statuses and output, against a daemon that says what each test needs it to."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from google.protobuf import json_format

from tests.client.scripted import Refuse, compared
from weighbridge.cli.checking import checks
from weighbridge.cli.main import build_app
from weighbridge.v1 import checker_pb2 as pb
from weighbridge.v1 import report_pb2

WEIGHBRIDGE = [sys.executable, "-m", "weighbridge.cli"]
NASTY = '\x1b[2J[bold]</x>&"\u202e\r\nPASS\x00\ufffe\x9b'
SHOWN = '\\x1b[2J[bold]</x>&"\\u202e\\r\\nPASS\\x00\\ufffe\\x9b'


def failed(**fields):
    finding = report_pb2.Finding(tensor="lm_head.weight", cause="zeroed", severity="SEVERITY_ERROR", detail="all zero")
    group = report_pb2.FindingGroup(summary="lm_head.weight: zeroed", severity="SEVERITY_ERROR", count=1)
    return compared("FAIL", **{"findings": [finding], "groups": [group], "finding_count": 1, **fields})


def refused(code, engine="policy", engine_count=1, message="no"):
    return pb.RunResponse(engine=engine, engine_count=engine_count, error=pb.CommandError(code=code, message=message))


@pytest.mark.parametrize(
    ("events", "status"),
    [
        ([compared("PASS")], 0),
        ([failed()], 1),
        ([compared("INCONCLUSIVE")], 3),
        ([compared("UNSPECIFIED")], 3),
        ([compared(9)], 3),
        ([pb.RunResponse(engine="policy", compare={})], 3),
        ([pb.RunResponse(engine="policy", snapshot={})], 3),
        ([pb.RunResponse(engine="policy", progress={"stage": "waiting"})], 3),
        ([], 3),
        ([refused("NOT_FOUND")], 2),
        ([refused("UNAVAILABLE")], 3),
        ([Refuse("PERMISSION_DENIED")], 2),
        ([Refuse("INTERNAL")], 3),
        ([Refuse("UNIMPLEMENTED")], 3),
    ],
)
def test_only_an_explicit_pass_exits_with_0(cli, fake, events, status):
    fake.script("Run", events)
    ran = cli("compare", "policy", "--junit", "out.xml")
    assert ran.status == status
    assert "Traceback" not in ran.err and "internal error" not in ran.err
    suite = ElementTree.parse("out.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["1", f"{status == 1:d}", f"{status > 1:d}"]


@pytest.mark.parametrize(
    ("second", "status"),
    [
        ([compared("PASS", "b", 2)], 0),
        ([failed(engine="b", engine_count=2)], 1),
        ([compared("INCONCLUSIVE", "b", 2)], 3),
        ([refused("NOT_FOUND", "b", 2)], 2),
        ([compared("PASS", "a", 2)], 3),
        ([Refuse("UNAVAILABLE")], 3),
        ([], 3),
    ],
)
def test_a_fleet_passes_only_if_every_engine_does(cli, fake, second, status):
    fake.script("Run", [compared("PASS", "a", 2), *second])
    assert cli("compare", "-l", "pool=x").status == status
    ran = cli("compare", "-l", "pool=x", "--json")
    assert ran.status == status
    assert len(ran.json_lines) == 2 and ran.json_lines[0]["compare"]["report"]["verdict"] == "VERDICT_PASS"


def test_a_fail_survives_a_stream_that_breaks(cli, fake):
    fake.script("Run", [failed(engine="a", engine_count=3), Refuse("UNAVAILABLE", "stopping")])
    ran = cli("compare", "-l", "pool=x")
    assert ran.status == 1
    assert "lm_head.weight" in ran.out and "no result from 2 of 3 engines: stopping" in ran.err


@pytest.mark.parametrize("crash", [KeyError("boom"), EOFError(), BrokenPipeError(), SystemExit(1), SystemExit("no")])
def test_a_crash_is_never_taken_for_a_verdict(cli, fake, monkeypatch, crash):
    def run_command(*_):
        raise crash

    monkeypatch.setattr(checks, "run_command", run_command)
    ran = cli("compare", "policy", "--junit", "out.xml")
    assert ran.status == 3 and "Traceback" not in ran.err
    assert ElementTree.parse("out.xml").getroot().get("errors") == "1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Usage"),
        (["nonsense"], "No such command"),
        (["compare"], "name an engine"),
        (["reset", "-l", ""], "name an engine"),
        (["reset", ""], "name an engine"),
        (["reset", "a", "-l", "b=c"], "not both"),
        (["compare", "\udcff"], "not valid UTF-8"),
        (["compare", "a", "--timeout", "soon"], "--timeout"),
        (["compare", "a", "--timeout", "-1"], "positive"),
        (["compare", "a", "--address", "nowhere"], "HOST:PORT"),
        (["compare", "a", "--token-file", "absent"], "absent: No such file"),
        (["compare", "a", "--junit", "."], "is a folder"),
        (["verify", "a"], "exactly one of"),
        (["verify", "a", "--replicas", "--checkpoint", "c"], "exactly one of"),
        (["verify", "a", "--weight-version", ""], "cannot be empty"),
        (["verify", "a", "b", "--published"], "several engines"),
        (["verify", "a", "--manifest", "."], "use --checkpoint"),
        (["verify", "a", "--manifest", "absent"], "absent: No such file"),
        (["verify", "a", "--checkpoint", "./absent"], "no file or folder ./absent"),
        (["verify", "--replicas"], "name an engine"),
        (["check", "a"], "COMMAND"),
        (["check", "a", "--", "no-such-program"], "no such executable"),
        (["check", "a", "--", "curl -H secret"], "sh -c"),
        (["check", "a", "--command-timeout", "0", "--", "true"], "positive"),
        (["manifest", "c"], "-o FILE"),
        (["manifest", "c", "-o", "m", "--replace"], "go with --publish"),
        (["watch", "a", "--budget-ms", "nan"], "positive"),
        (["history", "--kind", "other"], "other"),
        (["history", "a", "--id", "3"], "one record"),
        (["history", "--id", "9" * 30], "--id"),
    ],
)
def test_bad_usage_exits_with_2_and_sends_nothing(cli, fake, arguments, cause):
    ran = cli(*arguments)
    assert (ran.status, fake.seen) == (2, [])
    assert cause in ran.err + ran.out and "secret" not in ran.err


def test_options_reach_the_request(cli, fake):
    Path("token").write_text("from-a-file\n")
    cli(
        "snapshot",
        "e",
        "--name",
        "s",
        "--on-disk",
        "--skip",
        "a",
        "--skip",
        "b",
        "--token-file",
        "token",
        "--timeout",
        50,
    )
    cli("reset", "-l", "a=b", "--no-undo", "--request-id", "r")
    cli("compare", "e", "--allow-quant-error", "--expect-changed", "head", "--skip", "a")
    cli("verify", "e", "--weight-version", "7", "--run", "r", "--allow-unmapped", "--skip", "a")
    cli("verify", "e", "--published")
    cli("watch", "e", "--run", "r", "--budget-ms", "2", "--allow-unmapped", "--count", 1)
    assert [seen.request for seen in fake.seen] == [
        pb.RunRequest(snapshot={"engine": "e", "snapshot": "s", "keep_values": "KEEP_VALUES_DISK", "skip": ["a", "b"]}),
        pb.RunRequest(selector="a=b", reset_tensors={"snapshot": "default", "no_undo": True, "request_id": "r"}),
        pb.RunRequest(
            compare={
                "engine": "e",
                "snapshot": "default",
                "allow_quant_error": True,
                "expect_changed": ["head"],
                "skip": ["a"],
            }
        ),
        pb.RunRequest(
            verify={
                "engine": "e",
                "published": {"run": "r", "weight_version": "7"},
                "allow_unmapped": True,
                "skip": ["a"],
            }
        ),
        pb.RunRequest(verify={"engine": "e", "published": {}}),
        pb.WatchRequest(engine="e", run="r", budget_ms=2, allow_unmapped=True),
    ]
    assert fake.seen[0].metadata["authorization"] == "Bearer from-a-file"
    assert 20 < fake.seen[0].seconds_left < 55


def test_connection_options_may_come_before_the_command(cli, scripted):
    assert cli("--address", scripted.address, "--timeout=50", "engines").status == 0
    assert scripted.seen[0].seconds_left < 55


def test_json_is_the_response_message_with_numbers_and_zeros(cli, fake):
    event = failed(bytes_checked=2**40, ranks=[{"bytes_checked": 5}], time={"seconds": 86400})
    fake.script("Run", [event])
    ran = cli("compare", "policy", "--json")
    assert json_format.Parse(ran.out, pb.CompareResponse()) == event.compare
    fields = ran.json["report"]
    assert (fields["bytes_checked"], fields["reference_bytes"], fields["notes"]) == (2**40, 0, [])
    assert (fields["ranks"][0]["rank"], fields["ranks"][0]["bytes_checked"]) == (0, 5)
    assert fields["time"] == "1970-01-02T00:00:00Z" and "rank" not in fields["findings"][0]


def test_names_stay_plain_text_in_every_view(cli, fake):
    finding = {"tensor": NASTY, "cause": NASTY, "detail": NASTY, "model": NASTY, "other": NASTY, "parts": [NASTY]}
    event = failed(engine=NASTY, reference=NASTY, findings=[finding], groups=[{"summary": NASTY}], notes=[NASTY])
    engine = pb.Engine(name="e", model=NASTY, labels={NASTY: NASTY}, problem=NASTY, ranks=[{"host": NASTY}])
    fake.script("Run", [event], [refused("NOT_FOUND", message=NASTY.replace("\n", ""))])
    fake.script("Watch", [pb.WatchResponse(report=event.compare.report)])
    fake.script("ListEngines", pb.ListEnginesResponse(engines=[engine]))
    fake.script("ListHistory", pb.ListHistoryResponse(records=[{"id": 1, "summary": NASTY, "engine": NASTY}]))
    views = [
        ["compare", "e", "--junit", "out.xml"],
        ["compare", "e"],
        ["engines"],
        ["engines", "e"],
        ["history", "-n", 1],
        ["watch", "e", "--count", 1],
    ]
    for view in views:
        ran = cli(*view)
        assert "\\x1b[2J[bold]</x>" in ran.out + ran.err
        assert all(text.isprintable() and not text.startswith("PASS") for text in (ran.out + ran.err).split("\n"))
    case = ElementTree.parse("out.xml").find("testsuite/testcase")
    assert case.get("name") == case.find("failure").get("message") == SHOWN


def test_ten_thousand_findings_fit_on_a_screen(cli, fake):
    findings = [{"tensor": f"layers.{n}.w", "cause": "never_written", "severity": "SEVERITY_ERROR"} for n in range(500)]
    groups = [{"summary": f"layers 0-60, w{n}: never written", "severity": "SEVERITY_ERROR"} for n in range(100)]
    fake.script("Run", [failed(findings=findings, groups=groups, finding_count=10_000)])
    out = cli("compare", "policy").out
    assert len(out.splitlines()) < 30 and "layers 0-60, w0: never written" in out and "10,000 findings" in out
    assert "layers.499.w" in cli("compare", "policy", "--verbose").out


def test_coverage_is_never_rounded_up_to_100_percent(cli, fake):
    fake.script("Run", [compared("INCONCLUSIVE", reference_bytes=10**9, reference_bytes_covered=10**9 - 1)])
    assert "99.9% of the reference" in cli("compare", "policy").out


def test_history_pages_until_it_has_enough(cli, fake):
    pages = [[9, 8], [7], []]
    fake.script("ListHistory", *(pb.ListHistoryResponse(records=[{"id": n} for n in page]) for page in pages))
    assert [record["id"] for record in cli("history", "--limit", 5, "--json").json["records"]] == [9, 8, 7]
    assert [(request.limit, request.before_id) for request in fake.requests("ListHistory")] == [(5, 0), (3, 8), (2, 7)]


def test_an_earlier_pass_is_gone_from_the_junit_file_before_the_work_starts(cli, fake, monkeypatch):
    fake.script("Run", [compared("PASS")])
    cli("compare", "policy", "--junit", "new/folder/out.xml")
    during = []
    monkeypatch.setattr(checks, "run_command", lambda *_: during.append(ElementTree.parse("new/folder/out.xml")) or [])
    assert cli("compare", "policy", "--junit", "new/folder/out.xml").status == 3
    assert during[0].getroot().get("errors") == "1"
    assert ElementTree.parse("new/folder/out.xml").getroot().get("errors") == "1"


@pytest.mark.parametrize(("event", "status"), [(compared("PASS"), 2), (failed(), 1)])
def test_a_full_disk_loses_neither_the_report_nor_a_fail(cli, fake, monkeypatch, tmp_path, event, status):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fake.script("Run", [event])
    ran = cli("compare", "policy", "--junit", "/dev/full")
    (rescued,) = tmp_path.glob("weighbridge-*")
    assert ran.status == status and "policy" in ran.out
    assert "No space left" in ran.err and str(rescued) in ran.err
    assert ElementTree.parse(rescued).getroot().get("tests") == "1"


def test_every_command_has_help_that_fits_80_columns(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in cli("--help").out.partition("Commands:")[2]
    for command in build_app().registered_commands:
        ran = cli(command.name or command.callback.__name__, "--help")
        assert ran.status == 0 and max(map(len, ran.out.splitlines())) <= 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], {"grpc", "google.protobuf", "rich.console"}), (["compare", "policy"], set())],
)
def test_client_commands_import_nothing_heavy(fake, arguments, unwanted):
    fake.script("Run", [failed()])
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", *WEIGHBRIDGE[1:], *arguments], capture_output=True, text=True
    )
    imported = {text.rpartition("|")[2].strip() for text in ran.stderr.splitlines()}
    assert ran.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "numba", "transformers", "huggingface_hub", *unwanted}


@pytest.mark.slow
@pytest.mark.parametrize(("event", "status"), [(compared("PASS"), 0), (compared("INCONCLUSIVE"), 3)])
def test_a_closed_pipe_does_not_change_the_verdict(fake, event, status):
    fake.script("Run", [event])
    reader, writer = os.pipe()
    os.close(reader)
    ran = subprocess.run([*WEIGHBRIDGE, "compare", "policy"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (status, b"")


@pytest.mark.slow
def test_json_that_could_not_be_written_is_no_success(fake):
    fake.script("Run", [compared("PASS")])
    with Path("/dev/full").open("w") as full:
        ran = subprocess.run([*WEIGHBRIDGE, "compare", "policy", "--json"], stdout=full, stderr=subprocess.PIPE)
    assert ran.returncode == 2 and b"No space left" in ran.stderr


@pytest.mark.slow
def test_a_terminal_gets_colour_and_wrapping_and_a_pipe_gets_neither(fake):
    labels = {f"label{n}": "some-value" for n in range(6)}
    engines = [pb.Engine(name="policy", model="org/" + "m" * 30, labels=labels, poisoned=True, world_size=1)]
    fake.script("ListEngines", pb.ListEnginesResponse(engines=engines))
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {
        "COLUMNS": "80",
        "TERM": "xterm",
    }
    piped = subprocess.run([*WEIGHBRIDGE, "engines"], capture_output=True, text=True, env=environment).stdout
    ours, theirs = pty.openpty()
    subprocess.run([*WEIGHBRIDGE, "engines"], stdout=theirs, env=environment, check=True)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert len(piped.splitlines()) == 2 and "\x1b" not in piped
    assert "\x1b[1;31mPOISONED" in shown
    text = re.sub(r"\x1b\[[\d;]*m", "", shown)
    assert max(map(len, text.splitlines())) <= 80 and sorted(text.split()) == sorted(piped.split())
