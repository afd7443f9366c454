"""Splits a long graph into pieces, because XLA's compile time grows faster than the number of nodes.

A loop in the caller's code arrives unrolled. Cuts at a fixed distance would fall at a different point of its body each
time, so every piece would need compiling. Instead, a cut is repeated wherever the preceding nodes match those before an
earlier cut. The pieces of a loop are then identical, and share one executable.
"""

from collections import deque
from collections.abc import Sequence

from tensord_service.backends.xla.ir import Node

LONGEST = 1024  # The most nodes in a piece.
SHORTEST = 256  # The fewest nodes in any piece but the last.
_MASK = (1 << 64) - 1


def pieces(nodes: Sequence[Node]) -> deque[list[Node]]:
    if len(nodes) <= LONGEST:
        return deque([list(nodes)])
    result: deque[list[Node]] = deque([[]])
    rolling_hash, cuts = 0, set()
    for node in nodes:
        piece = result[-1]
        if len(piece) == LONGEST or (len(piece) >= SHORTEST and rolling_hash in cuts):
            cuts.add(rolling_hash)
            result.append(piece := [])
        piece.append(node)
        rolling_hash = (2 * rolling_hash + hash(node.label)) & _MASK  # The hash covers the last 64 nodes.
    return result
