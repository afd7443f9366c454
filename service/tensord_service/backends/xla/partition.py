"""Splits a long graph into pieces, because XLA's compile time grows faster than the number of nodes.

A loop in the caller's code arrives unrolled. Cuts at a fixed distance would fall at a different point of its body each
time, so every piece would need compiling. Instead, a cut is repeated wherever the preceding nodes match those before an
earlier cut. The pieces of a loop are then identical, and share one executable.
"""

from collections import deque
from collections.abc import Sequence

from tensord_service.backends.xla.ir import Node

MAX_NODES = 1024
MIN_NODES = 256  # The last piece may have fewer.
_MASK = (1 << 64) - 1


def pieces(nodes: Sequence[Node]) -> deque[list[Node]]:
    if len(nodes) <= MAX_NODES:
        return deque([list(nodes)])
    result: deque[list[Node]] = deque([[]])
    rolling_hash, cuts = 0, set()
    for node in nodes:
        piece = result[-1]
        if len(piece) == MAX_NODES or (len(piece) >= MIN_NODES and rolling_hash in cuts):
            cuts.add(rolling_hash)
            result.append(piece := [])
        piece.append(node)
        rolling_hash = (2 * rolling_hash + hash(node.label)) & _MASK  # The hash covers the last 64 nodes.
    return result
