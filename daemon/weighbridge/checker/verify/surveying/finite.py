"""Names the entries that hold NaNs and infinities, where the reference cannot vouch for their absence."""

from collections.abc import Iterator

from weighbridge.checker.fingerprint.finite import limit_of, matrices_that_reach
from weighbridge.checker.model.slices import Slice
from weighbridge.checker.verify.reference.flaws import Flaw, is_fault
from weighbridge.checker.verify.surveying.lookup import without_place
from weighbridge.checker.verify.surveying.result import SliceGroup

NOT_FINITE = "it holds a NaN or an infinity"


def non_finite_entries(group: SliceGroup, piece: Slice) -> Iterator[str]:
    """Of a slice in which the kernel came upon one."""
    limits = limit_of(piece.view.dtype), limit_of(piece.view.dtype, only_nan=True)
    found = (matrices_that_reach(limit, piece.view, stacked=piece.stacked) for limit in limits)
    for name, infinite, nan in zip(group.names, *found, strict=True):
        if infinite and is_fault(Flaw.NAN if nan else Flaw.INFINITY, piece.spec, in_buffer=group.in_buffer):
            yield without_place(name)
