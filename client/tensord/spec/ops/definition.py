"""`Op`, and the decorators `primitive` and `composite` that define one.

An op is a typed, documented function. It has a shape rule, which checks the arguments and returns the shape and dtype
of each result, and an example request.
"""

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

__all__ = ["MATRIX", "SQUARE", "VECTOR", "Arguments", "Op", "Rule", "Tag", "composite", "op_of", "primitive"]

F = TypeVar("F", bound=Callable[..., Any])
Rule: TypeAlias = Callable[..., Sequence[TensorType]]

# Inputs that the ops' example requests share.
VECTOR = [3.0, 1.0, 2.0, 1.0]
MATRIX = [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]
SQUARE = [[2.0, 1.0], [1.0, 3.0]]

_PREFIXES = {"linalg": "linalg.", "fft": "fft.", "random": "random."}  # by family, what the names of its ops start with
_SYNONYMS = {"dim": "axis", "axis": "dim", "index": "key"}


class Op:
    """The definition of an op: its name, signature, tags, shape rule and example, and the `function` that users call.

    A composite needs no shape rule, because its body is run on tensors that have no values.

    To test for one op, compare its function: `op.function is indexing.getitem`. To test for a kind of op, read `tags`.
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
        self.rule: Rule = rule or self._infer_from_body
        self.signature = inspect.signature(definition)
        self.parameters = parameters = self.signature.parameters
        self.defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self._definition = definition
        self._positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._variadic = next((name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL), None)
        self._keywords = [name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY]
        self.parameter_types = {
            name: _parameter_type(Sequence[Tensor] if name == self._variadic else p.annotation)
            for name, p in parameters.items()
        }
        # The parameters that may hold a tensor, or several.
        self.tensor_parameters = tuple(name for name in parameters if self.parameter_types[name].holds_tensors)
        self.pointwise_operands = self.tensor_parameters if Tag.POINTWISE in self.tags else ()
        # The parameters whose dtype counts in promotion even for a NumPy scalar, each with the other operand's name.
        self._promotion_partners = {
            name: other for name, other in (("x1", "x2"), ("x2", "x1")) if name in self.tensor_parameters
        }
        if self.tensor_parameters == ("fill_value",):
            self._promotion_partners["fill_value"] = ""
        self._needs_a_tensor = bool(self.tensor_parameters) and "device" not in parameters

        returns = self.signature.return_annotation
        self.returns_list = typing.get_origin(returns) is tuple
        options = () if self.returns_list else typing.get_args(returns) or (returns,)
        self._result_classes = {len(option._fields): option for option in options if option is not Tensor}
        self.outputs = self.output_names(1 if Tensor in options else min(self._result_classes, default=0))
        self.function = self._make_function()

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Callable[[str], "Op"], tuple[str]]:
        return _unpickle_op, (self.name,)

    @property
    def plain_signature(self) -> str:
        """The op's name and signature as text, without annotations."""
        bare = [parameter.replace(annotation=parameter.empty) for parameter in self.parameters.values()]
        return f"{self.name}{self.signature.replace(parameters=bare, return_annotation=self.signature.empty)}"

    def output_names(self, count: int) -> tuple[str, ...]:
        """Return the default names of the results, for a call that has `count` of them."""
        if self.returns_list:
            return tuple(f"out{position}" for position in range(count))
        return self._result_classes[count]._fields if count > 1 else ("out",)

    def complete(self, passed: Arguments) -> dict[str, Any]:
        """Return the arguments with the defaults filled in, and with a synonym such as `dim` for `axis` resolved."""
        if passed.keys() <= self.parameter_types.keys():
            arguments = {**self.defaults, **passed}
        else:
            arguments = self.defaults | {self._parameter_name(name, passed): value for name, value in passed.items()}
        if len(arguments) < len(self.parameter_types):
            missing = next(name for name in self.parameters if name not in arguments)
            raise InvalidArgumentError(f"{self.name}: the argument {missing} is missing")
        return arguments

    def convert(self, arguments: Arguments, as_tensor: AsTensor, lookup: SymbolLookup = no_symbols) -> dict[str, Any]:
        """Check complete arguments against the annotations, and convert them to what shape rules and kernels take."""
        converted, defaults = {}, self.defaults
        try:
            for name, parameter_type in self.parameter_types.items():
                value = arguments[name]
                if type(value) in parameter_type.unchecked_types or (name in defaults and value is defaults[name]):
                    converted[name] = value
                else:
                    converted[name] = parameter_type.convert(name, value, as_tensor, lookup)
            for name in self._promotion_partners:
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
        """Convert a NumPy scalar to a 0-d tensor if its dtype affects the result's, or else to a Python number."""
        number = as_scalar(scalar)
        if name not in self._promotion_partners or arguments.get("dtype") is not None:
            return number
        partner: Any = arguments.get(self._promotion_partners[name])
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
        """Return the tensors among the arguments. `kind` is the type that represents one, such as `str` in a step."""
        tensors: list[Any] = []
        for name in self.tensor_parameters:
            value = arguments[name]
            if isinstance(value, kind):
                tensors.append(value)
            elif type(value) is tuple:
                tensors += [item for item in value if isinstance(item, kind)]
        return tensors

    def replace(self, arguments: Arguments, replacement: Callable[[Any], Any], kind: type = Tensor) -> dict[str, Any]:
        """Return a copy of the arguments with `replacement(x)` in place of each `x` in `operands`."""
        replaced = dict(arguments)
        for name in self.tensor_parameters:
            value = replaced[name]
            if isinstance(value, kind):
                replaced[name] = replacement(value)
            elif type(value) is tuple:
                replaced[name] = tuple([replacement(item) if isinstance(item, kind) else item for item in value])
        return replaced

    def bind(self, arguments: Arguments) -> Sequence[Any]:
        """Run the op with its complete arguments. Inside a mode, this passes the op on to the modes below."""
        return bind(self, arguments)

    def infer(self, arguments: Arguments) -> Sequence[TensorType]:
        """Run the shape rule, which checks the arguments and returns each result's shape and dtype."""
        try:
            return self.rule(**arguments)
        except TensordError as error:
            raise prefix_error(error, self.name) from None

    def decompose(self, arguments: Arguments) -> Sequence[Any]:
        """Run a composite's body, and return its results as a sequence."""
        positional = [arguments[name] for name in self._positional]
        rest = arguments[self._variadic] if self._variadic else ()
        results = self._definition(*positional, *rest, **{name: arguments[name] for name in self._keywords})
        return results if isinstance(results, tuple) else (results,)

    def _infer_from_body(self, **arguments: Any) -> Sequence[TensorType]:
        token = evaluator.set(_evaluate_shape_rule)
        try:
            results = self.decompose(self.replace(arguments, lambda x: TensorType(x.shape, x.dtype)))
        finally:
            evaluator.reset(token)
        return results

    def _parameter_name(self, name: str, passed: Arguments) -> str:
        if name in self.parameters:
            return name
        synonym = _SYNONYMS.get(name, name)
        if synonym not in self.parameters:
            takes = ", ".join(self.parameters)
            raise InvalidArgumentError(f"{self.name}: there is no argument {show(name)}; it takes {takes}")
        if synonym in passed:
            raise InvalidArgumentError(f"{self.name}: {synonym} and {name} mean the same; give one of them")
        return synonym

    def _make_function(self) -> Callable[..., Any]:
        """Return the function that users call. It has the definition's signature, and calls `bind`."""
        positional, variadic = self._positional, self._variadic

        @functools.wraps(self._definition)
        def function(*args: Any, **kwargs: Any) -> Any:
            passed = dict(zip(positional, args, strict=False))
            if variadic:
                passed[variadic] = args[len(positional) :]
            elif len(args) > len(positional):
                raise TypeError(f"{self.name}: too many positional arguments; it takes {', '.join(positional)}")
            if kwargs and not passed.keys().isdisjoint(kwargs):
                raise TypeError(f"{self.name}: the argument {min(passed.keys() & kwargs)} is given twice")
            results = bind(self, self.complete(passed | kwargs if kwargs else passed))
            if self.returns_list:
                return tuple(results)
            return results[0] if len(results) == 1 else self._result_classes[len(results)](*results)

        function.op = self  # type: ignore[attr-defined]
        return function


_parameter_type = functools.cache(ParameterType)


def _evaluate_shape_rule(op: Op, arguments: Arguments) -> Sequence[TensorType]:
    results = op.rule(**arguments)
    for result in results:  # These are intermediate results, which nothing else checks.
        check_limits(result.shape)
    return results


def _unpickle_op(name: str) -> Op:
    op: Op = OPS[name]
    return op


def op_of(function: Callable[..., Any]) -> Op:
    """Return the `Op` behind a function that `primitive` or `composite` returned."""
    op: Op = function.op  # type: ignore[attr-defined]
    return op


def primitive(rule: Rule, /, *tags: Tag, **example: Any) -> Callable[[F], F]:
    """Define an op that kernels compute. `rule` is its shape rule, and the keywords are an example request.

    The decorated function needs only a signature and a docstring.
    """
    return _decorator(rule, tags, example)


def composite(*tags: Tag, **example: Any) -> Callable[[F], F]:
    """Define an op whose body calls other ops. The keywords are an example request."""
    return _decorator(None, tags, example)


def _decorator(rule: Rule | None, tags: Sequence[Tag], example: Arguments) -> Callable[..., Any]:
    return lambda definition: Op(definition, rule, tags, example).function
