import itertools
import json
import random
import statistics
from dataclasses import replace
from pathlib import Path

import pytest

from tensor_cast import builtin_models
from tensor_cast.calibration import Calibration, CalibrationError, default_calibration
from tensor_cast.calibration.bands import bands_of
from tensor_cast.calibration.constants import CONSTANTS, CONTEXT_KEYS, MEASURED, resolve
from tensor_cast.calibration.fit import Errors, Measurement, calibrate
from tensor_cast.calibration.runs import prepare
from tensor_cast.calibration.solver import fit_shared
from tensor_cast.device import get_device
from tensor_cast.serving import Layout, Pools, estimate
from tests.serving.support import DEEPSEEK, LLAMA_8B, QWEN_MOE, request_for, run

slow = pytest.mark.slow
FROZEN = Path(__file__).with_name("calibration_v1.json")


def own_runs(noise=0.02, sweeps=((1, 512), (1, 4096), (2, 1024), (2, 8192), (4, 512), (4, 2048))):
    """Runs on an "MI300X" that in truth reaches 60% of its bandwidth and half of its arithmetic, on a slow host."""
    stated, rng = get_device("mi300x"), random.Random(0)
    halved = {name: rate / 2 for name, rate in stated.matmul_flops.items()}
    real = replace(stated, memory_bandwidth=stated.memory_bandwidth * 0.6, matmul_flops=halved)
    runs = []
    for tp, isl in sweeps:
        for concurrency in (1, 4, 16, 64):
            request = request_for(device=stated, engine="vllm", tp=tp, isl=isl, concurrency=concurrency)
            truth = estimate(replace(request, device=real, options=replace(request.options, host_overhead_ms=1.5)))
            runs.append(
                Measurement(request, *(ms * rng.lognormvariate(0, noise) for ms in (truth.ttft_ms, truth.tpot_ms)))
            )
    return runs


@slow
def test_calibrating_cuts_the_error_on_runs_that_were_left_out():
    steps = []
    result = calibrate(own_runs(), progress=lambda done, total: steps.append((done, total)))
    assert (result.rows, result.held_out, result.improved) == (24, "sweeps", True)
    assert result.before.tpot_median > 0.25
    assert result.after.tpot_median < 0.05
    assert result.after.ttft_median < 0.08
    assert steps == sorted(steps)
    assert steps[-1][0] == steps[-1][1]


@slow
def test_the_error_after_is_not_the_training_error():
    # Each sweep is off by a factor of its own, which no fit on the other sweeps can know.
    runs = [
        replace(each, tpot_ms=each.tpot_ms * (0.6, 1.0, 1.7)[index // 4]) for index, each in enumerate(own_runs()[:12])
    ]
    errors = []
    for start in (0, 4, 8):
        blind = calibrate(runs[:start] + runs[start + 4 :]).calibration
        for each in runs[start : start + 4]:
            errors.append(abs(estimate(replace(each.request, calibration=blind)).tpot_ms / each.tpot_ms - 1))
    assert calibrate(runs).after.tpot_median == pytest.approx(statistics.median(errors), rel=0.01)


@slow
def test_a_calibration_changes_its_own_device_and_engine_alone(tmp_path):
    calibrate(own_runs()).calibration.save(tmp_path / "own.json")
    own = Calibration.load(tmp_path / "own.json")
    plain, fitted = (run(device="mi300x", engine="vllm", calibration=each) for each in (None, own))
    assert fitted.tpot_ms > 1.3 * plain.tpot_ms

    def width(**settings):
        bands = (run(device="mi300x", engine="vllm", calibration=each, **settings).tpot_band_ms for each in (own, None))
        ours, shipped = (band.high / band.low for band in bands)
        return ours / shipped

    # The band narrows only for runs like the user's.
    assert width(concurrency=8) < 0.8
    for unlike in (
        {"model": QWEN_MOE},
        {"isl": 30_000},
        {"request_rate": 2.0, "requests": 20},
        {"pools": Pools(Layout())},
    ):
        assert width(**unlike) == pytest.approx(1)
    assert run(engine="vllm", calibration=own) == run(engine="vllm")
    assert run(device="mi300x", calibration=own) == run(device="mi300x")


@slow
def test_a_few_wild_runs_do_not_move_the_fit():
    runs = own_runs()
    for index in (3, 10):
        runs[index] = replace(runs[index], ttft_ms=runs[index].ttft_ms * 1000, tpot_ms=runs[index].tpot_ms * 20)
    assert calibrate(runs).after.tpot_median < 0.06


@slow
def test_one_sweep_of_tpot_alone_is_enough():
    result = calibrate([replace(each, ttft_ms=None) for each in own_runs(sweeps=[(1, 1024)])])
    assert (result.held_out, result.after.ttft_median, result.improved) == ("rows", None, True)


@slow
def test_unusable_runs_are_listed_and_the_rest_are_fitted():
    unusable = {
        "positive": Measurement(request_for(), -1.0, 5.0),
        "not nan": Measurement(request_for(), float("nan"), 5.0),
        "neither": Measurement(request_for(), None, None),
        "does not fit": Measurement(request_for(DEEPSEEK), 50.0, 5.0),
        "unknown device": Measurement(request_for(device="h1000"), 50.0, 5.0),
        "tp": Measurement(request_for(tp=3), 50.0, 5.0),
    }
    result = calibrate([*unusable.values(), *own_runs()])
    assert result.rows == 24
    assert [index for index, _ in result.skipped] == list(range(len(unusable)))
    assert all(words in reason for words, (_, reason) in zip(unusable, result.skipped, strict=True))


@slow
def test_too_few_different_runs_are_refused():
    with pytest.raises(CalibrationError, match="at least 4 different runs, and there are 2"):
        calibrate(own_runs()[:2] * 5)
    with pytest.raises(CalibrationError, match="no run can be used"):
        calibrate([])


@slow
def test_the_shared_fit_finds_planted_overheads_and_its_band_holds_four_in_five_new_runs():
    shipped, rng = default_calibration(), random.Random(0)
    truth, start = (replace(shipped, constants=each) for each in ({"step_us": 900.0, "launch_us": 1000.0}, {}))
    shapes = itertools.product((LLAMA_8B, QWEN_MOE), (1, 2, 4), (256, 4096), range(1, 20, 2))
    requests = [request_for(model, "h200", "vllm", tp=tp, isl=isl, concurrency=n) for model, tp, isl, n in shapes]
    results = [estimate(replace(each, calibration=truth)) for each in requests]

    def measure():
        noise = ((rng.lognormvariate(0, 0.1), rng.lognormvariate(0, 0.05)) for _ in results)
        return [
            Measurement(q, e.ttft_ms * a, e.tpot_ms * b) for q, e, (a, b) in zip(requests, results, noise, strict=True)
        ]

    fitted = replace(shipped, constants=fit_shared(prepare(measure(), start)[0]))
    assert fitted.constants["step_us"] > 1.3 * CONSTANTS["step_us"].prior
    assert fitted.constants["launch_us"] > CONSTANTS["launch_us"].prior
    bands = bands_of(prepare(measure(), fitted)[0].simulated_residuals, default=shipped.bands["any"])
    fitted = replace(fitted, bands={"any": bands}, coverage=dict.fromkeys(shipped.coverage, 10**6))
    new = [(each, estimate(replace(each.request, calibration=fitted))) for each in measure()]
    assert 0.7 <= statistics.mean(e.ttft_band_ms.low <= m.ttft_ms <= e.ttft_band_ms.high for m, e in new) <= 0.9
    assert 0.7 <= statistics.mean(e.tpot_band_ms.low <= m.tpot_ms <= e.tpot_band_ms.high for m, e in new) <= 0.9


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"concurrency": 16},
        {"engine": "vllm", "arrivals": "burst", "requests": 200, "lengths": "sharegpt"},
        {"concurrency": 32, "pools": Pools(Layout(), 1, 2)},
        {"concurrency": 16, "pp": 2},
    ],
)
def test_the_fits_arithmetic_follows_the_simulator_when_constants_change(settings):
    shipped = default_calibration()
    slower = {**shipped.constants, "gemm_memory": shipped.constants["gemm_memory"] * 1.3}
    slower["gemm_compute"] *= 1.2
    measured = [Measurement(request_for(**settings), 1.0, 1.0, 1.0)]
    (runs, _), (again, _) = (prepare(measured, each) for each in (shipped, replace(shipped, constants=slower)))
    assert runs.residuals(runs.constants(shipped.constants))[:3] == pytest.approx(runs.simulated_residuals[:3])
    assert (again.simulated_residuals - runs.simulated_residuals)[1] > 0.1
    assert runs.residuals(runs.constants(slower))[:3] == pytest.approx(again.simulated_residuals[:3], abs=0.05)


@pytest.mark.parametrize(
    ("before", "after", "helps"),
    [
        ((0.4, 0.2), (0.2, 0.05), True),
        ((0.4, 0.2), (0.39, 0.2), False),
        ((0.9, 0.1), (0.2, 0.3), False),
        ((20, 0.3), (12, 0.2), False),
    ],
    ids=["better", "hardly better", "one figure worse", "still far off"],
)
def test_only_a_fit_that_helps_is_recommended(before, after, helps):
    assert Errors(*after, None, None).improve_on(Errors(*before, None, None)) is helps


@slow
def test_the_band_is_wider_where_less_was_measured():
    def width(**settings):
        band = run(**settings).tpot_band_ms
        return band.high / band.low

    assert width() < width(device="a100") < width(device="l40s") < width(device="rtx_5090")
    assert width() < width(pp=2)
    assert 1.1 * width() < width(lengths="sharegpt")


def test_a_stored_factor_applies_by_its_own_scope_even_if_no_fit_makes_it_today():
    stored = {"expert_floor": 2.0, "expert_floor[engine=vllm,architecture=hopper]": 1.5}
    stored |= {"expert_floor[engine=vllm,architecture=ampere]": 7.0, "expert_floor[device=A, 80 GB,engine=vllm]": 3.0}
    assert resolve(stored, {"engine": "vllm", "architecture": "hopper", "device": "A, 80 GB"})["expert_floor"] == 9


def test_no_shipped_constant_is_keyed_by_a_model():
    constants = default_calibration().constants
    assert len(MEASURED) < 40 and sum(name.partition("[")[0] in MEASURED for name in constants) <= 85
    for name in constants:
        scope = name.partition("[")[2].rstrip("]")
        assert all(part.partition("=")[0] in CONTEXT_KEYS for part in scope.split(",") if part)
    text = default_calibration().to_document().lower()
    assert not [model for model in builtin_models() if model.rpartition("/")[2].lower() in text]


def test_a_calibration_survives_its_document():
    shipped = default_calibration()
    for document in (shipped.to_document(), shipped.to_document().replace("\n", "\r\n").encode("utf-8-sig")):
        assert vars(Calibration.from_document(document)) == vars(shipped)


@slow
def test_a_version_1_file_always_opens():
    result = run(device="mi300x", engine="vllm", calibration=Calibration.load(FROZEN))
    assert result.calibrated
    assert result.engine.host_overhead_ms == pytest.approx(1.5)
    # What the first release gave for this step with this file.
    assert result.decode_step.total_ms == pytest.approx(6.1275, rel=1e-3)


@slow
def test_a_version_2_file_always_opens():
    own = Calibration.load(FROZEN.with_name("calibration_v2.json"))
    result = run(device="mi300x", engine="vllm", concurrency=8, calibration=own)
    assert result.engine.host_overhead_ms == pytest.approx(1.5)
    assert (result.tpot_band_ms.low / result.tpot_ms, result.tpot_band_ms.high / result.tpot_ms) == pytest.approx(
        (0.9, 1.1)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda table: table.update(version=3), "version 3"),
        (lambda table: table.pop("format"), "not a calibration"),
        (lambda table: table.pop("bands"), "'bands' is missing"),
        (lambda table: table["curves"]["any"].pop("gemm/bf16"), "gemm/bf16"),
        (lambda table: table["curves"]["any"]["gemm/bf16"].update(memory=1.5), "gemm/bf16.memory"),
        (lambda table: table["constants"].update(step_us=-1), "step_us must be a number"),
        (lambda table: table["constants"].update(step_us=float("nan")), "step_us must be a number"),
        (lambda table: table["constants"].update(magic=1), "unknown constant"),
        (lambda table: table["bands"]["any"].update(like=[{"setup": "", "traits": [], "spans": [1]}]), "damaged"),
        (lambda table: table.update(constants=[1]), "damaged"),
    ],
)
def test_a_damaged_calibration_names_the_cause(damage, message):
    table = json.loads(default_calibration().to_document())
    damage(table)
    with pytest.raises(CalibrationError, match=message):
        Calibration.from_document(json.dumps(table))


@pytest.mark.parametrize("content", [b"", b"model,device\n", b"\xff\x00\x01", b"[]", None])
def test_a_file_that_is_no_calibration_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "runs.json").write_bytes(content)
    with pytest.raises(CalibrationError, match=r"runs\.json: "):
        Calibration.load(tmp_path / "runs.json")
