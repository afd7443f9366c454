"""Guards: the conditions on symbols under which an answer holds."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tensord.spec.errors import InvalidArgumentError
from tensord.spec.symbolic.values import SymBool, algebra, is_symbolic, size_hint, wrapped

_current: ContextVar["Guards | None"] = ContextVar("guards", default=None)


class Guards:
    """What they say of one symbol alone simplifies an answer: if `T <= 1024`, then `min(T, 1024)` is `T`."""

    def __init__(self) -> None:
        self._conditions: dict[Any, None] = {}
        self._alone: dict[Any, Any] = {}  # by variable

    @contextmanager
    def collecting(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def add(self, condition: SymBool) -> None:
        a, whole = algebra(), condition.expression
        for part in whole.args if type(whole) is a.Every else [whole]:
            if type(part) is not a.Within or type(variable := part.args[0]) is not a.Variable:
                self._conditions[part] = None
            elif (both := a.every([before := self._alone.get(variable, a.TRUE), part])) is a.FALSE:
                raise InvalidArgumentError(f"it needs {a.text(part)}, and the program so far {a.text(before)}")
            else:
                self._alone[variable] = both

    def simplified(self, value: Any) -> Any:
        """For after the last guard."""
        return _narrowed(value, self._ranges) if is_symbolic(value) and self._ranges else value

    def to_strings(self) -> list[str]:
        found = [self.simplified(SymBool(condition)) for condition in self._conditions]
        if any(condition is False for condition in found):
            needs = " and ".join(
                [f"({SymBool(condition)})" for condition in (*self._alone.values(), *self._conditions)]
            )
            raise InvalidArgumentError(f"no sizes meet all that the program needs: {needs[:1000]}")
        conditions = (*map(SymBool, self._alone.values()), *found)
        return list({str(condition): None for condition in conditions if condition is not True})

    @functools.cached_property
    def _ranges(self) -> dict[Any, tuple[int, float]]:
        spans = {variable: algebra().spans_of(condition) for variable, condition in self._alone.items()}
        return {variable: (max(own[0][0], 0), own[-1][1]) for variable, own in spans.items()}


def _narrowed(value: Any, ranges: dict[Any, tuple[int, float]]) -> Any:
    a = algebra()
    replacements = [
        (variable, a.number(span[0]) if span[0] == span[1] else a.variable(a.text(variable), *span))
        for variable in a.variables(value.expression)
        if (span := ranges.get(variable))
    ]
    try:
        return wrapped(a.substituted(value.expression, frozenset(replacements))) if replacements else value
    except ZeroDivisionError:  # another guard then fails
        return value


def guard(condition: SymBool) -> None:
    """The SDK collects none: the service finds them again."""
    if (guards := _current.get()) is not None:
        guards.add(condition)


def decide(condition: Any) -> bool:
    """For a branch that cannot be avoided: take the side of large sizes, and guard it."""
    if type(condition) is not SymBool:
        return bool(condition)
    guard(condition if (holds := bool(size_hint(condition))) else ~condition)
    return holds


def is_larger_stride(stride: Any, other: Any) -> bool:
    """`decide`, with no guard against small sizes: at 0 and 1, which are those that matter, strides mean nothing."""
    if is_symbolic(difference := stride - other):
        a = algebra()
        found = wrapped(a.rebuilt(difference.expression, lambda atom: a.variable(a.text(atom), 1 << 20))) > 0
        if type(found) is bool:
            return found
    return decide(difference > 0)
