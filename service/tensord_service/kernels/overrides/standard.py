"""The kernel of every primitive outside the elementwise family and the scans: the Array API's, or an override."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.ops import OPS
from tensord.spec.ops.casts import astype, format_order, to_device
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.ops.indexing import setitem
from tensord.spec.ops.sorting import COMPARISON
from tensord.spec.sizes import wrap_axes
from tensord.spec.tensor import Axes, TensorType
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels import array_api
from tensord_service.kernels.accumulation import accurate_matmul, accurate_sum
from tensord_service.kernels.namespace import Function, Native, is_array
from tensord_service.kernels.overrides import creation, elementwise, indexing
from tensord_service.kernels.overrides.arrays import Arrays, cast, cast_summand, into


def run(find: Callable[[str], Any], op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    types, operands, asked = op.infer(arguments), op.operands(arguments), arguments.get("device")
    device = find(operands[0].device if operands else arguments["device"])
    arrays: Arrays = device.arrays

    def work() -> list[Tensor]:
        natives = op.replace(arguments, arrays.unwrap)
        natives.pop("device", None)
        if op.function is setitem:
            natives["is_donated"] = arguments["x"].is_donated and sum(x is arguments["x"] for x in operands) == 1
        results = FUNCTIONS[op.name](arrays, types[0], **natives)
        results = results if isinstance(results, tuple) else (results,)
        return [arrays.wrap(cast(result, kind.dtype), operands) for result, kind in zip(results, types, strict=True)]

    is_unchanged = op.function in (astype, to_device) and types[0].dtype == operands[0].dtype
    results = operands if is_unchanged else arrays.run(work)
    if asked is None or (target := find(asked)) is device:
        return results
    return [target.upload(device.download(result)) for result in results]


def _widened(x: Native) -> Native:
    return cast(x, dtypes.compute_dtype(x.dtype))


def _by_name(name: str, prepare: Callable[[Native], Native]) -> Function:
    """The namespace's function of the same name. `prepare` casts its tensor."""
    find = attrgetter(name)
    return lambda arrays, result, x, **settings: find(arrays.xp)(prepare(x), **settings)


def _floating(x: Native) -> Native:
    return cast(x, dtypes.compute_dtype(dtypes.to_inexact(x.dtype)))


def _sum(arrays: Arrays, result: TensorType, x: Native, dtype: Any, axis: Axes, keepdims: bool) -> Native:
    accumulator = dtypes.to_double(result.dtype)
    if not dtypes.is_inexact(result.dtype):
        return arrays.xp.sum(x, dtype=accumulator, axis=axis, keepdims=keepdims)
    return accurate_sum(arrays.xp, cast_summand(x, result.dtype), wrap_axes(axis, x.ndim), accumulator).reshape(
        result.shape
    )


def _prod(arrays: Arrays, result: TensorType, x: Native, dtype: Any, **over: Any) -> Native:
    x = cast_summand(x, result.dtype) if dtypes.is_inexact(result.dtype) else x
    return arrays.xp.prod(x, dtype=dtypes.to_double(result.dtype), **over)


def _astype(arrays: Arrays, result: TensorType, x: Native, dtype: Any, copy: bool) -> Native:
    return arrays.map(partial(elementwise.convert, dtype), [x], result.shape, dtype, None)


def _where(arrays: Arrays, result: TensorType, condition: Native, x1: Any, x2: Any) -> Native:
    choose = partial(elementwise.select, arrays.xp, result.dtype)
    choices = [x if is_array(x) else arrays.cast(x, result.dtype) for x in (x1, x2)]
    return arrays.map(choose, [condition, *choices], result.shape, result.dtype, None)


def _contiguous(arrays: Arrays, result: TensorType, x: Native, memory_format: str) -> Native:
    order = format_order(memory_format, x.ndim)
    walked = x.transpose(order)
    if walked.flags.c_contiguous:
        return x
    out = arrays.empty(walked.shape, x.dtype)
    arrays.map(lambda part, out: into(out, part, x.dtype), [walked], walked.shape, x.dtype, out)
    return out.transpose(np.argsort(order).tolist())


def _diagonal(arrays: Arrays, result: TensorType, x: Native, offset: int) -> Native:
    """NumPy's own `offset` has only 32 bits."""
    rows, columns = x.shape[-2:]
    return arrays.xp.linalg.diagonal(x[..., min(max(-offset, 0), rows) :, min(max(offset, 0), columns) :])


def _make_complex(arrays: Arrays, result: TensorType, real: Native, imag: Native) -> Native:
    out = arrays.empty(result.shape, result.dtype)
    out.real[...], out.imag[...] = _widened(real), _widened(imag)
    return out


def _matmul(arrays: Arrays, result: TensorType, x1: Native, x2: Native) -> Native:
    a, b = (_widened(cast(x, result.dtype)) for x in (x1, x2))
    if a.ndim > 2 and b.ndim == 2 and a.flags.c_contiguous:  # one large product, not one for each matrix
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    if dtypes.is_inexact(result.dtype):
        return accurate_matmul(arrays.xp, a, b, result.shape)
    return arrays.xp.matmul(a, b).reshape(result.shape)


def _compared(arrays: Arrays, *operands: Any) -> list[Native]:
    dtype = dtypes.compute_dtype(COMPARISON.dtypes(*operands)[0])
    return [arrays.cast(operand, dtype) for operand in operands]


def _searchsorted(arrays: Arrays, result: TensorType, x1: Native, x2: Any, side: str, sorter: Native) -> Native:
    if sorter is not None:
        x1 = x1[indexing.in_range(sorter, 0, x1.shape[0])]
    return arrays.xp.searchsorted(*_compared(arrays, x1, x2), side=side)


def _isin(arrays: Arrays, result: TensorType, x1: Any, x2: Any, invert: bool) -> Native:
    return arrays.xp.isin(*_compared(arrays, x1, x2), invert=invert)


FUNCTIONS: dict[str, Function] = {
    **{name: function for name, function in array_api.FUNCTIONS.items() if Tag.SCAN not in OPS[name].tags},
    **{
        name: _by_name(name, _widened)
        for name in (
            *("max", "min", "argmax", "argmin", "any", "all", "sort", "argsort", "nonzero"),
            *("unique_all", "unique_counts", "unique_inverse"),
        )
    },
    **{name: _by_name(name, _floating) for name in ("fft.fft", "fft.ifft", "fft.rfft", "fft.irfft")},
    "sum": _sum,
    "prod": _prod,
    # NumPy's own unique_values hashes, and leaves its result unsorted.
    "unique_values": lambda arrays, result, x: arrays.xp.unique_counts(_widened(x)).values,
    "linalg.diagonal": _diagonal,
    "make_complex": _make_complex,
    "astype": _astype,
    "to_device": lambda arrays, result, x: x,
    "contiguous": _contiguous,
    "where": _where,
    "matmul": _matmul,
    "searchsorted": _searchsorted,
    "isin": _isin,
    **creation.FUNCTIONS,
    **indexing.FUNCTIONS,
}
