"""The fingerprints of a module's tensors just after the step, and the live bytes held against them."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.probes import Probe, probe
from weighbridge.checker.fingerprint.tensors import Batch, as_bits
from weighbridge.checker.hints import Hints
from weighbridge.checker.model.bands import Grid, Mask, add_tensor, join
from weighbridge.checker.model.experts import ELSEWHERE, sources
from weighbridge.checker.model.walk.inventory import experts_of
from weighbridge.checker.model.walk.search import LiveTensor
from weighbridge.checker.model.weights import LiveWeight


def probes_of(entries: Mapping[str, LiveTensor]) -> dict[str, Probe]:
    return {name: probe(entry.tensor) for name, entry in entries.items()}


@dataclass(frozen=True, slots=True)
class Output:
    """One tensor."""

    dtype: torch.dtype
    shape: torch.Size
    turned: bool
    """It is read as its transpose, whose rows are the weight's outputs."""
    in_words: bool
    """Its one-byte elements are read four at a time, which is twice as fast. No checkpoint has to match these sums."""
    grid: Grid
    experts: tuple[int, ...]
    probe: Probe
    sums: Sums
    in_order: bool
    """Its rows are still in the order of the weight's outputs."""

    @property
    def bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def add(self, batch: Batch, tensor: torch.Tensor, limit: int) -> tuple[list[int], list[int]]:
        """The places of its sums, and of those that are followed by what the `limit` found."""
        view = tensor.mT if self.turned else tensor
        if not self.in_words:
            places = add_tensor(batch, self.grid, view, limit)
            return places, places if limit else []
        return _add_words(batch, self.grid, view), add_tensor(batch, self.grid, view, limit) if limit else []

    def fits(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype is self.dtype and tensor.shape == self.shape

    def same(self, other: "Output") -> bool:
        return self.grid == other.grid and self.dtype is other.dtype and np.array_equal(self.sums, other.sums)

    def labels(self, bands: Mask) -> set[str]:
        """The fused parts that these bands lie in. Empty if the layout does not show that."""
        starts = self.grid.edges()[:-1][bands]
        parts = self.grid.parts if self.in_order else ()
        return {label for label, start, stop in parts if ((start <= starts) & (starts < stop)).any()}


def outputs_of(entries: Mapping[str, LiveTensor], hints: Hints) -> dict[str, Output]:
    batch = Batch()
    outputs = add_outputs(entries, {}, {}, hints, batch)
    batch.collect()
    return outputs(probes_of(entries), ())


def add_outputs(
    entries: Mapping[str, LiveTensor],
    weights: Mapping[str, LiveWeight],
    earlier: Mapping[str, Output],
    hints: Hints,
    batch: Batch,
) -> Callable[[Mapping[str, Probe], Container[str]], dict[str, Output]]:
    """A tensor among `weights` is cut at the parts of its own.

    One that has an `earlier` output is read as that was, whatever its strides, so that their sums can be compared.
    What it returns takes the tensors' probes, and those of them that are in order, once the batch is collected.
    """
    pending = {}
    for attribute, entry in entries.items():
        tensor, weight, experts = entry.tensor, weights.get(attribute), experts_of(entry, hints)
        old = earlier.get(attribute)
        turned = _is_turned(tensor, bool(experts), weight.outputs if weight else 0, old)
        view = tensor.mT if turned else tensor
        has_rows = weight is not None and view.dim() - bool(experts) in (1, 2) and (view.dim() > 2 or not experts)
        parts = weight.rows(view.shape[bool(experts)]) if weight and has_rows else ()
        grid = Grid.over(view, bool(experts), parts)
        in_words = view.element_size() == 1 and view.dim() > 1 and not view.shape[-1] % 4
        if in_words:
            in_words = old.in_words if old and (old.dtype, old.grid) == (tensor.dtype, grid) else view.stride(-1) == 1
        places = _add_words(batch, grid, view) if in_words else add_tensor(batch, grid, view)
        pending[attribute] = (tensor.dtype, tensor.shape, turned, in_words, grid, experts), places
    return lambda probes, in_order: {
        name: Output(*form, probes[name], join(batch.collected, places).copy(), name in in_order)
        for name, (form, places) in pending.items()
    }


def _add_words(batch: Batch, grid: Grid, tensor: torch.Tensor) -> list[int]:
    *steps, last = tensor.stride()
    if last == 1 and not any(one % 4 for one in (tensor.data_ptr(), tensor.storage_offset(), *steps)):
        return add_tensor(batch, grid, tensor.view(torch.int32))
    words = as_bits(tensor).clone(memory_format=torch.contiguous_format).view(torch.int32)
    return [batch.add(piece._replace(temporary=True)) for piece in grid.pieces(words)]


def _is_turned(tensor: torch.Tensor, stacked: bool, outputs: int, old: Output | None) -> bool:
    if tensor.dim() != 2 + stacked or tensor.shape[-1] == 1 or outputs not in (0, tensor.shape[-1]):
        return False
    if old and old.fits(tensor) and tensor.shape[-1] != tensor.shape[-2]:  # Only its strides tell for a square.
        return old.turned
    return (tensor.stride(-2) == 1 and tensor.stride(-1) > 1) or (tensor.shape[-2] == 1 and outputs > 0)


@dataclass(slots=True)
class Reading:
    """A live tensor beside its output."""

    output: Output
    entry: LiveTensor | None
    experts: tuple[int, ...] = ()
    """Those that it holds now."""
    sums: Sums | None = None
    """None if it is gone, or has another form."""
    differs: Mask | None = None
    """The output's (matrices, bands), without experts that have left. None if there is nothing to compare."""
    non_finite: Mask | None = None
    """The matrices and the parts that hold a NaN or an infinity, as `differs`, if it was searched and there are any."""
    _places: Sequence[int] = ()
    _searched: Sequence[int] = ()

    @classmethod
    def begin(cls, output: Output, entry: LiveTensor | None, hints: Hints, batch: Batch, limit: int = 0) -> "Reading":
        """With a `limit` from `finite`, it is searched too."""
        if entry is None or not output.fits(entry.tensor):
            return cls(output, entry)
        experts = experts_of(entry, hints) if output.experts else ()
        experts = experts if len(experts) == len(output.experts) else output.experts
        places, searched = output.add(batch, entry.tensor, limit)
        return cls(output, entry, experts, _places=places, _searched=searched)

    def finish(self, collected: list[Sums]) -> None:
        if not self._places:
            return
        self.sums = join(collected, self._places)
        if any(collected[place + 1].any() for place in self._searched):
            found = [np.broadcast_to(collected[place + 1] != 0, collected[place].shape) for place in self._searched]
            self.non_finite = np.hstack(found)
        if not self.moved:
            self.differs = self.sums != self.output.sums
            return
        self.differs = np.zeros(self.sums.shape, np.bool_)
        for slot, source in enumerate(sources(self.output.experts, self.experts)):
            if source != ELSEWHERE:
                self.differs[source] |= self.sums[slot] != self.output.sums[source]

    @property
    def moved(self) -> bool:
        return self.experts != self.output.experts

    @property
    def same(self) -> bool:
        return self.differs is not None and not self.differs.any()


def read(outputs: Mapping[str, Output], entries: Mapping[str, LiveTensor], hints: Hints) -> dict[str, Reading]:
    batch = Batch()
    readings = {name: Reading.begin(output, entries.get(name), hints, batch) for name, output in outputs.items()}
    collected = batch.collect()
    for reading in readings.values():
        reading.finish(collected)
    return readings
