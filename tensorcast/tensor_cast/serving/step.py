"""The calibrated time of any step of one worker. The simulator takes every time from here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensor_cast import Batch, Requests
from tensor_cast.calibration.curves import Array, experts_touched
from tensor_cast.serving.kernels import CAUSES, FIXED_CAUSES, TERM

if TYPE_CHECKING:
    from tensor_cast.serving.worker import Worker

Constants = Mapping[str, Array] | Mapping[str, float]


@dataclass(frozen=True)
class StepLoad:
    """What the hardware is asked to do, before any fitted constant. The last axis of each array is over steps."""

    terms: Array  # [TERMS, steps]
    sequences: Array  # requests that get a token
    eager: Array  # 1 where no CUDA graph replays the step
    piecewise: Array  # 1 where graphs replay what lies between its attention kernels
    draft_passes: Array
    expert_tokens: Array  # tokens that one MoE layer routes at once, if all its ranks are active
    active_share: Array  # the ranks' mean number of tokens over this rank's; the ops are costed as if all had as many
    experts: Array
    top_k: Array
    expert_ranks: Array
    balanced: Array  # 1 where experts are placed by their load
    two_batches: Array  # 1 where one half of the batch computes while the other's tokens travel
    overlapped: Array  # 1 where the host plans a step while the GPU runs the one before
    messages: Array  # to the client, for each token
    age: Array  # years by which the engine's release is older than the typical measured one
    step_overhead: Array  # the user's figure, or NaN for the calibrated one

    @staticmethod
    def join(loads: Sequence[StepLoad]) -> StepLoad:
        return StepLoad(*(np.concatenate([getattr(each, f.name) for each in loads], axis=-1) for f in fields(StepLoad)))

    def select(self, steps: np.ndarray) -> StepLoad:
        return StepLoad(*(getattr(self, f.name)[..., steps] for f in fields(StepLoad)))


@dataclass(frozen=True)
class StepTimes:
    touched: Array  # share of the experts that are read
    expert_read: Array
    experts: Array
    gpu: Array
    launch: Array  # host time that overlaps with the GPU's
    host: Array  # host time that the GPU waits for
    total: Array


def overlap(one: Any, other: Any) -> Any:
    """The longer of two overlapping times, and a little more where they are close, since each is uneven."""
    one, other = one * one, other * other  # several times as fast as a fourth power
    return np.sqrt(np.sqrt(one * one + other * other))


def step_times(load: StepLoad, c: Constants) -> StepTimes:
    terms, evenness = load.terms, c["expert_evenness"]
    touched = experts_touched(load.expert_tokens * load.active_share, load.experts, load.top_k, evenness) / load.experts
    # A layer waits for its busiest rank, which lies about sqrt(2 ln ranks) deviations above the mean: by chance in the
    # experts that it reads, and by their popularity in the tokens that it gets. Balancing evens out only the latter.
    deviations = np.sqrt(2 * np.log(load.expert_ranks) * load.expert_ranks / load.experts)
    busiest = np.minimum(touched + deviations * np.sqrt(touched * (1 - touched)), 1.0)
    crowding = 1 + deviations * c["expert_imbalance"] * np.where(load.balanced, c["balanced_share"], 1.0)
    read = terms[TERM["expert_read"]] * busiest * c["expert_memory"]
    math = terms[TERM["expert_math"]] * load.active_share * crowding * c["expert_compute"]
    experts = np.hypot(read, math)

    # Releases gain by fusing kernels and trimming the host's work, which shortens what does not grow with the batch.
    older = c["yearly_gain"] ** load.age
    seconds = {cause: terms[TERM[cause]] * c[cause] for cause in CAUSES}
    travel = seconds.pop("dispatch") + seconds.pop("dispatch_floor")
    fixed = sum(seconds.pop(cause) for cause in FIXED_CAUSES) * older
    work = (experts + sum(seconds.values()) + fixed) * c["kernel_time"]
    gpu = np.where(load.two_batches, overlap(work, travel), work + travel)
    peak_math = terms[TERM["peak_expert_math"]] * load.active_share
    gpu = np.maximum(gpu, terms[TERM["peak"]] + np.maximum(terms[TERM["peak_expert_read"]] * touched, peak_math))

    layers = terms[TERM["layers"]] + terms[TERM["intricate_layers"]] * c["intricate_launch"]
    layers = layers + terms[TERM["expert_layers"]] * c["expert_launch"]
    launch = layers * (load.eager + load.piecewise * c["piecewise_launch"]) * (c["launch_us"] * 1e-6) * older
    planning = (c["schedule_us"] + load.sequences * load.messages * c["message_us"]) * 1e-6 * older
    host = np.where(np.isnan(load.step_overhead), c["step_us"] * 1e-6, load.step_overhead)
    host = host + (load.sequences * c["sequence_us"] + load.draft_passes * c["draft_us"]) * 1e-6
    host = host + planning * (1 - load.overlapped) + launch * c["serial_launch"]
    launch = launch + planning * load.overlapped
    return StepTimes(touched, read, experts, gpu, launch, host, overlap(gpu, launch) + host)


def intake_seconds(prompt_tokens: Array, c: Constants) -> Array:
    return c["intake_ms"] * 1e-3 + c["intake_token_us"] * 1e-6 * prompt_tokens


def request_seconds(prompt_tokens: Array, hands_over: Array | bool, messages: Array | float, c: Constants) -> Array:
    """`messages`: those that the frontend sends to other clients in each step, behind which a request waits."""
    microseconds = c["tokenize_us"] * prompt_tokens + c["streaming_us"] * messages
    return (c["frontend_ms"] + hands_over * c["handover_ms"]) * 1e-3 + microseconds * 1e-6


class StepParts(NamedTuple):
    """Seconds, one entry for each step. `StepModel.total` joins them."""

    gpu: Array
    launch: Array  # host time to plan the step and issue its kernels, which overlaps with running them
    host: Array  # host time that the GPU waits for


class StepModel:
    """A batch is one attention-DP rank's, and any of its numbers may be an array with one entry for each step.

    Decoding requests bring one token each: the drafts are added here. Under a pipeline, a time is that of one
    microbatch through all the stages. `active_share` is the ranks' mean number of tokens over this rank's.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def seconds(self, batch: Batch, active_share: Array | float = 1.0) -> Array:
        return self.total(*self.parts(batch, active_share))

    @staticmethod
    def total(gpu: Any, launch: Any, host: Any) -> Any:
        """For floats and arrays alike."""
        return overlap(gpu, launch) + host

    def parts(self, batch: Batch, active_share: Array | float = 1.0) -> StepParts:
        times = step_times(self._worker.cost(batch, active_share)[0], self._worker.constants)
        return StepParts(times.gpu, times.launch, times.host)

    def image_seconds(self, image_tokens: int) -> float:
        """GPU time of the image encoder for one request."""
        batch, worker = Batch(prefill=[Requests(1, 1)]), self._worker
        without, with_it = (worker.cost(batch, images=Requests(count, image_tokens))[0] for count in (0, 1))
        return float((step_times(with_it, worker.constants).gpu - step_times(without, worker.constants).gpu)[0])

    def request_seconds(self, prompt_tokens: Array, streams: Array | float = 0.0) -> Array:
        """The frontend's latency beside `streams` others, on top of `intake_seconds`. It delays no other request."""
        worker = self._worker
        return request_seconds(prompt_tokens, worker.role == "prefill", streams * worker.messages, worker.constants)

    def intake_seconds(self, prompt_tokens: Array) -> Array:
        """How long a request keeps the server's one frontend process busy. Requests queue for it."""
        return intake_seconds(prompt_tokens, self._worker.constants)

    @property
    def overlaps(self) -> bool:
        """A step is planned while the one before it runs, so a request that arrives misses one more step."""
        return self._worker.overlaps
