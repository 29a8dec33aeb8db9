"""`attach`: the adapter for any torch program."""

import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import torch

from weighbridge.agent import settings
from weighbridge.agent.base import Engine, Identity, Lifecycle
from weighbridge.agent.describe import describe_model, device_of
from weighbridge.agent.rank import RankAgent
from weighbridge.agent.recovery.flags import is_quarantined
from weighbridge.checker import Hints, WeightChecker
from weighbridge.checker.model.seal.hooks import note_load
from weighbridge.checker.report import TARGET
from weighbridge.client.channel import Tls, open_channel
from weighbridge.v1 import checker_pb2

T = TypeVar("T")

LOOPING_SECONDS = 1.0
"""A program that polls less often than this would never see a sliced check to its end."""


class _Program(Engine):
    consent_hint = "pass allow_reset=True to attach()"

    def __init__(self, checker: WeightChecker, on_overwrite: Callable[[], None] | None) -> None:
        self.requests = 0
        self._checker = checker
        self._on_overwrite = on_overwrite

    @property
    def model(self) -> Any:
        return self._checker.models().get(TARGET)

    def has_requests(self) -> bool:
        return self.requests > 0

    def describe(self) -> checker_pb2.RankDescription:
        return describe_model(self.model, getattr(self.model, "config", None))

    def wait_for_device(self) -> None:
        # The program may have written its weights on any stream.
        if (device := device_of(self.model)).type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)

    def weights_overwritten(self) -> None:
        if self._on_overwrite:
            self._on_overwrite()


class Agent:
    """A program's link to the daemon. Made by `attach`; its methods may be called from any thread."""

    def __init__(self, rank: RankAgent, program: _Program, lifecycle: Lifecycle) -> None:
        assert rank.link is not None
        self._rank = rank
        self._link = rank.link
        self._program = program
        self._life = lifecycle
        self._open_updates = 0
        self._open_requests: set[str] = set()
        self._polled_at = -math.inf
        # Held while a command runs, so that no update, request or sleep begins under it.
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def poll(self, timeout: float = 0.0) -> int:
        """A safe point: goes on with the queued commands, and returns how many ended. Call it between batches.

        A check takes a slice of each call, as long as the calls come at least once a second or a request is open.
        With a `timeout` the program counts as idle: the call waits up to that long for a command, or checks.
        """
        if self._link.is_inherited:
            time.sleep(timeout)
            return 0
        now = time.monotonic()
        is_looping, until = now - self._polled_at < LOOPING_SECONDS, now + timeout
        if timeout > 0 and not self._rank.is_checking:
            self._link.inbox.wait(timeout)
        while True:
            with self._lock:
                self.served(*self._open_requests)
                idle = timeout > 0 and not self._program.requests
                ran = self._rank.poll(idle, unbounded=not (is_looping or self._program.requests))
            self._polled_at = time.monotonic()
            if ran or not (idle and self._rank.is_checking) or self._polled_at >= until:
                return ran

    def wait_until_attached(self, timeout: float = 30.0) -> None:
        """Blocks until the daemon has accepted this rank. Raises TimeoutError, with the reason, if it has not."""
        if not self._link.connected.wait(timeout):
            raise TimeoutError(f"not attached to the daemon after {timeout:g} s: {self._link.problem}")

    @contextmanager
    def updating(self, weight_version: str | None = None, *, checkpoint: str | os.PathLike[str] = "") -> Iterator[None]:
        """Around a change to the weights: checks are inconclusive meanwhile, and a watch raises no alarm.

        `checkpoint` names the folder that all of the weights are loaded from. If the block raises, the engine claims
        neither the version nor the checkpoint.
        """
        with self._changing():
            if not self._life.obstacle:
                self._rank.checker.learn_copies()
            self._open_updates += 1
            for model in self._rank.checker.models().values():
                note_load(model)
            self._life.updating = True
        completed = False
        try:
            yield
            completed = True
        finally:
            with self._changing():
                versioned = completed and weight_version is not None
                if versioned:
                    self._life.weight_version = str(weight_version)
                self._life.end_update(versioned=versioned, checkpoint=os.fspath(checkpoint) if completed else "")
                self._open_updates -= 1
                self._life.updating = self._open_updates > 0

    @contextmanager
    def busy(self, request_id: str | None = None) -> Iterator[None]:
        """Around a request that spans safe points. A reset is refused meanwhile. An incident lists `request_id`."""
        ids = () if request_id is None else (str(request_id),)
        with self._lock:
            self._program.requests += 1
            self._open_requests.update(ids)
            self.served(*ids)
        try:
            yield
        finally:
            with self._lock:
                self._program.requests -= 1
                self._open_requests.difference_update(ids)
                self.served(*ids)

    def served(self, *request_ids: str) -> None:
        """Notes that a batch has worked on these requests. Of ranks that share their batches, one is enough."""
        if request_ids:
            with self._lock:
                self._rank.controls.requests.note(map(str, request_ids))

    @property
    def quarantined(self) -> bool:
        """While this is true, the program should fail its health check."""
        return is_quarantined(self._rank.controls.flag.folder)

    def sleep(self, *, discards_weights: bool = False) -> None:
        """Call before releasing the weights' memory. With `discards_weights`, an update is expected after `wake`."""
        with self._changing():
            self._life.asleep, self._life.sleep_discards = True, discards_weights

    def wake(self) -> None:
        """Call once the weights' memory is back."""
        with self._changing():
            self._life.wake()

    def warm_up(self, forward: Callable[[], T]) -> T:
        """Runs `forward`, and takes the buffers and attributes that it changes for scratch memory from then on."""
        with self._lock, self._rank.checker.warming_up():
            return forward()

    def close(self) -> None:
        """Detaches. Queued commands are dropped."""
        with self._lock:
            self._rank.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            self._rank.publish()


def attach(
    model: Any,
    name: str | None = None,
    address: str | None = None,
    *,
    allow_reset: bool | None = None,
    allow_quarantine: bool | None = None,
    rank: int = 0,
    world_size: int = 1,
    group_id: str | None = None,
    labels: Mapping[str, str] | None = None,
    weight_version: str = "",
    checkpoint: str | os.PathLike[str] = "",
    skip: Sequence[str] = (),
    scratch: Sequence[str] = (),
    hints: Callable[[], Hints] | None = None,
    on_overwrite: Callable[[], None] | None = None,
    token: str | None = None,
    tls: Tls | None = None,
    max_pause_ms: float | None = None,
) -> Agent:
    """Attaches a model to the daemon, and returns at once: the agent dials, and redials, in the background.

    `model`, `skip`, `scratch` and `hints` are as for `WeightChecker`. `name`, `address`, the consents, `labels`,
    `token`, `tls` and `max_pause_ms` default to the WEIGHBRIDGE_* variables. The ranks of one engine share `name` and
    `group_id`. `on_overwrite` is called after a reset, restore or repair, for the program to drop what it cached from
    the weights.
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is not one of {world_size} ranks, which count from 0")
    if max_pause_ms is not None and not max_pause_ms >= 0:
        raise ValueError(f"max_pause_ms cannot be {max_pause_ms}; 0 means no limit")
    max_pause_ms = settings.max_pause_ms() if max_pause_ms is None else max_pause_ms
    group_id = group_id or _default_group(world_size)
    checker = WeightChecker(
        model,
        skip=(*_sequence(skip), *settings.items("WEIGHBRIDGE_SKIP")),
        scratch=(*_sequence(scratch), *settings.items("WEIGHBRIDGE_SCRATCH")),
        hints=hints,
        values_dir=settings.values_dir(),
    )
    program = _Program(checker, on_overwrite)
    identity = Identity(
        engine=name or settings.text("WEIGHBRIDGE_ENGINE") or type(program.model).__name__,
        group_id=group_id,
        rank=rank,
        world_size=world_size,
        kind="torch",
        model=str(getattr(program.model, "name_or_path", "")),
        device=str(device_of(program.model)),
        allow_reset=settings.flag("WEIGHBRIDGE_ALLOW_RESET") if allow_reset is None else allow_reset,
        allow_quarantine=settings.flag("WEIGHBRIDGE_ALLOW_QUARANTINE")
        if allow_quarantine is None
        else allow_quarantine,
        labels=settings.labels() | dict(labels or {}),
    )
    lifecycle = Lifecycle(weight_version=str(weight_version))
    lifecycle.set_checkpoint(os.fspath(checkpoint))
    agent = RankAgent(checker, program, lifecycle, identity, open_channel(address, token, tls), max_pause_ms)
    return Agent(agent, program, lifecycle)


def _default_group(world_size: int) -> str:
    if world_size == 1:
        return uuid.uuid4().hex
    if rendezvous := settings.text("MASTER_PORT"):
        return f"{settings.text('MASTER_ADDR')}:{rendezvous}"
    raise ValueError(
        "an engine of several ranks needs a group_id that they share and no other engine has; "
        "under torchrun it defaults to MASTER_ADDR:MASTER_PORT"
    )


def _sequence(patterns: Sequence[str]) -> Sequence[str]:
    return (patterns,) if isinstance(patterns, str) else patterns
