"""`bind`, through which every call of an op passes to the current evaluator.

In the client the evaluator records the op, and in the service it is the dispatcher. Ops are typed as `Any` here,
because both `Op` and `Tensor` import this module.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

Arguments: TypeAlias = Mapping[str, Any]
Evaluator: TypeAlias = Callable[[Any, Arguments], Sequence[Any]]

OPS: dict[str, Any] = {}  # The methods of `Tensor` look ops up here. Other code imports it from `tensord.spec.ops`.
evaluator: ContextVar[Evaluator] = ContextVar("evaluator")
_default_evaluator: Evaluator


def set_default_evaluator(default: Evaluator) -> None:
    """Set the evaluator for every thread and asyncio task that has not set one."""
    global _default_evaluator
    _default_evaluator = default


def current_evaluator() -> Evaluator:
    return evaluator.get(_default_evaluator)


def bind(op: Any, arguments: Arguments) -> Sequence[Any]:
    """Pass an op and its complete arguments to the current evaluator, and return the results."""
    return evaluator.get(_default_evaluator)(op, arguments)
