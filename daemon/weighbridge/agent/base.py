"""The contract between the agent and an engine's adapter."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from weighbridge.checker.errors import BadInput
from weighbridge.checker.report import Finding
from weighbridge.checker.verify.reference.checkpoint import resolve_checkpoint
from weighbridge.checker.verify.reference.freshness import sample_of
from weighbridge.client.text import plain
from weighbridge.v1 import agent_pb2, checker_pb2

if TYPE_CHECKING:
    from weighbridge.checker.repair.from_checkpoint import Loader

MAX_VERSION_LENGTH = 256
MAX_PATH_LENGTH = 4096


def sendable_path(path: str) -> str:
    """Empty for one that protobuf or the daemon would refuse, such as one that is not UTF-8."""
    return path if len(path) <= MAX_PATH_LENGTH and path.isprintable() else ""


def sample_at(path: str) -> str:
    """Empty for a hub id, and for a folder that cannot be read: the daemon will say why."""
    with suppress(BadInput, OSError):
        return sample_of(resolve_checkpoint(path)) if Path(path).is_absolute() else ""
    return ""


def just_loaded(adapter: str, folder: str) -> agent_pb2.LoadedAdapter:
    folder = sendable_path(folder)
    return agent_pb2.LoadedAdapter(
        name=plain(adapter),
        checkpoint=folder,
        checkpoint_loaded_unix_ns=time.time_ns(),
        checkpoint_sample=sample_at(folder),
    )


@dataclass(frozen=True)
class Identity:
    """Who a rank is. `weighbridge.v1.Hello` describes the fields."""

    engine: str
    group_id: str
    rank: int
    world_size: int
    kind: str
    model: str
    device: str
    allow_reset: bool
    labels: Mapping[str, str] = field(default_factory=dict)
    allow_quarantine: bool = False


@dataclass
class Lifecycle:
    """What the engine has done to its own weights. The adapter writes it; commands and the watch read it."""

    weight_version: str = ""
    checkpoint: str = ""
    checkpoint_loaded_unix_ns: int = 0
    checkpoint_sample: str = ""
    updating: bool = False
    update_count: int = 0
    held_update: int = 0
    """The update whose weights the engine holds: the latest, or an earlier one after a restore."""
    repack_count: int = 0
    """Those of the updates that only post-processed the weights that were there."""
    unversioned_update: bool = False
    copy: int = 0
    rearrangement_count: int = 0
    """Times that experts moved or adapters came or went. The version and the checkpoint still stand."""
    asleep: bool = False
    wake_count: int = 0
    sleep_discards: bool = False
    """Sleep throws the weights away, so they are expected to be wrong from the wake until the next update."""
    discarded: bool = False
    """That has happened, and the update is yet to come."""

    def end_update(self, *, versioned: bool, checkpoint: str = "") -> None:
        """Records an update. `checkpoint` is set only when all of the weights were loaded from it."""
        self.updating = self.discarded = False
        self.update_count = self.held_update = self.update_count + 1
        self.unversioned_update = not versioned
        self.set_checkpoint(checkpoint)

    def set_checkpoint(self, checkpoint: str) -> None:
        """A folder is made absolute, since the daemon has another working directory. Anything else is a hub id."""
        self.checkpoint = sendable_path(str(Path(checkpoint).absolute()) if os.path.exists(checkpoint) else checkpoint)  # noqa: PTH110 (Path's may raise)
        self.checkpoint_loaded_unix_ns = time.time_ns() if self.checkpoint else 0
        self.checkpoint_sample = sample_at(self.checkpoint)

    def roll_back_to(self, earlier: "Lifecycle") -> None:
        """Records a restore. The engine keeps its version's name, which may now stand for other weights."""
        self.discarded, self.held_update = False, earlier.held_update
        self.checkpoint, self.checkpoint_loaded_unix_ns = earlier.checkpoint, earlier.checkpoint_loaded_unix_ns
        self.checkpoint_sample = earlier.checkpoint_sample
        self.unversioned_update = earlier.unversioned_update or earlier.weight_version != self.weight_version

    def wake(self) -> None:
        if self.asleep:
            self.asleep, self.discarded = False, self.sleep_discards
            self.wake_count += 1

    @property
    def obstacle(self) -> str:
        """Why the weights cannot be read or written now. Empty when they can."""
        if self.asleep:
            return "asleep: its weights' memory is released"
        if self.updating:
            return "in the middle of a weight update"
        return ""


class Engine(ABC):
    """One rank of an engine, as the agent needs it. Every method is called on the engine's own thread."""

    consent_hint: str
    """How this engine's operator allows resets."""

    @abstractmethod
    def has_requests(self) -> bool:
        """Whether requests are running or queued."""

    @abstractmethod
    def describe(self) -> checker_pb2.RankDescription: ...

    def is_paused(self) -> bool:
        """Whether serving is suspended, as trainers do around an update that may come in several parts."""
        return False

    def write_obstacle(self) -> str:
        """Why a reset or a restore must not write to this engine's weights. Empty when it may."""
        return ""

    def adapters(self) -> list[agent_pb2.LoadedAdapter]:
        """The LoRA adapters that came from folders. It is asked for each status, so also just after each load."""
        return []

    def warnings(self) -> list[Finding]:
        """What is amiss beside the weights, for the report of each compare and verify."""
        return []

    def loader(self) -> "Loader | None":
        """The engine's own way to load and post-process some of the target model's modules, for a repair."""
        return None

    def wait_for_device(self) -> None:  # noqa: B027
        """Orders what follows after forward passes that were launched and may still be running."""

    def weights_overwritten(self) -> None:  # noqa: B027
        """A reset or a restore wrote to the weights, so whatever the engine cached from them is void."""
