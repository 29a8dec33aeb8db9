"""Holds what a trainer's quantiser produced against its input, within rounding."""

from collections.abc import Mapping

import torch

from weighbridge.checker import formats
from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.fingerprint.cpu.differences import Window
from weighbridge.checker.formats import Metadata, Quantised, numbers, rounding
from weighbridge.checker.report import Cause
from weighbridge.checker.verify.reference.manifest import SenderFault

CODES = formats.CODE_DTYPES


def codes_of(name: str, source: torch.Tensor, made: Mapping[str, torch.Tensor]) -> str | None:
    """The name of the codes that stand for `source`. None if the quantiser let it pass."""
    names = (name, f"{name}_packed", f"{name}_blocks", name.removesuffix("weight") + "qweight")
    is_float = source.dtype in numbers.WIDE_FLOATS
    return next((one for one in names if is_float and one in made and made[one].dtype in CODES), None)


def fault_in(
    name: str, source: torch.Tensor, codes: str | None, made: Mapping[str, torch.Tensor]
) -> SenderFault | None:
    source = source.detach()
    if codes is None:
        return _fault_in_passing(name, source, made.get(name))
    module = codes[: codes.rfind(".") + 1]
    own = {key.removeprefix(module): t.detach().to(source.device) for key, t in made.items() if key.startswith(module)}
    leaf = codes.removeprefix(module)
    own[leaf] = own[leaf].contiguous()  # Other strides would be read as an engine's transposed view.
    if not formats.companions(leaf, own[leaf], own):
        return SenderFault(name, Cause.MISSING, "the quantiser made codes and no scales")
    # gpt-oss's experts are (in, out) as floats, and (out, in) as blocks.
    expected = source.mT if codes.endswith("_blocks") and source.dim() == 3 else source
    expected = expected if expected.dim() == 3 else expected[None]
    weight = formats.find(leaf, own, Metadata(in_features=expected.shape[-1]))
    if weight is not None and weight.shape != expected.shape:
        expected = expected.mT if codes.endswith("_blocks") else expected
    if weight is None or weight.shape != expected.shape:
        return SenderFault(name, None, "the quantiser's output is in a layout that cannot be decoded")
    tally = _tally(weight, expected, own[leaf].dtype)
    if not tally.beyond:
        return None
    if not bool(source.isfinite().all()):
        return SenderFault(name, Cause.NON_FINITE, "the quantiser was given NaN or infinity: the trainer has diverged")
    detail = f"{tally.beyond:,} of {source.numel():,} values of its {weight.name} are beyond rounding"
    if rounding.cause_of(tally) is Cause.SCALE_CHANGED:
        factor = f"{1 + tally.gain:.3g} times its input"
        return SenderFault(name, Cause.SCALE_CHANGED, f"the quantiser made it {factor}: {detail}")
    return SenderFault(name, Cause.CHANGED, f"the quantiser is at fault: {detail}")


def _fault_in_passing(name: str, source: torch.Tensor, passed: torch.Tensor | None) -> SenderFault | None:
    if passed is None:
        return SenderFault(name, Cause.MISSING, "the quantiser returned nothing under this name")
    if passed.is_set_to(source) if passed.device == source.device else False:
        return None
    expected = source.to(passed.device, passed.dtype)
    if passed.shape == expected.shape and bool(((passed == expected) | (expected != expected)).all()):
        return None
    return SenderFault(name, Cause.CHANGED, "the quantiser changed its values, and made no codes of them")


def _tally(weight: Quantised, expected: torch.Tensor, codes: torch.dtype) -> rounding.Tally:
    """Of the chunks that may hold a value beyond rounding."""
    if codes is torch.int8 and "INT8" not in weight.name:
        codes = torch.uint8  # Pairs of FP4, in a signed byte.
    source, made, cols = Coded.plain(expected.contiguous()), weight.coded(), range(weight.cols)
    chunks = [(matrix, range(start, stop), cols) for matrix, start, stop in weight.chunks()]
    # One scale may serve the whole tensor, so its largest value says how coarse the codes may be.
    largest = max(rounding.largest_in(Window(source, *chunk)) for chunk in chunks)
    own, shared = rounding.coarsest_shares(codes)
    allowance = rounding.Allowance(new=weight.spacing, own=own, floor=largest * shared + rounding.TINY)
    tally = rounding.Tally(rounding.ANY_LEAN)
    for chunk in chunks:
        if rounding.may_be_beyond(Window(source, *chunk), Window(made, *chunk), allowance):
            tally.add_windows(Window(source, *chunk), Window(made, *chunk), allowance)
    return tally
