"""Lowerings of the distances between all pairs of rows, and of their backward ops."""

import math
from collections.abc import Callable
from typing import Any

import tensord as td
from tensord.spec.sizes import Size, broadcast
from tensord.spec.tensor import Tensor
from tensord.torch._aten.table import Output, lowers

# The differences of all pairs may be far larger than the operands and the result, so they are taken in blocks of rows.
_BLOCK_ELEMENTS = 1 << 24
_MAX_BLOCKS = 128


def _map_differences(function: Callable[[Tensor, slice], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Call `function` with the differences between some rows of `a` and all rows of `b`, and join its results."""
    rows, blocks = a.shape[-2], [slice(None)]
    elements = math.prod((*broadcast(a.shape[:-2], b.shape[:-2]), rows, *b.shape[-2:]))
    if isinstance(elements, int) and elements > _BLOCK_ELEMENTS:
        step = max(rows * _BLOCK_ELEMENTS // elements, -(-rows // _MAX_BLOCKS))
        blocks = [slice(start, start + step) for start in range(0, rows, step)]
    results = [function(a[..., block, None, :] - b[..., None, :, :], block) for block in blocks]
    return results[0] if len(results) == 1 else td.concat(results, axis=-2)


@lowers("_cdist_forward")
def _cdist(out: Output, a: Tensor, b: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    def norms(differences: Tensor, block: slice) -> Tensor:
        if p == 0:  # Unlike in a norm, a NaN does not count as one element.
            return td.minimum(td.ceil(abs(differences)), 1).sum(-1)
        if p == math.inf:  # The distance between rows without elements is 0.
            differences = td.pad(differences, [*[(0, 0)] * (differences.ndim - 1), (0, 1)])
        return td.linalg.vector_norm(differences, axis=-1, ord=p)

    return _map_differences(norms, out.widened.cast(a), out.widened.cast(b))


def _slopes(differences: Tensor, distances: Tensor, p: float) -> Any:
    """Return the derivative of each distance with respect to each of its differences."""
    if p == 0:
        return td.zeros_like(differences)
    if p == 1:
        return td.sign(differences)
    if p == math.inf:
        return td.where(abs(differences) == distances, td.sign(differences), 0)
    ratios = differences / distances
    return td.where(differences == 0, 0, ratios if p == 2 else td.copysign(abs(ratios) ** (p - 1), ratios))


@lowers("_cdist_backward")
def _cdist_backward(out: Output, gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    def gradients(differences: Tensor, block: slice) -> Any:
        return (gradient[..., block, :, None] * _slopes(differences, distances[..., block, :, None], p)).sum(-2)

    return _map_differences(gradients, out.widened.cast(a), out.widened.cast(b))


def _pair_index(first: Tensor, second: Tensor, rows: Size) -> Tensor:
    """Return the position of the pair of rows `first < second` in the result of `pdist`."""
    return first * (2 * rows - 1 - first) // 2 + second - first - 1


@lowers("_pdist_forward")
def _pdist(out: Output, x: Tensor, p: float = 2) -> Tensor:
    rows = x.shape[0]
    positions, pairs = td.arange(rows, device=x.device), td.arange(rows * (rows - 1) // 2, device=x.device)
    starts = _pair_index(positions, positions + 1, rows)
    first = td.searchsorted(starts, pairs, side="right") - 1
    return _cdist(out, x, x, p)[first, pairs - starts[first] + first + 1]


@lowers("_pdist_backward")
def _pdist_backward(out: Output, gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    column = td.arange(x.shape[0], device=x.device)
    row = column[:, None]
    index = td.where(row == column, -1, _pair_index(td.minimum(row, column), td.maximum(row, column), x.shape[0]))
    gradient, distances = (td.pad(pairs, [(0, 1)])[index] for pairs in (gradient, distances))
    return _cdist_backward(out, gradient, x, x, p, distances)
