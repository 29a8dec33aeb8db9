"""Writes a snapshot's kept values back."""

from dataclasses import replace

import torch

from weighbridge.checker.errors import WrongState
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.model.bands import add_tensor, join
from weighbridge.checker.model.experts import ELSEWHERE, sources
from weighbridge.checker.model.seal.record import SEALS
from weighbridge.checker.model.walk.inventory import UNREADABLE, Inventory
from weighbridge.checker.model.walk.search import LiveTensor
from weighbridge.checker.snapshots import poison
from weighbridge.checker.snapshots.pairing import recorded_part
from weighbridge.checker.snapshots.saved_values import copy_bits
from weighbridge.checker.snapshots.snapshot import Record, Snapshot


def restore(snapshot: Snapshot, walk: Inventory, records: list[Record]) -> tuple[list[Record], list[str]]:
    """Returns the records that were written, and why each of the others could not be."""
    _check_copies(snapshot, records)
    written, problems = [], []
    for record in records:
        aside = walk.left_out.get(record.key)
        if aside and not aside.excluded.startswith(UNREADABLE):
            continue
        # Tensors that were one and have come apart each get the values.
        entries = {id(entry): entry for key in (record.key, *record.aliases) if (entry := walk.by_name.get(key))}
        failures = [_write(record, snapshot.copies[record.key], entry, walk) for entry in entries.values()]
        if problem := next(filter(None, failures), None) if entries else "it is gone":
            problems.append(f"{record.name} ({problem})")
        else:
            written.append(record)
            if (seal := snapshot.seals.get(record.key)) and (module := next(iter(entries.values())).module) is not None:
                SEALS[module] = replace(seal, loads_then=seal.loads.count)
    return written, problems


def _check_copies(snapshot: Snapshot, records: list[Record]) -> None:
    batch = Batch()
    places = [add_tensor(batch, record.grid, snapshot.copies[record.key]) for record in records]
    collected = batch.collect()
    for record, place in zip(records, places, strict=True):
        if (join(collected, place) != record.sums).any():
            raise WrongState(
                f"the kept copy of {record.name} no longer matches its fingerprint, so nothing was restored: "
                "reload the weights"
            )


def _write(record: Record, copy: torch.Tensor, entry: LiveTensor, walk: Inventory) -> str | None:
    live = recorded_part(record, entry)
    if entry.is_copy:
        return None if live.shape == copy.shape and torch.equal(live.cpu(), copy) else "it cannot be written in place"
    if record.casts and live.dtype in record.casts and live.shape == record.shape:
        copy = copy.to(live.dtype)
    slots = list(range(len(record.experts)))
    if record.experts:
        now = walk.experts_of(entry)
        slots = sources(record.experts, now) if len(now) == len(slots) else slots
        if ELSEWHERE in slots:
            return "experts have moved in from another rank"
    if live.shape != copy.shape or live.dtype is not copy.dtype:
        live = entry.tensor
        try:
            with torch.inference_mode(live.is_inference()):
                live.data = _empty_like(record, live.device)
        except RuntimeError as error:
            return f"its shape or dtype cannot be changed back: {error}"
    if slots == sorted(set(slots)):
        copy_bits(live, copy)
    else:
        for slot, source in enumerate(slots):
            copy_bits(live.detach()[slot], copy[source])
    poison.forget(entry)
    return None


def _empty_like(record: Record, device: torch.device) -> torch.Tensor:
    """Memory laid out as the tensor was: kernels count on the strides of packed scales."""
    if record.place is None:
        return torch.empty(record.shape, dtype=record.dtype, device=device)
    steps = iter(record.place[2])
    strides = [next(steps) if length > 1 else 1 for length in record.shape]
    return torch.empty_strided(record.shape, strides, dtype=record.dtype, device=device)
