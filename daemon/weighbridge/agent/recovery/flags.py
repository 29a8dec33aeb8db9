"""A quarantine on the engine's host: a file for each rank, which the process that serves HTTP looks for.

Files outlast a daemon that is away and an engine's thread that hangs, and an operator can remove them without either.
This module is imported by an engine's front end and by the command line, so it imports nothing heavy.
"""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from weighbridge.atomic import write_atomically

SERVER_VARIABLE = "_WEIGHBRIDGE_SERVER"
"""Set by a server's front end for the ranks that it starts."""


def root() -> Path:
    return Path(tempfile.gettempdir()) / f"weighbridge-quarantine-{os.getuid()}"


def folder_of(server: str) -> Path:
    """`server` is any text that one server's processes share, and no other's."""
    return root() / hashlib.sha256(server.encode(errors="replace")).hexdigest()[:16]


def is_quarantined(folder: Path) -> bool:
    return bool(_flags(folder))


def release_locally(engine: str) -> bool:
    """Returns whether the engine had a rank in quarantine on this host."""
    folders = list(root().iterdir()) if _is_private(root()) else []
    found = [path for folder in folders for path, text in _flags(folder) if text == engine]
    for path in found:
        path.unlink(missing_ok=True)
    return bool(found)


class Flag:
    """One rank's. A process that starts is not in quarantine until a daemon says so."""

    def __init__(self, folder: Path, engine: str, rank: int) -> None:
        self.folder, self._engine, self._rank = folder, engine, rank
        self.id = ""
        self._remove(f"{rank}.*")

    @property
    def is_up(self) -> bool:
        return bool(self.id) and self._path(self.id).exists()

    def put_up(self, quarantine_id: str) -> None:
        if quarantine_id == self.id:
            return
        root().mkdir(mode=0o700, exist_ok=True)
        if not _is_private(root()):
            raise PermissionError(f"{root()} is not this user's alone; set TMPDIR for the engine")
        self.folder.mkdir(exist_ok=True)
        write_atomically(self._path(quarantine_id), self._engine.encode())
        self.take_down()
        self.id = quarantine_id

    def take_down(self, *, for_all: bool = True) -> None:
        """`for_all`: also those of ranks that are frozen or dead, which would keep the server out of service."""
        if self.id:
            self._remove(self._path(self.id).name.replace(str(self._rank), "*", 1) if for_all else f"{self._rank}.*")
            self.id = ""

    def _path(self, quarantine_id: str) -> Path:
        return self.folder / f"{self._rank}.{hashlib.sha256(quarantine_id.encode()).hexdigest()[:16]}"

    def _remove(self, pattern: str) -> None:
        for path in self.folder.glob(pattern) if _is_private(root()) else ():
            path.unlink(missing_ok=True)


def _is_private(folder: Path) -> bool:
    """Another user of the host must not be able to take an engine out of service."""
    with suppress(OSError):
        facts = folder.lstat()
        return stat.S_ISDIR(facts.st_mode) and facts.st_uid == os.getuid() and not facts.st_mode & 0o022
    return False


def _flags(folder: Path) -> list[tuple[Path, str]]:
    found = []
    for path in folder.glob("[0-9]*") if _is_private(root()) else ():
        with suppress(OSError):  # It may just have been taken down.
            found.append((path, path.read_text(errors="replace")))
    return found
