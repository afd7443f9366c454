"""Decompress a request's body or a file."""

import zlib
from collections.abc import Iterator

from tensord.spec.errors import MalformedDataError

ENCODINGS = {"gzip": 31, "x-gzip": 31, "deflate": 15}  # with zlib's `wbits` for each
_INPUT_BYTES, _OUTPUT_BYTES = 16 << 10, 4 << 20  # of one step


def inflate(data: bytes | memoryview, encoding: str) -> Iterator[bytes]:
    """Decompress in small pieces, so that the caller can enforce a limit on data that expands hugely."""
    stream = zlib.decompressobj(ENCODINGS[encoding])
    try:
        for begin in range(0, len(data), _INPUT_BYTES):
            remaining = data[begin : begin + _INPUT_BYTES]
            while remaining:
                if stream.eof:  # gzip files may follow each other
                    stream = zlib.decompressobj(ENCODINGS[encoding])
                yield stream.decompress(remaining, _OUTPUT_BYTES)
                remaining = stream.unused_data if stream.eof else stream.unconsumed_tail
    except zlib.error as error:
        raise MalformedDataError(f"the data is not valid {encoding}: {error}") from None
    if not stream.eof:
        raise MalformedDataError(f"the data is not valid {encoding}: it ends too soon")
