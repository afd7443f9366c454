"""Open and lock the data directory."""

import contextlib
import shutil
import sqlite3
from collections.abc import Callable
from pathlib import Path

import filelock

from tensord.spec.durability import sync_directory
from tensord.spec.errors import StartupError
from tensord_service.state.storage.files import Files
from tensord_service.state.storage.index import Index
from tensord_service.state.storage.store import Store, cause_of

INDEX, TENSORS = "index.sqlite", "tensors"


class DataDirectory:
    """The files and the index of a locked data directory. `quota_of` computes a tenant's quota from the disk's size."""

    def __init__(self, folder: Path, quota_of: Callable[[int], int]) -> None:
        self.folder = folder
        try:
            with contextlib.ExitStack() as cleanup:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                cleanup.enter_context(filelock.FileLock(folder / "lock", blocking=False, thread_local=False))
                self.files = Files(folder / TENSORS)
                file_ids = self.files.list_ids()
                self.index = Index(folder / INDEX, may_be_new=not file_ids)
                cleanup.callback(self.index.close)
                for directory in (folder, folder.resolve().parent):
                    with contextlib.suppress(PermissionError):
                        sync_directory(directory)
                self.remove_orphans(file_ids)
                for entry in self.index.find_files(self.files.list_ids(only_with_tails=True)):
                    self.files.discard_uncommitted(entry)
                self.quota = quota_of(shutil.disk_usage(folder).total)
                self.close = cleanup.pop_all().close
        except filelock.Timeout:
            raise StartupError(f"another service is using the data directory {folder}; give this one its own") from None
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot use {folder} as the data directory: {cause_of(error)}") from None

    def store(self) -> Store:
        """Return a store for an engine in this process."""
        return Store(self.files, self.index, self.quota)

    def remove_orphans(self, files: set[str]) -> None:
        """Remove those of these files that the index does not list, such as the ones that a crash leaves."""
        for orphan in files - self.index.files():
            self.files.remove(orphan)
