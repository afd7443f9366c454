"""Guards: the conditions on symbols that shape inference has assumed, and under which its results hold."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tensord.spec.errors import InvalidArgumentError
from tensord.spec.symbolic.values import SymBool, algebra, from_sympy, is_symbolic, size_hint

_current: ContextVar["Guards | None"] = ContextVar("guards", default=None)


class Guards:
    """A collection of guards. Those on a single symbol simplify results: given `T <= 1024`, `min(T, 1024)` is `T`."""

    def __init__(self) -> None:
        self._by_variable: dict[Any, Any] = {}  # for each symbol, the guards on it alone, as one condition
        self._conditions: dict[Any, None] = {}  # all other guards, as an ordered set

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Add the guards that are recorded inside the block to this collection."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def add(self, condition: SymBool) -> None:
        a, expression = algebra(), condition.expression
        for part in expression.args if type(expression) is a.AllOf else [expression]:
            if type(part) is not a.InIntervals or type(variable := part.args[0]) is not a.Variable:
                self._conditions[part] = None
                continue
            earlier = self._by_variable.get(variable, a.TRUE)
            if (combined := a.all_of([earlier, part])) is a.FALSE:
                raise InvalidArgumentError(
                    f"it needs {a.to_text(part)}, but the program already needs {a.to_text(earlier)}"
                )
            self._by_variable[variable] = combined

    def simplified(self, value: Any) -> Any:
        """Simplify a size or a condition with the ranges of its symbols. Call this only after the last `add`."""
        return _apply_ranges(value, self._ranges) if is_symbolic(value) and self._ranges else value

    def to_strings(self) -> list[str]:
        """Return the guards as simplified Python expressions, or raise an error if they contradict each other."""
        simplified = [self.simplified(SymBool(condition)) for condition in self._conditions]
        if any(condition is False for condition in simplified):
            needs = " and ".join(
                [f"({SymBool(condition)})" for condition in (*self._by_variable.values(), *self._conditions)]
            )
            raise InvalidArgumentError(f"no sizes satisfy all of the program's guards: {needs[:1000]}")
        conditions = (*map(SymBool, self._by_variable.values()), *simplified)
        return list({str(condition): None for condition in conditions if condition is not True})

    @functools.cached_property
    def _ranges(self) -> dict[Any, tuple[int, float]]:
        """The smallest and the largest value that the guards allow for each symbol."""
        intervals = {variable: algebra().intervals_of(condition) for variable, condition in self._by_variable.items()}
        return {variable: (max(allowed[0][0], 0), allowed[-1][1]) for variable, allowed in intervals.items()}


def _apply_ranges(value: Any, ranges: dict[Any, tuple[int, float]]) -> Any:
    a = algebra()
    replacements = [
        (variable, a.number(interval[0]) if interval[0] == interval[1] else a.variable(a.to_text(variable), *interval))
        for variable in a.variables(value.expression)
        if (interval := ranges.get(variable))
    ]
    try:
        return from_sympy(a.substitute(value.expression, frozenset(replacements))) if replacements else value
    except ZeroDivisionError:  # The guard against dividing by 0 reports this.
        return value


def guard(condition: SymBool) -> None:
    """Record a guard, if guards are being collected. The SDK collects none, because the service derives them again."""
    if (guards := _current.get()) is not None:
        guards.add(condition)


def decide(condition: Any) -> bool:
    """Choose a branch as if every symbol were large, and record that choice as a guard."""
    if type(condition) is not SymBool:
        return bool(condition)
    guard(condition if (holds := bool(size_hint(condition))) else ~condition)
    return holds


def is_larger_stride(stride: Any, other: Any) -> bool:
    """Return whether `stride > other`, like `decide`, but with no guard if that is settled for all large sizes.

    The comparison can then differ only where a size is 0 or 1, and the strides of such dims do not matter.
    """
    if is_symbolic(difference := stride - other):
        a = algebra()
        is_larger = (
            from_sympy(a.replace_atoms(difference.expression, lambda atom: a.variable(a.to_text(atom), 1 << 20))) > 0
        )
        if type(is_larger) is bool:
            return is_larger
    return decide(difference > 0)
