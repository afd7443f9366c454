"""The tensors' files. Each is written once, under a random name, and is never changed."""

import contextlib
import errno
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from tensord.spec import dtypes
from tensord.spec.buffers import aligned_empty
from tensord.spec.dtypes import Array
from tensord.spec.durability import sync_directory, sync_file
from tensord.spec.errors import DamagedError, show
from tensord.spec.wire import safetensors
from tensord_service.state.storage.entries import Entry

_FILE_NAME = re.compile(r"([0-9a-f]{32})\.safetensors")
_PIECE_BYTES = 4 << 20
_LONGEST_HEADER = 64 << 10
_MARGIN = 1 << 20  # left free, so that the index can still record a deletion
_DAMAGE_ERRORS = (errno.ENOENT, errno.EIO, errno.EISDIR, errno.EACCES)
_log = logging.getLogger("tensord")


class Files:
    """The folder that holds the tensors' files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)

    def list_ids(self) -> set[str]:
        """Return the ids of the files that are in the folder."""
        return {match[1] for name in os.listdir(self.folder) if (match := _FILE_NAME.fullmatch(name))}

    def write(self, tensors: Collection[tuple[Entry, Array]], check: Callable[[], None]) -> None:
        """Write tensors durably, and set each entry's checksum. `check` is called often, and may raise to cancel.

        Each file records its tenant and name, so that it can be identified if the index is lost.
        """
        if sum([entry.footprint for entry, _ in tensors]) + _MARGIN > shutil.disk_usage(self.folder).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        for entry, array in tensors:
            digest = hashlib.sha256()
            with self._path(entry.file).open("xb") as file:
                for chunk in safetensors.encode({"tensor": array}, {"tenant": entry.tenant, "name": entry.name}).chunks:
                    for begin in range(0, len(chunk), _PIECE_BYTES):
                        check()
                        digest.update(piece := chunk[begin : begin + _PIECE_BYTES])
                        file.write(piece)
                sync_file(file)
            entry.sha256 = digest.hexdigest()
        sync_directory(self.folder)

    def read(self, entry: Entry) -> Array:
        """Read a tensor, and raise `DamagedError` if its file is missing or fails its checksum."""
        try:
            with self._path(entry.file).open("rb") as file:
                size = min(os.fstat(file.fileno()).st_size, entry.nbytes + _LONGEST_HEADER)
                file.readinto(content := aligned_empty(size, dtypes.uint8).data)
            if hashlib.sha256(content).hexdigest() == entry.sha256:
                return safetensors.decode(content)[0]["tensor"]
            cause = "it fails its checksum"
        except OSError as error:
            if error.errno not in _DAMAGE_ERRORS:
                raise
            cause = str(error.strerror)
        _log.error("The file %s, of the tenant %s, is damaged: %s", self._path(entry.file), entry.tenant, cause)
        raise DamagedError(f"the file of the tensor {show(entry.name)} is damaged ({cause}); store it again")

    def remove(self, file: str) -> None:
        with contextlib.suppress(OSError):  # the next start tries again
            self._path(file).unlink()

    def _path(self, file: str) -> Path:
        return self.folder / f"{file}.safetensors"
