"""Convert a text file from its encoding to UTF-8."""

import codecs

from tensord.spec.errors import InvalidArgumentError, MalformedDataError, show

_NOT_CHARSETS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape", "undefined")  # Python's own codecs
_NAME_ENCODING = "with --encoding, or the charset of a request's Content-Type"


def to_utf8(data: bytes | memoryview, encoding: str | None) -> bytes:
    """Return a text file in UTF-8, without a byte order mark, and with a line feed alone as each line break."""
    name = "UTF-8" if encoding is None else encoding
    try:
        if codecs.lookup(name).name in _NOT_CHARSETS:
            raise LookupError(name)
        text = str(data, name).removeprefix("\N{BYTE ORDER MARK}").encode()
    except UnicodeError as error:
        raise MalformedDataError(
            f"byte {getattr(error, 'start', 0)} is not {name} text; name the file's encoding, such as windows-1252 or "
            f"utf-16, {_NAME_ENCODING}"
        ) from None
    except (LookupError, ValueError):
        raise InvalidArgumentError(
            f"there is no encoding {show(name)}; use one such as utf-8, windows-1252 or utf-16"
        ) from None

    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in text and b"\n\0" in text:  # UTF-16 without a byte order mark may be valid UTF-8, but would be misread.
        raise MalformedDataError(
            f"the text is not {name}, and looks like UTF-16; name utf-16, utf-16-le or utf-16-be {_NAME_ENCODING}"
        )
    return text
