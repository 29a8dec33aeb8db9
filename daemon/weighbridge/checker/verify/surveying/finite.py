"""Names the entries that hold NaNs and infinities, where the reference cannot vouch for their absence."""

from collections.abc import Iterator

from weighbridge.checker.model.bands import Mask
from weighbridge.checker.model.slices import Slice
from weighbridge.checker.verify.reference.flaws import Flaw, is_fault
from weighbridge.checker.verify.surveying.lookup import without_place

NOT_FINITE = "it holds a NaN or an infinity"


def non_finite_entries(piece: Slice, found: Mask, *, in_buffer: bool) -> Iterator[str]:
    """`found` is what `non_finite_matrices` says of the slice."""
    for name, (infinite, nan) in zip(piece.names, found, strict=True):
        if infinite and is_fault(Flaw.NAN if nan else Flaw.INFINITY, piece.spec, in_buffer=in_buffer):
            yield without_place(name)
