"""Check the fields of a request's JSON."""

from typing import Any

from tensord.spec.errors import InvalidArgumentError, show

_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


def get_field(document: dict[str, Any], name: str, kind: type) -> Any:
    """Return a field that must be a dict, a list or a string. One that is missing or null counts as empty."""
    value = document.get(name)
    if value is not None and type(value) is not kind:
        raise InvalidArgumentError(f"{name} is {show(value)}, but should be {_TYPE_NAMES[kind]}")
    return kind() if value is None else value


def require_known_fields(subject: str, document: dict[str, Any], fields: tuple[str, ...]) -> None:
    if unknown := document.keys() - fields:
        raise InvalidArgumentError(f"{subject} has no field {show(min(unknown))}; it has {', '.join(fields)}")


def checked_text(subject: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{subject} is {show(value)}, but should be text")
    return value


def checked_bool(subject: str, value: Any) -> bool:
    if type(value) is not bool:
        raise InvalidArgumentError(f"{subject} is {show(value)}, but should be true or false")
    return value
