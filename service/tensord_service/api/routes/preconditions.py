"""`If-Match` and `If-None-Match`, by RFC 9110."""

import re
from collections.abc import Mapping

from tensord.spec.errors import InvalidArgumentError, show
from tensord_service.state.storage.entries import Condition

_TAG = re.compile(r'(W/)?("[^"]*")|([^\s,"]+)')


def read_condition(headers: Mapping[bytes, str]) -> Condition:
    return Condition(_tags(headers.get(b"if-match"), "If-Match"), _tags(headers.get(b"if-none-match"), "If-None-Match"))


def _tags(given: str | None, header: str) -> list[str] | None:
    """A shell eats the quotes of a tag, so one without them counts too. A weak one never allows a write."""
    if given is None:
        return None
    if not (found := _TAG.findall(given)):
        raise InvalidArgumentError(f"{header} is {show(given)}; use an ETag, or *")
    return [
        "*" if bare == "*" else quoted or f'"{bare}"'
        for weak, quoted, bare in found
        if not weak or header != "If-Match"
    ]
