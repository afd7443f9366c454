"""The index: which file each name stands for, and what requests with a key have done. For one thread at a time."""

import json
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tensord.spec import dtypes
from tensord.spec.errors import StartupError
from tensord_service.storage.entries import Entry

FORMAT = 1
_APPLICATION = int.from_bytes(b"tnsd")
_SCHEMA = f"""
BEGIN;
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
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_SELECT = "SELECT tenant, name, file, dtype, shape, masked, modified, sha256 FROM tensors WHERE tenant = ?"


class Receipt(NamedTuple):
    """What a request with an Idempotency-Key has done."""

    key: str
    record: dict[str, Any]
    expires: float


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
            database.executescript(f"PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL; {_SCHEMA * is_new}")
        except BaseException:
            database.close()
            raise

    def files(self) -> set[str]:
        return {file for (file,) in self._database.execute("SELECT file FROM tensors")}

    def footprints(self) -> dict[str, int]:
        return dict(self._database.execute("SELECT tenant, sum(footprint) FROM tensors GROUP BY tenant"))

    def find(self, tenant: str, name: str) -> Entry | None:
        row = self._database.execute(f"{_SELECT} AND name = ?", (tenant, name.encode())).fetchone()
        return None if row is None else _entry(*row)

    def page(self, tenant: str, prefix: str, after: str, count: int) -> list[Entry]:
        """In the order of their UTF-8, in which no byte is 255."""
        first = max(prefix.encode(), after.encode() + b"\0")
        query = f"{_SELECT} AND name >= ? AND name < ? ORDER BY name LIMIT ?"
        rows = self._database.execute(query, (tenant, first, prefix.encode() + b"\xff", count))
        return [_entry(*row) for row in rows]

    def receipt(self, tenant: str, key: str) -> dict[str, Any] | None:
        query = "SELECT record FROM receipts WHERE tenant = ? AND key = ? AND expires > ?"
        row = self._database.execute(query, (tenant, key, time.time())).fetchone()
        return None if row is None else dict(json.loads(row[0]))

    def change(self, tenant: str, gone: Iterable[Entry], new: Iterable[Entry], receipt: Receipt | None) -> None:
        """All of it or none, and durable when this returns."""
        with self._database as database:
            names = [(tenant, entry.name.encode()) for entry in gone]
            database.executemany("DELETE FROM tensors WHERE tenant = ? AND name = ?", names)
            database.executemany("INSERT INTO tensors VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", map(_row, new))
            if receipt:
                database.execute("DELETE FROM receipts WHERE expires <= ?", (time.time(),))
                row = tenant, receipt.key, json.dumps(receipt.record), receipt.expires
                database.execute("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?)", row)

    def close(self) -> None:
        self._database.close()

    def _one(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]


def _entry(tenant: str, name: bytes, file: str, dtype: str, shape: str, masked: int, *rest: Any) -> Entry:
    return Entry(tenant, name.decode(), file, dtypes.named(dtype), tuple(json.loads(shape)), bool(masked), *rest)


def _row(entry: Entry) -> tuple[Any, ...]:
    kind = dtypes.NAMES[entry.dtype], json.dumps(entry.shape), entry.is_masked
    return entry.tenant, entry.name.encode(), entry.file, *kind, entry.modified, entry.sha256, entry.footprint
