"""The layouts that the CPU's kernels give their results."""

import math
from collections.abc import Sequence

from tensord.spec import dtypes
from tensord.spec.layouts import Layout
from tensord.spec.ops.casts import format_order
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.elementwise import Elementwise
from tensord.spec.ops.indexing import spans
from tensord.spec.ops.parameters import Key
from tensord.spec.sizes import Shape, alike, is_spread, wrap_axes
from tensord.spec.symbolic.guards import is_wider
from tensord_service.backends.cpu.arrays import PARALLEL_FROM
from tensord_service.dispatch.tensor import Tensor
from tensord_service.shapes.layouts import is_packed


def layout_of(x: Tensor) -> Layout:
    return Layout(x.shape, x.meta.strides, x.meta.storage_offset)


def view(op: Op, arguments: Arguments, shape: Shape) -> Layout | None:
    """None if the result has memory of its own."""
    x = arguments.get("x")
    if not isinstance(x, Tensor):
        return None
    own = layout_of(x)
    match op.name:
        case "getitem" if len(op.operands(arguments)) == 1:
            return own.indexed(arguments["key"], shape)
        case "permute_dims":
            return own.permuted(arguments["axes"], shape)
        case "reshape":
            return own.reshaped(shape)
        case "broadcast_to":
            return own.broadcast(shape)
        case "linalg.diagonal":
            return own.diagonal(arguments["offset"], shape)
        case "real" | "imag" if x.dtype in dtypes.COMPLEXES:
            return Layout(shape, tuple([2 * stride for stride in own.strides]), 2 * own.offset + (op.name == "imag"))
        case "real":
            return own
        case "contiguous":
            fastest_first = reversed(format_order(arguments["memory_format"], x.ndim))
            return own if is_packed(shape, own.strides, fastest_first) is True else None
    return None


def fresh(op: Op, arguments: Arguments, shape: Shape) -> Layout:
    order = _fresh_order(op, arguments, shape) if len(shape) > 1 else None
    if order is None:
        return Layout.packed(shape)
    packed = Layout.packed(tuple([shape[dim] for dim in order]))
    return packed.permuted(tuple([order.index(dim) for dim in range(len(shape))]), shape)


def _fresh_order(op: Op, arguments: Arguments, shape: Shape) -> Sequence[int] | None:
    """None is row-major."""
    x, operands = arguments.get("x"), op.operands(arguments)
    if isinstance(op.rule, Elementwise) or op.name in ("astype", "where"):
        return _pointwise_order(operands, shape)
    if op.name == "concat":
        return _order(*[_steps(x, x.ndim) for x in operands])
    if x is None:
        return None
    if op.name == "contiguous":
        return format_order(arguments["memory_format"], x.ndim)
    if op.name == "getitem":
        return _gathered_order(x, arguments["key"], shape)
    if op.family == "reductions" and not op.name.startswith("arg"):
        axes = wrap_axes(arguments["axis"], x.ndim)
        return _order([step for dim, step in enumerate(_steps(x, x.ndim)) if arguments["keepdims"] or dim not in axes])
    is_dense_scan = op.family == "scans" and x.meta.is_non_overlapping_and_dense is True
    follows_x = is_dense_scan or op.family == "fft" or op.name in ("sort", "scatter_add")
    return _order(_steps(x, x.ndim)) if follows_x else None


def _gathered_order(x: Tensor, key: Key, shape: Shape) -> list[int]:
    """NumPy puts the gathered dims slowest in memory, wherever they stand in the shape."""
    strides: list[int] = []
    places = []
    for position, (entry, dims) in enumerate(zip((*key, ...), spans(x.shape, key), strict=True)):
        if entry is None or entry is Ellipsis or isinstance(entry, slice):
            strides += (1,) if entry is None else x.meta.strides[dims.start : dims.stop]
        else:
            places.append((position, len(strides)))
    at, count = places[0][1] if places[-1][0] - places[0][0] == len(places) - 1 else 0, len(shape) - len(strides)
    return [*range(at, at + count), *[dim + count * (dim >= at) for dim in _order(strides)]]


def _order(*operands: Sequence[int]) -> list[int]:
    """The dims from the slowest to the fastest, by the strides of some operands, where 0 says nothing.

    As in NumPy, a dim moves ahead of another only if no operand has them in row-major order.
    """
    steps = [[-stride if is_wider(0, stride) else stride for stride in strides] for strides in operands]
    order: list[int] = []
    for dim in range(len(steps[0])):
        place = len(order)
        for position, other in reversed(list(enumerate(order))):
            votes = [is_wider(s[dim], s[other]) for s in steps if not (alike(s[dim], 0) or alike(s[other], 0))]
            if not all(votes):
                break
            place = position if votes else place
        order.insert(place, dim)
    return order


def _steps(x: Tensor, rank: int) -> list[int]:
    """Its strides in a broadcast to this rank."""
    return [0] * (rank - x.ndim) + [0 if is_spread(n) else s for n, s in zip(x.shape, x.meta.strides, strict=True)]


def _pointwise_order(operands: Sequence[Tensor], shape: Shape) -> list[int]:
    """The threads follow the first operand that has every element."""
    if (math.prod(shape) < PARALLEL_FROM) is not True:
        whole = [x for x in operands if alike(x.shape, shape) and not any(alike(s, 0) for s in x.meta.strides)]
        operands = whole[:1]
    return _order([0] * len(shape), *[_steps(x, len(shape)) for x in operands])
