"""The default kernel of every primitive that is neither elementwise nor a scan, and the overrides that it uses."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.ops.casts import astype, format_order, to_device
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.indexing import setitem
from tensord.spec.ops.sorting import COMPARISON
from tensord.spec.tensor import TensorType
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels import array_api
from tensord_service.kernels.accumulation import accurate_matmul
from tensord_service.kernels.array_api.manipulation import reinterpret
from tensord_service.kernels.array_api.statistics import bincount
from tensord_service.kernels.namespace import Function, Native, is_array
from tensord_service.kernels.overrides import creation, elementwise, indexing
from tensord_service.kernels.overrides.arrays import Arrays, cast, write_result


def run(find_device: Callable[[str], Any], op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    """Run an op's override or else its Array API kernel, and move the results if the op names another device."""
    types, operands, target_name = op.infer(arguments), op.operands(arguments), arguments.get("device")
    device = find_device(operands[0].device if operands else arguments["device"])
    arrays: Arrays = device.arrays

    def work() -> list[Tensor]:
        natives = op.replace(arguments, arrays.unwrap)
        natives.pop("device", None)
        if op.function is setitem:
            natives["is_donated"] = arguments["x"].is_donated and sum(x is arguments["x"] for x in operands) == 1
        results = (FUNCTIONS.get(op.name) or array_api.FUNCTIONS[op.name])(arrays, types[0], **natives)
        results = results if isinstance(results, tuple) else (results,)
        return [arrays.wrap(cast(x, expected.dtype), operands) for x, expected in zip(results, types, strict=True)]

    is_unchanged = op.function in (astype, to_device) and types[0].dtype == operands[0].dtype
    results = operands if is_unchanged else arrays.run(work)
    if target_name is None or (target := find_device(target_name)) is device:
        return results
    return [target.upload(device.download(result)) for result in results]


def _call_by_name(name: str, arrays: Arrays, result: TensorType, x: Native, **settings: Any) -> Native:
    return getattr(arrays.xp, name)(arrays.widen(x), **settings)


def _fft(name: str, arrays: Arrays, result: TensorType, x: Native, **settings: Any) -> Native:
    return getattr(arrays.xp.fft, name)(cast(x, dtypes.compute_dtype(dtypes.to_inexact(x.dtype))), **settings)


def _astype(arrays: Arrays, result: TensorType, x: Native, dtype: Any, copy: bool) -> Native:
    return arrays.map(partial(elementwise.convert, dtype), [x], result.shape, dtype, None)


def _where(arrays: Arrays, result: TensorType, condition: Native, x1: Any, x2: Any) -> Native:
    choose = partial(elementwise.select, arrays.xp, result.dtype)
    choices = [x if is_array(x) else arrays.cast(x, result.dtype) for x in (x1, x2)]
    return arrays.map(choose, [condition, *choices], result.shape, result.dtype, None)


def _contiguous(arrays: Arrays, result: TensorType, x: Native, memory_format: str) -> Native:
    order = format_order(memory_format, x.ndim)
    permuted = x.transpose(order)
    if permuted.flags.c_contiguous:
        return x
    out = arrays.empty(permuted.shape, x.dtype)
    arrays.map(lambda part, out: write_result(out, part, x.dtype), [permuted], permuted.shape, x.dtype, out)
    return out.transpose(np.argsort(order).tolist())


def _diagonal(arrays: Arrays, result: TensorType, x: Native, offset: int) -> Native:
    """Take the diagonal as a view. The offset is applied by slicing, because NumPy's `offset` has only 32 bits."""
    rows, columns = x.shape[-2:]
    return arrays.xp.linalg.diagonal(x[..., min(max(-offset, 0), rows) :, min(max(offset, 0), columns) :])


def _make_complex(arrays: Arrays, result: TensorType, real: Native, imag: Native) -> Native:
    out = arrays.empty(result.shape, result.dtype)
    out.real[...], out.imag[...] = arrays.widen(real), arrays.widen(imag)
    return out


def _matmul(arrays: Arrays, result: TensorType, x1: Native, x2: Native) -> Native:
    a, b = (arrays.widen(cast(x, result.dtype)) for x in (x1, x2))
    if a.ndim > 2 and b.ndim == 2 and a.flags.c_contiguous:  # One large product is faster than one for each matrix.
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    if dtypes.is_inexact(result.dtype):
        return accurate_matmul(arrays.xp, a, b, result.shape)
    return arrays.xp.matmul(a, b).reshape(result.shape)


def _promote(arrays: Arrays, *operands: Any) -> list[Native]:
    dtype = dtypes.compute_dtype(COMPARISON.dtypes(*operands)[0])
    return [arrays.cast(operand, dtype) for operand in operands]


def _searchsorted(arrays: Arrays, result: TensorType, x1: Native, x2: Any, side: str, sorter: Native) -> Native:
    if sorter is not None:
        x1 = x1[indexing.checked_indices(sorter, 0, x1.shape[0])]
    return arrays.xp.searchsorted(*_promote(arrays, x1, x2), side=side)


def _isin(arrays: Arrays, result: TensorType, x1: Any, x2: Any, invert: bool) -> Native:
    return arrays.xp.isin(*_promote(arrays, x1, x2), invert=invert)


FUNCTIONS: dict[str, Function] = {
    # Faster: NumPy and CuPy handle NaN and every dtype here, so the Array API kernels' extra passes are not needed.
    **{
        name: partial(_call_by_name, name)
        for name in (
            *("argmax", "argmin", "any", "all", "sort", "argsort", "nonzero"),
            *("unique_all", "unique_counts", "unique_inverse"),
        )
    },
    "searchsorted": _searchsorted,
    "isin": _isin,
    # This calls unique_counts, because NumPy's unique_values leaves its result unsorted.
    "unique_values": lambda arrays, result, x: arrays.xp.unique_counts(arrays.widen(x)).values,
    # Faster: a real input needs no complex copy.
    **{f"fft.{name}": partial(_fft, name) for name in ("fft", "ifft")},
    # Faster: these work in blocks on the CPU's threads, and fill pooled buffers.
    "astype": _astype,
    "where": _where,
    "make_complex": _make_complex,  # Faster: it writes each part once.
    "matmul": _matmul,  # Faster: a batch is folded into one product, and integers are not widened.
    "bincount": partial(bincount, indexing.FUNCTIONS["scatter_add"]),  # Faster: it does not sort.
    "bitcast": lambda arrays, result, x, dtype: reinterpret(x.copy(), dtype),  # Faster: it stays on the device.
    # Needed: the standard has no strides and no second device.
    "linalg.diagonal": _diagonal,
    "contiguous": _contiguous,
    "to_device": lambda arrays, result, x: x,
    **creation.FUNCTIONS,
    **indexing.FUNCTIONS,
}
