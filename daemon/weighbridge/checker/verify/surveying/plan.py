"""What every rank is told before a survey. It holds no fingerprint, so a rank cannot echo the right answer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from weighbridge.checker import envelope
from weighbridge.checker.verify.reference.catalogue import Catalogue, CatalogueColumns
from weighbridge.checker.verify.reference.manifest import Manifest

VERSION = 1


class _Header(Struct):
    catalogue: CatalogueColumns | None
    checkpoint: str
    skip: tuple[str, ...]
    scanned: bool = False
    measure: tuple[str, ...] = ()
    config: dict[str, Any] = {}


@dataclass(frozen=True)
class SurveyPlan:
    catalogue: Catalogue | None
    """The reference's tensors. None when replicas are compared, and the ranks name their tensors unaided."""
    checkpoint: str | None = None
    """Where a rank that requantised its weights may read the values that they came from."""
    skip: tuple[str, ...] = ()
    scanned: bool = False
    """The reference knows which of its entries are not finite, so the ranks need not look."""
    measure: tuple[str, ...] = ()
    """Tensors that were found wrong. With any, a rank only says how far each is from the checkpoint's values."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The reference's config, against which a rank holds its settings and tables."""

    @classmethod
    def make(cls, manifest: Manifest | None, checkpoint: str | Path | None = None, skip: Iterable[str] = ()) -> Self:
        patterns = (skip,) if isinstance(skip, str) else tuple(skip)
        catalogue, scanned = (manifest.surveyed, manifest.flaws is not None) if manifest else (None, False)
        return cls(
            catalogue,
            str(checkpoint) if checkpoint else None,
            patterns,
            scanned,
            config=manifest.config if manifest else {},
        )

    def to_document(self) -> bytes:
        catalogue = self.catalogue.to_columns() if self.catalogue else None
        header = _Header(catalogue, self.checkpoint or "", self.skip, self.scanned, self.measure, dict(self.config))
        return envelope.pack("survey plan", VERSION, header)

    @classmethod
    def from_document(cls, document: bytes) -> Self:
        with envelope.unpacked("survey plan", VERSION, document, _Header) as (header, _):
            catalogue = None if header.catalogue is None else Catalogue.from_columns(header.catalogue)
            return cls(catalogue, header.checkpoint or None, header.skip, header.scanned, header.measure, header.config)
