"""Fingerprints of torch tensors, of any dtype and strides, on any device."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint import MASK, devices
from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.fingerprint.cpu import openmp
from weighbridge.checker.fingerprint.cpu.decoding import ValueWork
from weighbridge.checker.fingerprint.cpu.sums import Work
from weighbridge.checker.fingerprint.cpu.threads import idle
from weighbridge.checker.fingerprint.devices.mapped import is_unmapped
from weighbridge.checker.fingerprint.devices.queue import DeviceQueue
from weighbridge.checker.fingerprint.devices.reads import INTEGERS, BitsRead, ValuesRead
from weighbridge.checker.fingerprint.jobs import Job, Table, steps_of, sums_for
from weighbridge.checker.fingerprint.keys import Sums, column_keys, row_keys
from weighbridge.checker.pauses import is_sliced, paced, pause_point

COPY_BYTES = 8 << 20
"""The most that is copied at once, for the rare layouts that the kernels cannot step through."""
_FIRST_KEY_INVERSE = pow(int(row_keys(0, 1)[0]) * int(column_keys(0, 1)[0]), -1, 2**64)


class Piece(NamedTuple):
    """A shard whose corner is at (row, col) of the whole tensor."""

    tensor: torch.Tensor
    row: int = 0
    col: int = 0
    band_rows: int = 0
    """One sum for each band of this many rows of the whole tensor. 0: one sum."""
    stacked: bool = False
    """The first dimension counts separate matrices, each keyed from (row, col)."""
    temporary: bool = False
    """Read it at once and keep no reference, so that a generator of chunks needs bounded memory."""


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is the strided memory that it points to, and not a wrapper around other tensors."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def unreadable(tensor: torch.Tensor) -> str | None:
    """Why the tensor's bytes cannot be read, if they cannot."""
    if torch.nn.parameter.is_lazy(tensor):
        return "it is not initialised yet"
    if not is_plain(tensor):
        return f"it does not show its bytes ({type(tensor).__name__}, {tensor.layout})"
    if tensor.is_meta:
        return "it is on the meta device"
    count = tensor.numel()
    if not count:
        return None
    if not tensor.is_contiguous():
        count = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    try:
        present = tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + count) * tensor.element_size()
        if not (present and tensor.data_ptr()):
            return "its memory has been freed"
    except RuntimeError:
        return "it has no storage"
    return "its memory has been unmapped" if is_unmapped(tensor) else None


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers. A complex128 tensor gains a last dimension of 2."""
    tensor = tensor.as_subclass(torch.Tensor).detach()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if tensor.element_size() == 16:
        tensor = torch.view_as_real(tensor)
    return tensor.view(INTEGERS[tensor.element_size()])


class Batch:
    """Sums of many pieces: one threaded pass over those on the CPU, and one wait for each other device."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._tables: list[Table] = []
        self._in_place: dict[int, Job] = {}
        """The jobs that read a whole piece where it lies, by their first sum."""
        self._alive: list[torch.UntypedStorage] = []
        self._values: ValueWork | None = None
        self._queues: dict[torch.device, DeviceQueue] = {}
        self._early: list[tuple[int, Sums]] = []
        self._places: list[tuple[int, int, int]] = []
        self.size = 0
        """The number of sums."""
        self.collected: list[Sums] = []
        """What `collect` has returned."""

    def add(self, piece: Piece, *, checked: bool = False, limit: int = 0) -> int:
        """Returns the place of the piece's sums in `collect()`. `checked`: `unreadable` has just said no.

        With a `limit` from `finite`, the next place has a number for each matrix, which is 0 if all of it is finite.
        """
        pause_point()
        tensor, row, col, band_rows, stacked, temporary = piece
        if not checked and (reason := unreadable(tensor)):
            raise BadInput(f"the tensor cannot be fingerprinted: {reason}")
        matrices, bands, band_rows = sums_for(tensor.shape, stacked, row, col, band_rows)
        place, out = len(self._places), self._reserve(matrices, bands)
        found = self._reserve(matrices, 1) if limit else 0
        if tensor.numel():
            self._read(
                tensor, stacked, Job(0, 0, 0, 0, 0, 0, 0, 0, row, col, band_rows, bands, out, limit, found), temporary
            )
        return place

    def add_values(self, coded: Coded) -> int:
        """The place of two sums for each matrix: the fingerprint of its values, and one that is 0 if it has no flaws.

        Add the bits of its codes first. A GPU then reads them once for both.
        """
        pause_point()
        assert coded.scales is not None, "values with no scales are their own bits"
        matrices, rows, cols = coded.shape
        coded.check(matrices - 1, range(rows), range(cols))
        if reason := next(filter(None, (unreadable(field.tensor) for field in coded.fields if field)), None):
            raise BadInput(f"the weight cannot be decoded: {reason}")
        if self.on_host(coded.codes.tensor):
            self._values = self._values or ValueWork()
            self._values.add(coded, self._reserve(matrices, 2))
        else:
            self._queue(coded.device).add(ValuesRead(coded.for_kernels(), self._reserve(matrices, 2)))
        return len(self._places) - 1

    def job_of(self, place: int) -> Job | None:
        """What reads a piece where it lies. None if the piece had to be copied."""
        return self._in_place.get(self._places[place][0])

    def add_jobs(self, table: Table, tensors: Sequence[torch.Tensor], size: int) -> int:
        """Reads again by jobs of an earlier batch, a row for each. Returns the place of their `size` sums.

        Each job comes with the tensor that it reads from, which must be the same view of the same memory as it was.
        """
        table = table.copy()
        table[:, Job._fields.index("out")] += self._reserve(1, size)
        with torch._C.DisableTorchFunctionSubclass():
            on_host = np.fromiter(map(self.on_host, tensors), np.bool_, len(tensors))
            self._alive += map(torch.Tensor.untyped_storage, tensors)
        self._tables.append(table[on_host])
        for job, tensor in paced(
            zip(map(Job._make, table[~on_host].tolist()), itertools.compress(tensors, ~on_host), strict=True)
        ):
            view = tensor.detach()
            if skipped := (job.address - view.data_ptr()) // job.width:
                view = view.as_strided((1,), (1,), view.storage_offset() + skipped)
            self._queue(view.device).add(BitsRead(job, view))
        return len(self._places) - 1

    def launch(self) -> None:
        """Has the devices read now what has been added, and does not wait for them."""
        for queue in self._queues.values():
            queue.launch()

    def collect(self, meanwhile: Callable[[], object] = idle) -> list[Sums]:
        """For each piece, an array of (matrices, bands). `meanwhile` is called once, before the sums are ready."""
        if is_sliced():  # It may pause, and the engine must not run while threads or a device read its weights.
            meanwhile()
            meanwhile = idle
        self.launch()
        sums = np.zeros(self.size, np.uint64)
        on_host: list[list[Job] | Table] = [*self._tables, self._jobs]
        for jobs in filter(len, on_host):
            Work(jobs).add_all(sums, openmp.team(), meanwhile)
            meanwhile = idle
        meanwhile()
        if self._values:
            self._values.add_all(sums, openmp.team())
        for start, part in itertools.chain(self._early, *(queue.collect() for queue in self._queues.values())):
            sums[start : start + len(part)] += part
        self.collected = [
            sums[start : start + count * bands].reshape(count, bands) for start, count, bands in paced(self._places)
        ]
        return self.collected

    def recorded(self) -> tuple[Sequence[Job], Sequence[tuple[int, int, int]]] | None:
        """Its jobs, and each place's first sum, matrices and bands. None if it has more than jobs on the CPU."""
        return None if self._tables or self._values or self._queues or self._early else (self._jobs, self._places)

    def host_work(self) -> Work:
        """What `collect` would read on the CPU, for a caller that reads it in slices and keeps the memory alive."""
        return Work(self._jobs)

    def on_host(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu

    def _queue(self, device: torch.device) -> DeviceQueue:
        if device not in self._queues:
            self._queues[device] = DeviceQueue(device, devices.kernel_for(device))
        return self._queues[device]

    def _reserve(self, matrices: int, bands: int) -> int:
        self._places.append((self.size, matrices, bands))
        self.size += matrices * bands
        return self.size - matrices * bands

    def _read(self, tensor: torch.Tensor, stacked: bool, place: Job, temporary: bool) -> None:
        """`place` gives the keys and the sums; its first eight fields are filled in here."""
        width = tensor.element_size()
        if width == 16 or tensor.is_conj() or tensor.is_neg():
            bits = as_bits(tensor)
            if width == 16:
                bits = bits.flatten(-2) if tensor.dim() > stacked else bits
                place = place._replace(col=2 * place.col)
            self._read(bits, stacked, place, True)
            return
        if (steps := steps_of(tensor.shape, tensor.stride(), stacked)) is None:
            self._read_in_parts(as_bits(tensor), stacked, place)
            return
        job = Job._make((tensor.data_ptr(), width, *steps, *place[8:]))
        if not temporary:
            self._in_place[job.out] = job
        if not self.on_host(tensor):
            self._queue(tensor.device).add(BitsRead(job, tensor.detach()), at_once=temporary)
        elif temporary:
            sums = np.zeros(job.end - job.out, np.uint64)
            Work([job.moved(job.out)]).add_all(sums, openmp.team())
            self._early.append((job.out, sums))
        else:
            self._jobs.append(job)
            self._alive.append(tensor.untyped_storage())

    def _read_in_parts(self, bits: torch.Tensor, stacked: bool, place: Job) -> None:
        each = bits[0].numel()
        step = COPY_BYTES // (each * bits.element_size())
        for first in range(0, len(bits), step or 1):
            if stacked:
                moved = place._replace(out=place.out + first * place.bands, found=place.found + first)
            else:
                row = place.row + first * (each // bits.shape[-1])
                moved = place._replace(row=row, out=place.out + row // place.band_rows - place.row // place.band_rows)
            if step:
                self._read(bits[first : first + step].contiguous(), stacked, moved, True)
            else:
                self._read(bits[first], False, moved, True)


def band_sums(pieces: Iterable[Piece]) -> list[Sums]:
    """For each piece, an array of (matrices, bands). The first band is number `row // band_rows` of the whole."""
    batch = Batch()
    for piece in pieces:
        batch.add(piece)
    return batch.collect()


def fingerprints(pieces: Iterable[Piece]) -> list[int]:
    return [int(sums.sum(dtype=np.uint64)) for sums in band_sums(pieces)]


def fingerprint(tensor: torch.Tensor, row: int = 0, col: int = 0) -> int:
    return fingerprints([Piece(tensor, row, col)])[0]


def value_from(sums: Sums, dtype: torch.dtype) -> torch.Tensor:
    """A tensor of one element of up to 4 bytes, on the CPU, from its fingerprint. That spares a wait for its device."""
    bits = int(sums[0, 0]) * _FIRST_KEY_INVERSE & MASK
    return torch.tensor([bits], dtype=torch.int64, device="cpu").view(dtype)[:1]


def shard_pieces(tensor: torch.Tensor, start: Sequence[int], whole: Sequence[int]) -> list[Piece]:
    """Pieces for the box that begins at `start` in a tensor of shape `whole`."""
    shape = tuple(tensor.shape)
    if not len(shape) == len(start) == len(whole) or any(
        first < 0 or first + length > limit for first, length, limit in zip(start, shape, whole, strict=True)
    ):
        raise BadInput(f"a shard of shape {shape} at {tuple(start)} does not lie within {tuple(whole)}")
    if len(shape) < 2:
        return [Piece(tensor, 0, start[0] if shape else 0)]
    # Rows follow one another only from the last dimension that is cut, so the ones before it are taken apart.
    apart = max((dim for dim in range(len(shape) - 1) if shape[dim] != whole[dim]), default=0)
    steps = [math.prod(whole[dim + 1 : -1]) for dim in range(len(shape) - 1)]
    corner = sum(first * step for first, step in zip(start, steps, strict=False))
    return [
        Piece(tensor[index], corner + sum(i * step for i, step in zip(index, steps, strict=False)), start[-1])
        for index in itertools.product(*map(range, shape[:apart]))
    ]


def fingerprint_shard(tensor: torch.Tensor, start: Sequence[int], whole: Sequence[int]) -> int:
    return sum(fingerprints(shard_pieces(tensor, start, whole))) & MASK
