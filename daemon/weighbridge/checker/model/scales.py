"""Scales that no kernel can use, whatever a snapshot or a reference holds."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch

from weighbridge.checker import formats
from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.tensors import value_from
from weighbridge.checker.formats import numbers
from weighbridge.checker.model import engines
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import Key, LiveTensor
from weighbridge.checker.model.weights import CODES
from weighbridge.checker.pauses import paced
from weighbridge.checker.report import Cause

UNLOADED = -1.0
"""What a KV scale holds until it is loaded or given its default."""

Fault = tuple[LiveTensor, Cause, str]


def scale_faults(
    entries: Iterable[LiveTensor], walk: Inventory, known: Mapping[Key, Sums] | None = None
) -> Iterator[Fault]:
    """Reads all scales before it waits for any. A lone one whose fingerprint is `known` is not read at all."""
    pending: dict[torch.device, list[tuple[LiveTensor, LiveTensor | None, torch.Tensor]]] = {}
    for entry in paced(entries):
        tensor = entry.tensor
        if "scale" not in entry.attribute or tensor.dtype not in numbers.WIDE_FLOATS or not tensor.numel():
            continue
        codes = _codes_of(entry, walk)
        if codes is not None or entry.is_runtime_scale or _number_beside(entry) is not None:
            if known and entry.key in known and tensor.numel() == 1 and tensor.element_size() <= 4:
                tensor = value_from(known[entry.key], tensor.dtype)
            values = tensor.detach().float()
            inexact = (
                values.frexp().mantissa.abs().sub_(0.5).max() if _wants_powers_of_two(entry) else values.new_zeros(())
            )
            pending.setdefault(tensor.device, []).append((entry, codes, torch.stack([*values.aminmax(), inexact])))
    for found in pending.values():
        for (entry, codes, _), facts in zip(found, torch.stack([facts for *_, facts in found]).tolist(), strict=True):
            if fault := _of_weight(codes, *facts) if codes else _of_cache(entry, facts[0]):
                yield entry, *fault


def _codes_of(scale: LiveTensor, walk: Inventory) -> LiveTensor | None:
    siblings, leaf = walk.siblings(scale.key), scale.name.rpartition(".")[2]
    for name, entry in siblings.items():
        if name.endswith(CODES) and leaf in formats.companions(name, entry.tensor, siblings):
            return entry
    return None


def _wants_powers_of_two(entry: LiveTensor) -> bool:
    return any(entry.tensor.__dict__.get(flag) is True for flag in engines.POWER_OF_TWO_FLAGS)


def _number_beside(entry: LiveTensor) -> tuple[str, float] | None:
    fields = vars(entry.module) if entry.module is not None and entry.tensor.numel() == 1 else {}
    names = (entry.attribute + suffix for suffix in engines.NUMBER_SUFFIXES)
    return next(((name, fields[name]) for name in names if type(fields.get(name)) in (float, int)), None)


def _of_weight(codes: LiveTensor, low: float, high: float, inexact: float) -> tuple[Cause, str] | None:
    if not (math.isfinite(low) and math.isfinite(high)):
        return Cause.NON_FINITE, "it holds a NaN or an infinity"
    if low <= -numbers.PLACEHOLDER:  # A huge positive scale is no fault: Marlin folds an exponent's bias into it.
        return Cause.NEVER_WRITTEN, f"it holds {low:.3g}, a placeholder that no load replaced"
    if inexact > 0:
        return Cause.NOT_POST_PROCESSED, "the kernel reads these scales as powers of two, and they are not"
    if codes.tensor.dtype in numbers.FP8 and (low < 0 or high == 0):
        return (Cause.SCALE_CHANGED, "it holds a negative scale") if low < 0 else (Cause.ZEROED, "every scale is zero")
    return None


def _of_cache(entry: LiveTensor, value: float) -> tuple[Cause, str] | None:
    beside = _number_beside(entry)
    if value == UNLOADED and beside is None:
        return None
    if not (math.isfinite(value) and value > 0):
        cause = Cause.ZEROED if value == 0 else Cause.CHANGED if math.isfinite(value) else Cause.NON_FINITE
        return cause, f"it is {value:g}, and a scale must be a positive number"
    if beside and torch.tensor(beside[1], dtype=entry.tensor.dtype, device="cpu").item() != value:
        return Cause.STALE, f"it is {value:.9g}, and {beside[0]}, which kernels read in its place, is {beside[1]:.9g}"
    return None
