"""The keys file. Each line has a key's id, its tenant, the SHA-256 of the key, and the time of its creation.

A key holds 256 random bits, so a slow hash would add nothing.
"""

import contextlib
import hashlib
import hmac
import logging
import os
import re
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import filelock

from tensord.spec.durability import sync_directory, sync_file
from tensord.spec.errors import InvalidArgumentError, NotFoundError, StorageError, show
from tensord_service import descriptors

_TENANT = r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}"
_LINE = re.compile(rf"\s*([0-9a-f]{{12}})\s+({_TENANT})\s+([0-9a-f]{{64}})\s+(\S+)\s*")
_PREFIX = "td_"
_log = logging.getLogger("tensord")


class Key(NamedTuple):
    id: str
    tenant: str
    digest: str
    created: str


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _id_in(key: str) -> str:
    return key[len(_PREFIX) :][:12]


def _lines(path: Path) -> list[str]:
    """Read the file's lines. A missing file counts as empty, so that a service can start before it has any key."""
    try:
        return path.read_text("utf-8-sig").splitlines()
    except FileNotFoundError:
        return []
    except (OSError, UnicodeError) as error:
        descriptors.raise_if_ran_out(error)
        raise StorageError(f"cannot read the keys file {path} as UTF-8 text: {error}") from None


def list_keys(path: Path) -> list[Key]:
    """Return the keys in the file, and log a warning for each malformed line."""
    keys = []
    for number, line in enumerate(_lines(path), 1):
        if match := _LINE.fullmatch(line):
            keys.append(Key(*match.groups()))
        elif line.strip() and not line.lstrip().startswith("#"):
            _log.warning("Line %d of %s is not a valid key entry, and is ignored", number, path)
    return keys


def add(path: Path, tenant: str) -> str:
    """Create a key for a tenant, and return it. The file gets only its hash."""
    if not re.fullmatch(_TENANT, tenant):
        advice = "use up to 64 letters, digits or ._@-, starting with a letter or digit"
        raise InvalidArgumentError(f"{show(tenant)} cannot name a tenant; {advice}")
    key = f"{_PREFIX}{secrets.token_hex(6)}_{secrets.token_urlsafe(32)}"
    with _editing(path) as lines:
        lines.append(" ".join(Key(_id_in(key), tenant, _digest(key), datetime.now(UTC).isoformat(timespec="seconds"))))
    return key


def revoke(path: Path, which: str) -> list[Key]:
    """Remove and return the keys that `which` selects: a key, a key's id, or else a tenant."""
    with _editing(path) as lines:
        keys = {line: Key(*match.groups()) for line in lines if (match := _LINE.fullmatch(line))}
        revoked = [line for line, key in keys.items() if which == key.id or _digest(which) == key.digest]
        revoked = revoked or [line for line, key in keys.items() if which == key.tenant]
        if not revoked:
            raise NotFoundError(f"{path} has no such key, id or tenant; `tensord keys list` shows them")
        lines[:] = [line for line in lines if line not in revoked]
    return [keys[line] for line in revoked]


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[list[str]]:
    """Yield the file's lines to be changed, and then replace the file atomically.

    The new file keeps the old one's owner and mode, so that root can edit a service's file.
    """
    path = path.resolve()
    temporary = path.with_name(f"{path.name}.new")
    try:
        with filelock.FileLock(path.with_name(f"{path.name}.lock")):
            yield (lines := _lines(path))
            temporary.unlink(missing_ok=True)
            with open(temporary, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines(f"{line}\n" for line in lines)
                _copy_permissions(path, file.fileno())
                sync_file(file)
            temporary.replace(path)
            sync_directory(path.parent)
    except OSError as error:
        raise StorageError(f"cannot write the keys file {path}: {error.strerror}") from None


def _copy_permissions(source: Path, descriptor: int) -> None:
    """Copy a file's owner and mode. Windows has neither: there a new file inherits its folder's access rules."""
    if hasattr(os, "fchown"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            status = source.stat()
            os.chmod(descriptor, status.st_mode)
            os.fchown(descriptor, status.st_uid, status.st_gid)


class Keyring:
    """The keys that a service accepts.

    It checks the file for changes on each request, so a change applies at once. An unreadable file admits nobody.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._name = path, str(path)
        self._keys: dict[str, Key] = {}
        self._version: object = None

    def find(self, key: str) -> Key | None:
        """Return the entry of a valid key, or None. The comparison takes constant time."""
        self._refresh()
        known = self._keys.get(_id_in(key))  # an id is no secret
        return known if hmac.compare_digest(_digest(key), known.digest if known else "0" * 64) else None

    def _refresh(self) -> None:
        try:
            status = os.stat(self._name)
            version: object = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            version = None
        if version != self._version:
            try:
                self._keys, self._version = {key.id: key for key in list_keys(self._path)}, version
            except StorageError as error:
                self._keys, self._version = {}, object()  # no version equals this, so the next request retries
                _log.error("%s", error)
