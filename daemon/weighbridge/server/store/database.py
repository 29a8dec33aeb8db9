"""SQLite off the event loop. A write's future resolves only once its commit is on the disk."""

import asyncio
import fcntl
import os
import queue
import sqlite3
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from grpc import StatusCode

from weighbridge.server.errors import Refusal, SetupError
from weighbridge.server.store import schema

FILE_NAME = "weighbridge.db"
_LOCK_NAME = "lock"
_MAX_BATCH = 512
_WAL_LIMIT_BYTES = 16 << 20
# Writes append, so few pages are ever needed again.
_WRITER_CACHE_KIB = 512

T = TypeVar("T")
_Write = tuple[Callable[[sqlite3.Connection], Any], "asyncio.Future[Any]"]


class Database:
    """Writes run in order on one thread, which commits all that have queued up with a single sync."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self.failed_writes = 0
        with ExitStack() as stack:
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                _lock(folder, stack)
                self._writing = stack.enter_context(closing(self._connect()))
                self._prepare()
                self._reading = stack.enter_context(closing(self._connect()))
            except OSError as error:
                raise SetupError(f"cannot use {folder} as the state folder: {error.strerror}") from None
            except sqlite3.Error as error:
                raise SetupError(f"cannot open the store {self.path}: {error}") from None
            self._resources = stack.pop_all()
        self._loop = asyncio.get_running_loop()
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._reader = ThreadPoolExecutor(1, "store-reader")
        self._writer = threading.Thread(target=self._write_forever, name="store-writer", daemon=True)
        self._writer.start()

    def write(self, work: Callable[[sqlite3.Connection], T]) -> "asyncio.Future[T]":
        """`work` may run twice, if its first transaction failed. Cancelling the future does not withdraw it."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._writes.put((work, future))
        return future

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return await self._loop.run_in_executor(self._reader, work, self._reading)
        except sqlite3.Error as error:
            raise Refusal(StatusCode.INTERNAL, f"cannot read the store {self.path}: {error}") from None

    def execute(self, sql: str, *values: object) -> "asyncio.Future[None]":
        def work(db: sqlite3.Connection) -> None:
            db.execute(sql, values)

        return self.write(work)

    async def select(self, sql: str, *values: object) -> list[Any]:
        return await self.read(lambda db: db.execute(sql, values).fetchall())

    async def close(self) -> None:
        self._writes.put(None)
        await asyncio.to_thread(self._writer.join)
        self._reader.shutdown()
        self._resources.close()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)

    def _prepare(self) -> None:
        db = self._writing
        (version,) = db.execute("PRAGMA user_version").fetchone()
        (application,) = db.execute("PRAGMA application_id").fetchone()
        if application != schema.APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise SetupError(f"{self.path} is another program's database; choose another --state-dir")
        if version > schema.VERSION:
            raise SetupError(
                f"{self.path} was written by a newer Weighbridge (store version {version}; this one reads up to "
                f"{schema.VERSION}); upgrade, or choose another --state-dir"
            )
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA foreign_keys = ON")
        db.execute(f"PRAGMA cache_size = -{_WRITER_CACHE_KIB}")
        db.execute(f"PRAGMA journal_size_limit = {_WAL_LIMIT_BYTES}")
        for number, script in enumerate(schema.MIGRATIONS[version:], version + 1):
            marks = f"PRAGMA user_version = {number}; PRAGMA application_id = {schema.APPLICATION_ID};"
            db.executescript(f"BEGIN; {script} {marks} COMMIT;")

    def _write_forever(self) -> None:
        while (first := self._writes.get()) is not None:
            batch = [first]
            while len(batch) < _MAX_BATCH and not self._writes.empty():
                if (following := self._writes.get()) is None:
                    self._writes.put(None)
                    break
                batch.append(following)
            self._loop.call_soon_threadsafe(_resolve, batch, self._commit(batch))
            del first, batch  # They can hold megabytes for as long as the daemon is idle.

    def _commit(self, batch: list[_Write]) -> list[Any]:
        """Returns each write's result, or its exception."""
        db = self._writing
        try:
            db.execute("BEGIN IMMEDIATE")
            results = [work(db) for work, _ in batch]
            db.execute("COMMIT")
        except Exception as error:
            with suppress(sqlite3.Error):
                db.rollback()
            if len(batch) > 1:
                return [self._commit([write])[0] for write in batch]
            return [self._explain(error)]
        return results

    def _explain(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error):
            return error
        self.failed_writes += 1
        # A quota or a limit on file size shows as an I/O error.
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            message = f"the disk that holds {self.path.parent} is full or failing ({error}); free some space there"
            return Refusal(StatusCode.RESOURCE_EXHAUSTED, message)
        return Refusal(StatusCode.INTERNAL, f"cannot write to the store {self.path}: {error}")


def _resolve(batch: list[_Write], results: list[Any]) -> None:
    for (_, future), result in zip(batch, results, strict=True):
        if future.cancelled():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)


def _lock(folder: Path, stack: ExitStack) -> None:
    """The kernel frees the lock however the process ends, so a crash leaves nothing to clean up."""
    descriptor = os.open(folder / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(f"another daemon is using {folder}; stop it, or choose another --state-dir") from None
