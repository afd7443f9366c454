"""What the index knows of one version of a stored tensor, and the conditions on it."""

import math
import secrets
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tensord.spec import gaps
from tensord.spec.dtypes import NAMES, Array, DType
from tensord.spec.errors import PreconditionError, show
from tensord.spec.sizes import Shape

_BLOCK = 4096


@dataclass(eq=False)
class Entry:
    """Its file stays while this object is alive, even if the name has moved on."""

    tenant: str
    name: str
    file: str  # random, so it also tells versions apart
    dtype: DType
    shape: Shape
    is_masked: bool
    modified: float
    sha256: str = ""
    is_gone: bool = False  # whether its name has moved on
    users: set[str] = field(default_factory=set)  # the requests that read it now
    loading: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def new(cls, tenant: str, name: str, array: Array) -> "Entry":
        return cls(tenant, name, secrets.token_hex(16), array.dtype, array.shape, gaps.is_masked(array), time.time())

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.dtype.itemsize + self.is_masked)

    @property
    def footprint(self) -> int:
        """What counts against the quota: whole blocks, and one more for the header and the index."""
        return -(-self.nbytes // _BLOCK) * _BLOCK + _BLOCK

    @property
    def etag(self) -> str:
        return f'"{self.file}"'

    def describe(self) -> dict[str, Any]:
        modified = datetime.fromtimestamp(self.modified, UTC).isoformat(timespec="milliseconds")
        kind = {"dtype": NAMES[self.dtype], "shape": self.shape, **({"masked": True} if self.is_masked else {})}
        return {"name": self.name, **kind, "bytes": self.nbytes, "etag": self.etag, "modified": modified}


class Condition(NamedTuple):
    """Each is a list of ETags, in which `*` stands for any version. None asks nothing."""

    match: list[str] | None = None
    none_match: list[str] | None = None

    def require(self, name: str, entry: Entry | None) -> None:
        if self.match is not None and not _is_among(entry, self.match):
            now = f"has the ETag {entry.etag}" if entry else "does not exist"
            raise PreconditionError(f"the tensor {show(name)} {now}, so If-Match fails")
        if self.is_known(entry):
            raise PreconditionError(f"the tensor {show(name)} exists, so If-None-Match fails")

    def is_known(self, entry: Entry | None) -> bool:
        return _is_among(entry, self.none_match or [])


def _is_among(entry: Entry | None, etags: list[str]) -> bool:
    return entry is not None and ("*" in etags or entry.etag in etags)
