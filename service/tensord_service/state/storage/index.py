"""The index: each name's file or program, and what requests with a key have done. For one thread at a time."""

import contextlib
import json
import math
import sqlite3
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensord.spec import dtypes
from tensord.spec.errors import StartupError
from tensord_service.state.storage.entries import Entry, SavedProgram

_APPLICATION = int.from_bytes(b"tnsd")
_TENSORS = f"""
CREATE TABLE tensors (
    tenant TEXT NOT NULL, name BLOB NOT NULL, file TEXT NOT NULL, dtype TEXT NOT NULL, shape TEXT NOT NULL,
    masked INTEGER NOT NULL, modified REAL NOT NULL, sha256 TEXT NOT NULL, footprint INTEGER NOT NULL,
    PRIMARY KEY (tenant, name)
) WITHOUT ROWID;
CREATE TABLE receipts (
    tenant TEXT NOT NULL, key TEXT NOT NULL, record TEXT NOT NULL, expires REAL NOT NULL, PRIMARY KEY (tenant, key)
) WITHOUT ROWID;
CREATE INDEX receipts_by_expiry ON receipts (expires);
PRAGMA application_id = {_APPLICATION};
"""
_PROGRAMS = """
CREATE TABLE programs (
    tenant TEXT NOT NULL, name BLOB NOT NULL, version TEXT NOT NULL, modified REAL NOT NULL, size INTEGER NOT NULL,
    footprint INTEGER NOT NULL, media TEXT NOT NULL, sha256 TEXT NOT NULL, signature TEXT NOT NULL,
    source BLOB NOT NULL, PRIMARY KEY (tenant, name)
);
"""
_MIGRATIONS = (_TENSORS, _PROGRAMS)  # each leads to the next format, from an empty database on
WRITES = ("change", "change_program")  # the methods that change the index
_FREE_RECEIPT_BYTES = 1 << 20  # of each tenant, so that a full quota does not refuse a write that adds no data
_RECEIPT_ROW_BYTES = 128
FORMAT = len(_MIGRATIONS)
_SAVED = "name, version, modified, size, footprint"
_SELECT = "SELECT tenant, name, file, dtype, shape, masked, modified, sha256 FROM tensors WHERE tenant = ?"


class IdempotencyRecord(NamedTuple):
    """What a request with an Idempotency-Key has done."""

    key: str
    record: dict[str, Any]
    expires: float


class Source(NamedTuple):
    media: str
    sha256: str
    body: bytes


class Index:
    def __init__(self, path: Path, *, may_be_new: bool) -> None:
        self._database = database = sqlite3.connect(path, check_same_thread=False)
        try:
            application, version = (self._one(f"PRAGMA {name}") for name in ("application_id", "user_version"))
            is_new = not self._one("SELECT count(*) FROM sqlite_master")
            if is_new and not may_be_new:
                raise StartupError(f"{path} is missing or empty, yet there are tensors beside it; restore it")
            if not is_new and application != _APPLICATION:
                raise StartupError(f"{path} is not tensord's")
            if not is_new and version > FORMAT:
                raise StartupError(f"{path} has format {version}, and this tensord reads up to {FORMAT}; upgrade it")
            if (finding := self._one("PRAGMA quick_check(1)")) != "ok":  # or good files would be taken for strays
                raise sqlite3.DatabaseError(finding)
            # The journal keeps its blocks, so that a full disk does not stop a deletion.
            # On macOS, only `fullfsync` makes a commit reach the disk itself.
            database.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;")
            if due := "".join(_MIGRATIONS[0 if is_new else version :]):
                database.executescript(f"BEGIN; {due} PRAGMA user_version = {FORMAT}; COMMIT;")
            both = "SELECT tenant, footprint FROM tensors UNION ALL SELECT tenant, footprint FROM programs"
            self.footprints = Counter(self._totals(f"SELECT tenant, sum(footprint) FROM ({both}) GROUP BY tenant"))
            self._counted_from = time.time()  # the receipts that expire after this are in `_receipt_bytes`
            self._receipt_bytes = Counter(self._receipts_expiring(self._counted_from, math.inf))
        except BaseException:
            database.close()
            raise

    def files(self) -> set[str]:
        return {file for (file,) in self._database.execute("SELECT file FROM tensors")}

    def used(self, tenant: str) -> int:
        """Return what counts against a tenant's quota: its tensors, its programs and its unexpired receipts."""
        self._expire_receipts()
        return self.footprints[tenant] + max(self._receipt_bytes[tenant] - _FREE_RECEIPT_BYTES, 0)

    def find(self, tenant: str, names: Iterable[str]) -> list[Entry]:
        """Return the entries of those names that exist."""
        query = f"{_SELECT} AND name = ?"
        return [_entry(*row) for name in names for row in self._database.execute(query, (tenant, name.encode()))]

    def page(self, tenant: str, prefix: str, after: str, count: int) -> list[Entry]:
        return [_entry(*row) for row in self._page(_SELECT, tenant, prefix, after, count)]

    def program(self, tenant: str, name: str) -> tuple[SavedProgram, str] | None:
        """With its signature."""
        row = self._of_program(f"signature, {_SAVED}", tenant, name)
        return None if row is None else (_saved(*row[1:]), row[0])

    def source(self, tenant: str, saved: SavedProgram) -> Source | None:
        """None if the name has moved on."""
        row = self._of_program("version, media, sha256, source", tenant, saved.name)
        return Source(*row[1:]) if row and row[0] == saved.version else None

    def programs(self, tenant: str, prefix: str, after: str, count: int) -> list[SavedProgram]:
        rows = self._page(f"SELECT {_SAVED} FROM programs WHERE tenant = ?", tenant, prefix, after, count)
        return [_saved(*row) for row in rows]

    def programs_named(self, tenant: str, names: Collection[str]) -> set[str]:
        query = f"SELECT name FROM programs WHERE tenant = ? AND name IN ({', '.join('?' * len(names))})"
        return {name.decode() for (name,) in self._database.execute(query, [tenant, *map(str.encode, names)])}

    def receipt(self, tenant: str, key: str) -> dict[str, Any] | None:
        query = "SELECT record FROM receipts WHERE tenant = ? AND key = ? AND expires > ?"
        row = self._database.execute(query, (tenant, key, time.time())).fetchone()
        return None if row is None else dict(json.loads(row[0]))

    def change(
        self, tenant: str, gone: Collection[Entry], new: Collection[Entry], receipt: IdempotencyRecord | None
    ) -> None:
        """All of it or none, and durable when this returns."""
        growth = sum([entry.footprint for entry in new]) - sum([entry.footprint for entry in gone])
        with self._transaction(tenant, growth, receipt) as database:
            names = [(tenant, entry.name.encode()) for entry in gone]
            database.executemany("DELETE FROM tensors WHERE tenant = ? AND name = ?", names)
            database.executemany("INSERT INTO tensors VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", map(_row, new))

    def change_program(
        self,
        tenant: str,
        name: str,
        new: tuple[SavedProgram, str, Source] | None,
        growth: int,
        receipt: IdempotencyRecord | None,
    ) -> None:
        """As `change`."""
        with self._transaction(tenant, growth, receipt) as database:
            database.execute("DELETE FROM programs WHERE tenant = ? AND name = ?", (tenant, name.encode()))
            if new:
                saved, signature, (media, sha256, body) = new
                row = saved.version, saved.modified, saved.size, saved.footprint, media, sha256, signature, body
                database.execute(f"INSERT INTO programs VALUES ({', '.join('?' * 10)})", (tenant, name.encode(), *row))

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _transaction(self, tenant: str, growth: int, receipt: IdempotencyRecord | None) -> Iterator[sqlite3.Connection]:
        size = 0
        with self._database as database:
            yield database
            if receipt:
                self._expire_receipts()
                database.execute("DELETE FROM receipts WHERE expires <= ?", (self._counted_from,))
                row = tenant, receipt.key, json.dumps(receipt.record), receipt.expires
                database.execute("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?)", row)
                size = len(receipt.key) + len(row[2]) + _RECEIPT_ROW_BYTES
        self.footprints[tenant] += growth
        self._receipt_bytes[tenant] += size

    def _expire_receipts(self) -> None:
        now = max(time.time(), self._counted_from)
        self._receipt_bytes.subtract(self._receipts_expiring(self._counted_from, now))
        self._counted_from = now

    def _receipts_expiring(self, after: float, until: float) -> dict[str, int]:
        size = f"length(key) + length(record) + {_RECEIPT_ROW_BYTES}"
        rows = f"SELECT tenant, {size} AS size FROM receipts WHERE expires > ? AND expires <= ?"
        return self._totals(f"SELECT tenant, sum(size) FROM ({rows}) GROUP BY +tenant", after, until)

    def _totals(self, query: str, *parameters: float) -> dict[str, int]:
        return dict(self._database.execute(query, parameters))

    def _page(self, select: str, tenant: str, prefix: str, after: str, count: int) -> sqlite3.Cursor:
        """In the order of their UTF-8, in which no byte is 255."""
        first = max(prefix.encode(), after.encode() + b"\0")
        query = f"{select} AND name >= ? AND name < ? ORDER BY name LIMIT ?"
        return self._database.execute(query, (tenant, first, prefix.encode() + b"\xff", count))

    def _of_program(self, columns: str, tenant: str, name: str) -> Any:
        query = f"SELECT {columns} FROM programs WHERE tenant = ? AND name = ?"
        return self._database.execute(query, (tenant, name.encode())).fetchone()

    def _one(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]


def _entry(tenant: str, name: bytes, file: str, dtype: str, shape: str, masked: int, *rest: Any) -> Entry:
    return Entry(tenant, name.decode(), file, dtypes.from_name(dtype), tuple(json.loads(shape)), bool(masked), *rest)


def _saved(name: bytes, *rest: Any) -> SavedProgram:
    return SavedProgram(name.decode(), *rest)


def _row(entry: Entry) -> tuple[Any, ...]:
    kind = dtypes.NAMES[entry.dtype], json.dumps(entry.shape), entry.is_masked
    return entry.tenant, entry.name.encode(), entry.file, *kind, entry.modified, entry.sha256, entry.footprint
