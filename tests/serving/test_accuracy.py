"""Needs the public measurements, which are not part of the repository.

Left-out runs keep the order of their steps, so that this takes minutes less than scripts/accuracy.py.
"""

import sys
from pathlib import Path

import numpy as np
import pytest

from tensor_cast.calibration import default_calibration
from tensor_cast.calibration.attribution import THROUGHPUT, TPOT, TTFT, TTFT_P99
from tensor_cast.calibration.runs import absolute_errors
from tensor_cast.serving import estimate

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("accuracy"),
    pytest.mark.skipif(not (DATA / "serving" / "other").is_dir(), reason="no measurements in ../shared"),
]


@pytest.fixture(scope="module")
def accuracy():
    sys.path.insert(0, str(ROOT / "scripts"))
    try:
        import accuracy
    finally:
        sys.path.pop(0)
    return accuracy


@pytest.fixture(scope="module")
def simulated(accuracy):
    public = accuracy.read_public(DATA)
    return public, accuracy.simulate_all(public.measurements, default_calibration())


def test_every_run_gets_an_estimate(simulated):
    _, runs = simulated
    assert len(runs) == 2926 and (runs.simulated > 0).all() and np.isfinite(runs.simulated).all()


def test_vllms_measured_cache_sizes_are_met(accuracy):
    assert (np.quantile(accuracy.capacity_errors(DATA), [0.5, 0.9]) <= accuracy.CAPACITY_TARGETS).all()


def test_the_shipped_constants_are_the_fit_of_todays_model(accuracy, simulated):
    public, runs = simulated
    fitted = runs.residuals(runs.constants(accuracy.fit_shared(runs)))
    assert np.nanmedian(np.abs(fitted - runs.simulated_residuals)) < 0.02, "run scripts/fit_calibration.py"

    # What is fitted and cross-validated is what users get.
    for each, figures in zip(public.measurements[::40], runs.simulated.T[::40], strict=True):
        result = estimate(each.request)
        assert [result.ttft_ms / 1e3, result.tpot_ms / 1e3, 1 / result.output_tokens_per_s] == pytest.approx(
            figures[:3]
        )


@pytest.fixture(scope="module")
def sources(accuracy, simulated):
    public, runs = simulated
    return accuracy.LeftOutSources(runs, public.source)


@pytest.fixture(scope="module")
def residuals(accuracy, simulated, sources):
    return accuracy.cross_validate(*simulated, sources, simulate=False)


@pytest.mark.parametrize(
    ("left_out", "figure"),
    [
        *(("source", figure) for figure in (TPOT, TTFT, THROUGHPUT, TTFT_P99)),
        *((left_out, figure) for left_out in ("model", "sweeps") for figure in (TPOT, TTFT)),
    ],
)
def test_the_error_on_runs_that_were_left_out_meets_its_target(accuracy, residuals, left_out, figure):
    assert np.nanmedian(absolute_errors(residuals[left_out])[figure]) <= accuracy.TARGETS[left_out][figure]


@pytest.mark.parametrize("figure", [TPOT, TTFT, THROUGHPUT])
def test_the_band_holds_about_80_percent_of_left_out_sources(accuracy, simulated, sources, residuals, figure):
    low, high = accuracy.COVERAGE
    assert low <= np.nanmean(accuracy.in_band(*simulated, sources, residuals["source"])[figure]) <= high
