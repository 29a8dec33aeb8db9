"""The constants that are fitted to serving runs: what each means, and what is believed of it before any fit.

A constant's value is its base times a factor for each scope that applies, such as `launch_us[engine=vllm]`. A factor
that was never fitted is 1, so an unseen engine, device or format gets the typical value. No scope names a model or a
source of measurements.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

Context = Mapping[str, str]
# `vendor` is empty for NVIDIA, whose kernels the curves were timed on.
CONTEXT_KEYS = ("engine", "vendor", "architecture", "device", "gemm", "experts")
_NEXT_KEY = f",(?=(?:{'|'.join(CONTEXT_KEYS)})=)"  # a device's name may hold a comma


@dataclass(frozen=True)
class Constant:
    prior: float
    spread: float  # standard deviation of the prior's logarithm
    meaning: str
    scopes: Mapping[str, float] = field(default_factory=dict)  # context keys joined by "+" -> spread of that factor


_ENGINE, _FORMAT = "engine", "gemm"
MEASURED = {
    "kernel_time": Constant(
        1.0,
        0.02,
        "All of a step's kernels, over the sum of the causes below",
        {"vendor": 0.1, "engine+vendor": 0.2, "experts": 0.1},
    ),
    "gemm_memory": Constant(1.0, 0.1, "A memory-bound GEMM in an engine, over its time alone", {_FORMAT: 0.1}),
    "gemm_compute": Constant(1.0, 0.2, "The same for a compute-bound GEMM", {_FORMAT: 0.1}),
    "expert_memory": Constant(1.0, 0.1, "The same for reading the experts' weights"),
    "expert_compute": Constant(1.0, 0.3, "The same for the experts' arithmetic"),
    "attention_decode": Constant(1.0, 0.2, "The same for decode attention"),
    "attention_prefill": Constant(1.0, 0.2, "The same for prefill attention and scans"),
    "sparse_attention": Constant(1.5, 0.3, "Sparse attention and its indexer, over dense kernels of the same work"),
    "pointwise": Constant(1.2, 0.3, "Norms and other streaming kernels, over a GEMM that reads as much"),
    "scatter": Constant(1.5, 0.4, "The same for routing tokens to experts and back", {_ENGINE: 0.3}),
    "transfer": Constant(1.0, 0.2, "A collective's transfer in an engine, over its time alone"),
    "collective_floor": Constant(1.5, 0.4, "A collective's latency with the wait for the slowest rank, over alone"),
    "dispatch": Constant(1.0, 0.2, "Sending tokens to other ranks' experts, over NCCL's all-to-all of as many bytes"),
    "dispatch_floor": Constant(1.5, 0.4, "The same for its latency"),
    "kernel_floor": Constant(1.0, 0.3, "The fixed time of GEMM and attention kernels, over alone"),
    "expert_floor": Constant(2.5, 0.4, "The same for experts, with the sorting around them"),
    "quantised_floor": Constant(0.3, 0.5, "Share of a quantised GEMM's extra fixed time that a CUDA graph keeps"),
    "small_kernel": Constant(1.0, 0.4, "A small kernel, over the device's shortest one", {_ENGINE: 0.3}),
    "expert_evenness": Constant(1.0, 0.7, "Gamma shape of the experts' popularity: large is uniform"),
    "expert_imbalance": Constant(1.0, 0.25, "Deviation of the tokens that an expert gets, over their mean"),
    "balanced_share": Constant(0.25, 0.3, "Share of the ranks' imbalance that expert load balancing leaves"),
    "yearly_gain": Constant(1.3, 0.2, "Fixed kernel and host times of a release, over those of a year later"),
    "step_us": Constant(300, 0.7, "Host time per step that the GPU waits for"),
    "sequence_us": Constant(5, 0.7, "Sampling time per running request per step"),
    "schedule_us": Constant(1000, 0.5, "Host time to plan a step, which overlap scheduling hides"),
    "message_us": Constant(15, 0.7, "The same for each message to a client"),
    "draft_us": Constant(400, 0.7, "Host and sampling time for each drafted token, which the GPU waits for"),
    "launch_us": Constant(
        500,
        0.7,
        "Host time to launch one layer outside a CUDA graph",
        {"architecture": 0.4, "engine+architecture": 0.3},
    ),
    "intricate_launch": Constant(2.0, 0.5, "That time for a layer with latent attention or a scan, over a plain one"),
    "expert_launch": Constant(1.0, 0.5, "What experts add to that time, as a share of a plain layer's"),
    "serial_launch": Constant(0.1, 0.5, "Preparing such a step before its first kernel, over the time to launch it"),
    "piecewise_launch": Constant(0.4, 0.5, "Share of that time which is left where only attention is outside graphs"),
    "intake_ms": Constant(1.5, 0.3, "Time for which a request keeps the one frontend process busy"),
    "intake_token_us": Constant(0.5, 0.7, "The same for each token of its prompt"),
    "frontend_ms": Constant(10, 0.7, "HTTP, templating and hand-over, per request"),
    "tokenize_us": Constant(3, 0.7, "Tokenising and copying, per prompt token"),
    "streaming_us": Constant(200, 0.7, "The same for each other request that is being streamed to"),
    "handover_ms": Constant(50, 0.7, "With separate pools: the router, and the handshake before a cache is sent"),
}
# Those of the closed form, a search's first pass. They are fitted to the simulator, and no estimate depends on them.
FIRST_PASS = {
    "batch_setup": Constant(0.05, 0.7, "Further wait for a prefill batch, over its launch time"),
    "wait_steps": Constant(2.0, 0.4, "Decode steps that pass before a first token leaves", {_ENGINE: 0.4}),
    "start_share": Constant(0.05, 0.4, "Share of the other clients' prompts ahead of one, from the common start"),
    "start_ms": Constant(0.1, 0.7, "Frontend queueing per other client", {_ENGINE: 0.7}),
    "collisions": Constant(1.5, 0.4, "Prompts ahead of a new one when prefill takes all the time", {_ENGINE: 0.15}),
    "step_tokens": Constant(300, 0.7, "Prompt tokens that take as long as one decode step"),
    "gather_steps": Constant(2.0, 0.7, "Steps over which arrivals gather into one prefill batch"),
    "equal_length_tokens": Constant(700, 0.2, "Output length up to which benchmarks use requests of equal length"),
    "lane_coupling": Constant(0.3, 0.5, "Exponent: how far one DP rank's or microbatch's prefill stalls the others"),
    "queue_share": Constant(0.9, 0.2, "Share of the steady-state wait for admission that a finite run sees"),
}
CONSTANTS = MEASURED | FIRST_PASS


def factor_names(name: str, context: Context) -> Iterator[tuple[str, float]]:
    """The scoped factors of constant `name` that apply in `context`, each with its prior's spread."""
    for scope, spread in CONSTANTS[name].scopes.items():
        keys = scope.split("+")
        if all(context.get(key) for key in keys):
            yield scoped_name(name, {key: context[key] for key in keys}), spread


def scoped_name(name: str, scope: Context) -> str:
    return f"{name}[{','.join(f'{key}={value}' for key, value in scope.items())}]"


def local_name(name: str, context: Context) -> str:
    """The factor that a user's own runs set: it touches no other device or engine."""
    return scoped_name(name, {"device": context["device"], "engine": context["engine"]})


@functools.lru_cache(maxsize=4096)
def _parsed(name: str) -> tuple[str, frozenset[tuple[str, ...]]]:
    base, _, scope = name.removesuffix("]").partition("[")
    return base, frozenset(tuple(pair.split("=", 1)) for pair in re.split(_NEXT_KEY, scope) if pair)


def resolve(values: Mapping[str, float], context: Context) -> dict[str, float]:
    """Every constant's value in `context`. A stored factor applies by its own scope, which no fit may use today."""
    resolved = {name: values.get(name, constant.prior) for name, constant in CONSTANTS.items()}
    facts = set(context.items())
    for name, value in values.items():
        base, scope = _parsed(name)
        if scope and scope <= facts:
            resolved[base] *= value
    return resolved
