"""Compares a weight that the engine quantised, requantised or dequantised with the checkpoint's values."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from weighbridge.checker import formats
from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.fingerprint.cpu.differences import Window
from weighbridge.checker.fingerprint.spec import Spec
from weighbridge.checker.formats import numbers
from weighbridge.checker.formats.base import stack
from weighbridge.checker.formats.packed_ue8m0 import PackedUe8m0
from weighbridge.checker.formats.rounding import (
    ANY_LEAN,
    TINY,
    Allowance,
    Tally,
    cause_of,
    coarsest_shares,
    largest_in,
    may_be_beyond,
)
from weighbridge.checker.model.slices import FLOATS, dtype_name
from weighbridge.checker.model.weights import LiveWeight, Part, Span, StoredLayout, Unmappable
from weighbridge.checker.pauses import aside, is_sliced, paced
from weighbridge.checker.report import Cause
from weighbridge.checker.verify.reference.checkpoint import resolve_checkpoint
from weighbridge.checker.verify.reference.safetensors_file import Stored, entries_of, open_regular, read_into
from weighbridge.checker.verify.surveying.builder import CHUNK_ELEMENTS, SurveyBuilder
from weighbridge.checker.verify.surveying.lookup import NameLookup
from weighbridge.checker.verify.surveying.matching.entries import entries_for
from weighbridge.checker.verify.surveying.matching.scales import SCALES
from weighbridge.checker.verify.surveying.result import Basis

FEW_ROWS = 8
"""The allowance that so many rows give is no larger than that of all, and nearly always enough."""

READ_AHEAD = 8
"""Times the size of a read."""
_EIGHT_BIT = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "int8")


class CheckpointReader:
    """The checkpoint's files, as this rank sees them. Read with pread: a mapped file that shrinks kills the engine."""

    def __init__(self, path: str | None) -> None:
        self._path = path

    @cached_property
    def _entries(self) -> dict[str, Stored] | str:
        if self._path is None:
            return "a manifest has no values to compare with: verify against the checkpoint"
        try:
            with aside():
                return entries_of(resolve_checkpoint(Path(self._path)).read_headers()[0])
        except BadInput as error:
            return f"this rank cannot read the checkpoint: {error}"

    def read(self, name: str, spec: Spec, rows: range | None = None) -> torch.Tensor:
        if isinstance(self._entries, str):
            raise Unmappable(self._entries)
        stored = self._entries.get(name)
        if stored is None or (stored.dtype, stored.shape) != (spec.dtype, spec.shape):
            raise Unmappable(f"this rank sees another checkpoint at {self._path}")
        shape, offset, size = stored.shape, stored.offset, stored.bytes
        if rows is not None:
            each = size // shape[0]
            shape, offset, size = (len(rows), *shape[1:]), offset + rows.start * each, len(rows) * each
        raw = torch.empty(size, dtype=torch.uint8, device="cpu")
        reads_ahead = is_sliced() and hasattr(os, "posix_fadvise")
        try:
            with aside(), os.fdopen(open_regular(stored.path), "rb") as file:
                read_into(file.fileno(), stored.path, offset, raw.numpy().data)
                if reads_ahead:  # The disk then works while the engine runs its batches.
                    os.posix_fadvise(file.fileno(), offset + size, READ_AHEAD * size, os.POSIX_FADV_WILLNEED)
        except BadInput as error:
            raise Unmappable(str(error)) from error
        return raw.view(getattr(torch, stored.dtype)).reshape(shape)


@dataclass
class _Stored:
    """One part's weights in the checkpoint, for each expert."""

    part: Part
    names: list[str]
    spec: Spec
    scales: dict[str, tuple[list[str], Spec]]

    def chunks(
        self, source: CheckpointReader, matrix: int, span: Span, device: torch.device
    ) -> Iterator[tuple[int, Window]]:
        """Yields whole rows of the weight, and the first one's place in the span."""
        name, (height, width) = self.names[matrix], self.spec.shape
        # Only the rows that this rank holds are read, so the format is found from a stand-in for the codes.
        codes = torch.empty(1, 1, dtype=getattr(torch, self.spec.dtype), device=device).expand(height, width)
        coded = Coded.plain(codes[None])
        if self.scales:
            scales = {leaf: source.read(own[matrix], spec).to(device) for leaf, (own, spec) in self.scales.items()}
            if (found := formats.find("weight", {"weight": codes, **scales}, formats.Metadata())) is None:
                raise Unmappable("the checkpoint's scales have an unknown layout")
            coded = found.coded()

        def read(rows: range) -> Coded:
            held = source.read(name, self.spec, rows).to(device)[None]
            return coded._replace(codes=coded.codes._replace(tensor=held, top=rows.start)).for_kernels()

        if head := self.part.paired:
            for first in range(0, span.size, head):
                rows = range(span.start + first, span.start + first + head)
                both = read(rows)
                yield first, Window(both, 0, rows[::2], range(width))
                yield first + head // 2, Window(both, 0, rows[1::2], range(width))
            return
        turned = read(range(height)).turned() if self.part.transposed else None
        cols = range(height if turned else width)
        step = max(1, CHUNK_ELEMENTS // len(cols))
        for first in range(0, span.size, step):
            rows = range(span.start + first, span.start + min(first + step, span.size))
            yield first, Window(turned or read(rows), 0, rows, cols)


class _Live:
    """A weight's values, as (outputs, inputs) matrices."""

    def __init__(self, weight: LiveWeight, layout: StoredLayout) -> None:
        if "weight" not in weight.tensors or any(local.whole for local in weight.tensors.values()):
            raise Unmappable("its format has no known values")
        tensors = weight.held()
        self.codes = codes = tensors["weight"]
        if codes.dim() != 2 + (weight.experts is not None):
            raise Unmappable("it is no matrix")
        self.quantised = None
        self.requantised = weight.requantised
        self.rows, self.cols = codes.shape[-2:]
        if dtype_name(codes) in FLOATS:
            return
        widths = tuple(part.span.size for part in layout.parts if part.span)
        found = formats.find("weight", tensors, formats.Metadata(weight.block, widths))
        if found is None or set(found.members) != set(tensors):
            raise Unmappable("its format has no known values")
        self.quantised = found
        self.rows, self.cols = self.quantised.rows, self.quantised.cols

    def beside(self, expected: Window, inputs: Span, matrix: int, start: int) -> tuple[Window, Window]:
        """This rank's columns of some of the checkpoint's rows, and the same of its own."""
        rows, cols = range(start, start + len(expected.rows)), range(inputs.size)
        own = expected._replace(cols=range(inputs.start, inputs.start + inputs.size))
        if self.quantised:
            return own, Window(self.quantised.coded(), matrix, rows, cols)
        held = stack(self.codes)[matrix : matrix + 1, start : rows.stop]
        return own, Window(Coded.plain(held), 0, range(len(rows)), cols)

    def allowance(self, neighbours: Window) -> Allowance:
        """It grows with the largest of the checkpoint's values nearby."""
        if self.quantised is None:
            return Allowance(least=torch.finfo(self.codes.dtype).tiny)
        largest, (share, shared) = largest_in(neighbours), coarsest_shares(self.codes.dtype)
        allowance = Allowance(new=self.quantised.spacing, own=share, floor=largest * shared + TINY)
        if neighbours.coded.scales is None and (self.requantised or isinstance(self.quantised, PackedUe8m0)):
            # Engines reach these scales from an FP8 export, so the values have been rounded twice.
            return allowance._replace(extra=numbers.FP8_ROUNDING, least=largest * numbers.FP8_SUBNORMAL)
        return allowance

    def tally(self, source: CheckpointReader, stored: _Stored, span: Span, inputs: Span, matrix: int) -> Tally:
        """An empty one if all is within rounding, which takes a fraction of the time to see."""

        def chunks() -> Iterator[tuple[Window, tuple[Window, Window]]]:
            for first, rows in paced(stored.chunks(source, matrix, span, self.codes.device)):
                yield rows, self.beside(rows, inputs, matrix, span.at + first)

        def may_differ(rows: Window, both: tuple[Window, Window]) -> bool:
            few = rows._replace(rows=rows.rows[:FEW_ROWS])
            return all(may_be_beyond(*both, self.allowance(neighbours)) for neighbours in (few, rows))

        tally = Tally(ANY_LEAN)
        if any(itertools.starmap(may_differ, chunks())):
            for rows, both in chunks():
                tally.add_windows(*both, self.allowance(rows))
        return tally


def compare_values(
    builder: SurveyBuilder,
    source: CheckpointReader,
    lookup: NameLookup,
    weight: LiveWeight,
    layout: StoredLayout,
    doubt: str,
) -> None:
    """Settles a weight's weight and scales, or raises Unmappable having recorded nothing."""
    live = _Live(weight, layout)
    inputs = weight.inputs or Span.shard(live.cols, 0, 1)
    plans = []
    for part in layout.parts:
        span, stored = part.span or Span.shard(live.rows, 0, 1), _find(lookup, weight, part)
        shape = (inputs.total, span.total) if part.transposed else (span.total, inputs.total)
        if (
            stored.spec.shape != shape
            or live.cols != inputs.size + weight.input_padding
            or live.rows != (weight.outputs or live.rows)
        ):
            raise Unmappable(f"its values do not have the shape {list(stored.spec.shape)} of the checkpoint's")
        if span.size:
            plans.append((span, stored))

    tallies = {
        (name, span.at, matrix): live.tally(source, stored, span, inputs, matrix)
        for span, stored in plans
        for matrix, name in enumerate(stored.names)
    }

    if doubt and any(tally.cause() for tally in tallies.values()):
        raise Unmappable(doubt)
    if live.quantised and (defect := live.quantised.defect()):
        builder.find(plans[0][1].names[0], Cause.CHANGED, f"its scales are damaged: {defect}")
    for (name, _, _), tally in tallies.items():
        if cause := cause_of(tally):
            detail = (
                f"{tally.beyond:,} of {tally.count:,} values are further from the checkpoint's than rounding explains"
            )
            detail += f", and they are {tally.gain:+.2%} off in common" if cause is Cause.SCALE_CHANGED else ""
            builder.find(name, cause, detail, **tally.sizes())
    for span, stored in plans:
        down, across = (span.start, span.start + span.size), (inputs.start, inputs.start + inputs.size)
        box = (*across, *down) if stored.part.transposed else (*down, *across)
        builder.settle(stored.names, stored.spec, Basis.VALUES, box=box)
        for names, spec in stored.scales.values():
            builder.settle(names, spec, Basis.VALUES)
    builder.report.notes.append("weights that the engine re-encoded were compared with the checkpoint within rounding")


def _find(lookup: NameLookup, weight: LiveWeight, part: Part) -> _Stored:
    names, spec = entries_for(lookup, weight, part, "weight") or ([], None)
    found = ((leaf, entries_for(lookup, weight, part, leaf)) for leaf in SCALES)
    scales = {leaf: (entries[0], entries[1]) for leaf, entries in found if entries and entries[1]}
    if spec is None or spec.dtype not in (_EIGHT_BIT if scales else FLOATS):
        raise Unmappable("the checkpoint's format has no known values")
    if len(spec.shape) != 2:
        raise Unmappable("the checkpoint's tensor is no matrix")
    return _Stored(part, names, spec, scales)


def holds_largest(source: CheckpointReader, local: torch.Tensor, entries: list[tuple[list[str], Spec]]) -> bool:
    """Whether an activation scale is the largest of the checkpoint's, which engines keep for a fused module."""
    stored = torch.cat([source.read(name, spec).float().reshape(-1) for names, spec in entries for name in names])
    return local.numel() == 1 and float(local) == float(stored.max())
