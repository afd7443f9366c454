"""The HTTP preconditions on the versions of named tensors and saved programs."""

import hashlib
from typing import NamedTuple

from tensord.spec.errors import PreconditionError, show
from tensord_service.state.storage.entries import Entry, SavedProgram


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
