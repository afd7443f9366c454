"""Sums of products. Each is a `matmul` in the end."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from tensord.spec import dtypes
from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.ops import elementwise, linalg, reductions, views
from tensord.spec.ops.definition import MATRIX, SQUARE, Tag, composite, primitive
from tensord.spec.promotion import common_dtype, promote
from tensord.spec.sizes import are_equal, broadcast, require, wrap_axes
from tensord.spec.tensor import Tensor, TensorType

__all__ = ["einsum", "matmul", "tensordot", "vecdot"]


def _matmul(x1: Tensor, x2: Tensor) -> tuple[TensorType]:
    a, b = x1.shape, x2.shape
    if not (a and b):
        raise InvalidArgumentError(f"the shapes are {a} and {b}, and a 0-d tensor has no rows; use multiply")
    require(a[-1] == b[-2:][0], lambda: f"the shapes {a} and {b} do not meet: {a[-1]} columns, {b[-2:][0]} rows")
    shape = (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    return (TensorType(shape, promote(x1.dtype, x2.dtype)),)


@primitive(_matmul, Tag.AUTOCAST_LOW, x1=SQUARE, x2=MATRIX)
def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The matrix product, `x1 @ x2`. Leading dims broadcast. A vector is a row on the left, a column on the right."""


@composite(Tag.AUTOCAST_LOW, x1=SQUARE, x2=MATRIX, axes=1)
def tensordot(x1: Tensor, x2: Tensor, /, *, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """The sum of products over the last `axes` dims of `x1` and the first of `x2`, or over two lists of dims."""
    if isinstance(axes, int) and 0 <= axes <= min(x1.ndim, x2.ndim):
        axes = (range(-axes, 0), range(axes))
    if isinstance(axes, int) or len(axes) != 2:
        raise InvalidArgumentError(f"axes is {show(axes)}; use 0 to {min(x1.ndim, x2.ndim)}, or two lists of axes")
    first, second = wrap_axes(axes[0], x1.ndim), wrap_axes(axes[1], x2.ndim)
    sizes, others = [x1.shape[d] for d in first], [x2.shape[d] for d in second]
    require(are_equal(sizes, others), lambda: f"the dims to sum over have the sizes {sizes} and {others}")
    left, right = [d for d in range(x1.ndim) if d not in first], [d for d in range(x2.ndim) if d not in second]
    product = matmul(_grouped(x1, left, first), _grouped(x2, second, right))
    return product.reshape([x1.shape[d] for d in left] + [x2.shape[d] for d in right])


def _grouped(x: Tensor, *groups: Sequence[int]) -> Tensor:
    """`x` with each group of its dims made one."""
    ordered = views.permute_dims(x, [dim for group in groups for dim in group])
    return ordered.reshape([math.prod([x.shape[dim] for dim in group]) for group in groups])


@composite(Tag.AUTOCAST_LOW, x1=MATRIX, x2=[1.0, 0.0, 1.0])
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The dot product of vectors along `axis`, with `x1` conjugated. The other dims broadcast."""
    a, b = views.moveaxis(x1, axis, -1), views.moveaxis(x2, axis, -1)
    require(a.shape[-1] == b.shape[-1], lambda: f"the vectors have {a.shape[-1]} and {b.shape[-1]} elements")
    return matmul(elementwise.conj(a)[..., None, :], b[..., None])[..., 0, 0]


_TERM = re.compile(r"([a-zA-Z]*)(?:(\.\.\.)([a-zA-Z]*))?")
_MAX_OPERANDS = 64

# A label is a letter, or for a dim under `...` its position from the right, as a number in text.
Labels = list[str]


def _labels(term: str, rank: int | None, spare: int = 0) -> Labels:
    """For an operand of this rank; or for the result, whose `...` stands for `spare` dims."""
    if not (match := _TERM.fullmatch(term)):
        raise InvalidArgumentError(f"the term {show(term)} may hold only letters and one ...")
    before, dots, after = match.groups("")
    named = len(before) + len(after)
    if rank is not None and (named > rank or (named < rank and not dots)):
        raise InvalidArgumentError(f"the term {show(term)} does not fit an operand of {rank} dims")
    count = (spare if rank is None else rank - named) if dots else 0
    return [*before, *map(str, reversed(range(count))), *after]


def _parse(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if given.count(",") + 1 != len(operands) or len(operands) > _MAX_OPERANDS:
        raise InvalidArgumentError(
            f"{show(subscripts)} needs a term for each of {len(operands)} operands, and takes 1 to {_MAX_OPERANDS}"
        )
    terms = [_labels(term, x.ndim) for term, x in zip(given.split(","), operands, strict=True)]
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        wanted = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    result = _labels(wanted, None, sum(label.isdigit() for label in counts))
    if len(set(result)) < len(result) or not counts.keys() >= set(result):
        raise InvalidArgumentError(f"the result {show(wanted)} must name distinct dims that the operands have")
    return terms, result


def _simplified(x: Tensor, labels: Labels, needed: set[str]) -> tuple[Tensor, Labels]:
    """Take the diagonal of a label that repeats, and sum over those that nothing else has."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [dim for dim, label in enumerate(labels) if label == repeated[0]][:2]
        square = views.moveaxis(x, pair, (-2, -1))
        require(square.shape[-2] == square.shape[-1], lambda: "the dims of a repeated label differ in size")
        x, labels = linalg.diagonal(square), [label for d, label in enumerate(labels) if d not in pair] + repeated[:1]
    if lone := tuple([dim for dim, label in enumerate(labels) if label not in needed]):
        x = reductions.any(x, axis=lone) if x.dtype == dtypes.bool_ else reductions.sum(x, axis=lone, dtype=x.dtype)
    return x, [label for label in labels if label in needed]


def _contracted(a: Tensor, left: Labels, b: Tensor, right: Labels, needed: set[str]) -> tuple[Tensor, Labels]:
    sizes = dict(zip(left, a.shape, strict=True))
    for label, size in zip(right, b.shape, strict=True):
        [sizes[label]] = broadcast((sizes.get(label, 1),), (size,))
    a, b = views.broadcast_to(a, [sizes[n] for n in left]), views.broadcast_to(b, [sizes[n] for n in right])
    batch, summed = ([n for n in left if n in right and (n in needed) == is_kept] for is_kept in (True, False))
    rows, columns = [n for n in left if n not in right], [n for n in right if n not in left]
    a = _grouped(a, *[[left.index(n) for n in group] for group in (batch, rows, summed)])
    b = _grouped(b, *[[right.index(n) for n in group] for group in (batch, summed, columns)])
    labels = batch + rows + columns
    return (a @ b if summed else a * b).reshape([sizes[n] for n in labels]), labels


@composite(Tag.AUTOCAST_LOW, subscripts="ij,jk->ik", operands=[SQUARE, MATRIX])
def einsum(subscripts: str, /, *operands: Tensor) -> Tensor:
    """A sum of products in Einstein's notation, as in NumPy. Operands are contracted from left to right."""
    terms, result = _parse(subscripts, operands)
    dtype = common_dtype(*[x.dtype for x in operands])
    total, labels = operands[0], Labels()
    for position, operand in enumerate(operands):
        later = {*result, *[label for term in terms[position + 1 :] for label in term]}
        x, own = _simplified(operand.astype(dtypes.compute_dtype(dtype)), terms[position], later | set(labels))
        total, labels = _contracted(total, labels, x, own, later) if position else (x, own)
    return views.permute_dims(total, [labels.index(label) for label in result]).astype(dtype)
