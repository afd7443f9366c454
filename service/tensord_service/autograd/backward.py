"""The way back along the tape. Rules are made of ops, so with the autograd keys on, this is recorded in its turn."""

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias

from tensord.spec import dtypes
from tensord.spec.errors import InvalidArgumentError, MissingKernelError, error_prefix
from tensord.spec.ops import casts, creation, indexing
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.tensor import Tensor
from tensord_service.autograd.rules import RULES
from tensord_service.autograd.rules.common import Like, Part, summed_to, zeros
from tensord_service.autograd.tape import Edge, Node, Tracked, attached
from tensord_service.dispatch import state
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet

Place: TypeAlias = tuple[Node, int]  # one result of a node


class _Total:
    """The sum of a tensor's cotangents. Parts wait, so that a loop over its rows does not fill it once for each."""

    def __init__(self, like: Like) -> None:
        self._like = like
        self._whole: Tensor | None = None
        self._parts: list[Part] = []

    def add(self, term: Tensor | Part) -> None:
        if isinstance(term, Part):
            self._parts.append(term)
        else:
            term = _fitted(term, self._like)
            self._whole = term if self._whole is None else self._whole + term

    def value(self) -> Tensor:
        if self._parts:
            like = self._like
            total: Any = creation.zeros(like.shape, dtype=like.dtype, device=like.device)
            for position, (key, values) in enumerate(self._parts):
                values = total[key] + values if position else values
                total.is_donated = True  # nothing else has seen it
                total, old = indexing.setitem(total, key, values), total
                old.is_donated = total.is_donated = False
            self._parts = []
            self.add(total)
        assert self._whole is not None
        return self._whole


def grad(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Any]:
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
    is_recorded = arguments["create_graph"]
    with contextlib.nullcontext() if is_recorded else state.excluding(DispatchKey.Autograd):
        found: dict[Place, Tensor] = {}
        if isinstance(y, Tracked):
            seed = creation.ones_like(y) if cotangent is None else cotangent
            found = _gradients(y, seed, {(x.node, x.result) for x in wrt})
        results: list[Any] = [found[at] if (at := (x.node, x.result)) in found else zeros(Like.of(x)) for x in wrt]
    return results if is_recorded else [x.detached() for x in results]


def _gradients(y: Tracked, seed: Tensor, wanted: set[Place]) -> dict[Place, Tensor]:
    totals = {(y.node, y.result): _Total(Like.of(y))}
    totals[y.node, y.result].add(seed)
    found = {}
    for node, edges in reversed(_paths(y.node, wanted).items()):
        places = [(node, result) for result in range(node.count)]
        cotangents = [totals.pop(place).value() if place in totals else None for place in places]
        found.update(
            {place: g for place, g in zip(places, cotangents, strict=True) if g is not None and place in wanted}
        )
        if node.op is not None and edges and any(g is not None for g in cotangents):
            with error_prefix(f"the gradient of {node.op.name}"):
                for edge, term in _terms(node.op, node, edges, cotangents):
                    totals.setdefault((edge.node, edge.result), _Total(edge.like)).add(term)
    return found


def _paths(last: Node, wanted: set[Place]) -> dict[Node, list[Edge]]:
    """The nodes between what is wanted and `last`, oldest first, each with the edges that lead back there."""
    oldest = min(node.number for node, _ in wanted)
    seen, unseen = {last}, [last]
    while unseen:
        for edge in unseen.pop().edges:
            if edge.node not in seen and edge.node.number >= oldest:
                seen.add(edge.node)
                unseen.append(edge.node)
    ends, paths = {node for node, _ in wanted}, dict[Node, list[Edge]]()
    for node in sorted(seen, key=lambda node: node.number):
        edges = [edge for edge in node.edges if paths.get(edge.node) or (edge.node, edge.result) in wanted]
        if edges or node in ends:
            paths[node] = edges
    return paths


def _terms(op: Op, node: Node, edges: list[Edge], cotangents: list[Tensor | None]) -> list[tuple[Edge, Tensor | Part]]:
    """What each edge's operand gets. A rule gives None for zeros, and a list for a list."""
    known, out = dict(node.saved), attached(node.results, node)
    known.update(g=cotangents[0], gs=cotangents, out=out[0] if len(out) == 1 else out)
    by_argument: dict[str, Any] = {}
    terms = []
    for edge in edges:
        if edge.argument not in by_argument:
            if (derivative := RULES.get(op.name, {}).get(edge.argument)) is None:
                raise MissingKernelError(f"there is no rule for {edge.argument}; pass it through stop_gradient")
            by_argument[edge.argument] = derivative(known | {"like": edge.like})
        term = by_argument[edge.argument] if edge.item is None else by_argument[edge.argument][edge.item]
        if term is not None:
            terms.append((edge, term))
    return terms


def _fitted(term: Tensor, like: Like) -> Tensor:
    """Undo what the op did to its operand before it began: broadcasting, promotion, and a move to another device."""
    term = summed_to(term, like.shape)
    if term.dtype in dtypes.COMPLEXES and like.dtype not in dtypes.COMPLEXES:
        term = casts.real(term)
    if term.dtype != like.dtype or term.device != like.device:
        term = casts.astype(term, like.dtype, device=like.device)
    return term
