"""Name the real format of a file whose suffix or media type is wrong. This never decides how a file is read."""

import contextlib
import re
from collections.abc import Iterator

from tensord.spec import wire
from tensord.spec.errors import MalformedDataError, TooLargeError

_NAME_IT = "give it the suffix {}, or send it as {}".format
_UNPACK = "unpack it first"
# The first bytes of each binary format, its description, the formats that read it, and what to do with it.
_SIGNATURES = (
    (rb"PAR1\x15", "a Parquet file", (wire.PARQUET,), _NAME_IT(".parquet", wire.PARQUET)),
    (rb"ARROW1\0\0", "an Arrow IPC file", (wire.ARROW_FILE, wire.ARROW_STREAM), _NAME_IT(".arrow", wire.ARROW_FILE)),
    (
        rb"\xff{4}...\0",
        "an Arrow IPC stream",
        (wire.ARROW_FILE, wire.ARROW_STREAM),
        _NAME_IT(".arrows", wire.ARROW_STREAM),
    ),
    (
        rb"PK\x03\x04",
        "an xlsx workbook or another zip archive",
        (wire.XLSX,),
        f"if it is a workbook, {_NAME_IT('.xlsx', wire.XLSX)}; otherwise {_UNPACK}",
    ),
    (rb"\xd0\xcf\x11\xe0", "an xls or encrypted workbook", (wire.XLSX,), "save it as xlsx without a password"),
    (rb"\x1f\x8b\x08", "compressed with gzip", (), "add .gz to its name, or send it with Content-Encoding: gzip"),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", (), _UNPACK),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2", (), _UNPACK),
    (rb"\xfd7zXZ\0", "compressed with xz", (), _UNPACK),
    (rb"\x93NUMPY", "an npy file", (), _NAME_IT(".npy", wire.NPY)),
)
_JSON_RECORD = re.compile(rb'\s*+(\[?)\s*+\{\s*+"[^"\n]*+"\s*+:')


def check_signature(data: bytes | memoryview, format: str) -> None:
    """Raise an error if the data starts like a binary format other than `format`."""
    for signature, description, formats, remedy in _SIGNATURES:
        if format not in formats and re.match(signature, bytes(data[:16]), re.DOTALL):
            raise MalformedDataError(f"the data is {description}, not what its suffix or media type says; {remedy}")


@contextlib.contextmanager
def naming_real_format(data: bytes | memoryview) -> Iterator[None]:
    """If the block cannot parse the data as JSON, and the data starts like a binary format, name that format."""
    try:
        yield
    except (MalformedDataError, TooLargeError):  # Binary data may have enough brackets to seem deeply nested.
        check_signature(data, wire.JSON)
        raise


def check_not_json(text: bytes) -> None:
    """Raise an error if text that is to be read as CSV holds JSON records from its start to its end."""
    if not (start := _JSON_RECORD.match(text)) or not text.rstrip().endswith(b"]" if start[1] else b"}"):
        return
    if start[1]:
        raise MalformedDataError(
            "the text is a JSON list, not CSV; save it as JSON Lines, or give it the suffix .json for `tensord run`"
        )
    raise MalformedDataError(
        f"the text is JSON Lines, not CSV; {_NAME_IT('.jsonl', wire.JSON_LINES)}; if it is gzipped, use .jsonl.gz, or "
        "add Content-Encoding: gzip"
    )
