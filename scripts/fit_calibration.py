"""Fits the calibration that ships with the package.

    python scripts/fit_calibration.py DATA

DATA holds kernel_timings/, serving/ and model_configs/. The runs are simulated under the constants that ship now, so
run it again if it says that they moved far.
"""

from __future__ import annotations

import argparse
import gc
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
from serving_runs import LeftOutSources, Public, read_public, simulate_all

from tensor_cast.calibration import Calibration, default_calibration
from tensor_cast.calibration.bands import coverage_of
from tensor_cast.calibration.constants import FIRST_PASS, MEASURED, resolve
from tensor_cast.calibration.document import DEFAULT_PATH, figures
from tensor_cast.calibration.runs import Runs
from tensor_cast.calibration.solver import NOISE, fit_shared, shared_unknowns, solve
from tensor_cast.device import get_device
from tensor_cast.serving.closed_loop import Load, latencies
from tensor_cast.serving.deployment import deployment_for

SOURCE = (
    "Fitted to kernel timings and serving runs from NVIDIA's aiconfigurator, InferenceMAX, GPUStack, the SGLang "
    "cookbook, dstack and TensorRT-LLM (Apache-2.0), and BLIS."
)


def fit_first_pass(public: Public, runs: Runs, calibration: Calibration) -> dict[str, float]:
    """The closed form's own constants, fitted to the simulator on the runs that the closed form describes."""
    requests = [each.request for each in public.measurements]
    chosen = np.array([each.workload.is_closed and not (each.pools or each.workload.requests) for each in requests])
    loads = []
    for request in (each for each, taken in zip(requests, chosen, strict=True) if taken):
        worker = deployment_for(replace(request, calibration=calibration)).worker
        loads.append(worker.steps(request.workload.typical(), [request.workload.concurrency]).load)
    load = Load(*(np.concatenate([getattr(each, field.name) for each in loads], axis=-1) for field in fields(Load)))
    runs = runs.select(chosen)
    by_context = runs.constants(calibration.constants)
    simulated = (np.exp(runs.residuals(by_context)) * runs.measured)[:2]
    fixed = {name: value[runs.context] for name, value in by_context.items()}

    def errors(constants):
        result = latencies(load, fixed | {name: value[runs.context] for name, value in constants.items()})
        return np.log(np.array([result.ttft, result.tpot]) / simulated) / NOISE[:2]

    start = {name: np.array([resolve({}, context)[name] for context in runs.contexts]) for name in FIRST_PASS}
    unknowns = shared_unknowns(FIRST_PASS, runs.contexts, np.unique(runs.context).tolist())
    factors = solve(errors, start, runs.context, unknowns, np.full(simulated.shape, 0.2))
    return {name: float(f"{resolve({}, runs.contexts[0]).get(name, 1) * each:.4g}") for name, each in factors.items()}


def fit(public: Public, runs: Runs, start: Calibration) -> Calibration:
    sources = LeftOutSources(runs, public.source)
    devices = sorted({context["device"] for context in runs.contexts})
    calibration = replace(
        start,
        constants=fit_shared(runs),
        bands=sources.bands(),
        served={name: figures(get_device(name)) for name in devices},
        source=SOURCE,
        coverage=coverage_of(runs.kind, runs.campaign),
    )
    return replace(calibration, constants={**calibration.constants, **fit_first_pass(public, runs, calibration)})


def main() -> None:
    from fit_calibration_kernels import fit_curves  # needs pandas and pyarrow

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=DEFAULT_PATH)
    arguments = parser.parse_args()

    gc.set_threshold(100_000)  # a simulation makes many objects, and next to no cycles
    start = replace(default_calibration(), curves=fit_curves(arguments.data / "kernel_timings"))
    public = read_public(arguments.data)
    runs = simulate_all(public.measurements, start)
    calibration = fit(public, runs, start)
    calibration.save(arguments.output)
    moved = np.nanmedian(np.abs(runs.residuals(runs.constants(calibration.constants)) - runs.simulated_residuals))
    numbers = sum(name.partition("[")[0] in MEASURED for name in calibration.constants)
    print(f"{arguments.output}: {numbers} numbers from {len(runs):,} runs. The median estimate moved by {moved:.1%}.")


if __name__ == "__main__":
    main()
