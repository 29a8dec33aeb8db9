"""How far from an estimate a measurement may lie, and what makes that wider or narrower."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tensor_cast.calibration.curves import Array
from tensor_cast.traffic.lengths import Spread, parse_lengths

if TYPE_CHECKING:
    from tensor_cast.serving.deployment import Deployment
    from tensor_cast.serving.request import Workload

Span = tuple[float, float]
# A band's logarithm grows by up to this share where few campaigns have a trait of the estimate, and by half as much
# where there are HALVING_CAMPAIGNS. Both are judgement: the bands are then sized to hold 80% with them.
THIN_WIDENING, HALVING_CAMPAIGNS = 0.25, 3
UNMEASURED_WIDENING = 2.0  # on a device of which not even kernels were timed
LIKE_FACTOR = 2.0  # by which lengths and load may lie outside those of a user's runs
FEWEST_REQUESTS_A_CLIENT = 3  # a closed loop with fewer is a burst
ANY, UNEVEN = "any", "uneven"  # the two bands that ship
EVEN_LENGTHS = 0.5  # the shortest of even lengths, over the longest
_VARIED = "varied lengths"  # earlier calibrations do not say which of their runs had them


@dataclass(frozen=True)
class Kind:
    """What runs must share to be alike, and the spans of their prompt length, output length and load."""

    setup: str  # a digest of the model, its precision and the engine's release
    traits: tuple[str, ...]
    spans: tuple[Span, ...]

    @property
    def band(self) -> str:
        """Errors are larger for bursts, rates and lengths that vary widely than for a steady loop of like requests."""
        return ANY if "closed loop" in self.traits and _VARIED not in self.traits else UNEVEN

    def is_near(self, other: Kind) -> bool:
        pairs = zip(self.spans, other.spans, strict=True)
        near = all(low / LIKE_FACTOR <= size <= high * LIKE_FACTOR for (low, high), (size, _) in pairs)
        return near and self.setup == other.setup and {*self.traits, _VARIED} == {*other.traits, _VARIED}


@dataclass(frozen=True)
class Bands:
    """Measured over predicted: the 10th and 90th percentiles on runs that were left out of the fit."""

    ttft: Span
    tpot: Span
    throughput: Span | None = None  # None: the inverse of TPOT's
    like: tuple[Kind, ...] = ()  # of a user's own bands, the runs that they hold for; empty for any

    @property
    def spans(self) -> tuple[Span, Span, Span]:
        return self.ttft, self.tpot, self.throughput or (1 / self.tpot[1], 1 / self.tpot[0])

    def widened(self, power: float) -> Bands:
        ttft, tpot, throughput = ((low**power, high**power) for low, high in self.spans)
        return Bands(ttft, tpot, throughput)


def regime_of(workload: Workload) -> str:
    clients = workload.concurrency if workload.is_closed else workload.max_concurrency
    if clients:
        return "burst" if (workload.requests or np.inf) < FEWEST_REQUESTS_A_CLIENT * clients else "closed loop"
    return "burst" if workload.arrivals == "burst" else "open loop"


@functools.lru_cache(maxsize=256)
def _digest(*setup: Hashable) -> str:
    return hashlib.sha256(repr(setup).encode()).hexdigest()[:16]


def _is_even(spread: Spread) -> bool:
    return spread.kind == "uniform" and spread.low >= EVEN_LENGTHS * spread.high


def kind_of(deployment: Deployment, workload: Workload) -> Kind:
    request, worker, usual = deployment.request, deployment.worker, workload.typical()
    traits = {
        worker.device.name: True,
        regime_of(workload): True,
        "experts" if worker.model.facts.experts else "dense": True,
        "separate pools": request.pools,
        "speculation": request.speculation,
        "pipelines": any(each.layout.pp > 1 for each in deployment.workers),
        "several nodes": worker.layout.tp * worker.layout.dp > worker.device.devices_per_node,
        "cached prefixes": workload.prefix_hit_rate or (workload.traffic and workload.traffic.blocks),
        "images": workload.image_tokens,
        _VARIED: workload.traffic or not all(map(_is_even, parse_lengths(workload.spread))),
    }
    setup = _digest(worker.model.facts, worker.context["gemm"], worker.context["experts"], worker.engine.release)
    load = workload.request_rate or workload.max_concurrency or (workload.is_closed and workload.concurrency)
    sizes = usual.prompt_tokens, usual.osl, load or workload.requests or 1
    names = tuple(name for name, present in traits.items() if present)
    return Kind(setup, names, tuple((size, size) for size in sizes))


def merged(kinds: Iterable[Kind]) -> tuple[Kind, ...]:
    alike: dict[tuple[str, tuple[str, ...]], list[tuple[Span, ...]]] = {}
    for kind in kinds:
        alike.setdefault((kind.setup, kind.traits), []).append(kind.spans)
    return tuple(
        Kind(
            *key,
            tuple((min(low for low, _ in each), max(high for _, high in each)) for each in zip(*spans, strict=True)),
        )
        for key, spans in alike.items()
    )


def coverage_of(kinds: Sequence[Kind], campaigns: Sequence[int]) -> dict[str, int]:
    """The number of campaigns that have each trait."""
    pairs = {(trait, campaign) for kind, campaign in zip(kinds, campaigns, strict=True) for trait in kind.traits}
    return dict(sorted(Counter(trait for trait, _ in pairs).items()))


def widening(kind: Kind, coverage: Mapping[str, int], *, device_measured: bool = True) -> float:
    fewest = min(coverage.get(trait, 0) for trait in kind.traits)
    return 1 + THIN_WIDENING / (1 + fewest / HALVING_CAMPAIGNS) if device_measured else UNMEASURED_WIDENING


def bands_of(
    residuals: Array, weights: Array | None = None, default: Bands | None = None, fewest: int = 1, tail: float = 0.1
) -> Bands:
    """From left-out residuals, as `attribution.FIGURES`. A figure with fewer than `fewest` keeps its `default`."""
    spans = []
    # Throughput is held as its inverse.
    for at, row in enumerate((-residuals[0], -residuals[1], residuals[2])):
        known = np.isfinite(row)
        if default is not None and known.sum() < fewest:
            spans.append(default.spans[at])
            continue
        each = None if weights is None else weights[known]
        low, high = np.exp(np.quantile(row[known], [tail, 1 - tail], method="inverted_cdf", weights=each))
        spans.append((round(float(np.clip(low, 0.01, 1)), 3), round(float(np.clip(high, 1, 100)), 3)))
    return Bands(spans[0], spans[1], spans[2])
