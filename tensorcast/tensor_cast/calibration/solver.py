"""Robust least squares for the constants, with priors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensor_cast.calibration.constants import MEASURED, Constant, Context, factor_names, local_name
from tensor_cast.calibration.curves import Array
from tensor_cast.calibration.runs import Runs

# For each figure, the error beyond which a run counts less and less.
NOISE = np.array([[0.12], [0.06], [0.09], [0.4]])
MAX_EVALUATIONS = 40
_DELTA = 1e-5


@dataclass(frozen=True)
class Loss:
    """Cauchy's, on errors in units of NOISE."""

    weight: float  # of a campaign of one run, beside the priors
    campaign_power: float  # n runs of one campaign weigh as n to this power


# Runs of one campaign share flags and software that nobody recorded, so they count as fewer.
SHARED_LOSS = Loss(0.6, campaign_power=0.9)
# The user will run with the same flags again, so what their runs share is signal.
LOCAL_LOSS = Loss(1.0, campaign_power=1.0)


@dataclass(frozen=True)
class Unknown:
    """A factor on one constant, in some contexts."""

    name: str
    constant: str
    spread: float
    contexts: tuple[int, ...]


def shared_unknowns(table: Mapping[str, Constant], contexts: Sequence[Context], present: list[int]) -> list[Unknown]:
    unknowns = []
    for name, constant in table.items():
        unknowns.append(Unknown(name, name, constant.spread, tuple(present)))
        factors: dict[tuple[str, float], list[int]] = {}
        for context in present:
            for factor in factor_names(name, contexts[context]):
                factors.setdefault(factor, []).append(context)
        unknowns += [Unknown(factor, name, spread, tuple(where)) for (factor, spread), where in factors.items()]
    return unknowns


def fit_shared(runs: Runs) -> dict[str, float]:
    """Every constant from its prior alone: the fit that ships."""
    unknowns = shared_unknowns(MEASURED, runs.contexts, np.unique(runs.context).tolist())
    return _fit(runs, {name: constant.prior for name, constant in MEASURED.items()}, unknowns, SHARED_LOSS)


def fit_local(runs: Runs, base: Mapping[str, float]) -> dict[str, float]:
    """Factors on `base` for the runs' own devices and engines. Estimates for any other stay as they were."""
    unknowns = []
    for name, constant in MEASURED.items():
        factors: dict[str, list[int]] = {}
        for context in np.unique(runs.context).tolist():
            factors.setdefault(local_name(name, runs.contexts[context]), []).append(context)
        # A new device may be far less efficient than any that the priors were written for.
        spread = max(constant.spread, 0.3)
        unknowns += [Unknown(factor, name, spread, tuple(where)) for factor, where in factors.items()]
    return _fit(runs, base, unknowns, LOCAL_LOSS)


def _fit(runs: Runs, start: Mapping[str, float], unknowns: list[Unknown], loss: Loss) -> dict[str, float]:
    weight = (
        loss.weight
        * np.bincount(runs.campaign)[runs.campaign] ** (loss.campaign_power - 1)
        * np.isfinite(runs.measured)
    )
    factors = solve(lambda c: runs.residuals(c) / NOISE, runs.constants(start), runs.context, unknowns, weight)
    return {**start, **{name: float(f"{start.get(name, 1.0) * factor:.4g}") for name, factor in factors.items()}}


def solve(
    errors: Callable[[Mapping[str, Array]], Array],
    start: Mapping[str, Array],
    context: np.ndarray,
    unknowns: list[Unknown],
    weight: Array,
) -> dict[str, float]:
    """Each unknown factor. `errors` takes each constant's value in each context, and gives [figures, runs]."""
    names, base = list(start), np.log(np.array(list(start.values())))
    applies = np.array([np.isin(np.arange(base.shape[1]), unknown.contexts) for unknown in unknowns], dtype=float)
    owner = np.array([names.index(unknown.constant) for unknown in unknowns])
    of_constant = (owner == np.arange(len(names))[:, None]).astype(float)
    spreads = np.array([unknown.spread for unknown in unknowns])
    known = weight > 0
    weights, count = weight[known], int(known.sum())
    of_error = applies[:, np.broadcast_to(context, known.shape)[known]] * spreads[:, None] / _DELTA

    # The solver works on each logarithm in units of its prior's spread.
    def constants(x: Array) -> dict[str, Array]:
        return dict(zip(names, np.exp(base + (of_constant * (x * spreads)) @ applies), strict=True))

    def jacobian(x: Array) -> Array:
        # A run's error depends on its own constants alone, so one pass per constant gives the slope for every factor.
        at = constants(x)
        here = errors(at)[known]
        slopes = np.array([errors({**at, name: at[name] * np.exp(_DELTA)})[known] - here for name in names])
        return np.vstack([(slopes[owner] * of_error).T, np.eye(len(x))])

    def loss(squares: Array) -> Array:
        """With its slope. A curvature of zero makes each step one of reweighted least squares, which is steady."""
        rho = np.array([squares, np.ones_like(squares), np.zeros_like(squares)])
        rho[:2, :count] = weights * np.log1p(squares[:count]), weights / (1 + squares[:count])
        return rho

    from scipy.optimize import least_squares  # Slow to import, and an estimate needs none of it.

    result = least_squares(
        lambda x: np.concatenate([errors(constants(x))[known], x]),
        np.zeros(len(unknowns)),
        jacobian,
        loss=loss,
        ftol=3e-4,
        max_nfev=MAX_EVALUATIONS,
    )
    return {unknown.name: float(factor) for unknown, factor in zip(unknowns, np.exp(result.x * spreads), strict=True)}


def folds_of(groups: np.ndarray, count: int | None = None) -> Iterator[np.ndarray]:
    """Masks of the runs to leave out. A group is never split; without `count`, each is a fold of its own."""
    distinct = np.random.default_rng(0).permutation(np.unique(groups))
    count = min(count or len(distinct), len(distinct))
    return (np.isin(groups, distinct[fold::count]) for fold in range(count))
