"""Undoes the lossless changes that engines make to a quantised weight, and tells when a lossy one may have followed."""

import torch

from weighbridge.checker.fingerprint.spec import Spec
from weighbridge.checker.model.slices import FLOATS, dtype_name
from weighbridge.checker.model.weights import CODES, LiveWeight, LocalTensor, StoredLayout, Unmappable
from weighbridge.checker.report import Cause

SCALES = ("weight_scale_inv", "weight_scale")
USUAL_BLOCK = (128, 128)


def is_quantised(weight: LiveWeight) -> bool:
    tensors = weight.tensors
    return len(tensors) > 1 and any(
        leaf in tensors and dtype_name(tensors[leaf].tensor) not in FLOATS for leaf in CODES
    )


def scale_of(weight: LiveWeight) -> str | None:
    return next((leaf for leaf in SCALES if leaf in weight.tensors), None)


def turn_upright(weight: LiveWeight) -> None:
    """Engines keep per-tensor and per-channel 8-bit weights as (inputs, outputs)."""
    held, leaf = weight.tensors.get("weight"), scale_of(weight)
    if held is None or leaf is None or held.tensor.dim() != 2 or held.tensor.element_size() != 1:
        return
    inputs = weight.inputs.size if weight.inputs else weight.features[1]
    outputs = weight.outputs or weight.features[0]
    codes, scale = held.tensor, weight.tensors[leaf]
    if codes.shape == (inputs, outputs) and (inputs != outputs or codes.stride(0) < codes.stride(1)):
        weight.tensors["weight"] = held._replace(tensor=codes.t())
        if scale.tensor.shape in ((1, outputs), (outputs,)):
            weight.tensors[leaf] = scale._replace(tensor=scale.tensor.reshape(-1, 1))


def is_packed(weight: LiveWeight) -> bool:
    leaf = scale_of(weight)
    return leaf is not None and "weight" in weight.tensors and weight.tensors[leaf].tensor.dtype == torch.int32


def may_be_requantised(weight: LiveWeight, layout: StoredLayout, stored_scale: Spec | None) -> bool:
    """Whether the codes may have been rounded anew although every shape and dtype is the checkpoint's."""
    leaf = scale_of(weight)
    if leaf is None or stored_scale is None:
        return False
    if stored_scale.dtype in FLOATS and weight.requantised:
        return True
    # Segments that had a scale each now share the largest.
    one_scale = weight.tensors[leaf].tensor.numel() == (1 if weight.experts is None else len(weight.experts))
    return one_scale and len({part.path for part in layout.parts}) > 1


def unpacked_scale(weight: LiveWeight, local: LocalTensor) -> LocalTensor:
    """UE8M0 exponents, repeated for each row and packed in fours, as one float32 for each block."""
    codes, packed = weight.tensors["weight"].tensor, local.tensor
    block_rows, block_cols = weight.block or USUAL_BLOCK
    blocks = -(-codes.shape[-1] // block_cols)
    if packed.shape != (*codes.shape[:-1], -(-blocks // 4)):
        raise Unmappable("its scales are packed in an unknown way")
    firsts = packed[..., ::block_rows, :]
    for offset in range(1, min(block_rows, packed.shape[-2])):
        rows = packed[..., offset::block_rows, :]
        if not torch.equal(rows, firsts[..., : rows.shape[-2], :]):
            raise Unmappable("the rows of one block have different scales", Cause.CHANGED)
    exponents = torch.stack([(firsts >> shift) & 0xFF for shift in (0, 8, 16, 24)], dim=-1).flatten(-2)
    return local._replace(tensor=(exponents[..., :blocks] << 23).view(torch.float32))


def segment_scales(layout: StoredLayout, local: LocalTensor) -> LocalTensor:
    """A scale for each channel, that repeats one for each segment, as those."""
    channels = local.tensor.reshape(-1)
    runs = [channels[p.span.at : p.span.at + p.span.size] if p.span else channels for p in layout.parts]
    if sum(map(len, runs)) != len(channels) or not all(len(run) and bool((run == run[0]).all()) for run in runs):
        raise Unmappable("it has a scale for each channel, and the reference one for the tensor")
    return local._replace(tensor=torch.stack([run[0] for run in runs]))
