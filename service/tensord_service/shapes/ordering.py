"""The layout that a result takes from its operands. Kernels and explanations share it, so it holds at every size."""

from collections.abc import Sequence

from tensord.spec.sizes import alike
from tensord.spec.symbolic.guards import is_wider


def stride_order(*operands: Sequence[int]) -> list[int]:
    """The dims from the slowest to the fastest, by the strides of some operands, where 0 says nothing.

    As in NumPy's iterator, from the last dim on, a dim moves behind another unless an operand has them row-major.
    """
    steps = [[-stride if is_wider(0, stride) else stride for stride in strides] for strides in operands]
    order: list[int] = []
    for dim in reversed(range(len(steps[0]))):
        place = 0
        for position, other in enumerate(order):
            votes = [is_wider(s[other], s[dim]) for s in steps if not (alike(s[dim], 0) or alike(s[other], 0))]
            if not all(votes):
                break
            place = position + 1 if votes else place
        order.insert(place, dim)
    return order
