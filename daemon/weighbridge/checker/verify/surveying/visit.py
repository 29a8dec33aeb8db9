"""Surveys the modules of one model: through their seals, as they are, or as an earlier survey mapped them."""

import re
from functools import cached_property
from typing import Any

import torch
from torch import nn

from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint.tensors import unreadable
from weighbridge.checker.model import engines
from weighbridge.checker.model.describe import weights_of
from weighbridge.checker.model.engines.plain import is_distributed, local_shard
from weighbridge.checker.model.engines.transformers import config_value
from weighbridge.checker.model.padding import has_padding, padding_faults
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import Kind, LiveTensor
from weighbridge.checker.model.weights import LiveWeight, LocalTensor, Part, StoredLayout
from weighbridge.checker.names import unwrapped
from weighbridge.checker.pauses import paced
from weighbridge.checker.report import Cause
from weighbridge.checker.verify.surveying.builder import SurveyBuilder
from weighbridge.checker.verify.surveying.lookup import NameLookup, is_constant
from weighbridge.checker.verify.surveying.mapped import Mapped, MappedSoFar
from weighbridge.checker.verify.surveying.matching.by_value import CheckpointReader
from weighbridge.checker.verify.surveying.matching.entries import fitted
from weighbridge.checker.verify.surveying.matching.matcher import Matcher
from weighbridge.checker.verify.surveying.sealed import SealedModules

ADAPTER = "an adapter's weight, which the reference does not describe"
UNUSED = "the engine makes it and never reads it, and the reference has none"
_HEAD = re.compile(r"(?:^|\.)lm_head\.weight$")


class Visit:
    """The survey of one model."""

    def __init__(
        self,
        builder: SurveyBuilder,
        walk: Inventory,
        root: Any,
        lookup: NameLookup,
        source: CheckpointReader,
        *,
        scan: bool,
    ) -> None:
        self._scan = scan
        self._builder, self._walk, self._root, self._lookup = builder, walk, root, lookup
        self._matcher = Matcher(builder, lookup, source, root)
        self._describer = walk.describer(builder.model)
        self._holds_weights = re.compile(self._describer.family.attributes).search
        self._entries: dict[str, LiveTensor] = {}
        self._absent = self._matcher.absent
        self._skipped: set[str] = set()
        self._is_plain = False
        """No value decided how the module that was last visited maps."""
        self.taken: set[int] = set()
        """The ids of the walk's entries that have been dealt with."""
        self.width = 1

    def run(self, notes: dict[str, Mapped] | None) -> None:
        model = self._builder.model
        if isinstance(self._root, nn.Module):
            self._visit_modules(self._walk.modules(model), notes)
        for entry in paced(self._walk.entries):
            if entry.model == model and id(entry) not in self.taken and self._is_loose_weight(entry):
                prefix, dot, leaf = entry.name.rpartition(".")
                self._visit(prefix + dot, None, None, {leaf: entry.tensor})
        if self._absent:
            self._judge_absences()

    def _visit_modules(
        self, modules: list[tuple[str, nn.Module, nn.Module | None]], notes: dict[str, Mapped] | None
    ) -> None:
        places = ((prefix, module) for prefix, module, _ in modules)
        seals = SealedModules(self._builder, self._walk, self._lookup, self._matcher, places, scan=self._scan)
        known = self._add_again(notes.get(self._builder.model) if notes else None, seals)
        so_far = MappedSoFar() if notes is not None and known is None else None
        for prefix, module, parent in paced(modules):
            if known is not None and prefix in known.layouts:
                continue
            weights = weights_of(module)
            if (wrapped := module._modules.get("base_layer")) is not None:
                # A LoRA layer repeats its base layer's tensors, and only that one knows how they are sharded.
                weights = {leaf: one for leaf, one in weights.items() if one is not getattr(wrapped, leaf, None)}
            for attribute in seals.survey(prefix):
                weights.pop(attribute, None)
            if so_far is not None and seals.is_silent(prefix):
                self._visit_and_note(so_far, prefix, module, parent, weights, seals.layout_of(prefix))
            elif weights:
                self._visit(prefix, module, parent, weights, seals.layout_of(prefix))
        if notes is not None and so_far is not None and so_far.groups:
            notes[self._builder.model] = so_far.close()
        self.taken |= seals.taken
        self.width = max(self.width, seals.width)

    def _add_again(self, mapped: Mapped | None, seals: SealedModules) -> Mapped | None:
        """Adds the slices of the modules that an earlier survey mapped, unless a seal or a skip has come between."""
        entries = self._walk.by_name
        if mapped is None or not all(map(entries.__contains__, mapped.keys)):
            return None
        if not seals.are_as_before(mapped.layouts):
            return None
        self._builder.add_again(mapped, entries)
        self.taken.update(id(entries[key]) for key in mapped.keys)
        self.width = max(self.width, mapped.width)
        return mapped

    def _visit_and_note(
        self,
        so_far: MappedSoFar,
        prefix: str,
        module: nn.Module,
        parent: Any,
        held: dict[str, torch.Tensor],
        layout: str | None,
    ) -> None:
        if not held:
            so_far.layouts[prefix] = layout
            return
        absent, width, self.width, self._is_plain = len(self._absent), self.width, 1, False
        with self._builder.only_slices() as slices:
            self._visit(prefix, module, parent, held, layout)
        entries = [self._walk.by_name.get((self._builder.model, prefix + leaf)) for leaf in held]
        own = [entry for entry in entries if entry is not None and not entry.aliases]
        # A table of the module's, such as which experts it holds, may have decided the mapping.
        is_whole = len(own) == len(held) and not any(one is not None for one in module._buffers.values())
        if self._is_plain and is_whole and len(self._absent) == absent and so_far.add(prefix, layout, own, slices):
            so_far.width = max(so_far.width, self.width)
        self.width = max(self.width, width)

    def _judge_absences(self) -> None:
        matched = {id(entry) for name, entry in self._entries.items() if name not in self._absent}
        for name, (weight, leaf) in paced(list(self._absent.items())):
            entry = self._entries[name]
            if entry.excluded:
                self.taken.discard(id(entry))
            elif id(entry) not in matched:
                matched.add(id(entry))
                self._judge_absent(entry, weight, leaf)

    def _is_loose_weight(self, entry: LiveTensor) -> bool:
        """A tensor outside the modules' parameters that the reference knows, or any in a model made of no modules."""
        if entry.module is None or self._holds_weights(entry.name):
            return True
        name = self._lookup.renamed(unwrapped(entry.name))
        known = self._lookup.catalogue is not None and name in self._lookup.catalogue.index
        return known and not is_constant(name)

    def _visit(
        self, prefix: str, module: Any, parent: Any, held: dict[str, torch.Tensor], layout: str | None = None
    ) -> None:
        """`layout` is the module's kernel layout, if a seal shows it."""
        live = {leaf: local for leaf, tensor in held.items() if (local := self._local(prefix + leaf, tensor))}
        if not live:
            return
        weights = self._describer.weights(self._describer.layer(prefix, module, parent, live))
        for described in weights:
            described.kernel_layout = described.kernel_layout if layout is None else layout
        self._is_plain = not (len(weights) > 1 and has_padding(weights)) and all(map(self._maps_by_shapes, weights))
        for name, cause, detail in padding_faults(weights) if len(weights) > 1 else ():
            self._builder.find(name, cause, detail)
        for described in weights:
            described.doubt = described.doubt or described.kernel_layout
            for weight in fitted(self._lookup, described, self._walk.hints.placement):
                self.width = max(self.width, weight.width)
                self._matcher.match(weight, self._skipped)

    def _maps_by_shapes(self, weight: LiveWeight) -> bool:
        # Float32 is held against a reference's float16 in one of two ways, by what its values are.
        is_wide = any(local.tensor.dtype is torch.float32 for local in weight.tensors.values())
        return not (weight.zeros or weight.rewrite or weight.kernel_layout or (is_wide and self._has_float16))

    @cached_property
    def _has_float16(self) -> bool:
        return (
            any(spec.dtype == "float16" for spec in self._lookup.catalogue.specs) if self._lookup.catalogue else False
        )

    def _local(self, name: str, tensor: torch.Tensor) -> LocalTensor | None:
        model, walk = self._builder.model, self._walk
        inner = name
        if (entry := walk.by_name.get((model, name))) is None:
            inner = f"{name}._local_tensor" if is_distributed(tensor) else name
            entry = walk.by_name.get((model, inner)) or walk.left_out.get((model, inner))
        if entry is None:
            self._leave_wrapper(name)
            return None
        # Without a reference to say which names count, only a tied head's second name does.
        if id(entry) in self.taken and self._lookup.catalogue is None and not _HEAD.search(name):
            return None
        self.taken.add(id(entry))
        if (entry.excluded and unreadable(entry.tensor)) or (inner is name and not tensor.numel()):
            return None
        if entry.excluded:
            self._skipped.add(name)
        self._entries[name] = entry
        if inner is name:
            return LocalTensor(name, tensor)
        self.width = max(self.width, tensor.device_mesh.size())  # type: ignore[attr-defined]
        try:
            return local_shard(name, tensor)
        except BadInput as error:
            self._builder.leave_unmapped(name, str(error), entry.tensor.nbytes)
            return None

    def _leave_wrapper(self, name: str) -> None:
        for entry in self._walk.siblings((self._builder.model, f"{name}.")).values():
            self.taken.add(id(entry))
            self._builder.leave_unmapped(entry.name, "part of a tensor subclass of unknown layout", entry.tensor.nbytes)

    def _judge_absent(self, entry: LiveTensor, weight: LiveWeight, leaf: str) -> None:
        """A weight that the reference has under none of its names."""
        name, size = entry.name, entry.tensor.nbytes
        tied = _HEAD.search(name) and config_value(self._root, "tie_word_embeddings")
        if tied and self._lookup.find("model.embed_tokens.weight"):
            # A pipeline's last stage keeps a copy of the embedding as its head.
            part = Part("model.embed_tokens", weight.layouts[0].parts[0].span)
            self._matcher.match_as(weight, StoredLayout([part]), unwrapped(name))
        elif re.search(self._describer.family.unused, name):
            self._builder.leave_out(name, UNUSED, size)
        elif re.search(self._describer.family.zeros, name):
            self._builder.count(entry.tensor)
            if entry.tensor.any():
                self._builder.find(name, Cause.CHANGED, "it should be zero, since the reference has no such bias")
        elif "lora_" in name:
            self._builder.leave_out(name, ADAPTER, size)
        elif entry.is_runtime_scale or entry.is_marked or entry.is_reloaded_copy or self._is_computed(entry):
            self.taken.discard(id(entry))
        else:
            self._builder.leave_unmapped(name, "a live weight that is not in the reference", size)

    def _is_computed(self, entry: LiveTensor) -> bool:
        # An engine's own loaders fill parameters only.
        return entry.kind is Kind.BUFFER and (engines.has_loader(self._root) or is_constant(entry.name))
