"""Repair from a checkpoint.

A tensor that the engine holds as it is stored is written in place, through the slices that a survey reads. What the
engine made of its weights, by repacking, requantising or deriving, only its own loader can make again.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from weighbridge.checker.errors import WrongState
from weighbridge.checker.fingerprint.tensors import as_bits
from weighbridge.checker.model.derived import source_module
from weighbridge.checker.model.describe import modules_of, weights_of
from weighbridge.checker.model.engines import POWER_OF_TWO_FLAGS
from weighbridge.checker.model.engines.transformers import renaming_of
from weighbridge.checker.model.seal.hooks import reloading
from weighbridge.checker.model.seal.record import seal_of
from weighbridge.checker.model.slices import Slice
from weighbridge.checker.model.walk.search import LiveTensor
from weighbridge.checker.model.weights import Unmappable
from weighbridge.checker.pauses import paced
from weighbridge.checker.report import TARGET
from weighbridge.checker.snapshots.saved_values import copy_bits
from weighbridge.checker.verify.reference.catalogue import tensor_of
from weighbridge.checker.verify.surveying.builder import CHUNK_ELEMENTS
from weighbridge.checker.verify.surveying.lookup import NameLookup
from weighbridge.checker.verify.surveying.matching.by_value import CheckpointReader
from weighbridge.checker.verify.surveying.matching.entries import entries_for, layout_in
from weighbridge.checker.verify.surveying.measuring import stored_rows
from weighbridge.checker.verify.surveying.plan import SurveyPlan
from weighbridge.checker.verify.surveying.rank import Unread

Loader = Callable[[Iterable[tuple[str, torch.Tensor]], Sequence[nn.Module]], None]
"""Loads named checkpoint tensors into the target model, and post-processes the modules that they belong to."""


class CheckpointRepair:
    def __init__(
        self,
        checker: Any,
        plan: SurveyPlan,
        wrong: Collection[str] | None,
        outdated: Collection[str],
        loader: Loader | None,
    ) -> None:
        """Finds what to write, and changes nothing. `wrong` has checkpoint or live names; None: any may be wrong."""
        if plan.catalogue is None or plan.checkpoint is None:
            raise WrongState("the plan names no checkpoint")
        self._catalogue, self._path, self._outdated = plan.catalogue, plan.checkpoint, set(outdated)
        self._source, self._loader = CheckpointReader(plan.checkpoint), loader
        self._wrong = None if wrong is None else set(wrong)
        # Without the checkpoint, mapping compares no values.
        mapped = Unread(checker, replace(plan, checkpoint=None, scanned=False))
        self._walk = mapped.walk
        self.sizes: dict[str, int] = {}
        """By the engine's name of each tensor that is to be written."""
        self._in_place: list[tuple[Slice, int]] = []
        self._settled: set[str] = set()
        """Names of either kind that need no loader."""
        self._modules: dict[nn.Module, list[str]] = {}
        """Those to reload, and their entries in the checkpoint."""
        try:
            with torch.no_grad():
                self._plan_in_place(piece for group, piece in mapped.builder.slices() if not group.doubt)
            self._plan_reloads()
        except Unmappable as reason:
            raise WrongState(str(reason)) from None

    def write(self) -> None:
        with torch.no_grad():
            for piece, at in self._in_place:
                for live, right in self._differing(piece, at):
                    copy_bits(live, right)
            if self._modules and self._loader:
                with reloading(self._walk.models[TARGET]):
                    self._loader(self._stored_tensors(), list(self._modules))

    def _plan_in_place(self, slices: Iterable[Slice]) -> None:
        holders: dict[int, list[LiveTensor]] = {}
        for one in self._walk.entries:
            if not one.is_copy:
                holders.setdefault(one.tensor.untyped_storage().data_ptr(), []).append(one)
        for piece in paced(slices):
            # A slice may be a copy, as of scales that were unpacked, and writing to that would mend nothing.
            sharing = holders.get(piece.view.untyped_storage().data_ptr(), ())
            entry = next((one for one in sharing if _holds(one.tensor, piece.view)), None)
            if entry is None or piece.inner:
                continue
            is_named = self._wrong is None or not self._wrong.isdisjoint(_names_of(entry))
            for at, name in enumerate(piece.names):
                if is_named or tensor_of(name) in (self._wrong or ()):
                    self._require_current([name])
                    self._settled.update((tensor_of(name), *_names_of(entry)))
                    if size := sum(live.nbytes for live, _ in self._differing(piece, at)):
                        self._in_place.append((piece, at))
                        self.sizes[entry.name] = self.sizes.get(entry.name, 0) + size

    def _differing(self, piece: Slice, at: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Live views, and the checkpoint's values for each."""
        view, name = (piece.view[at] if piece.stacked else piece.view).detach(), piece.names[at]
        if (stored := self._catalogue.get(name)) is None:
            return
        top, bottom, left, right = piece.box
        view = view if view.dim() > 1 else view[None]
        rows, step = (bottom - top) // len(view), max(1, CHUNK_ELEMENTS // view[0].numel())
        for first in paced(range(0, len(view), step)):
            live = view[first : first + step]
            box = top + first * rows, top + (first + len(live)) * rows, left, right
            values = stored_rows(self._source, name, stored, box, live).reshape(live.shape)
            if not torch.equal(as_bits(values), as_bits(live)):
                yield live, values

    def _plan_reloads(self) -> None:
        root, left = self._walk.models.get(TARGET), None if self._wrong is None else self._wrong - self._settled
        if left == set() or not isinstance(root, nn.Module):
            return
        entries: dict[nn.Module | None, list[LiveTensor]] = {}
        chosen: set[nn.Module | None] = set()
        for entry in (one for one in self._walk.entries if one.model == TARGET):
            is_derived = entry.derived is not None and entry.derived.reloaded
            module = source_module(entry.module, entry.attribute) if is_derived else entry.module
            entries.setdefault(module, []).append(entry)
            seal = seal_of(entry.module)
            is_made = self._walk.is_loaded(entry) or (seal is not None and entry.attribute in seal.outputs)
            if is_made and (entry.name not in self._settled if left is None else not left.isdisjoint(_names_of(entry))):
                chosen.add(module)
        for module, names in self._entries_by_module(root):
            if names and (module in chosen or not (left or set()).isdisjoint(map(tensor_of, names))):
                self._require_current(names)
                if self._loader is None:
                    raise WrongState(f"{tensor_of(names[0])} is not held as it is stored, and the engine has no loader")
                if any(getattr(one, flag, False) for one in module.parameters(False) for flag in POWER_OF_TWO_FLAGS):
                    # The engine takes such scales for converted already, so its own reload goes wrong too.
                    raise WrongState(f"{tensor_of(names[0])} was requantised to UE8M0, so only kept values repair it")
                self._modules[module] = names
                self.sizes |= {entry.name: entry.tensor.nbytes for entry in entries.get(module, ())}

    def _entries_by_module(self, root: nn.Module) -> Iterator[tuple[nn.Module, list[str]]]:
        """All that the checkpoint has for each module, since a module is post-processed whole."""
        describer = self._walk.describer(TARGET)
        lookup = NameLookup(self._catalogue, renaming_of(root), describer.family)
        siblings: dict[str, list[str]] = {}
        for name in self._catalogue.names:
            siblings.setdefault(_holder_of(name), []).append(name)
        for prefix, module, parent in paced(list(modules_of(root))):
            if (seal := seal_of(module)) is not None:
                weights = seal.weights
            else:
                weights = describer.weights(describer.layer(prefix, module, parent)) if weights_of(module) else []
            holders: dict[str, None] = {}
            for weight in weights:
                for part in (layout_in(lookup, weight) or weight.layouts[0]).parts:
                    for leaf in {"weight", *weight.tensors}:
                        names, _ = entries_for(lookup, weight, part, leaf) or ([], None)
                        holders.update(dict.fromkeys(map(_holder_of, names)))
            yield module, [name for holder in holders for name in siblings.get(holder, ())]

    def _stored_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """One at a time, and stacks of experts whole, as a loader gets them from disk."""
        tensors: dict[str, dict[str, None]] = {}
        for name in (name for names in self._modules.values() for name in names):
            tensors.setdefault(tensor_of(name), {})[name] = None
        for tensor, entries in tensors.items():
            names = [tensor] if tensor in entries else [f"{tensor}[{expert}]" for expert in range(len(entries))]
            values = [self._source.read(name, self._catalogue.specs[self._catalogue.index[name]]) for name in names]
            yield tensor, values[0] if tensor in entries else torch.stack(values)

    def _require_current(self, names: Iterable[str]) -> None:
        if (name := next((name for name in names if name in self._outdated), None)) is not None:
            raise WrongState(f"checkpoint {self._path} is of another version: its {name} is not the reference's")


def _names_of(entry: LiveTensor) -> list[str]:
    return [entry.name, *(name for _, name in entry.aliases)]


def _holder_of(entry: str) -> str:
    return tensor_of(entry).rpartition(".")[0]


def _holds(tensor: torch.Tensor, view: torch.Tensor) -> bool:
    """For a view of the same storage: whether it begins within the tensor."""
    extent = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return 0 <= view.data_ptr() - tensor.data_ptr() < extent * tensor.element_size()
