"""How an op is defined, and `bind`, which every call of one passes."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar

from tensord.spec.dtypes import DType
from tensord.spec.errors import InvalidArgumentError, naming, show
from tensord.spec.sizes import Shape

P = ParamSpec("P")
R = TypeVar("R")


class Tensor(Protocol):
    """All that a definition may know of a tensor."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType


Arguments: TypeAlias = Mapping[str, Any]
Rule: TypeAlias = Callable[..., Sequence[TensorType]]
Evaluator: TypeAlias = Callable[["Op", Arguments], Sequence[Any]]

evaluator: ContextVar[Evaluator] = ContextVar("evaluator")

_SYNONYMS = {"dim": "axis", "axis": "dim"}


def bind(op: "Op", arguments: Arguments) -> Sequence[Any]:
    """Hand an op, with all its arguments, to the current evaluator. The results come in the order of `op.outputs`."""
    return evaluator.get()(op, arguments)


class Op:
    """An op: a function's signature and docstring, a rule for its results' types, and an example request."""

    def __init__(self, function: Callable[..., Any], rule: Rule, example: Arguments, *, is_composite: bool) -> None:
        self.__doc__, self.__wrapped__ = function.__doc__, function
        self.name = function.__name__
        self.doc = inspect.getdoc(function) or ""
        self.example = example
        self.composite = function if is_composite else None
        self.signature = inspect.signature(function)
        self.parameters = self.signature.parameters
        self.tensors = tuple(name for name, p in self.parameters.items() if p.annotation is Tensor)
        self._rule = rule
        self._defaults = {name: p.default for name, p in self.parameters.items() if p.default is not p.empty}
        self._positional = [name for name, p in self.parameters.items() if p.kind is not p.KEYWORD_ONLY]
        self._returns = self.signature.return_annotation
        self.outputs: tuple[str, ...] = ("out",) if self._returns is Tensor else self._returns._fields

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def complete(self, given: Arguments) -> dict[str, Any]:
        """Every argument under its defined name, with the defaults filled in."""
        arguments = dict(self._defaults)
        for name, value in given.items():
            if name not in self.parameters:
                synonym = _SYNONYMS.get(name, name)
                if synonym not in self.parameters:
                    takes = ", ".join(self.parameters)
                    raise InvalidArgumentError(f"{self.name}: there is no argument {show(name)}; it takes {takes}")
                if synonym in given:
                    raise InvalidArgumentError(f"{self.name}: {synonym} and {name} mean the same; give one of them")
                name = synonym
            arguments[name] = value
        if len(arguments) < len(self.parameters):
            missing = next(name for name in self.parameters if name not in arguments)
            raise InvalidArgumentError(f"{self.name}: the argument {missing} is missing")
        return arguments

    def infer(self, arguments: Arguments) -> Sequence[TensorType]:
        """Check the arguments, and give each result's shape and dtype."""
        with naming(self.name):
            return self._rule(**arguments)


class OpFunction(Op, Generic[P, R]):
    """An op that is called as the function that defined it."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if len(args) > len(self._positional) or not kwargs.keys().isdisjoint(self._positional[: len(args)]):
            raise TypeError(f"{self.name}: too many positional arguments")
        results = bind(self, self.complete(dict(zip(self._positional, args, strict=False), **kwargs)))
        return typing.cast(R, results[0] if self._returns is Tensor else self._returns(*results))


def primitive(rule: Rule, example: Arguments) -> Callable[[Callable[P, R]], OpFunction[P, R]]:
    """Define an op that kernels compute. The function needs no body."""
    return lambda function: OpFunction(function, rule, example, is_composite=False)


def composite(rule: Rule, example: Arguments) -> Callable[[Callable[P, R]], OpFunction[P, R]]:
    """Define an op whose body is written in other ops."""
    return lambda function: OpFunction(function, rule, example, is_composite=True)
