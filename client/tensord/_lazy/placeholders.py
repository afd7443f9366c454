"""Abstract values, which have no data: placeholders, and whatever depends on one or on a symbolic size.

They are recorded for `td.explain`, saved programs and `torch.compile`, and the session never sends them.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from tensord._lazy.graph import Node, Value
from tensord._lazy.signatures import has_symbolic_size
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops.data_dependent import resolve_shapes
from tensord.spec.symbolic.values import symbol
from tensord.spec.tensor import DependsOnData

_symbol_numbers = itertools.count()


class Placeholder(Value):
    """An input of a program that has no data yet. `entry` is its description in the program's `inputs`."""

    __slots__ = ("entry",)
    entry: dict[str, Any]


def is_abstract_view(base: Value, chain: tuple[Any, ...]) -> bool:
    """Return whether this view of the base has no data."""
    return base.is_abstract or has_symbolic_size(chain)


def mark_abstract(node: Node, results: Sequence[Value]) -> None:
    """Mark a step's results as abstract. The step will not run, so each data-dependent size gets a new symbol."""

    def new_symbol(*_: object) -> Any:
        node.symbols = (*node.symbols, f"u{next(_symbol_numbers)}")
        return symbol(node.symbols[-1])

    types = node.signature.results
    if types and type(types[0]) is DependsOnData:
        types = resolve_shapes(node.signature.op, node.signature.arguments, types, new_symbol)
    for value, result_type in zip(results, types, strict=True):
        value.is_abstract, value.shape = True, result_type.shape


def require_data(base: Value, chain: tuple[Any, ...] = ()) -> None:
    if is_abstract_view(base, chain):
        raise InvalidArgumentError(
            "this tensor depends on a placeholder or a symbolic size, so it has no values; pass it to td.explain"
        )
