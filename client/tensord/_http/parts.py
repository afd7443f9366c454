"""Build the requests that send a body in parts, when a reverse proxy rejects it as too large.

Each part is kept on the service as a tensor of bytes. The original request is then sent with a list of their refs in
place of its body. This module does no I/O, so the blocking and the async client share it.
"""

from collections.abc import Iterator

import numpy as np

from tensord._http import calls
from tensord._http.calls import Request, Response
from tensord.spec import wire
from tensord.spec.errors import TooLargeError
from tensord.spec.wire import safetensors
from tensord.spec.wire.raw import Body

_HEADER_BYTES = 512  # The allowance for the safetensors header of a part.
_SMALLEST_LIMIT = 2048


def limit_below(size: int) -> int:
    """Guess the limit of a proxy that rejected a body of this size, as the next lower power of two."""
    limit = 1 << max(size - 1, 1).bit_length() - 1
    if limit < _SMALLEST_LIMIT:
        raise proxy_limit_error(size)
    return limit


def proxy_limit_error(size: int) -> TooLargeError:
    return TooLargeError(
        f"a proxy in front of the service refused a body of {size} bytes; "
        "raise its limit, which in nginx is client_max_body_size"
    )


def split(body: Body, limit: int) -> Iterator[bytearray]:
    """Yield parts of the body that each fit in a request of `limit` bytes."""
    size, part = limit - _HEADER_BYTES, bytearray()
    for chunk in body.chunks:
        remaining = memoryview(chunk)
        while remaining:
            free_bytes = size - len(part)
            part += remaining[:free_bytes]
            remaining = remaining[free_bytes:]
            if len(part) == size:
                yield part
                part = bytearray()
    if part:
        yield part


def upload_request(part: bytearray) -> Request:
    body = safetensors.encode({"part": np.frombuffer(part, np.uint8)}, calls.to_json({"keep": ["part"]}))
    return Request("/v1/run", body, headers=(calls.idempotency_header(), (wire.BODY_PARTS_HEADER, b"upload")))


def parse_ref(response: Response) -> str:
    return str(calls.decode_tensors(response)[1]["kept"]["part"]["ref"])


def join_request(request: Request, refs: list[str]) -> Request:
    """Return the request with its body replaced by the refs of the uploaded parts."""
    listing = Body.from_chunks([calls.to_json({"refs": refs}).encode()])
    return request._replace(body=listing, headers=(*request.headers, (wire.BODY_PARTS_HEADER, b"join")))


def release_request(refs: list[str]) -> Request:
    return calls.json_request("/v1/run", {"release": refs})
