"""How an op is defined: a typed, documented function, with a rule for its results and an example request."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensord.spec.dtypes import native
from tensord.spec.errors import InvalidArgumentError, TensordError, prefix_error, show
from tensord.spec.evaluation import OPS, Arguments, bind, evaluator
from tensord.spec.ops.parameters import AsTensor, ParameterType, SymbolLookup, as_scalar, no_symbols
from tensord.spec.ops.tags import Tag
from tensord.spec.promotion import SCALAR_DTYPES, promote_with_numpy_scalar, promote_with_scalar
from tensord.spec.sizes import check_limits
from tensord.spec.tensor import Tensor, TensorType

__all__ = [
    "MATRIX",
    "SQUARE",
    "VECTOR",
    "Arguments",
    "Op",
    "Rule",
    "Tag",
    "composite",
    "op_of",
    "primitive",
]

F = TypeVar("F", bound=Callable[..., Any])
Rule: TypeAlias = Callable[..., Sequence[TensorType]]

# For the examples.
VECTOR = [3.0, 1.0, 2.0, 1.0]
MATRIX = [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]
SQUARE = [[2.0, 1.0], [1.0, 3.0]]

_PREFIXES = {"linalg": "linalg.", "fft": "fft.", "random": "random."}  # of the names of a module's ops
_SYNONYMS = {"dim": "axis", "axis": "dim", "index": "key"}


class Op:
    """A composite has no rule of its own: its body, run on tensors with no values, is one.

    To single out one op, compare its function: `op.function is indexing.getitem`. For a kind of op, read `tags`.
    """

    def __init__(
        self, definition: Callable[..., Any], rule: Rule | None, tags: Sequence[Tag], example: Arguments
    ) -> None:
        self.tags = frozenset(tags)
        self.family = definition.__module__.rpartition(".")[2]
        self.name = _PREFIXES.get(self.family, "") + definition.__name__
        self.doc = inspect.getdoc(definition) or ""
        self.example = example
        self.is_composite = rule is None
        self.rule: Rule = rule or self._derive
        self.signature = inspect.signature(definition)
        self.parameters = parameters = self.signature.parameters
        self.defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self._definition = definition
        self._positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._variadic = next((name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL), None)
        self._keywords = [name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY]
        self.parameter_types = {
            name: _kind(Sequence[Tensor] if name == self._variadic else p.annotation) for name, p in parameters.items()
        }
        # The parameters that may hold a tensor, or several.
        self.tensor_parameters = tuple(name for name, kind in self.parameter_types.items() if kind.holds_tensors)
        self.pointwise_operands = self.tensor_parameters if Tag.POINTWISE in self.tags else ()
        # The parameters whose dtype takes part in promotion even if they are scalars, each with the one that it meets.
        self._promoted = {name: other for name, other in (("x1", "x2"), ("x2", "x1")) if name in self.tensor_parameters}
        if self.tensor_parameters == ("fill_value",):
            self._promoted["fill_value"] = ""
        self._needs_a_tensor = bool(self.tensor_parameters) and "device" not in parameters

        returns = self.signature.return_annotation
        self.returns_list = typing.get_origin(returns) is tuple
        options = () if self.returns_list else typing.get_args(returns) or (returns,)
        self._tuples = {len(option._fields): option for option in options if option is not Tensor}
        self.outputs = self.output_names(1 if Tensor in options else min(self._tuples, default=0))
        self.function = self._wrap()

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Callable[[str], "Op"], tuple[str]]:
        return _named, (self.name,)

    @property
    def plain_signature(self) -> str:
        """Without annotations."""
        bare = [parameter.replace(annotation=parameter.empty) for parameter in self.parameters.values()]
        return f"{self.name}{self.signature.replace(parameters=bare, return_annotation=self.signature.empty)}"

    def output_names(self, count: int) -> tuple[str, ...]:
        if self.returns_list:
            return tuple(f"out{position}" for position in range(count))
        return self._tuples[count]._fields if count > 1 else ("out",)

    def complete(self, given: Arguments) -> dict[str, Any]:
        """Every argument under its defined name, with the defaults filled in."""
        if given.keys() <= self.parameter_types.keys():
            arguments = {**self.defaults, **given}
        else:
            arguments = {**self.defaults, **{self._own_name(name, given): value for name, value in given.items()}}
        if len(arguments) < len(self.parameter_types):
            missing = next(name for name in self.parameters if name not in arguments)
            raise InvalidArgumentError(f"{self.name}: the argument {missing} is missing")
        return arguments

    def convert(self, arguments: Arguments, as_tensor: AsTensor, meaning: SymbolLookup = no_symbols) -> dict[str, Any]:
        """Check a caller's complete arguments against the annotations, and give them as rules and kernels take them."""
        converted, defaults = {}, self.defaults
        try:
            for name, kind in self.parameter_types.items():
                value = arguments[name]
                is_ready = type(value) in kind.ready or (name in defaults and value is defaults[name])
                converted[name] = value if is_ready else kind.convert(name, value, as_tensor, meaning)
            for name in self._promoted:
                if isinstance(arguments[name], np.generic) and self.parameter_types[name].python_types:
                    converted[name] = self.typed_scalar(name, arguments[name], converted, as_tensor)
            first = self.tensor_parameters[0] if self._needs_a_tensor else ""
            starts_with_a_scalar = first and type(converted[first]) in SCALAR_DTYPES
            if starts_with_a_scalar and all(type(converted[name]) in SCALAR_DTYPES for name in self.tensor_parameters):
                converted[first] = as_tensor(converted[first])  # so that the op has a device
        except TensordError as error:
            raise prefix_error(error, self.name) from None
        return converted

    def typed_scalar(self, name: str, scalar: np.generic, arguments: Arguments, as_tensor: AsTensor) -> Any:
        """A NumPy scalar as an argument: a 0-d tensor if its dtype decides the result's, and else a Python number."""
        number = as_scalar(scalar)
        if name not in self._promoted or arguments.get("dtype") is not None:
            return number
        partner: Any = arguments.get(self._promoted[name])
        if not hasattr(partner, "dtype") or isinstance(partner, np.generic):
            return as_tensor(np.asarray(scalar))
        if type(number) is int and Tag.EXACT_COMPARISON in self.tags:
            return number
        dtype = native(partner.dtype)
        common = promote_with_numpy_scalar(dtype, scalar)
        return (
            number
            if common == promote_with_scalar(dtype, type(number))
            else as_tensor(np.asarray(scalar).astype(common))
        )

    def operands(self, arguments: Arguments, kind: type = Tensor) -> list[Any]:
        """The tensors among the arguments, or whatever `kind` stands for them."""
        found: list[Any] = []
        for name in self.tensor_parameters:
            value = arguments[name]
            if isinstance(value, kind):
                found.append(value)
            elif type(value) is tuple:
                found += [item for item in value if isinstance(item, kind)]
        return found

    def replace(self, arguments: Arguments, replacement: Callable[[Any], Any], kind: type = Tensor) -> dict[str, Any]:
        """The arguments, with each of their `operands` replaced."""
        replaced = dict(arguments)
        for name in self.tensor_parameters:
            value = replaced[name]
            if isinstance(value, kind):
                replaced[name] = replacement(value)
            elif type(value) is tuple:
                replaced[name] = tuple([replacement(item) if isinstance(item, kind) else item for item in value])
        return replaced

    def bind(self, arguments: Arguments) -> Sequence[Any]:
        """Run the op with all its arguments. From inside a mode, this passes it on to the modes below."""
        return bind(self, arguments)

    def infer(self, arguments: Arguments) -> Sequence[TensorType]:
        """Check the arguments, and give each result's shape and dtype."""
        try:
            return self.rule(**arguments)
        except TensordError as error:
            raise prefix_error(error, self.name) from None

    def decompose(self, arguments: Arguments) -> Sequence[Any]:
        """Run a composite's body."""
        positional = [arguments[name] for name in self._positional]
        rest = arguments[self._variadic] if self._variadic else ()
        results = self._definition(*positional, *rest, **{name: arguments[name] for name in self._keywords})
        return results if isinstance(results, tuple) else (results,)

    def _derive(self, **arguments: Any) -> Sequence[TensorType]:
        token = evaluator.set(_by_rule)
        try:
            results = self.decompose(self.replace(arguments, lambda x: TensorType(x.shape, x.dtype)))
        finally:
            evaluator.reset(token)
        return results

    def _own_name(self, name: str, given: Arguments) -> str:
        if name in self.parameters:
            return name
        synonym = _SYNONYMS.get(name, name)
        if synonym not in self.parameters:
            takes = ", ".join(self.parameters)
            raise InvalidArgumentError(f"{self.name}: there is no argument {show(name)}; it takes {takes}")
        if synonym in given:
            raise InvalidArgumentError(f"{self.name}: {synonym} and {name} mean the same; give one of them")
        return synonym

    def _wrap(self) -> Callable[..., Any]:
        positional, variadic = self._positional, self._variadic

        @functools.wraps(self._definition)
        def function(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(positional, args, strict=False))
            if variadic:
                given[variadic] = args[len(positional) :]
            elif len(args) > len(positional):
                raise TypeError(f"{self.name}: too many positional arguments; it takes {', '.join(positional)}")
            if kwargs and not given.keys().isdisjoint(kwargs):
                raise TypeError(f"{self.name}: the argument {min(given.keys() & kwargs)} is given twice")
            results = bind(self, self.complete(given | kwargs if kwargs else given))
            if self.returns_list:
                return tuple(results)
            return results[0] if len(results) == 1 else self._tuples[len(results)](*results)

        function.op = self  # type: ignore[attr-defined]
        return function


_kind = functools.cache(ParameterType)


def _by_rule(op: Op, arguments: Arguments) -> Sequence[TensorType]:
    results = op.rule(**arguments)
    for result in results:  # no caller sees these, so none has checked them
        check_limits(result.shape)
    return results


def _named(name: str) -> Op:
    op: Op = OPS[name]
    return op


def op_of(function: Callable[..., Any]) -> Op:
    op: Op = function.op  # type: ignore[attr-defined]
    return op


def primitive(rule: Rule, /, *tags: Tag, **example: Any) -> Callable[[F], F]:
    """Define an op that kernels compute. The function needs no body."""
    return _defining(rule, tags, example)


def composite(*tags: Tag, **example: Any) -> Callable[[F], F]:
    """Define an op whose body is written in other ops."""
    return _defining(None, tags, example)


def _defining(rule: Rule | None, tags: Sequence[Tag], example: Arguments) -> Callable[..., Any]:
    return lambda definition: Op(definition, rule, tags, example).function
