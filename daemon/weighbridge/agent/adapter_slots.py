"""Checks the device's copies of LoRA adapters, which are the ones that compute.

They sit in the slots of a pool, and traffic decides which adapter has which slot, so to the walk the pool is scratch.
But while one adapter stays in one slot, the slot's bytes must stay too.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Protocol

import torch

from weighbridge.checker import Snapshot, WeightChecker
from weighbridge.checker.checker import DEFAULT
from weighbridge.checker.fingerprint.tensors import Piece, fingerprints
from weighbridge.checker.hints import Hints
from weighbridge.checker.names import Patterns, layer_of
from weighbridge.checker.pauses import at_once
from weighbridge.checker.report import Cause, Finding, Report

Slot = tuple[str, str, str]
"""An adapter's id, its model name, and the tensor's name."""


class SlottedEngine(Protocol):
    def models(self) -> dict[str, Any]: ...

    def hints(self) -> Hints: ...

    def slots(self) -> Iterator[tuple[Slot, torch.Tensor]]:
        """The tensors of the adapters that are on the device now."""


class SlotCheckingChecker(WeightChecker):
    def __init__(self, engine: SlottedEngine, *, skip: Iterable[str], **options: Any) -> None:
        super().__init__(engine.models, hints=engine.hints, skip=skip, **options)
        self._engine = engine
        self._always_skipped = tuple(skip)
        self._slot_sums: dict[str, dict[Slot, int]] = {}

    def slot_rewritten(self, adapter_id: str | None) -> None:
        """The adapter was copied into a slot anew, beside whatever a larger adapter had left there."""
        for name, sums in self._slot_sums.items():
            self._slot_sums[name] = {slot: value for slot, value in sums.items() if slot[0] != adapter_id}

    def snapshot(self, name: str = DEFAULT, **options: Any) -> Snapshot:
        taken = super().snapshot(name, **options)
        with at_once():
            slots = dict(self._slots(options.get("skip", ()), options.get("models")))
            self._slot_sums[name] = dict(zip(slots, fingerprints(map(Piece, slots.values())), strict=True))
        return taken

    def drop(self, name: str = DEFAULT) -> None:
        super().drop(name)
        self._slot_sums.pop(name, None)

    def compare(self, name: str = DEFAULT, **options: Any) -> Report:
        report = super().compare(name, **options)
        with at_once():
            self._compare_slots(report, self._slot_sums[name], options)
        return report

    def _compare_slots(self, report: Report, before: dict[Slot, int], options: dict[str, Any]) -> None:
        now = self._slots(options.get("skip", ()), options.get("models"))
        slots = {slot: tensor for slot, tensor in now if slot in before}
        for (slot, tensor), value in zip(slots.items(), fingerprints(map(Piece, slots.values())), strict=True):
            report.bytes_checked += tensor.nbytes
            report.tensors_checked += 1
            if value != before[slot]:
                _, model, tensor_name = slot
                cause = Cause.CHANGED if tensor.any() else Cause.ZEROED
                detail = "the adapter's copy in the device pool differs from the snapshot"
                report.findings.append(
                    Finding(tensor_name, cause, detail=detail, model=model, layer=layer_of(tensor_name))
                )

    def _slots(self, skip: Iterable[str], models: Collection[str] | None) -> Iterator[tuple[Slot, torch.Tensor]]:
        skipped = Patterns((*self._always_skipped, *skip))
        for slot, tensor in self._engine.slots():
            _, model, name = slot
            if (models is None or model in models) and not skipped.match(model, name):
                yield slot, tensor
