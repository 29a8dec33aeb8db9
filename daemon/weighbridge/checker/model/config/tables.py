"""Holds a RoPE table against the rotations that it may follow, within rounding, or finds the one that it does."""

import math
from collections import OrderedDict
from typing import NamedTuple

import torch

from weighbridge.checker.model.engines.arithmetic import Table
from weighbridge.checker.pauses import paced
from weighbridge.checker.report import Cause

CHUNK_ELEMENTS = 1 << 17
SAMPLE_ROWS = 64
MAX_REMEMBERED = 256
MAX_RANGES = 8
FLOAT32_STEP = 2.0**-23


class Rotation(NamedTuple):
    """Row p of a table is the amplitude times the cosines, then the sines, of p times the frequencies."""

    frequencies: tuple[float, ...]
    amplitude: float

    @property
    def is_plausible(self) -> bool:
        return 0 < self.amplitude < math.inf and any(self.frequencies) and all(0 <= f < 4 for f in self.frequencies)


class Reading(NamedTuple):
    """What a table turned out to hold."""

    rotation: Rotation | None
    """None if it is damaged."""
    is_fitted: bool = False
    """It follows none of those offered, and this one was fitted to it."""
    cause: Cause | None = None
    detail: str = ""
    rows: tuple[tuple[int, int], ...] = ()
    unread_rows: int = 0
    """At its end: the engine added them by another rule, past the positions that the table was made for."""


_remembered: OrderedDict[tuple[object, ...], Reading] = OrderedDict()


def examine(table: Table, digest: int, offered: tuple[Rotation, ...]) -> Reading:
    """`digest` is the table's fingerprint. Recomputing is some hundred times slower, so it is done once for each."""
    tensor = table.tensor.detach()
    key = digest, tensor.shape, tensor.dtype, table.amplitude, table.length, table.first_row, offered
    if key not in _remembered:
        if not digest and not tensor.any():
            reading = Reading(None, cause=Cause.ZEROED, detail="this rotary table is all zeros")
        elif tensor.dim() == 1:
            reading = _of_frequencies(tensor.cpu(), table.amplitude, offered)
        else:
            reading = _of_rows(tensor, table, offered)
        _remembered[key] = reading
        if len(_remembered) > MAX_REMEMBERED:
            _remembered.popitem(last=False)
    return _remembered[key]


def step_of(tensor: torch.Tensor) -> float:
    """The relative spacing of the narrowest type that the table has been through."""
    return torch.finfo(_narrowest(tensor)).eps


def _narrowest(tensor: torch.Tensor) -> torch.dtype:
    """A table that was cast down and up again keeps the narrower type's rounding."""
    start = tensor[:SAMPLE_ROWS]
    kept = (dtype for dtype in (torch.bfloat16, torch.float16) if start.to(dtype).to(start.dtype).eq(start).all())
    return next(kept, tensor.dtype)


def _drift(frequencies: torch.Tensor) -> torch.Tensor:
    """How far, relatively, two float32 computations of an angle may differ. A power magnifies its exponent's error."""
    return FLOAT32_STEP * (6 + 4 * frequencies.clamp(min=1e-30).log().abs())


def _outside(held: torch.Tensor, exact: torch.Tensor, slack: torch.Tensor, narrow: torch.dtype) -> torch.Tensor:
    """Where no value within `slack` of the exact one rounds to the one held."""
    low, high = exact - slack, exact + slack
    if narrow != held.dtype:
        low, high = low.minimum(low.to(narrow).double()), high.maximum(high.to(narrow).double())
    return ~((held >= low.to(held.dtype)) & (held <= high.to(held.dtype)))


def _of_frequencies(held: torch.Tensor, amplitude: float, offered: tuple[Rotation, ...]) -> Reading:
    for rotation in offered:
        exact = torch.tensor(rotation.frequencies, dtype=torch.float64, device="cpu")
        wrong = _outside(held, exact, exact * _drift(exact), _narrowest(held))
        if not wrong.any() and math.isclose(amplitude, rotation.amplitude, rel_tol=1e-6):
            return Reading(rotation)
    own = Rotation(tuple(held.tolist()), amplitude)
    if own.is_plausible:
        return Reading(own, is_fitted=True)
    cause = Cause.CHANGED if held.isfinite().all() else Cause.NON_FINITE
    return Reading(None, cause=cause, detail="it holds values that are no rotary frequencies")


def _of_rows(tensor: torch.Tensor, table: Table, offered: tuple[Rotation, ...]) -> Reading:
    made = min(table.length or len(tensor), len(tensor))
    sample = torch.linspace(0, made - 1, min(made, SAMPLE_ROWS), device=tensor.device).long().clamp_(max=made - 1)
    misses = {rotation: int(_wrong_in(tensor, sample, rotation, 0.0).sum()) for rotation in offered}
    ranked = sorted(misses, key=misses.__getitem__)
    close = [rotation for rotation in ranked if not misses[rotation]] or ranked[:1]
    trials = [(rotation, 0.0) for rotation in close if 4 * misses[rotation] <= len(sample)]
    if not trials:
        fitted, margin = _fit(tensor[:made]), 4 * step_of(tensor) + 1e-5
        if fitted.is_plausible and 2 * int(_wrong_in(tensor, sample, fitted, margin).sum()) < len(sample):
            trials = [(fitted, margin)]
    wrong = torch.ones(len(tensor), dtype=torch.bool, device="cpu")
    for rotation, margin in trials or [(rotation, 0.0) for rotation in close]:
        wrong = _wrong_rows(tensor, rotation, margin)
        unread = len(tensor) - made if wrong[made:].any() and _is_other_rotation(tensor[made:], wrong[made:]) else 0
        wrong = wrong[: len(tensor) - unread]
        if not wrong.any():
            return Reading(rotation, is_fitted=bool(margin), unread_rows=unread)
    return _damage(tensor, wrong, table.first_row)


def _wrong_in(tensor: torch.Tensor, rows: torch.Tensor, rotation: Rotation, margin: float) -> torch.Tensor:
    frequencies = torch.tensor(rotation.frequencies, dtype=torch.float64, device=tensor.device)
    angles = rows.double()[:, None] * frequencies
    exact = torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rotation.amplitude)
    drift = angles.mul_(_drift(frequencies) * (2 if margin else 1)).repeat(1, 2)
    slack = drift.add_(exact.abs(), alpha=4 * FLOAT32_STEP).add_(margin).mul_(rotation.amplitude)
    held = tensor[rows]
    # Far enough out, the slack of the fastest angles spans a turn. Their cosine and sine must still belong together.
    radius = torch.hypot(*held.float().chunk(2, dim=1)) / rotation.amplitude
    off_circle = (radius - 1).abs() > 2 * step_of(tensor) + margin + 1e-5
    return _outside(held, exact, slack, _narrowest(tensor)).any(dim=1) | off_circle.any(dim=1)


def _wrong_rows(tensor: torch.Tensor, rotation: Rotation, margin: float) -> torch.Tensor:
    chunks = torch.arange(len(tensor), device=tensor.device).split(max(1, CHUNK_ELEMENTS // tensor.shape[1]))
    return torch.cat([_wrong_in(tensor, rows, rotation, margin) for rows in paced(chunks)]).cpu()


def _is_other_rotation(added: torch.Tensor, wrong: torch.Tensor) -> bool:
    """SGLang pads a scaled table with unscaled rows, which no position within the model's length reads."""
    if 2 * int(wrong.sum()) < len(wrong):
        return False
    chunks = added.split(max(1, CHUNK_ELEMENTS // added.shape[1]))
    return all(bool(((torch.hypot(*rows.float().chunk(2, dim=1)) - 1).abs() < 0.02).all()) for rows in chunks)


def _fit(tensor: torch.Tensor) -> Rotation:
    """Each doubling of the position halves the error of the frequencies. Medians outvote a damaged row."""
    last = len(tensor) - 1
    frequencies = torch.zeros(tensor.shape[1] // 2, dtype=torch.float64, device="cpu")
    cosines, sines = tensor[:SAMPLE_ROWS].double().cpu().chunk(2, dim=1)
    turns = torch.complex(cosines, sines)
    if last:
        frequencies = (turns[1:] * turns[:-1].conj()).angle().median(dim=0).values
    position = 8
    while position < 2 * last:
        rows = torch.arange(min(position, last) - 4, min(position, last) + 1, device="cpu").clamp_(min=1)
        cosines, sines = tensor[rows.to(tensor.device)].double().cpu().chunk(2, dim=1)
        behind = (sines.atan2(cosines) - rows[:, None] * frequencies + math.pi).remainder(math.tau) - math.pi
        frequencies = frequencies + (behind / rows[:, None]).median(dim=0).values
        position *= 2
    return Rotation(tuple(frequencies.clamp(min=0).tolist()), float(turns.abs().median()))


def _damage(tensor: torch.Tensor, wrong: torch.Tensor, first_row: int) -> Reading:
    edges = torch.diff(wrong.int(), prepend=wrong.new_zeros(1).int(), append=wrong.new_zeros(1).int()).nonzero()
    ranges = [(start, stop) for start, stop in edges.view(-1, 2)[: MAX_RANGES + 1].tolist()]
    if len(ranges) > MAX_RANGES:
        ranges = [(ranges[0][0], int(edges[-1]))]
    parts = [tensor[start:stop] for start, stop in ranges]
    cause = Cause.CHANGED if any(part.any() for part in parts) else Cause.ZEROED
    cause = cause if all(part.isfinite().all() for part in parts) else Cause.NON_FINITE
    detail = f"{int(wrong.sum()):,} of its {len(tensor):,} rows are not the cosines and sines of their positions"
    return Reading(None, cause=cause, detail=detail, rows=tuple((a + first_row, b + first_row) for a, b in ranges))
