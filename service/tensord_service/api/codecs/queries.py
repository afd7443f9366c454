"""Read a request's query string."""

from urllib.parse import parse_qsl

from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.program import ModeSpec
from tensord_service.api.codecs.mode_stacks import read_queried_mode


def read_query(query: bytes, modes: list[ModeSpec] | None = None) -> dict[str, str]:
    """Return the parameters, none of which may repeat. If `modes` is given, each `mode` is appended to it instead."""
    options: dict[str, str] = {}
    for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True) if query else ():
        if name == "mode" and modes is not None:
            modes.append(read_queried_mode(value))
        elif name in options:
            raise InvalidArgumentError(f"{show(name)} is given twice in the query")
        else:
            options[name] = value
    return options


def require_known_options(options: dict[str, str], *known: str) -> None:
    if unknown := options.keys() - known:
        raise InvalidArgumentError(f"the query has no {show(min(unknown))}; it takes {', '.join(known) or 'nothing'}")


def pop_flag(options: dict[str, str], name: str) -> bool | None:
    """Remove a parameter that is `true` or `false`, and return its value, or None if it is absent."""
    if (text := options.pop(name, None)) not in (None, "true", "false"):
        raise InvalidArgumentError(f"{name} is {show(text)}; use true or false")
    return None if text is None else text == "true"
