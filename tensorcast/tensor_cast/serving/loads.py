"""Turns a workload into the requests that the simulator sends."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tensor_cast.serving.request import Speculation, Workload
from tensor_cast.simulation.cluster import Load
from tensor_cast.traffic.lengths import parse_lengths
from tensor_cast.traffic.traffic import MAX_REQUESTS, MAX_TOKENS

REQUESTS_PER_CLIENT = 10
# At a rate, a run has enough requests for a 99th percentile, and lasts several times as long as one request.
FEWEST_REQUESTS_AT_A_RATE = 2000
MOST_REQUESTS_AT_A_RATE = 200_000
SECONDS_PER_OUTPUT_TOKEN = 0.15
BURSTY = 0.25
STAGGER_STEPS = 1.75  # between two clients of one rank
MOST_STAGGER = 0.9  # between the first client and the last, as a share of the output


def request_count(workload: Workload) -> int:
    if traffic := workload.traffic:
        return min(workload.requests or len(traffic), len(traffic))
    if workload.requests:
        return workload.requests
    if workload.request_rate:
        return requests_for(workload.request_rate, SECONDS_PER_OUTPUT_TOKEN * workload.osl)
    return min(REQUESTS_PER_CLIENT * workload.concurrency, MAX_REQUESTS)


def requests_for(rate: float, seconds: float) -> int:
    return min(max(math.ceil(rate * seconds), FEWEST_REQUESTS_AT_A_RATE), MOST_REQUESTS_AT_A_RATE)


def is_staggered(workload: Workload, mixed_batches: bool) -> bool:
    """Equal requests stay in groups that fill whole steps. Where steps mix prefill and decode, measured benchmarks of
    unstated lengths do not show that: their clients follow one another.
    """
    unstated = workload.lengths is None and workload.equal_lengths is None and not workload.traffic
    return unstated and mixed_batches and workload.concurrency > 1 and workload.spread == "equal"


def staggered(load: Load, lanes: int, chunk_tokens: int, tokens_per_step: float) -> Load:
    """Spreads the outputs of the clients' first requests around their mean, so that those end one after another."""
    count = int(min(load.clients, len(load.outputs)))
    clients, output = count / lanes, int(load.outputs[0])
    # Their prefills have spread them this far already.
    apart = (clients - 1) * min((load.prompts[0] - np.max(load.cached)) / chunk_tokens, 1)
    span = min((clients - 1) * STAGGER_STEPS * tokens_per_step, MOST_STAGGER * output) - apart * tokens_per_step
    if load.max_output:
        span = min(span, 2 * (load.max_output - output))
    outputs = load.outputs.copy()
    outputs[:count] += np.rint(np.linspace(-0.5, 0.5, count) * max(span, 0)).astype(np.int64)
    return replace(load, outputs=outputs)


def load_of(workload: Workload, speculation: Speculation | None) -> Load:
    count, traffic = request_count(workload), workload.traffic
    for_prompts, for_outputs, for_gaps, for_drafts = (partial(_stream, workload.seed, each) for each in range(4))
    if traffic:
        text, outputs = traffic.prompts[:count], np.minimum(traffic.outputs[:count], workload.max_osl or MAX_TOKENS)
    else:
        prompt_spread, output_spread = parse_lengths(workload.spread)
        text = prompt_spread.draw(workload.isl, count, for_prompts, MAX_TOKENS)
        outputs = output_spread.draw(workload.osl, count, for_outputs, workload.max_osl or MAX_TOKENS)
    prompts = text + workload.image_tokens
    return Load(
        arrivals=_arrivals(workload, count, for_gaps),
        prompts=prompts,
        outputs=outputs,
        clients=workload.concurrency if workload.is_closed else workload.max_concurrency or math.inf,
        cached=np.minimum(np.rint(text * workload.prefix_hit_rate).astype(np.int64), prompts - 1),
        pace=_pace(speculation, outputs, for_drafts()) if speculation else 1,
        blocks=traffic.blocks[:count] if traffic else (),
        block_tokens=traffic.block_tokens if traffic else 1,
        exact_lengths=not (traffic or workload.max_osl),
        max_output=workload.max_osl or 0,
    )


def _stream(seed: int, number: int) -> np.random.Generator:
    """Each quantity has a stream of its own, so that changing one leaves the others' draws alone."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(number,)))


def _arrivals(workload: Workload, count: int, rng: Callable[[], np.random.Generator]) -> np.ndarray:
    rate = workload.request_rate
    if workload.traffic and (recorded := workload.traffic.arrivals) is not None:
        times = recorded[:count]
    elif rate is None:
        return np.zeros(count)
    elif workload.arrivals == "constant":
        times = np.arange(count, dtype=float)
    else:
        gaps = rng().gamma(workload.burstiness or (BURSTY if workload.arrivals == "bursty" else 1.0), size=count)
        times = gaps.cumsum() - gaps[0]
    return times * ((count - 1) / rate / times[-1]) if rate and times[-1] else times


def _pace(speculation: Speculation, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Steps for each token. The number of steps that yield n tokens is near normal, by the renewal theorem."""
    mean = speculation.tokens_per_step
    square = sum((2 * k + 1) * speculation.acceptance_rate**k for k in range(speculation.draft_tokens + 1))
    deviation = np.sqrt(max(square - mean**2, 0) / mean**3 / np.maximum(outputs - 1, 1))
    return np.clip(1 / mean + deviation * rng.standard_normal(len(outputs)), 1 / (1 + speculation.draft_tokens), 1)
