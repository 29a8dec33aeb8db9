"""Sets the simulator up for a deployment."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from tensor_cast import Batch, Requests
from tensor_cast.errors import BadInput
from tensor_cast.serving import pools
from tensor_cast.serving.loads import is_staggered, load_of, staggered
from tensor_cast.serving.request import Request, Workload
from tensor_cast.serving.step import StepModel
from tensor_cast.serving.worker import Worker
from tensor_cast.simulation.cluster import Pool, simulate
from tensor_cast.simulation.run import Run
from tensor_cast.simulation.schedulers import SCHEDULERS, SchedulerConfig
from tensor_cast.simulation.timing import StepTable

MAX_CHUNKS = 20_000_000
TABLES_KEPT = 64


def run(request: Request, workload: Workload, first: Worker, decode: Worker | None) -> Run:
    """`first` takes the requests; with separate pools it only prefills."""
    load = load_of(workload, request.speculation)
    if is_staggered(workload, first.settings.mixed_batches and not decode):
        pace = request.speculation.tokens_per_step if request.speculation else 1
        load = staggered(load, request.replicas * first.layout.dp, first.settings.chunked_prefill_tokens, pace)
    model = StepModel(first)
    if (chunks := int((load.prompts - load.cached).sum()) // first.settings.chunked_prefill_tokens) > MAX_CHUNKS:
        raise BadInput(
            f"These prompts take {chunks:,} steps to prefill, and the limit is {MAX_CHUNKS:,}. "
            "Give fewer requests, or a larger chunk.",
            field="requests",
        )
    prompts = load.prompts.astype(float)
    frontend = model.request_seconds(prompts, streams(request, workload, decode or first, load.arrivals))
    load = replace(load, intake_seconds=model.intake_seconds(prompts), frontend_seconds=frontend)
    held = float(prompts.mean()), float(np.mean(prompts + load.outputs / 2))
    if request.pools is None or decode is None:
        return simulate(load, _pool(request, first, workload, held[1], request.replicas), router=request.router)
    separate = request.pools
    return simulate(
        load,
        _pool(request, first, workload, held[0], request.replicas * separate.prefill_workers),
        router=request.router,
        decode_pool=_pool(request, decode, workload, held[1], request.replicas * separate.decode_workers),
        transfer_seconds=functools.cache(functools.partial(pools.transfer_seconds, first, decode, separate)),
    )


def streams(request: Request, workload: Workload, worker: Worker, arrivals: np.ndarray) -> np.ndarray:
    """About how many other requests its frontend is streaming to when each one comes. `worker` is one that decodes."""
    usual = workload.typical()
    most = worker.capacity(usual)[0] * (request.pools.decode_workers if request.pools else 1)
    clients = workload.concurrency if workload.is_closed else workload.max_concurrency or np.inf
    if arrivals[-1]:  # by Little's law, at the pace of a request alone
        seconds = usual.osl * StepModel(worker).seconds(Batch(decode=[Requests(1, 1, usual.prompt_tokens)]))[0]
        others = np.minimum(np.minimum(arrivals, seconds) * len(arrivals) / arrivals[-1], clients - 1)
    else:  # those that start together find none
        others = np.where(np.arange(len(arrivals)) < clients, 0.0, min(clients - 1, len(arrivals)))
    return np.minimum(others / request.replicas, most)


def _pool(request: Request, worker: Worker, workload: Workload, usual_tokens: float, servers: int) -> Pool:
    settings, layout = worker.settings, worker.layout
    speculation = None if worker.role == "prefill" else request.speculation
    drafts = speculation.draft_tokens if speculation else 0
    cache = worker.plan.cache_size(workload, usual_tokens)
    running = min(settings.max_running_requests, cache.requests)
    if settings.mixed_batches and worker.role == "both":
        running = min(running, settings.chunked_prefill_tokens // (1 + drafts))
    config = SchedulerConfig(
        chunk_tokens=settings.chunked_prefill_tokens,
        max_running=max(int(running), 1),
        kv_tokens=cache.tokens + 1e-6,
        page_size=settings.page_size,
        mixed=settings.mixed_batches,
        role=worker.role,
        microbatches=layout.pp,
        kv_tokens_per_request=round(cache.tokens_per_request),
        draft_tokens=drafts,
        tokens_per_step=speculation.tokens_per_step if speculation else 1,
    )
    table = _table(worker, drafts, 0 if worker.role == "decode" else workload.image_tokens)
    return Pool(SCHEDULERS[worker.engine.name], config, table, servers, layout.dp, StepModel(worker).overlaps)


@functools.lru_cache(TABLES_KEPT)
def _table(worker: Worker, drafts: int, image_tokens: int) -> StepTable:
    model, settings = StepModel(worker), worker.settings
    return StepTable(
        model,
        max_requests=settings.max_running_requests,
        chunk_tokens=settings.chunked_prefill_tokens,
        draft_tokens=drafts,
        graphed_requests=settings.cuda_graph_max_batch,
        graphed_tokens=worker.graphed_prefill_tokens,
        uneven_ranks=worker.layout.dp > 1,
        image_seconds=model.image_seconds(image_tokens) if image_tokens else 0.0,
    )
