"""Finds the reference's entries for a live weight, and settles what only the reference can say of its layout."""

from dataclasses import replace

from weighbridge.checker.fingerprint.spec import Spec, stacks_experts
from weighbridge.checker.hints import Placement
from weighbridge.checker.model import sharding
from weighbridge.checker.model.slices import FLOATS, Slice, dtype_name
from weighbridge.checker.model.weights import LiveWeight, LocalTensor, Part, StoredLayout, Unmappable
from weighbridge.checker.verify.surveying.lookup import NameLookup, for_experts

GUESSED = "its sharding was guessed from its shape"


def plain_slices(lookup: NameLookup, weight: LiveWeight) -> list[Slice] | None:
    """`slice_of` for the commonest weight, at a third of the cost: one float matrix or vector, stored as it is held."""
    local, layout = weight.tensors.get("weight"), weight.layouts[0]
    if local is None or len(weight.tensors) > 1 or local.whole or weight.doubt or layout.doubt:
        return None
    tensor, inputs = local.tensor, weight.inputs
    shape, dtype = tuple(tensor.shape), dtype_name(tensor)
    if dtype not in FLOATS or weight.experts is not None or weight.outputs not in (0, *shape[:1]):
        return None
    if not (len(shape) == 2 and (not inputs or inputs.size == shape[1])) and (
        weight.outputs or inputs or len(shape) != 1
    ):
        return None
    slices = []
    for part in layout.parts:
        span, name = part.span, lookup.usual(part.path + ".weight")
        spec = lookup.spec(name)
        whole = (span.total if span else shape[0], inputs.total if inputs else shape[1]) if len(shape) == 2 else shape
        if spec is None or spec.shape != whole or spec.dtype != dtype or (span and not span.size):
            return None
        if part.transposed or part.paired:
            return None
        view = tensor.narrow(0, span.at, span.size) if span and span.size != shape[0] else tensor
        row, col = span.start if span else 0, inputs.start if inputs else 0
        box = (row, row + (span.size if span else shape[0]), col, col + shape[1]) if len(shape) == 2 else spec.box
        slices.append(Slice([name], view, False, spec, box))
    return slices


def entries_for(lookup: NameLookup, weight: LiveWeight, part: Part, leaf: str) -> tuple[list[str], Spec | None] | None:
    """The reference's entries for one leaf of a part, and their common spec. None: it has no such tensor."""
    local, name, experts = weight.tensors.get(leaf), part.name_of(leaf), weight.experts
    if experts is None and local and ".experts." in f".{name}":
        shape = local.whole or tuple(local.tensor.shape)
        if stacks_experts(name, shape):
            first = local.start[0] if local.start else 0
            name, experts = f"{name}[0]", range(first, first + len(local.tensor))
    found = lookup.find(name)
    if found is None:
        return None
    spec = lookup.spec(found)
    if experts is None or part.flat:
        return [found], spec
    names = for_experts(found, experts)
    spec = spec and (lookup.spec(names[0]) or spec)  # Another module's experts may come first, in another size.
    if spec is not None and any(other is not spec and other != spec for other in map(lookup.spec, names)):
        raise Unmappable(f"the reference lacks some of these experts, or stores them otherwise than {found}")
    return names, spec


def layout_in(lookup: NameLookup, weight: LiveWeight) -> StoredLayout | None:
    """The way in which the reference stores the weight. None if it knows it under none of its names."""
    if len(weight.layouts) == 1:
        return weight.layouts[0]
    leaves = {"weight", *weight.tensors}
    for layout in weight.layouts:
        named = any(lookup.find(part.name_of(leaf)) for part in layout.parts for leaf in leaves)
        if named and all(_has_length(lookup.stored(name), axis, length) for name, axis, length in layout.requires):
            return layout
    return None


def _has_length(spec: Spec | None, axis: int, length: int) -> bool:
    return spec is not None and len(spec.shape) == 2 and spec.shape[axis] == length


def fitted(lookup: NameLookup, weight: LiveWeight, place: Placement) -> list[LiveWeight]:
    """The weight, with the sizes of its fused parts and the sharding of its bare tensors read off the reference."""
    if weight.fused_from:
        found = [lookup.stored(f"{path}.weight") for path in weight.fused_from]
        sizes = [spec.shape[0] for spec in found if spec and spec.shape]
        if len(sizes) == len(found) and sum(sizes) == weight.features[0]:
            parts = sharding.concatenated("", weight.fused_from, sharding.segments(sizes, 0, 1))
            return [replace(weight, layouts=[StoredLayout(parts)], outputs=sum(sizes))]
    if not weight.may_be_cut:
        return [weight]
    rest, cut = dict(weight.tensors), []
    for leaf, local in weight.tensors.items():
        spec = lookup.stored(weight.layouts[0].parts[0].name_of(leaf))
        if local.whole is None and (own := _cut_by_itself(weight, leaf, local, spec, place)):
            del rest[leaf]
            cut.append(own)
    return [replace(weight, tensors=rest), *cut] if cut else [weight]


def _cut_by_itself(
    weight: LiveWeight, leaf: str, local: LocalTensor, spec: Spec | None, place: Placement
) -> LiveWeight | None:
    shape = tuple(local.tensor.shape)
    if not shape or (_squeezed(spec.shape) == _squeezed(shape) if spec else leaf not in weight.cut_by_head):
        return None
    first = next((axis for axis, length in enumerate(shape) if length > 1), 0)
    for rank, size in ((place.attn_tp_rank, place.attn_tp_size), (place.tp_rank, place.tp_size)):
        for axis, length in enumerate(shape):
            total = (*shape[:axis], length * size, *shape[axis + 1 :])
            if _squeezed(spec.shape) == _squeezed(total) if spec else axis == first:
                start = tuple(length * rank if other == axis else 0 for other in range(len(shape)))
                doubt = "" if leaf in weight.cut_by_head and axis <= first else GUESSED
                tensors = {leaf: local._replace(start=start, whole=total)}
                return replace(weight, tensors=tensors, shard=(rank, size), width=size, doubt=doubt)
    return None


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
