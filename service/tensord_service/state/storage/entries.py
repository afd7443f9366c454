"""The rows of the storage index as objects."""

import dataclasses
import functools
import json
import math
import re
import secrets
import threading
import time
import weakref
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tensord.spec import missing
from tensord.spec.dtypes import NAMES, Array, DType
from tensord.spec.layouts import Layout
from tensord.spec.sizes import Shape
from tensord_service.dispatch.tensor import Tensor
from tensord_service.state.storage.blocks import Tail

_QUOTA_UNIT = 4096  # the disk quota is counted in multiples of this
_NO_TAIL = Tail()
_APPENDED_VERSION = re.compile(r"[0-9a-f]{32}\.([0-9]{1,19})\.([0-9a-f]{8})([0-9a-f]{8})")


def footprint_of(size: int) -> int:
    """Return what data of this size counts against the disk quota: whole units, plus one for header and index."""
    return -(-size // _QUOTA_UNIT) * _QUOTA_UNIT + _QUOTA_UNIT


def _time_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


class SharedFiles:
    """What the versions that share files have in common. The files are not removed while this object is alive."""

    def __init__(self) -> None:
        self.checksums: bytes | None = None  # of the blocks of the safetensors file, once they are known
        self.holds = weakref.WeakSet[Any]()  # each is a `Hold`


@dataclass(eq=False)
class Entry:
    """One version of a stored tensor: a safetensors file, followed by the tails of the files that appends write."""

    tenant: str
    name: str
    file: str  # the random id in the names of its files
    dtype: DType
    shape: Shape
    base_has_mask: bool  # whether the safetensors file holds a mask
    modified: float
    sha256: str = ""  # of the safetensors file
    base_rows: int | None = None  # how many rows that file has, if more have been appended
    rows_tail: Tail = _NO_TAIL
    mask_tail: Tail = _NO_TAIL  # the mask of the last rows
    columns: tuple[str, ...] = ()  # their names, if it was stored from a table with a header

    # The other fields are not in the index.
    shared: SharedFiles = field(default_factory=SharedFiles)
    is_current: bool = True  # False once its name has been overwritten, appended to or deleted
    part_of: tuple["Entry", Layout] | None = None  # if it stands for a view of a version, and has no files of its own
    resident: Tensor | None = None  # its data on the CPU, if it stands for a version that was moved off the disk
    holds: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet, init=False)
    loading: threading.Lock = field(default_factory=threading.Lock, init=False)  # so that only one request loads it

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle only the fields that are in the index."""
        stored = self.tenant, self.name, self.file, self.dtype, self.shape, self.base_has_mask, self.modified
        return Entry, (*stored, self.sha256, self.base_rows, self.rows_tail, self.mask_tail, self.columns)

    @classmethod
    def new(cls, tenant: str, name: str, array: Array, columns: tuple[str, ...] = ()) -> "Entry":
        kind = array.dtype, array.shape, missing.is_masked(array)
        return cls(tenant, name, secrets.token_hex(16), *kind, time.time(), columns=columns)

    def with_rows(self, count: int, rows_tail: Tail, mask_tail: Tail) -> "Entry":
        """Return the version in the same files that has `count` rows and these tails."""
        base_rows = self.shape[0] if self.base_rows is None else self.base_rows
        return dataclasses.replace(
            self,
            shape=(count, *self.shape[1:]),
            modified=time.time(),
            base_rows=None if count == base_rows else base_rows,
            rows_tail=rows_tail,
            mask_tail=mask_tail,
        )

    def earlier(self, version: str) -> "Entry | None":
        """Return the version with this id, if appends can have made this one from it. Its checksums are unverified."""
        if self.base_rows is None:
            return None
        if version == self.file:
            return self.with_rows(self.base_rows, _NO_TAIL, _NO_TAIL)
        match = _APPENDED_VERSION.fullmatch(version)
        if match is None or not self.base_rows < (count := int(match[1])) < self.shape[0]:
            return None

        later_elements = (self.shape[0] - count) * math.prod(self.shape[1:])
        rows_tail = Tail(self.rows_tail.size - later_elements * self.dtype.itemsize, int(match[2], 16))
        return self.with_rows(count, rows_tail, Tail(max(self.mask_tail.size - later_elements, 0), int(match[3], 16)))

    def part(self, layout: Layout) -> "Entry":
        """Return an entry that stands for a view of this version. It is stale from the start, so it is never cached."""
        fields = self.tenant, self.name, secrets.token_hex(16), self.dtype, layout.shape, self.is_masked, self.modified
        return Entry(*fields, is_current=False, part_of=(self, layout))

    def in_memory(self, tensor: Tensor) -> "Entry":
        """Return an entry that has this version's data as a tensor on the CPU, and needs no files."""
        fields = self.tenant, self.name, secrets.token_hex(16), self.dtype, self.shape, self.is_masked, self.modified
        return Entry(*fields, is_current=False, resident=tensor)

    @functools.cached_property
    def version(self) -> str:
        """The id of this version. Its checksums tell it from one that got other rows after a backup was restored."""
        if self.base_rows is None:
            return self.file
        return f"{self.file}.{self.shape[0]}.{self.rows_tail.crc:08x}{self.mask_tail.crc:08x}"

    @property
    def is_masked(self) -> bool:
        return self.base_has_mask or self.mask_tail.size > 0

    @property
    def is_stale(self) -> bool:
        """Whether no later request can read this version, so that a loaded copy of it is useless."""
        return not (self.is_current or self.holds)

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.dtype.itemsize + self.is_masked)

    @property
    def base_bytes(self) -> tuple[int, int]:
        """The sizes of the data and of the mask in the safetensors file."""
        count = math.prod(self.shape if self.base_rows is None else (self.base_rows, *self.shape[1:]))
        return count * self.dtype.itemsize, count * self.base_has_mask

    @property
    def footprint(self) -> int:
        size = self.nbytes + (len(json.dumps(self.columns)) if self.columns else 0)
        return footprint_of(size) + _QUOTA_UNIT * (bool(self.rows_tail.size) + bool(self.mask_tail.size))

    def footprint_with(self, rows: Array, has_mask: bool) -> int:
        """Return the footprint after appending these rows."""
        rows_tail = Tail(self.rows_tail.size + rows.size * self.dtype.itemsize)
        mask_tail = Tail(self.mask_tail.size + rows.size * has_mask)
        return self.with_rows(self.shape[0] + len(rows), rows_tail, mask_tail).footprint

    @property
    def etag(self) -> str:
        return f'"{self.version}"'

    def describe(self) -> dict[str, Any]:
        modified = _time_text(self.modified)
        kind = {"dtype": NAMES[self.dtype], "shape": self.shape, **({"masked": True} if self.is_masked else {})}
        return {"name": self.name, **kind, "bytes": self.nbytes, "etag": self.etag, "modified": modified}


@dataclass(frozen=True)
class SavedProgram:
    """One version of a saved program. Its source is the request body that saved it, byte for byte."""

    name: str
    version: str  # random
    modified: float
    size: int  # of the source
    footprint: int

    @classmethod
    def new(cls, name: str, size: int, signature: str) -> "SavedProgram":
        return cls(name, secrets.token_hex(16), time.time(), size, footprint_of(size + len(signature)))

    @property
    def etag(self) -> str:
        return f'"{self.version}"'

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "bytes": self.size, "etag": self.etag, "modified": _time_text(self.modified)}


class IdempotencyRecord(NamedTuple):
    """What a request with an Idempotency-Key has done, and until when a repeat of it gets the same answer."""

    key: str
    content: dict[str, Any]
    expires: float
