"""Remember the service's answers to small reads that a loop repeats with the same data.

Models ask questions such as `mask.all()` in the middle of a step. Each would otherwise cost a request, and would split
the step in two.
"""

import hashlib

from tensord._lazy.batches import Batch
from tensord._lazy.graph import SMALL_BYTES, Node, Value
from tensord.spec.dtypes import Array

_MAX_ANSWERS, _MAX_ANSWER_BYTES, _MAX_OPS = 1024, 64, 32


class RepeatedReads:
    """The answers of one connection, by a digest of the steps and of all the data that they read."""

    def __init__(self) -> None:
        self._answers: dict[bytes, Array] = {}

    def recall(self, value: Value) -> bytes | None:
        """Give a pending value its data if that is known. Return its key, or None if it cannot be remembered."""
        if value.nbytes > _MAX_ANSWER_BYTES or not _follows_from_local_data(value):
            return None
        batch = Batch([], value)
        if not batch.fetch:  # One of its steps has failed before.
            return None
        inputs = {batch.encoded.names[name]: x for name, x in batch.inputs.items()}
        types = [(name, x.device, x.dtype.name, x.shape) for name, x in inputs.items()]
        digest = hashlib.sha256(f"{batch.encoded.in_full()}{types}{batch.encoded.names[value.name]}".encode())
        for x in inputs.values():
            assert x.local is not None
            digest.update(x.local.tobytes())

        if (answer := self._answers.get(key := digest.digest())) is not None:
            value.local = answer
            value.finish()
        return key

    def remember(self, key: bytes | None, value: Value) -> None:
        if key is not None and value.local is not None:
            if len(self._answers) >= _MAX_ANSWERS:
                self._answers.clear()
            self._answers[key] = value.local


def _follows_from_local_data(value: Value) -> bool:
    """Return whether a few ops, which no mode is watching, compute a value from small values that the client holds."""
    nodes: set[Node] = set()
    unvisited = [value]
    while unvisited:
        x = unvisited.pop()
        if (node := x.node) is None:
            if x.local is None or x.nbytes > SMALL_BYTES:
                return False
        elif node not in nodes:
            if node.scope is not None or len(nodes) == _MAX_OPS:
                return False
            nodes.add(node)
            unvisited += node.operands
    return True
