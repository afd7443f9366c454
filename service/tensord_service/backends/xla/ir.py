"""The lazy IR: a graph of the ops that have not run yet. Only lowering needs JAX.

Building, hashing and printing only store sizes and turn them into text, so sizes may be symbolic. No walk recurses.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensord.spec import dtypes, tensor
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.sorting import nonzero
from tensord.spec.promotion import SCALAR_DTYPES
from tensord.spec.sizes import Shape
from tensord.spec.tensor import DependsOnData, TensorType
from tensord_service.dispatch import tracing
from tensord_service.dispatch.allocations import Allocation

if TYPE_CHECKING:
    from tensord_service.backends.xla.lowerings.table import Instruction

# A number is an operand where a tensor could stand, and under these names. Its value is no part of any hash.
_NUMBERS = ("start", "stop", "step")
_SHAPING = ("carry", "repeats")  # a tensor, or else an attribute

_numbers = itertools.count()


class Slot(NamedTuple):
    """Where an operand stands among a node's attributes."""

    position: int

    def __repr__(self) -> str:
        return f"${self.position}"


class Value:
    """One output of a node. `uses` counts the nodes built on it, and `holder` leads to its tensor."""

    __slots__ = ("__weakref__", "compute", "holder", "index", "known", "node", "uses")

    def __init__(self, node: "Node", index: int = 0, known: TensorType | None = None) -> None:
        self.node, self.index, self.known, self.uses = node, index, known, 0
        self.holder: Callable[[], object] | None = None
        self.compute: Callable[[Sequence[Value]], None] | None = None

    @property
    def type(self) -> TensorType:
        """The shape and the dtype."""
        return self.node.types[self.index] if self.known is None else self.known

    @property
    def allocation(self) -> Allocation | None:
        return self.node.allocation if isinstance(self.node, Leaf) else None

    def block_until_ready(self) -> None:
        if self.compute:
            self.compute([self])

    def become(self, other: "Value") -> None:
        """Turn into a leaf, and so let go of the nodes that led here."""
        self.node, self.index, self.known = other.node, other.index, other.known


class Node:
    """An op on operands. Its attributes are the op's arguments, with a `Slot` for each operand."""

    __slots__ = ("_types", "attributes", "count", "has_run", "number", "op", "operands", "outputs", "step", "watchers")

    def __init__(self, op: Op, operands: Sequence[Value], attributes: Arguments, count: int) -> None:
        self.op, self.operands, self.attributes, self.count = op, tuple(operands), attributes, count
        self.number, self.step, self.watchers = next(_numbers), tracing.step.get(), tracing.collectors()
        self.outputs: Sequence[weakref.ref[Value]] = ()
        self.has_run = False
        self._types: Sequence[TensorType] | None = None
        for operand in operands:
            operand.uses += 1

    @property
    def kind(self) -> str:
        return self.op.name

    @property
    def types(self) -> Sequence[TensorType]:
        """Each output's shape and dtype, which the op's rule gives when they are first asked for."""
        if self._types is None:
            for node in walk([self], lambda value: value.known is None and value.node._types is None):
                node._types = node.op.infer(node.arguments(_for_rule))
        assert self._types is not None
        return self._types

    @property
    def label(self) -> str:
        """All that the node is, but for its operands."""
        return f"{self.kind}{[item for item in self.attributes.items() if item[0] != 'device']}"

    @property
    def hash(self) -> int:
        """Of the kind, the attributes and the operands' hashes. Not stored: an operand may become a leaf."""
        return hashes(walk([self]))[self]

    def arguments(self, replacement: Callable[[Value], Any]) -> dict[str, Any]:
        """The op's arguments, with something for each operand."""
        return filled(self.attributes, [replacement(operand) for operand in self.operands])

    def values(self, types: Sequence[TensorType] | None = None) -> list[Value]:
        """Make the outputs. The node holds them weakly, so one that nobody reads is never computed."""
        values = [Value(self, index, types[index] if types else None) for index in range(self.count)]
        self.outputs, self._types = [weakref.ref(value) for value in values], types
        return values

    def clone(self, operands: Sequence[Value]) -> "Node":
        if len(operands) != len(self.operands):
            raise ValueError(f"{self.kind} has {len(self.operands)} operands, not {len(operands)}")
        return Node(self.op, operands, self.attributes, self.count)

    def lower(self) -> tuple["Instruction", list["Value | np.generic"]]:
        """The node in JAX's terms, and the values and scalars that it then takes. This imports JAX."""
        from tensord_service.backends.xla.lowerings import LOWERINGS

        return LOWERINGS[self.kind].instruction(self)

    def __str__(self) -> str:
        return _call(self, [_Text(f"%{position}") for position in range(len(self.operands))])


class Leaf(Node):
    """A tensor's data, a Python scalar, or in an explanation nothing. Its hash covers the dtype and the shape alone."""

    __slots__ = ("allocation", "data", "is_scalar")

    def __init__(self, known: TensorType, data: Any, allocation: Allocation | None, is_scalar: bool = False) -> None:
        self.operands, self.attributes, self.count, self.number, self._types = (), {}, 1, next(_numbers), (known,)
        self.data, self.allocation, self.is_scalar = data, allocation, is_scalar

    @property
    def kind(self) -> str:
        return "scalar" if self.is_scalar else "input"

    @property
    def label(self) -> str:
        return f"{self.kind} {_type(self.types[0])}"

    def clone(self, operands: Sequence[Value]) -> "Node":
        return Leaf(self.types[0], self.data, self.allocation, self.is_scalar)

    def __str__(self) -> str:
        return self.label


def placeholder(shape: Shape, dtype: DType, data: Any = None, allocation: Allocation | None = None) -> Value:
    known = TensorType(shape, dtype)
    return Value(Leaf(known, data, allocation), 0, known)


def scalar(number: Any) -> Value:
    known = TensorType((), SCALAR_DTYPES.get(type(number), dtypes.int64))  # or a symbolic size
    return Value(Leaf(known, number, None, is_scalar=True), 0, known)


def apply(op: Op, arguments: Arguments, types: Sequence[TensorType] | None = None) -> Sequence[Value]:
    """Build the node of a primitive. Each tensor's `data` is a `Value`.

    A caller that has the results' `types` may pass them. `text` runs no rule, so it prints only the types that were
    passed here, asked for, or seen on a later op's operand.
    """
    operands: list[Value] = []

    def slotted(given: Any) -> Any:
        if given is None or given is Ellipsis:
            return given
        if isinstance(given, tensor.Tensor):
            value: Value = given.data  # type: ignore[attr-defined]
            if value.known is None or type(value.known) is DependsOnData:
                value.known = TensorType(given.shape, given.dtype)
        else:
            value = scalar(given)
        operands.append(value)
        return Slot(len(operands) - 1)

    attributes = {}
    for name in op.parameters:
        given = arguments[name]
        is_operand = (
            isinstance(given, tensor.Tensor) if name in _SHAPING else name in op.tensor_parameters or name in _NUMBERS
        )
        attributes[name] = mapped(slotted, given) if is_operand else given
    return Node(op, operands, attributes, _count(op, arguments)).values(types)


def _count(op: Op, arguments: Arguments) -> int:
    if op.function is nonzero:
        return len(arguments["x"].shape)
    return len(op.outputs) + (arguments.get("carry", False) is not False)


def filled(attributes: Arguments, operands: Sequence[Any]) -> dict[str, Any]:
    """The attributes with an operand in each slot."""

    def fill(given: Any) -> Any:
        return operands[given.position] if type(given) is Slot else given

    return {name: mapped(fill, given) for name, given in attributes.items()}


def mapped(function: Callable[[Any], Any], given: Any) -> Any:
    """Apply a function to an argument, or to its items and the bounds of its slices.

    A nested function that called itself would be a cycle, and keep its operands' memory until the collector came.
    """
    if type(given) is slice:
        return slice(function(given.start), function(given.stop), given.step)
    return tuple([mapped(function, item) for item in given]) if type(given) in (tuple, list) else function(given)


def is_scalar(value: Value) -> bool:
    return isinstance(value.node, Leaf) and value.node.is_scalar


def _for_rule(value: Value) -> Any:
    return value.node.data if isinstance(value.node, Leaf) and value.node.is_scalar else value.type


def walk(roots: Iterable[Node], follows: Callable[[Value], bool] = lambda value: True) -> list[Node]:
    """The nodes that lead to these: the leaves, and then the others in the order in which they were built."""
    found = dict.fromkeys(roots)
    unseen = list(found)
    while unseen:
        for operand in unseen.pop().operands:
            if operand.node not in found and follows(operand):
                found[operand.node] = None
                unseen.append(operand.node)
    return sorted(found, key=lambda node: (type(node) is not Leaf, node.number))


def hashes(nodes: Iterable[Node]) -> Mapping[Node, int]:
    """Of nodes in the order of `walk`. An operand from outside them counts as a leaf."""
    found: dict[Node, int] = {}
    for node in nodes:
        operands = [
            (found[value.node], value.index) if value.node in found else (hash(_leaf_label(value)), 0)
            for value in node.operands
        ]
        found[node] = hash(node.label) if type(node) is Leaf else hash((node.label, *operands))
    return found


def _leaf_label(value: Value) -> str:
    return value.node.label if type(value.node) is Leaf else f"input {_type(value.type)}"


def text(values: Iterable[Value]) -> str:
    """The graph that computes these, a line for each node. Scalars stand in place."""
    values = list(values)
    nodes = walk([value.node for value in values])
    used = [*values, *[operand for node in nodes for operand in node.operands]]
    known = {(value.node, value.index): value.known for value in used if value.known is not None}
    names: dict[tuple[Node, int], _Text] = {}
    lines, numbers = [], itertools.count()
    for node in nodes:
        if isinstance(node, Leaf) and node.is_scalar:
            names[node, 0] = _Text(node.data)
            continue
        outputs = [(node, index) for index in range(node.count)]
        names.update({output: _Text(f"%{next(numbers)}") for output in outputs})
        types = [known.get(output, node._types[output[1]] if node._types else None) for output in outputs]
        call = "input" if type(node) is Leaf else _call(node, [names[v.node, v.index] for v in node.operands])
        typed = f" : {', '.join(map(_type, types))}" if any(kind is not None for kind in types) else ""
        lines.append(f"{', '.join([names[output] for output in outputs])} = {call}{typed}")
    return "\n".join([*lines, f"return {', '.join([names[value.node, value.index] for value in values])}".rstrip()])


class _Text(str):
    """Printed without quotes."""

    __slots__ = ()


def _call(node: Node, operands: Sequence[_Text]) -> str:
    op, shown = node.op, []
    for name, given in filled(node.attributes, operands).items():
        default = op.defaults.get(name, ...)
        if name != "device" and not (type(given) is type(default) and given == default):
            is_bare = name in op.tensor_parameters and name not in op.defaults
            shown.append(_shown(given) if is_bare else f"{name}={_shown(given)}")
    return f"{node.kind}({', '.join(shown)})"


def _shown(given: Any) -> str:
    if isinstance(given, tuple | list):
        return f"[{', '.join(map(_shown, given))}]"
    if type(given) is slice:
        bounds = ["" if bound is None else str(bound) for bound in (given.start, given.stop, given.step)]
        return ":".join(bounds).removesuffix(":")
    return "..." if given is Ellipsis else repr(given) if type(given) is str else str(given)


def _type(known: TensorType | None) -> str:
    if known is None:
        return "?"
    return f"{NAMES[known.dtype]}[{'?' if type(known) is DependsOnData else ', '.join(map(str, known.shape))}]"
