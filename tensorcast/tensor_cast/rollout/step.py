"""The question: one RL step's samples, and the GPUs that generate them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tensor_cast import Layout, ModelSource
from tensor_cast.calibration import Calibration
from tensor_cast.device import DeviceProfile
from tensor_cast.errors import BadInput
from tensor_cast.planning.goal import MAX_GPUS
from tensor_cast.serving import EngineOptions, Speculation, Workload
from tensor_cast.serving.request import MAX_CONCURRENCY, check_number
from tensor_cast.traffic import Traffic
from tensor_cast.traffic.lengths import parse_lengths
from tensor_cast.traffic.traffic import MAX_TOKENS
from tensor_cast.utils import check_choice

MAX_SAMPLES = 1_000_000
SYNCS = ("broadcast", "colocated", "sharded")
USUAL_LENGTHS = "equal/long-tail"
USUAL_CORRELATION = 0.7
USUAL_CUT = 8  # times the mean output


@dataclass(frozen=True)
class Rollout:
    """Every prompt is sampled `samples` times, all at once, and then the engines take new weights."""

    model: str | ModelSource
    device: str | DeviceProfile
    gpus: int
    prompts: int
    samples: int = 8
    isl: int | None = None  # means; None is 1,024
    osl: int | None = None
    max_osl: int | None = None  # None: 8 times `osl`, or the longest of `traffic`
    lengths: str | None = None  # None: equal prompts, and outputs with a long tail
    group_correlation: float | None = None  # of the lengths of one prompt's samples; None is 0.7
    traffic: Traffic | None = None  # recorded samples, group after group, in place of the lengths above
    concurrency: int | None = None  # the most samples in flight
    router: str = "cache_aware"
    sync: str = "broadcast"
    sync_gb_s: float | None = None  # at which one GPU receives weights; None takes the device's link
    seed: int = 0
    layout: Layout | None = None  # None tries all
    engine: str = "sglang"
    engine_version: str = ""
    quant: str = "checkpoint"
    kv_dtype: str = "auto"
    options: EngineOptions = field(default_factory=EngineOptions)
    speculation: Speculation | None = None
    calibration: Calibration | None = None
    top: int = 5
    model_path: str = ""  # for launch commands; by default the model's name

    def __post_init__(self) -> None:
        check_number(self, "gpus", 1, MAX_GPUS)
        check_number(self, "prompts", 1, MAX_SAMPLES)
        check_number(self, "samples", 1, MAX_SAMPLES // self.prompts)
        for name in ("isl", "osl", "max_osl"):
            check_number(self, name, 1, MAX_TOKENS, optional=True)
        check_number(self, "group_correlation", 0, 1, whole=False, optional=True)
        check_number(self, "concurrency", 1, MAX_CONCURRENCY, optional=True)
        check_number(self, "sync_gb_s", 0.001, 100_000, whole=False, optional=True)
        check_number(self, "seed", 0, 2**31 - 1)
        check_choice("sync", self.sync, SYNCS)
        parse_lengths(self.lengths or USUAL_LENGTHS)
        if self.layout and self.layout.gpus > self.gpus:
            raise BadInput(f"One server of this layout takes {self.layout.gpus} GPUs, and gpus is {self.gpus}.", "gpus")
        if self.traffic is None:
            if (self.osl or Workload.osl) > (self.max_osl or MAX_TOKENS):
                raise BadInput(f"max_osl is below osl, {self.osl or Workload.osl:,}.", "max_osl")
            return
        for name in ("isl", "osl", "lengths", "group_correlation"):
            if getattr(self, name) is not None:
                raise BadInput(f"{name} does not go with traffic, which has lengths of its own.", name)
        if len(self.traffic) < (count := self.prompts * self.samples):
            raise BadInput(
                f"traffic has {len(self.traffic):,} requests, and the step has {count:,} samples.", "traffic"
            )

    @cached_property
    def workload(self) -> Workload:
        count = self.prompts * self.samples
        if self.traffic:
            prompts, outputs = self.traffic.prompts[:count], self.traffic.outputs[:count]
            most = self.max_osl or int(outputs.max())
            groups = prompts.reshape(self.prompts, self.samples)
            if len(odd := np.flatnonzero((groups != groups[:, :1]).ravel())):
                raise BadInput(
                    f"Request {odd[0] + 1:,} of the traffic has another prompt length than the one before it, so its "
                    f"requests are not in groups of {self.samples}. Sort them by prompt, or change samples.",
                    "traffic",
                )
        else:
            most = self.max_osl or min(USUAL_CUT * (self.osl or Workload.osl), MAX_TOKENS)
            prompts, outputs = self._made_up(most)
        # One block holds a whole prompt, and a group's samples share it.
        blocks = tuple((sample // self.samples,) for sample in range(count))
        traffic = Traffic(prompts, np.minimum(outputs, most), None, blocks, int(prompts.max()))
        return Workload(
            traffic=traffic, arrivals="burst", max_concurrency=self.concurrency, max_osl=most, seed=self.seed
        )

    def _made_up(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(self.seed)
        for_prompts, for_outputs = parse_lengths(self.lengths or USUAL_LENGTHS)
        prompts = for_prompts.draw(self.isl or Workload.isl, self.prompts, lambda: rng, MAX_TOKENS).repeat(self.samples)
        # A hard prompt makes all its samples long. A score that is partly the group's gives each sample its rank.
        shared = USUAL_CORRELATION if self.group_correlation is None else self.group_correlation
        scores = math.sqrt(shared) * rng.standard_normal(self.prompts).repeat(self.samples)
        scores += math.sqrt(1 - shared) * rng.standard_normal(len(scores))
        return prompts, for_outputs.rising(self.osl or Workload.osl, len(scores), most)[scores.argsort().argsort()]
