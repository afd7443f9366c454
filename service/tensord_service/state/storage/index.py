"""The SQLite index of stored tensors, saved programs and idempotency records (the table `receipts`)."""

import contextlib
import json
import math
import sqlite3
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensord.spec import dtypes
from tensord.spec.errors import StartupError
from tensord_service.state.storage.blocks import Tail
from tensord_service.state.storage.entries import Entry, IdempotencyRecord, SavedProgram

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
_APPENDS = """
ALTER TABLE tensors ADD COLUMN appended TEXT;
CREATE INDEX tensors_by_file ON tensors (file);
CREATE TABLE checksums (file TEXT PRIMARY KEY, blocks BLOB NOT NULL);
"""
_MIGRATIONS = (_TENSORS, _PROGRAMS, _APPENDS)  # each upgrades the format by one; an empty database has format 0
# The methods that commit a request's effects, after which it cannot be stopped. `add_checksums` is not one: it only
# caches what a read has computed, and that read must still end at its deadline.
COMMITS = ("change", "change_program")
_FREE_RECORD_BYTES = 1 << 20  # of each tenant, so that a full quota does not refuse a write that adds no data
_RECORD_ROW_BYTES = 128
FORMAT = len(_MIGRATIONS)
_PROGRAM_COLUMNS = "name, version, modified, size, footprint"
_SELECT_TENSORS = "SELECT * FROM tensors WHERE tenant = ?"
BUSY_SECONDS = 60  # how long a commit and a backup wait for each other


class Source(NamedTuple):
    """The request body that saved a program."""

    media: str
    sha256: str
    body: bytes


class Index:
    """The open database, with a running total of each tenant's disk usage. Only one thread may use it at a time."""

    def __init__(self, path: Path, *, may_be_new: bool) -> None:
        self._database = sqlite3.connect(path, BUSY_SECONDS, check_same_thread=False)
        try:
            self._check_and_migrate(path, may_be_new)
            both = "SELECT tenant, footprint FROM tensors UNION ALL SELECT tenant, footprint FROM programs"
            self.footprints = Counter(self._totals(f"SELECT tenant, sum(footprint) FROM ({both}) GROUP BY tenant"))
            self._counted_from = time.time()  # the records that expire after this are in `_record_bytes`
            self._record_bytes = Counter(self._records_expiring(self._counted_from, math.inf))
        except BaseException:
            self._database.close()
            raise

    def files(self) -> set[str]:
        """Return the ids of all the files that the index lists."""
        return {file for (file,) in self._database.execute("SELECT file FROM tensors")}

    def used(self, tenant: str) -> int:
        """Return what counts against a tenant's quota: its tensors, its programs and its idempotency records."""
        self._expire_records()
        return self.footprints[tenant] + max(self._record_bytes[tenant] - _FREE_RECORD_BYTES, 0)

    def find(self, tenant: str, names: Iterable[str]) -> list[Entry]:
        """Return the entries of those names that exist."""
        query = f"{_SELECT_TENSORS} AND name = ?"
        return [_entry(*row) for name in names for row in self._database.execute(query, (tenant, name.encode()))]

    def find_files(self, files: Iterable[str]) -> list[Entry]:
        """Return the entries, of any tenant, that have these file ids."""
        query = "SELECT * FROM tensors WHERE file = ?"
        return [_entry(*row) for file in files for row in self._database.execute(query, (file,))]

    def checksums(self, file: str) -> bytes | None:
        """Return the checksums of a file's blocks. There are none yet for a file from before format 3."""
        row = self._database.execute("SELECT blocks FROM checksums WHERE file = ?", (file,)).fetchone()
        return None if row is None else bytes(row[0])

    def add_checksums(self, file: str, checksums: bytes) -> None:
        """Save the checksums of a file's blocks, unless the file is no longer listed."""
        with self._database as database:
            query = "INSERT OR IGNORE INTO checksums SELECT file, ? FROM tensors WHERE file = ?"
            database.execute(query, (checksums, file))

    def page(self, tenant: str, prefix: str, after: str, count: int) -> list[Entry]:
        return [_entry(*row) for row in self._page(_SELECT_TENSORS, tenant, prefix, after, count)]

    def program(self, tenant: str, name: str) -> tuple[SavedProgram, str] | None:
        """Return a saved program with its signature, or None if there is none of that name."""
        row = self._program_row(f"signature, {_PROGRAM_COLUMNS}", tenant, name)
        return None if row is None else (_saved(*row[1:]), row[0])

    def source(self, tenant: str, saved: SavedProgram) -> Source | None:
        """Return a program's source, or None if that version has been overwritten or deleted."""
        row = self._program_row("version, media, sha256, source", tenant, saved.name)
        return Source(*row[1:]) if row and row[0] == saved.version else None

    def programs(self, tenant: str, prefix: str, after: str, count: int) -> list[SavedProgram]:
        rows = self._page(f"SELECT {_PROGRAM_COLUMNS} FROM programs WHERE tenant = ?", tenant, prefix, after, count)
        return [_saved(*row) for row in rows]

    def programs_named(self, tenant: str, names: Collection[str]) -> set[str]:
        """Return the subset of `names` under which the tenant has saved a program."""
        query = f"SELECT name FROM programs WHERE tenant = ? AND name IN ({', '.join('?' * len(names))})"
        return {name.decode() for (name,) in self._database.execute(query, [tenant, *map(str.encode, names)])}

    def idempotency_record(self, tenant: str, key: str) -> dict[str, Any] | None:
        query = "SELECT record FROM receipts WHERE tenant = ? AND key = ? AND expires > ?"
        row = self._database.execute(query, (tenant, key, time.time())).fetchone()
        return None if row is None else dict(json.loads(row[0]))

    def change(
        self,
        tenant: str,
        removed: Collection[Entry],
        new: Collection[Entry],
        checksums: Mapping[str, bytes],
        record: IdempotencyRecord | None,
    ) -> None:
        """Remove some tensors, add others and save a record, in one transaction that is durable when this returns.

        `checksums` has those of each new file.
        """
        growth = sum([entry.footprint for entry in new]) - sum([entry.footprint for entry in removed])
        with self._transaction(tenant, growth, record) as database:
            names = [(tenant, entry.name.encode()) for entry in removed]
            database.executemany("DELETE FROM tensors WHERE tenant = ? AND name = ?", names)
            database.executemany("INSERT INTO tensors VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", map(_row, new))
            dropped_files = {entry.file for entry in removed} - {entry.file for entry in new}
            database.executemany("DELETE FROM checksums WHERE file = ?", [(file,) for file in dropped_files])
            database.executemany("INSERT INTO checksums VALUES (?, ?)", checksums.items())

    def change_program(
        self,
        tenant: str,
        name: str,
        new: tuple[SavedProgram, str, Source] | None,
        growth: int,
        record: IdempotencyRecord | None,
    ) -> None:
        """Replace a saved program, or with None delete it, in one durable transaction."""
        with self._transaction(tenant, growth, record) as database:
            database.execute("DELETE FROM programs WHERE tenant = ? AND name = ?", (tenant, name.encode()))
            if new:
                saved, signature, (media, sha256, body) = new
                row = saved.version, saved.modified, saved.size, saved.footprint, media, sha256, signature, body
                database.execute(f"INSERT INTO programs VALUES ({', '.join('?' * 10)})", (tenant, name.encode(), *row))

    def close(self) -> None:
        self._database.close()

    def _check_and_migrate(self, path: Path, may_be_new: bool) -> None:
        """Refuse a database that is foreign, too new or corrupt, and bring any other to the present format."""
        version = check_format(self._database, path)
        if not (version or may_be_new):
            raise StartupError(f"{path} is missing or empty, yet there are tensors beside it; restore it")

        # The journal keeps its blocks, so that a full disk does not stop a deletion.
        # On macOS, only `fullfsync` makes a commit reach the disk itself.
        self._database.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;")
        if migrations := "".join(_MIGRATIONS[version:]):
            self._database.executescript(f"BEGIN; {migrations} PRAGMA user_version = {FORMAT}; COMMIT;")

    @contextlib.contextmanager
    def _transaction(self, tenant: str, growth: int, record: IdempotencyRecord | None) -> Iterator[sqlite3.Connection]:
        """Run a block in a transaction that also saves the record. Update the totals only once it has committed."""
        size = 0
        with self._database as database:
            yield database
            if record:
                self._expire_records()
                database.execute("DELETE FROM receipts WHERE expires <= ?", (self._counted_from,))
                row = tenant, record.key, json.dumps(record.content), record.expires
                database.execute("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?)", row)
                size = len(record.key) + len(row[2]) + _RECORD_ROW_BYTES
        self.footprints[tenant] += growth
        self._record_bytes[tenant] += size

    def _expire_records(self) -> None:
        now = max(time.time(), self._counted_from)
        self._record_bytes.subtract(self._records_expiring(self._counted_from, now))
        self._counted_from = now

    def _records_expiring(self, after: float, until: float) -> dict[str, int]:
        """Return each tenant's bytes of idempotency records that expire in this interval."""
        size = f"length(key) + length(record) + {_RECORD_ROW_BYTES}"
        rows = f"SELECT tenant, {size} AS size FROM receipts WHERE expires > ? AND expires <= ?"
        return self._totals(f"SELECT tenant, sum(size) FROM ({rows}) GROUP BY +tenant", after, until)

    def _totals(self, query: str, *parameters: float) -> dict[str, int]:
        return dict(self._database.execute(query, parameters))

    def _page(self, select: str, tenant: str, prefix: str, after: str, count: int) -> sqlite3.Cursor:
        """Select a page of rows, ordered by the UTF-8 of their names. The byte 255 sorts after any such name."""
        first = max(prefix.encode(), after.encode() + b"\0")
        query = f"{select} AND name >= ? AND name < ? ORDER BY name LIMIT ?"
        return self._database.execute(query, (tenant, first, prefix.encode() + b"\xff", count))

    def _program_row(self, columns: str, tenant: str, name: str) -> Any:
        query = f"SELECT {columns} FROM programs WHERE tenant = ? AND name = ?"
        return self._database.execute(query, (tenant, name.encode())).fetchone()


def check_format(database: sqlite3.Connection, path: Path) -> int:
    """Return an index's format, which is 0 if it is empty. Refuse one that is foreign, too new or corrupt."""

    def one(query: str) -> Any:
        return database.execute(query).fetchone()[0]

    if not one("SELECT count(*) FROM sqlite_master"):
        return 0
    if one("PRAGMA application_id") != _APPLICATION:
        raise StartupError(f"{path} is not tensord's")
    if (version := int(one("PRAGMA user_version"))) > FORMAT:
        raise StartupError(f"{path} has format {version}, and this tensord reads up to {FORMAT}; upgrade it")
    if (finding := one("PRAGMA quick_check(1)")) != "ok":  # or good files could be removed as orphans
        raise sqlite3.DatabaseError(finding)
    return version


def all_entries(database: sqlite3.Connection) -> list[Entry]:
    """Return every tenant's tensors, from an index of any format."""
    return [_entry(*row) for row in database.execute("SELECT * FROM tensors")]


def _entry(
    tenant: str,
    name: bytes,
    file: str,
    dtype: str,
    shape: str,
    masked: int,
    modified: float,
    sha256: str,
    footprint: int,
    appended: str | None = None,
) -> Entry:
    kind = dtypes.from_name(dtype), tuple(json.loads(shape)), bool(masked)
    base_rows, rows_tail, mask_tail, *columns = json.loads(appended) if appended else (None, (), ())
    tails = Tail(*rows_tail), Tail(*mask_tail)
    return Entry(tenant, name.decode(), file, *kind, modified, sha256, base_rows, *tails, tuple(columns))


def _saved(name: bytes, *rest: Any) -> SavedProgram:
    return SavedProgram(name.decode(), *rest)


def _row(entry: Entry) -> tuple[Any, ...]:
    kind = dtypes.NAMES[entry.dtype], json.dumps(entry.shape), entry.base_has_mask
    # The field `appended` has what appends need: where the files end, followed by the columns' names if there are any.
    fields = [entry.base_rows, entry.rows_tail, entry.mask_tail, *entry.columns]
    appended = json.dumps(fields) if entry.base_rows is not None or entry.columns else None
    return entry.tenant, entry.name.encode(), entry.file, *kind, entry.modified, entry.sha256, entry.footprint, appended
