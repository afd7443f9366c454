"""Decode a tensor from its JSON form. A value that does not fit the tensor's dtype is an error."""

import itertools
import math
from decimal import Decimal
from types import NoneType
from typing import Any, NoReturn

import numpy as np

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import NAMES, Array, DType
from tensord.spec.errors import InvalidArgumentError, error_prefix, show
from tensord.spec.exact import FLOAT64_INTEGERS
from tensord.spec.sizes import Shape, validate_shape
from tensord.spec.wire.json_text import NegativeZero

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_INTEGER_TYPES = {int, NegativeZero}


def read_tensor(value: Any) -> Array:
    """Read `{"dtype", "shape", "data", "mask"}`, a bare list, or a bare number. A null is a missing element."""
    if not isinstance(value, dict):
        value = {"data": value}
    elif unknown := value.keys() - {"dtype", "shape", "data", "mask"}:
        raise InvalidArgumentError(f"a tensor has the fields dtype, shape, data and mask, and no {show(min(unknown))}")
    elif "data" not in value:
        raise InvalidArgumentError("a tensor needs the field data")

    declared = None if value.get("dtype") is None else dtypes.from_name(value["dtype"])
    is_complex = declared is not None and declared in dtypes.COMPLEXES
    nesting, leaves, types = _flatten(value["data"], is_complex)
    dtype = _infer_dtype(types - {NoneType}) if declared is None else declared
    if is_complex and leaves:
        if nesting[-1:] != (2,):
            raise InvalidArgumentError(f"each element of {NAMES[dtype]} data is a pair, [re, im]")
        nesting = nesting[:-1]
    shape = validate_shape(nesting if value.get("shape") is None else value["shape"])
    is_flat = nesting == (math.prod(shape),)
    ends_at_empty_list = not leaves and shape[: len(nesting)] == nesting  # nothing can be nested inside an empty list
    if not (shape == nesting or is_flat or ends_at_empty_list):
        raise InvalidArgumentError(f"shape {shape} disagrees with its data, which has shape {nesting}")
    mask = None if value.get("mask") is None else _read_mask(value["mask"], shape)
    if NoneType in types:
        nulls = np.array([leaf is None for leaf in leaves]).reshape(-1, 1 + is_complex).any(axis=1).reshape(shape)
        mask = np.asarray(nulls if mask is None else mask | nulls)
        fill_value = "NaN" if dtypes.is_inexact(dtype) else 0
        leaves = [fill_value if leaf is None else leaf for leaf in leaves]
        types = types - {NoneType} | {type(fill_value)}
    elements = _to_array(leaves, types, dtype)
    if declared is None and dtype == dtypes.float64 and int in types:
        _reject_rounded_integers(leaves, elements)
    return missing.join(elements.reshape(shape), mask)


def _read_mask(data: Any, shape: Shape) -> Array:
    with error_prefix("mask"):
        mask = read_tensor({"dtype": "bool", "shape": list(shape), "data": data})
        if missing.is_masked(mask):
            raise InvalidArgumentError("it holds a null; write true for a missing element")
    return mask


def _flatten(data: Any, is_complex: bool) -> tuple[Shape, list[Any], set[type]]:
    """Return the shape of nested lists, their leaves in row-major order, and the types of those leaves."""
    nesting: list[int] = []
    level, has_pairs = [data], not is_complex
    while True:
        types = set(map(type, level))
        if not has_pairs and NoneType in types and types <= {list, NoneType}:  # A null stands for a whole [re, im].
            level, has_pairs = [[None, None] if item is None else item for item in level], True
        elif types != {list}:
            break
        lengths = set(map(len, level))
        if len(lengths) > 1:
            raise InvalidArgumentError(
                f"the data is ragged: along dim {len(nesting)}, rows have from {min(lengths)} to {max(lengths)} items"
            )
        nesting.append(lengths.pop())
        level = level[0] if len(level) == 1 else list(itertools.chain.from_iterable(level))
    if list in types:
        raise InvalidArgumentError(f"the data is ragged: lists and numbers are mixed at depth {len(nesting)}")
    if len(nesting) > 1:
        validate_shape(nesting[:-1])  # keeps the shapes in later messages short
    return tuple(nesting), level, types


def _infer_dtype(types: set[type]) -> DType:
    if types == {bool}:
        return dtypes.bool_
    return dtypes.int64 if types and types <= _INTEGER_TYPES else dtypes.float64


def _to_array(leaves: list[Any], types: set[type], dtype: DType) -> Array:
    allowed = {*_INTEGER_TYPES, bool} if dtype == dtypes.bool_ else {*_INTEGER_TYPES, float, str}
    if not types <= allowed or str in types:
        for position, leaf in enumerate(leaves):
            if type(leaf) not in allowed or (type(leaf) is str and leaf not in _NOT_FINITE):
                _reject(position, leaf, "is not a bool" if dtype == dtypes.bool_ else "is not a number")
    return _to_floats(leaves, dtype) if dtypes.is_inexact(dtype) else _to_integers(leaves, types, dtype)


def _to_integers(leaves: list[Any], types: set[type], dtype: DType) -> Array:
    low, high = (0, 1) if dtype == dtypes.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if types & {float, str} or not low <= min(leaves, default=0) <= max(leaves, default=0) <= high:
        for position, leaf in enumerate(leaves):
            if type(leaf) is str or not low <= leaf <= high or leaf % 1:
                _reject(position, leaf, f"does not fit {NAMES[dtype]}, which holds the integers {low} to {high}")
            if type(leaf) is float and abs(leaf) >= FLOAT64_INTEGERS:
                _reject(position, leaf, "may have been rounded; write it without a point or an exponent")
    return np.array(leaves, dtype)


def _to_floats(leaves: list[Any], dtype: DType) -> Array:
    try:
        wide = np.fromiter(map(float, leaves), np.float64, len(leaves))
    except OverflowError:
        position = max(range(len(leaves)), key=lambda i: abs(leaves[i]) if type(leaves[i]) is int else 0)
        _reject(position, leaves[position], f"does not fit {NAMES[dtype]}")
    with np.errstate(over="ignore"):
        parts = wide.astype(np.finfo(dtype).dtype if dtype in dtypes.COMPLEXES else dtype, copy=False)
    for position in np.flatnonzero(np.isinf(parts)).tolist():
        if type(leaves[position]) is not str:
            _reject(position, leaves[position], f'does not fit {NAMES[dtype]}; for an infinity write "Infinity"')
    return parts.view(dtype)


def _reject_rounded_integers(leaves: list[Any], floats: Array) -> None:
    """Reject an integer that float64 would round, unless it is how JavaScript writes that float.

    JavaScript writes a large float as its shortest digits padded with zeros.
    """
    for position in np.flatnonzero(np.abs(floats) >= FLOAT64_INTEGERS).tolist():
        leaf = leaves[position]
        if type(leaf) is int and leaf not in (float(leaf), Decimal(repr(float(leaf)))):
            _reject(position, leaf, 'would be rounded beside decimal numbers; to accept that, give "dtype": "float64"')


def _reject(position: int, leaf: object, reason: str) -> NoReturn:
    raise InvalidArgumentError(f"element {position}, {show(leaf)}, {reason}")
