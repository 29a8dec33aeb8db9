"""Repair from a snapshot's kept values."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from weighbridge.checker.errors import WrongState
from weighbridge.checker.report import Severity
from weighbridge.checker.snapshots.restore import restore
from weighbridge.checker.snapshots.snapshot import Record, Snapshot


@dataclass
class KeptRepair:
    checker: Any
    snapshot: Snapshot
    records: list[Record]

    @classmethod
    def plan(cls, checker: Any, name: str, models: Collection[str] | None) -> "KeptRepair":
        """Finds what differs, and changes nothing."""
        report, snapshot = checker.compare(name, partial=True, models=models), checker.snapshots[name]
        if snapshot.values is None:
            raise WrongState(f"snapshot {name} kept no values")
        wrong = {(one.model, one.tensor) for one in report.findings if one.severity is Severity.ERROR}
        named = [record for record in snapshot.records.values() if not wrong.isdisjoint((record.key, *record.aliases))]
        # A finding about a quantised weight stands for its codes and its scales.
        for record in snapshot.records.values():
            members = {(record.model, member) for member in record.encoding.members} if record.encoding else set()
            if not wrong.isdisjoint(members):
                named += [snapshot.records[key] for key in sorted(members) if key in snapshot.records]
        return cls(checker, snapshot, list(dict.fromkeys(named)))

    @property
    def sizes(self) -> dict[str, int]:
        """By the engine's name of each tensor that is to be written."""
        return {record.name: record.bytes for record in self.records}

    def write(self) -> None:
        _, problems = restore(self.snapshot, self.checker.walk(), self.records)
        if problems:
            raise RuntimeError(f"{problems[0]} could not be written back")
