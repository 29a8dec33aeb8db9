"""The estimator's options, in groups. A field has the name of the proto field that it sets, and None means unset."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import typer

MAX_COUNT = 2**31 - 1


def option(name: str, metavar: str | None, text: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False, **more)


def whole(name: str, text: str, least: int = 1) -> Any:
    """On the wire zero means the default, so a zero that was typed has to be stopped here."""

    def check(value: int | None) -> int | None:
        if value is not None and not least <= value <= MAX_COUNT:
            raise typer.BadParameter(f"{value} is not between {least} and {MAX_COUNT}")
        return value

    return option(name, "N", text, callback=check)


def real(name: str, metavar: str, text: str) -> Any:
    def check(value: float | None) -> float | None:
        if value is not None and not math.isfinite(value):
            raise typer.BadParameter(f"{value} is not a finite number")
        return value

    return option(name, metavar, text, callback=check)


MODEL_HELP = "A hub id, a folder or a config.json."
LENGTHS_HELP = "equal, varied, long-tail, 'uniform 0.8-1.0' or 'lognormal 1.2'; PROMPTS/OUTPUTS for one each."
DeviceOption = Annotated[str | None, option("--device", "NAME", "A name from `weighbridge devices`, or a device file.")]
EngineOption = Annotated[str | None, option("--engine", "NAME", "sglang (the default), vllm or trtllm.")]
EngineVersionOption = Annotated[
    str | None, option("--engine-version", "RELEASE", "The engine's release.  [default: the newest known]")
]
QuantOption = Annotated[
    str | None, option("--quant", "NAME", "checkpoint (the default), bf16, fp8, nvfp4, mxfp4, w4a16, w8a8...")
]
KvDtypeOption = Annotated[str | None, option("--kv-dtype", "NAME", "auto (the default), bf16, fp16, fp8 or int8.")]
RouterOption = Annotated[str | None, option("--router", "POLICY", "least_loaded, round_robin or cache_aware.")]
HtmlOption = Annotated[Path | None, option("--html", "FILE", "Also write the result as a web page.")]
CalibrationOption = Annotated[Path | None, option("--calibration", "FILE", "Constants from `weighbridge calibrate`.")]
ModelsDirOption = Annotated[Path | None, option("--models-dir", "DIR", "Look for models in this folder first.")]


class Group:
    """A dataclass of options, which `with_groups` spreads over the command line."""

    title: ClassVar[str | None] = None  # of its section in --help

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def flags(self) -> list[str]:
        """The options that were given, as they are typed."""
        return [self.__annotations__[name].__metadata__[0].default.split("/")[0] for name in self.given()]


@dataclass(frozen=True)
class Setup(Group):
    device: DeviceOption = None
    engine: EngineOption = None
    quant: QuantOption = None
    quant_scope: Annotated[
        str | None, option("--quant-scope", "NAME", "The layers that --quant covers: auto, all, mlp or experts.")
    ] = None
    kv_dtype: KvDtypeOption = None
    engine_version: EngineVersionOption = None


@dataclass(frozen=True)
class Layout(Group):
    title = "Parallel layout"
    tp: Annotated[int | None, whole("--tp", "Attention's tensor parallelism. GPUs = tp x dp x pp.")] = None
    dp: Annotated[int | None, whole("--dp", "Attention's data parallelism.")] = None
    ep: Annotated[int | None, whole("--ep", "Expert parallelism, within tp x dp.")] = None
    pp: Annotated[int | None, whole("--pp", "Pipeline stages.")] = None
    o_proj_tp: Annotated[int | None, whole("--o-proj-tp", "Tensor parallelism of attention's output.")] = None
    mlp_tp: Annotated[int | None, whole("--mlp-tp", "Tensor parallelism of dense MLPs.")] = None
    lmhead_tp: Annotated[int | None, whole("--lmhead-tp", "Tensor parallelism of the output head.")] = None
    moe_dp: Annotated[int | None, whole("--moe-dp", "Copies of the whole set of experts.")] = None
    embedding: Annotated[str | None, option("--embedding", "SPLIT", "row (the default), col or none.")] = None
    redundant_experts: Annotated[int | None, whole("--redundant-experts", "Extra experts in a layer.", 0)] = None
    external_shared_experts: Annotated[
        int | None, whole("--external-shared-experts", "Ranks that hold only the shared experts.", 0)
    ] = None
    shared_expert_tp: Annotated[bool | None, option("--shared-expert-tp", None, "Split the shared experts.")] = None
    route_after_gather: Annotated[
        bool | None, option("--route-after-gather", None, "Route tokens after gathering them from the DP ranks.")
    ] = None


@dataclass(frozen=True)
class Requests(Group):
    isl: Annotated[int | None, whole("--isl", "Prompt tokens in a request.  [default: 1024]")] = None
    osl: Annotated[int | None, whole("--osl", "Output tokens in a request.  [default: 1024]")] = None
    prefix_hit_rate: Annotated[
        float | None, real("--prefix-hit-rate", "SHARE", "The share of each prompt that is cached, from 0 to 1.")
    ] = None
    image_tokens: Annotated[int | None, whole("--image-tokens", "Image tokens in a request, on top of --isl.", 0)] = (
        None
    )
    equal_lengths: Annotated[
        bool | None,
        option(
            "--equal-lengths/--varied-lengths", None, "Exactly these lengths, as in benchmarks; or as real traffic."
        ),
    ] = None


@dataclass(frozen=True)
class Load(Group):
    title = "Rates, traces and spreads of lengths"
    request_rate: Annotated[
        float | None, real("--request-rate", "R", "Requests a second, whether or not earlier ones have ended.")
    ] = None
    arrivals: Annotated[
        str | None, option("--arrivals", "KIND", "poisson (the default), bursty or constant; or burst: all at once.")
    ] = None
    burstiness: Annotated[
        float | None, real("--burstiness", "SHAPE", "The gamma shape of the gaps: 1 is Poisson, less is burstier.")
    ] = None
    traffic: Annotated[
        str | None, option("--traffic", "FILE", "Replay a trace, as Mooncake, Azure, BurstGPT or Vidur write them.")
    ] = None
    requests: Annotated[int | None, whole("--requests", "Requests in the run.  [default: ten a client]")] = None
    lengths: Annotated[str | None, option("--lengths", "SPEC", LENGTHS_HELP)] = None
    max_osl: Annotated[int | None, whole("--max-osl", "The max_tokens that requests carry.")] = None
    goodput_ttft_ms: Annotated[
        float | None, real("--goodput-ttft-ms", "MS", "Count only requests that start within this as goodput.")
    ] = None
    goodput_tpot_ms: Annotated[
        float | None, real("--goodput-tpot-ms", "MS", "The same for the time per output token.")
    ] = None
    seed: Annotated[int | None, whole("--seed", "Another seed gives other arrivals and lengths.", 0)] = None


@dataclass(frozen=True)
class Fleet(Group):
    replicas: Annotated[int | None, whole("--replicas", "Copies of the deployment, behind a router.")] = None
    router: RouterOption = None


@dataclass(frozen=True)
class Limits(Group):
    title = "Limits"
    ttft_ms: Annotated[float | None, real("--ttft-ms", "MS", "On the mean time to first token.")] = None
    tpot_ms: Annotated[float | None, real("--tpot-ms", "MS", "On the mean time per output token.")] = None
    ttft_p90_ms: Annotated[float | None, real("--ttft-p90-ms", "MS", "On the 90th percentile of the former.")] = None
    tpot_p90_ms: Annotated[float | None, real("--tpot-p90-ms", "MS", "On the 90th percentile of the latter.")] = None
    ttft_p99_ms: Annotated[float | None, real("--ttft-p99-ms", "MS", "On the 99th percentile of the former.")] = None
    tpot_p99_ms: Annotated[float | None, real("--tpot-p99-ms", "MS", "On the 99th percentile of the latter.")] = None


@dataclass(frozen=True)
class Step(Group):
    title = "The step"
    samples: Annotated[int | None, whole("--samples", "Samples of each prompt.  [default: 8]")] = None
    isl: Annotated[int | None, whole("--isl", "The mean tokens of a prompt.  [default: 1024]")] = None
    osl: Annotated[int | None, whole("--osl", "The mean tokens of a sample.  [default: 1024]")] = None
    max_osl: Annotated[int | None, whole("--max-osl", "The max_tokens of a sample.  [default: 8 x --osl]")] = None
    lengths: Annotated[str | None, option("--lengths", "SPEC", f"{LENGTHS_HELP}  [default: equal/long-tail]")] = None
    group_correlation: Annotated[
        float | None, real("--group-correlation", "SHARE", "How alike one prompt's samples are.  [default: 0.7]")
    ] = None
    traffic: Annotated[
        str | None, option("--traffic", "FILE", "The recorded lengths of a step's samples, group after group.")
    ] = None
    concurrency: Annotated[int | None, whole("--concurrency", "The most samples in flight.  [default: all]")] = None
    sync: Annotated[
        str | None, option("--sync", "KIND", "How weights arrive: broadcast (the default), colocated or sharded.")
    ] = None
    sync_gb_s: Annotated[float | None, real("--sync-gb-s", "GB/S", "How fast one GPU receives them.")] = None
    seed: Annotated[int | None, whole("--seed", "Another seed gives other groups.", 0)] = None


@dataclass(frozen=True)
class EngineSettings(Group):
    title = "In place of the engine's defaults"
    memory_fraction: Annotated[
        float | None, real("--memory-fraction", "SHARE", "The engine's share of GPU memory, by its own rule.")
    ] = None
    chunked_prefill_tokens: Annotated[
        int | None, whole("--chunked-prefill-tokens", "The most prompt tokens in a step.")
    ] = None
    max_running_requests: Annotated[int | None, whole("--max-running-requests", "The most requests at once.")] = None
    max_kv_tokens: Annotated[int | None, whole("--max-kv-tokens", "A limit on each GPU's KV cache.")] = None
    cuda_graphs: Annotated[bool | None, option("--cuda-graphs/--no-cuda-graphs", None, "Decode with graphs.")] = None
    cuda_graph_max_batch: Annotated[int | None, whole("--cuda-graph-max-batch", "The largest graph's batch.")] = None
    mixed_batches: Annotated[
        bool | None, option("--mixed-batches/--no-mixed-batches", None, "Prefill and decode in one step.")
    ] = None
    cap_sliding_window: Annotated[
        bool | None, option("--cap-window/--no-cap-window", None, "Cache only the window of sliding layers.")
    ] = None
    page_size: Annotated[int | None, whole("--page-size", "Tokens in a page of the KV cache.")] = None
    host_overhead_ms: Annotated[float | None, real("--host-overhead-ms", "MS", "The host's time for a step.")] = None
    overlap_scheduling: Annotated[
        bool | None,
        option("--overlap-scheduling/--no-overlap-scheduling", None, "Plan a step while the one before it runs."),
    ] = None
    stream_interval: Annotated[int | None, whole("--stream-interval", "Tokens in each message to the client.")] = None
    expert_load_balancing: Annotated[
        bool | None, option("--expert-load-balancing", None, "Place experts on ranks by their load.")
    ] = None
    two_batch_overlap: Annotated[
        bool | None, option("--two-batch-overlap", None, "Hide the experts' all-to-all behind the other half batch.")
    ] = None
    deepep_mode: Annotated[str | None, option("--deepep-mode", "MODE", "auto, normal, low_latency or off.")] = None
    moe_kernels: Annotated[
        str | None, option("--moe-kernels", "KIND", "tuned, or default if no flag chooses them.  [default: tuned]")
    ] = None


@dataclass(frozen=True)
class Speculation(Group):
    title = "Speculative decoding"
    draft_tokens: Annotated[int | None, whole("--draft-tokens", "Speculate, with this many drafted tokens a step.")] = (
        None
    )
    acceptance_rate: Annotated[
        float | None, real("--acceptance-rate", "SHARE", "The chance that a drafted token holds.  [default: 0.8]")
    ] = None
    method: Annotated[str | None, option("--speculation", "METHOD", "mtp (the default), eagle or eagle3.")] = None


@dataclass(frozen=True)
class Pools(Group):
    title = "Separate prefill and decode pools"
    prefill_workers: Annotated[
        int | None, whole("--prefill-workers", "Prefill on this many separate servers; --tp and the like then decode.")
    ] = None
    decode_workers: Annotated[int | None, whole("--decode-workers", "Decode on this many separate servers.")] = None
    prefill_tp: Annotated[
        int | None, whole("--prefill-tp", "A prefill server's --tp. With no size set, as for decode.")
    ] = None
    prefill_dp: Annotated[int | None, whole("--prefill-dp", "A prefill server's --dp.")] = None
    prefill_ep: Annotated[int | None, whole("--prefill-ep", "A prefill server's --ep.")] = None
    prefill_pp: Annotated[int | None, whole("--prefill-pp", "A prefill server's --pp.")] = None
    transfer_gb_s: Annotated[
        float | None, real("--transfer-gb-s", "GB/S", "How fast one GPU sends its KV cache to a decode server.")
    ] = None


@dataclass(frozen=True)
class Diffusion(Group):
    title = "Diffusion"
    height: Annotated[int | None, whole("--height", "Pixels.  [default: 1024]")] = None
    width: Annotated[int | None, whole("--width", "Pixels.  [default: 1024]")] = None
    frames: Annotated[int | None, whole("--frames", "Frames of a clip.")] = None
    steps: Annotated[int | None, whole("--steps", "Denoising steps.")] = None
    batch: Annotated[int | None, whole("--batch", "Images or clips made together.")] = None
    guidance: Annotated[bool | None, option("--guidance/--no-guidance", None, "Two passes a step.")] = None
    text_tokens: Annotated[int | None, whole("--text-tokens", "The prompt's tokens.")] = None
    ulysses: Annotated[int | None, whole("--ulysses", "GPUs that share the sequence.")] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Turns each keyword-only parameter whose type is a Group into an option for each of its fields."""
    groups: dict[str, tuple[type, list[str]]] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Group):
            fields = inspect.signature(parameter.annotation).parameters
            groups[name] = parameter.annotation, list(fields)
            for field in fields.values():
                field.annotation.__metadata__[0].rich_help_panel = parameter.annotation.title
                parameters.append(field.replace(kind=field.KEYWORD_ONLY))
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        built = {name: kind(*map(arguments.pop, fields)) for name, (kind, fields) in groups.items()}
        command(**arguments, **built)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
