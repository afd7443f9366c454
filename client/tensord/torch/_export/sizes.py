"""Translate the symbolic sizes of an exported graph, and the conditions on them, into tensord's."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils._sympy import functions

from tensord.spec import dtypes
from tensord.spec.errors import InvalidArgumentError, MissingKernelError
from tensord.spec.ops import creation, elementwise
from tensord.spec.symbolic.parser import evaluate
from tensord.spec.symbolic.values import SymBool, branch_decider, sym_max, sym_min, symbol, validate_symbol_name
from tensord.spec.tensor import Tensor


def _chained(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    sympy.Add: _chained(operator.add), sympy.Mul: _chained(operator.mul), sympy.Pow: operator.pow,
}  # fmt: skip
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    **_ARITHMETIC,
    functions.PowByNatural: operator.pow, functions.FloorDiv: operator.floordiv, functions.CleanDiv: operator.floordiv,
    sympy.Mod: operator.mod, functions.Mod: operator.mod, functions.PythonMod: operator.mod,
    sympy.Min: sym_min, functions.Min: sym_min, sympy.Max: sym_max, functions.Max: sym_max, sympy.Abs: abs,
    sympy.Eq: operator.eq, sympy.Ne: operator.ne, sympy.Lt: operator.lt, sympy.Le: operator.le,
    sympy.Gt: operator.gt, sympy.Ge: operator.ge, sympy.And: _chained(operator.and_), sympy.Or: _chained(operator.or_),
    sympy.Not: lambda holds: ~holds if type(holds) is SymBool else not holds,
}  # fmt: skip
_ON_FLOATS: dict[Any, Callable[..., Any]] = {
    **_ARITHMETIC,
    functions.ToFloat: operator.pos, functions.FloatPow: operator.pow,
    functions.IntTrueDiv: operator.truediv, functions.FloatTrueDiv: operator.truediv,
    functions.OpaqueUnaryFn_sqrt: elementwise.sqrt, functions.OpaqueUnaryFn_log2: elementwise.log2,
}  # fmt: skip
# Each divides a numerator by a positive denominator.
_ROUNDINGS: dict[Any, Callable[[Any, Any], Any]] = {
    functions.FloorToInt: operator.floordiv,
    functions.CeilToInt: lambda a, b: -(-a // b),
    functions.TruncToInt: lambda a, b: sym_max(a, 0) // b - sym_max(-a, 0) // b,
}
_MAX_EXACT_DENOMINATOR = 1 << 10  # A size times a float such as 0.75 is not rounded.


def expression_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else sympy.sympify(size)


class Sizes:
    """The symbols of an exported program, whose inputs have these fake tensors.

    A symbol has the name of its `Dim`, or else that of the first dim that has it, such as `x_0`.
    """

    def __init__(self, exported: ExportedProgram, inputs: Mapping[str, torch.Tensor]) -> None:
        dims = {
            f"{name[:56]}_{dim}": size
            for name, x in inputs.items()
            for dim, size in enumerate(x.shape)
            if expression_of(size).free_symbols
        }
        self._ranges = exported.range_constraints
        self._environment: Any = next((size.node.shape_env for size in dims.values()), None)
        self.values: dict[sympy.Symbol, Any] = {}  # For each of PyTorch's symbols, its value in ours.
        self._solved: dict[Any, Any] = {}  # The derived dims that have a symbol of their own.
        self._examples: dict[str, int] = {}  # The value of each of our symbols in the example.
        self._conditions: list[Any] = []

        for name, size in dims.items():
            if (root := expression_of(size)).is_Symbol and root not in self.values:
                self.values[root] = self._new_symbol(self._declared_name(root) or name, size)
        for name, size in dims.items():
            if expression_of(size).free_symbols - self.values.keys():
                self._solve(expression_of(size), self._new_symbol(name, size))

    def _declared_name(self, root: sympy.Symbol) -> str | None:
        names = self._environment.source_name_to_debug_name
        sources = self._environment.var_to_sources.get(root, ())
        return next((names[source.name] for source in sources if source.name in names), None)

    def _new_symbol(self, name: str, size: torch.SymInt) -> Any:
        try:
            validate_symbol_name(name)
        except InvalidArgumentError:
            name = "size"
        while name in self._examples:
            name += "_"
        self._examples[name] = int(size.node.hint)
        return symbol(name)

    def _solve(self, derived: Any, size: Any) -> None:
        """Find the root of a dim such as `2*n + 1`. A call can give a value only to a symbol that is a whole size."""
        [root, *others] = derived.free_symbols
        offset, term = derived.as_coeff_Add()
        factor, rest = term.as_coeff_Mul()
        if others or rest != root:
            raise _unsupported(derived)
        self._solved[derived] = size
        self.values[root] = (size - int(offset)) // int(factor)
        self._conditions.append((size - int(offset)) % int(factor) == 0)

    def size(self, expression: Any) -> Any:
        """Return an integer or a condition as a number, a `SymInt` or a `SymBool`."""
        if expression in self._solved:
            return self._solved[expression]
        if expression in (sympy.true, sympy.false) or expression.is_Integer:
            return int(expression) if expression.is_Integer else bool(expression)
        if expression in self.values:
            return self.values[expression]
        if type(expression) in _ROUNDINGS:
            numerator, denominator = _as_fraction(expression.args[0])
            return _ROUNDINGS[type(expression)](self.size(numerator), self.size(denominator))
        if type(expression) not in _ON_SIZES:
            raise _unsupported(expression)
        return _ON_SIZES[type(expression)](*map(self.size, expression.args))

    def floating(self, expression: Any, device: str) -> Tensor:
        """Return a float that depends on sizes as a 0-d tensor, since a program's expressions have only integers."""
        if not expression.free_symbols:
            return creation.full((), float(expression), device=device)
        if type(expression) not in _ON_FLOATS:
            return creation.full((), self.size(expression), dtype=dtypes.float64, device=device)
        result: Tensor = _ON_FLOATS[type(expression)](*[self.floating(part, device) for part in expression.args])
        return result

    def require(self, condition: Any) -> None:
        self._conditions.append(self.size(condition))

    @contextlib.contextmanager
    def deciding_branches(self) -> Iterator[None]:
        """Let a lowering branch on a size. It takes the example's branch, which becomes a guard."""

        def decide(condition: SymBool) -> bool:
            holds = bool(evaluate(str(condition), self._examples.__getitem__))
            self._conditions.append(condition if holds else ~condition)
            return holds

        token = branch_decider.set(decide)
        try:
            yield
        finally:
            branch_decider.reset(token)

    def may_be_one(self) -> list[sympy.Symbol]:
        """Return the symbols that only PyTorch's assumption of sizes above 1 keeps from being 1."""
        return [root for root in self.values if self._bounds(root)[0] < 2]

    def _bounds(self, root: sympy.Symbol) -> tuple[int, int | None]:
        traced = self._environment.var_to_range[root]
        declared = self._ranges.get(root, traced)
        lower, upper = max(traced.lower, declared.lower), min(traced.upper, declared.upper)
        if lower <= 2 and not (declared.lower == 2 and self._declared_name(root)):
            lower = 1
        return int(lower), int(upper) if upper.is_Integer else None

    def guards(self) -> list[str]:
        """Return every condition that the graph relies on."""
        conditions = list(self._conditions)
        for root, value in self.values.items():
            lower, upper = self._bounds(root)
            conditions += [value >= lower, upper is None or value <= upper]
        if self._environment is not None:
            conditions += [self.size(self._environment.replace(guard.expr)) for guard in self._environment.guards]
        return list(dict.fromkeys([str(condition) for condition in conditions if condition is not True]))


def _as_fraction(expression: Any) -> tuple[Any, Any]:
    """Write a float as a quotient of integers, where rounding it gives the same result."""
    exact = expression.replace(functions.ToFloat, lambda x: x)
    for division in (functions.IntTrueDiv, functions.FloatTrueDiv):
        if type(exact) is division:
            exact = exact.args[0] / exact.args[1]
    fractions = {number: sympy.Rational(number) for number in exact.atoms(sympy.Float)}
    numerator, denominator = sympy.fraction(sympy.together(exact.xreplace(fractions)))
    if not denominator.is_positive or any(number.q > _MAX_EXACT_DENOMINATOR for number in fractions.values()):
        raise _unsupported(expression)
    return numerator, denominator


def _unsupported(expression: Any) -> MissingKernelError:
    return MissingKernelError(
        f"a saved program cannot compute the size {expression}; compute it with integers, or make its dims static"
    )
