"""What a primitive costs beyond its operands, from shapes alone. The figures are for NumPy's kernels, rounded up."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensord.spec import dtypes
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.indexing import selected_shape
from tensord.spec.sizes import extent
from tensord.spec.tensor import TensorType
from tensord_service.backends.accumulation import block_count
from tensord_service.backends.meta import layouts
from tensord_service.backends.meta.kernels import spare_operand
from tensord_service.dispatch.tensor import Tensor

_CALL = 2e-5  # seconds, as are all of these
_ELEMENT = 1e-9
_COMPARISON = 4e-9
_BLAS, _LOOP = 4e-11, 2e-9  # one multiply-add
_LIKE_A_COPY = frozenset(("astype", "to_device", "contiguous", "where", "real", "imag", "full", "reshape"))
# For m >= n: multiply-adds over m * n * n, as slow as they are beside a product's; and copies of the matrices.
_FACTORIZATIONS = {
    "cholesky": (1, 2), "det": (1, 2), "slogdet": (1, 2), "inv": (3, 4), "solve": (2, 4), "qr": (6, 4),
    "eigvalsh": (4, 3), "eigh": (6, 5), "svdvals": (10, 3), "svd": (16, 8), "eigvals": (20, 4), "eig": (30, 8),
}  # fmt: skip
# Arrays of indices, or of elements if those are wider, for each element of the operands.
_SORTS = {
    "sort": 2, "argsort": 3, "searchsorted": 3, "isin": 8,
    "unique_values": 5, "unique_counts": 5, "unique_inverse": 8, "unique_all": 8,
}  # fmt: skip


class Cost(NamedTuple):
    size: int  # bytes of results and temporaries
    seconds: float  # on one core


NOTHING = Cost(0, _CALL)


def is_view(op: Op, arguments: Arguments, result: TensorType) -> bool:
    """On a device that has strides."""
    if op.name in ("astype", "to_device"):
        return bool(arguments["x"].dtype == result.dtype)
    return layouts.view(op, arguments, result.shape) is not None


def at_most(op: Op, arguments: Arguments) -> Cost | None:
    """For the commonest ops on the CPU, without their rules."""
    if op.family == "elementwise":
        shape, *others = [x.shape for x in op.operands(arguments)]
        count = math.prod(shape)
        for other in others:
            count *= 1 if shape[len(shape) - len(other) :] == other else math.prod(other)
        return Cost(16 * count, _CALL + count * _ELEMENT)
    if op.name == "reshape":
        return NOTHING if arguments["x"].meta.is_contiguous is True else None
    is_basic = op.name == "getitem" and len(op.operands(arguments)) == 1
    return NOTHING if is_basic or op.name in ("permute_dims", "broadcast_to") else None


def of(op: Op, arguments: Arguments, operands: Sequence[Tensor], types: Sequence[TensorType]) -> Cost:
    name, size = op.name.rpartition(".")[2], sum([kind.nbytes for kind in types])
    if op.family == "elementwise" or name in _LIKE_A_COPY:
        return Cost(size if spare_operand(op, arguments, types[0]) is None else 0, _CALL + types[0].size * _ELEMENT)
    # A loop over the other dims of an empty tensor takes time too.
    given, made = sum([extent(x.shape) for x in operands]), extent(types[0].shape)
    elements, width = sum([x.size for x in operands]), max([8, *[x.dtype.itemsize for x in (*operands, *types)]])
    seconds = (given + made) * _ELEMENT

    if op.family == "scans":
        extra = 48 * min(operands[0].size, 1 << 16)  # blocks, for casts
        extra += 0 if arguments["carry"] is False else 4 * types[-1].nbytes
        seconds *= 16 if name == "logcumsumexp" else 1
    elif op.family == "reductions" or name == "vector_norm":
        extra = _reducing(name, arguments, types[0])
    elif name in _SORTS:
        extra, seconds = _SORTS[name] * elements * width, given * given.bit_length() * _COMPARISON
    elif name == "matmul":
        working, x1 = dtypes.working(types[0].dtype), arguments["x1"]
        copied = [x for x in operands if x.dtype != working or x.meta.is_non_overlapping_and_dense is not True]
        extra = working.itemsize * (sum([x.size for x in copied]) + types[0].size * (working != types[0].dtype))
        if (blocks := block_count(x1.shape, arguments["x2"].shape, types[0].shape)) > 1:
            extra += 2 * blocks * types[0].size * working.itemsize
        seconds += made * x1.shape[-1] * (_BLAS * working.itemsize / 8 if dtypes.is_inexact(working) else _LOOP)
    elif name in _FACTORIZATIONS:
        extra, seconds = _factorizing(name, operands, types)
    elif op.family == "fft":  # a length with a large prime factor is padded to more than twice itself
        longest = max(given, made)
        line = max(arguments["x"].shape[arguments["axis"]], types[0].shape[arguments["axis"]], arguments["n"] or 0)
        extra = 32 * max(elements, types[0].size) + 160 * line
        seconds = longest * longest.bit_length() * _COMPARISON
    elif name in ("getitem", "setitem"):
        return _indexing(op, arguments, operands, types[0])
    elif name == "concat":
        extra = sum([x.size for x in operands if x.dtype != types[0].dtype]) * types[0].dtype.itemsize
    else:
        extra = (3 if op.family == "random" or name in ("repeat", "linspace") else 1) * types[0].size * width
        extra += 2 * elements * width if name in ("repeat", "scatter_add", "make_complex") else 0
        extra += 4 * elements if name == "nonzero" else 0
        seconds *= 8
    return Cost(size + extra, _CALL + seconds)


def _reducing(name: str, arguments: Arguments, result: TensorType) -> int:
    x, axis = arguments["x"], arguments["axis"]
    is_in_lines = x.meta.is_contiguous is True and axis in (None, -1, x.ndim - 1)
    halves = x.dtype in dtypes.HALVES or result.dtype in dtypes.HALVES
    copies = 4 * halves + (max(x.dtype.itemsize, 4 * halves) if name.startswith("arg") and not is_in_lines else 0)
    if name in ("sum", "prod") and dtypes.is_inexact(result.dtype) and not np.can_cast(x.dtype, result.dtype):
        copies += result.dtype.itemsize
    partial_results = min(x.size, 4 * result.size) * max(result.dtype.itemsize * 2, 8)
    return int(x.size * copies + partial_results)


def _factorizing(name: str, operands: Sequence[Tensor], types: Sequence[TensorType]) -> tuple[int, float]:
    """NumPy computes in double precision."""
    (effort, copies), x = _FACTORIZATIONS[name], operands[0]
    width = 16 if any(y.dtype in dtypes.COMPLEXES for y in (*operands, *types)) else 8
    largest = max([*operands, *types], key=lambda y: extent(y.shape))
    matrices = max(extent(x.shape[:-2]), extent(types[0].shape[:-2]) if name == "solve" else 1)
    products = max(matrices * math.prod(x.shape[-2:]), extent(largest.shape)) * min(x.shape[-2:])
    seconds = effort * products * _BLAS * (width // 8) ** 2 + matrices * 1e-6
    return copies * max([y.size for y in (*operands, *types)]) * width, seconds


def _indexing(op: Op, arguments: Arguments, operands: Sequence[Tensor], result: TensorType) -> Cost:
    """Each index is widened and checked, and each mask becomes an index for each of its dims."""
    indices: list[Any] = [entry for entry in arguments["key"] if isinstance(entry, Tensor)]
    value = arguments.get("value")
    is_whole_mask = len(indices) == 1 and (indices[0].dtype, indices[0].shape) == (dtypes.bool_, operands[0].shape)
    lists = [] if is_whole_mask and not getattr(value, "shape", ()) else indices
    extra = sum([x.size * 8 * (x.ndim + 1 if x.dtype == dtypes.bool_ else 3) for x in lists])
    touched = sum([x.size for x in indices]) + result.size
    if op.name == "setitem":
        bound = result.size * math.prod([x.size for x in indices if x.dtype != dtypes.bool_])
        shape = selected_shape(result.shape, arguments["key"])
        touched += bound if shape is None else math.prod(shape)
        extra += value.size * result.dtype.itemsize if isinstance(value, Tensor) and value.dtype != result.dtype else 0
        extra -= 0 if spare_operand(op, arguments, result) is None else result.nbytes
    return Cost(result.nbytes + extra, _CALL + touched * _ELEMENT * (4 if indices else 1))
