"""Nodes as one function of arrays, and the key under which its executable is cached."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from tensord.spec.dtypes import DType
from tensord_service.backends.xla import ir
from tensord_service.backends.xla.lowerings.table import Native

# Where an instruction's operand comes from: the kind, a position among those of that kind, and one inside that.
INPUT, SCALAR, RESULT = range(3)
Wire = tuple[int, int, int]


class Check(NamedTuple):
    """`judge` raises the error of the node at `position`, given what the executable has found out for it."""

    position: int
    judge: Callable[..., None]


class Computation:
    """The operands of `nodes` are leaves, or outputs of earlier ones. Scalars travel in one vector for each dtype."""

    def __init__(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> None:
        positions = {node: position for position, node in enumerate(nodes)}
        leaves: dict[ir.Leaf, int] = {}
        scalars: dict[DType, tuple[int, list[np.generic]]] = {}

        def wire(operand: ir.Value | np.generic) -> Wire:
            if isinstance(operand, np.generic):
                position, vector = scalars.setdefault(operand.dtype, (len(scalars), []))
                vector.append(operand)
                return SCALAR, position, len(vector) - 1
            if isinstance(operand.node, ir.Leaf):
                return INPUT, leaves.setdefault(operand.node, len(leaves)), 0
            return RESULT, positions[operand.node], operand.index

        lowered = [node.lower() for node in nodes]
        body = tuple([(instruction, tuple(map(wire, operands))) for instruction, operands in lowered])
        self.graph = Graph(body, tuple(map(wire, outputs)))
        self.leaves = list(leaves)
        self.scalars = [np.array(vector, dtype) for dtype, (_, vector) in scalars.items()]
        # A hash alone could collide, and says nothing of which operands are one and the same.
        hashes = ir.hashes(nodes)
        kinds = (*[leaf.label for leaf in leaves], *scalars)
        self.key: Hashable = tuple([hashes[value.node] for value in outputs]), self.graph, kinds


class Graph(NamedTuple):
    """A computation without its data: each instruction with its operands, and the outputs."""

    body: tuple[tuple[Any, tuple[Wire, ...]], ...]
    outputs: tuple[Wire, ...]

    def function(self) -> tuple[Callable[..., Any], list[Check]]:
        """It gives the outputs, and the findings of the checks, which tracing it lists.

        It never reads `donated`: those arrays only lend their memory to outputs.
        """
        checks: list[Check] = []

        def tensord(inputs: Sequence[Native], scalars: Sequence[Native], donated: Sequence[Native]) -> Any:
            results: list[Sequence[Native]] = []
            findings: list[Sequence[Native]] = []

            def read(wire: Wire) -> Native:
                kind, position, index = wire
                if kind == SCALAR:
                    return lax.index_in_dim(scalars[position], index, keepdims=False)
                return inputs[position] if kind == INPUT else results[position][index]

            def check(judge: Callable[..., None], *found: Native) -> None:
                checks.append(Check(len(results), judge))
                findings.append(found)

            for instruction, wires in self.body:
                results.append(instruction.trace([*map(read, wires)], check))
            return [*map(read, self.outputs)], findings

        return tensord, checks
