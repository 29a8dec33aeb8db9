"""Finds what a repair would write on one rank."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from weighbridge.agent.base import Engine, Lifecycle
from weighbridge.checker.errors import WrongState
from weighbridge.checker.names import is_adapter
from weighbridge.checker.repair.from_checkpoint import CheckpointRepair
from weighbridge.checker.repair.kept import KeptRepair
from weighbridge.checker.verify import SurveyPlan
from weighbridge.v1 import agent_pb2

if TYPE_CHECKING:
    from weighbridge.checker import WeightChecker


def plan(
    checker: "WeightChecker",
    engine: Engine,
    now: Lifecycle,
    origin_of: Callable[[str], Lifecycle],
    command: agent_pb2.RepairCommand,
) -> KeptRepair | CheckpointRepair:
    if not (name := command.snapshot):
        wrong = None if command.everything else command.tensors
        return CheckpointRepair(
            checker, SurveyPlan.from_document(command.plan), wrong, command.outdated, engine.loader()
        )
    then = origin_of(name)
    if name in checker.snapshots and then.held_update != now.held_update:
        version = f" ({then.weight_version})" if then.weight_version not in ("", now.weight_version) else ""
        raise WrongState(f"snapshot {name} is of another version{version}: an update has followed it")
    # An adapter may have been replaced under its name.
    has_moved = then.rearrangement_count != now.rearrangement_count
    return KeptRepair.plan(
        checker, name, [one for one in checker.models() if not is_adapter(one)] if has_moved else None
    )
