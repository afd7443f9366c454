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

NAME, LITERAL = "\0", "\1"  # the blanks in a step's text; JSON itself never holds a raw control character

_MAX_SIGNATURES = 4096
_MAX_KEY_ITEMS = 128
_EXACT = frozenset({int, str, type(None), type(Ellipsis)})  # the types whose values equal none of another type here

Literals: TypeAlias = tuple[int | float, ...]  # the Python numbers that a pointwise op takes as operands

_signatures: dict[tuple[Hashable, ...], "Signature"] = {}


class Signature:
    """An op with its settings, and the shapes and dtypes of its operands and results. It holds no tensor's data."""

    __slots__ = ("_text", "arguments", "is_symbolic", "op", "results")

    def __init__(self, op: Op, arguments: Arguments, scope: Scope | None) -> None:
        self.op = op
        self.results = op.infer(arguments if scope is None else scope.retyped(op, arguments))
        self.arguments = op.replace(arguments, lambda x: TensorType(x.shape, x.dtype))
        if "device" in arguments:  # a `Device` would keep its session alive
            self.arguments["device"] = str(arguments["device"])
        self.is_symbolic = has_symbolic_size(tuple(self.arguments.values()))
        self._text = ""

    def text(self) -> str:
        """The step as JSON, with a blank for each operand, each literal, and each result."""
        if self._text:
            return self._text
        op, fields = self.op, []
        for name in op.parameter_types:
            value = self.arguments[name]
            if type(value) in (int, float) and name in op.pointwise_operands:
                fields.append(f'"{name}":{LITERAL}')
            elif name not in op.defaults or value is not op.defaults[name]:
                fields.append(f'"{name}":{_text_of(value)}')
        self._text = f'{{"op":"{op.name}","args":{{{",".join(fields)}}},"out":{_text_of(tuple(self.results))}}}'
        return self._text


def has_symbolic_size(setting: Any) -> bool:
    """Whether a setting, or a tuple of them, holds a symbolic size."""
    if not symbols_in_use():
        return False
    if type(setting) is slice:
        setting = setting.start, setting.stop
    return any(map(has_symbolic_size, setting)) if isinstance(setting, tuple) else type(setting) is SymInt


def _text_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return f'"{NAME}"'
    if type(value) is tuple:
        return f"[{','.join(map(_text_of, value))}]"
    return str(value) if type(value) is int else to_json(value)


def resolve(
    op: Op, arguments: Arguments, device: str, scope: Scope | None, as_tensor: Callable[[Any, Any], Any] | None = None
) -> tuple[Signature, list[Any], Literals]:
    """Split a call into its signature, its tensors, and its literals.

    A caller's arguments come with `as_tensor`, which puts an operand on the device. Signatures are stored only under
    converted arguments, so a call that finds one needs no conversion.
    """
    key: list[Hashable] = [op, scope.precisions if scope else ()]
    operands: list[Any] = []
    literals: Literals = ()
    for name in op.parameter_types:
        value = arguments[name]
        kind = type(value)
        if isinstance(value, Tensor) and value.device is device:  # the commonest case of `_key_of`, without a call
            key += value.shape, value.dtype
            operands.append(value)
        elif kind is float and name in op.pointwise_operands:
            key.append(float)
            literals += (value,)
        elif kind is int and name in op.pointwise_operands:  # a rule asks only which dtypes hold it
            key.append((int, value < 0, max(value, ~value).bit_length()))
            literals += (value,)
        elif kind is tuple or (kind is list and len(value) <= _MAX_KEY_ITEMS):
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
    """Tell apart what Python takes to be equal, such as 1, 1.0 and True, or 0.0 and -0.0. Tensors go to `operands`."""
    kind = type(value)
    if isinstance(value, Tensor):
        operands.append(value)
        if value.device is device:
            return value.shape, value.dtype
    elif kind is slice:
        start, stop, step = value.start, value.stop, value.step
        if type(start) in _EXACT and type(stop) in _EXACT and type(step) in _EXACT:
            return slice, start, stop, step
    elif kind in _EXACT or isinstance(value, np.dtype):
        return value  # type: ignore[no-any-return]
    elif kind in (bool, float, complex):
        return kind.__name__, repr(value)
    elif isinstance(value, str):
        return str(value)
    return object()  # it equals nothing, so the call is converted and checked each time
