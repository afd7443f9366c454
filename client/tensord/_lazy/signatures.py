"""Memoized shape inference. Calls that differ only in their operands' values share one checked `Signature`."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensord._http.calls import to_json
from tensord._lazy.scopes import Scope
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.symbolic.values import SymInt, symbol, symbols_in_use
from tensord.spec.tensor import Tensor, TensorType

# The markers for a value's name and for a literal in a step's JSON. JSON never holds a raw control character.
NAME, LITERAL = "\0", "\1"

_MAX_SIGNATURES = 4096
_MAX_KEY_ITEMS = 128
# A value of these types can be its own cache key, because it equals no value of another type in a key.
_PLAIN_KEY_TYPES = frozenset({int, str, type(None), type(Ellipsis)})

Literals: TypeAlias = tuple[int | float, ...]  # The Python numbers that a pointwise op takes as operands.

_signatures: dict[tuple[Hashable, ...], "Signature"] = {}


class Signature:
    """An op with its non-tensor arguments, and the shapes and dtypes of its operands and results. It holds no data."""

    __slots__ = ("_text", "arguments", "is_symbolic", "op", "results")

    def __init__(self, op: Op, arguments: Arguments, scope: Scope | None) -> None:
        self.op = op
        self.results = op.infer(arguments if scope is None else scope.apply_autocast(op, arguments))
        self.arguments = op.replace(arguments, lambda x: TensorType(x.shape, x.dtype))
        if "device" in arguments:  # A `Device` would keep its session alive.
            self.arguments["device"] = str(arguments["device"])
        self.is_symbolic = has_symbolic_size(tuple(self.arguments.values()))
        self._text = ""

    def text(self) -> str:
        """Return the step as JSON, with a marker in place of each operand, literal and result."""
        if self._text:
            return self._text
        op, fields = self.op, []
        for name in op.parameter_types:
            value = self.arguments[name]
            if type(value) in (int, float) and name in op.pointwise_operands:
                fields.append(f'"{name}":{LITERAL}')
            elif name not in op.defaults or value is not op.defaults[name]:
                fields.append(f'"{name}":{_json_of(value)}')
        self._text = f'{{"op":"{op.name}","args":{{{",".join(fields)}}},"out":{_json_of(tuple(self.results))}}}'
        return self._text


def has_symbolic_size(argument: Any) -> bool:
    """Return whether a non-tensor argument, or a tuple of them, holds a symbolic size."""
    if not symbols_in_use():
        return False
    if type(argument) is slice:
        argument = argument.start, argument.stop
    return any(map(has_symbolic_size, argument)) if isinstance(argument, tuple) else type(argument) is SymInt


def _json_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return f'"{NAME}"'
    if type(value) is tuple:
        return f"[{','.join(map(_json_of, value))}]"
    return str(value) if type(value) is int else to_json(value)


def resolve(
    op: Op, arguments: Arguments, device: str, scope: Scope | None, as_tensor: Callable[[Any, Any], Any] | None = None
) -> tuple[Signature, list[Any], Literals]:
    """Split a call into its signature, its tensors and its literals.

    Pass `as_tensor`, which puts an operand on the device, if the arguments come from a caller and may need conversion.
    Signatures are cached only under converted arguments, so a call that hits the cache needs none.
    """
    key: list[Hashable] = [op, scope.precisions if scope else ()]
    operands: list[Any] = []
    literals: Literals = ()
    for name in op.parameter_types:
        value = arguments[name]
        value_type = type(value)
        if isinstance(value, Tensor) and value.device is device:  # The common case of `_key_of`, inlined.
            key += value.shape, value.dtype
            operands.append(value)
        elif value_type is float and name in op.pointwise_operands:
            key.append(float)
            literals += (value,)
        elif value_type is int and name in op.pointwise_operands:  # Only the dtypes that can hold it matter.
            key.append((int, value < 0, max(value, ~value).bit_length()))
            literals += (value,)
        elif value_type is tuple or (value_type is list and len(value) <= _MAX_KEY_ITEMS):
            key.append((tuple, len(value)))
            for item in value:
                key.append(_key_of(item, device, operands))
        else:
            key.append(_key_of(value, device, operands))

    if (signature := _signatures.get(tuple(key))) is None:
        if as_tensor is not None:
            return resolve(op, op.convert(arguments, partial(as_tensor, device), symbol), device, scope)
        signature = Signature(op, arguments, scope)
        if len(_signatures) >= _MAX_SIGNATURES:
            _signatures.clear()
        if len(key) <= _MAX_KEY_ITEMS and object not in map(type, key):
            _signatures[tuple(key)] = signature
    return signature, operands, literals


def _key_of(value: Any, device: str, operands: list[Any]) -> Hashable:
    """Return the cache key of one argument, and append it to `operands` if it is a tensor.

    The key distinguishes values that Python treats as equal, such as 1, 1.0 and True, or 0.0 and -0.0.
    """
    value_type = type(value)
    if isinstance(value, Tensor):
        operands.append(value)
        if value.device is device:
            return value.shape, value.dtype
    elif value_type is slice:
        start, stop, step = value.start, value.stop, value.step
        if type(start) in _PLAIN_KEY_TYPES and type(stop) in _PLAIN_KEY_TYPES and type(step) in _PLAIN_KEY_TYPES:
            return slice, start, stop, step
    elif value_type in _PLAIN_KEY_TYPES or isinstance(value, np.dtype):
        return value  # type: ignore[no-any-return]
    elif value_type in (bool, float, complex):
        return value_type.__name__, repr(value)
    elif isinstance(value, str):
        return str(value)
    return object()  # It matches no other key, so the call is converted and checked every time.
