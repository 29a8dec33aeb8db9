"""What is wrong with a reference's own values. A manifest notes it, so that a verify need not look for it."""

from enum import StrEnum
from typing import Any

import numpy as np

from weighbridge.checker.fingerprint.spec import FIRST_NON_FINITE, Spec, first_nan

_BEYOND_FLOAT16 = {"float32": 0x477FF000, "bfloat16": 0x4780}
"""The bits of the least magnitude that a cast to float16 makes infinite."""


class Flaw(StrEnum):
    NAN = "nan"
    INFINITY = "infinity"
    OVERFLOW = "overflow"
    """Its values are finite, and too large for float16."""


def signs_of(peak: Any, spec: Spec) -> tuple[Any, Any, Any]:
    """For each Flaw, whether a block has it. `peak` is the bits of its largest magnitude: a number or a tensor."""
    first = FIRST_NON_FINITE[spec.dtype]
    too_large = _BEYOND_FLOAT16[spec.dtype] if "float16" in spec.casts else first
    return peak >= first_nan(spec.dtype), peak >= first, peak >= too_large


def flaw_in(bands: np.ndarray) -> Flaw | None:
    """An entry's bands are followed by a count of the blocks with each Flaw, so that shards add up."""
    counts = bands[0, -len(Flaw) :].tolist()
    return next((flaw for flaw, count in zip(Flaw, counts, strict=True) if count), None) if any(counts) else None


def is_fault(flaw: Flaw, spec: Spec, *, in_buffer: bool) -> bool:
    """`spec` is as the engine holds it. Masks and bounds are infinite by design."""
    if flaw is Flaw.OVERFLOW and spec.dtype != "float16":
        return False
    return flaw is Flaw.NAN or not (in_buffer or spec.box == (0, 1, 0, 1))
