"""Lowerings of the embedding tables: look-ups, bags of look-ups, and their gradients."""

import math
from typing import Any, NamedTuple

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import MissingKernelError
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import checked, non_negative
from tensord.torch._aten.indexing import add_along
from tensord.torch._aten.table import Output, lowers

_SUM, _MEAN, _MAX = range(3)


@lowers("embedding")
def _embedding(out: Output, weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> Tensor:
    return td.take(weight, non_negative(indices), axis=0)


def _row_totals(rows: Tensor, positions: Tensor, count: int) -> Tensor:
    return add_along(td.zeros((count, *rows.shape[1:]), dtype=rows.dtype, device=rows.device), 0, positions, rows)


@lowers("embedding_dense_backward")
def _embedding_backward(
    out: Output, gradient: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    indices = indices.reshape(-1)
    rows = gradient.reshape(indices.size, gradient.shape[-1])
    if scale_grad_by_freq:
        rows = out.widened.cast(rows)
        rows = rows / _row_totals(td.ones_like(rows[:, :1]), indices, num_weights)[indices]
    if padding_idx >= 0:
        rows = td.where((indices == padding_idx)[:, None], 0, rows)
    return _row_totals(rows, indices, num_weights)


@lowers("embedding_renorm")
def _renormalize(out: Output, weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    indices = indices.reshape(-1)
    rows = out.widened.cast(weight[indices])
    norms = td.linalg.vector_norm(rows, axis=1, keepdims=True, ord=norm_type)
    return td.setitem(weight, (indices,), td.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


class _Bags(NamedTuple):
    """For each index, its bag and whether it counts. For each bag, the number of indices that count."""

    numbers: Tensor
    is_counted: Tensor
    sizes: Tensor


def _find_bags(indices: Tensor, offsets: Tensor, count: int, padding_idx: int) -> _Bags:
    ends = td.concat([offsets, td.full(1, indices.size, device=indices.device)])
    is_valid = td.all(td.diff(ends) >= 0) & td.all(offsets[:1] == 0)
    ends = checked(ends, is_valid, "offsets must start at 0, ascend, and not exceed the number of indices")
    numbers = td.searchsorted(ends[1 : count + 1], td.arange(indices.size, device=indices.device), side="right")
    is_counted = (numbers < count) & (indices != padding_idx)
    return _Bags(numbers, is_counted, _row_totals(is_counted.astype(dtypes.int64), numbers, count + 1)[:count])


@lowers("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    out: Output,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Tensor]:
    count = offsets.size - include_last_offset
    bags = _find_bags(indices, offsets, count, padding_idx)
    rows = out.widened.cast(_embedding(out, weight, indices))
    if mode == _MAX:
        values, chosen = _bag_maxima(rows, indices, offsets[:count], bags)
        return [values, *_fitted(out, bags.numbers, bags.sizes), chosen]

    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    totals = _row_totals(td.where(bags.is_counted[:, None], rows, 0), bags.numbers, count + 1)[:count]
    values = totals / td.maximum(bags.sizes, 1)[:, None] if mode == _MEAN else totals
    return [values, *_fitted(out, bags.numbers, bags.sizes, bags.sizes)]


def _fitted(out: Output, *results: Tensor) -> list[Tensor]:
    """Cut or pad the auxiliary results to the lengths that PyTorch expects, which depend on its choice of kernel.

    The lowerings of the backward ops find the bags again, and do not read these.
    """
    lengths = [example.shape[0] for example in out.examples[1:]]
    return [
        td.pad(x, [(0, length)])[:length] if type(length) is int else x
        for x, length in zip(results, lengths, strict=False)
    ]


def _bag_maxima(rows: Tensor, indices: Tensor, starts: Tensor, bags: _Bags) -> tuple[Tensor, Tensor]:
    """Scan each bag backwards, so that its first maximum ends up at its start. An empty bag gives zeros.

    As in PyTorch, a NaN is ignored unless it is in the bag's first row.
    """
    changes = td.diff(td.pad(bags.numbers, [(1, 2)], constant_values=-1)) != 0
    is_leading = td.cumsum(bags.is_counted, 0, reset=changes[:-2]) == 1
    competes = bags.is_counted[:, None] & (is_leading[:, None] | ~td.isnan(rows))
    rows = td.pad(td.where(competes, rows, -math.inf), [(0, 1), (0, 0)])  # The extra row is an empty last bag's start.
    values, positions = td.cummax(rows, 0, reverse=True, reset=changes[1:, None])
    is_filled = (bags.sizes > 0)[:, None]
    return td.where(is_filled, values[starts], 0), td.where(is_filled, td.pad(indices, [(0, 1)])[positions[starts]], 0)


def _gradient_of_each_index(gradient: Tensor, bags: _Bags) -> Tensor:
    return td.where(bags.is_counted[:, None], td.pad(gradient, [(0, 1), (0, 0)])[bags.numbers], 0)


@lowers("_embedding_bag_backward")
def _embedding_bag_backward(
    out: Output,
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    maximum_indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    if sparse:
        raise MissingKernelError("tensord lacks sparse gradients; use sparse=False")
    bags = _find_bags(indices, offsets, gradient.shape[0], padding_idx)
    gradient = out.widened.cast(gradient)
    if mode == _MAX:
        zeros = td.zeros((num_weights, gradient.shape[1]), dtype=gradient.dtype, device=out.device)
        return td.scatter_add(zeros, 0, maximum_indices, td.where((bags.sizes > 0)[:, None], gradient, 0))

    if mode == _MEAN:
        gradient = gradient / out.widened.cast(td.maximum(bags.sizes, 1))[:, None]
    rows = _gradient_of_each_index(gradient, bags)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    return _embedding_backward(out, rows, indices, num_weights, -1, scale_grad_by_freq)


@lowers("_embedding_bag_per_sample_weights_backward")
def _per_sample_weights_backward(
    out: Output,
    gradient: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    bags = _find_bags(indices, offsets, gradient.shape[0], padding_idx)
    return td.sum(_gradient_of_each_index(out.widened.cast(gradient), bags) * weight[indices], axis=1)
