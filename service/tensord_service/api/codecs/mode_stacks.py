"""A request's words for its modes, and for what it disables."""

from typing import Any

from tensord.spec.errors import InvalidArgumentError, error_prefix, show
from tensord.spec.program import DISABLE_OPTIONS, ModeSpec
from tensord.spec.wire import json_text
from tensord_service.api.codecs.inputs import text

MAX_ID = 256


def read_mode(given: Any) -> ModeSpec:
    """A name, or an object that has the name, the settings, and perhaps an id."""
    settings = dict(given) if isinstance(given, dict) else {"name": given}
    name, key = text("a mode's name", settings.pop("name", None)), settings.pop("id", None)
    if key is not None and not (0 < len(text("a mode's id", key)) <= MAX_ID and key.isprintable()):
        raise InvalidArgumentError(f"{show(key)} cannot be a mode's id; use 1 to {MAX_ID} printable characters")
    return ModeSpec(name, settings, key)


def read_queried_mode(given: str) -> ModeSpec:
    with error_prefix("mode"):
        parsed = json_text.parse_object(given.encode(errors="replace")) if given.startswith("{") else given
    return read_mode(parsed)


def read_disable(given: Any) -> str | None:
    if given is not None and given not in DISABLE_OPTIONS:
        raise InvalidArgumentError(f"disable is {show(given)}; use {' or '.join(DISABLE_OPTIONS)}")
    return None if given is None else str(given)
