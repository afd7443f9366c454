"""Ops that create random tensors. The same seed gives the same values on every device."""

import math
from collections.abc import Sequence

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops.definition import Tag, primitive
from tensord.spec.promotion import check_scalar
from tensord.spec.sizes import Size, new_shape, require
from tensord.spec.tensor import Tensor, TensorType

__all__ = ["integers", "normal", "permutation", "uniform"]

_TAGS = (Tag.RANDOM, Tag.FACTORY, Tag.HOST_GENERATED)


def _random_type(shape: Size | Sequence[Size], seed: int, dtype: DType | None, default: DType) -> tuple[TensorType]:
    dtype = default if dtype is None else dtype
    allowed = dtypes.FLOATS if default in dtypes.FLOATS else dtypes.INTEGERS
    if dtype not in allowed:
        raise DTypeError(f"dtype is {NAMES[dtype]}; use one of {', '.join(map(NAMES.__getitem__, allowed))}")
    if seed < 0:
        raise InvalidArgumentError(f"seed is {seed}; use 0 or more")
    return (TensorType(new_shape(shape), dtype),)


def _uniform(
    shape: Size | Sequence[Size], seed: int, low: float, high: float, dtype: DType | None, device: str
) -> tuple[TensorType]:
    if not 0 <= high - low < math.inf:
        raise InvalidArgumentError(f"there is no finite range from {low} to {high}")
    return _random_type(shape, seed, dtype, dtypes.float64)


@primitive(_uniform, *_TAGS, shape=[2, 3], seed=0)
def uniform(
    shape: Size | Sequence[Size],
    *,
    seed: int,
    low: float = 0.0,
    high: float = 1.0,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Return floats drawn uniformly from `low` up to but not including `high`."""


def _normal(
    shape: Size | Sequence[Size], seed: int, mean: float, std: float, dtype: DType | None, device: str
) -> tuple[TensorType]:
    if not std >= 0:
        raise InvalidArgumentError(f"std is {std}; use 0 or more")
    return _random_type(shape, seed, dtype, dtypes.float64)


@primitive(_normal, *_TAGS, shape=[2, 3], seed=0)
def normal(
    shape: Size | Sequence[Size],
    *,
    seed: int,
    mean: float = 0.0,
    std: float = 1.0,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Return floats drawn from the normal distribution with this mean and standard deviation."""


def _integers(
    shape: Size | Sequence[Size], seed: int, low: int, high: int, dtype: DType | None, device: str
) -> tuple[TensorType]:
    [result] = _random_type(shape, seed, dtype, dtypes.int64)
    require(low < high, lambda: f"there is no integer from {low} up to {high}")
    check_scalar("low", low, result.dtype)
    check_scalar("high - 1", high - 1, result.dtype)
    return (result,)


@primitive(_integers, *_TAGS, shape=[2, 3], seed=0, high=10)
def integers(
    shape: Size | Sequence[Size],
    *,
    seed: int,
    low: int = 0,
    high: Size,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Return integers drawn uniformly from `low` up to but not including `high`."""


@primitive(lambda n, seed, device: _random_type(n, seed, None, dtypes.int64), *_TAGS, n=5, seed=0)
def permutation(n: Size, /, *, seed: int, device: str | None = None) -> Tensor:
    """Return the integers from 0 to `n - 1` in random order."""
