"""Decompress a request's body."""

import zlib
from collections.abc import Callable

from tensord.spec.errors import MalformedDataError, TooLargeError

ENCODINGS = {"gzip": 31, "x-gzip": 31, "deflate": 15}  # with zlib's `wbits` for each
_INPUT_BYTES, _OUTPUT_BYTES = 16 << 10, 4 << 20  # of one step


def inflate(body: memoryview, encoding: str, limit: int, reserve: Callable[[int], None]) -> memoryview:
    """Decompress in steps, checking the limit and reserving memory for each, since a small body can expand hugely."""
    output, stream = bytearray(), zlib.decompressobj(ENCODINGS[encoding])
    try:
        for begin in range(0, len(body), _INPUT_BYTES):
            remaining: bytes | memoryview = body[begin : begin + _INPUT_BYTES]
            while remaining:
                if stream.eof:  # gzip files may follow each other
                    stream = zlib.decompressobj(ENCODINGS[encoding])
                piece = stream.decompress(remaining, _OUTPUT_BYTES)
                if len(output) + len(piece) > limit:
                    detail = f"the body inflates to more than the limit of {limit} bytes"
                    raise TooLargeError(detail).with_fields(limit=limit)
                reserve(len(piece))
                output += piece
                remaining = stream.unused_data if stream.eof else stream.unconsumed_tail
    except zlib.error as error:
        raise MalformedDataError(f"the body is not valid {encoding}: {error}") from None
    if not stream.eof:
        raise MalformedDataError(f"the body is not valid {encoding}: it ends too soon")
    return memoryview(output)
