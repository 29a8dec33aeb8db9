"""What Weighbridge does at each hook in SGLang. Each passes straight through until the rank has a session."""

import importlib
import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from weighbridge.agent import settings
from weighbridge.agent.sglang import health
from weighbridge.agent.sglang.release import find, option
from weighbridge.agent.sglang.targets import LAUNCH, START, TOKENIZER, Targets, find_targets

if TYPE_CHECKING:
    from weighbridge.agent.sglang.session import Session

WITHOUT_IT = "Unset WEIGHBRIDGE and WEIGHBRIDGE_ADDRESS to start without it."

Call = partial[Any]

_log = logging.getLogger("weighbridge.agent")


def _safe_point(session: "Session", call: Call, *_: Any) -> Any:
    result = call()
    session.safe_point()
    return result


def _run_batch(session: "Session", call: Call, batch: Any, *_: Any) -> Any:
    return session.run_batch(batch, call)


def _update(session: "Session", call: Call, request: Any, *_: Any) -> Any:
    return session.updates.write(call.func.__name__, request, call)


def _begin_update(session: "Session", call: Call, request: Any, *_: Any) -> Any:
    return session.updates.begin(request, call)


def _end_update(session: "Session", call: Call, request: Any, *_: Any) -> Any:
    return session.updates.end(request, call)


def _post_process(session: "Session", call: Call, request: Any, *_: Any) -> Any:
    return session.updates.post_process(request, call)


def _set_version(session: "Session", call: Call, new_version: str | None) -> None:
    call()
    session.updates.set_version(new_version)


def _rearrange(session: "Session", call: Call, *_: Any) -> Any:
    try:
        return call()
    finally:
        session.rearranged()


def _fill_slot(session: "Session", call: Call, adapter_id: str | None, *_: Any) -> Any:
    session.checker.slot_rewritten(adapter_id)
    return call()


def _sleep_or_wake(session: "Session", call: Call, *_: Any) -> Any:
    session.wait_for_scrubbing()
    try:
        return call()
    finally:
        session.memory_changed()


def _check_weights(session: "Session", call: Call, request: Any) -> Any:
    return session.check_weights(request) if session.route else call()


def _receive(session: "Session", call: Call) -> Any:
    return session.admit(call())


def _abort(session: "Session", call: Call, request: Any, *_: Any) -> Any:
    return None if session.takes_abort(request) else call()


def _reply(session: "Session", call: Call, output: Any, request: Any) -> Any:
    return session.cache_guard.flushed(output.success) if session.cache_guard.owns(request) else call()


def _seal(model: Any, model_config: Any, *_: Any, **__: Any) -> None:
    """Every loader builds its model here, before it loads and post-processes it."""
    from weighbridge.agent.received import watching
    from weighbridge.agent.sglang.parallel import expert_maps, placement
    from weighbridge.checker.hints import Hints
    from weighbridge.checker.model.seal.hooks import follow
    from weighbridge.checker.report import TARGET

    role = "draft" if getattr(model_config, "is_draft_model", False) else TARGET
    follow(model, role, lambda: Hints(placement(), expert_maps=expert_maps()), watching)


def _relay_version(*args: Any, **kwargs: Any) -> None:
    from weighbridge.agent.sglang.version_relay import relay_versions

    relay_versions(*args, **kwargs)


AROUND: dict[str, Callable[..., Any]] = {
    "safe_point": _safe_point,
    "run_batch": _run_batch,
    "update": _update,
    "begin_update": _begin_update,
    "end_update": _end_update,
    "post_process": _post_process,
    "set_version": _set_version,
    "rearrange": _rearrange,
    "fill_slot": _fill_slot,
    "sleep_or_wake": _sleep_or_wake,
    "check_weights": _check_weights,
    "receive": _receive,
    "abort": _abort,
    "reply": _reply,
}
AFTER: dict[str, Callable[..., Any]] = {"seal": _seal, "relay_version": _relay_version}


class Hooks:
    def __init__(self) -> None:
        self.session: Session | None = None
        self.targets = Targets()

    def install(self) -> None:
        try:
            self.targets = find_targets()
            can_refuse = find(START) and find(LAUNCH)
        except Exception as error:
            self.targets.missing, can_refuse = [f"its modules ({type(error).__name__}: {error})"], False
        if not can_refuse:
            # SGLang logs a plugin's exceptions and goes on, but lets this one through.
            raise SystemExit(self._cannot_hook(self.targets.missing or [f"{START} and {LAUNCH}"]))
        HookRegistry.register(LAUNCH, self._before_launch, HookType.BEFORE)
        HookRegistry.register(START, self._start, HookType.AROUND)
        if settings.may_leave_service():
            HookRegistry.register(TOKENIZER, health.gate_routes, HookType.AFTER)
        for target, name in self.targets.hooked.items():
            if name in AFTER:
                HookRegistry.register(target, AFTER[name], HookType.AFTER)
            else:
                HookRegistry.register(target, partial(self._around, AROUND[name]), HookType.AROUND)

    def refusal(self) -> str:
        """Why this release cannot be followed, once SGLang has applied the hooks. Empty if it can."""
        # SGLang only logs a hook that it could not apply. A rank that missed an update or a sleep could pass wrong
        # weights or crash, and one that fell back to SGLang's checker would pass in our name.
        needed = (START, *self.targets.hooked, *[TOKENIZER] * settings.may_leave_service())
        unapplied = [target for target in dict.fromkeys(needed) if target not in HookRegistry._patched]
        return self._cannot_hook(missing) if (missing := self.targets.missing + unapplied) else ""

    def load_session(self) -> "type[Session]":
        try:
            return importlib.import_module("weighbridge.agent.sglang.session").Session
        except ImportError as error:
            raise RuntimeError(self._cannot_hook([f"its modules ({error})"])) from error

    @staticmethod
    def _cannot_hook(missing: list[str]) -> str:
        return (
            f"Weighbridge does not support SGLang {sglang.__version__}: "
            f"it could not hook {', '.join(missing)}. {WITHOUT_IT}"
        )

    def _check(self) -> None:
        if refusal := self.refusal():
            raise RuntimeError(refusal)
        if mistakes := settings.mistakes():
            raise ValueError("\n".join(mistakes))

    def _before_launch(self, engine_class: type, *_: Any, **__: Any) -> None:
        if any(base.__module__.startswith("sglang.srt.ray.") for base in engine_class.__mro__):
            raise RuntimeError(
                f"Weighbridge does not support --use-ray, whose schedulers load no plugins. {WITHOUT_IT}"
            )
        self._check()
        health.name_server()

    def _around(self, hook: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.session is None:
            return original(*args, **kwargs)
        # Hooks take the leading arguments by position, however SGLang passed them.
        return hook(self.session, partial(original, *args, **kwargs), *args[1:], *kwargs.values())

    def _start(self, build: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
        """Refuses before the weights are loaded. The session starts after that, and after the graphs are captured."""
        given = dict(zip(("server_args", "port_args"), args, strict=False)) | kwargs
        self._check()
        session_class = self.load_session()
        if option(given["server_args"], "exec.moe.elastic_ep_backend") is not None:
            raise RuntimeError(
                "Weighbridge does not support elastic expert parallelism: it could pass a server without the ranks "
                f"that joined it. {WITHOUT_IT}"
            )
        build(scheduler, *args, **kwargs)
        self.session = session_class(scheduler, given["port_args"])
        _log.info("Weighbridge is on")
