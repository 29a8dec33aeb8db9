"""Collects what one rank finds, and fingerprints all its slices in one pass."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from weighbridge.checker.fingerprint.cpu.threads import idle
from weighbridge.checker.fingerprint.finite import non_finite_matrices
from weighbridge.checker.fingerprint.spec import Box, Spec
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.model.slices import Slice, add_slices
from weighbridge.checker.model.walk.search import Key, LiveTensor
from weighbridge.checker.report import Cause, Report, Unchecked
from weighbridge.checker.verify.reference.manifest import marks_of
from weighbridge.checker.verify.surveying.finite import NOT_FINITE, non_finite_entries
from weighbridge.checker.verify.surveying.mapped import Mapped
from weighbridge.checker.verify.surveying.result import Basis, SliceGroup, Survey, finding_on

CHUNK_ELEMENTS = 1 << 21
"""The most elements that are cast or dequantised at once."""


class SurveyBuilder:
    def __init__(self, buffers: Collection[int] = ()) -> None:
        """`buffers` has the addresses of the storages that are buffers, and not parameters."""
        self._buffers = buffers
        self.model = ""
        """The model that is being surveyed."""
        self.report = Report()
        self.unmapped: list[Unchecked] = []
        self._slices: list[Slice] = []
        self._groups: list[tuple[SliceGroup, int]] = []
        self._known: dict[tuple[object, ...], int] = {}
        self._counted: set[tuple[int, int]] = set()
        self._others: list[SliceGroup] = []
        self._again: tuple[Mapped, list[torch.Tensor]] | None = None

    def add_slice(self, piece: Slice, doubt: str = "", role: str = "") -> None:
        for chunk in _chunks(piece) if piece.narrow else (piece,):
            view, box = chunk.view, chunk.box
            group = SliceGroup(chunk.names, chunk.spec, box, Basis.FINGERPRINT, doubt, self.model, role, chunk.inner)
            group.in_buffer = bool(self._buffers) and view.untyped_storage().data_ptr() in self._buffers
            group.widened = chunk.narrow and view.dtype is torch.float32 and chunk.spec.dtype == "float16"
            if chunk.alternatives is not None:
                group.alternatives = tuple(chunk.alternatives.tolist())
            if chunk.narrow:
                self._check_representable(chunk, doubt)
            # Memory that has two names, as a tied head has, is read once.
            key = (
                view.data_ptr(),
                view.stride(),
                len(chunk.names),
                box,
                chunk.spec.axes[0].step,
                chunk.spec.dtype,
                view.device,
            )
            at = self._known.setdefault(key, len(self._slices)) if chunk.sums is None else len(self._slices)
            if at == len(self._slices):
                self._slices.append(chunk)
            self._groups.append((group, at))

    def add_again(self, mapped: Mapped, entries: Mapping[Key, LiveTensor]) -> None:
        self._again = mapped, [entries[key].tensor for key in mapped.sources]
        fresh = mapped.memory - self._counted
        self._counted |= fresh
        self.report.tensors_checked += len(fresh)
        self.report.bytes_checked += sum(size for _, size in fresh)

    @contextmanager
    def only_slices(self) -> Iterator[list[tuple[SliceGroup, Slice]]]:
        """The list gains the slices that the block adds, unless it records anything else."""

        def others() -> tuple[int, ...]:
            return len(self._others), len(self.unmapped), len(self.report.findings), len(self.report.unchecked)

        before, first, added = others(), len(self._groups), []  # type: ignore[var-annotated]
        yield added
        if others() == before:
            added += [(group, self._slices[at]) for group, at in self._groups[first:]]

    def settle(self, names: list[str], spec: Spec, basis: Basis, doubt: str = "", box: Box | None = None) -> None:
        """Records entries that will have no fingerprint."""
        if spec.bytes:
            self._others.append(SliceGroup(names, spec, box or spec.box, basis, doubt, self.model))

    def count(self, tensor: torch.Tensor, *, sealed: bool = False) -> None:
        if (key := (tensor.data_ptr(), tensor.nbytes)) not in self._counted:
            self._counted.add(key)
            self.report.tensors_checked += 1
            self.report.bytes_checked += key[1]
            self.report.bytes_sealed += key[1] if sealed else 0

    def find(self, name: str, cause: Cause, detail: str, **more: Any) -> None:
        self.report.findings.append(replace(finding_on(name, cause, detail, self.model), **more))

    def leave_out(self, name: str, reason: str, size: int) -> None:
        self.report.unchecked.append(Unchecked(name, reason, size, self.model))

    def leave_unmapped(self, name: str, reason: str, size: int) -> None:
        self.unmapped.append(Unchecked(name, reason, size, self.model))

    def slices(self) -> Iterator[tuple[SliceGroup, Slice]]:
        """Those of live memory."""
        return ((group, self._slices[at]) for group, at in self._groups if self._slices[at].sums is None)

    def close(self, *, scan: bool = False, meanwhile: Callable[[], object] = idle) -> Survey:
        """`scan`: look for values that are not finite. `meanwhile` is as for `Batch.collect`, and adds no slice."""
        suspects: set[int] = set()
        batch = Batch()
        place = self._again[0].rereading.add_to(batch, self._again[1]) if self._again else None
        sums_of_slices = add_slices(self._slices, batch, suspects if scan else None)
        batch.collect(meanwhile)
        read = sums_of_slices()
        for group, at in self._groups:
            if at in suspects:
                piece = self._slices[at]
                found = non_finite_matrices(piece.view, stacked=piece.stacked)
                for name in non_finite_entries(piece, found, in_buffer=group.in_buffer):
                    self.report.findings.append(finding_on(name, Cause.NON_FINITE, NOT_FINITE, group.model))
        bands, groups = [read[at] for _, at in self._groups], [group for group, _ in self._groups]
        flat = np.concatenate([np.zeros(0, np.uint64), *bands], axis=None)
        lengths = np.repeat([own.shape[1] for own in bands], [len(own) for own in bands]) if bands else np.zeros(0, int)
        if self._again and place is not None:
            shapes, groups = self._again[0].rereading.shapes, groups + self._again[0].groups
            flat = np.concatenate([flat, batch.collected[place]], axis=None)
            lengths = np.concatenate([lengths, np.repeat(shapes[:, 1], shapes[:, 0])])
        sums = np.add.reduceat(flat, np.cumsum(lengths) - lengths)
        blanks = np.zeros(sum(len(group.names) for group in self._others), np.uint64)
        return Survey(groups + self._others, np.concatenate([sums, blanks]), marks_of(flat), self.report, self.unmapped)

    def _check_representable(self, piece: Slice, doubt: str) -> None:
        """Casting back would hide any change below the stored dtype's precision."""
        view, dtype = piece.view, piece.spec.dtype
        lost = (view.to(getattr(torch, dtype)).to(view.dtype) != view) & ~view.isnan()
        for name, wrong in zip(piece.names, lost.reshape(len(piece.names), -1).any(dim=1).tolist(), strict=True):
            if wrong and doubt:
                self.leave_unmapped(name, doubt, piece.spec.bytes)
            elif wrong:
                self.find(name, Cause.CHANGED, f"it holds values that the reference's {dtype} cannot represent")


def _chunks(piece: Slice) -> Iterator[Slice]:
    view = piece.view
    if view.numel() <= CHUNK_ELEMENTS or view.dim() < 2:
        yield piece
        return
    step = max(1, CHUNK_ELEMENTS // view[0].numel())
    rows = view[0].numel() // view.shape[-1]
    for first in range(0, len(view), step):
        if piece.stacked:
            yield replace(piece, names=piece.names[first : first + step], view=view[first : first + step])
        else:
            chunk, top = view[first : first + step], piece.box[0] + first * rows
            yield replace(piece, view=chunk, box=(top, top + len(chunk) * rows, *piece.box[2:]))
