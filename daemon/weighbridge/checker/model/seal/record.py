"""What a seal holds, and where seals are kept."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.model.bands import Mask
from weighbridge.checker.model.seal.outputs import Output
from weighbridge.checker.model.slices import Slice
from weighbridge.checker.model.weights import CODES, LiveWeight
from weighbridge.checker.report import Cause

MISPROCESSED = (Cause.NOT_POST_PROCESSED, Cause.POST_PROCESSED_TWICE)
MOST_COMPRESSION = 9
"""From float32 to four bits is eight."""


class Unit(NamedTuple):
    """What one checkpoint module supplies: a fused part of one expert, by their places in the seal's weights."""

    weight: int
    part: int
    slot: int


class Fault(NamedTuple):
    cause: Cause
    detail: str
    attribute: str
    """The module's tensor in which it showed."""
    units: frozenset[Unit] = frozenset()


class InputKey(NamedTuple):
    """All that decides a slice's fingerprint."""

    weight: int
    leaf: str
    offset: int
    axes: tuple[tuple[int, int], ...]
    """Lengths and strides, less those of length one before the columns."""
    corner: tuple[int, int]
    inner: tuple[int, int] | None

    @classmethod
    def of(cls, weight: int, leaf: str, tensor: torch.Tensor, piece: Slice) -> "InputKey":
        view = piece.view
        axes = [(length, step) for length, step in zip(view.shape[:-1], view.stride(), strict=False) if length > 1]
        axes.append((view.shape[-1], view.stride(-1)) if view.dim() > piece.stacked and view.shape[-1] > 1 else (1, 1))
        offset = int(view.storage_offset() - tensor.storage_offset())
        return cls(weight, leaf, offset, tuple(axes), (piece.box[0], piece.box[2]), piece.inner)


@dataclass(frozen=True, slots=True)
class Input:
    """A slice's band sums just before the step: an array of (experts, bands)."""

    part: int | None
    """None if it covers all of the weight's parts."""
    band_rows: int
    sums: Sums
    alternatives: Sums | None = None
    """For each expert, the whole sum of a second input from which the step made the same outputs."""
    non_finite: Mask | None = None
    """If it held any such value: (experts, 2), whether each had one, and whether that was a NaN."""

    def in_bands_of(self, band_rows: int, first_row: int) -> Sums:
        """`band_rows` is a multiple of its own."""
        if band_rows == self.band_rows:
            return self.sums
        firsts = band_starts(first_row // self.band_rows, self.sums.shape[1], band_rows // self.band_rows)
        return np.add.reduceat(self.sums, firsts, axis=1)


@functools.lru_cache(maxsize=256)
def band_starts(first: int, count: int, joined: int) -> npt.NDArray[np.intp]:
    """Among `count` bands from number `first` on, those that begin a band `joined` times as high."""
    return np.array([0, *range(joined - first % joined, count, joined)], np.intp)


Inputs = Mapping[InputKey, tuple[Input, ...]]


@dataclass(slots=True)
class Loads:
    """How many times a model has been given weights."""

    count: int = 0


@dataclass(frozen=True, slots=True)
class Seal:
    """One run of the engine's step over one module. It holds no reference to the module or its tensors."""

    weights: list[LiveWeight]
    """As they were before the step, named by attribute. Small tensors are copies, and the others have no memory."""
    inputs: Inputs
    outputs: Mapping[str, Output]
    """By attribute. Empty if the step changed nothing, so that the live bytes can be compared as they are."""
    forms: Mapping[str, tuple[torch.dtype, torch.Size]]
    """Those of the weights' tensors before the step."""
    changed: frozenset[str]
    """The weights' tensors that the step was seen to change or remove."""
    products: frozenset[str]
    """The tensors that it made."""
    plain: bool
    """No run of the step has moved this module's values to other places."""
    loads: Loads
    loads_then: int
    runs: int = 1
    faults: tuple[Fault, ...] = ()
    doubt: str = ""
    """Why its inputs may differ from a reference although nothing is wrong."""
    derived: Mapping[str, Output] = field(default_factory=dict)
    """The parent module's tensors that followed from this module's inputs, as MLA's `w_kc` does."""
    buffers: frozenset[str] = frozenset()
    """The module's persistent buffers before the step. They may be infinite by design."""

    @property
    def updated(self) -> bool:
        """Whether the model has been given weights since."""
        return self.loads.count != self.loads_then

    @property
    def provisional(self) -> bool:
        """The step ran before any load. Some loaders then copy in tensors that are already in the kernel's layout."""
        return not self.loads.count

    @property
    def holds_its_weights(self) -> bool:
        """False if the step put them where the seal does not reach, so that its inputs say nothing of live bytes."""
        before = sum(dtype.itemsize * shape.numel() for dtype, shape in self.forms.values())
        return sum(output.bytes for output in self.outputs.values()) * MOST_COMPRESSION > before

    def owners(self, attribute: str) -> Iterator[tuple[int, str]]:
        return owners_among(self.weights, attribute)

    def units(self, attribute: str, differs: Mask | None = None) -> frozenset[Unit]:
        """Those in the bands that differ, or in all of the tensor."""
        output = self.outputs.get(attribute)
        units: set[Unit] = set()
        for at, _ in self.owners(attribute):
            weight = self.weights[at]
            parts = range(len(weight.labels) or 1)
            for slot in range(len(weight.experts or (0,))):
                if differs is None or output is None:
                    units.update(Unit(at, part, slot) for part in parts)
                    continue
                own = differs[weight.first_slot + slot :][:1] if output.experts else differs
                bands = np.logical_or.reduce(own)
                if bands.any():
                    labels = output.labels(bands)
                    units.update(Unit(at, p, slot) for p in parts if not labels or weight.labels[p] in labels)
        return frozenset(units)


def owners_among(weights: Sequence[LiveWeight], attribute: str) -> Iterator[tuple[int, str]]:
    """The weights that a tensor is a part of, or was made from, and its leaf in each."""
    named = [(at, leaf, own.name) for at, weight in enumerate(weights) for leaf, own in weight.tensors.items()]
    if exact := [(at, leaf) for at, leaf, name in named if name == attribute]:
        return iter(exact)
    stem = attribute.replace(".", "_").partition("_")[0]
    mains = [(at, leaf, name) for at, leaf, name in named if leaf == weights[at].main_leaf]
    mains = [one for one in mains if one[1] in CODES] or mains
    return ((at, leaf) for at, leaf, name in mains if len(mains) == 1 or name.partition("_")[0] == stem)


# Kept with the modules and not with a checker, so that every checker in the process uses them.
SEALS: weakref.WeakKeyDictionary[nn.Module, Seal | Callable[[], Seal | None] | None] = weakref.WeakKeyDictionary()
"""A function has all that was read of its module, and makes the seal when that is first needed."""


def seal_of(module: nn.Module | None) -> Seal | None:
    if not SEALS or module is None:
        return None
    if callable(seal := SEALS.get(module)):
        seal = SEALS[module] = seal()
    return seal
