"""The layout that a result takes from its operands. Kernels and explanations share it, so it holds at every size."""

from collections.abc import Callable, Iterable, Sequence

from tensord.spec.sizes import statically_equal
from tensord.spec.symbolic.guards import is_larger_stride


def stride_order(*operands: Sequence[int]) -> list[int]:
    """The dims from the slowest to the fastest, by the strides of some operands, where 0 says nothing.

    As in NumPy's iterator, from the last dim on, a dim moves behind another unless an operand has them row-major.
    """
    return _sorted(reversed(range(len(operands[0]))), operands, lambda own, other: is_larger_stride(other, own))[::-1]


def concat_order(*operands: Sequence[int]) -> list[int]:
    """NumPy's `concatenate` starts from the first dim, which matters where strides conflict or say nothing."""
    return _sorted(range(len(operands[0])), operands, is_larger_stride)


def _sorted(dims: Iterable[int], operands: Sequence[Sequence[int]], passes: Callable[[int, int], bool]) -> list[int]:
    steps = [[-stride if is_larger_stride(0, stride) else stride for stride in strides] for strides in operands]
    order: list[int] = []
    for dim in dims:
        place = len(order)
        for position, other in reversed(list(enumerate(order))):
            votes = [
                passes(s[dim], s[other])
                for s in steps
                if not (statically_equal(s[dim], 0) or statically_equal(s[other], 0))
            ]
            if not all(votes):
                break
            place = position if votes else place
        order.insert(place, dim)
    return order
