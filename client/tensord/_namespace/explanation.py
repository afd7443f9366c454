"""`td.placeholder` and `td.explain`, which describe what a program will do before there is any data."""

import copy
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensord._arrays.conversion import cast_input
from tensord._client.service import resolve_device
from tensord._display.blocks import Heading
from tensord._display.explanations import explanation_blocks
from tensord._display.markup import to_html
from tensord._lazy.graph import Value
from tensord._lazy.placeholders import Placeholder
from tensord._lazy.tensor import RemoteTensor, check_same_service
from tensord._lazy.tracing import TracedProgram
from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, Array, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError, error_prefix, format_count, show
from tensord.spec.ops.parameters import ParameterType
from tensord.spec.sizes import Size, as_tuple, new_shape
from tensord.spec.symbolic.parser import evaluate
from tensord.spec.symbolic.values import symbol, validate_symbol_name
from tensord.spec.tensor import Tensor

_SIZES = ParameterType(Size | Sequence[Size])
_FIELDS = ("values", "guards", "symbols", "steps", "peak_bytes", "resident_bytes")
_NON_EXPRESSION_FIELDS = ("dtype", "device")


def placeholder(
    name: str,
    shape: int | str | Sequence[int | str],
    dtype: DType | None = None,
    *,
    device: str | None = None,
    strides: Sequence[int | str] | None = None,
    masked: bool = False,
) -> Tensor:
    """Create a tensor without data, for `explain` or a saved program. Its dtype is float64 by default.

    A size may be a number, a symbol's name, or an expression such as `"2*N"`.
    """
    with error_prefix("placeholder"):
        sizes = new_shape(_SIZES.convert("shape", shape, str, symbol))
        value = Placeholder(sizes, dtypes.float64 if dtype is None else dtypes.as_dtype(dtype), resolve_device(device))
        value.name, value.is_abstract = validate_symbol_name(name), True
        value.entry = {
            "dtype": NAMES[value.dtype],
            "shape": _sizes_to_json(sizes),
            "device": value.device,
            "masked": bool(masked),
        }
        if strides is not None:
            value.entry["strides"] = _sizes_to_json(as_tuple(_SIZES.convert("strides", strides, str, symbol)))
    value.device.session.has_abstract_values = True
    return RemoteTensor(value, is_array=True)


def _sizes_to_json(sizes: Sequence[Size]) -> list[int | str]:
    return [size if type(size) is int else str(size) for size in sizes]


@dataclass(frozen=True)
class Explanation:
    """The reply of `POST /v1/explain`. A string in place of a number or a bool is an expression over the symbols."""

    values: dict[str, dict[str, Any]]
    guards: list[str]
    symbols: dict[str, dict[str, Any]]
    steps: list[dict[str, Any]]
    peak_bytes: int | str
    resident_bytes: int | str
    ir: str | None
    _results: dict[str, Value] = field(repr=False, compare=False)

    @classmethod
    def _from_json(cls, reply: Mapping[str, Any], results: dict[str, Value]) -> "Explanation":
        return cls(**{name: reply[name] for name in _FIELDS}, ir=reply.get("ir"), _results=results)

    @property
    def _reply(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS} | ({} if self.ir is None else {"ir": self.ir})

    @property
    def _symbol_names(self) -> list[str]:
        keys = "shape", "strides", "storage_offset"
        texts = [self.guards, *[[value[key] for key in keys] for value in self.values.values()]]
        return sorted(set(re.findall(r"\b[A-Za-z_]\w*", str(texts))) - {"min", "max", "and", "or"})

    def at(self, /, **sizes: int) -> "Explanation":
        """Return the explanation with numbers substituted for these symbols.

        A symbol that depends on data is set to its upper bound, unless it is given.
        """
        bindings: dict[str, Any] = {name: operator.index(size) for name, size in sizes.items()}

        def look_up(name: str) -> Any:
            return bindings[name] if name in bindings else symbol(name)

        def substitute(item: Any) -> Any:
            if type(item) is not str:
                return list(map(substitute, item)) if type(item) is list else item
            result = evaluate(item, look_up, max_length=math.inf)
            return result if isinstance(result, int) else str(result)

        with error_prefix("at"):
            for name, size in bindings.items():
                if name not in self._symbol_names:
                    raise InvalidArgumentError(
                        f"there is no symbol {show(name)}; it has {', '.join(self._symbol_names) or 'none'}"
                    )
                if size < 0:
                    raise InvalidArgumentError(f"{name} is {size}, and a size is 0 or more")
            for name, entry in self.symbols.items():
                if type(bound := substitute(entry["max"])) is int:
                    bindings.setdefault(name, bound)

            guards = [(guard, substitute(guard)) for guard in self.guards]
            for guard, holds in guards:
                if holds is False:
                    raise InvalidArgumentError(f"the explanation holds only where {guard}")
            values = {
                name: {key: item if key in _NON_EXPRESSION_FIELDS else substitute(item) for key, item in value.items()}
                for name, value in self.values.items()
            }
            return replace(
                self,
                values=values,
                guards=[holds for _, holds in guards if holds is not True],
                symbols={
                    name: {**entry, "max": substitute(entry["max"])}
                    for name, entry in self.symbols.items()
                    if name not in bindings
                },
                steps=copy.deepcopy(self.steps),
                peak_bytes=substitute(self.peak_bytes),
                resident_bytes=substitute(self.resident_bytes),
            )

    def run(self, /, **arrays: Any) -> dict[str, Array]:
        """Run the program with an array for each placeholder, in one request. Their shapes bind the symbols."""
        results = list(self._results.values())
        traced = TracedProgram(results)
        with error_prefix("run"):
            if arrays.keys() != traced.placeholders.keys():
                names = ", ".join(traced.placeholders) or "none"
                raise InvalidArgumentError(f"it takes an array for each placeholder, by name: {names}")
            inputs = {}
            for name, array in arrays.items():
                with error_prefix(name):
                    inputs[name] = cast_input(array, traced.placeholders[name].dtype, "its placeholder")

        operands = [x for node in traced.steps for x in node.operands]
        constants = [x for x in operands if not (x.is_abstract or x.lease or x.is_client_only)]
        if constants:  # Keep them on the service, so that they are computed and uploaded only once.
            traced.session.run(constants)
            traced = TracedProgram(results)
        with traced.annotate_errors():
            outputs = traced.run(inputs)
        return {name: outputs[value.name] for name, value in self._results.items()}

    def __str__(self) -> str:
        def format_type(name: str) -> str:
            return f"{self.values[name]['dtype']}[{', '.join(map(str, self.values[name]['shape']))}]"

        lines = [f"{step['op']}: {', '.join(map(format_type, step['out']))}" for step in self.steps]
        return "\n".join([*lines, *[f"if {guard}" for guard in self.guards], f"peak bytes: {self.peak_bytes}"])

    def _repr_html_(self) -> str:
        blocks = explanation_blocks(self._reply, {name: value.name for name, value in self._results.items()})
        return to_html([Heading("Explanation", format_count(len(self.steps), "step")), *blocks])


def explain(*tensors: Tensor, **named: Tensor) -> Explanation:
    """Describe the steps that lead to these tensors. Nothing runs, and no data is sent.

    A keyword argument is named by its keyword. A positional one is named `out`, or `out0`, `out1` and so on.
    """
    with error_prefix("explain"):
        positional = {f"out{n}" if tensors[1:] else "out": x for n, x in enumerate(tensors)}
        if not (positional or named) or positional.keys() & named.keys():
            raise InvalidArgumentError("it takes one tensor or more, each with a different name")
        results: dict[str, Value] = {}
        for name, x in (positional | named).items():
            if not isinstance(x, RemoteTensor):
                raise DTypeError(f"it takes tensors, not a {type(x).__name__}; call a function on placeholders first")
            results[name] = x._current_value()
            check_same_service(next(iter(results.values())).device, x.device)
        traced = TracedProgram(list(results.values()))
        for name in results.keys() & traced.placeholders.keys():
            if results[name] is not traced.placeholders[name]:
                raise InvalidArgumentError(f"{name} is the name of a placeholder, and of another tensor")

    reply = traced.explain()
    values = reply["values"] | {name: reply["values"][value.name] for name, value in results.items()}
    return Explanation._from_json({**reply, "values": values}, results)
