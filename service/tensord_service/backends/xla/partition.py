"""Cut a long graph into pieces, since XLA's time to compile grows faster than the number of nodes.

A loop in the caller's code comes here unrolled. Cuts at a fixed distance would meet its body at another place each
time, and every piece would be a new one to compile. So a cut is made again wherever the same nodes precede it as
preceded an earlier one, and the pieces of a loop are then all alike.
"""

from collections import deque
from collections.abc import Sequence

from tensord_service.backends.xla.ir import Node

LONGEST = 1024  # nodes
SHORTEST = 256  # but for the last piece
_MASK = (1 << 64) - 1


def pieces(nodes: Sequence[Node]) -> deque[list[Node]]:
    if len(nodes) <= LONGEST:
        return deque([list(nodes)])
    found: deque[list[Node]] = deque([[]])
    context, cuts = 0, set()
    for node in nodes:
        piece = found[-1]
        if len(piece) == LONGEST or (len(piece) >= SHORTEST and context in cuts):
            cuts.add(context)
            found.append(piece := [])
        piece.append(node)
        context = (2 * context + hash(node.label)) & _MASK  # a node drops out of it 64 nodes later
    return found
