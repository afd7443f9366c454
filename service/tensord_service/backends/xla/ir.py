"""The lazy IR, which is a graph of the ops that have not run yet. It does not import JAX.

Building, hashing and printing only store sizes and format them, so sizes may be symbolic. No traversal is recursive, so
a graph may be arbitrarily deep.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensord.spec import dtypes, tensor
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.sorting import nonzero
from tensord.spec.promotion import SCALAR_DTYPES
from tensord.spec.sizes import Shape
from tensord.spec.tensor import DependsOnData, TensorType
from tensord_service.dispatch import tracing
from tensord_service.dispatch.allocations import Allocation

# A Python scalar becomes an operand in these parameters, and in any that may hold a tensor. No hash covers its value.
_SCALAR_OPERANDS = ("start", "stop", "step")
_TENSOR_OR_ATTRIBUTE = ("carry", "repeats")  # These are operands only when they hold a tensor.

_serial_numbers = itertools.count()


class Slot(NamedTuple):
    """A placeholder among a node's attributes, for the operand at `position`."""

    position: int

    def __repr__(self) -> str:
        return f"${self.position}"


class Value:
    """One output of a node.

    `uses` counts the nodes that take it as an operand, `tensor_ref` is a weak reference to the tensor that wraps it,
    and `compute` is the device's function that evaluates it.
    """

    __slots__ = ("__weakref__", "compute", "index", "known_type", "node", "tensor_ref", "uses")

    def __init__(self, node: "Node", index: int = 0, known_type: TensorType | None = None) -> None:
        self.node, self.index, self.known_type, self.uses = node, index, known_type, 0
        self.tensor_ref: Callable[[], object] | None = None
        self.compute: Callable[[Sequence[Value]], None] | None = None

    @property
    def type(self) -> TensorType:
        return self.node.types[self.index] if self.known_type is None else self.known_type

    @property
    def allocation(self) -> Allocation | None:
        return self.node.allocation if isinstance(self.node, Leaf) else None

    def block_until_ready(self) -> None:
        if self.compute:
            self.compute([self])

    def become(self, other: "Value") -> None:
        """Become the leaf that holds the computed result, which releases the nodes that led here."""
        self.node, self.index, self.known_type = other.node, other.index, other.known_type


class Node:
    """One call of an op. Its attributes are the op's arguments, with a `Slot` in place of each operand."""

    __slots__ = (
        "_types", "attributes", "collectors", "count", "has_run", "number", "op", "operands", "outputs", "step",
    )  # fmt: skip

    def __init__(self, op: Op, operands: Sequence[Value], attributes: Arguments, count: int) -> None:
        self.op, self.operands, self.attributes, self.count = op, tuple(operands), attributes, count
        self.number, self.step, self.collectors = next(_serial_numbers), tracing.step.get(), tracing.collectors()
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
        """The shape and dtype of each output. The op's rule computes them on first use."""
        if self._types is None:
            for node in walk([self], lambda value: value.known_type is None and value.node._types is None):
                node._types = node.op.infer(node.arguments(_rule_argument))
        assert self._types is not None
        return self._types

    @property
    def label(self) -> str:
        """The op's name and attributes as text, which identifies the node apart from its operands."""
        return f"{self.kind}{[item for item in self.attributes.items() if item[0] != 'device']}"

    @property
    def hash(self) -> int:
        """A hash of the label and the operands' hashes. It is not cached, because an operand may become a leaf."""
        return hashes(walk([self]))[self]

    def arguments(self, replacement: Callable[[Value], Any]) -> dict[str, Any]:
        """Return the op's arguments, with `replacement(operand)` in place of each operand."""
        return fill_slots(self.attributes, [replacement(operand) for operand in self.operands])

    def values(self, types: Sequence[TensorType] | None = None) -> list[Value]:
        """Create the outputs. The node holds them weakly, so an output that nobody reads is never computed."""
        values = [Value(self, index, types[index] if types else None) for index in range(self.count)]
        self.outputs, self._types = [weakref.ref(value) for value in values], types
        return values

    def clone(self, operands: Sequence[Value]) -> "Node":
        if len(operands) != len(self.operands):
            raise ValueError(f"{self.kind} has {len(self.operands)} operands, not {len(operands)}")
        return Node(self.op, operands, self.attributes, self.count)

    def __str__(self) -> str:
        return _format_call(self, [_Text(f"%{position}") for position in range(len(self.operands))])


class Leaf(Node):
    """An input of the graph: an array, a Python scalar, or no data at all in a dry run.

    Its hash covers only the dtype and the shape.
    """

    __slots__ = ("allocation", "data", "is_scalar")

    def __init__(
        self, known_type: TensorType, data: Any, allocation: Allocation | None, is_scalar: bool = False
    ) -> None:
        self.operands, self.attributes, self.count, self._types = (), {}, 1, (known_type,)
        self.number = next(_serial_numbers)
        self.data, self.allocation, self.is_scalar = data, allocation, is_scalar

    @property
    def kind(self) -> str:
        return "scalar" if self.is_scalar else "input"

    @property
    def label(self) -> str:
        return f"{self.kind} {_format_type(self.types[0])}"

    def clone(self, operands: Sequence[Value]) -> "Node":
        return Leaf(self.types[0], self.data, self.allocation, self.is_scalar)

    def __str__(self) -> str:
        return self.label


def placeholder(shape: Shape, dtype: DType, data: Any = None, allocation: Allocation | None = None) -> Value:
    """Create a graph input of this shape and dtype."""
    known_type = TensorType(shape, dtype)
    return Value(Leaf(known_type, data, allocation), 0, known_type)


def scalar(number: Any) -> Value:
    known_type = TensorType((), SCALAR_DTYPES.get(type(number), dtypes.int64))  # A symbolic size counts as int64.
    return Value(Leaf(known_type, number, None, is_scalar=True), 0, known_type)


def apply(op: Op, arguments: Arguments, types: Sequence[TensorType] | None = None) -> Sequence[Value]:
    """Build the node for a call of a primitive, and return its outputs. Each tensor's `data` must be a `Value`.

    A caller that knows the results' `types` may pass them. `text` runs no rule, so it prints only the types that were
    passed here, asked for, or seen on a later op's operand.
    """
    operands: list[Value] = []

    def to_slot(argument: Any) -> Any:
        if argument is None or argument is Ellipsis:
            return argument
        if isinstance(argument, tensor.Tensor):
            value: Value = argument.data  # type: ignore[attr-defined]
            if value.known_type is None or type(value.known_type) is DependsOnData:
                value.known_type = TensorType(argument.shape, argument.dtype)
        else:
            value = scalar(argument)
        operands.append(value)
        return Slot(len(operands) - 1)

    attributes = {}
    for name in op.parameters:
        argument = arguments[name]
        if name in _TENSOR_OR_ATTRIBUTE:
            is_operand = isinstance(argument, tensor.Tensor)
        else:
            is_operand = name in op.tensor_parameters or name in _SCALAR_OPERANDS
        attributes[name] = map_argument(to_slot, argument) if is_operand else argument
    return Node(op, operands, attributes, _output_count(op, arguments)).values(types)


def _output_count(op: Op, arguments: Arguments) -> int:
    if op.function is nonzero:
        return len(arguments["x"].shape)
    return len(op.outputs) + (arguments.get("carry", False) is not False)


def fill_slots(attributes: Arguments, operands: Sequence[Any]) -> dict[str, Any]:
    """Return the attributes with each `Slot` replaced by its operand."""

    def fill(argument: Any) -> Any:
        return operands[argument.position] if type(argument) is Slot else argument

    return {name: map_argument(fill, argument) for name, argument in attributes.items()}


def map_argument(function: Callable[[Any], Any], argument: Any) -> Any:
    """Apply a function to an argument, or to its items and the bounds of its slices.

    This is not a nested function, because a recursive closure is a reference cycle and would keep its operands' memory
    alive until the garbage collector ran.
    """
    if type(argument) is slice:
        return slice(function(argument.start), function(argument.stop), argument.step)
    if type(argument) in (tuple, list):
        return tuple([map_argument(function, item) for item in argument])
    return function(argument)


def is_scalar(value: Value) -> bool:
    return isinstance(value.node, Leaf) and value.node.is_scalar


def _rule_argument(value: Value) -> Any:
    return value.node.data if isinstance(value.node, Leaf) and value.node.is_scalar else value.type


def walk(roots: Iterable[Node], follows: Callable[[Value], bool] = lambda value: True) -> list[Node]:
    """Return the roots and the nodes that they depend on: the leaves first, and then the others in creation order."""
    visited = dict.fromkeys(roots)
    stack = list(visited)
    while stack:
        for operand in stack.pop().operands:
            if operand.node not in visited and follows(operand):
                visited[operand.node] = None
                stack.append(operand.node)
    return sorted(visited, key=lambda node: (type(node) is not Leaf, node.number))


def hashes(nodes: Iterable[Node]) -> Mapping[Node, int]:
    """Hash each of the nodes, which must be in the order of `walk`. An operand from outside them counts as a leaf."""
    by_node: dict[Node, int] = {}
    for node in nodes:
        operands = [
            (by_node[value.node], value.index) if value.node in by_node else (hash(_leaf_label(value)), 0)
            for value in node.operands
        ]
        by_node[node] = hash(node.label) if type(node) is Leaf else hash((node.label, *operands))
    return by_node


def _leaf_label(value: Value) -> str:
    return value.node.label if type(value.node) is Leaf else f"input {_format_type(value.type)}"


def text(values: Iterable[Value]) -> str:
    """Format the graph that computes these values, with a line for each node. Scalars are written inline."""
    values = list(values)
    nodes = walk([value.node for value in values])
    used = [*values, *[operand for node in nodes for operand in node.operands]]
    known_type = {(value.node, value.index): value.known_type for value in used if value.known_type is not None}
    names: dict[tuple[Node, int], _Text] = {}
    lines, numbers = [], itertools.count()
    for node in nodes:
        if isinstance(node, Leaf) and node.is_scalar:
            names[node, 0] = _Text(node.data)
            continue
        outputs = [(node, index) for index in range(node.count)]
        names.update({output: _Text(f"%{next(numbers)}") for output in outputs})
        types = [known_type.get(output, node._types[output[1]] if node._types else None) for output in outputs]
        call = "input" if type(node) is Leaf else _format_call(node, [names[v.node, v.index] for v in node.operands])
        has_types = any(output_type is not None for output_type in types)
        typed = f" : {', '.join(map(_format_type, types))}" if has_types else ""
        lines.append(f"{', '.join([names[output] for output in outputs])} = {call}{typed}")
    return "\n".join([*lines, f"return {', '.join([names[value.node, value.index] for value in values])}".rstrip()])


class _Text(str):
    """A string that `_format_argument` prints without quotes."""

    __slots__ = ()


def _format_call(node: Node, operands: Sequence[_Text]) -> str:
    op, parts = node.op, []
    for name, argument in fill_slots(node.attributes, operands).items():
        default = op.defaults.get(name, ...)
        if name != "device" and not (type(argument) is type(default) and argument == default):
            is_bare = name in op.tensor_parameters and name not in op.defaults
            parts.append(_format_argument(argument) if is_bare else f"{name}={_format_argument(argument)}")
    return f"{node.kind}({', '.join(parts)})"


def _format_argument(argument: Any) -> str:
    if isinstance(argument, tuple | list):
        return f"[{', '.join(map(_format_argument, argument))}]"
    if type(argument) is slice:
        bounds = ["" if bound is None else str(bound) for bound in (argument.start, argument.stop, argument.step)]
        return ":".join(bounds).removesuffix(":")
    if argument is Ellipsis:
        return "..."
    return repr(argument) if type(argument) is str else str(argument)


def _format_type(known_type: TensorType | None) -> str:
    if known_type is None:
        return "?"
    sizes = "?" if type(known_type) is DependsOnData else ", ".join(map(str, known_type.shape))
    return f"{NAMES[known_type.dtype]}[{sizes}]"
