"""Send a body in parts, where a reverse proxy refuses it whole. No I/O here, so both kinds of client share it.

Each part is kept on the service as a tensor of bytes. The request itself then lists their refs in place of its body.
"""

from collections.abc import Iterator

import numpy as np

from tensord._http import calls
from tensord._http.calls import Request, Response
from tensord.spec import wire
from tensord.spec.errors import TooLargeError
from tensord.spec.wire import safetensors
from tensord.spec.wire.raw import Body

_HEADER_BYTES = 512  # room for the safetensors header of a part
_SMALLEST_LIMIT = 2048


def limit_below(size: int) -> int:
    """Guess the limit of a proxy that refused this size. It does not state its limit, which is often a power of two."""
    limit = 1 << max(size - 1, 1).bit_length() - 1
    if limit < _SMALLEST_LIMIT:
        raise refused(size)
    return limit


def refused(size: int) -> TooLargeError:
    return TooLargeError(
        f"a proxy in front of the service refused a body of {size} bytes; "
        "raise its limit, which in nginx is client_max_body_size"
    )


def split(body: Body, limit: int) -> Iterator[bytearray]:
    size, part = limit - _HEADER_BYTES, bytearray()
    for chunk in body.chunks:
        rest = memoryview(chunk)
        while rest:
            room = size - len(part)
            part += rest[:room]
            rest = rest[room:]
            if len(part) == size:
                yield part
                part = bytearray()
    if part:
        yield part


def upload_request(part: bytearray) -> Request:
    body = safetensors.encode({"part": np.frombuffer(part, np.uint8)}, calls.to_json({"keep": ["part"]}))
    return Request("/v1/run", body, headers=(calls.new_key(), (wire.BODY_PARTS_HEADER, b"upload")))


def ref_in(response: Response) -> str:
    return str(calls.decode_tensors(response)[1]["kept"]["part"]["ref"])


def joining_request(request: Request, refs: list[str]) -> Request:
    listing = Body.from_chunks([calls.to_json({"refs": refs}).encode()])
    return request._replace(body=listing, headers=(*request.headers, (wire.BODY_PARTS_HEADER, b"join")))


def release_request(refs: list[str]) -> Request:
    return calls.json_request("/v1/run", {"release": refs})
