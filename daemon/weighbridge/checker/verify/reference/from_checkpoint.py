"""Makes a checkpoint's manifest: streaming, in parallel, and in bounded memory."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint.spec import ITEM_BYTES, LOSSY_CASTS, Spec, bands_of, spec_of
from weighbridge.checker.verify.reference.band_kernel import MAX_SIDE, add_bands, add_flaws, cast
from weighbridge.checker.verify.reference.catalogue import Catalogue
from weighbridge.checker.verify.reference.checkpoint import Checkpoint, resolve_checkpoint
from weighbridge.checker.verify.reference.config import read_config
from weighbridge.checker.verify.reference.flaws import Flaw, flaw_in
from weighbridge.checker.verify.reference.freshness import sample_of
from weighbridge.checker.verify.reference.manifest import Manifest, marks_of
from weighbridge.checker.verify.reference.peft_config import read_scalings
from weighbridge.checker.verify.reference.safetensors_file import Stored, entries_of, open_regular, read_into
from weighbridge.checker.verify.reference.torchrun import GroupReaders, Readers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

BLOCK_BYTES = 1 << 19
"""Read at once. Small enough to be still in the core's cache when it is fingerprinted."""
TASK_BYTES = 32 << 20
TASK_STRIPS = 512
MAX_WORKERS = 32


class _Strip(NamedTuple):
    """Consecutive rows of an entry."""

    entry: int
    spec: Spec
    offset: int
    top: int
    bottom: int


class _Task(NamedTuple):
    path: Path
    strips: list[_Strip]
    bytes: int


def manifest_of_checkpoint(
    source: str | Path | Checkpoint,
    *,
    progress: Callable[[int, int], None] | None = None,
    workers: int | None = None,
    group: "ProcessGroup | None" = None,
) -> Manifest:
    """Fingerprints a folder, a safetensors file, an index or a hub id.

    `progress(bytes done, total)` is called on the caller's thread. If it raises, the work stops. With a gloo
    `group`, every rank of it must call this: each reads a share of the files, and gets the whole manifest.
    """
    return manifest_of_part(source, None, progress=progress, workers=workers, group=group)


def manifest_of_part(
    source: str | Path | Checkpoint,
    wanted: Callable[[str], bool] | None,
    *,
    progress: Callable[[int, int], None] | None = None,
    workers: int | None = None,
    group: "ProcessGroup | None" = None,
) -> Manifest:
    """`wanted` picks the entries by name."""
    if workers is not None and workers < 1:
        raise BadInput(f"workers must be at least 1, not {workers}")
    readers = Readers() if group is None else GroupReaders(group)
    with readers.together():
        checkpoint = resolve_checkpoint(source)
        stamp = checkpoint.stamp
        names, stored, notes = _contents(checkpoint, wanted)
        contents = _digest(checkpoint, names, stored) if readers.count > 1 else ""
    readers.agree(contents)
    try:
        config = read_config(file) if (file := checkpoint.config) else {}
    except BadInput as error:
        config = {}
        notes.append(f"the manifest has no config, because {error}")
    specs = [
        spec_of(s.dtype, s.shape, bands_of(n), LOSSY_CASTS.get(s.dtype, ())) for n, s in zip(names, stored, strict=True)
    ]

    # One flat array: an array for each of 90,000 tensors would outweigh the numbers in it.
    starts = np.cumsum([0, *(len(spec.dtypes) * (spec.marks + len(Flaw)) for spec in specs)])
    bands = np.zeros(starts[-1], np.uint64)
    tasks, done, total = _tasks(stored, specs), 0, sum(spec.bytes for spec in specs)
    if readers.count > 1:
        share = list(_share(tasks, total, readers))
        tasks, total = iter(share), sum(task.bytes for task in share)
    if progress:
        progress(done, total)
    with readers.together():
        for task, results in _run(tasks, workers or min(MAX_WORKERS, max(1, _cores() // readers.on_this_host))):
            for strip, result in zip(task.strips, results, strict=True):
                bands[starts[strip.entry] : starts[strip.entry + 1]] += result.reshape(-1)
            done += task.bytes
            if progress:
                progress(done, total)
    # A rank that finished early must also notice a file that changed while another was still reading it.
    with readers.together():
        if checkpoint.stamp != stamp:
            raise BadInput(f"{checkpoint.path} changed while it was being read: try again when it is complete")
    if len(bands):
        readers.add_up(bands)

    sums, marks, flaws = bytearray(), bytearray(), {}
    for name, spec, start, stop in zip(names, specs, starts, starts[1:], strict=False):
        own = bands[start:stop].reshape(len(spec.dtypes), -1)
        sums += own[:, : spec.axes[0].bands].sum(axis=1).tobytes()
        marks += marks_of(own[: spec.marked, : spec.marks]).tobytes()
        if flaw := flaw_in(own):
            flaws[name] = flaw
        del own
    del bands, stored
    origin = str(checkpoint.path if isinstance(source, Checkpoint) else source)
    manifest = Manifest(
        Catalogue(names, specs),
        np.frombuffer(sums, np.uint64),
        np.frombuffer(marks, np.uint16),
        origin,
        notes,
        flaws=flaws,
        config=config,
    )
    if checkpoint.adapter_config:
        manifest.scalings = read_scalings(checkpoint.adapter_config, names)
    return manifest


def _contents(
    checkpoint: Checkpoint, wanted: Callable[[str], bool] | None
) -> tuple[list[str], list[Stored], list[str]]:
    tensors, notes = checkpoint.read_headers()
    entries = entries_of(tensors)
    names = sorted(filter(wanted, entries) if wanted else entries)
    return names, [entries[name] for name in names], notes


def _digest(checkpoint: Checkpoint, names: list[str], stored: list[Stored]) -> str:
    """Hosts may each have a copy of their own, and one of those may be of another step."""
    places = [(one.path.name, one.offset, one.dtype, one.shape) for one in stored]
    return hashlib.sha256(repr((names, places, sample_of(checkpoint))).encode()).hexdigest()


def _share(tasks: Iterator[_Task], total: int, readers: Readers) -> Iterator[_Task]:
    """An equal run of the bytes, so that a rank opens few files and reads each from front to back."""
    before = 0
    for task in tasks:
        if (before + task.bytes // 2) * readers.count // total == readers.rank:
            yield task
        before += task.bytes


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _tasks(stored: list[Stored], specs: list[Spec]) -> Iterator[_Task]:
    """In the order of the files, which is what disks and their read-ahead like."""
    by_file: dict[Path, list[int]] = {}
    for entry, place in enumerate(stored):
        if specs[entry].bytes:
            by_file.setdefault(place.path, []).append(entry)
    for path, members in by_file.items():
        strips, size = [], 0
        for entry in sorted(members, key=lambda entry: stored[entry].offset):
            spec = specs[entry]
            rows = spec.axes[0].length
            row_bytes = spec.bytes // rows
            step = max(1, TASK_BYTES // row_bytes)
            for top in range(0, rows, step):
                bottom = min(rows, top + step)
                strips.append(_Strip(entry, spec, stored[entry].offset + top * row_bytes, top, bottom))
                size += (bottom - top) * row_bytes
                if size >= TASK_BYTES // 2 or len(strips) == TASK_STRIPS:
                    yield _Task(path, strips, size)
                    strips, size = [], 0
        if strips:
            yield _Task(path, strips, size)


def _run(tasks: Iterator[_Task], workers: int) -> Iterator[tuple[_Task, list[np.ndarray]]]:
    pending: deque[tuple[_Task, Future[list[np.ndarray]]]] = deque()
    buffers = threading.local()
    with ThreadPoolExecutor(workers, thread_name_prefix="manifest") as pool:
        try:
            for task in tasks:
                pending.append((task, pool.submit(_read_task, task, buffers)))
                if len(pending) > 2 * workers:
                    oldest, future = pending.popleft()
                    yield oldest, future.result()
            for task, future in pending:
                yield task, future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _read_task(task: _Task, buffers: threading.local) -> list[np.ndarray]:
    if not hasattr(buffers, "block"):
        buffers.block = np.empty(BLOCK_BYTES, np.uint8)
    descriptor = open_regular(task.path)
    try:
        return [_read_strip(descriptor, task.path, strip, buffers.block) for strip in task.strips]
    finally:
        os.close(descriptor)


def _read_strip(descriptor: int, path: Path, strip: _Strip, buffer: np.ndarray) -> np.ndarray:
    spec = strip.spec
    item, cols = ITEM_BYTES[spec.dtype], spec.axes[1].length
    width = min(cols, MAX_SIDE)
    height = min(MAX_SIDE, BLOCK_BYTES // (cols * item)) if width == cols else 1
    bands = np.zeros((len(spec.dtypes), spec.marks + len(Flaw)), np.uint64)
    offset = strip.offset
    for row in range(strip.top, strip.bottom, height):
        for col in range(0, cols, width):
            shape = min(height, strip.bottom - row), min(width, cols - col)
            block = buffer[: shape[0] * shape[1] * item]
            read_into(descriptor, path, offset, block.data)
            offset += len(block)
            bits = block.view(f"<u{item}").reshape(shape)
            add_bands(bands[0, : spec.marks], spec, bits, row, col)
            add_flaws(bands[0, spec.marks :], spec, bits)
            for at, dtype in enumerate(spec.casts, 1):
                add_bands(bands[at, : spec.marks], spec, cast(bits, spec.dtype, dtype), row, col)
    return bands
