"""The rows of the storage index as objects, and the HTTP preconditions on their versions."""

import functools
import hashlib
import math
import secrets
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tensord.spec import missing
from tensord.spec.dtypes import NAMES, Array, DType
from tensord.spec.errors import PreconditionError, show
from tensord.spec.sizes import Shape

_BLOCK = 4096


def footprint_of(size: int) -> int:
    """Return what data of this size counts against the disk quota: whole blocks, plus one for header and index."""
    return -(-size // _BLOCK) * _BLOCK + _BLOCK


def _time_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


@dataclass(eq=False)
class Entry:
    """One version of a stored tensor. Its file is not removed while this object is alive, even if it is stale."""

    tenant: str
    name: str
    file: str  # random, so it also tells versions apart
    dtype: DType
    shape: Shape
    is_masked: bool
    modified: float
    sha256: str = ""
    is_stale: bool = False  # whether its name has been overwritten or deleted
    loading: threading.Lock = field(default_factory=threading.Lock)  # so that two requests do not both load it

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle only the fields that are in the index."""
        stored = self.tenant, self.name, self.file, self.dtype, self.shape, self.is_masked, self.modified, self.sha256
        return Entry, stored

    @classmethod
    def new(cls, tenant: str, name: str, array: Array) -> "Entry":
        return cls(tenant, name, secrets.token_hex(16), array.dtype, array.shape, missing.is_masked(array), time.time())

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.dtype.itemsize + self.is_masked)

    @property
    def footprint(self) -> int:
        return footprint_of(self.nbytes)

    @property
    def etag(self) -> str:
        return f'"{self.file}"'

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


class Condition(NamedTuple):
    """The ETags of If-Match and If-None-Match, in which `*` stands for any version. None means no such header."""

    match: list[str] | None = None
    none_match: list[str] | None = None

    def require(self, name: str, entry: Entry | SavedProgram | None, noun: str = "tensor") -> None:
        """Raise `PreconditionError` unless the conditions hold for the present version, which is None if absent."""
        if self.match is not None and not _is_among(entry, self.match):
            state = f"has the ETag {entry.etag}" if entry else "does not exist"
            raise PreconditionError(f"the {noun} {show(name)} {state}, so If-Match fails")
        if _is_among(entry, self.none_match or []):
            raise PreconditionError(f"the {noun} {show(name)} exists, so If-None-Match fails")

    def is_cached(self, *etags: str) -> bool:
        """Return whether a read may answer 304. Unlike `require`, this needs the ETag of the same representation."""
        return any(etag == "*" or etag in etags for etag in self.none_match or [])


def representation_etag(entry: Entry | SavedProgram, representation: str) -> str:
    """Return the ETag of one format or part of a version. It extends the version's ETag."""
    return f'{entry.etag[:-1]}-{hashlib.sha256(representation.encode()).hexdigest()[:16]}"'


def _is_among(entry: Entry | SavedProgram | None, etags: list[str]) -> bool:
    """Return whether one of the ETags is that of this version, or of any representation of it."""
    if entry is None:
        return False
    return any(etag in ("*", entry.etag) or etag.startswith(f"{entry.etag[:-1]}-") for etag in etags)
