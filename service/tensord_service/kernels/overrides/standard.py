"""The kernel of every primitive outside the elementwise family and the scans: one function of the device's arrays."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.errors import LinAlgError
from tensord.spec.ops import OPS
from tensord.spec.ops.casts import format_order
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.sorting import COMPARISON
from tensord.spec.sizes import wrap_axes
from tensord.spec.tensor import Axes, TensorType
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.accumulation import accurate_matmul, accurate_sum
from tensord_service.kernels.overrides import creation, elementwise, indexing
from tensord_service.kernels.overrides.arrays import Arrays, Native, as_array, cast, into, summand

# Takes the device's arrays, the type of the first result, and the op's arguments with tensors as native arrays.
Function = Callable[..., Any]


def run(find: Callable[[str], Any], op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    types, operands, asked = op.infer(arguments), op.operands(arguments), arguments.get("device")
    device = find(operands[0].device if operands else arguments["device"])
    arrays: Arrays = device.arrays

    def work() -> list[Tensor]:
        natives = op.replace(arguments, arrays.unwrap)
        natives.pop("device", None)
        if op.name == "setitem":
            natives["is_spare"] = arguments["x"].is_spare and sum(x is arguments["x"] for x in operands) == 1
        results = FUNCTIONS[op.name](arrays, types[0], **natives)
        results = results if isinstance(results, tuple) else (results,)
        return [arrays.wrap(cast(result, kind.dtype), operands) for result, kind in zip(results, types, strict=True)]

    is_unchanged = op.name in ("astype", "to_device") and types[0].dtype == operands[0].dtype
    results = operands if is_unchanged else arrays.run(work)
    if asked is None or (target := find(asked)) is device:
        return results
    return [target.upload(device.download(result)) for result in results]


def _widened(x: Native) -> Native:
    return cast(x, dtypes.working(x.dtype))


def _by_name(name: str, prepare: Callable[[Native, TensorType], Native]) -> Function:
    """The namespace's function of the same name. `prepare` casts each tensor."""
    op, path = OPS[name], name.split(".")
    positional = [name for name, p in op.parameters.items() if p.kind is p.POSITIONAL_ONLY]

    def function(arrays: Arrays, result: TensorType, **arguments: Any) -> Any:
        found = arrays.xp
        for part in path:
            found = getattr(found, part)
        arguments.update({name: prepare(arguments[name], result) for name in op.tensors})
        return found(*[arguments.pop(name) for name in positional], **arguments)

    return function


def _in_working_precision(x: Native, result: TensorType) -> Native:
    return _widened(x)


def _floating(x: Native, result: TensorType) -> Native:
    return cast(x, dtypes.working(dtypes.inexact(x.dtype)))


def _as_result(x: Native, result: TensorType) -> Native:
    return _widened(cast(x, result.dtype))


def _factorization(name: str) -> Function:
    function = _by_name(name, _as_result if name == "linalg.solve" else _floating)
    iterates = name.startswith(("linalg.svd", "linalg.eig"))
    fails = iterates or name in ("linalg.cholesky", "linalg.inv", "linalg.solve")

    def checked(arrays: Arrays, result: TensorType, **arguments: Any) -> Any:
        if iterates and not arrays.xp.all(arrays.xp.isfinite(_widened(arguments["x"]))):
            raise LinAlgError("x holds NaN or infinity")  # on which LAPACK may never return
        if not fails:
            return function(arrays, result, **arguments)
        try:
            with arrays.checking_matrices():
                return function(arrays, result, **arguments)
        except np.linalg.LinAlgError:
            reason = "not positive definite" if name == "linalg.cholesky" else "singular"
            raise LinAlgError("it did not converge" if iterates else f"a matrix is {reason}") from None

    return checked


def _accumulation(name: str) -> Function:
    def function(arrays: Arrays, result: TensorType, x: Native, dtype: Any, axis: Axes, keepdims: bool) -> Native:
        accumulator = dtypes.double(result.dtype)
        if dtypes.is_inexact(result.dtype):
            x = summand(x, result.dtype)
            if name == "sum":
                return accurate_sum(arrays.xp, x, wrap_axes(axis, x.ndim), accumulator).reshape(result.shape)
        return getattr(arrays.xp, name)(x, dtype=accumulator, axis=axis, keepdims=keepdims)

    return function


def _astype(arrays: Arrays, result: TensorType, x: Native, dtype: Any, copy: bool) -> Native:
    return arrays.map(partial(elementwise.convert, dtype), [x], result.shape, dtype, None)


def _where(arrays: Arrays, result: TensorType, condition: Native, x1: Any, x2: Any) -> Native:
    choose = partial(elementwise.select, arrays.xp, result.dtype)
    choices = [x if hasattr(x, "dtype") else as_array(arrays, x, result.dtype) for x in (x1, x2)]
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


def _imag(arrays: Arrays, result: TensorType, x: Native) -> Native:
    return x.imag if x.dtype in dtypes.COMPLEXES else arrays.xp.zeros(x.shape, dtype=x.dtype)


def _make_complex(arrays: Arrays, result: TensorType, real: Native, imag: Native) -> Native:
    out = arrays.empty(result.shape, result.dtype)
    out.real[...], out.imag[...] = _widened(real), _widened(imag)
    return out


def _concat(arrays: Arrays, result: TensorType, /, **arguments: Any) -> Native:
    """An empty operand's strides are arbitrary, and must not decide the result's layout."""
    parts = [x for x in arguments["arrays"] if x.size] or arguments["arrays"]
    return arrays.xp.concat([cast(x, result.dtype) for x in parts], axis=arguments["axis"])


def _matmul(arrays: Arrays, result: TensorType, x1: Native, x2: Native) -> Native:
    a, b = _as_result(x1, result), _as_result(x2, result)
    if a.ndim > 2 and b.ndim == 2 and a.flags.c_contiguous:  # one large product, not one for each matrix
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    if dtypes.is_inexact(result.dtype):
        return accurate_matmul(arrays.xp, a, b, result.shape)
    return arrays.xp.matmul(a, b).reshape(result.shape)


def _compared(arrays: Arrays, *operands: Any) -> list[Native]:
    dtype = dtypes.working(COMPARISON.dtypes(*operands)[0])
    return [as_array(arrays, operand, dtype) for operand in operands]


def _searchsorted(arrays: Arrays, result: TensorType, x1: Native, x2: Any, side: str, sorter: Native) -> Native:
    if sorter is not None:
        x1 = x1[indexing.in_range(sorter, 0, x1.shape[0])]
    return arrays.xp.searchsorted(*_compared(arrays, x1, x2), side=side)


def _isin(arrays: Arrays, result: TensorType, x1: Any, x2: Any, invert: bool) -> Native:
    return arrays.xp.isin(*_compared(arrays, x1, x2), invert=invert)


FUNCTIONS: dict[str, Function] = {
    **{
        name: _by_name(name, _in_working_precision)
        for name in (
            *("max", "min", "argmax", "argmin", "any", "all", "sort", "argsort", "nonzero"),
            *("unique_all", "unique_counts", "unique_inverse"),
        )
    },
    **{name: _by_name(name, _floating) for name in ("fft.fft", "fft.ifft", "fft.rfft", "fft.irfft")},
    **{
        f"linalg.{name}": _factorization(f"linalg.{name}")
        for name in (
            *("cholesky", "det", "slogdet", "inv", "solve", "qr"),
            *("svd", "svdvals", "eig", "eigvals", "eigh", "eigvalsh"),
        )
    },
    "sum": _accumulation("sum"),
    "prod": _accumulation("prod"),
    # NumPy's own unique_values hashes, and leaves its result unsorted.
    "unique_values": lambda arrays, result, x: arrays.xp.unique_counts(_widened(x)).values,
    "reshape": lambda arrays, result, x, shape, copy: arrays.xp.reshape(x, result.shape),
    "broadcast_to": lambda arrays, result, x, shape: arrays.xp.broadcast_to(x, result.shape),
    "permute_dims": lambda arrays, result, x, axes: arrays.xp.permute_dims(x, axes),
    "linalg.diagonal": _diagonal,
    "real": lambda arrays, result, x: x.real,
    "imag": _imag,
    "make_complex": _make_complex,
    "astype": _astype,
    "to_device": lambda arrays, result, x: x,
    "contiguous": _contiguous,
    "where": _where,
    "concat": _concat,
    "matmul": _matmul,
    "searchsorted": _searchsorted,
    "isin": _isin,
    **creation.FUNCTIONS,
    **indexing.FUNCTIONS,
}
