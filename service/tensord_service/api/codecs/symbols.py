"""Give a meaning to the symbols in a request's shapes, such as `N` in `["N", 3]`.

When a program is run, the shapes of its inputs bind them to numbers. When it is explained, they stay symbolic.
"""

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
from tensord_service.api.codecs.fields import checked_bool
from tensord_service.api.codecs.inputs import Inputs

_DESCRIPTION_FIELDS = ("dtype", "shape", "strides", "storage_offset", "masked")


def blame_input(error: TensordError, name: str) -> TensordError:
    """Name an input in an error's message and in its `input` field."""
    return prefix_error(error, f"input {show(name)}").with_fields(input=name)


class BoundSymbols:
    """The symbols of a program that is run.

    A symbol takes its value from the first input that has it alone as a size. All other sizes are then checked.
    `find_ref` looks up the tensor of a ref.
    """

    def __init__(self, find_ref: Callable[[str], Tensor]) -> None:
        self.names: dict[str, Size] = {}
        self.inputs, self._find_ref = Inputs(), find_ref
        self.consulted: dict[str, tuple[DType, Shape]] = {}  # the refs whose types were needed to read the program
        self._declared: dict[str, list[Any]] = {}  # the shape that each input's entry states
        self._flat: set[str] = set()  # the inputs whose data is one flat list, to be reshaped

    def resolve(self, name: str) -> Size:
        return self.names[name] if name in self.names else no_symbols(name)

    def describe(self, name: str, entry: dict[str, Any]) -> None:
        """Add an input that has no data."""
        raise InvalidArgumentError(
            "a tensor needs the field data; only an explanation and a saved program take one without"
        )

    def declare(self, name: str, dtype: Any, shape: Any, *, may_be_flat: bool = False) -> None:
        """Check the dtype that an added input's entry states, and record its shape for `finish`."""
        if dtype is not None and dtypes.from_name(dtype) != (actual := self._source(name).dtype):
            raise InvalidArgumentError(f"its dtype is {NAMES[actual]}, not {dtype}")
        if shape is not None:
            self._declared[name] = _read_sizes("shape", shape)
            if may_be_flat and len(self._source(name).shape) == 1 != len(shape):
                self._flat.add(name)

    def finish(self) -> None:
        """Bind the symbols and check the declared shapes. Call this after the last input."""
        if self._declared:
            self._visit(self._bind)
            self._visit(self._check)

    def blame(self, error: TensordError, name: str) -> TensordError:
        """Return the error to raise for a fault in this input."""
        return blame_input(error, name)

    def _visit(self, visit: Callable[[str, list[Any], Shape], None]) -> None:
        """Call a function with each input's name, declared shape and actual shape. Flat inputs come last."""
        for name in sorted(self._declared, key=self._flat.__contains__):
            try:
                visit(name, self._declared[name], self._source(name).shape)
            except TensordError as error:
                raise self.blame(error, name) from None

    def _source(self, name: str) -> Any:
        """Return something that has an input's dtype and shape."""
        source = self.inputs.sources[name]
        if not isinstance(source, Ref):
            return source
        tensor = self._find_ref(source.name)
        self.consulted[source.name] = tensor.dtype, tensor.shape
        return tensor

    def _bind(self, name: str, declared: list[Any], actual: Shape) -> None:
        unknown = [(dim, size) for dim, size in enumerate(declared) if _is_name(size) and size not in self.names]
        if name not in self._flat:
            if len(declared) == len(actual):
                for dim, size in unknown:
                    self.names.setdefault(validate_symbol_name(size), actual[dim])
        elif unknown:
            [(dim, size), *others] = unknown
            known = 0 if others else math.prod(_evaluate(declared[:dim] + declared[dim + 1 :], self.resolve))
            if not known:
                raise InvalidArgumentError(f"flat data does not tell the sizes of shape {show(declared)}; nest it")
            self.names[validate_symbol_name(size)] = actual[0] // known

    def _check(self, name: str, declared: list[Any], actual: Shape) -> None:
        """Raise an error unless an input has its declared shape, and reshape it if it is flat."""
        is_flat = name in self._flat
        shape = _evaluate(declared, self.resolve) if is_flat or len(declared) == len(actual) else None
        if shape is None or ((math.prod(shape),) if is_flat else shape) != actual:
            evaluated = "" if shape in (None, tuple(declared)) else f", here {shape},"
            source = self.inputs.sources.get(name)
            subject = f"the tensor {show(source.name)}" if type(source) is Ref else "its data"
            raise InvalidArgumentError(
                f"shape {show(declared)}{evaluated} disagrees with {subject}, which has shape {actual}"
            )
        if is_flat:
            self.inputs.sources[name] = missing.rearrange(lambda x: np.reshape(x, new_shape(shape)), self._source(name))


class CallSymbols(BoundSymbols):
    """The symbols of a saved program that is called. `types` has the dtype and shape of each of the call's inputs."""

    def __init__(self, find_ref: Callable[[str], Tensor], types: Mapping[str, tuple[DType, Shape]]) -> None:
        super().__init__(find_ref)
        self._types = types

    def blame(self, error: TensordError, name: str) -> TensordError:
        """Speak of a named tensor by its own name, since the caller does not supply that input."""
        if isinstance(self.inputs.sources.get(name), Ref):
            return error.with_fields(input=name)
        return super().blame(error, name)

    def declare(self, name: str, dtype: Any, shape: Any, *, may_be_flat: bool = False) -> None:
        if isinstance(source := self.inputs.sources[name], Ref):
            _require_unchanged(source.name, self._source(name), dtype, shape)
        super().declare(name, dtype, shape, may_be_flat=may_be_flat)

    def describe(self, name: str, entry: dict[str, Any]) -> None:
        dtype, shape = self._types[name]
        self.inputs.sources[name] = AbstractInput(Layout.contiguous(shape), dtype, False)
        self.declare(name, "float64" if entry.get("dtype") is None else entry["dtype"], entry["shape"])


class FreeSymbols(BoundSymbols):
    """The symbols of a program that is explained. They stay symbolic, even in the shape of an input that has data."""

    def resolve(self, name: str) -> Size:
        if name not in self.names:
            self.names[name] = symbol(name)
        return self.names[name]

    def describe(self, name: str, entry: dict[str, Any]) -> None:
        if unknown := entry.keys() - _DESCRIPTION_FIELDS:
            fields = ", ".join(_DESCRIPTION_FIELDS)
            raise InvalidArgumentError(f"a tensor without data has the fields {fields}, and no {show(min(unknown))}")
        if entry.get("shape") is None:
            raise InvalidArgumentError("a tensor needs the field data, or else shape")
        is_masked = checked_bool("masked", entry.get("masked", False))

        layout = Layout.contiguous(new_shape(_evaluate(_read_sizes("shape", entry["shape"]), self.resolve)))
        if entry.get("strides") is not None:
            layout = layout._replace(strides=_evaluate(_read_sizes("strides", entry["strides"]), self.resolve))
            if len(layout.strides) != len(layout.shape):
                raise InvalidArgumentError(f"it has {len(layout.shape)} sizes, and {len(layout.strides)} strides")
        [offset] = _evaluate(_read_sizes("storage_offset", [entry.get("storage_offset") or 0]), self.resolve)
        require(offset >= 0, lambda: f"storage_offset is {offset}; use 0 or more")
        dtype: DType = dtypes.from_name("float64" if entry.get("dtype") is None else entry["dtype"])
        self.inputs.sources[name] = AbstractInput(layout._replace(offset=offset), dtype, is_masked)

    def finish(self) -> None:
        self._visit(self._make_symbolic)

    def _make_symbolic(self, name: str, declared: list[Any], actual: Shape) -> None:
        """Replace the shape of an input by its declared one, if that has a symbol."""
        if str not in map(type, declared) or (name not in self._flat and len(declared) != len(actual)):
            return self._check(name, declared, actual)
        source, shape = self.inputs.sources[name], new_shape(_evaluate(declared, self.resolve))
        abstract = AbstractInput(Layout.contiguous(shape), self._source(name).dtype, missing.is_masked(source))
        self.inputs.sources[name] = source._replace(shape=shape) if isinstance(source, Ref) else abstract
        return None


def _require_unchanged(name: str, tensor: Tensor, dtype: Any, shape: Any) -> None:
    """Raise an error unless a named tensor has the dtype and the fixed sizes that a saved program declares for it."""
    changed = f"the tensor {show(name)} has changed since the program was saved"
    if dtype is not None and dtypes.from_name(dtype) != tensor.dtype:
        raise InvalidArgumentError(
            f"{changed}: it was {dtype}, and is now {NAMES[tensor.dtype]}; save the program again"
        )
    if shape is None:
        return

    sizes = zip(shape, tensor.shape, strict=False)
    if len(shape) != len(tensor.shape) or any(type(size) is int and size != actual for size, actual in sizes):
        raise InvalidArgumentError(
            f"{changed}: it had shape {tuple(shape)}, and now has {tensor.shape}; "
            "save the program again, or pass the tensor as an input whose length is symbolic"
        )


def _is_name(size: Any) -> bool:
    return type(size) is str and size.isidentifier()


def _read_sizes(field: str, value: Any) -> list[Any]:
    is_list = type(value) is list and len(value) <= MAX_RANK
    if not is_list or not all(type(size) is str or (type(size) is int and abs(size) < 2**63) for size in value):
        raise MalformedDataError(f"{field} {show(value)} is not a list of up to {MAX_RANK} integers or expressions")
    return [size.strip() if type(size) is str else size for size in value]


def _evaluate(sizes: list[Any], resolve: Callable[[str], Size]) -> Shape:
    return tuple([size if type(size) is int else as_size(size, resolve) for size in sizes])  # type: ignore[misc]
