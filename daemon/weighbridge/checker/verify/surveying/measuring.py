"""Says how far the tensors that a verify found wrong are from the checkpoint's values."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from weighbridge.checker.fingerprint.spec import Box, Spec, matrix_of
from weighbridge.checker.formats.errors import Errors
from weighbridge.checker.model.slices import Slice
from weighbridge.checker.model.weights import Unmappable
from weighbridge.checker.report import Cause, Finding
from weighbridge.checker.verify.reference.catalogue import Catalogue
from weighbridge.checker.verify.surveying.builder import CHUNK_ELEMENTS, SurveyBuilder
from weighbridge.checker.verify.surveying.matching.by_value import CheckpointReader
from weighbridge.checker.verify.surveying.result import finding_on


def measure(
    builder: SurveyBuilder, source: CheckpointReader, catalogue: Catalogue, names: Collection[str]
) -> Iterator[Finding]:
    """One for each of these entries in which this rank's slices differ. Only its sizes mean anything."""
    found: dict[tuple[str, str], Errors] = {}
    for group, piece in builder.slices():
        for at, name in enumerate(group.names):
            if name in names and (stored := catalogue.get(name)) and not piece.inner:
                try:
                    _add(found.setdefault((group.model, name), Errors()), source, stored, piece, at)
                except Unmappable:
                    continue
    for (model, name), errors in found.items():
        if errors.differing:
            yield replace(finding_on(name, Cause.CHANGED, "", model), **errors.sizes())


def _add(errors: Errors, source: CheckpointReader, stored: Spec, piece: Slice, at: int) -> None:
    top, bottom, left, right = piece.box
    live = (piece.view[at] if piece.stacked else piece.view).detach().reshape(bottom - top, right - left)
    step = max(1, CHUNK_ELEMENTS // matrix_of(stored.shape)[1])
    for start in range(top, bottom, step):
        stop = min(start + step, bottom)
        expected = stored_rows(source, piece.names[at], stored, (start, stop, left, right), live)
        errors.add(expected, live[start - top : stop - top])


def stored_rows(source: CheckpointReader, name: str, stored: Spec, box: Box, like: torch.Tensor) -> torch.Tensor:
    """A box of an entry's matrix, in the dtype and on the device of a live tensor."""
    start, stop, left, right = box
    # The checkpoint is read by its first axis.
    each = matrix_of(stored.shape)[0] // stored.shape[0] if len(stored.shape) > 1 else 0
    rows = range(start // each, -(-stop // each)) if each else None
    values = source.read(name, stored, rows).reshape(-1, matrix_of(stored.shape)[1])
    first = start - (rows.start * each if rows else 0)
    expected = values[first : first + stop - start, left:right].to(like.device)
    return expected.view(like.dtype) if like.element_size() == 1 else expected.to(like.dtype)
