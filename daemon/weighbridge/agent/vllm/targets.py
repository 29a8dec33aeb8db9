"""What the adapter needs of vLLM, and the refusal of a release or a configuration that lacks it."""

import functools
import pkgutil
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import Any

CORE = "vllm.v1.engine.core:EngineCore"
CORE_PROCESS = "vllm.v1.engine.core:EngineCoreProc"
WRAPPER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
WORKER = "vllm.v1.worker.gpu_worker:Worker"
WORKER_PROCESS = "vllm.v1.executor.multiproc_executor:WorkerProc"
LOADER = "vllm.model_executor.model_loader.base_loader"
LORA_MODEL = "vllm.lora.lora_model"
FRONT_END = "vllm.v1.engine.async_llm:AsyncLLM"
UNHEALTHY = "vllm.v1.engine.exceptions:EngineDeadError"
"""The one error that the health route answers with 503."""
WAKEUP = "vllm.v1.engine:EngineCoreRequestType.WAKEUP"

AT_START = (
    *(f"{CORE}.{name}" for name in ("step", "step_with_batch_queue", "collective_rpc", "is_scheduler_paused")),
    *(f"{CORE}.{name}" for name in ("reset_prefix_cache", "reset_encoder_cache")),
    *(f"{CORE_PROCESS}.{name}" for name in ("_process_input_queue", "_handle_client_request", "is_running")),
    f"{WRAPPER}.init_device",
    f"{WORKER_PROCESS}.worker_busy_loop",
    WAKEUP,
)
BUILD = f"{LOADER}:initialize_model"
"""Importing it imports the layers, so only workers do."""
OF_WORKER = (
    *("compile_or_warm_up_model", "execute_model", "execute_dummy_batch", "get_model", "sleep", "wake_up"),
    *("reload_weights", "start_weight_update", "update_weights", "finish_weight_update"),
)


def missing(targets: Iterable[str]) -> list[str]:
    def exists(target: str) -> bool:
        try:
            pkgutil.resolve_name(target)
        except (ImportError, AttributeError):
            return False
        return True

    return [target for target in targets if not exists(target)]


def refusal(what: str) -> RuntimeError:
    return RuntimeError(
        f"Weighbridge does not support {what}. Unset WEIGHBRIDGE and WEIGHBRIDGE_ADDRESS to start without it."
    )


def require(absent: list[str]) -> None:
    """A rank that missed an update or a sleep could pass wrong weights, or crash. So the start fails."""
    if absent:
        raise refusal(f"vLLM {metadata.version('vllm')}: it could not hook {', '.join(absent)}")


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Replaces a function with `hook(call, *args, **kwargs)`, in which `call()` runs the original."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(functools.partial(original, *args, **kwargs), *args, **kwargs)

    setattr(owner, name, hooked)
