"""Keeps a watch's new baseline from adopting a damaged table.

No update rewrites a RoPE table. It may grow or be cast, and then it must still follow the same frequencies. Of other
tensors that no load writes, an update may honestly change one, if the engine derives it from the weights, but not to
all zeros; and one that was already found wrong stays wrong until its good contents are back.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from weighbridge.checker.fingerprint.tensors import Piece, fingerprints
from weighbridge.checker.model.config.live import LiveArithmetic
from weighbridge.checker.model.engines.arithmetic import ANY_TABLE, FIXED_TABLE
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import Key, Kind, LiveTensor
from weighbridge.checker.names import is_adapter
from weighbridge.checker.report import Cause, Finding, Report, Severity

NOT_REWRITTEN = "no update rewrites it"


class _Good(NamedTuple):
    digest: int
    shape: torch.Size
    dtype: torch.dtype
    is_configured: bool
    """It followed the engine's config."""


class Tables:
    def __init__(self) -> None:
        self._good: dict[Key, _Good] = {}
        self._found: dict[Key, Finding] = {}
        """Errors that scrubbing has reported against the present baseline."""
        self.damaged: dict[Key, Finding] = {}
        """Faults that the present baseline holds, and that scrubbing therefore cannot see."""

    def rebase(self, walk: Inventory) -> None:
        tables = [
            entry
            for entry in walk.entries
            if entry.kind is not Kind.PARAMETER and not (walk.is_loaded(entry) or entry.in_adapter)
        ]
        known, self._found = self._found | self.damaged, {}
        self.damaged, configured = _examined(walk)
        before, self._good = self._good, {}
        for entry, digest in zip(tables, fingerprints(Piece(entry.tensor) for entry in tables), strict=True):
            now = _Good(digest, entry.tensor.shape, entry.tensor.dtype, entry.key in configured)
            good = before.get(entry.key, now)
            if entry.key not in self.damaged and (fault := _fault(entry, good, now, known.get(entry.key))):
                self.damaged[entry.key] = fault
            if entry.key not in self.damaged:
                self._good[entry.key] = now
            elif entry.key in before:
                self._good[entry.key] = good

    def complete(self, report: Report) -> Report:
        """Notes a scrub's errors, and adds the faults that it cannot see."""
        self._found = {(one.model, one.tensor): one for one in report.findings if one.severity is Severity.ERROR}
        unseen = [finding for key, finding in self.damaged.items() if key not in self._found]
        return replace(report, findings=[*unseen, *report.findings]) if unseen else report


def _examined(walk: Inventory) -> tuple[dict[Key, Finding], set[Key]]:
    """The RoPE tables that are damaged on their face, and those that follow the engine's config."""
    damaged: dict[Key, Finding] = {}
    configured: set[Key] = set()
    for model in (model for model in walk.models if not is_adapter(model)):
        live = LiveArithmetic(walk, model)
        for held, fault in live.faults():
            entry = walk.by_name.get((model, held.table.name))
            key = entry.key if entry else (model, held.table.name)
            if fault:
                damaged[key] = fault
            elif not live.read(held).is_fitted:
                configured.add(key)
    return damaged, configured


def _fault(entry: LiveTensor, good: _Good, now: _Good, known: Finding | None) -> Finding | None:
    if now.digest == good.digest:
        return None
    is_alike = (now.shape, now.dtype) == (good.shape, good.dtype)
    if now.is_configured and not (is_alike and entry.tensor.dim() > 1):
        return None
    if known:
        return known
    if not now.digest:
        return Finding(entry.name, Cause.ZEROED, detail=NOT_REWRITTEN, model=entry.model)
    is_rewritten = ANY_TABLE.search(entry.attribute) if is_alike else _lost_its_start(entry, good)
    if good.is_configured or is_rewritten:
        return Finding(entry.name, Cause.CHANGED, detail=NOT_REWRITTEN, model=entry.model)
    return None


def _lost_its_start(entry: LiveTensor, good: _Good) -> bool:
    """Whether a table that has grown no longer begins with the rows that it had."""
    tensor = entry.tensor
    if not FIXED_TABLE.search(entry.attribute):
        return False
    if tensor.dtype != good.dtype or not good.shape or tensor.shape[1:] != good.shape[1:]:
        return False
    return len(tensor) > good.shape[0] and fingerprints([Piece(tensor[: good.shape[0]])]) != [good.digest]
