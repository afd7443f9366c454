"""Join a body that was uploaded in parts, because a reverse proxy would refuse it whole."""

from collections.abc import Callable

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, TooLargeError, show
from tensord.spec.wire import json_text
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine.context import RequestContext

MAX_LISTING_BYTES = 1 << 20


def require_body_size(length: int, limit: int) -> None:
    if length > limit:
        raise TooLargeError(f"the body has {length} bytes, and the limit is {limit}").with_fields(limit=limit)


def join(context: RequestContext, listing: memoryview, limit: int, reserve: Callable[[int], None]) -> memoryview:
    """Concatenate the tenant's tensors that the body lists by ref, and return their bytes."""
    document = json_text.parse_object(listing)
    refs = document.get("refs")
    if len(document) != 1 or type(refs) is not list or any(type(ref) is not str for ref in refs):
        raise InvalidArgumentError('to join parts, the body is {"refs": [...]}, a list of the parts\' refs')

    parts = [_part(context, ref) for ref in refs]
    context.body_size = sum(map(len, parts))
    require_body_size(context.body_size, limit)
    reserve(context.body_size)
    joined = context.engine.pool.take(context.body_size)
    return (np.concatenate(parts, out=joined) if parts else joined).data


def _part(context: RequestContext, ref: str) -> Array:
    part = context.tenant_state.leases.get(ref)
    if type(part) is not Tensor or type(part.data) is not np.ndarray or (part.dtype, part.ndim) != (dtypes.uint8, 1):
        raise InvalidArgumentError(
            f"the part {show(ref)} must be a uint8 tensor of one dim, kept with Tensord-Body-Parts: upload"
        )
    return part.data
