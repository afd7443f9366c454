"""Join a body that was uploaded in parts, because a reverse proxy would refuse it whole."""

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.wire import json_text
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine.context import RequestContext

MAX_LISTING_BYTES = 1 << 20


def find_parts(context: RequestContext, listing: memoryview) -> list[Array]:
    """Return the bytes of the tenant's tensors that the listing names, in its order."""
    document = json_text.parse_object(listing)
    refs = document.get("refs")
    if len(document) != 1 or type(refs) is not list or any(type(ref) is not str for ref in refs):
        raise InvalidArgumentError('to join parts, the body is {"refs": [...]}, a list of the parts\' refs')

    parts = []
    for ref in refs:
        part = context.tenant.leases.get(ref)
        is_in_host_memory = type(part) is Tensor and type(part.data) is np.ndarray
        if not is_in_host_memory or part.dtype != dtypes.uint8 or len(part.shape) != 1:
            raise InvalidArgumentError(
                f"the part {show(ref)} must be a uint8 tensor of one dim, kept with Tensord-Body-Parts: upload"
            )
        parts.append(part.data)
    return parts


def join_parts(parts: list[Array], buffer: memoryview) -> None:
    if parts:
        np.concatenate(parts, out=np.frombuffer(buffer, np.uint8))
