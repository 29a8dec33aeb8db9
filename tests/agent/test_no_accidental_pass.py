"""Ways in which a check could pass, or fail, for a reason that is not the weights."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save

from tests.support.daemon import Daemon
from tests.support.toy_engine import toy_model
from tests.support.watching import Watcher
from weighbridge.checker import WeightChecker
from weighbridge.checker.verify import SurveyPlan, judge_replicas, resolve_checkpoint, survey
from weighbridge.checker.verify.reference import freshness
from weighbridge.cli.checking.reports import headline, report_text
from weighbridge.client import FailedPrecondition, Inconclusive, ReloadCheck
from weighbridge.trainer import manifest_of

pytestmark = pytest.mark.slow

DROPPED = "layers.1.weight"


@pytest.fixture(scope="module")
def in_memory(tmp_path_factory):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, in_memory):
    allowed = ["--allow-path", str(tmp_path_factory.getbasetemp()), "--allow-path", str(in_memory)]
    with Daemon(tmp_path_factory.mktemp("daemon"), *allowed) as daemon:
        yield daemon


def all_but_one():
    return {name: tensor for name, tensor in toy_model().state_dict().items() if name != DROPPED}


def file_bytes(seed):
    return np.frombuffer(save(toy_model(seed).state_dict()), np.uint8)


def poisoned_checker():
    checker = WeightChecker(toy_model())
    checker.snapshot()
    checker.reset_tensors()
    return checker


def test_poison_that_is_skipped_or_unmapped_is_no_pass(serve, client, name):
    model = toy_model()
    agent = serve(model, allow_reset=True)
    client.snapshot(name, values=True)
    client.reset_tensors(name)
    with agent.updating():
        model.load_state_dict(all_but_one(), strict=False)

    whole, sent = manifest_of(toy_model()), manifest_of(all_but_one())
    for report in (
        client.verify(name, manifest=whole, skip=[DROPPED]),
        client.verify(name, manifest=sent, allow_unmapped=True),
        WeightChecker(model).verify(whole, skip=[DROPPED]),
        WeightChecker(model).verify(sent, allow_unmapped=True),
    ):
        assert report.verdict == "INCONCLUSIVE"
        assert f"{DROPPED} holds poison" in report.inconclusive_reasons[0]

    with agent.updating():
        model.load_state_dict(toy_model().state_dict())
    assert client.verify(name, manifest=whole).ok
    assert not client.describe_engine(name).engine.poisoned


def test_poisoned_replicas_neither_pass_nor_outvote_healthy_ones():
    checkers = {name: poisoned_checker() for name in "abc"} | {name: WeightChecker(toy_model()) for name in "de"}
    reports = judge_replicas({name: {0: survey(checker, SurveyPlan.make(None))} for name, checker in checkers.items()})
    assert [report.verdict for report in reports.values()] == ["FAIL"] * 3 + ["PASS"] * 2
    assert {finding.cause for finding in reports["a"].findings} == {"never_written"}


def test_first_line_says_what_went_unchecked_and_the_advice_says_what_would_check_it(serve, client, name):
    serve(toy_model())
    sent = manifest_of(all_but_one())
    report = client.verify(name, manifest=sent, allow_unmapped=True)
    local = WeightChecker(toy_model()).verify(sent, allow_unmapped=True)
    for text in (str(local), str(report), report_text(report.message), headline(report.message)):
        assert "not checked: 1 tensor, 8.0 KiB (8.0 KiB unmapped)" in text.splitlines()[0]

    skipped = client.verify(name, manifest=manifest_of(toy_model()), skip=[DROPPED])
    assert "50.7% of the reference" in str(skipped).splitlines()[0]  # 8,448 of 16,640 bytes
    assert "not checked" not in str(client.verify(name, manifest=manifest_of(toy_model())))

    (reason,) = client.verify(name, manifest=sent).inconclusive_reasons
    assert "To check them, use a reference that has them" in reason
    assert "allow" not in reason


@pytest.mark.parametrize("between", ["compare", "restore", "snapshot"])
def test_request_id_of_a_finished_test_is_refused(serve, client, name, between):
    model = toy_model()
    agent = serve(model, allow_reset=True)
    client.snapshot(name, values=True)
    client.reset_tensors(name, request_id="job")
    with agent.updating():
        model.load_state_dict(toy_model().state_dict())
    getattr(client, between)(name)
    with pytest.raises(FailedPrecondition, match="was not reset: request id job belongs to an earlier reset"):
        client.reset_tensors(name, request_id="job")


@pytest.mark.parametrize("restored", ["the check's", "another"])
def test_reload_check_is_inconclusive_if_a_restore_did_the_reloads_work(serve, client, name, restored):
    serve(toy_model(), allow_reset=True)
    client.snapshot(name, "another", values=True)
    with pytest.raises(Inconclusive, match="proves no reload"), ReloadCheck(client, name) as check:
        client.restore(name, restored if restored == "another" else check.snapshot_name)
    assert check.restored


def test_compare_by_hand_knows_who_wrote_after_its_reset(serve, client, name):
    model = toy_model()
    serve(model, allow_reset=True)
    for snapshot in ("mine", "theirs"):
        client.snapshot(name, snapshot, values=True)
    assert client.compare(name, "mine", after_reset="never").verdict == "INCONCLUSIVE"

    client.reset_tensors(name, "mine")
    client.restore(name, "theirs")
    assert "a restore of snapshot theirs" in client.compare(name, "mine").inconclusive_reasons[0]
    client.restore(name, "mine")
    undone = client.compare(name, "mine")
    assert undone.ok
    assert "says nothing about a reload" in undone.notes[0]

    client.reset_tensors(name, "mine", request_id="again")
    model.load_state_dict(toy_model().state_dict())
    assert client.compare(name, "mine", after_reset="again").ok
    client.restore(name, "theirs")
    assert client.compare(name, "mine").ok


@pytest.mark.parametrize("place", ["tmp_path", "in_memory"])
def test_checkpoint_patched_through_a_kept_mapping_is_read_again(serve, client, name, request, place):
    serve(toy_model())
    file = request.getfixturevalue(place) / "model.safetensors"
    file.write_bytes(file_bytes(0).tobytes())
    mapping = np.memmap(file, np.uint8, "r+")
    mapping[:] = file_bytes(0)
    time.sleep(freshness.SETTLED_SECONDS + 0.1)  # So that the daemon keeps the manifest, where it ever does.
    assert client.verify(name, checkpoint=file).ok
    # In a large file the sample would miss one byte, so wherever a manifest is kept, the stamp must tell.
    stamp, kept = resolve_checkpoint(file).stamp, freshness.stamp_will_tell(resolve_checkpoint(file))
    mapping[-1] ^= 1
    assert not kept or resolve_checkpoint(file).stamp != stamp
    assert client.verify(name, checkpoint=file).verdict == "FAIL"


@pytest.mark.parametrize("how", ["mapping", "older copy", "link to an older folder"])
def test_watch_raises_no_alarm_when_the_checkpoint_changed_after_the_load(serve, client, name, in_memory, how):
    old, new, link = (in_memory / f"{name}-{word}" for word in ("old", "new", "latest"))
    for seed, folder in enumerate((old, new)):
        folder.mkdir()
        (folder / "model.safetensors").write_bytes(file_bytes(seed).tobytes())
    link.symlink_to(old)
    mapping = np.memmap(old / "model.safetensors", np.uint8, "r+")
    mapping[:] = file_bytes(0)
    serve(toy_model(), checkpoint=link)

    if how == "mapping":
        mapping[:] = file_bytes(1)
    elif how == "older copy":
        shutil.copy2(new / "model.safetensors", old / "model.safetensors")
    else:
        link.unlink()
        link.symlink_to(new)
    with Watcher(client, name) as watch:
        assert "written after the engine loaded them" in watch.until("START", "INCONCLUSIVE").inconclusive_reasons[0]
    assert not watch.alarms
    report = client.verify(name, checkpoint=link)
    assert report.verdict == "FAIL"
    assert "the checkpoint's files have changed since the engine loaded them" in report.notes
