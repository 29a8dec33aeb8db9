"""Weighbridge inside one vLLM worker: it follows what the worker does to its weights."""

import re
import weakref
from collections.abc import Callable
from typing import Any

from vllm import envs

from weighbridge.agent import settings
from weighbridge.agent.adapter_slots import SlotCheckingChecker
from weighbridge.agent.base import Lifecycle
from weighbridge.agent.rank import RankAgent
from weighbridge.agent.vllm import drop_in
from weighbridge.agent.vllm.core import CoreState
from weighbridge.agent.vllm.engine import VLLMEngine, placement
from weighbridge.agent.vllm.targets import around
from weighbridge.agent.warm_up import watching_for_scratch
from weighbridge.client.channel import open_channel

WARM_UP_STEPS = 2
"""A prefill and a decode step show which tensors are scratch."""
_TRANSFER = ("start_weight_update", "start_draft_weight_update", "update_weights", "finish_weight_update")

Call = Callable[[], Any]


def _public_id(request_id: str) -> str:
    """vLLM adds eight random digits to the id that its caller sees."""
    is_own = getattr(envs, "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", False)
    return request_id if is_own else re.sub(r"-[0-9a-f]{8}$", "", request_id)


class Session:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._engine = engine = VLLMEngine(worker)
        self._life = Lifecycle(copy=engine.copy)
        self._life.set_checkpoint(engine.checkpoint)
        self.checker = SlotCheckingChecker(
            engine,
            skip=settings.items("WEIGHBRIDGE_SKIP"),
            scratch=settings.items("WEIGHBRIDGE_SCRATCH"),
            values_dir=settings.values_dir(),
        )
        address = settings.text("WEIGHBRIDGE_ADDRESS")
        channel = open_channel(address) if address else None
        self._agent = RankAgent(self.checker, engine, self._life, engine.identity(), channel)
        self._lists_requests = placement().tp_rank == placement().pp_rank == 0
        self._agent.controls.requests.public = _public_id
        self._steps = 0
        self._adapters: list[weakref.ref[Any]] = []
        self._asleep: set[str] = set()
        self._hook(worker)

    def _hook(self, worker: Any) -> None:
        hooks: dict[str, Callable[..., Any]] = {
            "execute_model": self._execute,
            "execute_dummy_batch": self._execute_dummy,
            "reload_weights": self._reload,
            "sleep": self._sleep,
            "wake_up": self._wake,
            "shutdown": self._shut_down,
        }
        for name, hook in (hooks | dict.fromkeys(_TRANSFER, self._transfer)).items():
            if hasattr(worker, name):
                around(worker, name, hook)
        if manager := self._engine.lora_manager:
            around(manager._adapter_manager, "activate_adapter", self._activate_adapter)
        # The core calls these by name.
        worker.weighbridge_sync, worker.weighbridge_version = self._sync, self._version_set
        worker.weighbridge_check = self._check
        worker.weighbridge_flag_folder = lambda: str(self._agent.controls.flag.folder)
        worker.weighbridge_poll = lambda: self.safe_point(idle=not self.is_stepping, unbounded=not self.is_stepping)

    @property
    def is_stepping(self) -> bool:
        return self._engine.core.stepping

    @property
    def is_checking(self) -> bool:
        return self._agent.is_checking

    def safe_point(self, *, idle: bool, unbounded: bool = False) -> None:
        self._end_update()
        if self._engine.lora_manager:
            self._notice_adapters()
        self._agent.poll(idle, unbounded=unbounded)

    def begin_update(self) -> None:
        """Frameworks call `load_weights` themselves, many times. That is one update, up to the next safe point."""
        if not self._life.updating:
            self._life.updating = True
            self._agent.publish()

    def _end_update(self, checkpoint: str = "") -> None:
        if self._life.updating and not self._worker._weight_update_active:
            self._life.end_update(versioned=False, checkpoint=checkpoint)
            if self.checker.poisoned:
                self._engine.weights_overwritten()
            else:
                self._engine.cache_outlived_update = self._engine.cache_filled
            self._agent.publish()

    def _reload(self, call: Call, weights_iterator: Any = None, *_: Any, **__: Any) -> Any:
        self.begin_update()
        checkpoint = ""
        try:
            result = call()
            checkpoint = self._engine.checkpoint if weights_iterator is None else ""
            return result
        finally:
            self._end_update(checkpoint)

    def _transfer(self, call: Call, *_: Any, **__: Any) -> Any:
        """Parameters are on the meta device from the start to the finish. A call that vLLM refuses is no update."""
        try:
            return call()
        finally:
            if self._worker._weight_update_active:
                self.begin_update()
            self._end_update()

    def _sync(self, *state: Any) -> tuple[int, bool]:
        engine, core = self._engine, CoreState(*state)
        if core.flushes != engine.core.flushes:
            engine.cache_filled = engine.cache_outlived_update = False
        engine.core = core
        if core.weight_version != self._life.weight_version:
            self._version_set(core.weight_version)
        self._end_update()
        if not core.stepping:
            self.safe_point(idle=True)
        return self._engine.cache_epoch, self.is_checking

    def _version_set(self, version: str) -> None:
        self._end_update()
        self._life.weight_version, self._life.unversioned_update = version, False
        self._agent.publish()

    def _check(self, method: str) -> Any:
        self._end_update()
        return drop_in.answer(self._agent, self._engine, method, lambda: self._worker._weight_checksum_prefix())

    def _execute(self, call: Call, step: Any) -> Any:
        self.safe_point(idle=False)
        if self._lists_requests:
            self._agent.controls.requests.note(step.num_scheduled_tokens)
        if step.total_num_scheduled_tokens:
            self._engine.cache_filled = self._worker.vllm_config.cache_config.enable_prefix_caching
        if self._steps >= WARM_UP_STEPS or self._life.obstacle or not step.total_num_scheduled_tokens:
            return call()
        self._steps += 1
        with watching_for_scratch(self.checker, self._engine):
            return call()

    def _execute_dummy(self, call: Call) -> Any:
        """A data-parallel rank without requests keeps step with the others, which wait for it."""
        self.safe_point(idle=False)
        return call()

    def _sleep(self, call: Call, level: int = 1, *_: Any, **__: Any) -> Any:
        self._end_update()
        self._engine.wait_for_device()  # Kernels that read the weights must end before their memory is released.
        life = self._life
        life.sleep_discards = level >= 2 or life.discarded or (life.asleep and life.sleep_discards)
        life.asleep = self._engine.lora.asleep = True
        self._asleep = {"weights", "kv_cache"}
        self._agent.publish()
        return call()

    def _wake(self, call: Call, tags: list[str] | None = None) -> Any:
        result = call()
        self._asleep = set() if tags is None else self._asleep - set(tags)
        self._engine.lora.asleep = bool(self._asleep)
        if "weights" not in self._asleep:
            self._life.wake()
        self._agent.publish()
        return result

    def _shut_down(self, call: Call) -> Any:
        self._agent.close()
        return call()

    def _activate_adapter(self, call: Call, lora_id: int) -> Any:
        if copied := call():
            self.checker.slot_rewritten(str(lora_id))
        return copied

    def _notice_adapters(self) -> None:
        """Requests load and evict adapters too, and an update drops them all."""
        now = [weakref.ref(adapter) for _, adapter in sorted(self._engine.lora.held().items())]
        if now != self._adapters:
            self._adapters = now
            self._life.rearrangement_count += 1
            self._agent.publish()
