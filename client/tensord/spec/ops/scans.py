"""Cumulative ops, in which each element of the result combines all the elements up to it along one dim."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias, overload

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops import creation, joining, reductions
from tensord.spec.ops.definition import Rule, Tag, composite, primitive
from tensord.spec.ops.groups import require_keys
from tensord.spec.ops.masks import require_flags
from tensord.spec.sizes import are_equal, require, with_size, wrap_axis, wrap_dim
from tensord.spec.tensor import Tensor, TensorType

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "logcumsumexp"]

# A carry is the state that lets a later call continue a scan. Along the scan's dim it holds three numbers: the
# accumulator, its index, and the count of elements so far.
CARRY_SIZE = 3

_Carry: TypeAlias = Tensor | Literal[True]


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


class CarriedExtremes(NamedTuple):
    values: Tensor
    indices: Tensor
    carry: Tensor


class Carried(NamedTuple):
    out: Tensor
    carry: Tensor


def carry_dtype(result: DType) -> DType:
    """Return the dtype of the carry for a result of this dtype, which is the widest of the same kind."""
    if dtypes.is_inexact(result):
        return dtypes.to_double(result)
    return dtypes.uint64 if result == dtypes.uint64 else dtypes.int64


def _scan_rule(result_dtype: Callable[[DType, DType | None], DType], *, indexed: bool = False) -> Rule:
    def rule(
        x: Tensor, dim: int, reverse: bool, dtype: DType | None, reset: Tensor | None, by: Tensor | None,
        carry: Tensor | bool,
    ) -> tuple[TensorType, ...]:  # fmt: skip
        dim = wrap_dim(dim, x.shape)
        if x.dtype in dtypes.COMPLEXES and dtype is not None and dtype not in dtypes.COMPLEXES:
            raise DTypeError(f"dtype {NAMES[dtype]} would drop the imaginary parts of x, which is {NAMES[x.dtype]}")
        values = TensorType(x.shape, result_dtype(x.dtype, dtype))
        results = (values, TensorType(x.shape, dtypes.int64)) if indexed else (values,)
        require_flags("reset", reset, x.shape)
        if by is not None:
            require_keys(by, x.shape, dim)
            if carry is not False:
                raise InvalidArgumentError("a carry has one state for each line, so it cannot be used together with by")
        return results if carry is False else (*results, carry_type(values, dim, carry))

    return rule


def carry_type(values: TensorType, dim: int, passed: Tensor | bool) -> TensorType:
    """Return the type of the carry of a scan with this result, and check the one that was passed against it."""
    carry = TensorType(with_size(values.shape, dim, CARRY_SIZE), carry_dtype(values.dtype))
    if isinstance(passed, Tensor):
        require(
            passed.dtype == carry.dtype and are_equal(passed.shape, carry.shape),
            lambda: (
                f"carry is {NAMES[passed.dtype]} of shape {passed.shape}, but this scan needs {NAMES[carry.dtype]} of "
                f"shape {carry.shape}; pass the carry that an earlier call returned, or true to begin"
            ),
        )
    return carry


def _min_max_dtype(input_dtype: DType, requested: DType | None) -> DType:
    dtype = input_dtype if requested is None else requested
    if dtype in dtypes.COMPLEXES:
        subject = "x" if requested is None else "dtype"
        raise DTypeError(f"{subject} is {NAMES[dtype]}, and complex numbers have no order; use a real dtype")
    return dtype


def _sum_dtype(input_dtype: DType, requested: DType | None) -> DType:
    if requested is None:
        return input_dtype if dtypes.is_inexact(input_dtype) or input_dtype == dtypes.uint64 else dtypes.int64
    if requested == dtypes.bool_:
        raise DTypeError("dtype bool has no arithmetic; use an integer dtype, or cummax and cummin for any and all")
    return requested


def _log_dtype(input_dtype: DType, requested: DType | None) -> DType:
    if requested is None:
        return input_dtype if dtypes.is_inexact(input_dtype) else dtypes.float64
    if not dtypes.is_inexact(requested):
        raise DTypeError(f"dtype {NAMES[requested]} cannot hold a logarithm; use a floating or complex dtype")
    return requested


# fmt: off
@overload
def cummin(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, by: Tensor | None = None, carry: Literal[False] = False) -> Extremes: ...
@overload
def cummin(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, by: Tensor | None = None, carry: _Carry) -> CarriedExtremes: ...
@primitive(_scan_rule(_min_max_dtype, indexed=True), Tag.SCAN, Tag.SELECTS_INDEX, x=[3, 1, 2, 1], dim=0)
def cummin(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, by: Tensor | None = None,
           carry: Tensor | bool = False) -> Extremes | CarriedExtremes:
    """Return the running minimum along `dim`, and the index at which each minimum was found.

    On a tie, the last index wins. From the first NaN on, the values are NaN, and the index is that of the latest NaN.

    `reverse` scans from the end of the dim, and `dtype` casts `x` first. The scan restarts wherever the bool tensor
    `reset` is true. With `by`, a vector of keys along `dim`, each key has a scan of its own. To scan in several calls,
    pass `carry=True` to the first, which then returns an extra result, `carry`, and pass that to the next.
    """


@overload
def cummax(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, by: Tensor | None = None, carry: Literal[False] = False) -> Extremes: ...
@overload
def cummax(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, by: Tensor | None = None, carry: _Carry) -> CarriedExtremes: ...
@primitive(_scan_rule(_min_max_dtype, indexed=True), Tag.SCAN, Tag.SELECTS_INDEX, x=[1, 3, 2, 3], dim=0)
def cummax(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, by: Tensor | None = None,
           carry: Tensor | bool = False) -> Extremes | CarriedExtremes:
    """Return the running maximum along `dim`, and the index at which each maximum was found.

    On a tie, the last index wins. From the first NaN on, the values are NaN, and the index is that of the latest NaN.

    `reverse` scans from the end of the dim, and `dtype` casts `x` first. The scan restarts wherever the bool tensor
    `reset` is true. With `by`, a vector of keys along `dim`, each key has a scan of its own. To scan in several calls,
    pass `carry=True` to the first, which then returns an extra result, `carry`, and pass that to the next.
    """


@overload
def cumsum(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, by: Tensor | None = None, carry: Literal[False] = False) -> Tensor: ...
@overload
def cumsum(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, by: Tensor | None = None, carry: _Carry) -> Carried: ...
@primitive(_scan_rule(_sum_dtype), Tag.SCAN, x=[[1, 2, 3], [4, 5, 6]], dim=1)
def cumsum(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, by: Tensor | None = None, carry: Tensor | bool = False) -> Tensor | Carried:
    """Return the running sum along `dim`.

    The result is int64 for bool and for every integer dtype except uint64, and it wraps around on overflow. Floats are
    accumulated in double precision.

    `reverse` scans from the end of the dim, and `dtype` casts `x` first. The scan restarts wherever the bool tensor
    `reset` is true. With `by`, a vector of keys along `dim`, each key has a scan of its own. To scan in several calls,
    pass `carry=True` to the first, which then returns an extra result, `carry`, and pass that to the next.
    """


@overload
def cumprod(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
            reset: Tensor | None = None, by: Tensor | None = None, carry: Literal[False] = False) -> Tensor: ...
@overload
def cumprod(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
            reset: Tensor | None = None, by: Tensor | None = None, carry: _Carry) -> Carried: ...
@primitive(_scan_rule(_sum_dtype), Tag.SCAN, x=[1.5, 2.0, 0.5], dim=0)
def cumprod(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
            reset: Tensor | None = None, by: Tensor | None = None, carry: Tensor | bool = False) -> Tensor | Carried:
    """Return the running product along `dim`.

    The result is int64 for bool and for every integer dtype except uint64, and it wraps around on overflow. Floats are
    accumulated in double precision.

    `reverse` scans from the end of the dim, and `dtype` casts `x` first. The scan restarts wherever the bool tensor
    `reset` is true. With `by`, a vector of keys along `dim`, each key has a scan of its own. To scan in several calls,
    pass `carry=True` to the first, which then returns an extra result, `carry`, and pass that to the next.
    """


@overload
def logcumsumexp(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
                 reset: Tensor | None = None, by: Tensor | None = None, carry: Literal[False] = False) -> Tensor: ...
@overload
def logcumsumexp(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
                 reset: Tensor | None = None, by: Tensor | None = None, carry: _Carry) -> Carried: ...
@primitive(_scan_rule(_log_dtype), Tag.SCAN, x=[0.0, 0.0, "-Infinity", 1.0], dim=0)
def logcumsumexp(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
                 reset: Tensor | None = None, by: Tensor | None = None,
                 carry: Tensor | bool = False) -> Tensor | Carried:
    """Return the logarithm of the running sum of `exp(x)` along `dim`, computed without overflow.

    The result is float64 for bool and integers.

    `reverse` scans from the end of the dim, and `dtype` casts `x` first. The scan restarts wherever the bool tensor
    `reset` is true. With `by`, a vector of keys along `dim`, each key has a scan of its own. To scan in several calls,
    pass `carry=True` to the first, which then returns an extra result, `carry`, and pass that to the next.
    """


# fmt: on
def _cumulative(
    scan: Callable[..., Tensor], identity: int, x: Tensor, axis: int | None, dtype: DType | None, include_initial: bool
) -> Tensor:
    if axis is None and x.ndim != 1:
        raise InvalidArgumentError(f"x has shape {x.shape}, so it needs an axis")
    axis = wrap_axis(axis or 0, x.ndim)
    result = scan(x, axis, dtype=reductions.summed_dtype(x.dtype, dtype))
    if not include_initial:
        return result
    initial = creation.full(with_size(x.shape, axis, 1), identity, dtype=result.dtype, device=x.device)
    return joining.concat((initial, result), axis=axis)


@composite(Tag.SCAN, x=[1, 2, 3])
def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """Return the running sum along `axis`, as the Array API standard defines it.

    Unlike `cumsum`, it has the result dtypes of `sum`. With `include_initial`, the result starts with an extra 0.
    """
    return _cumulative(cumsum, 0, x, axis, dtype, include_initial)


@composite(Tag.SCAN, x=[1, 2, 3])
def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """Return the running product along `axis`, as the Array API standard defines it.

    Unlike `cumprod`, it has the result dtypes of `prod`. With `include_initial`, the result starts with an extra 1.
    """
    return _cumulative(cumprod, 1, x, axis, dtype, include_initial)
