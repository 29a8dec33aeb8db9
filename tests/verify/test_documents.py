"""Documents that the first release wrote, with awkward text and numbers, and documents with fields yet to come."""

import json
import math
import struct
import sys
import types
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from weighbridge.checker import BadInput, Cause, Finding, Report, Severity, Unchecked, WeightChecker, envelope
from weighbridge.checker.report import Change, codec
from weighbridge.checker.verify import Manifest, Survey, SurveyPlan

SAMPLES = Path(__file__).with_name("samples")
READERS = {".report": Report, ".manifest": Manifest, ".plan": SurveyPlan, ".survey": Survey}
NAME = '层.0.é"\\\n\x7f😀'
LATIN_1_PATH = "/models/caf\udce9"


def opened(name):
    return READERS[Path(name).suffix].from_document((SAMPLES / name).read_bytes())


def inflated(document):
    """The title, the header and the numbers. Builds of zlib differ in the bytes that they compress to."""
    title, _, rest = document.partition(b"\n")
    (size,) = struct.unpack_from("<I", rest)
    return title, zlib.decompress(rest[4 : 4 + size]), rest[4 + size : -4]


def edited(name, edit):
    title, text, numbers = inflated((SAMPLES / name).read_bytes())
    header = json.loads(text)
    edit(header)
    return envelope.pack(title.decode().removeprefix("weighbridge ").removesuffix(" 1"), 1, header, numbers)


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.glob("v1*") if path.suffix in READERS))
def test_a_version_1_document_is_written_back_byte_for_byte(name):
    form = bytes if name.endswith(".report") else inflated
    assert form(opened(name).to_document()) == form((SAMPLES / name).read_bytes())


def test_a_version_2_manifest_keeps_its_senders_faults_and_its_merged_weights():
    manifest = opened("v2.manifest")
    assert [(fault.tensor, fault.cause) for fault in manifest.faults] == [("w", Cause.SCALE_CHANGED), ("x", None)]
    assert manifest.merged(0).catalogue.names == ["w"]
    assert manifest.merged(0).entry("w").sums[0] != manifest.entry("w").sums[0]
    assert inflated(manifest.to_document())[::2] == inflated((SAMPLES / "v2.manifest").read_bytes())[::2]


def test_a_snapshot_is_written_as_version_1_wrote_it():
    model = torch.nn.Module()
    model.register_parameter("é层", torch.nn.Parameter(torch.arange(12.0).view(3, 4)))
    assert WeightChecker(model).snapshot("naïve").to_document() == (SAMPLES / "v1.snapshot").read_bytes()


def test_a_report_keeps_its_text_its_floats_and_all_64_bits():
    report = opened("v1-awkward.report")
    *measured, last = report.findings
    assert [found.max_error for found in measured] == [1e-7, 1e16, 0.1 + 0.2, 5e-324, sys.float_info.max, 0, 3]
    assert last == Finding("w", Cause.STALE, Severity.NOTE, "d", "draft", 0, 0, (0,), ("",), ((0, 1),), "o")
    assert (report.notes, report.bytes_checked) == ([NAME], 2**53 + 1)
    assert report.evidence.changes == [Change("target", NAME, 2**64 - 1, 2**63, 0)]


def test_a_report_that_is_not_strict_json_opens_and_is_checked_all_the_same():
    report = opened("v1-non-finite.report")
    up, down, undefined, _ = (found.max_error for found in report.findings)
    assert (up, down, math.isnan(undefined), report.notes) == (math.inf, -math.inf, True, [LATIN_1_PATH])
    assert report.findings[0].severity is Severity.ERROR
    document = (SAMPLES / "v1-non-finite.report").read_bytes()
    with pytest.raises(BadInput, match=r"damaged.*tensors_checked"):
        Report.from_document(document.replace(b'"tensors_checked":1', b'"tensors_checked":NaN'))


def test_manifests_plans_and_surveys_keep_their_text_and_all_64_bits():
    manifest, plan, survey = map(opened, ["v1-awkward.manifest", "v1-awkward.plan", "v1-awkward.survey"])
    assert (manifest.source, manifest.notes, manifest.total_bytes) == (LATIN_1_PATH, [NAME], 56)
    assert manifest.fingerprint(NAME, "float32", (2, 3)) == 2**64 - 1
    assert (plan.catalogue.names, plan.checkpoint, plan.skip) == ([NAME, "scalar", "twin"], LATIN_1_PATH, (NAME,))
    assert opened("v1-empty.plan") == SurveyPlan(None)
    assert [(group.names, group.spec.shape, group.box, group.role) for group in survey.groups] == [
        ([NAME, "twin"], (2, 3), (0, 2, 1, 3), "head"),
        (["scalar"], (), (0, 1, 0, 1), ""),
    ]
    assert (survey.sums.tolist(), survey.width, survey.spare_layers) == ([2**64 - 1, 1, 0], 8, (61,))
    assert survey.unmapped == [Unchecked(NAME, "unknown", 8, "draft", 2)]
    assert survey.report.findings[0].max_error == math.inf


@pytest.mark.parametrize("name", ["v1-awkward.manifest", "v1-awkward.plan", "v1-awkward.survey", "v1.survey"])
def test_a_header_with_an_unknown_key_opens(name):
    later = READERS[Path(name).suffix].from_document(edited(name, lambda header: header.update(later=[{"a": 1}])))
    assert later.to_document() == opened(name).to_document()


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("width",), True, "width"),
        (("spare_layers",), [-1], "spare_layers"),
        (("groups", 0, 0), [1], r"groups\[0\]\[0\]"),
        (("groups", 0, 1), -1, r"groups\[0\]\[1\]"),
        (("groups", 0, 1), 2, "out of range"),
        (("groups", 0, 2), [0, 3, 0, 3], "outside its tensor"),
        (("groups", 0, 3), "hearsay", "hearsay"),
        (("groups", 0), [["a"], 0], "length"),
        (("specs", 0, 0), "float7", "float7"),
        (("unmapped", 0, 2), "8", "unmapped"),
        (("group_extras",), [{}], "1 of 2 rows"),
    ],
    ids=str,
)
def test_a_survey_with_a_bad_header_is_refused_by_its_field(path, value, words):
    def edit(header):
        for step in path[:-1]:
            header = header[step]
        header[path[-1]] = value

    with pytest.raises(BadInput, match=f"malformed.*{words}"):
        Survey.from_document(edited("v1-awkward.survey", edit))


def test_an_optional_field_of_a_report_is_written_only_when_set_and_earlier_readers_ignore_it():
    @dataclass(slots=True)
    class Later(Report):
        later_bytes: int = codec.optional(0)
        later_names: list[str] = codec.optional([])

    assert Later().to_document() == (SAMPLES / "v1-empty.report").read_bytes()
    assert Later().later_names is not Later().later_names
    later = Later(bytes_checked=1, later_bytes=2, later_names=["a"])
    assert Later.from_document(later.to_document()) == later
    assert Report.from_document(later.to_document()) == Report(bytes_checked=1)


def test_one_line_adds_a_field_to_a_survey_or_a_group_and_earlier_readers_ignore_it(monkeypatch):
    source = Path(sys.modules[Survey.__module__].__file__).read_text()
    source = source.replace(
        "\n    @property\n    def bands(", "    later: Basis | None = None\n\n    @property\n    def bands("
    )
    source = source.replace(
        "\n    @property\n    def bytes_checked(",
        "    later: tuple[int, ...] = ()\n\n    @property\n    def bytes_checked(",
    )
    later = types.ModuleType("later")
    monkeypatch.setitem(sys.modules, "later", later)
    exec(source, vars(later))

    sample = (SAMPLES / "v1-awkward.survey").read_bytes()
    survey = later.Survey.from_document(sample)
    assert inflated(survey.to_document()) == inflated(sample)
    survey.later, survey.groups[1].later = (2**64 - 1,), later.Basis.VALUES
    document = survey.to_document()
    again = later.Survey.from_document(document)
    assert (again.later, again.groups) == ((2**64 - 1,), survey.groups)
    assert again.groups[1].later is later.Basis.VALUES
    assert inflated(Survey.from_document(document).to_document()) == inflated(sample)
    assert json.loads(inflated(document)[1])["groups"] == json.loads(inflated(sample)[1])["groups"]
    with pytest.raises(BadInput, match="later"):
        later.Survey.from_document(edited("v1.survey", lambda header: header.update(extras={"later": "x"})))
