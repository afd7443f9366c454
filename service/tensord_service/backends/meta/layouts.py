"""The layouts that the CPU's kernels give their results."""

from collections.abc import Sequence

from tensord.spec import dtypes
from tensord.spec.layouts import VIEW_PARAMETERS, Layout
from tensord.spec.ops import casts, elementwise, indexing, joining, products, sorting
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.ops.parameters import Key
from tensord.spec.sizes import Shape, is_broadcast_size, statically_equal, wrap_axes
from tensord_service.dispatch.tensor import Tensor
from tensord_service.shapes.layouts import is_packed
from tensord_service.shapes.ordering import concat_order, stride_order


def layout_of(x: Tensor) -> Layout:
    return Layout(x.shape, x.meta.strides, x.meta.storage_offset)


def view_layout(op: Op, arguments: Arguments, shape: Shape) -> Layout | None:
    """None if the result has memory of its own."""
    x = arguments.get("x")
    if not isinstance(x, Tensor):
        return None
    source = layout_of(x)
    if op.function in VIEW_PARAMETERS and len(op.operands(arguments)) == 1:
        return source.after_view(op.function, arguments[VIEW_PARAMETERS[op.function]], shape)
    match op.function:
        case casts.real | casts.imag if x.dtype in dtypes.COMPLEXES:
            offset = 2 * source.offset + (op.function is casts.imag)
            return Layout(shape, tuple([2 * stride for stride in source.strides]), offset)
        case casts.real:
            return source
        case casts.contiguous:
            fastest_first = reversed(casts.format_order(arguments["memory_format"], x.ndim))
            return source if is_packed(shape, source.strides, fastest_first) is True else None
    return None


def new_layout(op: Op, arguments: Arguments, shape: Shape) -> Layout:
    order = _fresh_order(op, arguments, shape) if len(shape) > 1 else None
    if order is None:
        return Layout.contiguous(shape)
    packed = Layout.contiguous(tuple([shape[dim] for dim in order]))
    return packed.permuted(tuple([order.index(dim) for dim in range(len(shape))]), shape)


def _fresh_order(op: Op, arguments: Arguments, shape: Shape) -> Sequence[int] | None:
    """None is row-major."""
    x, operands = arguments.get("x"), op.operands(arguments)
    if isinstance(op.rule, elementwise.Elementwise) or op.function in (casts.astype, elementwise.where):
        return stride_order([0] * len(shape), *[_steps(x, len(shape)) for x in operands])
    if op.function is joining.concat:
        return concat_order(
            *[_steps(x, x.ndim) for x in [x for x in operands if not statically_equal(x.size, 0)] or operands]
        )
    if op.function is products.matmul or Tag.FACTORIZATION in op.tags:
        return _stacked_order(operands, len(shape))
    if x is None:
        return None
    if op.function is casts.contiguous:
        return casts.format_order(arguments["memory_format"], x.ndim)
    if op.function is indexing.getitem:
        return _gathered_order(x, arguments["key"], shape)
    if Tag.REDUCTION in op.tags and Tag.SELECTS_INDEX not in op.tags:
        axes = wrap_axes(arguments["axis"], x.ndim)
        return stride_order(
            [step for dim, step in enumerate(_steps(x, x.ndim)) if arguments["keepdims"] or dim not in axes]
        )
    is_dense_scan = Tag.SCAN in op.tags and x.meta.is_non_overlapping_and_dense is True
    follows_x = is_dense_scan or Tag.FOURIER in op.tags or op.function in (sorting.sort, indexing.scatter_add)
    return stride_order(_steps(x, x.ndim)) if follows_x else None


def _stacked_order(operands: Sequence[Tensor], rank: int) -> list[int]:
    """Each result is row-major, and their stack follows the operands' stacks."""
    widest = max([x.ndim for x in operands])
    stack = stride_order(*[_steps(x, widest)[:-2] for x in operands])
    return [*stack, *range(len(stack), rank)]


def _gathered_order(x: Tensor, key: Key, shape: Shape) -> list[int]:
    """NumPy puts the gathered dims slowest in memory, wherever they stand in the shape."""
    strides: list[int] = []
    places = []
    for position, (entry, dims) in enumerate(zip((*key, ...), indexing.indexed_dims(x.shape, key), strict=True)):
        if entry is None or entry is Ellipsis or isinstance(entry, slice):
            strides += (1,) if entry is None else x.meta.strides[dims.start : dims.stop]
        else:
            places.append((position, len(strides)))
    at, count = places[0][1] if places[-1][0] - places[0][0] == len(places) - 1 else 0, len(shape) - len(strides)
    return [*range(at, at + count), *[dim + count * (dim >= at) for dim in stride_order(strides)]]


def _steps(x: Tensor, rank: int) -> list[int]:
    """Its strides in a broadcast to this rank."""
    return [0] * (rank - x.ndim) + [
        0 if is_broadcast_size(n) else s for n, s in zip(x.shape, x.meta.strides, strict=True)
    ]
