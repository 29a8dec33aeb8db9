"""Verify, PublishManifest and VerifyReplicas, with real agents."""

from contextlib import suppress

import numpy as np
import psutil
import pytest
from safetensors.numpy import save

from tests.server.checkpoints import manifest_of, update, write_checkpoint
from tests.server.helpers import FAIL, INCONCLUSIVE, PASS, SHORT, Api, eventually, reasons, refused
from tests.server.scripted import ScriptedRank
from tests.support.daemon import Daemon
from weighbridge.checker.verify import Manifest, manifest_of_checkpoint
from weighbridge.checker.verify.reference.catalogue import Catalogue
from weighbridge.server.limits import MAX_MANIFEST_TENSORS

pytestmark = pytest.mark.slow


def test_verify_follows_the_checkpoints_files_and_names_the_wrong_rank(api, name, pair, allowed):
    checkpoint = write_checkpoint(pair[0], allowed / name, seed=0)
    report = api.Verify(engine=name, checkpoint=checkpoint).report
    assert (report.verdict, report.reference) == (PASS, f"checkpoint {checkpoint}")
    assert report.reference_bytes_covered == report.reference_bytes > 0

    pair[1].run("flip()")
    report = api.Verify(engine=name, checkpoint=checkpoint).report
    assert [(found.tensor, found.rank) for found in report.findings] == [("layers.1.weight", 1)]
    assert [rank.verdict for rank in report.ranks] == [PASS, FAIL]
    assert 0 < report.findings[0].share < 0.01 and 0 < report.findings[0].relative_error < 0.01
    assert report.findings[0].advice
    assert api.Verify(engine=name, checkpoint=checkpoint, skip=["layers.1.weight"]).report.verdict == PASS

    # The same path and size, and other weights: the daemon must not answer from its cache.
    pair[1].run("flip()")
    write_checkpoint(pair[0], allowed / name, seed=1)
    assert api.Verify(engine=name, checkpoint=checkpoint).report.verdict == FAIL

    shard = allowed / name / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with refused("INVALID_ARGUMENT", str(shard)):
        api.Verify(engine=name, checkpoint=checkpoint)


def test_stuck_worker_makes_a_verify_inconclusive_in_time_and_stalls_no_compare(daemon, api, name, pair, tmp_path):
    manifest = manifest_of(pair[0], tmp_path, seed=0)
    api.Snapshot(engine=name)
    assert api.Verify(engine=name, manifest=manifest).report.verdict == PASS
    workers = psutil.Process(daemon.pid).children()
    for worker in workers:
        worker.suspend()
    try:
        # With the same options, the first verdict would serve again.
        call = api.later.Verify(engine=name, manifest=manifest, allow_unmapped=True, timeout=2 * SHORT)
        assert api.compare(name).verdict == PASS
        report = call.result().report
    finally:
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.resume()
    assert (report.verdict, "before the deadline" in reasons(report)) == (INCONCLUSIVE, True)
    assert api.Verify(engine=name, manifest=manifest).report.verdict == PASS


def test_silent_rank_ends_a_pass_and_hides_no_failure(api, name, pair, tmp_path):
    manifest = manifest_of(pair[0], tmp_path, seed=0)
    assert api.Verify(engine=name, manifest=manifest).report.verdict == PASS
    pair[1].kill()
    api.wait_for(name, "READY", "DISCONNECTED")
    report = api.Verify(engine=name, manifest=manifest, timeout=2 * SHORT).report
    assert (report.verdict, report.inconclusive_reasons[0]) == (INCONCLUSIVE, "rank 1: disconnected")
    pair[0].run("flip()")
    assert api.Verify(engine=name, manifest=manifest, timeout=2 * SHORT).report.verdict == FAIL


def test_engine_that_claims_a_version_and_holds_an_earlier_one_is_stale(api, name, pair, tmp_path):
    for version in (1, 2, 3):
        key = {"run": name, "weight_version": str(version)}
        assert api.PublishManifest(key=key, manifest=manifest_of(pair[0], tmp_path, version)).tensors == 4
    update(pair, "2", seed=2)
    report = api.Verify(engine=name, published={"run": name}).report
    assert (report.verdict, report.weight_version) == (PASS, "2")

    update(pair, "3", seed=1)
    report = api.Verify(engine=name, published={"run": name}).report
    assert report.verdict == FAIL
    assert {(found.cause, found.other) for found in report.findings} == {("stale", "1")}
    assert api.Verify(engine=name, published={"run": name, "weight_version": "1"}).report.verdict == PASS

    update(pair[:1], "4", seed=4)
    report = api.Verify(engine=name, published={"run": name}, timeout=SHORT).report
    assert report.verdict == INCONCLUSIVE
    assert "not at the same update" in reasons(report)


def test_published_manifest_is_replaced_only_on_request_and_survives_kill_9(tmp_path, start_ranks):
    with Daemon(tmp_path) as daemon, Api(daemon.address) as api:
        (rank,) = start_ranks(daemon.address, "policy")
        wrong, right = (manifest_of(rank, tmp_path, seed) for seed in (1, 0))
        key = {"weight_version": "1"}
        for _ in range(2):
            api.PublishManifest(key=key, manifest=wrong)
        with refused("ALREADY_EXISTS", "replace"):
            api.PublishManifest(key=key, manifest=right)
        with refused("INVALID_ARGUMENT", "manifest"):
            api.PublishManifest(key=key, manifest=right[:-1], replace=True)
        with refused("INVALID_ARGUMENT", "weight version is empty"):
            api.PublishManifest(manifest=right)
        api.PublishManifest(key=key, manifest=right, replace=True)

        workers = psutil.Process(daemon.pid).children()
        assert workers
        daemon.kill()
        eventually(lambda: not any(map(is_running, workers)))
        daemon.start()
        latest, _ = api.ListHistory(kind="manifest").records
        assert api.ListHistory(id=latest.id, document_of_rank=0).records[0].document == right
        assert api.Verify(engine="policy", published=key).report.verdict == PASS

        # Neither a worker's death nor what the workers import reaches the daemon's own process.
        for worker in psutil.Process(daemon.pid).children():
            worker.kill()
            eventually(lambda worker=worker: not worker.is_running())
        assert api.Verify(engine="policy", published=key).report.verdict == PASS
        libraries = [region.path for region in psutil.Process(daemon.pid).memory_maps()]
        assert not [path for path in libraries if "/torch/" in path or "/numba/" in path]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_paths_outside_the_allowed_folders_are_refused_however_they_are_reached(api, name, allowed, tmp_path):
    secret = tmp_path / "model.safetensors"
    secret.write_bytes(b"secret")
    folder = allowed / name
    for layout in ("linked-file", "linked-index", "linked-subfolder"):
        (folder / layout).mkdir(parents=True)
    (folder / "linked-folder").symlink_to(tmp_path)
    (folder / "linked-file/model.safetensors").symlink_to(secret)
    (folder / "linked-index/model.safetensors.index.json").symlink_to(secret)
    (folder / "linked-subfolder/sub").symlink_to(tmp_path)
    (folder / "linked-subfolder/model.safetensors.index.json").write_text(
        '{"weight_map": {"w": "sub/model.safetensors"}}'
    )
    outside = [tmp_path, tmp_path / "absent", f"{allowed}/../{tmp_path.name}", f"{allowed}-sibling", *folder.iterdir()]
    with ScriptedRank(api, name):
        for path in outside:
            with refused("PERMISSION_DENIED", "--allow-path"):
                api.Verify(engine=name, checkpoint=str(path))
        with refused("NOT_FOUND", "absent"):
            api.Verify(engine=name, checkpoint=str(folder / "absent"))


def test_manifest_of_too_many_tensors_is_refused(api, name, tmp_path):
    (tmp_path / "one.safetensors").write_bytes(save({"w": np.ones(1, np.uint8)}))
    entry = manifest_of_checkpoint(tmp_path).entry("w")
    names = [f"w{number}" for number in range(MAX_MANIFEST_TENSORS + 1)]
    numbers = (np.tile(each.ravel(), len(names)) for each in (entry.sums, entry.marks))
    document = Manifest(Catalogue(names, [entry.spec] * len(names)), *numbers).to_document()
    with refused("RESOURCE_EXHAUSTED", "too many tensors"):
        api.PublishManifest(key={"run": name, "weight_version": "1"}, manifest=document)


def test_pickled_checkpoint_is_never_loaded(api, name, allowed, tmp_path):
    (allowed / name).mkdir()
    bomb = allowed / name / "pytorch_model.bin"
    bomb.write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    with ScriptedRank(api, name):
        for reference in ({"checkpoint": str(bomb)}, {"checkpoint": str(bomb.parent)}, {"manifest": bomb.read_bytes()}):
            with refused("INVALID_ARGUMENT"):
                api.Verify(engine=name, **reference)
    assert not (tmp_path / "ran").exists()


def test_replicas_name_the_odd_one_out_and_a_silent_one_is_no_pass(daemon, api, name, start_ranks):
    names = [f"{name}-{suffix}" for suffix in "abc"]
    engines = [start_ranks(daemon.address, each, labels={"test": name}) for each in names]
    assert api.VerifyReplicas(selector=f"test={name}").verdict == PASS

    engines[1][0].run("flip()")
    response = api.VerifyReplicas(engines=names)
    assert (response.verdict, list(response.odd_ones_out)) == (FAIL, [names[1]])
    assert [(report.engine, report.verdict) for report in response.reports] == list(
        zip(names, [PASS, FAIL, PASS], strict=True)
    )
    assert list(api.VerifyReplicas(engines=names[:2]).odd_ones_out) == names[:2]

    engines[1][0].run("agent.sleep()")
    response = api.VerifyReplicas(engines=names)
    assert (response.verdict, response.reports[1].verdict) == (INCONCLUSIVE, INCONCLUSIVE)
    assert {report.verdict for report in api.VerifyReplicas(engines=names[:2]).reports} == {INCONCLUSIVE}


def test_run_streams_the_progress_of_replicas_and_then_one_result(daemon, api, name, start_ranks):
    start_ranks(daemon.address, f"{name}-a", labels={"test": name})
    with ScriptedRank(api, f"{name}-b", labels={"test": name}) as late:
        events = api.Run(verify_replicas={"selector": f"test={name}"})
        waiting = next(event for event in events if event.progress.done == 1)
        assert (waiting.engine, waiting.engine_count, waiting.progress.total) == ("", 2, 2)
        late.answer(survey=b"damaged")
        *_, last = events
    assert last.verify_replicas.verdict == INCONCLUSIVE
    assert [report.engine for report in last.verify_replicas.reports] == [f"{name}-a", f"{name}-b"]
    with refused("INVALID_ARGUMENT", "selector of its own"):
        next(api.Run(selector="a=b", verify_replicas={}))


def test_one_name_stands_for_all_engines_with_its_model(api, name):
    with ScriptedRank(api, f"{name}-a", model=name) as first, ScriptedRank(api, f"{name}-other", model="other"):
        with refused("FAILED_PRECONDITION", "no replica"):
            api.VerifyReplicas(engines=[f"{name}-a"])
        with ScriptedRank(api, f"{name}-b", model=name) as second:
            call = api.later.VerifyReplicas(engines=[f"{name}-a"])
            for rank in (first, second):
                rank.answer(survey=b"damaged")
            response = call.result()
    assert response.verdict == INCONCLUSIVE
    assert [report.engine for report in response.reports] == [f"{name}-a", f"{name}-b"]
