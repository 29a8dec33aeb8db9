"""Where Weighbridge hooks into vLLM's processes. A worker's own methods are hooked by its session."""

import functools
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from weighbridge.agent import settings
from weighbridge.agent.vllm import health, targets
from weighbridge.agent.vllm.core import IDLE_SECONDS, ROUTE_METHODS, CoreLink
from weighbridge.agent.vllm.targets import around

if TYPE_CHECKING:
    from weighbridge.agent.vllm.session import Session

Call = Callable[[], Any]

_log = logging.getLogger("weighbridge.agent")


class Rank:
    """One worker, from the moment that it knows its place."""

    latest: "Rank | None" = None

    def __init__(self, worker: Any) -> None:
        targets.require([f"Worker.{name}" for name in targets.OF_WORKER if not hasattr(worker, name)])
        parallel = worker.vllm_config.parallel_config
        if parallel.enable_eplb or getattr(parallel, "enable_elastic_ep", False):
            raise targets.refusal("vLLM's --enable-eplb and --enable-elastic-ep: it cannot follow experts that move")
        self.session: Session | None = None
        self._worker = worker
        self._built = 0
        # On the instance: subclasses override these methods, and the slot for an extension class is the framework's.
        around(worker, "compile_or_warm_up_model", self._start)
        _hook_builds()
        Rank.latest = self

    def seal(self, model: Any) -> None:
        from weighbridge.agent.vllm.engine import DRAFT, placement
        from weighbridge.checker.hints import Hints
        from weighbridge.checker.model.seal.hooks import follow
        from weighbridge.checker.report import TARGET

        follow(model, DRAFT if self._built else TARGET, lambda: Hints(placement()), self._watching)
        self._built += 1

    @contextmanager
    def _watching(self, root: Any, describe: Any, tensors: Iterable[Any]) -> Iterator[Iterable[Any]]:
        from weighbridge.agent.received import watching

        if self.session is not None:
            self.session.begin_update()
        with watching(root, describe, tensors) as watched:
            yield watched

    def _start(self, call: Call) -> Any:
        """Once the weights are loaded and the graphs captured."""
        from weighbridge.agent.vllm.session import Session

        result = call()
        if self.session is None:
            self.session = Session(self._worker)
            _log.info("Weighbridge is on")
        return result


@functools.cache
def _hook_builds() -> None:
    def build(call: Call, *_: Any, **__: Any) -> Any:
        model = call()
        assert Rank.latest is not None
        Rank.latest.seal(model)
        return model

    targets.require(targets.missing([targets.BUILD]))
    around(resolve_name(targets.LOADER), "initialize_model", build)


def _init_device(call: Call, wrapper: Any) -> None:
    call()
    Rank(wrapper.worker)


def _worker_loop(call: Call, process: Any) -> Any:
    """While the engine is idle, another thread waits for the next call, so that the worker's own is free for commands.

    A timeout on vLLM's wait could lose a large message, and calls from the core would keep the workers spinning.
    """
    rank, waits = Rank.latest, queue.SimpleQueue[tuple[Call, Future[Any]]]()

    def wait_for_calls() -> None:
        while True:
            receive, message = waits.get()
            try:
                message.set_result(receive())
            except BaseException as error:
                message.set_exception(error)
            del message  # It may hold a bucket of weights.

    def dequeue(receive: Call, *_: Any, **__: Any) -> Any:
        if rank is None or rank.session is None or rank.session.is_stepping:
            return receive()
        message = Future[Any]()
        waits.put((receive, message))
        while not wait([message], 0 if rank.session.is_checking else IDLE_SECONDS).done:
            rank.session.safe_point(idle=True)
        return message.result()

    threading.Thread(target=wait_for_calls, name="weighbridge-wait", daemon=True).start()
    around(process.rpc_broadcast_mq, "dequeue", dequeue)
    return call()


def _step(call: Call, core: Any) -> Any:
    link = CoreLink.of(core)
    link.sync()
    result = call()
    link.sync()
    return result


def _wait_for_work(call: Call, core: Any) -> Any:
    link = CoreLink.of(core)
    link.keep_awake()
    link.sync()
    return call()


def _handle(call: Call, core: Any, kind: Any, request: Any) -> None:
    call()
    if core.is_running() and kind.name in ("WAKEUP", "UTILITY"):
        CoreLink.of(core).sync(always=True)


def _set_version(call: Call, core: Any, *_: Any, **__: Any) -> None:
    call()
    CoreLink.of(core).version_set()


def _flush(call: Call, core: Any, *_: Any, **__: Any) -> Any:
    if succeeded := call():
        CoreLink.of(core).flushed()
    return succeeded


def _route(call: Call, core: Any, method: Any, *_: Any, **__: Any) -> Any:
    return CoreLink.of(core).check(method) if isinstance(method, str) and method in ROUTE_METHODS else call()


@functools.cache
def install() -> None:
    if mistakes := settings.mistakes():
        raise ValueError("; ".join(mistakes))
    targets.require(targets.missing(targets.AT_START))
    core, process = resolve_name(targets.CORE), resolve_name(targets.CORE_PROCESS)
    # Plugins load inside `init_worker` and `EngineCore.__init__`, which is too late to hook those two.
    around(resolve_name(targets.WRAPPER), "init_device", _init_device)
    around(resolve_name(targets.WORKER_PROCESS), "worker_busy_loop", _worker_loop)
    around(core, "step", _step)
    around(core, "step_with_batch_queue", _step)
    around(core, "reset_prefix_cache", _flush)
    around(process, "_process_input_queue", _wait_for_work)
    around(process, "_handle_client_request", _handle)
    if hasattr(core, "set_weight_version"):
        around(core, "set_weight_version", _set_version)
    if settings.may_leave_service():
        health.gate_route()
    if settings.flag("WEIGHBRIDGE"):
        around(core, "collective_rpc", _route)
