"""Read the `modes` and `disable` fields of a request."""

from typing import Any

from tensord.spec.errors import InvalidArgumentError, error_prefix, show
from tensord.spec.program import DISABLE_OPTIONS, ModeSpec
from tensord.spec.wire import json_text
from tensord_service.api.codecs.fields import checked_text

MAX_ID = 256


def read_mode(value: Any) -> ModeSpec:
    """Read a mode from its name, or from an object that has its name, its settings and optionally an id."""
    settings = dict(value) if isinstance(value, dict) else {"name": value}
    name, key = checked_text("a mode's name", settings.pop("name", None)), settings.pop("id", None)
    if key is not None and not (0 < len(checked_text("a mode's id", key)) <= MAX_ID and key.isprintable()):
        raise InvalidArgumentError(f"{show(key)} cannot be a mode's id; use 1 to {MAX_ID} printable characters")
    return ModeSpec(name, settings, key)


def read_queried_mode(value: str) -> ModeSpec:
    """Read a mode from a query parameter, which is a name or the text of a JSON object."""
    with error_prefix("mode"):
        parsed = json_text.parse_object(value.encode(errors="replace")) if value.startswith("{") else value
    return read_mode(parsed)


def read_disable(value: Any) -> str | None:
    if value is not None and value not in DISABLE_OPTIONS:
        raise InvalidArgumentError(f"disable is {show(value)}; use {' or '.join(DISABLE_OPTIONS)}")
    return None if value is None else str(value)
