"""A compressed body. It is inflated a piece at a time, so that a small one cannot take much by surprise."""

import zlib
from collections.abc import Callable

from tensord.spec.errors import MalformedDataError, TooLargeError

ENCODINGS = {"gzip": 31, "x-gzip": 31, "deflate": 15}  # and zlib's number for each
_TAKEN, _GIVEN = 16 << 10, 4 << 20


def inflate(body: memoryview, encoding: str, limit: int, make_room: Callable[[int], None]) -> memoryview:
    whole, stream = bytearray(), zlib.decompressobj(ENCODINGS[encoding])
    try:
        for begin in range(0, len(body), _TAKEN):
            left: bytes | memoryview = body[begin : begin + _TAKEN]
            while left:
                if stream.eof:  # gzip files may follow each other
                    stream = zlib.decompressobj(ENCODINGS[encoding])
                piece = stream.decompress(left, _GIVEN)
                if len(whole) + len(piece) > limit:
                    raise TooLargeError(f"the body inflates to more than the limit of {limit} bytes").with_fields(
                        limit=limit
                    )
                make_room(len(piece))
                whole += piece
                left = stream.unused_data if stream.eof else stream.unconsumed_tail
    except zlib.error as error:
        raise MalformedDataError(f"the body is not valid {encoding}: {error}") from None
    if not stream.eof:
        raise MalformedDataError(f"the body is not valid {encoding}: it ends too soon")
    return memoryview(whole)
