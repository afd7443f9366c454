"""The backward pass. Derivative rules are made of ops, so it can be recorded too, for higher-order gradients."""

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias

from tensord.spec import dtypes
from tensord.spec.errors import InvalidArgumentError, MissingKernelError, error_prefix
from tensord.spec.ops import casts, creation, indexing
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.tensor import Tensor
from tensord_service.autograd.rules import RULES
from tensord_service.autograd.rules.common import SliceGradient, TensorInfo, summed_to, zeros
from tensord_service.autograd.tape import Edge, Node, Tracked, attached
from tensord_service.dispatch import state
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet

NodeResult: TypeAlias = tuple[Node, int]  # a node, and the index of one of its results


class _Accumulator:
    """The sum of the gradients that flow into one tensor.

    The gradients of slices are collected and added at the end, so that a loop over a tensor's rows does not allocate a
    full-size gradient for each row.
    """

    def __init__(self, like: TensorInfo) -> None:
        self._like = like
        self._dense: Tensor | None = None
        self._slices: list[SliceGradient] = []

    def add(self, term: Tensor | SliceGradient) -> None:
        if isinstance(term, SliceGradient):
            self._slices.append(term)
        else:
            term = _match_operand(term, self._like)
            self._dense = term if self._dense is None else self._dense + term

    def value(self) -> Tensor:
        if self._slices:
            like = self._like
            total: Any = creation.zeros(like.shape, dtype=like.dtype, device=like.device)
            for position, (key, values) in enumerate(self._slices):
                values = total[key] + values if position else values
                total.is_donated = True  # nothing else refers to it, so `setitem` may write in place
                total, previous = indexing.setitem(total, key, values), total
                previous.is_donated = total.is_donated = False
            self._slices = []
            self.add(total)
        assert self._dense is not None
        return self._dense


def grad(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Any]:
    """Return the gradient of `y` with respect to each tensor in `wrt`. This is the kernel of the `grad` op."""
    y, wrt, cotangent = arguments["y"], arguments["wrt"], arguments["cotangent"]
    if not isinstance(y, Tracked) and DispatchKey.AutogradCPU in state.snapshot().excluded:
        raise InvalidArgumentError("y has no tape, since the no_grad mode is on; take the gradient outside it")
    for position, x in enumerate(wrt):
        if not isinstance(x, Tracked):
            raise InvalidArgumentError(
                f"wrt[{position}] does not require a gradient; set requires_grad on its input, and use no no_grad "
                "mode or stop_gradient on the way to it"
            )
    if cotangent is not None:
        cotangent.is_donated = False  # several rules may read it
    create_graph = arguments["create_graph"]
    with contextlib.nullcontext() if create_graph else state.excluding(DispatchKey.Autograd):
        gradients: dict[NodeResult, Tensor] = {}
        if isinstance(y, Tracked):
            seed = creation.ones_like(y) if cotangent is None else cotangent
            gradients = _backpropagate(y, seed, {(x.node, x.result) for x in wrt})
        results: list[Any] = [gradients.get((x.node, x.result)) for x in wrt]
        results = [zeros(TensorInfo.of(x)) if g is None else g for x, g in zip(wrt, results, strict=True)]
    return results if create_graph else [x.detached() for x in results]


def _backpropagate(y: Tracked, seed: Tensor, targets: set[NodeResult]) -> dict[NodeResult, Tensor]:
    """Walk the tape from `y`, whose gradient is `seed`, and return the gradients of the targets that it reaches."""
    accumulators = {(y.node, y.result): _Accumulator(TensorInfo.of(y))}
    accumulators[y.node, y.result].add(seed)
    gradients = {}
    for node, edges in reversed(_relevant_nodes(y.node, targets).items()):
        node_results = [(node, result) for result in range(node.count)]
        cotangents = [accumulators.pop(result).value() if result in accumulators else None for result in node_results]
        for result, g in zip(node_results, cotangents, strict=True):
            if g is not None and result in targets:
                gradients[result] = g
        if node.op is not None and edges and any(g is not None for g in cotangents):
            with error_prefix(f"the gradient of {node.op.name}"):
                for edge, term in _operand_gradients(node.op, node, edges, cotangents):
                    accumulators.setdefault((edge.node, edge.result), _Accumulator(edge.like)).add(term)
    return gradients


def _relevant_nodes(last: Node, targets: set[NodeResult]) -> dict[Node, list[Edge]]:
    """Return the nodes between the targets and `last`, oldest first, each with its edges that lead to a target."""
    oldest = min(node.number for node, _ in targets)
    seen, pending = {last}, [last]
    while pending:
        for edge in pending.pop().edges:
            if edge.node not in seen and edge.node.number >= oldest:
                seen.add(edge.node)
                pending.append(edge.node)
    target_nodes, paths = {node for node, _ in targets}, dict[Node, list[Edge]]()
    for node in sorted(seen, key=lambda node: node.number):
        edges = [edge for edge in node.edges if paths.get(edge.node) or (edge.node, edge.result) in targets]
        if edges or node in target_nodes:
            paths[node] = edges
    return paths


def _operand_gradients(
    op: Op, node: Node, edges: list[Edge], cotangents: list[Tensor | None]
) -> list[tuple[Edge, Tensor | SliceGradient]]:
    """Apply a node's derivative rule, and return each edge with its operand's gradient, unless that is zero."""
    available, out = dict(node.saved), attached(node.results, node)
    available.update(g=cotangents[0], gs=cotangents, out=out[0] if len(out) == 1 else out)
    by_argument: dict[str, Any] = {}
    terms = []
    for edge in edges:
        if edge.argument not in by_argument:
            if (derivative := RULES.get(op.name, {}).get(edge.argument)) is None:
                raise MissingKernelError(f"there is no rule for {edge.argument}; pass it through stop_gradient")
            by_argument[edge.argument] = derivative(available | {"like": edge.like})
        term = by_argument[edge.argument] if edge.item is None else by_argument[edge.argument][edge.item]
        if term is not None:
            terms.append((edge, term))
    return terms


def _match_operand(term: Tensor, like: TensorInfo) -> Tensor:
    """Give a gradient its operand's shape, dtype and device, undoing any broadcast, promotion or transfer."""
    term = summed_to(term, like.shape)
    if term.dtype in dtypes.COMPLEXES and like.dtype not in dtypes.COMPLEXES:
        term = casts.real(term)
    if term.dtype != like.dtype or term.device != like.device:
        term = casts.astype(term, like.dtype, device=like.device)
    return term
