"""One instance of an engine: a model laid out on GPUs, with the engine's settings and fitted constants."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from tensor_cast import Batch, Layout, ModelSpec, OpKind, Requests, load_workload
from tensor_cast.calibration import Calibration
from tensor_cast.calibration.constants import resolve
from tensor_cast.calibration.curves import Array
from tensor_cast.costs.forms import TOKENS
from tensor_cast.device import DeviceProfile
from tensor_cast.errors import BadInput
from tensor_cast.serving.closed_loop import DECODE, Load
from tensor_cast.serving.engines import get_engine
from tensor_cast.serving.engines.base import Limits
from tensor_cast.serving.kernels import KernelModel, OpSeconds, is_dispatch, weight_family
from tensor_cast.serving.memory import MemoryPlan
from tensor_cast.serving.request import Request, Workload
from tensor_cast.serving.result import Memory, ResolvedEngine
from tensor_cast.serving.step import StepLoad

if TYPE_CHECKING:
    from tensor_cast import Op
    from tensor_cast.program import Costs

Role = Literal["both", "prefill", "decode"]
# Who converts a model to one of these for speed converts its cache too; most of the measured runs did.
FP8_CACHE_QUANTS = ("fp8", "nvfp4")
# The releases that were measured. No gain is assumed beyond them, and one that is not named is taken to be typical.
OLDEST_YEAR, TYPICAL_YEAR, NEWEST_YEAR = 2025.4, 2026.0, 2026.3


@dataclass(frozen=True)
class Part:
    """The ops of the model, its draft or its image encoder, in some steps."""

    name: str
    kernels: KernelModel
    costs: Costs
    seconds: OpSeconds
    repeats: Array  # passes per step


@dataclass(frozen=True)
class Steps:
    load: Load
    parts: tuple[Part, ...]
    tokens: Array  # [steps, runs]


class Worker:
    def __init__(
        self,
        request: Request,
        layout: Layout,
        role: Role,
        device: DeviceProfile,
        calibration: Calibration,
        *,
        build: bool,
    ) -> None:
        self.layout, self.role, self.device = layout, role, device
        self.engine = engine = get_engine(request.engine, request.engine_version)
        self._speculation, options = request.speculation, request.options
        spec = ModelSpec(
            request.model,
            quant=request.quant,
            kv_dtype=request.kv_dtype,
            layout=layout,
            quant_scope=request.quant_scope,
            mtp_layers=1 if request.speculation else 0,
            draft=request.speculation.method if request.speculation else "mtp",
            lacks=tuple(units for units in ("fp4", "fp8", "int8") if not device.supports(units)),
        )
        self.chose_fp8_cache = spec.kv_dtype == "auto" and spec.quant in FP8_CACHE_QUANTS and device.supports("fp8")
        self.model = model = load_workload(replace(spec, kv_dtype="fp8") if self.chose_fp8_cache else spec, build=build)

        default = engine.limits(device, layout, speculates=request.speculation is not None)
        graphs = options.cuda_graphs is not False
        limits = Limits(
            options.chunked_prefill_tokens or default.chunked_prefill_tokens,
            options.max_running_requests or default.max_running_requests,
            (options.cuda_graph_max_batch or default.cuda_graph_max_batch) if graphs else 0,
        )
        self.plan = MemoryPlan(model, device, engine, limits, options, role=role)
        self.overlaps = engine.overlap_scheduling if options.overlap_scheduling is None else options.overlap_scheduling
        self.messages = 1 / (options.stream_interval or 1)  # to the client, for each token
        self.dispatches = any(map(is_dispatch, model.ops))
        self._dispatch_mode = (options.deepep_mode or "auto") if self.dispatches else ""
        self._two_batches = self.dispatches and bool(options.two_batch_overlap)
        # DeepEP's normal mode waits on the host for its sizes, which no CUDA graph can do.
        self._graphed_requests = 0 if self._dispatch_mode == "normal" else limits.cuda_graph_max_batch
        self.graphed_prefill_tokens = 0 if self.dispatches else engine.graphed_prefill_tokens(device, limits)

        self._curves = calibration.curves_for(device)
        self._kernels: dict[str, KernelModel] = {}
        self._moe = _largest(model.ops, OpKind.GROUPED_GEMM)
        # Whether a flag decides between kernels that were both timed. Sent tokens are multiplied by DeepGEMM.
        self.moe_flag_matters = bool(
            self._moe
            and f"triton_experts/{weight_family(self._moe, device)}" in self._curves
            and engine.picks_triton_experts(mla=model.facts.is_mla)
            and not self.dispatches
        )
        self._triton = self.moe_flag_matters and options.moe_kernels == "default"
        gemm = _largest(model.ops, OpKind.GEMM)
        self.context = {
            "engine": engine.name,
            "vendor": "" if device.vendor == "nvidia" else device.vendor,
            "architecture": device.architecture,
            "device": device.name,
            "gemm": weight_family(gemm, device) if gemm else "",
            "experts": weight_family(self._moe, device) if self._moe else "",
        }
        self.constants = resolve(calibration.constants, self.context)
        self._overhead = math.nan if options.host_overhead_ms is None else options.host_overhead_ms / 1e3
        self.settings = ResolvedEngine(
            name=engine.name,
            memory_fraction=self.plan.fraction,
            chunked_prefill_tokens=limits.chunked_prefill_tokens,
            max_running_requests=limits.max_running_requests,
            max_kv_tokens=options.max_kv_tokens,
            cuda_graphs=graphs,
            cuda_graph_max_batch=limits.cuda_graph_max_batch,
            mixed_batches=engine.mixed_batches if options.mixed_batches is None else options.mixed_batches,
            cap_sliding_window=self.plan.caps_windows,
            page_size=self.plan.page_size,
            host_overhead_ms=self.constants["step_us"] / 1e3 if math.isnan(self._overhead) else self._overhead * 1e3,
            memory_fraction_raised=self.plan.raised,
        )
        self._mixed = self.settings.mixed_batches and role == "both"
        moe, balanced = self._moe, options.expert_load_balancing
        self._for_all_steps = {
            "experts": moe.total_experts if moe else 1,
            "top_k": moe.top_k if moe else 1,
            "expert_ranks": layout.ep if moe else 1,
            # Spare copies of experts are of use only to a balancer.
            "balanced": layout.redundant_experts > 0 if balanced is None else balanced,
            "two_batches": self._two_batches,
            "overlapped": self.overlaps,
            "messages": self.messages,
            "age": TYPICAL_YEAR - min(max(engine.year or TYPICAL_YEAR, OLDEST_YEAR), NEWEST_YEAR),
            "step_overhead": self._overhead,
        }

    def check(self, workload: Workload) -> None:
        if workload.image_tokens and self.model.vision is None:
            raise BadInput("image_tokens needs a model with an image encoder, and this has none.", field="image_tokens")

    def memory(self, workload: Workload) -> Memory:
        return self.plan.report(workload, workload.prompt_tokens + self._output_tokens(workload))

    def capacity(self, workload: Workload) -> tuple[float, str]:
        """The most requests that the whole worker runs at once, and what sets that."""
        settings = self.settings
        limits = {
            "kv_capacity": self.plan.requests_held(workload, self._output_tokens(workload)),
            "max_running": settings.max_running_requests,
        }
        if self._mixed:
            # Each step takes in one chunk at most, and the batch settles where requests end as fast as they start.
            intake = settings.chunked_prefill_tokens * self._decode_steps(workload) / workload.new_tokens
            limits["prefill"] = (1 + intake) * self.layout.pp
            limits["max_running"] = min(settings.max_running_requests, settings.chunked_prefill_tokens)
        reason = min(limits, key=limits.__getitem__)
        return limits[reason] * self.layout.dp, reason

    def steps(self, workload: Workload, clients: Sequence[float] | Array) -> Steps:
        """Costs the three kinds of step, for each number of clients."""
        self.check(workload)
        settings, layout = self.settings, self.layout
        clients = np.asarray(clients, dtype=float)
        runs = len(clients)
        admitted = np.minimum(clients, self.capacity(workload)[0])
        lanes = np.minimum(admitted, layout.dp * layout.pp)
        running = admitted / lanes

        new = workload.new_tokens
        chunk = min(new, settings.chunked_prefill_tokens)
        chunks = new / chunk
        full_prompts = np.minimum(running, settings.chunked_prefill_tokens / chunk)
        prompts, decoding = np.zeros((2, 3, runs))
        prompts[1], prompts[2] = 1, full_prompts
        decoding[DECODE] = running
        if self._mixed:
            decoding[1:] = running - 1
        # A prompt's average chunk sees the cached prefix and half of its other chunks.
        before = workload.prompt_tokens - (new + chunk) / 2
        context = workload.prompt_tokens + workload.osl / 2
        batch = Batch([Requests(prompts.ravel(), chunk, before)], [Requests(decoding.ravel(), 1, context)])
        images = Requests(prompts.ravel() / chunks, workload.image_tokens) if workload.image_tokens else None
        steps, parts = self.cost(batch, np.tile(np.minimum(admitted / self._sharing, 1.0), 3), images)
        same = {
            "mixed": self._mixed,
            "equal_lengths": math.nan if workload.equal_lengths is None else workload.equal_lengths,
            "hands_over": self.role == "prefill",
            "prompt_tokens": workload.prompt_tokens,
            "new_tokens": new,
            "output_tokens": workload.osl,
            "decode_steps": self._decode_steps(workload),
            "chunks": chunks,
            "pipelined_chunks": 1 + (chunks - 1) / layout.pp,
        }
        load = Load(
            **{name: value.reshape(*value.shape[:-1], 3, runs) for name, value in vars(steps).items()},
            lanes=lanes,
            running=running,
            crowding=clients / admitted,
            full_prompts=full_prompts,
            **_columns(same, runs),
        )
        return Steps(load, parts, prompts * chunk + decoding * (1 + self._drafts))

    def cost(
        self, batch: Batch, active_share: Array | float = 1.0, images: Requests | None = None
    ) -> tuple[StepLoad, tuple[Part, ...]]:
        """The work of each step of a batch as `StepModel` takes it, and the ops behind it."""
        drafts, halves = self._drafts, 2 if self._two_batches else 1
        prefill = [each._replace(count=each.count / halves) for each in batch.prefill]
        verified = Batch(prefill, [Requests(count / halves, 1 + drafts, context) for count, _, context in batch.decode])
        tokens = np.atleast_1d(verified.value(TOKENS)) * halves + 0.0 * active_share
        zero = np.zeros_like(tokens)
        prompts, decoding = (sum((each.count for each in phase), zero) for phase in (batch.prefill, batch.decode))
        prefills = prompts > 0
        relayed = prefills if self._dispatch_mode == "auto" else zero + (self._dispatch_mode == "normal")
        parts = [self._part("model", verified, zero + halves, relayed)]
        passes = np.where(decoding > 0, drafts, min(drafts, 1))
        if drafts:
            # The first pass catches up on all that the model has just run. Each later one brings a token a request.
            ahead = [each._replace(tokens=1 + drafts / passes.clip(1)) for each in batch.decode]
            spread = [each._replace(count=each.count / passes) for each in batch.prefill]
            parts.append(self._part("draft", Batch(spread, ahead, prompts + decoding), passes, relayed))
        if images:
            parts.append(self._part("vision", Batch(prefill=[images]), zero + 1, zero))
        graphed = np.where(prefills, tokens <= self.graphed_prefill_tokens, decoding <= self._graphed_requests)
        load = StepLoad(
            terms=sum((part.seconds.terms * part.repeats for part in parts), zero),
            sequences=prompts + decoding,
            eager=1.0 - graphed,
            piecewise=1.0 * (graphed & prefills),
            draft_passes=passes,
            expert_tokens=tokens * (self._sharing / halves),
            active_share=np.maximum(active_share, zero + 1 / self._sharing),
            **_columns(self._for_all_steps, len(tokens)),
        )
        return load, tuple(parts)

    @property
    def _drafts(self) -> int:
        return self._speculation.draft_tokens if self._speculation else 0

    @property
    def _sharing(self) -> int:
        """The attention-DP ranks whose tokens meet in one MoE layer."""
        return max(1, self.layout.dp // self.layout.moe_dp)

    def _part(self, name: str, batch: Batch, repeats: Array, relayed: Array) -> Part:
        part = self.model if name == "model" else getattr(self.model, name)
        if (kernels := self._kernels.get(name)) is None:
            gathers = self._dispatch_mode == "off"
            kernels = self._kernels[name] = KernelModel(
                part.ops, self.device, self._curves, gathers=gathers, triton=self._triton
            )
        costs = part.evaluate(batch, experts_touched=_every_expert)
        return Part(name, kernels, costs, kernels.seconds(costs, relayed), repeats)

    def _output_tokens(self, workload: Workload) -> int:
        return 1 if self.role == "prefill" else workload.osl

    def _decode_steps(self, workload: Workload) -> float:
        return max(1.0, (workload.osl - 1) / (self._speculation.tokens_per_step if self._speculation else 1))


def _columns(values: Mapping[str, float], count: int) -> dict[str, Array]:
    return dict(zip(values, np.array(list(values.values()), dtype=float)[:, None].repeat(count, axis=1), strict=True))


def _every_expert(tokens: Array, experts: int, top_k: int) -> Array:
    return np.where(tokens > 0, float(experts), 0.0)


def _largest(ops: Sequence[Op], kind: OpKind) -> Op | None:
    return max((op for op in ops if op.kind is kind), key=lambda op: op.count * op.n * op.k, default=None)
