"""Read and write named tensors and saved programs.

A write makes its files durable first, and then points the names at them in one transaction of the index. So a crash
leaves at worst some files, or rows at the end of a file, that the index does not list, and those are removed later.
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
from tensord.spec.layouts import Layout
from tensord.spec.ops import OPS
from tensord_service import descriptors
from tensord_service.state.storage.conditions import Condition
from tensord_service.state.storage.entries import Entry, IdempotencyRecord, SavedProgram, SharedFiles
from tensord_service.state.storage.files import Files
from tensord_service.state.storage.holds import Hold, holds_on
from tensord_service.state.storage.index import Index, Source
from tensord_service.state.storage.rows import AppendedRows

_log = logging.getLogger("tensord")


class Store:
    """An engine's access to the data directory. Each tenant has `quota` bytes, and only one store may serve it."""

    def __init__(self, files: Files, index: Index, quota: int) -> None:
        self._files, self._index, self.quota = files, index, quota
        self._lock = threading.Lock()
        self._in_use = weakref.WeakValueDictionary[str, Entry]()  # by version
        self._shared = weakref.WeakValueDictionary[str, SharedFiles]()  # by file
        # The tenant and the footprint of files that have lost their name, and are still in use.
        self._nameless = weakref.WeakKeyDictionary[SharedFiles, tuple[str, int]]()
        self._append_locks = weakref.WeakValueDictionary[tuple[str, str], threading.Semaphore]()  # by tenant and name
        self._reserved = Counter[str]()  # by tenant, the bytes reserved by running writes and by `reserve_quota`
        self._released: list[tuple[str, int]] = []  # released reservations, which are subtracted under the lock
        self._shadowed_ops: dict[str, set[str]] = {}

    def find(self, tenant: str, names: Iterable[str]) -> dict[str, Entry]:
        """Return the entries of those names that exist, as they all were at one moment."""
        with self._lock, _storage_errors():
            return self._find(tenant, names)

    def find_version(self, tenant: str, version: str) -> Entry | None:
        """Return a version that is current, or that has only been appended to since. Otherwise return None."""
        with self._lock, _storage_errors():
            listed = self._index.find_files([version.partition(".")[0]])
            if not listed or listed[0].tenant != tenant:
                return None
            if (current := self._intern(listed[0])).version == version:
                return current
        with _storage_errors():
            if (earlier := current.earlier(version)) is None or not self._files.begins_with(current, earlier):
                return None
        earlier.is_current = False
        with self._lock:
            return self._intern(earlier)

    def used(self, tenant: str) -> int:
        with self._lock, _storage_errors():
            return self._used(tenant)

    def shadowed_ops(self, tenant: str) -> set[str]:
        """Return the op names that are also the names of the tenant's saved programs."""
        with self._lock, _storage_errors():
            if tenant not in self._shadowed_ops:
                self._shadowed_ops[tenant] = self._index.programs_named(tenant, list(OPS))
            return self._shadowed_ops[tenant]

    def page(self, tenant: str, prefix: str, after: str, count: int) -> list[Entry]:
        with self._lock, _storage_errors():
            return self._index.page(tenant, prefix, after, count)

    def idempotency_record(self, tenant: str, key: str) -> dict[str, Any] | None:
        with self._lock, _storage_errors():
            return self._index.idempotency_record(tenant, key)

    def read(self, entry: Entry) -> Array:
        """Read a version, or the part of one that the entry stands for."""
        whole, layout = entry.part_of or (entry, Layout.contiguous(entry.shape))
        with _storage_errors():
            return self._files.read(whole, layout, self._checksums(whole))

    def write(
        self,
        tenant: str,
        tensors: Collection[tuple[Entry, Array]],
        condition: Condition,
        record: IdempotencyRecord | None,
        check: Callable[[], None],
    ) -> list[Entry]:
        """Store all the tensors or none, and return the entries that they replace. `check` may raise to cancel."""
        new = [entry for entry, _ in tensors]
        with self._lock, _storage_errors():
            growth = _growth(new, self._replaced(tenant, new, condition))
            self._require_quota(tenant, growth, record)
            self._reserved[tenant] += growth
        try:
            with _storage_errors():
                self._files.write(tensors, check)
                with self._lock:
                    replaced = self._replaced(tenant, new, condition)
                    if (more := _growth(new, replaced) - growth) > 0:  # what it replaces was held or changed meanwhile
                        self._require_quota(tenant, more)
                    return self._change(tenant, replaced, new, record)
        except TensordError:
            with self._lock, contextlib.suppress(sqlite3.Error):  # a commit can succeed and yet report a failure
                indexed = self._index.find(tenant, [entry.name for entry in new])
                for file in {entry.file for entry in new} - {entry.file for entry in indexed}:
                    self._files.remove(file)
            raise
        finally:
            with self._lock:
                self._reserved[tenant] -= growth

    def append(
        self,
        tenant: str,
        name: str,
        rows: AppendedRows,
        condition: Condition,
        make_record: Callable[[Entry], IdempotencyRecord | None],
        check: Callable[[], None],
    ) -> tuple[Entry, Entry]:
        """Append rows to a tensor, and return its versions before and after. `make_record` is given the new one."""
        with self._appending_to(tenant, name, check):
            while True:
                if (old := self.find(tenant, [name]).get(name)) is None:
                    if condition.match is not None:
                        condition.require(name, None)
                    raise NotFoundError(f"{tensor_not_found(name).detail}; store its first rows before appending more")
                condition.require(name, old)
                rows.check_columns(old)
                rows.check_shape(old)
                if new := self._try_append(old, rows, make_record, check):
                    return old, new

    def delete(self, tenant: str, name: str, condition: Condition, record: IdempotencyRecord | None) -> list[Entry]:
        """Delete a tensor, and return a list of its entry."""
        with self._lock, _storage_errors():
            if (entry := self._find(tenant, [name]).get(name)) is None:
                raise tensor_not_found(name)
            condition.require(name, entry)
            return self._change(tenant, [entry], [], record)

    def program(self, tenant: str, name: str) -> tuple[SavedProgram, str]:
        """Return a saved program with its signature."""
        with self._lock, _storage_errors():
            if (existing := self._index.program(tenant, name)) is None:
                raise _program_not_found(name)
            return existing

    def programs(self, tenant: str, prefix: str, after: str, count: int) -> list[SavedProgram]:
        with self._lock, _storage_errors():
            return self._index.programs(tenant, prefix, after, count)

    def source(self, tenant: str, saved: SavedProgram) -> Source | None:
        """Return a program's source, or None if that version has been overwritten or deleted."""
        with self._lock, _storage_errors():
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
        record: IdempotencyRecord | None,
    ) -> bool:
        """Save a program, and return whether its name is new."""
        source = Source(media, hashlib.sha256(body).hexdigest(), body)
        with self._lock, _storage_errors():
            old, _ = self._index.program(tenant, saved.name) or (None, "")
            condition.require(saved.name, old, "program")
            growth = saved.footprint - (old.footprint if old else 0)
            self._require_quota(tenant, max(growth, 0), record)
            self._index.change_program(tenant, saved.name, (saved, signature, source), growth, record)
            self._shadowed_ops.pop(tenant, None)
        return old is None

    def delete_program(self, tenant: str, name: str, condition: Condition, record: IdempotencyRecord | None) -> None:
        with self._lock, _storage_errors():
            if (existing := self._index.program(tenant, name)) is None:
                raise _program_not_found(name)
            condition.require(name, existing[0], "program")
            self._index.change_program(tenant, name, None, -existing[0].footprint, record)
            self._shadowed_ops.pop(tenant, None)

    def holds_to_move(self, tenant: str, replacing: Iterable[str], size: int) -> list[Hold]:
        """Return holds whose files would free `size` bytes once these names are replaced, or none if too few would."""
        with self._lock, _storage_errors():
            replaced = self._find(tenant, replacing).values()
            held = self._held(tenant) | {entry.shared: entry.footprint for entry in replaced if entry.shared.holds}
        holds: list[Hold] = []
        for shared in sorted(held, key=held.__getitem__):
            holds += holds_on(shared)
            if (size := size - held[shared]) <= 0:
                return holds
        return []

    def reserve_quota(self, tenant: str, size: int) -> None:
        """Count bytes outside the store against a tenant's quota. A negative size releases them, and takes no lock."""
        if size <= 0:
            self._released.append((tenant, -size))
            return
        with self._lock:
            self._require_quota(tenant, size)
            self._reserved[tenant] += size

    @contextlib.contextmanager
    def _appending_to(self, tenant: str, name: str, check: Callable[[], None]) -> Iterator[None]:
        """Wait until no other request appends to this name, and keep others out during the block."""
        with self._lock:
            lock = self._append_locks.setdefault((tenant, name), threading.Semaphore())
        while not lock.acquire(timeout=0.1):
            check()
        try:
            yield
        finally:
            lock.release()

    def _try_append(
        self,
        old: Entry,
        rows: AppendedRows,
        make_record: Callable[[Entry], IdempotencyRecord | None],
        check: Callable[[], None],
    ) -> Entry | None:
        """Append to a version, and return the new one. Return None if the name was overwritten or deleted meanwhile."""
        tenant, mask = old.tenant, rows.mask_for(old)
        growth = old.footprint_with(rows.array, mask is not None) - old.footprint
        with self._lock, _storage_errors():
            self._require_quota(tenant, growth, make_record(old))
            self._reserved[tenant] += growth
        try:
            with _storage_errors():
                new = self._files.append(old, rows, mask, check) if len(rows.array) else old
                with self._lock:
                    if self._find(tenant, [old.name]).get(old.name) is not old:
                        self._files.discard_uncommitted(old)
                        return None
                    self._index.change(tenant, [old], [new], {}, make_record(new))
                    old.is_current = new is old
                    return new
        except TensordError:
            with self._lock, contextlib.suppress(sqlite3.Error):  # a commit can succeed and yet report a failure
                for indexed in self._index.find_files([old.file]):
                    self._files.discard_uncommitted(indexed)
            raise
        finally:
            with self._lock:
                self._reserved[tenant] -= growth

    def _checksums(self, entry: Entry) -> bytes:
        """Return the checksums of a file's blocks. If the index has none, compute them from the whole file."""
        if entry.shared.checksums is None:
            with self._lock:
                checksums = self._index.checksums(entry.file)
            if checksums is None:
                checksums = self._files.compute_checksums(entry)
                with self._lock, contextlib.suppress(sqlite3.Error):  # a full disk must not fail a read
                    self._index.add_checksums(entry.file, checksums)
            entry.shared.checksums = checksums
        return entry.shared.checksums

    def _used(self, tenant: str) -> int:
        """Return what counts against a tenant's quota, including replaced files that a lease keeps on disk."""
        return self._index.used(tenant) + sum(self._held(tenant).values())

    def _held(self, tenant: str) -> dict[SharedFiles, int]:
        """Return the footprints of the tenant's files that have lost their name, and that a lease keeps on disk."""
        return {shared: size for shared, (owner, size) in self._nameless.items() if owner == tenant and shared.holds}

    def _require_quota(self, tenant: str, growth: int, record: IdempotencyRecord | None = None) -> None:
        while self._released:
            owner, size = self._released.pop()
            self._reserved[owner] -= size
        may_refuse = growth or record or self._held(tenant)  # a hold can begin just after its version is replaced
        if may_refuse and (needed := self._used(tenant) + self._reserved[tenant] + growth) > self.quota:
            detail = f"this would bring the tenant's data on disk to {needed} bytes, and its quota is {self.quota}"
            raise QuotaError(
                f"{detail}; delete some tensors, release the refs to replaced ones, "
                "or let the last hour's idempotency keys expire"
            ).with_fields(needed=needed, allowed=self.quota)

    def _find(self, tenant: str, names: Iterable[str]) -> dict[str, Entry]:
        return {entry.name: self._intern(entry) for entry in self._index.find(tenant, list(names))}

    def _intern(self, entry: Entry) -> Entry:
        """Reuse the objects that are in use for a version, so that its files stay until their last reader is done."""
        entry.shared = self._shared.setdefault(entry.file, entry.shared)
        return self._in_use.setdefault(entry.version, entry)

    def _replaced(self, tenant: str, new: list[Entry], condition: Condition) -> list[Entry]:
        """Check the preconditions, and return the entries that the new ones would replace."""
        existing = self._find(tenant, [entry.name for entry in new])
        for entry in new:
            condition.require(entry.name, existing.get(entry.name))
        return list(existing.values())

    def _change(
        self, tenant: str, removed: list[Entry], new: list[Entry], record: IdempotencyRecord | None
    ) -> list[Entry]:
        for entry in removed:
            if entry.shared.holds and entry.shared.checksums is None:  # fetch them before the index drops them
                entry.shared.checksums = self._index.checksums(entry.file)
        checksums = {entry.file: entry.shared.checksums for entry in new if entry.shared.checksums}
        self._index.change(tenant, removed, new, checksums, record)
        for entry in removed:
            entry.is_current = False
            self._nameless[entry.shared] = tenant, entry.footprint
            weakref.finalize(entry.shared, self._files.remove, entry.file)  # once no request may still read them
        return removed


def tensor_not_found(name: str) -> NotFoundError:
    return NotFoundError(f"there is no stored tensor {show(name)}")


def _program_not_found(name: str) -> NotFoundError:
    return NotFoundError(f"there is no saved program {show(name)}")


def _growth(new: list[Entry], replaced: list[Entry]) -> int:
    """Return how many bytes a write adds. A replaced version frees nothing while a lease holds its files."""
    freed = sum([entry.footprint for entry in replaced if not entry.shared.holds])
    return max(sum([entry.footprint for entry in new]) - freed, 0)


def cause_of(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    """Turn a failure of the disk or of SQLite into a `StorageError`."""
    try:
        yield
    except TensordError:
        raise
    except (OSError, sqlite3.Error) as error:
        descriptors.raise_if_ran_out(error)
        _log.error("The data directory failed: %s", error)
        raise StorageError(f"the service's disk failed ({cause_of(error)}); what was stored is as it was") from None
