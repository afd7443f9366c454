"""Named tensors and saved programs. Files are made durable first, and then one transaction makes names stand for them.

So a crash leaves at worst some files that the index lacks, and those are removed later.
"""

import contextlib
import hashlib
import logging
import sqlite3
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from tensord.spec.dtypes import Array
from tensord.spec.errors import DamagedError, NotFoundError, QuotaError, StorageError, TensordError, show
from tensord.spec.ops import OPS
from tensord_service import descriptors
from tensord_service.state.storage.entries import Condition, Entry, SavedProgram
from tensord_service.state.storage.files import Files
from tensord_service.state.storage.index import IdempotencyRecord, Index, Source

_log = logging.getLogger("tensord")


class Store:
    """An engine's view of the data directory. No other store may serve the same tenants, and each has `quota` bytes."""

    def __init__(self, files: Files, index: Index, quota: int) -> None:
        self._files, self._index, self.quota = files, index, quota
        self._lock = threading.Lock()
        self._in_use: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
        self._coming = Counter[str]()  # by tenant, the growth that writes under way will bring, and what is lent
        self._returned: list[tuple[str, int]] = []
        self._shadowed_ops: dict[str, set[str]] = {}

    def find(self, tenant: str, names: Iterable[str]) -> dict[str, Entry]:
        """Return the entries of those names that exist, as they all were at one moment."""
        with self._lock, _failing():
            return self._find(tenant, names)

    def used(self, tenant: str) -> int:
        with self._lock, _failing():
            return self._index.used(tenant)

    def shadowed_ops(self, tenant: str) -> set[str]:
        """Return the ops whose names a saved program of the tenant has too."""
        with self._lock, _failing():
            if tenant not in self._shadowed_ops:
                self._shadowed_ops[tenant] = self._index.programs_named(tenant, list(OPS))
            return self._shadowed_ops[tenant]

    def page(self, tenant: str, prefix: str, after: str, count: int) -> list[Entry]:
        with self._lock, _failing():
            return self._index.page(tenant, prefix, after, count)

    def idempotency_record(self, tenant: str, key: str) -> dict[str, Any] | None:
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
        receipt: IdempotencyRecord | None,
        check: Callable[[], None],
    ) -> list[Entry]:
        """All or none. Gives the entries that were replaced. `check` may raise, to give up."""
        new = [entry for entry, _ in tensors]
        with self._lock, _failing():
            growth = max(_footprint(new) - _footprint(self._replaced(tenant, new, condition)), 0)
            self._require_room(tenant, growth, receipt)
            self._coming[tenant] += growth
        try:
            with _failing():
                self._files.write(tensors, check)
                with self._lock:
                    return self._change(tenant, self._replaced(tenant, new, condition), new, receipt)
        except TensordError:
            with self._lock, contextlib.suppress(sqlite3.Error):  # a commit that reports a failure may have held
                indexed = self._index.find(tenant, [entry.name for entry in new])
                for file in {entry.file for entry in new} - {entry.file for entry in indexed}:
                    self._files.remove(file)
            raise
        finally:
            with self._lock:
                self._coming[tenant] -= growth

    def delete(self, tenant: str, name: str, condition: Condition, receipt: IdempotencyRecord | None) -> list[Entry]:
        with self._lock, _failing():
            if (entry := self._find(tenant, [name]).get(name)) is None:
                raise tensor_not_found(name)
            condition.require(name, entry)
            return self._change(tenant, [entry], [], receipt)

    def program(self, tenant: str, name: str) -> tuple[SavedProgram, str]:
        """With its signature."""
        with self._lock, _failing():
            if (found := self._index.program(tenant, name)) is None:
                raise _unsaved(name)
            return found

    def programs(self, tenant: str, prefix: str, after: str, count: int) -> list[SavedProgram]:
        with self._lock, _failing():
            return self._index.programs(tenant, prefix, after, count)

    def source(self, tenant: str, saved: SavedProgram) -> Source | None:
        """None if the name has moved on."""
        with self._lock, _failing():
            source = self._index.source(tenant, saved)
        if source and hashlib.sha256(source.body).hexdigest() != source.sha256:
            raise DamagedError(f"the program {show(saved.name)} is damaged (it fails its checksum); save it again")
        return source

    def save_program(
        self,
        tenant: str,
        saved: SavedProgram,
        signature: str,
        media: str,
        body: bytes,
        condition: Condition,
        receipt: IdempotencyRecord | None,
    ) -> bool:
        """Gives whether the name is new."""
        source = Source(media, hashlib.sha256(body).hexdigest(), body)
        with self._lock, _failing():
            old, _ = self._index.program(tenant, saved.name) or (None, "")
            condition.require(saved.name, old, "program")
            growth = saved.footprint - (old.footprint if old else 0)
            self._require_room(tenant, max(growth, 0), receipt)
            self._index.change_program(tenant, saved.name, (saved, signature, source), growth, receipt)
            self._shadowed_ops.pop(tenant, None)
        return old is None

    def delete_program(self, tenant: str, name: str, condition: Condition, receipt: IdempotencyRecord | None) -> None:
        with self._lock, _failing():
            if (found := self._index.program(tenant, name)) is None:
                raise _unsaved(name)
            condition.require(name, found[0], "program")
            self._index.change_program(tenant, name, None, -found[0].footprint, receipt)
            self._shadowed_ops.pop(tenant, None)

    def reserve_quota(self, tenant: str, size: int) -> None:
        """Count other files of the tenant's against its quota. Any thread may give some back, at any time."""
        if size <= 0:
            self._returned.append((tenant, -size))
            return
        with self._lock:
            self._require_room(tenant, size)
            self._coming[tenant] += size

    def _require_room(self, tenant: str, growth: int, receipt: IdempotencyRecord | None = None) -> None:
        while self._returned:
            whose, size = self._returned.pop()
            self._coming[whose] -= size
        if (growth or receipt) and (needed := self._index.used(tenant) + self._coming[tenant] + growth) > self.quota:
            detail = f"this would bring the tenant's data on disk to {needed} bytes, and its quota is {self.quota}"
            raise QuotaError(
                f"{detail}; delete some tensors, or let the last hour's idempotency keys expire"
            ).with_fields(needed=needed, allowed=self.quota)

    def _find(self, tenant: str, names: Iterable[str]) -> dict[str, Entry]:
        entries = self._index.find(tenant, list(names))
        return {entry.name: self._in_use.setdefault(entry.file, entry) for entry in entries}

    def _replaced(self, tenant: str, new: list[Entry], condition: Condition) -> list[Entry]:
        found = self._find(tenant, [entry.name for entry in new])
        for entry in new:
            condition.require(entry.name, found.get(entry.name))
        return list(found.values())

    def _change(
        self, tenant: str, gone: list[Entry], new: list[Entry], receipt: IdempotencyRecord | None
    ) -> list[Entry]:
        self._index.change(tenant, gone, new, receipt)
        for entry in gone:
            entry.is_stale = True
            weakref.finalize(entry, self._files.remove, entry.file)  # once no request may still read it
        return gone


def tensor_not_found(name: str) -> NotFoundError:
    return NotFoundError(f"there is no stored tensor {show(name)}")


def _unsaved(name: str) -> NotFoundError:
    return NotFoundError(f"there is no saved program {show(name)}")


def _footprint(entries: list[Entry]) -> int:
    return sum([entry.footprint for entry in entries])


def cause_of(error: Exception) -> str:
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
        raise StorageError(f"the service's disk failed ({cause_of(error)}); what was stored is as it was") from None
