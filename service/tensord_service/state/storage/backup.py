"""Copy a data directory as it was at one moment, while a service may be writing to it.

No write can commit while the index is being read, so every file that it lists exists then. The files are opened at that
time, and so can still be copied after the service has removed them. What a version has in them never changes.
"""

import contextlib
import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tensord.spec.durability import sync_directory, sync_file
from tensord.spec.errors import InvalidArgumentError, StorageError
from tensord_service import descriptors
from tensord_service.state.storage import index
from tensord_service.state.storage.directory import INDEX, TENSORS
from tensord_service.state.storage.entries import Entry
from tensord_service.state.storage.files import DAMAGE_ERRORS, Files, committed_sizes
from tensord_service.state.storage.store import cause_of

_PIECE_BYTES = 4 << 20
_MAX_OPEN_FILES = 4096  # the service's writes wait while they are opened
_MAX_PASSES = 100
_log = logging.getLogger("tensord")


class Summary(NamedTuple):
    """The tensors in a backup, and those of them whose files were missing, unreadable or failed their checksums."""

    tensors: list[Entry]
    damaged: list[Entry]


def back_up(source: Path, target: Path) -> Summary:
    """Copy the data directory `source` to `target`, which must be new or empty, and verify the copy."""
    try:
        if not (source / INDEX).is_file():
            raise InvalidArgumentError(f"{source} is not a data directory, since it has no {INDEX}; give --data-dir")
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InvalidArgumentError(f"{target} already exists; back up to a new or empty directory")

        with _removing_on_failure(target), contextlib.closing(sqlite3.connect(":memory:")) as snapshot:
            files = Files(target / TENSORS)
            entries = _Copier(source, files.folder).copy(snapshot)
            damaged = [entry for entry in entries if not files.is_intact(entry)]
            _write_index(snapshot, target)
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"cannot back up {source} to {target}: {cause_of(error)}") from None
    return Summary(entries, damaged)


class _Copier:
    """Copies the tensors' files in passes, each of which copies only what the earlier ones have not."""

    def __init__(self, source: Path, folder: Path) -> None:
        self._source, self._folder = source, folder
        self._copied: dict[str, int | None] = {}  # as in `committed_sizes`

    def copy(self, snapshot: sqlite3.Connection) -> list[Entry]:
        """Read the index into `snapshot`, copy the files that it lists, and return its entries."""
        for _ in range(_MAX_PASSES):
            with contextlib.ExitStack() as cleanup:
                with self._reading_index() as database:
                    database.backup(snapshot)
                    entries = index.all_entries(snapshot)
                    sizes = {name: size for entry in entries for name, size in committed_sizes(entry).items()}
                    outstanding = [name for name, size in sizes.items() if self._copied.get(name, -1) != size]
                    count = min(descriptors.limit() // 2, _MAX_OPEN_FILES)
                    opened = {name: self._open(name, cleanup) for name in outstanding[:count]}

                # The files that could not be kept open may be removed at any time, so they go first.
                vanished = [name for name in outstanding[count:] if not self._open_and_copy(name, sizes[name])]
                for name, file in opened.items():
                    self._copy(name, file, sizes[name])

            for name in self._copied.keys() - sizes.keys():
                (self._folder / name).unlink(missing_ok=True)
                del self._copied[name]
            if not vanished:
                sync_directory(self._folder)
                return entries
        raise StorageError("tensors are replaced faster than they can be copied; raise `ulimit -n`, or try again later")

    @contextlib.contextmanager
    def _reading_index(self) -> Iterator[sqlite3.Connection]:
        """Hold a read transaction on the index, which keeps the service from committing."""
        path = self._source / INDEX
        uri = f"{path.resolve().as_uri()}?mode=rw"  # after a crash, SQLite must write to roll back
        with contextlib.closing(sqlite3.connect(uri, index.BUSY_SECONDS, uri=True)) as database:
            database.execute("BEGIN")
            if not index.check_format(database, path):
                raise StorageError(f"{path} is empty, so there is nothing to back up")
            yield database

    def _open(self, name: str, cleanup: contextlib.ExitStack) -> BinaryIO | None:
        """Open a file, or return None if it is missing or unreadable."""
        with self._skipping_damage(name):
            return cleanup.enter_context((self._source / TENSORS / name).open("rb", buffering=0))
        return None

    def _open_and_copy(self, name: str, size: int | None) -> bool:
        """Copy what can be read of a file. Return False if it is missing, as it is once the service has removed it."""
        with contextlib.ExitStack() as cleanup:
            file = self._open(name, cleanup)
            if file is None and not os.path.lexists(self._source / TENSORS / name):
                return False
            self._copy(name, file, size)
        return True

    def _copy(self, name: str, file: BinaryIO | None, size: int | None) -> None:
        """Copy a file up to `size`, from where an earlier pass ended. None is a lost file, which stays missing."""
        if file is not None:
            with (self._folder / name).open("ab") as copy:
                for piece in self._read(name, file, copy.tell(), size):
                    copy.write(piece)
                sync_file(copy)
        self._copied[name] = size

    def _read(self, name: str, file: BinaryIO, start: int, size: int | None) -> Iterator[bytes]:
        """Yield a file's bytes from `start` up to `size`, or up to the first that cannot be read."""
        with self._skipping_damage(name):
            end = os.fstat(file.fileno()).st_size if size is None else size
            file.seek(start)
            while piece := file.read(min(end - file.tell(), _PIECE_BYTES)):
                yield piece

    @contextlib.contextmanager
    def _skipping_damage(self, name: str) -> Iterator[None]:
        """Log that a file cannot be read, and go on. Its tensor is reported when the copy is verified."""
        try:
            yield
        except FileNotFoundError:
            pass  # the service may just have removed it
        except OSError as error:
            if error.errno not in DAMAGE_ERRORS:
                raise
            _log.error("Cannot read %s: %s", self._source / TENSORS / name, cause_of(error))


def _write_index(snapshot: sqlite3.Connection, target: Path) -> None:
    """Write the index last, so that a service refuses a backup that was cut short."""
    partial = target / f"{INDEX}.partial"
    with contextlib.closing(sqlite3.connect(partial)) as copy:
        snapshot.backup(copy)
    with partial.open("r+b") as file:
        sync_file(file)
    partial.rename(target / INDEX)
    sync_directory(target)
    with contextlib.suppress(PermissionError):
        sync_directory(target.resolve().parent)


@contextlib.contextmanager
def _removing_on_failure(target: Path) -> Iterator[None]:
    """Create the backup's directory, and empty it again if the block fails."""
    target.mkdir(mode=0o700, parents=True, exist_ok=True)
    (target / TENSORS).mkdir(mode=0o700)  # this fails if another backup has just taken the directory
    try:
        yield
    except BaseException:
        for path in target.glob(f"{INDEX}*"):
            path.unlink()
        shutil.rmtree(target / TENSORS, ignore_errors=True)
        raise
