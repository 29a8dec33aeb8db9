"""Manifests of checkpoints, their files, and each way in which a checkpoint can be bad."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file

from tests.verify.engine import engine, saved, surveys, weights
from weighbridge.checker import envelope
from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint.tensors import fingerprint
from weighbridge.checker.verify import (
    Manifest,
    NoSuchCheckpoint,
    Survey,
    SurveyPlan,
    is_hub_id,
    judge,
    manifest_of_checkpoint,
    resolve_checkpoint,
)

SAMPLES = Path(__file__).with_name("samples")
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
A, B = torch.arange(12.0).view(3, 4), torch.arange(5.0)


def sum_of(manifest, name, tensor):
    return manifest.fingerprint(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file({"a": A}, folder / SHARDS[0])
    save_file({"b": B}, folder / SHARDS[1])
    index(folder, {"a": SHARDS[0], "b": SHARDS[1]})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_fingerprints_are_the_checkers_for_every_dtype_and_shape(workers, tmp_path, monkeypatch):
    for name, value in {"BLOCK_BYTES": 4096, "TASK_BYTES": 10_000, "MAX_SIDE": 256, "TASK_STRIPS": 7}.items():
        monkeypatch.setattr(f"weighbridge.checker.verify.reference.from_checkpoint.{name}", value)
    dtypes = [torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int64, torch.uint8, torch.float4_e2m1fn_x2]
    tensors = {"scalar": torch.tensor(3.0), "empty": torch.ones(0, 4), "mask": torch.rand(9) > 0.5}
    for dtype in dtypes:
        for shape in [(1,), (1000,), (97, 33), (3, 700), (300, 1), (2, 3, 5, 7)]:
            raw = torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
            tensors[f"{dtype} {shape}"] = raw.view(dtype)
    manifest = manifest_of_checkpoint(saved(tensors, tmp_path), workers=workers)
    assert {n: sum_of(manifest, n, t) for n, t in tensors.items()} == {n: fingerprint(t) for n, t in tensors.items()}
    assert (manifest.tensor_count, manifest.total_bytes) == (len(tensors), sum(t.nbytes for t in tensors.values()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_casts_round_as_torch_does(dtype, tmp_path):
    words = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    if dtype == torch.float32:  # Ties, and their neighbours, for both targets.
        words = (words.int()[:, None] << 16) + torch.tensor([0, 0xFFF, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001]).int()
    values = words.view(dtype)[~words.view(dtype).isnan()]
    manifest = manifest_of_checkpoint(saved({"w": values}, tmp_path))
    for target in (torch.bfloat16, torch.float16):
        assert sum_of(manifest, "w", values.to(target)) == fingerprint(values.to(target))


def test_sharding_of_the_files_makes_no_difference(folder, tmp_path):
    single = saved({"a": A, "b": B}, tmp_path / "single")
    sources = [folder, folder / INDEX, single, single / "model.safetensors"]
    manifests = [manifest_of_checkpoint(source) for source in sources]
    (folder / INDEX).unlink()
    for manifest in [*manifests, manifest_of_checkpoint(folder)]:
        assert (manifest.tensor_count, sum_of(manifest, "a", A)) == (2, fingerprint(A))


def test_index_decides_between_two_copies_of_a_name(folder):
    save_file({"a": A + 1, "b": B}, folder / SHARDS[1])
    manifest = manifest_of_checkpoint(folder)
    assert sum_of(manifest, "a", A) == fingerprint(A)
    assert f"a is also in {SHARDS[1]}" in manifest.notes[0]
    (folder / INDEX).unlink()
    with pytest.raises(BadInput, match="a is in both"):
        manifest_of_checkpoint(folder)


def test_file_outside_the_index_is_left_out_and_tensor_outside_it_is_kept(folder):
    save_file({"c": B}, folder / "consolidated.safetensors")
    save_file({"b": B, "d": B + 1}, folder / SHARDS[1])
    (folder / f"._{SHARDS[0]}").write_bytes(b"left by macOS")
    manifest = manifest_of_checkpoint(folder)
    assert manifest.catalogue.names == ["a", "b", "d"]
    assert len(manifest.notes) == 2


@pytest.mark.parametrize("case", ["no shards", "some shards", "other names"])
def test_stale_index_beside_a_single_file_is_passed_over_with_a_note(case, folder):
    save_file({"a": A + 1}, folder / "model.safetensors")
    for shard in SHARDS[case == "some shards" :]:
        (folder / shard).unlink()
    if case == "other names":
        index(folder, {"a": "model.safetensors", "b": "model.safetensors"})
    manifest = manifest_of_checkpoint(folder)
    assert (manifest.catalogue.names, sum_of(manifest, "a", A)) == (["a"], fingerprint(A + 1))
    assert f"{INDEX} is stale" in manifest.notes[0]


def test_single_file_that_the_index_lists_does_not_excuse_a_missing_shard(folder):
    (folder / SHARDS[0]).rename(folder / "model.safetensors")
    index(folder, {"a": "model.safetensors", "b": "absent.safetensors"})
    with pytest.raises(BadInput, match=r"absent\.safetensors is missing"):
        manifest_of_checkpoint(folder)


@pytest.mark.parametrize("indexed", [True, False])
def test_missing_shard_is_named(indexed, folder):
    (folder / SHARDS[1]).unlink()
    if not indexed:
        (folder / INDEX).unlink()
    with pytest.raises(BadInput, match=f"{SHARDS[1]} is missing"):
        manifest_of_checkpoint(folder)


def test_shard_cut_at_any_length_is_named(folder):
    whole = (folder / SHARDS[0]).read_bytes()
    for length in range(len(whole)):
        (folder / SHARDS[0]).write_bytes(whole[:length])
        with pytest.raises(BadInput, match=f"{SHARDS[0]} is truncated"):
            manifest_of_checkpoint(folder)


def shard(header, data=b"\0" * 4):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(**changes):
    return {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | changes


BAD_SHARDS = {
    "claims a header of": struct.pack("<Q", 2**63) + b"{}",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "zip archive": b"PK\x03\x04\x00\x00\x08\x08" + b"\0" * 40,
    "bad safetensors header: Expecting": shard(b"{oops}"),
    "bad safetensors header: 'utf-8'": shard(b'{"\xff": 1}'),
    "recursion": shard(b"[" * 100_000),
    "not a JSON object": shard([]),
    "listed twice": shard(b'{"a": 1, "a": 2}'),
    "lacks a dtype": shard({"a": 7}),
    "dtype 'F7'": shard({"a": entry(dtype="F7")}),
    "impossible shape": shard({"a": entry(shape=[-1, -1])}),
    "its shape needs": shard({"a": entry(shape=[2**40, 2**40])}),
    "from offset -4": shard({"a": entry(data_offsets=[-4, 0])}),
    "overlaps": shard({"a": entry(), "z": entry()}),
    "follows a gap": shard({"a": entry(data_offsets=[4, 8])}, b"\0" * 8),
    "after its last tensor": shard({"a": entry()}, b"\0" * 5),
    "does not hold a": shard({"z": entry()}),
}


@pytest.mark.parametrize("cause", BAD_SHARDS)
def test_bad_shard_is_an_error_that_names_the_file_and_the_cause(cause, folder):
    (folder / SHARDS[0]).write_bytes(BAD_SHARDS[cause])
    with pytest.raises(BadInput, match=f"{SHARDS[0]}.*{cause}"):
        manifest_of_checkpoint(folder)


def test_empty_tensor_with_a_huge_shape_costs_nothing(tmp_path):
    header = {"a": entry(), "experts.w": entry(shape=[2**60, 2**60, 0], data_offsets=[4, 4])}
    (tmp_path / "model.safetensors").write_bytes(shard(header))
    assert Manifest.from_document(manifest_of_checkpoint(tmp_path).to_document()).total_bytes == 4


def test_pipe_in_place_of_a_shard_does_not_hang(folder):
    (folder / SHARDS[0]).unlink()
    os.mkfifo(folder / SHARDS[0])
    with pytest.raises(BadInput, match="not a regular file"):
        manifest_of_checkpoint(folder)


@pytest.mark.parametrize("target", ["../outside.safetensors", "sub/../../outside.safetensors", "absolute", "", "a\0b"])
def test_index_cannot_point_outside_its_folder(target, folder):
    save_file({"a": A}, folder.parent / "outside.safetensors")
    index(folder, {"a": str(folder.parent / "outside.safetensors") if target == "absolute" else target})
    with pytest.raises(BadInput, match="not a file inside"):
        manifest_of_checkpoint(folder)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"weight_map": {"a": 1}}', '{"weight_map": {"a": "x", "a": "y"}}'])
def test_bad_index_is_named(text, folder):
    (folder / INDEX).write_text(text)
    with pytest.raises(BadInput, match=f"{INDEX} is not a valid index"):
        manifest_of_checkpoint(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_index_saved_on_windows_is_read(encoding, folder):
    (folder / INDEX).write_text((folder / INDEX).read_text() + "\r\n", encoding=encoding)
    assert manifest_of_checkpoint(folder).tensor_count == 2


def test_pickles_are_never_loaded(tmp_path):
    torch.save({"a": A}, tmp_path / "pytorch_model.bin")
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(BadInput, match="never loaded"):
            manifest_of_checkpoint(source)


def test_checkpoint_that_changes_under_the_reader_is_refused(folder):
    def rewrite(done, total):
        if not done:
            (folder / "new").write_bytes(save({"a": A + 1}))
            (folder / "new").replace(folder / SHARDS[0])

    with pytest.raises(BadInput, match="changed while"):
        manifest_of_checkpoint(folder, progress=rewrite)


def test_progress_rises_to_the_total_and_can_cancel(folder):
    calls = []
    manifest_of_checkpoint(folder, progress=lambda *call: calls.append(call))
    assert calls == [(0, 68), (48, 68), (68, 68)]

    def cancel(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        manifest_of_checkpoint(folder, progress=cancel)


def test_hub_id_is_told_from_a_mistyped_path(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert all(map(is_hub_id, ["Qwen/Qwen3-0.6B", "org/name@refs/pr/1"]))
    for path in ["model/step-5", "./org/name", "/org/name", "~/name", "a/b/c", "name", "org/x.safetensors", "org/"]:
        assert not is_hub_id(path)
        with pytest.raises(NoSuchCheckpoint, match="no file or folder"):
            resolve_checkpoint(path)


@pytest.mark.slow
def test_hub_id_is_read_through_the_caches_links(folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache" / "models--org--name", "a" * 40
    for part in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(repository / "blobs" / str(number))
        (repository / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{number}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert sum_of(manifest_of_checkpoint("org/name"), "b", B) == fingerprint(B)
    with pytest.raises(NoSuchCheckpoint, match="org/other is not a path here"):
        manifest_of_checkpoint("org/other")


def test_manifest_survives_its_file(folder, tmp_path):
    manifest = manifest_of_checkpoint(folder)
    manifest.save(tmp_path / "m")
    assert Manifest.load(tmp_path / "m").to_document() == manifest_of_checkpoint(folder).to_document()
    with pytest.raises(BadInput, match="cannot write"):
        manifest.save(folder)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "model"]


def test_saving_a_manifest_follows_a_link_and_keeps_the_files_mode(folder, tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    manifest_of_checkpoint(folder).save(link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, Manifest.load(target).tensor_count) == (True, 0o600, 2)


def test_any_damage_to_a_manifest_is_refused(folder):
    document = manifest_of_checkpoint(folder).to_document()
    for at in range(len(document)):
        for damaged in (document[:at], document[:at] + bytes([document[at] ^ 1]) + document[at + 1 :]):
            with pytest.raises(BadInput):
                Manifest.from_document(damaged)


@pytest.mark.parametrize(
    "change",
    [
        {"sums": 99},
        {"sums": -1},
        {"fingerprint": 2},
        {"notes": [1]},
        {"catalogue": []},
        {"catalogue": {"names": ["a", "a"], "specs": [["float32", [1], 8, []]], "forms": [0, 0]}},
        {"catalogue": {"names": ["a"], "specs": [["float32", [1], 0, []]], "forms": [0]}},
        {"catalogue": {"names": ["a"], "specs": [["float7", [1], 8, []]], "forms": [0]}},
    ],
    ids=str,
)
def test_well_sealed_manifest_with_a_bad_header_is_refused(change, folder):
    with envelope.unpacked("manifest", 1, manifest_of_checkpoint(folder).to_document(), dict) as (header, numbers):
        document = envelope.pack("manifest", 1, header | change, numbers)
    with pytest.raises(BadInput):
        Manifest.from_document(document)


def test_header_that_inflates_without_bound_is_refused(monkeypatch):
    monkeypatch.setattr(envelope, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(BadInput, match="larger than"):
        Manifest.from_document(envelope.pack("manifest", 1, {"source": " " * 2000}))


@pytest.mark.parametrize("reader", [Manifest, Survey, SurveyPlan])
def test_newer_format_asks_for_an_upgrade(reader):
    kind = {Manifest: "manifest", Survey: "survey", SurveyPlan: "survey plan"}[reader]
    with pytest.raises(BadInput, match="upgrade"):
        reader.from_document(envelope.pack(kind, 3 if reader is Manifest else 2, {}))


def test_version_1_documents_still_mean_the_same():
    manifest = Manifest.load(SAMPLES / "v1.manifest")
    assert sum_of(manifest, "a", A) == fingerprint(A)
    assert SurveyPlan.from_document((SAMPLES / "v1.plan").read_bytes()).catalogue.names == ["a", "b"]
    report = judge(manifest, {0: Survey.from_document((SAMPLES / "v1.survey").read_bytes())})
    assert [(finding.tensor, finding.rows) for finding in report.findings] == [("a", ((1, 2),))]


def test_manifest_takes_under_64_bytes_for_each_expert_tensor(tmp_path):
    expert = torch.ones(16, 16, dtype=torch.bfloat16)
    tensors = {f"model.layers.{n // 250}.mlp.experts.{n % 250}.up_proj.weight": expert for n in range(1000)}
    assert len(manifest_of_checkpoint(saved(tensors, tmp_path)).to_document()) < 64 * len(tensors)


@pytest.mark.slow
def test_manifests_are_made_and_judged_without_torch(tmp_path):
    folder = saved(weights(), tmp_path)
    (tmp_path / "survey").write_bytes(surveys(engine(weights()), manifest_of_checkpoint(folder))[0].to_document())
    program = f"""
import sys
from weighbridge.checker.verify import Survey, SurveyPlan, judge, judge_replicas, manifest_of_checkpoint
survey = Survey.from_document(open({str(tmp_path / "survey")!r}, "rb").read())
assert judge(manifest_of_checkpoint({str(folder)!r}), {{0: survey}}).ok
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
