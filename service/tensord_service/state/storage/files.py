"""The tensors' files, which have random names.

A tensor is first written to a safetensors file, which is never changed. Rows that are appended later go to the end of a
second file, and their mask to the end of a third.
"""

import contextlib
import errno
import hashlib
import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array
from tensord.spec.durability import sync_directory, sync_file
from tensord.spec.errors import DamagedError, show
from tensord.spec.layouts import Layout
from tensord.spec.wire import safetensors
from tensord.spec.wire.raw import array_chunks
from tensord_service.state.storage.blocks import ChecksumError, Checksums, ImmutableReader, Tail, TailReader
from tensord_service.state.storage.entries import Entry
from tensord_service.state.storage.rows import AppendedRows
from tensord_service.state.storage.strided import Extent, read_view

_BASE, _ROWS, _MASK = _SUFFIXES = "safetensors", "rows", "mask"
_FILE_NAME = re.compile(rf"([0-9a-f]{{32}})\.({'|'.join(_SUFFIXES)})")
_PIECE_BYTES = 4 << 20
_MARGIN = 1 << 20  # left free, so that the index can still record a deletion
# The errors that concern one file, and not the disk or the process.
DAMAGE_ERRORS = (errno.ENOENT, errno.EIO, errno.EISDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.EBADMSG)
_log = logging.getLogger("tensord")


class Files:
    """The folder that holds the tensors' files. In its methods, `check` is called often, and may raise to cancel."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)

    def list_ids(self, *, only_with_tails: bool = False) -> set[str]:
        """Return the ids of the files that are in the folder."""
        matches = filter(None, map(_FILE_NAME.fullmatch, os.listdir(self.folder)))
        return {match[1] for match in matches if match[2] != _BASE or not only_with_tails}

    def write(self, tensors: Collection[tuple[Entry, Array]], check: Callable[[], None]) -> None:
        """Write tensors durably, and set each entry's checksums.

        Each file records its tenant and name, so that it can be identified if the index is lost.
        """
        self._require_space(sum([entry.footprint for entry, _ in tensors]))
        for entry, array in tensors:
            digest, checksums = hashlib.sha256(), Checksums()
            body = safetensors.encode({"tensor": array}, {"tenant": entry.tenant, "name": entry.name})
            with self._path(entry.file, _BASE).open("xb") as file:
                for piece in _pieces(body.chunks, check):
                    digest.update(piece)
                    checksums.update(piece)
                    file.write(piece)
                sync_file(file)
            entry.sha256, entry.shared.checksums = digest.hexdigest(), checksums.digest()
        sync_directory(self.folder)

    def append(self, entry: Entry, rows: AppendedRows, mask: Array | None, check: Callable[[], None]) -> Entry:
        """Write rows durably after those of the current version, and return the version that has both."""
        size = rows.array.size
        self._require_space(size * (entry.dtype.itemsize + (mask is not None)))
        rows_tail, mask_tail = entry.rows_tail, entry.mask_tail
        if size:
            rows_tail = self._extend(entry, _ROWS, _pieces(rows.data_for(entry), check))
        if size and mask is not None:
            mask_tail = self._extend(entry, _MASK, _pieces(array_chunks(mask), check))
        if (rows_tail.size and not entry.rows_tail.size) or (mask_tail.size and not entry.mask_tail.size):
            sync_directory(self.folder)
        return entry.with_rows(entry.shape[0] + len(rows.array), rows_tail, mask_tail)

    def discard_uncommitted(self, entry: Entry) -> None:
        """Remove what a failed append has written after the current version."""
        for suffix, tail in _tails(entry).items():
            path = self._path(entry.file, suffix)
            with contextlib.suppress(OSError):  # the next append writes over it
                if not tail.size:
                    path.unlink()
                elif path.stat().st_size > tail.file_size:
                    os.truncate(path, tail.file_size)

    def read(self, entry: Entry, layout: Layout, checksums: bytes) -> Array:
        """Read a view of a tensor, and raise `DamagedError` if a file is missing or a block fails its checksum."""
        with self._reporting_damage(entry), contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(self._path(entry.file, _BASE).open("rb"))
            size, (data_bytes, mask_bytes) = _checked_size(file, entry), entry.base_bytes
            base = ImmutableReader(file, size, checksums)
            data = [Extent(base, size - mask_bytes - data_bytes, data_bytes)]
            # Rows from before the first missing value have no mask on disk.
            leading = math.prod(entry.shape) - entry.mask_tail.size
            mask = [Extent(base, size - mask_bytes, mask_bytes) if entry.base_has_mask else Extent(None, 0, leading)]
            for extents, (suffix, tail) in zip((data, mask), _tails(entry).items(), strict=True):
                if tail.size:
                    file = cleanup.enter_context(self._path(entry.file, suffix).open("rb"))
                    extents.append(Extent(TailReader(file, tail), 0, tail.size))

            values = read_view(data, entry.dtype, layout)
            return missing.join(values, read_view(mask, dtypes.bool_, layout) if entry.is_masked else None)

    def compute_checksums(self, entry: Entry) -> bytes:
        """Verify the whole safetensors file against its SHA-256, and return the checksums of its blocks."""
        digest, checksums = hashlib.sha256(), Checksums()
        with self._reporting_damage(entry), self._path(entry.file, _BASE).open("rb") as file:
            _checked_size(file, entry)
            file.seek(0)
            while piece := file.read(_PIECE_BYTES):
                digest.update(piece)
                checksums.update(memoryview(piece))
            if digest.hexdigest() != entry.sha256:
                raise ChecksumError
        return checksums.digest()

    def is_intact(self, entry: Entry) -> bool:
        """Read all of a version's files, and return whether they pass their checksums."""
        try:
            self.compute_checksums(entry)
            with self._reporting_damage(entry):
                for suffix, tail in _tails(entry).items():
                    self._verify_tail(entry, suffix, tail, range(tail.size))
        except DamagedError:
            return False
        return True

    def begins_with(self, current: Entry, earlier: Entry) -> bool:
        """Return whether a version's appended rows begin with those of an earlier one, or raise `DamagedError`."""
        with self._reporting_damage(current):
            for suffix, tail in _tails(earlier).items():
                last_byte = range(tail.size)[-1:]  # the checksum of its block covers all the bytes before it
                self._verify_tail(current, suffix, _tails(current)[suffix], last_byte)
                try:
                    self._verify_tail(earlier, suffix, tail, last_byte)
                except ChecksumError:  # the block is sound, so it has other rows
                    return False
        return True

    def remove(self, file: str) -> None:
        for suffix in _SUFFIXES:
            with contextlib.suppress(OSError):  # the next start tries again
                self._path(file, suffix).unlink()

    def _extend(self, entry: Entry, suffix: str, pieces: Iterable[memoryview]) -> Tail:
        tail = _tails(entry)[suffix]
        with self._reporting_damage(entry) if tail.size else contextlib.nullcontext():
            file = self._path(entry.file, suffix).open("r+b" if tail.size else "wb")
        with file:
            with self._reporting_damage(entry):
                if os.fstat(file.fileno()).st_size < tail.file_size:
                    raise ChecksumError
            file.seek(tail.file_size)
            for piece in pieces:
                tail = tail.extend(file, piece)
            file.truncate()
            sync_file(file)
        return tail

    def _verify_tail(self, entry: Entry, suffix: str, tail: Tail, span: range) -> None:
        if span:
            with self._path(entry.file, suffix).open("rb") as file:
                reader, piece = TailReader(file, tail), memoryview(bytearray(min(len(span), _PIECE_BYTES)))
                for position in span[::_PIECE_BYTES]:
                    reader.read_into(position, piece[: span.stop - position])

    def _require_space(self, size: int) -> None:
        if size + _MARGIN > shutil.disk_usage(self.folder).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    @contextlib.contextmanager
    def _reporting_damage(self, entry: Entry) -> Iterator[None]:
        """Log a missing, unreadable or altered file, and raise `DamagedError` for it."""
        try:
            yield
            return
        except ChecksumError:
            cause = "it fails its checksum"
        except OSError as error:
            if error.errno not in DAMAGE_ERRORS:
                raise
            cause = str(error.strerror)
        _log.error("A file %s, of the tenant %s, is damaged: %s", self._path(entry.file, "*"), entry.tenant, cause)
        raise DamagedError(f"the file of the tensor {show(entry.name)} is damaged ({cause}); store it again")

    def _path(self, file: str, suffix: str) -> Path:
        return self.folder / f"{file}.{suffix}"


def committed_sizes(entry: Entry) -> dict[str, int | None]:
    """Return the name of each file of a version, with how many of its bytes belong to it, or None if all do."""
    tails = {f"{entry.file}.{suffix}": tail.file_size for suffix, tail in _tails(entry).items() if tail.size}
    return {f"{entry.file}.{_BASE}": None, **tails}


def _tails(entry: Entry) -> dict[str, Tail]:
    return {_ROWS: entry.rows_tail, _MASK: entry.mask_tail}


def _checked_size(file: BinaryIO, entry: Entry) -> int:
    """Return the size of a newly opened safetensors file, which must be that of its header and its data."""
    size = os.fstat(file.fileno()).st_size
    if size != 8 + int.from_bytes(file.read(8), "little") + sum(entry.base_bytes):
        raise ChecksumError
    return size


def _pieces(chunks: Iterable[bytes | memoryview], check: Callable[[], None]) -> Iterator[memoryview]:
    for chunk in chunks:
        for begin in range(0, len(chunk), _PIECE_BYTES):
            check()
            yield memoryview(chunk)[begin : begin + _PIECE_BYTES]
