"""A tensor from its JSON form. Every value arrives exactly, or is refused."""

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

_SPECIALS = ("NaN", "Infinity", "-Infinity")
_WHOLE = {int, NegativeZero}


def read_tensor(value: Any) -> Array:
    """Read `{"dtype", "shape", "data", "mask"}`, a bare list, or a bare number. A null is a missing element."""
    if not isinstance(value, dict):
        value = {"data": value}
    elif unknown := value.keys() - {"dtype", "shape", "data", "mask"}:
        raise InvalidArgumentError(f"a tensor has the fields dtype, shape, data and mask, and no {show(min(unknown))}")
    elif "data" not in value:
        raise InvalidArgumentError("a tensor needs the field data")

    named = None if value.get("dtype") is None else dtypes.from_name(value["dtype"])
    is_complex = named is not None and named in dtypes.COMPLEXES
    nesting, leaves, kinds = _flatten(value["data"], is_complex)
    dtype = _inferred(kinds - {NoneType}) if named is None else named
    if is_complex and leaves:
        if nesting[-1:] != (2,):
            raise InvalidArgumentError(f"each element of {NAMES[dtype]} data is a pair, [re, im]")
        nesting = nesting[:-1]
    shape = validate_shape(nesting if value.get("shape") is None else value["shape"])
    is_flat = nesting == (math.prod(shape),)
    is_cut_short = not leaves and shape[: len(nesting)] == nesting  # nothing can be nested inside an empty list
    if not (shape == nesting or is_flat or is_cut_short):
        raise InvalidArgumentError(f"shape {shape} disagrees with its data, which has shape {nesting}")
    mask = None if value.get("mask") is None else _read_mask(value["mask"], shape)
    if NoneType in kinds:
        nulls = np.array([leaf is None for leaf in leaves]).reshape(-1, 1 + is_complex).any(axis=1).reshape(shape)
        mask = np.asarray(nulls if mask is None else mask | nulls)
        stand_in = "NaN" if dtypes.is_inexact(dtype) else 0
        leaves, kinds = [stand_in if leaf is None else leaf for leaf in leaves], kinds - {NoneType} | {type(stand_in)}
    elements = _elements(leaves, kinds, dtype)
    if named is None and dtype == dtypes.float64 and int in kinds:
        _refuse_rounded_integers(leaves, elements)
    return missing.join(elements.reshape(shape), mask)


def _read_mask(given: Any, shape: Shape) -> Array:
    with error_prefix("mask"):
        mask = read_tensor({"dtype": "bool", "shape": list(shape), "data": given})
        if missing.is_masked(mask):
            raise InvalidArgumentError("it holds a null; write true for a missing element")
    return mask


def _flatten(data: Any, is_complex: bool) -> tuple[Shape, list[Any], set[type]]:
    nesting: list[int] = []
    level, has_pairs = [data], not is_complex
    while True:
        kinds = set(map(type, level))
        if not has_pairs and NoneType in kinds and kinds <= {list, NoneType}:  # a null stands for a whole pair
            level, has_pairs = [[None, None] if item is None else item for item in level], True
        elif kinds != {list}:
            break
        lengths = set(map(len, level))
        if len(lengths) > 1:
            raise InvalidArgumentError(
                f"the data is ragged: along dim {len(nesting)}, rows have from {min(lengths)} to {max(lengths)} items"
            )
        nesting.append(lengths.pop())
        level = level[0] if len(level) == 1 else list(itertools.chain.from_iterable(level))
    if list in kinds:
        raise InvalidArgumentError(f"the data is ragged: lists and numbers stand side by side at depth {len(nesting)}")
    if len(nesting) > 1:
        validate_shape(nesting[:-1])  # keeps the shapes in later messages short
    return tuple(nesting), level, kinds


def _inferred(kinds: set[type]) -> DType:
    if kinds == {bool}:
        return dtypes.bool_
    return dtypes.int64 if kinds and kinds <= _WHOLE else dtypes.float64


def _elements(leaves: list[Any], kinds: set[type], dtype: DType) -> Array:
    allowed = {*_WHOLE, bool} if dtype == dtypes.bool_ else {*_WHOLE, float, str}
    if not kinds <= allowed or str in kinds:
        for position, leaf in enumerate(leaves):
            if type(leaf) not in allowed or (type(leaf) is str and leaf not in _SPECIALS):
                _refuse(position, leaf, "is not a bool" if dtype == dtypes.bool_ else "is not a number")
    return _floats(leaves, dtype) if dtypes.is_inexact(dtype) else _integers(leaves, kinds, dtype)


def _integers(leaves: list[Any], kinds: set[type], dtype: DType) -> Array:
    low, high = (0, 1) if dtype == dtypes.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if kinds & {float, str} or not low <= min(leaves, default=0) <= max(leaves, default=0) <= high:
        for position, leaf in enumerate(leaves):
            if type(leaf) is str or not low <= leaf <= high or leaf % 1:
                _refuse(position, leaf, f"does not fit {NAMES[dtype]}, which holds the integers {low} to {high}")
            if type(leaf) is float and abs(leaf) >= FLOAT64_INTEGERS:
                _refuse(position, leaf, "may have been rounded; write it without a point or an exponent")
    return np.array(leaves, dtype)


def _floats(leaves: list[Any], dtype: DType) -> Array:
    try:
        wide = np.fromiter(map(float, leaves), np.float64, len(leaves))
    except OverflowError:
        position = max(range(len(leaves)), key=lambda i: abs(leaves[i]) if type(leaves[i]) is int else 0)
        _refuse(position, leaves[position], f"does not fit {NAMES[dtype]}")
    with np.errstate(over="ignore"):
        parts = wide.astype(np.finfo(dtype).dtype if dtype in dtypes.COMPLEXES else dtype, copy=False)
    for position in np.flatnonzero(np.isinf(parts)).tolist():
        if type(leaves[position]) is not str:
            _refuse(position, leaves[position], f'does not fit {NAMES[dtype]}; for an infinity write "Infinity"')
    return parts.view(dtype)


def _refuse_rounded_integers(leaves: list[Any], floats: Array) -> None:
    """JavaScript writes a large float as its shortest digits padded with zeros, so such an integer is accepted."""
    for position in np.flatnonzero(np.abs(floats) >= FLOAT64_INTEGERS).tolist():
        leaf = leaves[position]
        if type(leaf) is int and leaf not in (float(leaf), Decimal(repr(float(leaf)))):
            _refuse(position, leaf, 'would be rounded beside decimal numbers; to accept that, give "dtype": "float64"')


def _refuse(position: int, leaf: object, reason: str) -> NoReturn:
    raise InvalidArgumentError(f"element {position}, {show(leaf)}, {reason}")
