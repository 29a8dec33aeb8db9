"""Kernels multiply by the padding of experts as they do by the weights, so it must add nothing to the result."""

from collections.abc import Iterator, Sequence

import torch

from weighbridge.checker.fingerprint.finite import has_non_finite
from weighbridge.checker.formats import numbers
from weighbridge.checker.model.weights import LiveWeight
from weighbridge.checker.report import Cause

_READ = ("weight", "weight_scale", "weight_scale_inv", "bias")


def padding_faults(weights: Sequence[LiveWeight]) -> Iterator[tuple[str, Cause, str]]:
    """The live name, the cause and the detail of each fault in one module's padding."""
    if not any(weight.experts is not None for weight in weights):
        return
    filled = []
    for weight in weights:
        for leaf in _READ:
            views = list(_padding(weight, leaf)) if leaf in weight.tensors else []
            if any(has_non_finite(view, is_scale="scale" in leaf) for view in views):
                yield weight.tensors[leaf].name, Cause.NON_FINITE, "its padding, which kernels read, is not finite"
            elif leaf == "weight" and not weight.kernel_layout and any(map(_has_non_zero, views)):
                filled.append(weight.tensors[leaf].name)
    if len(set(filled)) > 1:  # Zeros on either side of the activation cancel what the other side holds.
        yield filled[-1], Cause.CHANGED, f"its padding is not zero, and neither is that of {filled[0]}"


def has_padding(weights: Sequence[LiveWeight]) -> bool:
    """Whether `padding_faults` has anything to look at."""
    leaves = ((weight, leaf) for weight in weights for leaf in _READ if leaf in weight.tensors)
    return any(weight.experts is not None for weight in weights) and any(list(_padding(*one)) for one in leaves)


def _has_non_zero(view: torch.Tensor) -> bool:
    return bool((view if view.dtype in numbers.WIDE_FLOATS else view.view(torch.uint8)).any())


def _padding(weight: LiveWeight, leaf: str) -> Iterator[torch.Tensor]:
    stacked = weight.experts is not None
    tensor = weight.tensors[leaf].tensor.detach()
    gaps = []
    if spans := sorted(part.span for part in weight.layouts[0].parts if part.span):
        ends = [*(span.at for span in spans[1:]), weight.outputs]
        gaps += [(0, span.at + span.size, end, weight.outputs) for span, end in zip(spans, ends, strict=True)]
    if weight.inputs:
        length = weight.inputs.size + weight.input_padding
        gaps.append((1, weight.inputs.size, length, length))
    for axis, start, stop, length in gaps:
        if start < stop and tensor.dim() == (1 if leaf == "bias" else 2) + stacked > axis + stacked:
            held = tensor.shape[axis + stacked]
            first, last = -(-start * held // length), stop * held // length
            if first < last:
                yield tensor.narrow(axis + stacked, first, last - first)
