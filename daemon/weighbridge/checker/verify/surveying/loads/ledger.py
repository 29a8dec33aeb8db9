"""Fingerprints the named tensors that go into a model's loader, and works out where one update ends.

Many frameworks send an update as buckets, with no begin, no end and no version. So a new update is told by what it
does: it brings other values for a tensor that the current one has already brought.
"""

import logging
import weakref
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from weighbridge.checker.errors import BadInput, WrongState
from weighbridge.checker.fingerprint.spec import stacks_experts
from weighbridge.checker.model.families.spellings import spelling
from weighbridge.checker.model.weights import LocalTensor
from weighbridge.checker.names import unwrapped
from weighbridge.checker.verify.reference.catalogue import tensor_of
from weighbridge.checker.verify.reference.from_tensors import Banded, banded
from weighbridge.checker.verify.reference.manifest import Manifest, ManifestEntry
from weighbridge.checker.verify.reference.received import Received, module_of

_log = logging.getLogger("weighbridge.checker")


@dataclass(slots=True)
class _Latest:
    name: str
    entry: ManifestEntry | None
    """None if it is another rank's to fingerprint, or could not be read."""
    load: int
    """Loads are numbered from 1."""


class Ledger:
    """One model's arrivals on one rank."""

    def __init__(self, share: tuple[int, int] = (0, 1)) -> None:
        """`share` is this rank's place among those that read the same checkpoint at the start, and their number."""
        self.loads = 0
        self._share = share
        self._started = False
        self._begin = self._begin_before = 0
        """The first load of the current update, and of the one before. 0: there was none."""
        self._certain = 0
        """The load that showed the current update to have begun."""
        self._latest: dict[str, _Latest] = {}
        """By the spelling of their names: a trainer's names need not be the checkpoint's."""
        self._renamed: dict[str, int] = {}
        """By module: where the last update began that brought it a new name, such as a stack of its experts."""
        self._maybe_next = 0
        """Loads from this one on belong to the next update, if it turns out to have begun. 0: none do."""
        self._absence = "no weights have gone through the model's loader"

    def start(self) -> None:
        """The engine is up. Whatever comes now is an update."""
        self._started = True

    def note_serving(self) -> None:
        self._maybe_next = self.loads + 1

    def forget(self, reason: str) -> None:
        """The weights were written in some other way."""
        self._latest, self._renamed, self._absence = {}, {}, reason
        self._begin = self._begin_before = self._maybe_next = 0

    def received(self) -> Received:
        if not self._latest:
            raise WrongState(self._absence)
        self.note_serving()  # Whoever asks takes the update to be over.
        current = [one for key, one in self._latest.items() if one.load >= self._renamed.get(module_of(key), 0)]
        left_out = {one.name: 0 < self._begin_before <= one.load for one in current if one.load < self._begin}
        return Received(Manifest.of_entries(one.entry for one in current if one.entry), left_out)

    @contextmanager
    def recording(self, tensors: Iterable[Any]) -> Iterator[Iterable[Any]]:
        """Around one load. Yields what the loader is to read. Each tensor is read first, as a loader may change it."""
        read: list[Banded] = []
        unread: list[str] = []

        def noted(item: Any) -> Any:
            try:
                self._read(item[0], item[1], read, unread)
            except Exception:
                _log.exception("Weighbridge could not fingerprint a tensor that arrived")
            return item

        try:
            if isinstance(tensors, Collection):  # A loader may read it twice, or by name.
                for item in tensors.items() if isinstance(tensors, Mapping) else tensors:
                    noted(item)
                yield tensors
            else:
                yield map(noted, tensors)
        finally:
            try:
                self._enter(dict.fromkeys(unread) | _entries(read))
            except Exception:
                _log.exception("Weighbridge could not note what arrived")
                self.forget("what arrived could not be noted: see the engine's log")

    def _read(self, name: str, tensor: Any, read: list[Banded], unread: list[str]) -> None:
        if not isinstance(tensor, torch.Tensor):
            return
        name = unwrapped(name)
        # The ranks divide a checkpoint among them, or each would page in all of it.
        if self._started or zlib.crc32(name.encode()) % self._share[1] == self._share[0]:
            try:
                with torch.no_grad():
                    read += list(banded(LocalTensor(name, tensor), None))
                return
            except BadInput:
                pass  # The weight that it goes into will be reported as unmapped.
        stacked = stacks_experts(name, tuple(tensor.shape))
        unread += [f"{name}[{expert}]" for expert in range(len(tensor))] if stacked else [name]

    def _enter(self, entries: Mapping[str, ManifestEntry | None]) -> None:
        if not entries:
            return
        self.loads += 1
        batch = {_key(name): (name, entry) for name, entry in entries.items()}
        if self._started:
            self._place(batch)
        for key, (name, entry) in batch.items():
            if key not in self._latest:
                self._renamed[module_of(key)] = self._begin
            self._latest[key] = _Latest(name, entry, self.loads)

    def _place(self, batch: Mapping[str, tuple[str, ManifestEntry | None]]) -> None:
        """Decides which update the latest load belongs to."""
        again = [
            (old, new) for key, (_, new) in batch.items() if (old := self._latest.get(key)) and old.load >= self._begin
        ]
        replaced = max((old.load for old, new in again if _differ(old.entry, new)), default=0)
        if not self._begin:
            self._begin = self._certain = self.loads
            self._maybe_next = 0
        elif replaced >= self._certain:
            self._begin_before, self._begin = self._begin, max(self._maybe_next or self.loads, replaced + 1)
            self._certain, self._maybe_next = self.loads, 0
        elif replaced:
            self._begin = replaced + 1  # What looked like its first buckets was an earlier sending.
        elif again:
            self._maybe_next = self._maybe_next or self.loads


def _key(entry: str) -> str:
    tensor = tensor_of(entry)
    return spelling(tensor) + entry.removeprefix(tensor)


def _differ(old: ManifestEntry | None, new: ManifestEntry | None) -> bool:
    return old is not None and new is not None and (old.spec != new.spec or old.sums[0] != new.sums[0])


def _entries(read: list[Banded]) -> dict[str, ManifestEntry]:
    """With one copy from each device, since each waits for that device."""
    entries = {}
    for device in {bands.device for _, _, bands in read}:
        here = [one for one in read if one[2].device == device]
        flat, at = torch.cat([bands.flatten() for _, _, bands in here]).cpu().numpy().view(np.uint64), 0
        for name, spec, bands in here:
            entries[name] = ManifestEntry.of_bands(name, spec, flat[at : at + bands.numel()].reshape(bands.shape))
            at += bands.numel()
    return entries


LEDGERS: weakref.WeakKeyDictionary[nn.Module, Ledger] = weakref.WeakKeyDictionary()
