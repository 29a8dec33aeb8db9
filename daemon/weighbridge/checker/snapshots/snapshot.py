"""What the tensors were at one moment: fingerprints and addresses, and on request a copy."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from weighbridge.checker import fingerprint
from weighbridge.checker.fingerprint.finite import limit_of
from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.slabs import slabs
from weighbridge.checker.fingerprint.tensors import Batch, Piece, fingerprints
from weighbridge.checker.formats import Metadata, numbers
from weighbridge.checker.model.bands import Grid, add_tensor, join
from weighbridge.checker.model.seal.record import Seal, seal_of
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import Key, Kind, LiveTensor
from weighbridge.checker.pauses import paced
from weighbridge.checker.report import codec
from weighbridge.checker.snapshots.in_place import Jobs, Read
from weighbridge.checker.snapshots.saved_values import Where

_DOCUMENT = ("weighbridge.snapshot", 1)

NARROWER = (torch.bfloat16, torch.float16)
"""Engines cast a float32 RoPE table to one of these when they first use it."""
MAX_SCANNED_PARAMETER, MAX_SCANNED = 1 << 16, 1 << 24
"""Tensors up to these sizes have their NaNs and infinities noted. Masks hold such values by design."""

Place = tuple[str, int, tuple[int, ...]]
"""Device, address and strides."""


@dataclass(slots=True)
class Encoding:
    """A quantised weight, noted on the record of its codes."""

    format: str
    members: tuple[str, ...]
    shape: tuple[int, int, int]
    transposed: bool
    metadata: Metadata
    value_sums: Sums
    defect: str | None = None


@dataclass(slots=True, eq=False)
class Record:
    """One tensor. It holds no reference to it."""

    model: str
    name: str
    kind: Kind
    dtype: torch.dtype
    shape: torch.Size
    place: Place | None
    aliases: tuple[Key, ...]
    grid: Grid
    experts: tuple[int, ...]
    sums: Sums = field(init=False)
    encoding: Encoding | None = None
    non_finite: int | None = None
    """The fingerprint of where it held NaN or infinity, if that was looked for."""
    casts: Mapping[torch.dtype, int] | None = None

    @property
    def key(self) -> Key:
        return self.model, self.name

    @property
    def bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


@dataclass(slots=True, eq=False)
class Snapshot:
    """The reference for a compare. Only `name`, `tensors`, `bytes`, `values` and `to_document` are public."""

    name: str
    records: dict[Key, Record] = field(repr=False)
    left_out: dict[Key, str] = field(repr=False)
    holes: dict[Key, str] = field(repr=False)
    opaque: list[Key] = field(repr=False)
    """Quantised weights in a layout that no format knows."""
    values: Where | None = None
    copies: dict[Key, torch.Tensor] = field(default_factory=dict, repr=False)
    seals: dict[Key, Seal] = field(default_factory=dict, repr=False)
    """By tensor, its module's seal, which a restore puts back."""
    jobs: Jobs = field(default_factory=lambda: Jobs(()), repr=False)
    names: frozenset[Key] = field(default=frozenset(), repr=False)
    """Those of the records, and their aliases."""
    encoded: bytes = field(default=b"", repr=False)
    """Its document, if that was made ahead."""

    @property
    def tensors(self) -> int:
        return len(self.records)

    def to_document(self) -> bytes:
        """The fingerprints, without addresses or values, as versioned JSON."""
        document, self.encoded = self.encoded, b""
        if document:
            return document
        tensors = [
            {
                "model": record.model,
                "name": record.name,
                "dtype": str(record.dtype).removeprefix("torch."),
                "shape": list(record.shape),
                "band_rows": record.grid.band_rows,
                "sums": _packed(record.sums),
                **({"value_sums": _packed(record.encoding.value_sums)} if record.encoding else {}),
            }
            for record in paced(self.records.values())
        ]
        return codec.encode(*_DOCUMENT, {"name": self.name, "fingerprint": fingerprint.VERSION, "tensors": tensors})

    @property
    def bytes(self) -> int:
        return sum(record.bytes for record in self.records.values())


def _packed(sums: Sums) -> str:
    return base64.b64encode(sums.astype("<u8").tobytes()).decode()


def place_of(entry: LiveTensor) -> Place | None:
    tensor = entry.tensor
    if entry.is_copy or not tensor.numel():
        return None
    strides = tensor.stride()
    if 1 in tensor.shape:
        strides = tuple([step for length, step in zip(tensor.shape, strides, strict=True) if length > 1])
    return "cpu" if tensor.is_cpu else str(tensor.device), tensor.data_ptr(), strides


def total(collected: Sequence[Sums], places: Sequence[int]) -> int:
    return sum(int(collected[place][0, 0]) for place in places) & fingerprint.MASK


def where_non_finite(tensors: Sequence[torch.Tensor]) -> list[int]:
    """For each, the fingerprint of where it holds NaN or infinity."""
    return fingerprints(Piece(~tensor.detach().isfinite(), temporary=True) for tensor in tensors)


def beside(name: str, attribute: str) -> str:
    """The name of a sibling tensor."""
    holder, dot, _ = name.rpartition(".")
    return holder + dot + attribute


def take(name: str, walk: Inventory, *, by_value: bool = True) -> Snapshot:
    """`by_value`: also fingerprint what quantised weights decode to, so that another encoding is recognised."""
    left_out = {key: entry.excluded for key, entry in walk.left_out.items()}
    snapshot = Snapshot(name, {}, left_out, dict(walk.holes), [])
    batch, pending, weights = Batch(), [], []
    grids: dict[Key, Grid] = walk.notes().setdefault(f"grids at {walk.hints.placement}", {})
    for entry in walk.entries:
        tensor, grid = entry.tensor, grids.get(entry.key) or grids.setdefault(entry.key, Grid.of(entry, walk))
        experts = walk.experts_of(entry) if grid.experts else ()
        record = Record(
            *entry.key, entry.kind, tensor.dtype, tensor.shape, place_of(entry), entry.aliases, grid, experts
        )
        snapshot.records[entry.key] = record
        if seal := seal_of(entry.module):
            snapshot.seals[entry.key] = seal
        most = MAX_SCANNED_PARAMETER if entry.kind is Kind.PARAMETER else MAX_SCANNED
        scanned = by_value and tensor.dtype in numbers.WIDE_FLOATS and tensor.numel() <= most
        places = add_tensor(batch, grid, tensor, limit_of(tensor.dtype) if scanned else 0)
        pending.append((record, tensor if scanned else None, places, _add_casts(batch, entry)))
        weight, metadata, has_scales = walk.format_of(entry) if by_value else (None, Metadata(), False)
        if weight:
            weights.append((record, weight, metadata, batch.add_values(weight.coded())))
        elif has_scales:
            snapshot.opaque.append(entry.key)

    collected, odd = batch.collect(), {}
    for record, searched, places, casts in paced(pending):
        record.sums = join(collected, places)
        record.casts = {dtype: total(collected, parts) for dtype, parts in casts.items()} or None
        if searched is not None:
            record.non_finite = 0
            if any(collected[place + 1].any() for place in places):
                odd[record] = searched
    for record, where in zip(odd, where_non_finite(list(odd.values())), strict=True):
        record.non_finite = where
    for record, weight, metadata, place in weights:
        members, (sums, flaws) = tuple(beside(record.name, member) for member in weight.members), collected[place].T
        defect = weight.defect() if flaws.any() else None
        record.encoding = Encoding(weight.name, members, weight.shape, weight.transposed, metadata, sums, defect)
    snapshot.names = frozenset(walk.by_name)
    snapshot.jobs = Jobs(list(_reads(batch, walk.entries, [(record, places) for record, _, places, _ in pending])))
    return snapshot


def _reads(batch: Batch, entries: list[LiveTensor], taken: list[tuple[Record, list[int]]]) -> Iterator[Read]:
    flawed = (record for record, _ in taken if record.encoding and record.encoding.defect)
    defective = {(record.model, name) for record in flawed for name in record.encoding.members}  # type: ignore[union-attr]
    for entry, (record, places) in paced(zip(entries, taken, strict=True)):
        jobs = list(filter(None, map(batch.job_of, places)))
        if entry.identity and not entry.is_copy and len(jobs) == len(places):
            # A Python number may stand beside a lone scale, and a map says where experts belong.
            has_more = record.experts or ("scale" in record.name and record.shape.numel() == 1)
            yield Read(entry, jobs, record.sums, not (has_more or (defective and record.key in defective)))


def _add_casts(batch: Batch, entry: LiveTensor) -> dict[torch.dtype, list[int]]:
    table = entry.tensor
    if entry.kind is not Kind.NON_PERSISTENT or table.dtype is not torch.float32 or table.dim() != 2:
        return {}
    return {
        dtype: [
            batch.add(Piece(slab.to(dtype), *divmod(offset, table.shape[1]), temporary=True), checked=True)
            for offset, slab in slabs(table.detach())
        ]
        for dtype in NARROWER
    }
