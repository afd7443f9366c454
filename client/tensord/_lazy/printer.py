"""Format a tensor as text or HTML. For a large tensor, only the corners that are shown are downloaded."""

import math
import sys
from collections.abc import Sequence

import numpy as np

from tensord._display.blocks import error_block
from tensord._display.markup import to_html
from tensord._display.tensors import Corners, heading
from tensord._lazy import scopes
from tensord._lazy.graph import SMALL_BYTES
from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import TensordError
from tensord.spec.ops import OPS
from tensord.spec.tensor import Tensor

_MAX_PRINTED_ELEMENTS = 1 << 16


@scopes.suspended()
def as_text(x: Tensor, separator: str, prefix: str) -> str:
    """Format a tensor as NumPy does. With so many dims that even the corners are large, show less or nothing."""
    options, shown, threshold = np.get_printoptions(), x, sys.maxsize
    edge = options["edgeitems"]
    if x.size > options["threshold"]:
        max_elements, threshold = max(_MAX_PRINTED_ELEMENTS, options["threshold"], (2 * edge + 1) ** 2), 0
        fitting = (n for n in (edge, 1) if math.prod(min(size, 2 * n + 1) for size in x.shape) <= max_elements)
        if (edge := next(fitting, -1)) < 0:
            x[tuple(slice(1) for _ in x.shape)].numpy()  # Raise the tensor's error, if it has failed.
            return "[...]"
        for dim, size in enumerate(x.shape):
            if size > 2 * edge + 1:
                shown = _concat_ranges(shown, dim, [range(edge + 1), range(size - edge, size)])

    (data, mask), formatter = missing.split(shown.numpy()), None
    if mask is not None:
        words = ["--" if is_missing else str(x) for x, is_missing in zip(data.flat, mask.flat, strict=True)]
        data, formatter = np.array(words, object).reshape(data.shape), {"all": str}
    return np.array2string(
        data,
        separator=separator,
        prefix=prefix,
        threshold=threshold,
        edgeitems=edge,
        formatter=formatter,  # type: ignore[arg-type]
    )


def as_html(x: Tensor, *, is_abstract: bool) -> str:
    metadata = "Tensor", x.shape, x.dtype, str(x.device)
    if is_abstract:
        return to_html([heading(*metadata, "no data")])
    corners = Corners.from_shape(x.shape)
    try:
        values = _read_corners(x, corners)
    except TensordError as error:
        return to_html([heading(*metadata), error_block(error)])
    head = heading(*metadata, "masked" if missing.is_masked(values) else "")
    return to_html([head, corners.grid(values)] if x.size else [head])


@scopes.suspended()
def _read_corners(x: Tensor, corners: Corners) -> Array:
    if x.nbytes <= SMALL_BYTES:  # A small tensor is cached once it has been read.
        return corners.select(x.numpy()) if x.size else x.numpy()
    matrices = []
    for matrix in corners.matrices:
        shown = x[(*matrix, None)]
        for dim, ranges in enumerate(corners.ranges, 1):
            shown = _concat_ranges(shown, dim, ranges) if ranges[1:] else shown
        matrices.append(shown)
    values: Array = OPS["concat"].function(matrices).numpy()
    return values


def _concat_ranges(x: Tensor, dim: int, ranges: Sequence[range]) -> Tensor:
    """Select ranges along a dim. It uses slices, since a cluster gathers the whole tensor for an index list."""
    parts = [x[(*[slice(None)] * dim, slice(span.start, span.stop))] for span in ranges]
    joined: Tensor = OPS["concat"].function(parts, axis=dim)
    return joined
