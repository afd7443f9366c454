"""`bind`, which every call of an op passes. It leads to the SDK's recorder, or to the service's dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

Arguments: TypeAlias = Mapping[str, Any]
Evaluator: TypeAlias = Callable[[Any, Arguments], Sequence[Any]]

OPS: dict[str, Any] = {}  # `tensord.spec.ops` fills it; a tensor's methods find their ops here
evaluator: ContextVar[Evaluator] = ContextVar("evaluator")
_outermost: Evaluator


def set_default_evaluator(default: Evaluator) -> None:
    """The evaluator of every thread and task that has set none."""
    global _outermost
    _outermost = default


def bind(op: Any, arguments: Arguments) -> Sequence[Any]:
    """Hand an op, with all its arguments, to the current evaluator."""
    return evaluator.get(_outermost)(op, arguments)
