"""The symbols of a request. In a run the inputs' shapes bind them; for an explanation they stay open."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, TensordError, prefix_error, show
from tensord.spec.layouts import Layout
from tensord.spec.ops.parameters import as_size, no_symbols
from tensord.spec.program import AbstractInput, Ref
from tensord.spec.sizes import MAX_RANK, Shape, Size, new_shape, require
from tensord.spec.symbolic.values import symbol, validate_symbol_name
from tensord.spec.tensor import Tensor
from tensord_service.api.codecs.inputs import Inputs

_DESCRIPTION = ("dtype", "shape", "strides", "storage_offset", "masked")


def about_input(error: TensordError, name: str) -> TensordError:
    return prefix_error(error, f"input {show(name)}").with_fields(input=name)


class BoundSymbols:
    """A symbol takes its value from the first input that has it alone as a size. All other sizes are then checked."""

    def __init__(self, resident: Callable[[str], Tensor]) -> None:
        self.names: dict[str, Size] = {}
        self.inputs, self._resident = Inputs(), resident
        self.consulted: dict[str, tuple[DType, Shape]] = {}  # the refs whose types the reading has depended on
        self._declared: dict[str, list[Any]] = {}
        self._flat: set[str] = set()

    def meaning(self, name: str) -> Size:
        return self.names[name] if name in self.names else no_symbols(name)

    def describe(self, name: str, entry: dict[str, Any]) -> None:
        """For an input without data."""
        raise InvalidArgumentError(
            "a tensor needs the field data; only an explanation and a saved program take one without"
        )

    def declare(self, name: str, dtype: Any, shape: Any, *, may_be_flat: bool = False) -> None:
        """What an entry says of an input that has been added."""
        if dtype is not None and dtypes.from_name(dtype) != (own := self._source(name).dtype):
            raise InvalidArgumentError(f"its dtype is {NAMES[own]}, not {dtype}")
        if shape is not None:
            self._declared[name] = _sizes("shape", shape)
            if may_be_flat and len(self._source(name).shape) == 1 != len(shape):
                self._flat.add(name)

    def finish(self) -> None:
        """After the last input."""
        if self._declared:
            self._visit(self._bind)
            self._visit(self._check)

    def _visit(self, visit: Callable[[str, list[Any], Shape], None]) -> None:
        for name in sorted(self._declared, key=self._flat.__contains__):
            try:
                visit(name, self._declared[name], self._source(name).shape)
            except TensordError as error:
                raise about_input(error, name) from None

    def _source(self, name: str) -> Any:
        source = self.inputs.sources[name]
        if not isinstance(source, Ref):
            return source
        found = self._resident(source.name)
        self.consulted[source.name] = found.dtype, found.shape
        return found

    def _bind(self, name: str, declared: list[Any], actual: Shape) -> None:
        unknown = [(dim, size) for dim, size in enumerate(declared) if _is_name(size) and size not in self.names]
        if name not in self._flat:
            for dim, size in unknown if len(declared) == len(actual) else ():
                self.names.setdefault(validate_symbol_name(size), actual[dim])
        elif unknown:
            [(dim, size), *others] = unknown
            known = 0 if others else math.prod(_evaluated(declared[:dim] + declared[dim + 1 :], self.meaning))
            if not known:
                raise InvalidArgumentError(f"flat data does not tell the sizes of shape {show(declared)}; nest it")
            self.names[validate_symbol_name(size)] = actual[0] // known

    def _check(self, name: str, declared: list[Any], actual: Shape) -> None:
        is_flat = name in self._flat
        shape = _evaluated(declared, self.meaning) if is_flat or len(declared) == len(actual) else None
        if shape is None or ((math.prod(shape),) if is_flat else shape) != actual:
            here = "" if shape in (None, tuple(declared)) else f", here {shape},"
            source = self.inputs.sources.get(name)
            whose = f"the tensor {show(source.name)}" if type(source) is Ref else "its data"
            raise InvalidArgumentError(f"shape {show(declared)}{here} disagrees with {whose}, which has shape {actual}")
        if is_flat:
            self.inputs.sources[name] = missing.rearrange(lambda x: np.reshape(x, new_shape(shape)), self._source(name))


class CallSymbols(BoundSymbols):
    """For a call of a saved program: its inputs without data have these types."""

    def __init__(self, resident: Callable[[str], Tensor], types: Mapping[str, tuple[DType, Shape]]) -> None:
        super().__init__(resident)
        self._types = types

    def describe(self, name: str, entry: dict[str, Any]) -> None:
        dtype, shape = self._types[name]
        self.inputs.sources[name] = AbstractInput(Layout.contiguous(shape), dtype, False)
        self.declare(name, "float64" if entry.get("dtype") is None else entry["dtype"], entry["shape"])


class FreeSymbols(BoundSymbols):
    """An input whose shape has a symbol is explained for every size, whatever data it has."""

    def meaning(self, name: str) -> Size:
        if name not in self.names:
            self.names[name] = symbol(name)
        return self.names[name]

    def describe(self, name: str, entry: dict[str, Any]) -> None:
        if unknown := entry.keys() - _DESCRIPTION:
            fields = ", ".join(_DESCRIPTION)
            raise InvalidArgumentError(f"a tensor without data has the fields {fields}, and no {show(min(unknown))}")
        if entry.get("shape") is None:
            raise InvalidArgumentError("a tensor needs the field data, or else shape")
        if type(is_masked := entry.get("masked", False)) is not bool:
            raise InvalidArgumentError(f"masked is {show(is_masked)}, but should be true or false")
        layout = Layout.contiguous(new_shape(_evaluated(_sizes("shape", entry["shape"]), self.meaning)))
        if entry.get("strides") is not None:
            layout = layout._replace(strides=_evaluated(_sizes("strides", entry["strides"]), self.meaning))
            if len(layout.strides) != len(layout.shape):
                raise InvalidArgumentError(f"it has {len(layout.shape)} sizes, and {len(layout.strides)} strides")
        [offset] = _evaluated(_sizes("storage_offset", [entry.get("storage_offset") or 0]), self.meaning)
        require(offset >= 0, lambda: f"storage_offset is {offset}; use 0 or more")
        dtype: DType = dtypes.from_name("float64" if entry.get("dtype") is None else entry["dtype"])
        self.inputs.sources[name] = AbstractInput(layout._replace(offset=offset), dtype, is_masked)

    def finish(self) -> None:
        self._visit(self._open)

    def _open(self, name: str, declared: list[Any], actual: Shape) -> None:
        if str not in map(type, declared) or (name not in self._flat and len(declared) != len(actual)):
            return self._check(name, declared, actual)
        source, shape = self.inputs.sources[name], new_shape(_evaluated(declared, self.meaning))
        described = AbstractInput(Layout.contiguous(shape), self._source(name).dtype, missing.is_masked(source))
        self.inputs.sources[name] = source._replace(shape=shape) if isinstance(source, Ref) else described
        return None


def _is_name(size: Any) -> bool:
    return type(size) is str and size.isidentifier()


def _sizes(field: str, given: Any) -> list[Any]:
    is_listed = type(given) is list and len(given) <= MAX_RANK
    if not is_listed or not all(type(size) is str or (type(size) is int and abs(size) < 2**63) for size in given):
        raise MalformedDataError(f"{field} {show(given)} is not a list of up to {MAX_RANK} integers or expressions")
    return [size.strip() if type(size) is str else size for size in given]


def _evaluated(sizes: list[Any], meaning: Callable[[str], Size]) -> Shape:
    return tuple([size if type(size) is int else as_size(size, meaning) for size in sizes])  # type: ignore[misc]
