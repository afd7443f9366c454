"""The keys file. Each line is a key's id, its tenant, the SHA-256 of the key, and when it was made.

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
    """A file that is not there has no keys, so a service may start before its first."""
    try:
        return path.read_text("utf-8-sig").splitlines()
    except FileNotFoundError:
        return []
    except (OSError, UnicodeError) as error:
        descriptors.raise_if_ran_out(error)
        raise StorageError(f"cannot read the keys file {path} as UTF-8 text: {error}") from None


def list_keys(path: Path) -> list[Key]:
    found = []
    for number, line in enumerate(_lines(path), 1):
        if match := _LINE.fullmatch(line):
            found.append(Key(*match.groups()))
        elif line.strip() and not line.lstrip().startswith("#"):
            _log.warning("Line %d of %s is not a key's, and is ignored", number, path)
    return found


def add(path: Path, tenant: str) -> str:
    if not re.fullmatch(_TENANT, tenant):
        raise InvalidArgumentError(
            f"{show(tenant)} cannot name a tenant; use up to 64 letters, digits and ._@-, from a letter or digit on"
        )
    key = f"{_PREFIX}{secrets.token_hex(6)}_{secrets.token_urlsafe(32)}"
    with _editing(path) as lines:
        lines.append(" ".join(Key(_id_in(key), tenant, _digest(key), datetime.now(UTC).isoformat(timespec="seconds"))))
    return key


def revoke(path: Path, which: str) -> list[Key]:
    """One key, by itself or its id, or else all of a tenant's."""
    with _editing(path) as lines:
        keys = {line: Key(*match.groups()) for line in lines if (match := _LINE.fullmatch(line))}
        gone = [line for line, key in keys.items() if which == key.id or _digest(which) == key.digest]
        gone = gone or [line for line, key in keys.items() if which == key.tenant]
        if not gone:
            raise NotFoundError(f"{path} has no such key, id or tenant; `tensord keys list` shows them")
        lines[:] = [line for line in lines if line not in gone]
    return [keys[line] for line in gone]


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[list[str]]:
    """A reader sees the old file or the new one. It keeps its owner, so that root may edit a service's."""
    path = path.resolve()
    draft = path.with_name(f"{path.name}.new")
    try:
        with filelock.FileLock(path.with_name(f"{path.name}.lock")):
            yield (lines := _lines(path))
            draft.unlink(missing_ok=True)
            with open(draft, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines(f"{line}\n" for line in lines)
                _copy_permissions(path, file.fileno())
                sync_file(file)
            draft.replace(path)
            sync_directory(path.parent)
    except OSError as error:
        raise StorageError(f"cannot write the keys file {path}: {error.strerror}") from None


def _copy_permissions(source: Path, descriptor: int) -> None:
    """On Windows there is no owner or mode to copy: a new file inherits the access rules of its folder."""
    if hasattr(os, "fchown"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            status = source.stat()
            os.chmod(descriptor, status.st_mode)
            os.fchown(descriptor, status.st_uid, status.st_gid)


class Keyring:
    """It looks at the file for each request, so a change holds at once. A file that cannot be read lets nobody in."""

    def __init__(self, path: Path) -> None:
        self._path, self._name = path, str(path)
        self._keys: dict[str, Key] = {}
        self._version: object = None

    def find(self, key: str) -> Key | None:
        self._refresh()
        known = self._keys.get(_id_in(key))  # an id is no secret
        return known if hmac.compare_digest(_digest(key), known.digest if known else "0" * 64) else None

    def _refresh(self) -> None:
        try:
            now = os.stat(self._name)
            version: object = now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns
        except OSError:
            version = None
        if version != self._version:
            try:
                self._keys, self._version = {key.id: key for key in list_keys(self._path)}, version
            except StorageError as error:
                self._keys, self._version = {}, object()  # try again, since the cause may pass
                _log.error("%s", error)
