"""The search for the most throughput: every joint deployment, then the promising separate ones."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensor_cast import Layout, ModelSource, ModelSpec, Trace, load_trace, resolve_model
from tensor_cast.device import DeviceProfile, get_device
from tensor_cast.planning import layouts, reasons
from tensor_cast.planning.candidates import candidate
from tensor_cast.planning.goal import Goal
from tensor_cast.planning.option import WORTHWHILE_GAIN, Option
from tensor_cast.planning.pools import pooled_requests
from tensor_cast.planning.result import Candidate, Plan, Point, Progress
from tensor_cast.planning.sizing import size
from tensor_cast.serving import Request

# A deployment whose sketch misses the limits by less than this may still meet them when it is simulated.
SKETCH_ERROR = 1.3
JOINT_RIVALS = 4
LIKE_TTFT = 1.1  # a gain that is smaller does not earn a more intricate layout


def plan(goal: Goal, *, progress: Progress = lambda stage, done, total: None) -> Plan:
    """`progress` gets a stage's name, the deployments done, and their number."""
    source = goal.model if isinstance(goal.model, ModelSource) else resolve_model(goal.model)
    path = goal.model_path or (source.name if source is goal.model else str(goal.model))
    devices = goal.devices
    goal = replace(goal, model=source, device=devices[0] if len(devices) == 1 else devices, model_path=path)
    for quant, kv_dtype in itertools.product(goal.quants, goal.kv_dtypes):
        ModelSpec(source, quant=quant, kv_dtype=kv_dtype)  # a slip here should not wait for a trace
    trace = load_trace(source)
    if goal.is_sizing:
        return size(goal, trace, progress)
    servers, options = [], []
    for device in devices:
        joint, separate = _options(goal, trace, device, progress)
        servers += joint
        options += separate if goal.pools == "separate" else joint + separate
    return _plan_of(goal, options, servers, progress)


def _options(goal: Goal, trace: Trace, device: DeviceProfile, progress: Progress) -> tuple[list[Option], list[Option]]:
    precisions = list(itertools.product(goal.quants, goal.kv_dtypes))

    def searched(stage: str, requests: Sequence[Request]) -> list[Option]:
        options = []
        for done, request in enumerate(requests):
            progress(stage, done, len(requests))
            copies = 1 if request.pools else layouts.replicas(request.layout.gpus, goal.most_gpus, device)
            options.append(Option(goal, request, copies))
            options[-1].search()
        return options

    def joint(chosen: Iterable[Layout]) -> list[Option]:
        requests = [goal.request(device, *precision, layout) for layout in chosen for precision in precisions]
        return searched("searching layouts", layouts.loadable(requests))

    usual, pipelines = layouts.to_try(goal, trace, device, layouts.server_sizes(goal.most_gpus, device))
    servers = joint(usual)
    if not any(option.fits for option in servers):
        servers += joint(pipelines)
    if goal.pools == "joint":
        return servers, []
    groups = [[o for o in servers if (o.request.quant, o.request.kv_dtype) == each] for each in precisions]
    pooled = [each for group in groups for each in pooled_requests(goal, group)]
    return servers, searched("sizing separate pools", pooled)


def _plan_of(goal: Goal, options: list[Option], servers: list[Option], progress: Progress) -> Plan:
    fitting = [option for option in options if option.fits]
    chosen = _settled_shortlist(goal, fitting, progress)
    closest = None
    if fitting and not chosen:
        nearest = min(fitting, key=Option.least_strain)
        closest = _candidate(goal, nearest, nearest.closest(), [])
    tried = set(options) | set(servers)
    candidates = tuple(_candidate(goal, option, option.best or 1, chosen) for option in chosen)
    return Plan(
        goal=goal,
        candidates=candidates,
        reasons=() if chosen else tuple(reasons.why_none(goal, fitting, [each.deployment for each in servers])),
        closest=closest,
        frontier=_frontier(goal, fitting, chosen),
        deployments=len(tried),
        estimates=sum(len(option.sketches) for option in tried),
    )


def _settled_shortlist(goal: Goal, options: list[Option], progress: Progress) -> list[Option]:
    """Simulates whatever leads, until all that lead have been. The rest are corrected like those of their kind."""
    for done in itertools.count():
        ranked = _ranked(goal, options)
        if chosen := _shortlist(_without_tied_prefill_pools(ranked), goal.top):
            # The list shows the best joint deployment, and sketches cannot tell it from its close rivals.
            joint = [each for each in ranked if not each.request.pools][:JOINT_RIVALS]
            near = [each for each in joint if _throughput(each) * SKETCH_ERROR > _throughput(joint[0])]
        else:
            near = sorted((o for o in options if o.least_strain() < SKETCH_ERROR), key=Option.least_strain)
        if (option := next((each for each in chosen + near if not each.is_settled), None)) is None:
            break
        progress("simulating the best", done, max(done + 1, goal.top))
        option.settle()
        alike = [each for each in options if _kind(each) == _kind(option)]
        known = [each.corrections for each in alike if each.is_settled and each.corrections]
        usual = {name: statistics.median(each[name] for each in known) for name in option.corrections}
        for each in alike:
            if not each.is_settled:
                each.corrections = usual
                each.search(
                    closely=each.best is not None and each.throughput(each.best) * SKETCH_ERROR > _least(chosen)
                )
    return chosen


def _kind(option: Option) -> tuple[bool, bool]:
    return option.request.pools is None, option.request.layout.dp == 1


def _throughput(option: Option) -> float:
    return option.throughput(option.best) if option.best else 0.0


def _least(options: list[Option]) -> float:
    return min(map(_throughput, options), default=0.0)


def _ranked(goal: Goal, options: list[Option]) -> list[Option]:
    ranked = sorted(
        (option for option in options if option.best), key=lambda option: (-_throughput(option), option.gpus)
    )
    if ranked and goal.tightest("ttft") == float("inf"):
        # With no limit to stop it, the last percent of throughput could cost any TTFT.
        tied = [option for option in ranked if _throughput(option) * WORTHWHILE_GAIN >= _throughput(ranked[0])]
        ranked[: len(tied)] = sorted(tied, key=lambda option: option.ttft_ms(option.best or 1))
    return ranked


def _without_tied_prefill_pools(ranked: list[Option]) -> list[Option]:
    """Where decoding is the limit, many prefill pools give the same throughput. Keeps the safest of those."""
    alike: dict[object, list[Option]] = {}
    for option in ranked:
        if pools := (request := option.request).pools:
            decoding = (request.layout, pools.decode_workers, request.quant, request.kv_dtype, request.device)
            alike.setdefault(decoding, []).append(option)

    def risk(option: Option, least_ttft: float) -> tuple[float, ...]:
        assert option.request.pools
        prefill, ttft = option.request.pools.prefill, option.ttft_ms(option.best or 1)
        return option.deployment.is_tight, option.gpus, max(ttft / least_ttft, LIKE_TTFT), prefill.dp, prefill.ep

    dropped: set[Option] = set()
    for group in alike.values():
        most = max(map(_throughput, group))
        tied = [each for each in group if _throughput(each) * WORTHWHILE_GAIN >= most]
        least = min(each.ttft_ms(each.best or 1) for each in tied)
        dropped.update(sorted(tied, key=lambda each: risk(each, least))[1:])
    return [option for option in ranked if option not in dropped]


def _shortlist(ranked: list[Option], top: int) -> list[Option]:
    # One split of each pair of layouts is enough to show, and two names for one precision are one deployment.
    distinct: dict[object, Option] = {}
    for option in ranked:
        request, model = option.request, option.deployment.worker.model
        servers = (get_device(request.device), request.layout, request.pools and request.pools.prefill)
        distinct.setdefault((servers, model.weight_bytes, round(option.sketches[1].tpot_ms, 6)), option)
    chosen = list(distinct.values())[:top]
    # Separate pools are harder to run, so the list always shows what going without them would cost.
    joint = [option for option in ranked if not option.request.pools][:1]
    if len(chosen) > 1 and joint and joint[0] not in chosen:
        chosen[-1] = joint[0]
    return chosen


def _candidate(goal: Goal, option: Option, concurrency: int, chosen: list[Option]) -> Candidate:
    estimate = option.simulated(concurrency)
    shown = _credible(goal, option, chosen)
    return candidate(
        goal,
        option.request_at(concurrency),
        estimate,
        option.replicas,
        gpus=option.gpus,
        concurrency=concurrency * option.replicas,
        output_tokens_per_s=option.throughput(concurrency),
        curve=tuple(
            each for each in option.curve() if each in shown or each.concurrency == concurrency * option.replicas
        ),
    )


def _credible(goal: Goal, option: Option, chosen: list[Option]) -> list[Point]:
    """Its sketches within the limits on TTFT. Within those on TPOT, none may promise more than simulations found."""
    most, limit = max(map(_throughput, chosen), default=math.inf) * WORTHWHILE_GAIN, goal.tightest("tpot")
    return [each for each in option.points_within_ttft() if each.tpot_ms > limit or each.output_tokens_per_s <= most]


def _frontier(goal: Goal, options: list[Option], chosen: list[Option]) -> tuple[Point, ...]:
    points = [point for option in options for point in _credible(goal, option, chosen)]
    frontier: list[Point] = []
    for point in sorted(points, key=lambda point: (point.tpot_ms, -point.output_tokens_per_s)):
        if not frontier or point.output_tokens_per_s > frontier[-1].output_tokens_per_s:
            frontier.append(point)
    return tuple(frontier)
