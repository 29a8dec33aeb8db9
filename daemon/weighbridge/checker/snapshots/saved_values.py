"""A copy of the weights, in host memory or on disk. It is one mapping, so all of it returns to the system at once."""

import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch

from weighbridge.checker.errors import NoRoom
from weighbridge.checker.fingerprint.slabs import slabs
from weighbridge.checker.fingerprint.tensors import as_bits
from weighbridge.checker.model.walk.search import Key, LiveTensor
from weighbridge.checker.names import size
from weighbridge.checker.pauses import aside, is_sliced

Where = Literal["memory", "disk"]

ALIGNMENT = 64
RESERVE_BYTES = 256 << 20
"""Left free for the engine."""
RECHECK_BYTES = 1 << 30
"""Other ranks on this host are filling memory too, so what is left is looked at again this often."""

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def available_memory() -> int | None:
    """The least of what the host and the container have left, where the system says."""
    figures = []
    with contextlib.suppress(OSError, KeyError, ValueError):
        figures.append(_table(Path("/proc/meminfo"))["MemAvailable:"] * 1024)
    for limit, usage, statistics in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):
            # The checkpoint's pages count as used, but the kernel drops them when memory is wanted.
            table = _table(_CGROUP / statistics)
            cache = sum(table.get(f"total_{name}", table.get(name, 0)) for name in ("active_file", "inactive_file"))
            figures.append(int((_CGROUP / limit).read_text()) - int((_CGROUP / usage).read_text()) + cache)
    return min(figures, default=None)


def _table(path: Path) -> dict[str, int]:
    return {fields[0]: int(fields[1]) for fields in map(str.split, path.read_text().splitlines()) if len(fields) > 1}


def keep(entries: Sequence[LiveTensor], where: Where, folder: str | os.PathLike[str] | None) -> dict[Key, torch.Tensor]:
    """Contiguous CPU copies. The mapping lives as long as any of them does."""
    spans = [-(-entry.tensor.nbytes // ALIGNMENT) * ALIGNMENT for entry in entries]
    total = max(sum(spans), ALIGNMENT)
    with aside():
        mapping = _in_memory(total) if where == "memory" else _on_disk(total, folder)
    arena = torch.frombuffer(mapping, dtype=torch.uint8)
    copies, offset, checked = {}, 0, 0
    for entry, span in zip(entries, spans, strict=True):
        if where == "memory" and offset - checked >= RECHECK_BYTES:
            _need_memory(total - offset)
            checked = offset
        live = entry.tensor
        copies[entry.key] = copy = arena[offset : offset + live.nbytes].view(live.dtype).view(live.shape)
        copy_bits(copy, live)
        offset += span
    return copies


def copy_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies exact bytes between tensors of one shape and width, in bounded pieces."""
    with torch.inference_mode():
        if target.is_conj() or target.is_neg():
            target.copy_(source)
            return
        into, out_of, limit = as_bits(target), as_bits(source), 1 << (21 if is_sliced() else 24)
        for dim, step in enumerate(into.stride()):
            if step == 0 and into.shape[dim] > 1:
                into, out_of = into.narrow(dim, 0, 1), out_of.narrow(dim, 0, 1)
        for (_, part), (_, contents) in zip(slabs(into, limit), slabs(out_of, limit), strict=True):
            part.copy_(contents)


def _need_memory(needed: int) -> None:
    free = available_memory()
    if free is not None and needed + RESERVE_BYTES > free:
        raise NoRoom(
            f"a copy of the weights needs {size(needed)} of host memory and {size(RESERVE_BYTES)} to spare, "
            f"but {size(max(free, 0))} is free: keep the values on disk, or keep fingerprints only"
        )


def _in_memory(total: int) -> mmap.mmap:
    _need_memory(total)
    try:
        return mmap.mmap(-1, total, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise NoRoom(f"cannot allocate {size(total)} of host memory: {error.strerror}") from None


def _on_disk(total: int, folder: str | os.PathLike[str] | None) -> mmap.mmap:
    place = Path(folder or tempfile.gettempdir()).expanduser()
    try:
        place.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(place).free
        if total + RESERVE_BYTES > free:
            raise NoRoom(
                f"a copy of the weights needs {size(total)} in {place} and {size(RESERVE_BYTES)} to spare, "
                f"but {size(free)} is free: choose another folder, or keep fingerprints only"
            )
        # The file has no name, so it cannot outlive the engine. Its blocks are claimed now, because
        # running out of them under a mapping would kill the process.
        with tempfile.TemporaryFile(dir=place, prefix="weighbridge-values-") as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, total)
            file.truncate(total)
            return mmap.mmap(file.fileno(), total)
    except OSError as error:
        raise NoRoom(f"cannot keep {size(total)} of values in {place}: {error.strerror}") from None
