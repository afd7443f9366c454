"""Choose a result's dim order from its operands' strides. Kernels and `/v1/explain` share these rules."""

from collections.abc import Callable, Iterable, Sequence

from tensord.spec.sizes import statically_equal
from tensord.spec.symbolic.guards import is_larger_stride


def stride_order(*operands: Sequence[int]) -> list[int]:
    """Return the dims from the slowest to the fastest, given the operands' strides. A stride of 0 is ignored.

    As in NumPy's iterator, dims are placed from the last one on, and a dim becomes faster than another unless some
    operand has the two in row-major order.
    """
    dims = reversed(range(len(operands[0])))
    return _sorted(dims, operands, lambda stride, other: is_larger_stride(other, stride))[::-1]


def concat_order(*operands: Sequence[int]) -> list[int]:
    """Return the dim order of NumPy's `concatenate`.

    It places dims from the first one on, which matters where the operands' strides conflict or are 0.
    """
    return _sorted(range(len(operands[0])), operands, is_larger_stride)


def _sorted(dims: Iterable[int], operands: Sequence[Sequence[int]], precedes: Callable[[int, int], bool]) -> list[int]:
    """Sort dims by insertion.

    A dim moves ahead of another if `precedes` holds for every operand that orders the two.
    """
    magnitudes = [[-stride if is_larger_stride(0, stride) else stride for stride in strides] for strides in operands]
    order: list[int] = []
    for dim in dims:
        insert_at = len(order)
        for position, other in reversed(list(enumerate(order))):
            votes = [
                precedes(s[dim], s[other])
                for s in magnitudes
                if not (statically_equal(s[dim], 0) or statically_equal(s[other], 0))
            ]
            if not all(votes):
                break
            insert_at = position if votes else insert_at
        order.insert(insert_at, dim)
    return order
