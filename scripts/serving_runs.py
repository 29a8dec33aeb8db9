"""Reads the public measurements, for fit_calibration.py and accuracy.py."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensor_cast import ModelSource, load_trace, resolve_model
from tensor_cast.calibration import Calibration
from tensor_cast.calibration.bands import ANY, UNEVEN, Bands, bands_of, coverage_of, widening
from tensor_cast.calibration.curves import Array
from tensor_cast.calibration.runs import Measurement, Runs, prepare
from tensor_cast.calibration.solver import fit_shared
from tensor_cast.cases import Row, read_cases
from tensor_cast.cases.settings import request_of
from tensor_cast.serving import Request

FIRST_SOURCE = "measurements"
CAPACITIES = "kv_capacity"
# Left outside the band on each side. Sources differ, so a band that holds 80% of some holds less of the next.
TAIL = 0.08
FIGURE_COLUMNS = ("measured_ttft_ms", "measured_tpot_ms", "measured_output_tps", "ttft_p99_ms")


@dataclass(frozen=True)
class Public:
    """One entry of each for each run."""

    rows: list[Row]
    measurements: list[Measurement]
    source: np.ndarray
    model: np.ndarray  # builds of one model in several precisions have one name


@functools.cache
def model_of(data: Path, name: str) -> ModelSource:
    folder = data / "model_configs" / name
    return resolve_model(folder if folder.is_dir() else name, allow_network=False)


def request_for(data: Path, row: Row) -> Request:
    return request_of(row, model=model_of(data, row.cells["model"]))


def read_public(data: Path) -> Public:
    rows, measurements, sources, models = [], [], [], []
    names: dict[object, str] = {}
    for path in (data / "serving" / f"{FIRST_SOURCE}.csv", *sorted((data / "serving" / "other").glob("*.csv"))):
        for row in read_cases(path) if path.stem != CAPACITIES else ():
            request = request_for(data, row)
            rows.append(row)
            measurements.append(Measurement(request, *map(row.number, FIGURE_COLUMNS)))
            sources.append(path.stem)
            name = row.cells["model"].rpartition("/")[2].removesuffix("-FP8")
            models.append(names.setdefault(load_trace(request.model).facts, name))
    return Public(rows, measurements, np.array(sources), np.array(models))


def simulate_all(measurements: list[Measurement], calibration: Calibration) -> Runs:
    runs, skipped = prepare(measurements, calibration)
    if skipped:
        raise SystemExit("\n".join(f"{measurements[at].request} has no estimate: {why}" for at, why in skipped))
    return runs


def widenings(tested: Runs, fitted: Runs) -> Array:
    """How much wider the band of each tested run is, under a fit on the others."""
    coverage = coverage_of(fitted.kind, fitted.campaign)
    return np.array([widening(kind, coverage) for kind in tested.kind])


class LeftOutSources:
    """Fits that each leave out one source, made once each."""

    def __init__(self, runs: Runs, source: np.ndarray) -> None:
        self._runs, self._source = runs, source
        self.fit = functools.cache(lambda name: fit_shared(runs.select(source != name)))

    def bands(self, without: str = "") -> dict[str, Bands]:
        """From each source's errors when it is left out. A source of n runs weighs as √n."""
        residuals, weights, scopes = [], [], []
        for name in sorted(set(self._source) - {without}):
            tested, fitted = self._runs.select(self._source == name), self._runs.select(self._source != name)
            residuals.append(tested.residuals(tested.constants(self.fit(name))) / widenings(tested, fitted))
            weights.append(np.full(len(tested), len(tested) ** -0.5))
            scopes += [kind.band for kind in tested.kind]
        errors, weight = np.concatenate(residuals, axis=1), np.concatenate(weights)
        pooled = bands_of(errors, weight, tail=TAIL)
        masks = {scope: np.array(scopes) == scope for scope in (ANY, UNEVEN)}
        return {scope: bands_of(errors[:, mask], weight[mask], pooled, tail=TAIL) for scope, mask in masks.items()}
