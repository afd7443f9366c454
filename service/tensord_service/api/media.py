"""Which format a body has, and which its reply should have."""

import functools

from tensord.spec import wire
from tensord.spec.errors import NotAcceptableError, UnsupportedMediaTypeError, show
from tensord_service.api.inflating import ENCODINGS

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


@functools.lru_cache(maxsize=64)
def reply_format(accept: str) -> str:
    """By RFC 9110: the most specific range gives a format its weight. On equal weights a format named outright wins."""
    weights = {}
    for item in (accept.strip() or "*/*").lower().split(","):
        media, *parameters = (part.strip() for part in item.split(";"))
        try:
            weights[media] = next((float(p[2:]) for p in parameters if p.startswith("q=")), 1.0)
        except ValueError:
            raise NotAcceptableError(f"the weight in Accept's {show(item)} is not a number") from None

    def rank(media: str) -> tuple[float, bool]:
        ranges = (media, media.partition("/")[0] + "/*", "*/*")
        return next((weights[name] for name in ranges if name in weights), 0.0), media in weights

    best = max(FORMATS, key=rank)
    if not rank(best)[0] > 0:
        raise NotAcceptableError(f"Accept {show(accept)} allows none of {', '.join(FORMATS)}")
    return best
