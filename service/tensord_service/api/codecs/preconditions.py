"""Read the `If-Match` and `If-None-Match` headers of RFC 9110."""

import re
from collections.abc import Mapping

from tensord.spec.errors import InvalidArgumentError, show
from tensord_service.state.storage.conditions import Condition

_TAG = re.compile(r'(W/)?("[^"]*")|([^\s,"]+)')


def read_condition(headers: Mapping[bytes, str]) -> Condition:
    return Condition(_tags(headers.get(b"if-match"), "If-Match"), _tags(headers.get(b"if-none-match"), "If-None-Match"))


def _tags(value: str | None, header: str) -> list[str] | None:
    """Return the ETags in a header. Weak ones are dropped from If-Match, where they never match.

    A tag without quotes is accepted too, since a shell often strips them.
    """
    if value is None:
        return None
    if not (tags := _TAG.findall(value)):
        raise InvalidArgumentError(f"{header} is {show(value)}; use an ETag, or *")
    return [
        "*" if bare == "*" else quoted or f'"{bare}"' for weak, quoted, bare in tags if not weak or header != "If-Match"
    ]
