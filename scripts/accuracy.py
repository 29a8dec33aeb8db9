"""The error of the serving estimates on runs that the fit did not see.

    python scripts/accuracy.py DATA [--fixed-order]

Every constant that is fitted to serving runs is fitted again in each fold, from its prior, and the runs that were left
out are then simulated as a user's would be. Prints Markdown, and exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import gc
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from serving_runs import (
    CAPACITIES,
    FIRST_SOURCE,
    LeftOutSources,
    Public,
    read_public,
    request_for,
    simulate_all,
    widenings,
)

from tensor_cast.calibration import default_calibration
from tensor_cast.calibration.attribution import THROUGHPUT, TPOT, TTFT, TTFT_P99, figures_of
from tensor_cast.calibration.curves import Array
from tensor_cast.calibration.runs import Runs, absolute_errors
from tensor_cast.calibration.solver import fit_shared, folds_of
from tensor_cast.cases import read_cases
from tensor_cast.serving import Workload
from tensor_cast.serving.deployment import deployment_for

SWEEP_FOLDS = 5
# A model with this many runs is left out alone. The others are left out a third at a time, which is quicker.
RUNS_FOR_A_FOLD, SMALL_MODEL_FOLDS = 100, 3
SHOWN = (TPOT, TTFT, THROUGHPUT, TTFT_P99)
HEADINGS = ["Runs", "TPOT", "TTFT", "Throughput", "p99 TTFT"]
TARGETS = {
    "source": {TPOT: 0.14, TTFT: 0.35, THROUGHPUT: 0.18, TTFT_P99: 0.4},
    "model": {TPOT: 0.12, TTFT: 0.25},
    "sweeps": {TPOT: 0.07, TTFT: 0.17},
}
COVERAGE = (0.7, 0.9)
CAPACITY_TARGETS = (0.03, 0.1)  # at the median and the 90th percentile
REGIMES = ("separate pools", "speculation", "burst", "open loop", "closed loop")  # a run counts under its first


def left_out(
    public: Public, runs: Runs, folds: Iterable[tuple[np.ndarray, Mapping[str, float]]], *, simulate: bool = True
) -> Array:
    """Each run's residual under the constants of its fold. Without `simulate`, the order of its steps stays."""
    residuals = np.full_like(runs.measured, np.nan)
    for mask, constants in folds:
        tested = runs.select(mask)
        if simulate:
            calibration = replace(default_calibration(), constants=constants)
            requests = [replace(public.measurements[index].request, calibration=calibration) for index in tested.index]
            figures = [figures_of(deployment_for(each).whole_run(each.workload)[0]) for each in requests]
            residuals[:, mask] = np.log(np.array(figures).T / tested.measured)
        else:
            residuals[:, mask] = tested.residuals(tested.constants(constants))
    return residuals


def model_folds(models: np.ndarray) -> list[np.ndarray]:
    names, counts = np.unique(models, return_counts=True)
    large, small = names[counts >= RUNS_FOR_A_FOLD], names[counts < RUNS_FOR_A_FOLD]
    groups = [*large, *(small[fold] for fold in folds_of(small, SMALL_MODEL_FOLDS))]
    return [np.isin(models, group) for group in groups]


def cross_validate(public: Public, runs: Runs, sources: LeftOutSources, *, simulate: bool = True) -> dict[str, Array]:
    first = public.source == FIRST_SOURCE
    sweeps = (mask & first for mask in folds_of(runs.sweep, SWEEP_FOLDS))
    folds = {
        "source": ((public.source == name, sources.fit(name)) for name in np.unique(public.source)),
        "model": ((mask, fit_shared(runs.select(~mask))) for mask in model_folds(public.model)),
        "sweeps": ((mask, fit_shared(runs.select(~mask))) for mask in sweeps),
    }
    return {name: left_out(public, runs, each, simulate=simulate) for name, each in folds.items()}


def in_band(public: Public, runs: Runs, sources: LeftOutSources, residuals: Array) -> Array:
    """1 where the measurement lies in the band, 0 where it does not, and NaN where there is none."""
    inside = np.full_like(residuals, np.nan)
    for name in np.unique(public.source):
        mask = public.source == name
        powers = widenings(runs.select(mask), runs.select(~mask))
        bands = sources.bands(without=name)
        spans = np.array([bands[kind.band].spans for kind in runs.kind[mask]]).transpose(1, 2, 0)
        for at, span in zip((TTFT, TPOT, THROUGHPUT), spans, strict=True):
            ratio = np.exp(residuals[at, mask] * (1 if at == THROUGHPUT else -1) / powers)
            inside[at, mask] = np.where(np.isnan(ratio), np.nan, (span[0] <= ratio) & (ratio <= span[1]))
    return inside


def capacity_errors(data: Path) -> Array:
    errors = []
    for row in read_cases(data / "serving" / "other" / f"{CAPACITIES}.csv"):
        memory = deployment_for(request_for(data, row)).memory(Workload(1, 1))
        errors.append(abs(memory.kv_bytes / 2**30 / row.number("measured_kv_gib") - 1))
    return np.array(errors)


def cells(values: Array, summary=np.median, figures=SHOWN, form: str = ".1%") -> list[str]:
    known = [row[np.isfinite(row)] for row in values[list(figures)]]
    return [format(summary(row), form) if len(row) else "" for row in known]


def count(values: Array) -> str:
    return f"{np.isfinite(values).any(0).sum():,}"


def print_table(header: list[str], lines: list[list[str]]) -> None:
    print("\n".join("| " + " | ".join(line) + " |" for line in (header, ["---"] * len(header), *lines)), end="\n\n")


def misses(errors: Mapping[str, Array]) -> list[str]:
    return [
        f"{HEADINGS[1 + SHOWN.index(at)]} with {name} left out"
        for name, targets in TARGETS.items()
        for at, target in targets.items()
        if np.nanmedian(errors[name][at]) > target
    ]


def report(public: Public, runs: Runs, errors: Mapping[str, Array], inside: Array) -> None:
    lines = []
    for name, each in errors.items():
        lines.append([name, count(each), *cells(each)])
        lines.append(
            ["its target", "", *(format(TARGETS[name][at], ".0%") if at in TARGETS[name] else "" for at in SHOWN)]
        )
        lines.append(["its 90th percentile", "", *cells(each, lambda row: np.quantile(row, 0.9), form=".0%")])
    print_table(["Left out", *HEADINGS], lines)

    def by(labels: np.ndarray, *columns: Array) -> list[list[str]]:
        masks = {str(label): labels == label for label in np.unique(labels)}
        return [
            [label, count(columns[0][:, mask]), *(cell for each in columns for cell in cells(each[:, mask]))]
            for label, mask in masks.items()
        ]

    lines = [*by(public.source, errors["source"]), ["all", count(errors["source"]), *cells(errors["source"])]]
    for line in lines:
        held = inside[:, (public.source == line[0]) | (line[0] == "all")]
        line.append(" / ".join(cell or "-" for cell in cells(held, np.mean, SHOWN[:3], ".0%")))
    print_table(["Source left out", *HEADINGS, "Inside the band"], lines)
    regimes = np.array([next(name for name in REGIMES if name in kind.traits) for kind in runs.kind])
    vendors = np.array([context["vendor"] or "nvidia" for context in runs.contexts])[runs.context]
    for name in ("source", "model"):
        print_table([f"One {name} left out", *HEADINGS], by(regimes, errors[name]) + by(vendors, errors[name]))
    print_table(["Model left out", *HEADINGS], by(public.model, errors["model"]))

    first = public.source == FIRST_SOURCE
    peer = np.array([[row.number(f"peer_{name}_ms") or np.nan for row in public.rows] for name in ("ttft", "tpot")])
    tpot, ttft = cells(np.abs(peer / 1e3 / runs.measured[:2] - 1)[:, first], figures=SHOWN[:2])
    print(f"aiconfigurator on {count(peer)} runs of {FIRST_SOURCE}.csv: TPOT {tpot}, TTFT {ttft}.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="holds serving/ and model_configs/")
    parser.add_argument(
        "--fixed-order", action="store_true", help="quicker: left-out runs keep the order of their first simulation"
    )
    arguments = parser.parse_args()
    gc.set_threshold(100_000)  # a simulation makes many objects, and next to no cycles
    public = read_public(arguments.data)
    runs = simulate_all(public.measurements, default_calibration())
    return judge(arguments.data, public, runs, simulate=not arguments.fixed_order)


def judge(data: Path, public: Public, runs: Runs, *, simulate: bool) -> int:
    print(f"Median absolute errors on {len(runs):,} runs:\n")
    sources = LeftOutSources(runs, public.source)
    residuals = cross_validate(public, runs, sources, simulate=simulate)
    errors = {name: absolute_errors(each) for name, each in residuals.items()}
    inside = in_band(public, runs, sources, residuals["source"])
    report(public, runs, errors, inside)

    missed = misses(errors)
    if not all(COVERAGE[0] <= np.nanmean(row) <= COVERAGE[1] for row in inside[: THROUGHPUT + 1]):
        missed.append("the band")
    capacities = np.quantile(capacity_errors(data), [0.5, 0.9])
    print("vLLM's cache sizes: {:.1%} at the median, and {:.1%} at the 90th percentile.".format(*capacities))
    if (capacities > CAPACITY_TARGETS).any():
        missed.append("cache sizes")
    print(f"Missed: {'; '.join(missed)}." if missed else "Every target is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
