"""The rules for the names of stored tensors and saved programs, and their encoding in a URL."""

import base64
import contextlib
import re

from tensord.spec.errors import InvalidArgumentError, show

MAX_NAME_BYTES = 1024
ENCODED_PREFIX = "~b64-"  # no name starts with ~

_PLAIN_SEGMENT = re.compile(r"[A-Za-z0-9_.-]*[A-Za-z0-9_-]")


def validate_name(name: object, what: str = "stored tensor") -> str:
    """Return the name if it is valid. `what` says in the error message what kind of thing it names."""
    with contextlib.suppress(UnicodeEncodeError):
        if isinstance(name, str) and 0 < len(name.encode()) <= MAX_NAME_BYTES and not name.startswith("~"):
            return name
    raise InvalidArgumentError(
        f"{show(name)} cannot name a {what}; use text of 1 to {MAX_NAME_BYTES} bytes in UTF-8 "
        "that does not start with ~"
    )


def name_to_path(name: str) -> str:
    """Encode a name for a URL path, in a form that no proxy changes.

    Percent-encoding is not enough: a proxy may decode it, and then merge slashes, resolve dots or reject a character.
    """
    if all(_PLAIN_SEGMENT.fullmatch(segment) for segment in name.split("/")):
        return name
    return ENCODED_PREFIX + _base64(name)


def name_from_path(text: str) -> str:
    """Reverse `name_to_path`, for a path that has already been percent-decoded."""
    if not text.startswith(ENCODED_PREFIX):
        return text
    encoded = text.removeprefix(ENCODED_PREFIX).rstrip("=")
    with contextlib.suppress(ValueError):
        name = base64.urlsafe_b64decode(f"{encoded}==").decode()
        if _base64(name) == encoded:  # The decoder ignores characters outside its alphabet.
            return name
    raise InvalidArgumentError(f"{show(text)} is not a name; after {ENCODED_PREFIX}, give its UTF-8 in base64url")


def _base64(name: str) -> str:
    return base64.urlsafe_b64encode(name.encode()).decode().rstrip("=")
