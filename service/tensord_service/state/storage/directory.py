"""A data directory, as the process that has locked it holds it."""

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


class DataDirectory:
    """`share` gives a tenant's quota from the size of the disk."""

    def __init__(self, folder: Path, share: Callable[[int], int]) -> None:
        self.folder = folder
        try:
            with contextlib.ExitStack() as opened:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                opened.enter_context(filelock.FileLock(folder / "lock", blocking=False, thread_local=False))
                self.files = Files(folder / "tensors")
                present = self.files.present()
                self.index = Index(folder / "index.sqlite", may_be_new=not present)
                opened.callback(self.index.close)
                for made in (folder, folder.resolve().parent):
                    with contextlib.suppress(PermissionError):
                        sync_directory(made)
                self.remove_orphans(present)
                self.quota = share(shutil.disk_usage(folder).total)
                self.close = opened.pop_all().close
        except filelock.Timeout:
            raise StartupError(f"another service is using the data directory {folder}; give this one its own") from None
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot use {folder} as the data directory: {cause_of(error)}") from None

    def store(self) -> Store:
        """Return a store for an engine in this process."""
        return Store(self.files, self.index, self.quota)

    def remove_orphans(self, files: set[str]) -> None:
        """Remove those of these files that no name stands for, as a crash leaves them."""
        for stray in files - self.index.files():
            self.files.remove(stray)
