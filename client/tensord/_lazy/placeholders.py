"""Values without data: placeholders, and all that comes of them or of a symbol. They are recorded, and never sent."""

import itertools
from collections.abc import Sequence
from typing import Any

from tensord._lazy.graph import Node, Value
from tensord._lazy.signatures import has_symbolic_size
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops.data_dependent import resolve_shapes
from tensord.spec.symbolic.values import symbol
from tensord.spec.tensor import DependsOnData

_counts = itertools.count()


class Placeholder(Value):
    """`entry` describes it among a program's inputs."""

    __slots__ = ("entry",)
    entry: dict[str, Any]


def is_view(base: Value, chain: tuple[Any, ...]) -> bool:
    """Whether this view of the base is abstract."""
    return base.is_abstract or has_symbolic_size(chain)


def mark(node: Node, results: Sequence[Value]) -> None:
    """No op will run to tell a size that depends on data, so each gets a symbol."""

    def count(*_: object) -> Any:
        node.symbols = (*node.symbols, f"u{next(_counts)}")
        return symbol(node.symbols[-1])

    types = node.signature.results
    if types and type(types[0]) is DependsOnData:
        types = resolve_shapes(node.signature.op, node.signature.arguments, types, count)
    for value, kind in zip(results, types, strict=True):
        value.is_abstract, value.shape = True, kind.shape


def require_data(base: Value, chain: tuple[Any, ...] = ()) -> None:
    if is_view(base, chain):
        raise InvalidArgumentError(
            "this tensor comes of a placeholder or a symbolic size, so it has no values; pass it to td.explain"
        )
