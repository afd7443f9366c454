"""The ops. Each is defined once, in the module of its family."""

import difflib

from tensord.spec.errors import NotFoundError, show
from tensord.spec.ops import scans
from tensord.spec.ops.definition import Op

OPS: dict[str, Op] = {op.name: op for family in (scans,) for op in vars(family).values() if isinstance(op, Op)}


def find_op(name: str) -> Op:
    if name in OPS:
        return OPS[name]
    near = difflib.get_close_matches(name[:100], OPS, n=1)
    advice = f"did you mean {near[0]}?" if near else "GET /v1/ops lists them"
    raise NotFoundError(f"there is no op {show(name)}; {advice}")
