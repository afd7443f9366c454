"""Check and convert an op's arguments according to their annotations, whether they come from Python or from JSON."""

import contextlib
import operator
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError, OutOfRangeError, TensordError, prefix_error, show
from tensord.spec.sizes import Size
from tensord.spec.symbolic.parser import evaluate
from tensord.spec.symbolic.values import SymBool, SymInt
from tensord.spec.tensor import Tensor

Key: TypeAlias = tuple[int | slice | types.EllipsisType | Tensor | None, ...]
# Converts a tensor argument to what represents it: a recorded value in the SDK, or a name in a program.
AsTensor: TypeAlias = Callable[[Any], Any]
SymbolLookup: TypeAlias = Callable[[str], Size]  # returns the value of a symbol, given its name

NOT_FINITE = ("NaN", "Infinity", "-Infinity")
MAX_ITEMS = 1 << 16  # the longest list that an argument may be
_NUMBERS: tuple[type, ...] = (bool, int, float, complex)
_IMPLIED = {complex: (complex, float, int), float: (float, int)}  # Like a type checker, accept an int for a float.
_DESCRIPTIONS = {
    type(None): "null", bool: "true or false", int: "an integer", float: "a number", complex: "a complex number",
    str: "text", Tensor: "a tensor",
}  # fmt: skip


class _Mismatch(Exception):
    """A value is of none of the types that its parameter accepts."""


def no_symbols(name: str) -> Size:
    """Raise an error for any symbol. This is the `SymbolLookup` to use where no symbol has a value."""
    raise InvalidArgumentError(f"the symbol {name} has no value, since no input has it as a size in its shape")


def as_size(value: Any, lookup: SymbolLookup) -> Size | None:
    """Evaluate a size that is written as text, as `{"size": text}`, or as a symbolic value. Otherwise return None."""
    if type(value) is dict and value.keys() == {"size"} and type(value["size"]) is str:
        value = value["size"]
    if type(value) is str:
        value = evaluate(value, lookup)
    elif not isinstance(value, SymInt | SymBool):
        return None
    size: Size = value + 0
    return size


def as_scalar(value: Any) -> Any:
    """Convert a NumPy scalar, or a number in its JSON form, to a Python number. Return any other value unchanged."""
    if isinstance(value, str):
        return float(value) if value in NOT_FINITE else value
    if isinstance(value, np.generic):
        if value.dtype not in dtypes.NAMES:  # `item` would turn a duration or a date into a bare integer
            raise DTypeError(f"a NumPy {type(value).__name__} is not a number that a tensor can hold")
        return value.item()
    if isinstance(value, dict):
        match value:
            case {"complex": [re, im]} if len(value) == 1:
                parts = [as_scalar(part) for part in (re, im) if not isinstance(part, dict)]
                if [type(part) in (int, float) for part in parts] == [True, True]:
                    with contextlib.suppress(OverflowError):
                        return complex(*parts)
        return value
    return next((kind(value) for kind in _NUMBERS if isinstance(value, kind)), value)


class ParameterType:
    """The values that a parameter accepts, as read from its annotation, which may be a union."""

    def __init__(self, annotation: Any) -> None:
        is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
        options = typing.get_args(annotation) if is_union else (annotation,)
        self.is_size = Size in options
        options = tuple([int if option == Size else option for option in options])
        origins = {typing.get_origin(option): typing.get_args(option) for option in options}
        self.is_key, self.is_dtype, self.is_tensor = annotation == Key, DType in options, Tensor in options
        self.python_types = {
            kind for option in options for kind in _IMPLIED.get(option, (option,)) if kind in _DESCRIPTIONS
        }
        self.python_types.discard(Tensor)
        self.unchecked_types = (
            self.python_types if self.is_tensor else self.python_types - {int}
        )  # ints need a range check
        self.literals: tuple[str, ...] = origins.get(Literal, ())
        self.item = ParameterType(origins[Sequence][0]) if Sequence in origins else None
        self.holds_tensors: bool = self.is_tensor or self.is_key or bool(self.item and self.item.holds_tensors)

    def __str__(self) -> str:
        simple = [
            text
            for kind, text in _DESCRIPTIONS.items()
            if kind in self.python_types or (kind is Tensor and self.is_tensor)
        ]
        lists = [f"a list, each item {self.item}"] if self.item else []
        return " or ".join([*reversed(simple), *map(repr, self.literals), *lists])

    def convert(self, name: str, value: Any, as_tensor: AsTensor, lookup: SymbolLookup = no_symbols) -> Any:
        """Check the argument `name`, and convert it to what rules and kernels take: numbers, tuples and dtypes."""
        try:
            return self._convert(value, as_tensor, lookup)
        except _Mismatch:
            raise InvalidArgumentError(f"{name} is {_describe(value)}, but should be {self}") from None
        except TensordError as error:
            if self.is_dtype:
                names = ", ".join(dtypes.BY_NAME)
                raise DTypeError(f"{name} is {_describe(value)}, which is not a dtype; use one of {names}") from None
            if self.is_size and self.is_tensor and isinstance(value, str):  # such as NumPy's bins="auto"
                raise InvalidArgumentError(f"{name} is {show(value)}, but should be {self}") from None
            raise prefix_error(error, name) from None

    def _convert(self, value: Any, as_tensor: AsTensor, lookup: SymbolLookup) -> Any:
        if type(value) in self.python_types:
            if type(value) not in self.unchecked_types and not -(2**63) <= value <= 2**64:
                raise OutOfRangeError(f"{show(value)} is out of range; an integer has at most 64 bits")
            return value
        if self.is_tensor:
            if (type(value) is str and value not in NOT_FINITE) or isinstance(value, Tensor):
                return as_tensor(value)
            if self.python_types and type(number := as_scalar(value)) in self.python_types:
                return number
            if int in self.python_types and type(value) is not str and (size := as_size(value, lookup)) is not None:
                return size
            if value is None:
                raise _Mismatch
            return as_tensor(value)
        if self.is_key:
            return tuple([_convert_key_entry(entry, as_tensor, lookup) for entry in _items(value) or _as_key(value)])
        if self.is_dtype:
            return dtypes.as_dtype(value)
        if isinstance(value, str) and (value in self.literals or str in self.python_types):
            return value  # The SDK's devices are of a subclass of str.
        if self.item and self.item.is_tensor and isinstance(value, Tensor | np.ndarray):
            value = list(value) if isinstance(value, Tensor) else _rows(value)
        elif isinstance(value, Tensor | np.ndarray):
            if value.dtype.kind in "mM":
                raise DTypeError(f"an array of {value.dtype} does not hold plain numbers")
            value = value.tolist()
        if self.item and isinstance(value, list | tuple | range):
            return tuple([self.item._convert(item, as_tensor, lookup) for item in _items(value)])
        if type(number := as_scalar(value)) in self.python_types:
            return self._convert(number, as_tensor, lookup)
        if self.is_size and (size := as_size(number, lookup)) is not None:
            return self._convert(size, as_tensor, lookup) if type(size) is int else size
        raise _Mismatch


def _describe(value: Any) -> str:
    return f"a tensor of shape {value.shape}" if isinstance(value, Tensor | np.ndarray) else show(value)


def _items(value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple | range):
        return ()
    _check_length(len(value))
    return value


def _rows(array: Array) -> list[Array]:
    """Split an array that was passed for a list of tensors. Even an empty array can have too many rows."""
    if not array.ndim:
        raise _Mismatch
    _check_length(len(array))
    return [missing.rearrange(operator.itemgetter((row, ...)), array) for row in range(len(array))]


def _check_length(count: int) -> None:
    if count > MAX_ITEMS:
        raise InvalidArgumentError(f"a list may have {MAX_ITEMS} items, and this one has {count}")


def _as_key(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else (value,)


def _convert_key_entry(entry: Any, as_tensor: AsTensor, lookup: SymbolLookup) -> Any:
    if type(entry) is int or entry is None or entry is Ellipsis:
        return entry
    if isinstance(entry, slice):
        return _convert_slice(lookup, entry.start, entry.stop, entry.step)
    if isinstance(entry, dict) and "slice" in entry:
        if len(entry) > 1 or not isinstance(entry["slice"], list) or len(entry["slice"]) != 3:
            raise InvalidArgumentError(f'{show(entry)} is not a slice; write {{"slice": [start, stop, step]}}')
        return _convert_slice(lookup, *entry["slice"])
    if isinstance(entry, str) and entry == "...":
        return Ellipsis
    if isinstance(entry, np.integer | int) and not isinstance(entry, bool):
        return as_scalar(entry)
    if type(entry) is not str and (size := as_size(entry, lookup)) is not None:
        return size
    is_empty = isinstance(entry, list | tuple | range) and not entry
    return as_tensor(np.empty(0, np.int64) if is_empty else entry)


def _convert_slice_bound(bound: Any, lookup: SymbolLookup) -> Any:
    if type(bound) is not int and (size := as_size(bound, lookup)) is not None:
        bound = size
    # No dim is as long as 2^60, so clamping a bound does not change the slice.
    return bound if isinstance(bound, SymInt) else max(min(operator.index(bound), 2**60), -(2**60))


def _convert_slice(lookup: SymbolLookup, *bounds: Any) -> slice:
    try:
        start, stop, step = [None if bound is None else _convert_slice_bound(bound, lookup) for bound in bounds]
    except TypeError:
        raise DTypeError("a slice's start, stop and step must be integers, or null") from None
    if step is not None and operator.index(step) == 0:
        raise InvalidArgumentError("a slice's step cannot be 0")
    return slice(start, stop, step)
