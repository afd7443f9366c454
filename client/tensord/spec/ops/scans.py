"""Each result element combines all the elements up to it along one dim."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias, overload

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops import creation, joining, reductions
from tensord.spec.ops.definition import Rule, Tag, composite, primitive
from tensord.spec.sizes import are_equal, require, require_broadcasts_to, with_size, wrap_axis, wrap_dim
from tensord.spec.tensor import Tensor, TensorType

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "logcumsumexp"]

CARRY_SIZE = 3  # along the scan's dim: the accumulator, its index, and the count of elements so far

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
    """The widest dtype of the result's kind."""
    if dtypes.is_inexact(result):
        return dtypes.to_double(result)
    return dtypes.uint64 if result == dtypes.uint64 else dtypes.int64


def _scan(result_dtype: Callable[[DType, DType | None], DType], *, indexed: bool = False) -> Rule:
    def rule(
        x: Tensor, dim: int, reverse: bool, dtype: DType | None, reset: Tensor | None, carry: Tensor | bool
    ) -> tuple[TensorType, ...]:
        dim = wrap_dim(dim, x.shape)
        if x.dtype in dtypes.COMPLEXES and dtype is not None and dtype not in dtypes.COMPLEXES:
            raise DTypeError(f"dtype {NAMES[dtype]} would drop the imaginary parts of x, which is {NAMES[x.dtype]}")
        values = TensorType(x.shape, result_dtype(x.dtype, dtype))
        results = (values, TensorType(x.shape, dtypes.int64)) if indexed else (values,)
        if reset is not None:
            if reset.dtype != dtypes.bool_:
                raise DTypeError(f"reset is {NAMES[reset.dtype]}, but must be bool")
            require_broadcasts_to("reset", reset.shape, x.shape)
        return results if carry is False else (*results, _carry(values, dim, carry))

    return rule


def _carry(values: TensorType, dim: int, given: Tensor | bool) -> TensorType:
    carry = TensorType(with_size(values.shape, dim, CARRY_SIZE), carry_dtype(values.dtype))
    if isinstance(given, Tensor):
        require(
            given.dtype == carry.dtype and are_equal(given.shape, carry.shape),
            lambda: (
                f"carry is {NAMES[given.dtype]} of shape {given.shape}, but this scan leaves {NAMES[carry.dtype]} of "
                f"shape {carry.shape}; give what an earlier call left, or true to begin"
            ),
        )
    return carry


def _ordered(own: DType, asked: DType | None) -> DType:
    dtype = own if asked is None else asked
    if dtype in dtypes.COMPLEXES:
        subject = "x" if asked is None else "dtype"
        raise DTypeError(f"{subject} is {NAMES[dtype]}, and complex numbers have no order; use a real dtype")
    return dtype


def _widened(own: DType, asked: DType | None) -> DType:
    if asked is None:
        return own if dtypes.is_inexact(own) or own == dtypes.uint64 else dtypes.int64
    if asked == dtypes.bool_:
        raise DTypeError("dtype bool has no arithmetic; use an integer dtype, or cummax and cummin for any and all")
    return asked


def _inexact(own: DType, asked: DType | None) -> DType:
    if asked is None:
        return own if dtypes.is_inexact(own) else dtypes.float64
    if not dtypes.is_inexact(asked):
        raise DTypeError(f"dtype {NAMES[asked]} cannot hold a logarithm; use a floating or complex dtype")
    return asked


# fmt: off
@overload
def cummin(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, carry: Literal[False] = False) -> Extremes: ...
@overload
def cummin(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, carry: _Carry) -> CarriedExtremes: ...
@primitive(_scan(_ordered, indexed=True), Tag.SCAN, Tag.SELECTS_INDEX, x=[3, 1, 2, 1], dim=0)
def cummin(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, carry: Tensor | bool = False) -> Extremes | CarriedExtremes:
    """The running minimum along `dim`, and the index at which each was found.

    On a tie the last index wins. NaN wins and stays, and a later NaN moves the index.

    `reverse` scans from the far end. `dtype` casts `x` first. The scan starts afresh wherever `reset` is true. With
    `carry`, true or what an earlier call left, it goes on from there and leaves a new one.
    """


@overload
def cummax(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, carry: Literal[False] = False) -> Extremes: ...
@overload
def cummax(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, carry: _Carry) -> CarriedExtremes: ...
@primitive(_scan(_ordered, indexed=True), Tag.SCAN, Tag.SELECTS_INDEX, x=[1, 3, 2, 3], dim=0)
def cummax(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, carry: Tensor | bool = False) -> Extremes | CarriedExtremes:
    """The running maximum along `dim`, and the index at which each was found.

    On a tie the last index wins. NaN wins and stays, and a later NaN moves the index.

    `reverse` scans from the far end. `dtype` casts `x` first. The scan starts afresh wherever `reset` is true. With
    `carry`, true or what an earlier call left, it goes on from there and leaves a new one.
    """


@overload
def cumsum(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, carry: Literal[False] = False) -> Tensor: ...
@overload
def cumsum(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, carry: _Carry) -> Carried: ...
@primitive(_scan(_widened), Tag.SCAN, x=[[1, 2, 3], [4, 5, 6]], dim=1)
def cumsum(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
           reset: Tensor | None = None, carry: Tensor | bool = False) -> Tensor | Carried:
    """The running sum along `dim`.

    bool and integers give int64, but uint64 stays; integers wrap on overflow. Floats accumulate in double precision.

    `reverse` scans from the far end. `dtype` casts `x` first. The scan starts afresh wherever `reset` is true. With
    `carry`, true or what an earlier call left, it goes on from there and leaves a new one.
    """


@overload
def cumprod(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
            reset: Tensor | None = None, carry: Literal[False] = False) -> Tensor: ...
@overload
def cumprod(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
            reset: Tensor | None = None, carry: _Carry) -> Carried: ...
@primitive(_scan(_widened), Tag.SCAN, x=[1.5, 2.0, 0.5], dim=0)
def cumprod(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
            reset: Tensor | None = None, carry: Tensor | bool = False) -> Tensor | Carried:
    """The running product along `dim`.

    bool and integers give int64, but uint64 stays; integers wrap on overflow. Floats accumulate in double precision.

    `reverse` scans from the far end. `dtype` casts `x` first. The scan starts afresh wherever `reset` is true. With
    `carry`, true or what an earlier call left, it goes on from there and leaves a new one.
    """


@overload
def logcumsumexp(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
                 reset: Tensor | None = None, carry: Literal[False] = False) -> Tensor: ...
@overload
def logcumsumexp(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
                 reset: Tensor | None = None, carry: _Carry) -> Carried: ...
@primitive(_scan(_inexact), Tag.SCAN, x=[0.0, 0.0, "-Infinity", 1.0], dim=0)
def logcumsumexp(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None,
                 reset: Tensor | None = None, carry: Tensor | bool = False) -> Tensor | Carried:
    """The logarithm of the running sum of `exp(x)` along `dim`, computed without overflow.

    bool and integers give float64.

    `reverse` scans from the far end. `dtype` casts `x` first. The scan starts afresh wherever `reset` is true. With
    `carry`, true or what an earlier call left, it goes on from there and leaves a new one.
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
    """`cumsum` as the standard has it: with the dtypes of `sum`, and a leading 0 if `include_initial`."""
    return _cumulative(cumsum, 0, x, axis, dtype, include_initial)


@composite(Tag.SCAN, x=[1, 2, 3])
def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """`cumprod` as the standard has it: with the dtypes of `prod`, and a leading 1 if `include_initial`."""
    return _cumulative(cumprod, 1, x, axis, dtype, include_initial)
