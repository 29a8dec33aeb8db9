"""The fingerprints of a model's whole tensors, with enough partial sums to tell where a difference lies."""

import base64
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from msgspec import Meta, Struct

from weighbridge.atomic import write_atomically
from weighbridge.checker import envelope, fingerprint
from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint.spec import Spec
from weighbridge.checker.report import Cause
from weighbridge.checker.report.codec import Natural
from weighbridge.checker.verify.reference.catalogue import Catalogue, CatalogueColumns, tensor_of
from weighbridge.checker.verify.reference.flaws import Flaw, flaw_in

VERSION = 2
"""Written only with a sender's faults, which a release that reads version 1 would ignore, and so pass."""
MAX_FILE_BYTES = 256 << 20
TRAINER = "the trainer"
"""The source of a manifest that was made from tensors in memory."""

MARK_SHIFT = 48
"""A mark is the top 16 bits of a band's fingerprint. Marks only place a fault: a pass takes all 64 bits."""


def marks_of(sums: np.ndarray) -> np.ndarray:
    return (sums >> np.uint64(MARK_SHIFT)).astype(np.uint16)


@dataclass(frozen=True, slots=True)
class ManifestEntry:
    """One entry's fingerprints."""

    name: str
    spec: Spec
    sums: np.ndarray
    """uint64, one for each of `spec.dtypes`."""
    marks: np.ndarray
    """uint16 of shape (spec.marked, spec.marks): the row bands, then the column bands."""
    flaw: Flaw | None = None
    scanned: bool = True
    """False in a manifest of the first release, which did not look for flaws."""

    @classmethod
    def of_bands(cls, name: str, spec: Spec, bands: np.ndarray) -> Self:
        """`bands` is uint64 of shape (len(spec.dtypes), spec.marks + len(Flaw))."""
        sums, marks = bands[:, : spec.axes[0].bands].sum(axis=1), marks_of(bands[: spec.marked, : spec.marks])
        return cls(name, spec, sums, marks, flaw_in(bands))


class SenderFault(Struct, frozen=True):
    """What the trainer found wrong with a tensor on its way out. An engine that holds what was sent is then wrong."""

    tensor: str
    cause: Cause | None
    """None if the tensor could not be checked."""
    detail: str


class Merges(NamedTuple):
    """What a PEFT trainer's weights become when its adapter is merged."""

    forms: "list[Manifest]"
    """The tensors that merging changes, once for each way in which it may round."""
    adapter: list[str]
    """The tensors that merging does away with."""
    already: bool
    """The manifest's own weights had the adapter merged into them."""


class _Merges(Struct):
    forms: Annotated[list[str], Meta(max_length=4)]
    """Documents, in base 64."""
    adapter: list[str]
    already: bool


class _Header(Struct):
    fingerprint: int
    source: str
    notes: list[str]
    catalogue: CatalogueColumns
    sums: Natural
    """How many the numbers begin with. The marks follow them."""
    flaws: dict[str, Flaw] | None = None
    config: dict[str, Any] = {}
    scalings: dict[str, float] = {}


class _TrainerHeader(_Header):
    faults: list[SenderFault] = []
    merges: _Merges | None = None


class Manifest:
    """What a model's weights should be. Make one with `manifest_of_checkpoint` or `weighbridge.trainer`."""

    def __init__(
        self,
        catalogue: Catalogue,
        sums: np.ndarray,
        marks: np.ndarray,
        source: str = "",
        notes: Sequence[str] = (),
        *,
        flaws: dict[str, Flaw] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.flaws = flaws
        """By entry. None if they were not looked for."""
        self.catalogue = catalogue
        self.source = source
        self.notes = list(notes)
        self.config = config or {}
        """The model's config. Empty if its maker had none."""
        self.scalings: dict[str, float] = {}
        """By the name of each LoRA adapter's A factor: what the product is multiplied by."""
        self.faults: list[SenderFault] = []
        self.merges: Merges | None = None
        self._sums = sums
        self._marks = marks
        self._sum_starts = [0, *accumulate(len(spec.dtypes) for spec in catalogue.specs)]
        self._mark_starts = [0, *accumulate(spec.marked * spec.marks for spec in catalogue.specs)]
        if (self._sum_starts[-1], self._mark_starts[-1]) != (len(sums), len(marks)):
            raise ValueError("the fingerprints do not fit the list of tensors")

    @classmethod
    def of_entries(cls, entries: Iterable[ManifestEntry], source: str = "", notes: Sequence[str] = ()) -> Self:
        ordered = sorted(entries, key=lambda entry: entry.name)
        catalogue = Catalogue([entry.name for entry in ordered], [entry.spec for entry in ordered])
        sums = np.frombuffer(b"".join(entry.sums.tobytes() for entry in ordered), np.uint64)
        marks = np.frombuffer(b"".join(entry.marks.tobytes() for entry in ordered), np.uint16)
        flaws = {entry.name: entry.flaw for entry in ordered if entry.flaw}
        return cls(catalogue, sums, marks, source, notes, flaws=flaws if all(one.scanned for one in ordered) else None)

    @cached_property
    def tensor_count(self) -> int:
        return len(set(map(tensor_of, self.catalogue.names)))

    @cached_property
    def total_bytes(self) -> int:
        return sum(spec.bytes for spec in self.catalogue.specs)

    def entry(self, name: str) -> ManifestEntry:
        at = self.catalogue.index[name]
        spec = self.catalogue.specs[at]
        marks = self._marks[self._mark_starts[at] : self._mark_starts[at + 1]].reshape(spec.marked, spec.marks)
        sums = self._sums[self._sum_starts[at] : self._sum_starts[at + 1]]
        return ManifestEntry(name, spec, sums, marks, (self.flaws or {}).get(name), self.flaws is not None)

    def fingerprint(self, name: str, dtype: str, shape: tuple[int, ...]) -> int | None:
        """The fingerprint of an entry held in `dtype`. None if the manifest has no such entry in that form."""
        at = self.catalogue.index.get(name)
        if at is None:
            return None
        spec = self.catalogue.specs[at]
        if shape != spec.shape or dtype not in spec.dtypes:
            return None
        return self._sums.item(self._sum_starts[at] + spec.dtypes.index(dtype))

    @property
    def surveyed(self) -> Catalogue:
        """All that an engine may hold. A module that PEFT saves whole has its usual name only once it is merged."""
        own = self.catalogue
        if self.merges is None:
            return own
        merged = self.merges.forms[0].catalogue
        both = dict(zip(merged.names, merged.specs, strict=True)) | dict(zip(own.names, own.specs, strict=True))
        return Catalogue(sorted(both), [both[name] for name in sorted(both)])

    def merged(self, form: int) -> "Manifest":
        """The manifest of the model with its adapter merged, in one of `merges.forms`."""
        if self.merges is None:
            return self
        changed, gone = self.merges.forms[min(form, len(self.merges.forms) - 1)], set(self.merges.adapter)
        kept = [n for n in self.catalogue.names if n not in changed.catalogue.index and tensor_of(n) not in gone]
        entries = [*map(self.entry, kept), *map(changed.entry, changed.catalogue.names)]
        notes = [*self.notes, "the engine holds no adapter, so it was held against the merged weights"]
        manifest = Manifest.of_entries(entries, self.source, notes)
        manifest.config, manifest.faults = self.config, self.faults
        return manifest

    def to_document(self) -> bytes:
        kind = _TrainerHeader if self.faults or self.merges else _Header
        header = kind(fingerprint.VERSION, self.source, self.notes, self.catalogue.to_columns(), len(self._sums))
        header.flaws = self.flaws
        header.config = dict(self.config)
        header.scalings = self.scalings
        if isinstance(header, _TrainerHeader):
            header.faults = self.faults
            if self.merges:
                forms = [base64.b64encode(form.to_document()).decode() for form in self.merges.forms]
                header.merges = _Merges(forms, self.merges.adapter, self.merges.already)
        numbers = self._sums.astype("<u8").tobytes() + self._marks.astype("<u2").tobytes()
        return envelope.pack("manifest", VERSION if self.faults else 1, header, numbers)

    @classmethod
    def from_document(cls, document: bytes) -> Self:
        manifest, merges = cls._unpacked(document)
        if merges is not None:
            try:
                forms: list[Manifest] = [cls._unpacked(base64.b64decode(form))[0] for form in merges.forms]
            except ValueError as error:
                raise BadInput(f"the manifest's merged weights are malformed: {error}") from error
            manifest.merges = Merges(forms, merges.adapter, merges.already) if forms else None
        return manifest

    @classmethod
    def _unpacked(cls, document: bytes) -> tuple[Self, _Merges | None]:
        with envelope.unpacked("manifest", VERSION, document, _TrainerHeader) as (header, numbers):
            if header.fingerprint != fingerprint.VERSION:
                raise BadInput("the manifest holds fingerprints of a kind that this release cannot make")
            sums = np.frombuffer(numbers, "<u8", header.sums)
            marks = np.frombuffer(numbers[sums.nbytes :], "<u2")
            manifest = cls(
                Catalogue.from_columns(header.catalogue),
                sums,
                marks,
                header.source,
                header.notes,
                flaws=header.flaws,
                config=header.config,
            )
            manifest.scalings, manifest.faults = header.scalings, header.faults
            return manifest, header.merges

    def save(self, path: str | Path) -> None:
        """Writes the file whole or not at all."""
        path = Path(path).expanduser()
        try:
            write_atomically(path, self.to_document())
        except OSError as error:
            raise BadInput(f"cannot write {path}: {error.strerror}") from error

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            with Path(path).expanduser().open("rb") as file:
                if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                    raise BadInput(f"this is not a manifest: it is larger than {MAX_FILE_BYTES >> 20} MiB")
                return cls.from_document(file.read(os.fstat(file.fileno()).st_size or MAX_FILE_BYTES))
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from error
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from error

    def __repr__(self) -> str:
        return f"<Manifest of {self.source or 'a model'}: {self.tensor_count} tensors, {self.total_bytes} bytes>"
