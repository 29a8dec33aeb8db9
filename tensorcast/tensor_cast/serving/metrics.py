"""Reads from a simulated run what a benchmark would report."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tensor_cast.serving.request import Workload
from tensor_cast.serving.result import Percentiles, Timeline
from tensor_cast.simulation.run import Run

TIMELINE_POINTS = 120
# A load exceeds capacity if requests start this much more slowly than they come, and their wait keeps growing.
LEAST_SHORTFALL = 0.02
LEAST_GROWTH = 1.3
FEWEST_REQUESTS_FOR_A_TREND = 20
FULL_CACHE = 0.8  # schedulers keep room for the output of what they admit


def percentiles(seconds: np.ndarray) -> Percentiles:
    return Percentiles(*(value * 1e3 for value in _quantiles(seconds, 0.5, 0.9, 0.99)))


def _quantiles(values: np.ndarray, *levels: float) -> list[float]:
    """As numpy's `quantile` gives them, which takes longer than a short simulation."""
    ordered, last = np.sort(values), len(values) - 1
    places = [divmod(level * last, 1) for level in levels]
    return [(1 - part) * ordered.item(int(low)) + part * ordered.item(min(int(low) + 1, last)) for low, part in places]


def _mean(values: np.ndarray) -> float:
    return float(np.add.reduce(values)) / len(values)  # a third of the time of `mean`, on a short run


def tpot_seconds(run: Run) -> np.ndarray:
    """NaN for a request with one token."""
    done = run.requests
    return (done.finished - done.first_token) / np.where(done.output > 1, done.output - 1, np.nan)


def figures(run: Run, workload: Workload, step_seconds: float) -> dict[str, Any]:
    """Fields of an Estimate. Where no request has a second token, TPOT is `step_seconds`."""
    done, sent = run.requests, len(run.arrivals)
    ttft, tpot, decodes = done.first_token - done.sent, tpot_seconds(run), done.output > 1
    gaps, stall, latency = np.array([step_seconds]), 0.0, done.finished - done.sent
    if decodes.any():
        gaps = tpot[decodes]
        stall = _mean(np.minimum(np.maximum(done.stall[decodes] / (done.output[decodes] - 1), 0), gaps))
    mean_ttft, mean_tpot, transfer = _mean(ttft), _mean(gaps), _mean(done.transfer)
    frontend, prefill = _mean(done.ready - done.sent), _mean(done.prefilled - done.started)
    queue = max(mean_ttft - frontend - prefill - transfer, 0.0)
    ttft_parts = {"frontend": frontend, "queue": queue, "prefill": prefill, "kv_transfer": transfer}
    duration = float(done.finished.max())
    found: dict[str, Any] = {
        "ttft_ms": mean_ttft * 1e3,
        "tpot_ms": mean_tpot * 1e3,
        "request_latency_ms": _mean(latency) * 1e3,
        "ttft_percentiles_ms": percentiles(ttft),
        "tpot_percentiles_ms": percentiles(gaps),
        "latency_percentiles_ms": percentiles(latency),
        "ttft_parts_ms": {name: seconds * 1e3 for name, seconds in ttft_parts.items()},
        "tpot_parts_ms": {"decode": (mean_tpot - stall) * 1e3, "prefill_stall": stall * 1e3},
        "requests_per_s": len(ttft) / duration,
        "output_tokens_per_s": float(done.output.sum()) / duration,
        "duration_s": duration,
        "requests": sent,
        "rejected_requests": len(run.rejected),
        "preemptions": int(done.preemptions.sum()),
        "cached_share": float(done.cached.sum() / done.prompt.sum()),
        "mean_prompt_tokens": _mean(done.prompt),
        "mean_output_tokens": _mean(done.output),
        "peak_kv_use": float(_kv_use(run).max()),
    }
    if span := float(run.arrivals[-1]):
        found["offered_requests_per_s"] = (sent - 1) / span
        if (served := rate_if_behind(run)) is not None:
            found["overloaded"], found["capacity_requests_per_s"] = True, served
    if workload.goodput_ttft_ms or workload.goodput_tpot_ms:
        late = (ttft * 1e3 > (workload.goodput_ttft_ms or np.inf)) | (tpot * 1e3 > (workload.goodput_tpot_ms or np.inf))
        good = int((~late).sum())
        found["goodput_share"], found["goodput_requests_per_s"] = good / sent, good / duration
    return found


def rate_if_behind(run: Run) -> float | None:
    """The rate at which requests got their first token in the run's second half, if they fell ever further behind."""
    due = run.arrivals[run.requests.number.astype(int)]
    wait, count = run.requests.first_token - due, len(due)
    if count < FEWEST_REQUESTS_FOR_A_TREND or not due[-1]:
        return None
    middle, end = slice(count * 4 // 10, count * 5 // 10), slice(count * 9 // 10, count)
    before, after = _quantiles(wait[middle], 0.5)[0], _quantiles(wait[end], 0.5)[0]
    elapsed = _quantiles(due[end], 0.5)[0] - _quantiles(due[middle], 0.5)[0]
    if after - before <= LEAST_SHORTFALL * elapsed or after < LEAST_GROWTH * before:
        return None
    return count / 2 / (elapsed + after - before)


def limit_reached(run: Run, max_running: int, microbatches: int) -> str | None:
    """The limit on admission that a server which decodes ran into."""
    decodes = run.steps.decoding > 0
    if decodes.any() and (run.steps.decoding.max() + 1) * microbatches >= max_running:
        return "max_running"
    return "kv_capacity" if decodes.any() and _kv_use(run)[decodes].max() > FULL_CACHE else None


def peak_running(run: Run) -> int:
    """In one microbatch of one rank: its largest batch, and the most prompts that one step started beside it."""
    steps = run.steps
    servers = np.zeros(len(run.kv_capacity), dtype=bool)
    servers[run.requests.decode_server.astype(int)] = True
    decodes = servers[steps.server.astype(int)]
    return int(steps.decoding[decodes].max(initial=0) + steps.prompts[decodes].max(initial=0))


def usual_batch(run: Run) -> float:
    """The requests in the median step that decodes, on its busiest rank."""
    order = run.steps.decoding.argsort()
    sizes = run.steps.decoding[order]
    steps = (run.steps.steps[order] * (sizes > 0)).cumsum()
    return float(sizes[np.searchsorted(steps, steps[-1] / 2)])


def with_more_clients(run: Run, more: int) -> Run:
    """A closed loop that already had a queue. Further clients lengthen it by the time that it takes to serve them."""
    done = run.requests
    if not len(done.number):
        return run
    longer = more * done.finished.max() / len(done.number)
    # The first request of each client waits only for those ahead of it.
    first = np.flatnonzero(done.sent == 0)
    earlier = np.full(len(done.sent), longer)
    earlier[first] *= np.arange(len(first)) / len(first)
    return replace(run, requests=done._replace(sent=done.sent - earlier, ready=done.ready - earlier))


def _kv_use(run: Run) -> np.ndarray:
    return np.minimum(run.steps.kv_tokens / run.kv_capacity[run.steps.server.astype(int)], 1.0)


def timeline(run: Run) -> Timeline:
    done, steps = run.requests, run.steps
    edges = np.linspace(0, done.finished.max(), TIMELINE_POINTS + 1)
    width = edges[1]

    def mean(starts: np.ndarray, ends: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """In each interval, the mean total weight of the spans that are open."""
        times = np.concatenate([starts, ends])
        order = times.argsort()
        levels = np.concatenate([np.ones(len(starts)) * weights, -np.ones(len(ends)) * weights])[order].cumsum()
        area = np.concatenate([[0.0], (levels[:-1] * np.diff(times[order])).cumsum()])
        return np.maximum(np.diff(np.interp(edges, times[order], area)) / width, 0)

    # A request that a client held back at its cap waits too.
    due = run.arrivals[done.number.astype(int)] if run.arrivals[-1] else done.sent
    waiting = mean(due, done.started) + mean(done.prefilled, done.first_token)
    # The microbatches of one stretch each have a record.
    first = np.concatenate([[True], (np.diff(steps.start) != 0) | (np.diff(steps.server) != 0)])
    holders = np.unique(done.decode_server)
    chosen = first & np.isin(steps.server, holders)
    start, end = steps.start[chosen], (steps.start + steps.seconds)[chosen]
    columns = (
        edges[:-1] + width / 2,
        np.histogram(due, edges)[0] / width,
        waiting,
        mean(done.started, done.prefilled) + mean(done.first_token, done.finished),
        mean(start, end, _kv_use(run)[chosen]) / len(holders),
        mean(steps.start[first], (steps.start + steps.seconds)[first]) / len(run.kv_capacity),
    )
    return Timeline(*(tuple(column.tolist()) for column in columns))
