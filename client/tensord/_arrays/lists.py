"""Convert nested lists to a NumPy array, without the conversions that NumPy would get wrong."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensord._tables import frames
from tensord.spec import dtypes, exact, missing
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.promotion import check_cast
from tensord.spec.sizes import MAX_RANK
from tensord.spec.tensor import Tensor

# The scalar types that NumPy reads correctly, each with the kind of its dtype.
_SCALAR_KINDS: dict[type, str] = {bool: "b", int: "i", float: "f", complex: "c"}
_SCALAR_KINDS |= {dtype.type: "f" if dtype in dtypes.FLOATS else dtype.kind for dtype in dtypes.NAMES}
SEQUENCES = (list, tuple, deque)
_MAY_BE_MISSING, _UNKNOWN = "missing", "unknown"


def first_tensor(value: object, depth: int = 0) -> Tensor | None:
    """Return the first tensor in nested lists, or None if they hold none."""
    if not isinstance(value, SEQUENCES):
        return value if isinstance(value, Tensor) else None
    _check_depth(depth)
    if _scalar_kinds(value) is None:
        for row in value:
            if (tensor := first_tensor(row, depth + 1)) is not None:
                return tensor
    return None


def read_list(value: Any, dtype: DType | None = None) -> Array:
    """Return a number or nested lists as an array. The lists may hold arrays, series, tensors and missing values."""
    kinds = _leaf_kinds(value)
    if _MAY_BE_MISSING not in kinds:
        return _infer_array(value, kinds) if dtype is None else _convert_to_dtype(value, dtype)

    masked_leaves: list[object] = []
    data, mask = _split_mask(value, dtype, masked_leaves.append)
    array = read_list(data, dtype)
    return missing.join(array, np.array(mask, bool) if masked_leaves else None)


def _check_depth(depth: int) -> None:
    if depth == MAX_RANK:
        raise InvalidArgumentError(f"the data is nested too deeply; a tensor has at most {MAX_RANK} dims")


def _scalar_kinds(rows: Iterable[Any]) -> set[str] | None:
    """Return the dtype kinds in a list of numbers or in a list of such lists, or None for any other list.

    This is the fast path: it makes no Python call for each number.
    """
    types = set(map(type, rows))
    if types.issubset(SEQUENCES):
        types = set(map(type, itertools.chain.from_iterable(rows)))
    return {_SCALAR_KINDS[kind] for kind in types} if _SCALAR_KINDS.keys() >= types else None


def _leaf_kinds(value: object, depth: int = 0) -> set[str]:
    """Return the dtype kinds of all the leaves of nested lists."""
    if not isinstance(value, SEQUENCES):
        return {_leaf_kind(value)}
    _check_depth(depth)
    if (kinds := _scalar_kinds(value)) is not None:
        return kinds
    kinds = set()
    for row in value:
        kinds |= _leaf_kinds(row, depth + 1)
    return kinds


def _leaf_kind(leaf: object) -> str:
    if kind := _SCALAR_KINDS.get(type(leaf)):
        return kind
    is_numpy = isinstance(leaf, np.ndarray | np.generic)
    dtype = getattr(leaf, "dtype", None) if is_numpy else None
    if dtype is not None and dtype.kind in "mM":  # NumPy would cast it to a count of its own unit.
        raise DTypeError(
            f"the data holds {dtype}, but a tensor holds numbers; "
            "convert it first, for example by dividing a duration by np.timedelta64(1, 's')"
        )
    if missing.is_masked(leaf) or isinstance(leaf, Tensor):
        return _MAY_BE_MISSING
    if frames.is_missing_scalar(leaf) or frames.is_frame_or_series(leaf):
        return _MAY_BE_MISSING
    return _UNKNOWN if dtype is None else _SCALAR_KINDS.get(dtype.type, _UNKNOWN)


def _split_mask(value: Any, dtype: DType | None, on_masked: Callable[[object], None]) -> tuple[Any, Any]:
    """Return nested lists of the data and of its mask.

    A missing number is replaced by False, because a bool does not change the promoted dtype.
    """
    if isinstance(value, SEQUENCES):
        rows = [_split_mask(row, dtype, on_masked) for row in value]
        return [data for data, _ in rows], [mask for _, mask in rows]
    if type(value) in _SCALAR_KINDS:
        return value, False
    if frames.is_missing_scalar(value) or value is np.ma.masked:
        on_masked(value)
        return False, True

    if isinstance(value, Tensor):
        value._check_implicit_read("the call")
        value = value.numpy()
    elif frames.is_frame_or_series(value):
        value = frames.read_frame(value, dtype)
    data, mask = missing.split(value)
    if mask is None:
        return data, np.zeros(np.shape(data), bool)
    on_masked(value)
    return np.where(mask, np.zeros((), data.dtype), data), mask  # A hidden value must not fail a check.


def _infer_array(value: Any, kinds: set[str]) -> Array:
    """Convert to the dtype that NumPy infers, unless that would round an integer."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidArgumentError("the data is ragged: its rows differ in length or depth") from None
    except (RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"NumPy cannot read this {type(value).__name__}: {error}") from None

    # NumPy silently turns integers into floats or objects if no integer dtype holds all the numbers.
    is_inexact = array.dtype in (dtypes.float64, dtypes.complex128)
    if is_inexact and kinds & {"i", "u", _UNKNOWN}:
        is_suspect = kinds <= {"b", "i", "u"} or (np.abs(array) >= exact.FLOAT64_INTEGERS).any()
    else:
        is_suspect = array.dtype == object
    if not is_suspect:
        return array

    leaves = np.asarray(value, object).reshape(-1).tolist()
    leaves = [leaf.item() if getattr(leaf, "ndim", None) == 0 and hasattr(leaf, "__len__") else leaf for leaf in leaves]
    if not all(map(exact.is_number_type, set(map(type, leaves)))):
        return array
    return exact.from_numbers(leaves).reshape(array.shape)


def _convert_to_dtype(value: Any, dtype: DType) -> Array:
    """Convert straight to the dtype, so that a number which does not fit it raises an error."""
    try:
        with np.errstate(over="ignore"):
            return np.array(value, dtype)
    except OverflowError as error:
        raise InvalidArgumentError(f"a number does not fit {dtypes.NAMES[dtype]}: {error}") from None
    except (ValueError, TypeError) as error:
        check_cast("the data", dtypes.native(read_list(value).dtype), dtype)
        raise InvalidArgumentError(f"the data does not fit {dtypes.NAMES[dtype]}: {error}") from None
