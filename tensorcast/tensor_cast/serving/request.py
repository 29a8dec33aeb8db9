"""The question: a model on some hardware, under an engine, with a load."""

from __future__ import annotations

import bisect
import numbers
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tensor_cast import Layout, ModelSource
from tensor_cast.calibration import Calibration
from tensor_cast.device import DeviceProfile
from tensor_cast.errors import BadInput
from tensor_cast.spec import DRAFT_METHODS
from tensor_cast.traffic.lengths import parse_lengths
from tensor_cast.traffic.traffic import MAX_REQUESTS, MAX_TOKENS, Traffic
from tensor_cast.utils import check_choice

MAX_CONCURRENCY = 1_048_576
MAX_DRAFT_TOKENS = 32
MAX_WORKERS = 4096
MAX_KV_TOKENS = 2**40
DEEPEP_MODES = ("auto", "normal", "low_latency", "off")
MOE_KERNELS = ("tuned", "default")
ARRIVALS = ("poisson", "bursty", "constant", "burst")
ROUTERS = ("least_loaded", "round_robin", "cache_aware")
MAX_RATE = 1_000_000
# Benchmarks with shorter outputs than this usually have requests of equal length.
EQUAL_LENGTH_TOKENS = 700


def check_number(owner: Any, name: str, low: float, high: float, *, whole: bool = True, optional: bool = False) -> None:
    value = getattr(owner, name)
    if value is None and optional:
        return
    is_plain = type(value) is int or (type(value) is float and not whole)  # the abstract classes are slow to ask
    if not is_plain and (isinstance(value, bool) or not isinstance(value, numbers.Integral if whole else numbers.Real)):
        raise BadInput(f"{name} must be a {'whole ' * whole}number, not {value!r}.", field=name)
    if not low <= value <= high:
        raise BadInput(f"{name} must be from {low:,} to {high:,}, not {value}.", field=name)


def _check_flags(owner: Any, *names: str) -> None:
    for name in names:
        if not isinstance(getattr(owner, name), bool | None):
            raise BadInput(f"{name} must be true or false, not {getattr(owner, name)!r}.", field=name)


@dataclass(frozen=True)
class Workload:
    """By default a closed loop: each of `concurrency` clients sends its next request when its last one ends.

    With `request_rate`, a burst, or `traffic` that has times, requests come whether or not earlier ones have ended.
    """

    isl: int = 1024
    osl: int = 1024
    concurrency: int = 1  # over the whole deployment
    prefix_hit_rate: float = 0.0  # share of each prompt's text that is already in the cache
    image_tokens: int = 0  # per request, on top of `isl`
    # True: every request has exactly these lengths. False: they vary a little. None: as benchmarks are usually run,
    # which is equal for short outputs and varied for long ones.
    equal_lengths: bool | None = None
    lengths: str | None = None  # their spread around `isl` and `osl`, such as "uniform 0.8-1.0" or "equal/long-tail"
    requests: int | None = None  # in the run. None: ten a client, or enough to settle at a rate, or all of `traffic`
    request_rate: float | None = None  # a second. It speeds up or slows down `traffic` that has times
    arrivals: str | None = None  # at a rate: poisson (the default), bursty or constant. "burst": all at once
    burstiness: float | None = None  # the gamma shape of the gaps at a rate: 1 is Poisson, and less is burstier
    max_concurrency: int | None = None  # in an open loop, the client holds requests back while this many are in flight
    traffic: Traffic | None = None  # in place of `isl`, `osl` and `lengths`
    seed: int = 0
    goodput_ttft_ms: float | None = None  # a request counts towards goodput if it keeps within both
    goodput_tpot_ms: float | None = None
    max_osl: int | None = None  # the max_tokens that requests carry. None: each states its own length

    def __post_init__(self) -> None:
        check_number(self, "isl", 1, MAX_TOKENS)
        check_number(self, "osl", 1, MAX_TOKENS)
        check_number(self, "concurrency", 1, MAX_CONCURRENCY)
        check_number(self, "prefix_hit_rate", 0, 1, whole=False)
        check_number(self, "image_tokens", 0, MAX_TOKENS)
        _check_flags(self, "equal_lengths")
        check_number(self, "requests", 1, MAX_REQUESTS, optional=True)
        check_number(self, "request_rate", 1e-6, MAX_RATE, whole=False, optional=True)
        check_number(self, "burstiness", 0.01, 1000, whole=False, optional=True)
        check_number(self, "max_concurrency", 1, MAX_CONCURRENCY, optional=True)
        check_number(self, "max_osl", 1, MAX_TOKENS, optional=True)
        check_number(self, "seed", 0, 2**31 - 1)
        check_number(self, "goodput_ttft_ms", 1e-3, 1e12, whole=False, optional=True)
        check_number(self, "goodput_tpot_ms", 1e-3, 1e12, whole=False, optional=True)
        if self.arrivals is not None:
            check_choice("arrivals", self.arrivals, ARRIVALS)
        if self.lengths is not None:
            parse_lengths(self.lengths)
        self._refuse_what_would_be_ignored()

    def _refuse_what_would_be_ignored(self) -> None:
        traffic, rate, burst = self.traffic, self.request_rate, self.arrivals == "burst"
        timed = traffic is not None and traffic.arrivals is not None
        at_once = traffic is not None and traffic.arrivals is not None and not traffic.arrivals[-1]
        spread = self.lengths is not None or self.equal_lengths is not None
        rules = (
            (self.lengths and self.equal_lengths is not None, "lengths", "and equal_lengths both give the spread"),
            (traffic and spread, "lengths", "does not go with traffic, which has lengths of its own"),
            (timed and self.arrivals, "arrivals", "does not go with traffic that has times of its own"),
            (timed and self.burstiness, "burstiness", "does not go with traffic that has times of its own"),
            (not traffic and self.osl > (self.max_osl or MAX_TOKENS), "max_osl", f"is below osl, {self.osl:,}"),
            (rate and at_once, "request_rate", "cannot spread traffic whose requests all have the same time"),
            (burst and rate, "request_rate", "does not go with a burst, whose requests all come at once"),
            (burst and not (self.requests or traffic), "requests", "must say how many come in the burst"),
            (self.arrivals and not burst and not rate, "arrivals", "needs a request_rate"),
            (self.burstiness and not rate, "burstiness", "needs a request_rate"),
            (self.burstiness and self.arrivals in ("constant", "poisson"), "burstiness", "is for bursty arrivals"),
            (self.is_closed and self.max_concurrency, "max_concurrency", "is for open loops; give concurrency"),
            (not self.is_closed and self.concurrency > 1, "concurrency", "is for closed loops; give max_concurrency"),
        )
        for broken, name, why in rules:
            if broken:
                raise BadInput(f"{name} {why}.", field=name)

    @classmethod
    def of(cls, concurrency: int | None = None, **fields: Any) -> Workload:
        """As benchmarks take it: `concurrency` is the clients of a closed loop, or a cap on an open one."""
        if fields.get("traffic") and (name := next((name for name in ("isl", "osl") if name in fields), None)):
            raise BadInput(f"{name} does not go with traffic, which has lengths of its own.", field=name)
        workload = cls(**fields)
        return workload.with_clients(concurrency) if concurrency else workload

    def with_clients(self, count: int) -> Workload:
        return replace(self, concurrency=count) if self.is_closed else replace(self, max_concurrency=count)

    @property
    def is_closed(self) -> bool:
        timed = self.traffic is not None and self.traffic.arrivals is not None
        return not (timed or self.request_rate or self.arrivals == "burst")

    @property
    def spread(self) -> str:
        """`lengths`, or what stands for it."""
        if self.lengths is not None:
            return self.lengths
        if self.equal_lengths is not None:
            return "equal" if self.equal_lengths else "uniform 0.9-1.1"
        return "uniform 0.8-1.0" if self.is_closed and self.osl >= EQUAL_LENGTH_TOKENS else "equal"

    def typical(self) -> Workload:
        """A closed loop of requests that all have this workload's mean lengths."""
        return self._typical

    @cached_property
    def _typical(self) -> Workload:
        if traffic := self.traffic:
            isl, osl = traffic.prompts[: self.requests].mean(), traffic.outputs[: self.requests].mean()
            equal = False
        else:
            prompts, outputs = parse_lengths(self.spread)
            isl, osl, equal = self.isl * prompts.mean, self.osl * outputs.mean, outputs.low == outputs.high > 0
        osl = min(osl, self.max_osl or MAX_TOKENS)
        isl, osl = (min(max(round(length), 1), MAX_TOKENS) for length in (isl, osl))
        return Workload(isl, osl, self.concurrency, self.prefix_hit_rate, self.image_tokens, equal)

    @property
    def prompt_tokens(self) -> int:
        return self.isl + self.image_tokens

    @property
    def new_tokens(self) -> float:
        """Prompt tokens to compute. The last one always is, since its logits are not cached."""
        return max(1.0, self.prompt_tokens - self.isl * self.prefix_hit_rate)


@dataclass(frozen=True)
class EngineOptions:
    """Settings in place of the engine's own; None keeps its default. Sizes are per attention-DP rank."""

    memory_fraction: float | None = None  # in the engine's own sense, which differs between engines
    chunked_prefill_tokens: int | None = None
    max_running_requests: int | None = None
    max_kv_tokens: int | None = None
    cuda_graphs: bool | None = None
    cuda_graph_max_batch: int | None = None
    mixed_batches: bool | None = None  # running requests keep decoding in the steps that prefill
    cap_sliding_window: bool | None = None  # sliding-window layers hold only their window
    page_size: int | None = None
    host_overhead_ms: float | None = None  # per step, in place of the calibrated fixed part
    overlap_scheduling: bool | None = None  # the host plans a step while the GPU runs the one before
    stream_interval: int | None = None  # tokens in each message to the client
    expert_load_balancing: bool | None = None  # experts are placed on ranks by their measured load
    two_batch_overlap: bool | None = None  # one half of a batch computes while the other's tokens travel to experts
    deepep_mode: str | None = None  # the all-to-all kernels; "auto" is normal for prefill and low_latency for decode
    moe_kernels: str | None = None  # "tuned", as None: the best that the engine has. "default": no flag chose them

    def __post_init__(self) -> None:
        check_number(self, "memory_fraction", 0.01, 1, whole=False, optional=True)
        check_number(self, "chunked_prefill_tokens", 1, MAX_TOKENS, optional=True)
        check_number(self, "max_running_requests", 1, MAX_CONCURRENCY, optional=True)
        check_number(self, "max_kv_tokens", 1, MAX_KV_TOKENS, optional=True)
        check_number(self, "cuda_graph_max_batch", 1, MAX_CONCURRENCY, optional=True)
        check_number(self, "page_size", 1, 65_536, optional=True)
        check_number(self, "host_overhead_ms", 0, 60_000, whole=False, optional=True)
        check_number(self, "stream_interval", 1, MAX_TOKENS, optional=True)
        _check_flags(self, "cuda_graphs", "mixed_batches", "cap_sliding_window")
        _check_flags(self, "overlap_scheduling", "expert_load_balancing", "two_batch_overlap")
        if self.deepep_mode is not None:
            check_choice("deepep_mode", self.deepep_mode, DEEPEP_MODES)
        if self.moe_kernels is not None:
            check_choice("moe_kernels", self.moe_kernels, MOE_KERNELS)


@dataclass(frozen=True)
class Speculation:
    """Speculative decoding, with one block as the draft: the model's own MTP block, or an EAGLE head."""

    draft_tokens: int = 3
    acceptance_rate: float = 0.8  # of each draft token, given that those before it were accepted
    method: str = "mtp"

    def __post_init__(self) -> None:
        check_choice("method", self.method, DRAFT_METHODS)
        check_number(self, "draft_tokens", 1, MAX_DRAFT_TOKENS)
        check_number(self, "acceptance_rate", 0, 1, whole=False)

    @property
    def tokens_per_step(self) -> float:
        return sum(self.acceptance_rate**accepted for accepted in range(self.draft_tokens + 1))

    @classmethod
    def rate_for(cls, draft_tokens: int, tokens_per_step: float) -> float:
        """The acceptance rate at which a step yields so many tokens."""
        steps = range(10**6)
        return (
            bisect.bisect_left(steps, tokens_per_step, key=lambda at: cls(draft_tokens, at / 1e6).tokens_per_step) / 1e6
        )


@dataclass(frozen=True)
class Pools:
    """Prefill on workers of its own. The request's layout is then that of one decode worker."""

    prefill: Layout
    prefill_workers: int = 1
    decode_workers: int = 1
    transfer_gb_s: float | None = None  # per GPU; None takes the link that joins the two pools

    def __post_init__(self) -> None:
        check_number(self, "prefill_workers", 1, MAX_WORKERS)
        check_number(self, "decode_workers", 1, MAX_WORKERS)
        check_number(self, "transfer_gb_s", 0.001, 100_000, whole=False, optional=True)


@dataclass(frozen=True)
class Request:
    model: str | ModelSource
    device: str | DeviceProfile
    engine: str = "sglang"
    quant: str = "checkpoint"
    kv_dtype: str = "auto"
    layout: Layout = field(default_factory=Layout)
    workload: Workload = field(default_factory=Workload)
    options: EngineOptions = field(default_factory=EngineOptions)
    speculation: Speculation | None = None
    pools: Pools | None = None
    calibration: Calibration | None = None
    quant_scope: str = "auto"
    engine_version: str = ""  # the engine's release, such as "0.11.0"; empty for the newest that is known
    replicas: int = 1  # copies of the server, or of both pools, behind one router
    router: str = "least_loaded"

    def __post_init__(self) -> None:
        check_number(self, "replicas", 1, MAX_WORKERS)
        check_choice("router", self.router, ROUTERS)
        if self.pools and self.replicas * max(self.pools.prefill_workers, self.pools.decode_workers) > MAX_WORKERS:
            raise BadInput(f"replicas would make a pool of more than {MAX_WORKERS:,} servers.", field="replicas")
