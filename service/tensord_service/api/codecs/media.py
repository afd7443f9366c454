"""Content negotiation: the format and the encoding of a request's body, and of its reply."""

import functools
import re

from tensord.spec import wire
from tensord.spec.errors import NotAcceptableError, UnsupportedMediaTypeError, show
from tensord.spec.wire.compression import ENCODINGS

BODY_FORMATS = (wire.JSON, wire.SAFETENSORS, wire.NPY, *wire.TABLES)
REPLY_FORMATS = (wire.JSON, wire.SAFETENSORS, wire.NPY, *wire.WRITTEN_TABLES)  # in our order of preference
_ALIASES = {"application/x-ndjson": wire.JSON_LINES, "application/x-gzip": wire.GZIPPED_CSV}
_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^";\s]*)', re.IGNORECASE)
_CURL_DEFAULT = "application/x-www-form-urlencoded"


def encoding(content_encoding: str) -> str:
    """Return the compression that a Content-Encoding header names, or an empty string for none."""
    if (name := content_encoding.lower()) not in ("", "identity", *ENCODINGS):
        raise UnsupportedMediaTypeError(f"Content-Encoding {show(name)} is not supported; use gzip, deflate or none")
    return "" if name == "identity" else name


def body_format(content_type: str) -> str:
    """Return the format that a Content-Type header names. A missing one, or curl's default, means JSON."""
    media = content_type.partition(";")[0].strip().lower()
    if (media := _ALIASES.get(media, media)) in BODY_FORMATS:
        return media
    if media in ("", _CURL_DEFAULT):
        return wire.JSON
    raise UnsupportedMediaTypeError(
        f"Content-Type {show(media)} is not supported; use one of {', '.join(BODY_FORMATS)}"
    )


def table_charset(content_type: str) -> str | None:
    """Return the charset that a Content-Type header names, if it is that of a table in text."""
    match = _CHARSET.search(content_type)
    return match[1] if match and body_format(content_type) in wire.TEXT_TABLES else None


def _weights(header: str, value: str) -> dict[str, float]:
    """Return the `q` weight of each item in the value of an Accept or Accept-Encoding header."""
    weights = {}
    for item in value.lower().split(","):
        name, *parameters = (part.strip() for part in item.split(";"))
        try:
            weights[name] = next((float(p[2:]) for p in parameters if p.startswith("q=")), 1.0)
        except ValueError:
            raise NotAcceptableError(f"the weight in {header}'s {show(item)} is not a number") from None
    return weights


@functools.lru_cache(maxsize=64)
def reply_encoding(accept_encoding: str) -> str:
    """Return the compression that an Accept-Encoding header prefers, or an empty string for none."""
    weights = _weights("Accept-Encoding", accept_encoding)
    best = max(("gzip", "deflate", "identity"), key=lambda name: weights.get(name, 0))
    return best if best != "identity" and weights.get(best, 0) > 0 else ""


@functools.lru_cache(maxsize=64)
def reply_format(accept: str) -> str:
    """Return the format that an Accept header prefers.

    As in RFC 9110, the most specific range gives a format its weight. In a tie, a format that is named exactly wins.
    """
    weights = _weights("Accept", accept.strip() or "*/*")

    def rank(media: str) -> tuple[float, bool]:
        ranges = (media, media.partition("/")[0] + "/*", "*/*")
        return next((weights[name] for name in ranges if name in weights), 0.0), media in weights

    best = max(REPLY_FORMATS, key=rank)
    if not rank(best)[0] > 0:
        raise NotAcceptableError(f"Accept {show(accept)} allows none of {', '.join(REPLY_FORMATS)}")
    return best
