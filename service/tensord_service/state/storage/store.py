"""A data directory. Files are made durable first, and then one transaction makes names stand for them.

So a crash leaves at worst some files that the index lacks, and the next start removes those.
"""

import contextlib
import hashlib
import logging
import shutil
import sqlite3
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from tensord.spec.dtypes import Array
from tensord.spec.durability import sync_directory
from tensord.spec.errors import DamagedError, NotFoundError, QuotaError, StartupError, StorageError, TensordError, show
from tensord.spec.ops import OPS
from tensord_service import descriptors
from tensord_service.state.storage.entries import Condition, Entry, Saved
from tensord_service.state.storage.files import Files
from tensord_service.state.storage.index import Index, Receipt, Source

_log = logging.getLogger("tensord")


class Store:
    """`share` gives a tenant's quota from the size of the disk."""

    def __init__(self, folder: Path, share: Callable[[int], int]) -> None:
        self._lock = threading.Lock()
        self._in_use: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
        self._coming = Counter[str]()  # by tenant, the growth that writes under way will bring, and what is lent
        self._returned: list[tuple[str, int]] = []
        try:
            with contextlib.ExitStack() as opened:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                opened.enter_context(filelock.FileLock(folder / "lock", blocking=False, thread_local=False))
                self._files = Files(folder / "tensors")
                present = self._files.present()
                self._index = Index(folder / "index.sqlite", may_be_new=not present)
                opened.callback(self._index.close)
                for made in (folder, folder.resolve().parent):
                    with contextlib.suppress(PermissionError):
                        sync_directory(made)
                for stray in present - self._index.files():
                    self._files.remove(stray)
                self.used = Counter(self._index.footprints())
                self.hidden_ops = self._index.programs_named(OPS)  # each tenant and op whose name a program has
                self.quota = share(shutil.disk_usage(folder).total)
                self._opened = opened.pop_all()
        except filelock.Timeout:
            raise StartupError(f"another service is using the data directory {folder}; give this one its own") from None
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot use {folder} as the data directory: {_cause(error)}") from None

    def find(self, tenant: str, names: Iterable[str]) -> dict[str, Entry | None]:
        """As they all were at one moment."""
        with self._lock, _failing():
            return {name: self._find(tenant, name) for name in names}

    def page(self, tenant: str, prefix: str, after: str, count: int) -> list[Entry]:
        with self._lock, _failing():
            return self._index.page(tenant, prefix, after, count)

    def receipt(self, tenant: str, key: str) -> dict[str, Any] | None:
        with self._lock, _failing():
            return self._index.receipt(tenant, key)

    def read(self, entry: Entry) -> Array:
        with _failing():
            return self._files.read(entry)

    def write(
        self,
        tenant: str,
        tensors: Collection[tuple[Entry, Array]],
        condition: Condition,
        receipt: Receipt | None,
        check: Callable[[], None],
    ) -> list[Entry]:
        """All or none. Gives the entries that were replaced. `check` may raise, to give up."""
        new = [entry for entry, _ in tensors]
        with self._lock, _failing():
            growth = max(_footprint(new) - _footprint(self._replaced(new, condition)), 0)
            self._require_room(tenant, growth)
            self._coming[tenant] += growth
        try:
            with _failing():
                self._files.write(tensors, check)
                with self._lock:
                    return self._change(tenant, self._replaced(new, condition), new, receipt)
        except TensordError:
            with self._lock, contextlib.suppress(sqlite3.Error):  # a commit that reports a failure may have held
                for entry in new:
                    if (now := self._index.find(tenant, entry.name)) is None or now.file != entry.file:
                        self._files.remove(entry.file)
            raise
        finally:
            with self._lock:
                self._coming[tenant] -= growth

    def delete(self, tenant: str, name: str, condition: Condition, receipt: Receipt | None) -> list[Entry]:
        with self._lock, _failing():
            if (entry := self._find(tenant, name)) is None:
                raise missing(name)
            condition.require(name, entry)
            return self._change(tenant, [entry], [], receipt)

    def program(self, tenant: str, name: str) -> tuple[Saved, str]:
        """With its signature."""
        with self._lock, _failing():
            if (found := self._index.program(tenant, name)) is None:
                raise _unsaved(name)
            return found

    def programs(self, tenant: str, prefix: str, after: str, count: int) -> list[Saved]:
        with self._lock, _failing():
            return self._index.programs(tenant, prefix, after, count)

    def source(self, tenant: str, saved: Saved) -> Source | None:
        """None if the name has moved on."""
        with self._lock, _failing():
            source = self._index.source(tenant, saved)
        if source and hashlib.sha256(source.body).hexdigest() != source.sha256:
            raise DamagedError(f"the program {show(saved.name)} is damaged (it fails its checksum); save it again")
        return source

    def save_program(
        self,
        tenant: str,
        saved: Saved,
        signature: str,
        media: str,
        body: bytes,
        condition: Condition,
        receipt: Receipt | None,
    ) -> bool:
        """Gives whether the name is new."""
        source = Source(media, hashlib.sha256(body).hexdigest(), body)
        with self._lock, _failing():
            old, _ = self._index.program(tenant, saved.name) or (None, "")
            condition.require(saved.name, old, "program")
            growth = saved.footprint - (old.footprint if old else 0)
            self._require_room(tenant, max(growth, 0))
            self._index.change_program(tenant, saved.name, (saved, signature, source), receipt)
            self.used[tenant] += growth
            self.hidden_ops.update([(tenant, saved.name)] * (saved.name in OPS))
        return old is None

    def delete_program(self, tenant: str, name: str, condition: Condition, receipt: Receipt | None) -> None:
        with self._lock, _failing():
            if (found := self._index.program(tenant, name)) is None:
                raise _unsaved(name)
            condition.require(name, found[0], "program")
            self._index.change_program(tenant, name, None, receipt)
            self.used[tenant] -= found[0].footprint
            self.hidden_ops.discard((tenant, name))

    def lend(self, tenant: str, size: int) -> None:
        """Count other files of the tenant's against its quota. Any thread may give some back, at any time."""
        if size <= 0:
            self._returned.append((tenant, -size))
            return
        with self._lock:
            self._require_room(tenant, size)
            self._coming[tenant] += size

    def close(self) -> None:
        with self._lock:
            self._opened.close()

    def _require_room(self, tenant: str, growth: int) -> None:
        while self._returned:
            whose, size = self._returned.pop()
            self._coming[whose] -= size
        if growth and (needed := self.used[tenant] + self._coming[tenant] + growth) > self.quota:
            detail = f"this would bring the tenant's data on disk to {needed} bytes, and its quota is {self.quota}"
            raise QuotaError(f"{detail}; delete some tensors").having(needed=needed, allowed=self.quota)

    def _find(self, tenant: str, name: str) -> Entry | None:
        entry = self._index.find(tenant, name)
        return None if entry is None else self._in_use.setdefault(entry.file, entry)

    def _replaced(self, new: list[Entry], condition: Condition) -> list[Entry]:
        found = {entry.name: self._find(entry.tenant, entry.name) for entry in new}
        for name, entry in found.items():
            condition.require(name, entry)
        return [entry for entry in found.values() if entry is not None]

    def _change(self, tenant: str, gone: list[Entry], new: list[Entry], receipt: Receipt | None) -> list[Entry]:
        self._index.change(tenant, gone, new, receipt)
        self.used[tenant] += _footprint(new) - _footprint(gone)
        for entry in gone:
            entry.is_gone = True
            weakref.finalize(entry, self._files.remove, entry.file)  # once no request may still read it
        return gone


def missing(name: str) -> NotFoundError:
    return NotFoundError(f"there is no stored tensor {show(name)}")


def _unsaved(name: str) -> NotFoundError:
    return NotFoundError(f"there is no saved program {show(name)}")


def _footprint(entries: list[Entry]) -> int:
    return sum([entry.footprint for entry in entries])


def _cause(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)


@contextlib.contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except TensordError:
        raise
    except (OSError, sqlite3.Error) as error:
        descriptors.raise_if_ran_out(error)
        _log.error("The data directory failed: %s", error)
        raise StorageError(f"the service's disk failed ({_cause(error)}); what was stored is as it was") from None
