"""The words of a result: what limits it, and what was assumed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensor_cast.calibration import Calibration
from tensor_cast.serving.engines.base import GIB
from tensor_cast.serving.loads import is_staggered, request_count
from tensor_cast.serving.request import Request, Workload
from tensor_cast.serving.result import Memory
from tensor_cast.serving.worker import Worker
from tensor_cast.simulation.run import Run
from tensor_cast.spec import QUANTS, Layout

WARNING = "Warning: "  # begins an assumption that must not be overlooked
WORTHWHILE_GAIN = 1.5
NONE_FITS = "Every request is longer than the whole cache."
_TIME_LIMITS = {
    "memory_bandwidth": "reading weights and caches from memory",
    "compute": "arithmetic",
    "network": "communication between GPUs",
    "launch": "the fixed cost of many small kernels",
    "host": "the engine's work on the CPU",
}
_ADMISSION_LIMITS = {
    "kv_capacity": "The KV cache holds",
    "max_running": "The limit on running requests admits",
    "prefill": "Prefill keeps up with",
    "kv_transfer": "The transfer between the pools keeps up with",
}


def label(layout: Layout) -> str:
    more = [f"{name}={size}" for name in ("dp", "ep", "pp") if (size := getattr(layout, name)) > 1]
    return " ".join([f"tp={layout.tp}", *more])


def time_bottleneck(seconds: dict[str, float]) -> tuple[str, str]:
    name = max(seconds, key=seconds.__getitem__)
    return name, f"{seconds[name] / sum(seconds.values()):.0%} of the time goes to {_TIME_LIMITS[name]}."


def admission_bottleneck(reason: str, running: int, clients: int) -> tuple[str, str]:
    return (
        reason,
        f"{_ADMISSION_LIMITS[reason]} {running:,} of the {clients:,} requests; the rest wait, which TTFT shows.",
    )


def overload(offered: float, capacity: float) -> str:
    return (
        f"The load exceeds capacity: {offered:,.3g} requests come a second, and about {capacity:,.3g} are served. "
        "The queue grows for as long as the load lasts, and the times with it."
    )


def shortfall(worker: Worker, memory: Memory, workload: Workload) -> str:
    place = "a GPU" if worker.role == "both" else f"a GPU of the {worker.role} pool"
    short = f"{memory.shortfall_bytes / GIB:,.2f} GiB short on {place}"
    if not memory.kv_bytes:
        return (
            f"{short}: the weights take {memory.weights_bytes / GIB:,.1f} of its {memory.total_bytes / GIB:,.1f} GiB, "
            f"which leaves no cache at a memory fraction of {worker.settings.memory_fraction:g}."
        )
    tokens = workload.prompt_tokens + (1 if worker.role == "prefill" else workload.osl)
    return f"{short}: the cache holds {memory.kv_capacity_tokens:,} tokens, too few for one request of {tokens:,}."


def _warnings(worker: Worker) -> Iterator[str]:
    """Why the engine would not start as it was asked to."""
    engine, settings = worker.engine, worker.settings
    if settings.memory_fraction_raised:
        yield (
            f"{engine.display_name}'s default memory fraction leaves no useful cache. These figures hold only if it is "
            f"started with {engine.memory_flag} {settings.memory_fraction:g}."
        )
    if engine.refuses_split_blocks and (problem := worker.model.split_blocks):
        yield f"{engine.display_name} refuses this layout: {problem}. Use a smaller tp, or a larger ep."


def _setting_notes(request: Request, workers: Sequence[Worker]) -> Iterator[str]:
    worker, options = workers[-1], request.options
    engine, plan = worker.engine, worker.plan
    if plan.advised_gain >= WORTHWHILE_GAIN:
        yield (
            f"The memory fraction is the engine's default. {engine.memory_flag} {plan.advised_fraction:g} would make "
            f"the cache {plan.advised_gain:.1f} times as large, and still leave room."
        )
    if request.engine_version and engine.year is None:
        yield (
            f"{request.engine_version[:40]!r} is no release of {engine.display_name} that is known here: the defaults "
            "are the newest one's, and the speed is that of a typical measured one."
        )
    if any(each.moe_flag_matters for each in workers):
        if options.moe_kernels == "default":
            yield "The experts run on Triton's kernels. --moe-runner-backend flashinfer_trtllm would be faster."
        else:
            yield "The experts' kernels are tuned ones, for which this release needs --moe-runner-backend."
    elif options.moe_kernels == "default" and worker.model.facts.experts:
        yield "The MoE kernels that the engine picks here are taken to be as fast as tuned ones."
    idle = [name for name in ("two_batch_overlap", "deepep_mode") if getattr(options, name) not in (None, False, "off")]
    idle = [] if any(each.dispatches for each in workers) else idle
    if options.expert_load_balancing and all(each.layout.ep == 1 for each in workers):
        idle.append("expert_load_balancing")
    if idle:
        yield f"No token travels to another GPU's experts in this layout, so {' and '.join(idle)} changes nothing."


def deployment_assumptions(request: Request, workers: Sequence[Worker], calibration: Calibration) -> tuple[str, ...]:
    worker = workers[-1]
    settings, engine, device, model = worker.settings, worker.engine, worker.device, worker.model
    notes = list(dict.fromkeys(f"{WARNING}{text}" for each in workers for text in _warnings(each)))
    if not calibration.covers(device, engine.name):
        notes.append(f"Uncalibrated: nothing was measured on {device.name}, so efficiencies are other GPUs'.")
    elif not calibration.has_runs(device, engine.name):
        notes.append(f"Kernels were timed on {device.name}, but no serving runs: engine overheads are other GPUs'.")
    if request.pools:
        notes.append("Separate pools, with the cache sent after prefill.")
    else:
        meeting = "share steps with" if settings.mixed_batches else "pause"
        notes.append(f"Prefill chunks of up to {settings.chunked_prefill_tokens:,} tokens {meeting} decoding.")
    notes += _setting_notes(request, workers)
    if worker.chose_fp8_cache:
        notes.append(f"The KV cache is FP8, as is usual with {request.quant} weights; kv_dtype sets another.")
    if any(cache.window for cache in model.caches):
        kept = "only their window" if settings.cap_sliding_window else "tokens beyond their window"
        notes.append(f"Sliding-window layers cache {kept}.")
    if model.state_bytes_per_request and engine.state_pool_share:
        notes.append(
            f"{engine.state_pool_share:.0%} of the pool holds recurrent states: one slot per request with the prefix "
            f"cache off, {engine.state_slots_with_prefix_cache} when prefix_hit_rate is set."
        )
    if model.facts.experts:
        notes.append("Routing favours some experts, as much as in the measured runs.")
    if request.speculation:
        tokens = request.speculation.tokens_per_step
        notes.append(f"One {request.speculation.method.upper()} layer drafts, and a step yields {tokens:.2f} tokens.")
    if worker.layout.pp > 1:
        notes.append("The batch is split into one microbatch per pipeline stage. Hardly any measured run checks this.")
    if worker.layout.tp * worker.layout.dp > device.devices_per_node:
        notes.append(f"Collectives cross nodes over {device.inter_node.name}. Few measured runs check this.")
    return (
        *notes,
        *(f"{note[0].upper()}{note[1:]}." if note.split()[0] not in QUANTS else f"{note}." for note in model.notes),
    )


def workload_assumptions(worker: Worker, workload: Workload) -> tuple[str, ...]:
    notes = []
    if workload.is_closed:
        notes.append(f"A closed loop of {request_count(workload):,} requests, whose clients all start together.")
    if workload.lengths is None and workload.equal_lengths is None and not workload.traffic:
        if workload.spread != "equal":
            usual = "vary over 0.8 to 1.0 of those given, as in most long-output benchmarks"
        elif is_staggered(workload, worker.settings.mixed_batches and worker.role == "both"):
            usual = "are equal, but for each client's first output, which sets the clients apart"
        else:
            usual = "are equal, as in most short-output benchmarks" if workload.is_closed else "are equal"
        notes.append(f"Request lengths {usual}; `lengths` says otherwise.")
    if workload.prefix_hit_rate:
        notes.append("Cached prefixes save prefill, but no memory: each request is taken to have a prefix of its own.")
    if workload.traffic and workload.traffic.failed:
        notes.append(f"{workload.traffic.failed:,} lines of the traffic have no prompt or no output, and are left out.")
    return tuple(notes)


def run_assumptions(worker: Worker, run: Run, note: str) -> tuple[str, ...]:
    notes = [note] if note else []
    limit = worker.model.facts.max_positions
    if limit and (run.requests.prompt + run.requests.output).max() > limit:
        notes.append(f"A request is longer than the model's {limit:,} positions: it runs only with a longer context.")
    return tuple(notes)
