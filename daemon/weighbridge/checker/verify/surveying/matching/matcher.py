"""Decides, for each weight, how its tensors can be held against the reference."""

from collections.abc import Collection
from typing import Any

from weighbridge.checker.fingerprint.spec import Spec, bands_of, spec_of
from weighbridge.checker.model.slices import FLOATS, Slice, dtype_name, slices_for
from weighbridge.checker.model.weights import SHUFFLED, LiveWeight, LocalTensor, StoredLayout, Unmappable
from weighbridge.checker.report import Cause
from weighbridge.checker.verify.surveying.builder import SurveyBuilder
from weighbridge.checker.verify.surveying.lookup import NameLookup, with_place
from weighbridge.checker.verify.surveying.matching.by_value import CheckpointReader, compare_values, holds_largest
from weighbridge.checker.verify.surveying.matching.entries import entries_for, layout_in, plain_slices
from weighbridge.checker.verify.surveying.matching.rewritten import match_rewritten
from weighbridge.checker.verify.surveying.matching.scales import (
    SCALES,
    is_packed,
    is_quantised,
    may_be_requantised,
    scale_of,
    segment_scales,
    turn_upright,
    unpacked_scale,
)
from weighbridge.checker.verify.surveying.result import Basis

ACTIVATION_SCALE = "input_scale"
MADE_BY_ENGINE = "the engine makes it for its kernels, and the reference has none"


class Matcher:
    def __init__(self, builder: SurveyBuilder, lookup: NameLookup, source: CheckpointReader, root: Any) -> None:
        self._builder = builder
        self._lookup = lookup
        self._source = source
        self._root = root
        self.absent: dict[str, tuple[LiveWeight, str]] = {}
        """By name, the weight and leaf of each tensor that the reference does not name. The caller judges them."""

    def match(self, weight: LiveWeight, skipped: Collection[str]) -> None:
        if (slices := plain_slices(self._lookup, weight)) and weight.tensors["weight"].name not in skipped:
            self._add(weight.tensors["weight"], slices, "")
            return
        for local in weight.zeros:
            self._match_zeros(weight, local)
        layout = layout_in(self._lookup, weight)
        if layout is None:
            for leaf in weight.tensors:
                self._note_absent(weight, leaf)
            return
        for leaf in [leaf for leaf in weight.optional if leaf in weight.tensors]:
            if self._lookup.catalogue is not None and not self._stored(layout, leaf):
                local = weight.tensors.pop(leaf)
                self._builder.leave_out(local.name, MADE_BY_ENGINE, local.tensor.nbytes)
        encoded = self._encoded_leaves(weight, layout)
        if any(weight.tensors[leaf].name in skipped for leaf in encoded):
            self.settle(weight, layout, {*encoded, *SCALES}, Basis.SKIPPED)
        elif encoded:
            turn_upright(weight)
            self._match_encoded(weight, layout, encoded)
        for leaf, local in weight.tensors.items():
            if leaf in encoded:
                continue
            if local.name in skipped:
                self.settle(weight, layout, [leaf], Basis.SKIPPED)
            elif weight.rewrite is not None and not weight.kernel_layout:
                self._match_rewritten(weight, layout, leaf)
            elif leaf == ACTIVATION_SCALE and encoded and not _has_one_for_each(weight, layout, local):
                self._match_activation_scale(weight, layout)
            else:
                self._match_leaf(weight, layout, leaf, weight.doubt or layout.doubt)

    def _match_rewritten(self, weight: LiveWeight, layout: StoredLayout, leaf: str) -> None:
        names, stored = entries_for(self._lookup, weight, layout.parts[0], leaf) or ([], None)
        if stored is None:  # Replicas have all rewritten it alike.
            self._match_leaf(weight, layout, leaf, "")
            return
        try:
            match_rewritten(self._builder, self._source, self._root, weight, names, stored)
        except Unmappable as unmappable:
            self._give_up(weight, layout, leaf, unmappable, weight.doubt)

    def _match_zeros(self, weight: LiveWeight, local: LocalTensor) -> None:
        self._builder.count(local.tensor)
        if not local.tensor.any():
            return
        if weight.doubt:
            self._builder.leave_unmapped(local.name, weight.doubt, local.tensor.nbytes)
        else:
            self._builder.find(local.name, Cause.CHANGED, "it should be zero here, since another rank adds this bias")

    def _stored(self, layout: StoredLayout, leaf: str) -> Spec | None:
        return self._lookup.stored(layout.parts[0].name_of(leaf))

    def _encoded_leaves(self, weight: LiveWeight, layout: StoredLayout) -> list[str]:
        """The leaves that together stand for the weight, if it is quantised on either side."""
        if is_quantised(weight):
            return [leaf for leaf in weight.tensors if leaf not in ("bias", ACTIVATION_SCALE)]
        stored = self._stored(layout, "weight") if "weight" in weight.tensors else None
        dequantised = stored and stored.dtype not in FLOATS and any(self._stored(layout, leaf) for leaf in SCALES)
        return ["weight"] if dequantised else []

    def slices(self, weight: LiveWeight, layout: StoredLayout, leaf: str, local: LocalTensor) -> list[Slice] | None:
        """None: the reference has no such tensor."""
        found = [entries_for(self._lookup, weight, part, leaf) for part in layout.parts]
        if not any(found):
            return None
        slices = []
        for index, entries in enumerate(found):
            if entries is None:
                raise Unmappable(f"the reference lacks {layout.parts[index].name_of(leaf)}")
            slices += slices_for(weight, layout, index, leaf, local, *entries)
        return slices

    def _note_absent(self, weight: LiveWeight, leaf: str) -> None:
        self.absent[weight.tensors[leaf].name] = weight, leaf

    def _add(self, local: LocalTensor, slices: list[Slice], doubt: str, role: str = "") -> None:
        self._builder.count(local.tensor)
        for own in slices:
            self._builder.add_slice(own, doubt, role)

    def _match_leaf(self, weight: LiveWeight, layout: StoredLayout, leaf: str, doubt: str, role: str = "") -> None:
        local = weight.tensors[leaf]
        if self._lookup.catalogue is None and leaf in weight.widened and dtype_name(local.tensor) == "float32":
            narrow = local.tensor.bfloat16()
            local = local._replace(tensor=narrow) if narrow.float().equal(local.tensor) else local
        if doubt and self._lookup.catalogue is None:
            self._add_as_held(weight, leaf)
            return
        try:
            slices = self.slices(weight, layout, leaf, local)
        except Unmappable as unmappable:
            self._give_up(weight, layout, leaf, unmappable, doubt)
            return
        if slices is None:
            self._note_absent(weight, leaf)
        else:
            self._add(local, slices, doubt, role)

    def match_as(self, weight: LiveWeight, layout: StoredLayout, role: str) -> None:
        """Holds a weight against another module's."""
        self._match_leaf(weight, layout, "weight", weight.doubt, role)

    def _give_up(self, weight: LiveWeight, layout: StoredLayout, leaf: str, unmappable: Unmappable, doubt: str) -> None:
        local = weight.tensors[leaf]
        if self._lookup.catalogue is None:
            self._add_as_held(weight, leaf)
        elif unmappable.cause is None or doubt:
            reason = f"{unmappable}; {doubt}" if doubt and doubt != str(unmappable) else str(unmappable)
            if not self.settle(weight, layout, [leaf], Basis.UNSETTLED, reason):
                self._builder.leave_unmapped(local.name, reason, local.tensor.nbytes)
        else:
            self._builder.count(local.tensor)
            for names in self.settle(weight, layout, [leaf], Basis.VALUES):
                for name in names:
                    self._builder.find(name, unmappable.cause, str(unmappable))

    def settle(
        self, weight: LiveWeight, layout: StoredLayout, leaves: Collection[str], basis: Basis, doubt: str = ""
    ) -> list[list[str]]:
        """Records the reference's entries for these leaves, whole. Returns their names."""
        settled = []
        for part in {part.path: part for part in layout.parts}.values():
            for leaf in leaves:
                try:
                    names, spec = entries_for(self._lookup, weight, part, leaf) or ([], None)
                except Unmappable:
                    continue
                if spec is None and names and leaf in weight.tensors:  # Without a reference, only the name matters.
                    spec = spec_of("uint8", (1,), 1)
                if spec is not None:
                    self._builder.settle(names, spec, basis, doubt)
                    settled.append(names)
        return settled

    def _match_encoded(self, weight: LiveWeight, layout: StoredLayout, leaves: list[str]) -> None:
        if self._lookup.catalogue is None:
            self._match_encoded_alone(weight, layout, leaves)
            return
        doubt = weight.doubt or layout.doubt
        stored_scales = {leaf: spec for leaf in SCALES if (spec := self._stored(layout, leaf))}
        try:
            slices = {leaf: self.slices(weight, layout, leaf, weight.tensors[leaf]) for leaf in leaves}
        except Unmappable:
            slices = {}
        if slices and all(own is None for own in slices.values()) and not self._stored(layout, "weight"):
            for leaf in leaves:
                self._note_absent(weight, leaf)
            return
        as_stored = bool(slices) and None not in slices.values() and stored_scales.keys() <= set(leaves)
        if as_stored and not may_be_requantised(weight, layout, next(iter(stored_scales.values()), None)):
            for leaf in leaves:
                self._add(weight.tensors[leaf], slices[leaf] or [], doubt)
            return
        if doubt != SHUFFLED:
            try:
                compare_values(self._builder, self._source, self._lookup, weight, layout, doubt)
            except Unmappable as unmappable:
                doubt = f"the engine re-encoded it, and {unmappable}"
            else:
                for leaf in leaves:
                    self._builder.count(weight.tensors[leaf].tensor)
                return
        self._try_bytes(weight, layout, leaves, doubt)
        self.settle(weight, layout, stored_scales.keys() - set(leaves), Basis.UNSETTLED, doubt)

    def _try_bytes(self, weight: LiveWeight, layout: StoredLayout, leaves: list[str], doubt: str) -> None:
        """Re-encoding often leaves the values' bytes as they were, and then fingerprints are proof enough."""
        for leaf in leaves:
            local, stored = weight.tensors[leaf], self._stored(layout, leaf)
            try:
                if leaf in SCALES and stored and is_packed(weight) and stored.dtype in FLOATS:
                    weight.tensors[leaf] = unpacked_scale(weight, local)
                elif leaf in SCALES and stored and not any(n - 1 for n in stored.shape) and local.tensor.numel() > 1:
                    weight.tensors[leaf] = segment_scales(layout, local) if weight.experts is None else local
            except Unmappable as unmappable:
                self._give_up(weight, layout, leaf, unmappable, doubt)
                continue
            if stored is None:
                self._builder.leave_unmapped(local.name, doubt, local.tensor.nbytes)
            else:
                self._match_leaf(weight, layout, leaf, doubt)

    def _match_encoded_alone(self, weight: LiveWeight, layout: StoredLayout, leaves: list[str]) -> None:
        doubt = weight.doubt or layout.doubt
        if weight.block is None and weight.own_scales:
            doubt = "each rank chose its own scales"
        scale = scale_of(weight)
        if scale and is_packed(weight) and not doubt:
            try:
                weight.tensors[scale] = unpacked_scale(weight, weight.tensors[scale])
            except Unmappable as unmappable:
                doubt = str(unmappable)
                if unmappable.cause is Cause.CHANGED:
                    self._builder.find(weight.tensors[scale].name, unmappable.cause, doubt)
        for leaf in leaves:
            self._match_leaf(weight, layout, leaf, doubt)

    def _match_activation_scale(self, weight: LiveWeight, layout: StoredLayout) -> None:
        fused = len(layout.parts) > 1 or weight.experts is not None
        doubt = "the engine keeps only the largest activation scale of a fused module" if fused else ""
        local = weight.tensors[ACTIVATION_SCALE]
        if fused and self._lookup.catalogue is not None:
            try:
                found = (entries_for(self._lookup, weight, part, ACTIVATION_SCALE) for part in layout.parts)
                entries = [(names, spec) for names, spec in filter(None, found) if spec]
                if entries and holds_largest(self._source, local.tensor, entries):
                    self._builder.count(local.tensor)
                    self.settle(weight, layout, [ACTIVATION_SCALE], Basis.VALUES)
                    return
            except Unmappable:
                pass  # Without values, equal fingerprints may still settle it.
        elif weight.experts is None:  # Replicas keep the same one, whatever their layouts.
            doubt = ""
        self._match_leaf(weight, layout, ACTIVATION_SCALE, weight.doubt or doubt)

    def _add_as_held(self, weight: LiveWeight, leaf: str) -> None:
        """Among replicas, a tensor that cannot be put into a whole is compared with the same shard elsewhere."""
        local = weight.tensors[leaf]
        tensor, place = local.tensor, f"shard {weight.shard[0]} of {weight.shard[1]}"
        stacked = weight.experts is not None and tensor.dim() > 0 and len(tensor) == len(weight.experts)
        if stacked and weight.experts is not None:
            path, _, attribute = local.name.rpartition(".")
            names = [with_place(f"{path}.{expert}.{attribute}", place) for expert in weight.experts]
        elif weight.experts is not None:
            names = [with_place(local.name, f"{place} of experts {weight.experts[0]} onwards")]
        else:
            names = [with_place(local.name, place)]
        spec = spec_of(dtype_name(tensor), tuple(tensor.shape[stacked:]), bands_of(names[0]))
        self._add(local, [Slice(names, tensor, stacked, spec, spec.box)], "")


def _has_one_for_each(weight: LiveWeight, layout: StoredLayout, scale: LocalTensor) -> bool:
    return scale.tensor.numel() == len(layout.parts) * (1 if weight.experts is None else len(weight.experts))
