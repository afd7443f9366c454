"""Which format a body has, and which its reply should have."""

import functools

from tensord.spec import wire
from tensord.spec.errors import NotAcceptableError, UnsupportedMediaTypeError, show
from tensord_service.api.codecs.compression import ENCODINGS

FORMATS = (wire.JSON, wire.SAFETENSORS, wire.NPY, wire.CSV)  # in our order of preference
_CURL_DEFAULT = "application/x-www-form-urlencoded"


def encoding(content_encoding: str) -> str:
    """Empty for none."""
    if (name := content_encoding.lower()) not in ("", "identity", *ENCODINGS):
        raise UnsupportedMediaTypeError(f"Content-Encoding {show(name)} is not supported; use gzip, deflate or none")
    return "" if name == "identity" else name


def body_format(content_type: str) -> str:
    media = content_type.partition(";")[0].strip().lower()
    if media in FORMATS:
        return media
    if media in ("", _CURL_DEFAULT):
        return wire.JSON
    raise UnsupportedMediaTypeError(f"Content-Type {show(media)} is not supported; use one of {', '.join(FORMATS)}")


def _weights(header: str, given: str) -> dict[str, float]:
    weights = {}
    for item in given.lower().split(","):
        name, *parameters = (part.strip() for part in item.split(";"))
        try:
            weights[name] = next((float(p[2:]) for p in parameters if p.startswith("q=")), 1.0)
        except ValueError:
            raise NotAcceptableError(f"the weight in {header}'s {show(item)} is not a number") from None
    return weights


@functools.lru_cache(maxsize=64)
def reply_encoding(accept_encoding: str) -> str:
    """Empty for none."""
    weights = _weights("Accept-Encoding", accept_encoding)
    best = max(("gzip", "deflate", "identity"), key=lambda name: weights.get(name, 0))
    return best if best != "identity" and weights.get(best, 0) > 0 else ""


@functools.lru_cache(maxsize=64)
def reply_format(accept: str) -> str:
    """By RFC 9110: the most specific range gives a format its weight. On equal weights a format named outright wins."""
    weights = _weights("Accept", accept.strip() or "*/*")

    def rank(media: str) -> tuple[float, bool]:
        ranges = (media, media.partition("/")[0] + "/*", "*/*")
        return next((weights[name] for name in ranges if name in weights), 0.0), media in weights

    best = max(FORMATS, key=rank)
    if not rank(best)[0] > 0:
        raise NotAcceptableError(f"Accept {show(accept)} allows none of {', '.join(FORMATS)}")
    return best
