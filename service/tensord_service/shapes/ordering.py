"""The layout that a result takes from its operands. Kernels and explanations share it, so it holds at every size."""

from collections.abc import Sequence

from tensord.spec.sizes import alike
from tensord.spec.symbolic.guards import is_wider


def stride_order(*operands: Sequence[int]) -> list[int]:
    """The dims from the slowest to the fastest, by the strides of some operands, where 0 says nothing.

    As in NumPy, a dim moves ahead of another only if no operand has them in row-major order.
    """
    steps = [[-stride if is_wider(0, stride) else stride for stride in strides] for strides in operands]
    order: list[int] = []
    for dim in range(len(steps[0])):
        place = len(order)
        for position, other in reversed(list(enumerate(order))):
            votes = [is_wider(s[dim], s[other]) for s in steps if not (alike(s[dim], 0) or alike(s[other], 0))]
            if not all(votes):
                break
            place = position if votes else place
        order.insert(place, dim)
    return order
