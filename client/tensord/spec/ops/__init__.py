"""The registry of ops. Each op is defined once, in the module that its family is named after."""

import difflib

from tensord.spec import evaluation
from tensord.spec.errors import NotFoundError, show
from tensord.spec.ops import (
    casts,
    checks,
    creation,
    elementwise,
    fft,
    generators,
    gradients,
    groups,
    indexing,
    joining,
    layers,
    linalg,
    masks,
    neural,
    products,
    random,
    recurrences,
    reductions,
    rolling,
    scans,
    sorting,
    statistic_steps,
    statistics,
    views,
    window_steps,
    windows,
)
from tensord.spec.ops.definition import Op, Tag, op_of

__all__ = ["BACKEND_OPS", "OPS", "find_op"]

_FAMILIES = (
    scans, rolling, recurrences, groups, elementwise, casts, creation, random, views, joining, indexing, reductions,
    sorting, statistics, products, linalg, fft, neural, windows, masks, gradients, statistic_steps, checks,
    generators,
    layers, window_steps,
)  # fmt: skip
_defined = [op_of(value) for family in _FAMILIES for value in vars(family).values() if hasattr(value, "op")]
OPS: dict[str, Op] = evaluation.OPS
OPS.update({op.name: op for family in _FAMILIES for op in _defined if family.__name__.endswith(f".{op.family}")})

# The primitives for which each backend needs a kernel.
BACKEND_OPS = [op for op in OPS.values() if not op.is_composite and Tag.BACKEND_INDEPENDENT not in op.tags]

# The Array API standard has these both in its main namespace and in `linalg`.
_ALIASES = {f"linalg.{name}": OPS[name] for name in ("matmul", "matrix_transpose", "tensordot", "vecdot")}


def find_op(name: str) -> Op:
    """Return the op with this name, or raise a `NotFoundError` that suggests a similar name."""
    if op := OPS.get(name) or _ALIASES.get(name):
        return op
    matches = difflib.get_close_matches(name[:100], OPS, n=1)
    advice = f"did you mean {matches[0]}?" if matches else "GET /v1/ops lists them"
    raise NotFoundError(f"there is no op {show(name)}; {advice}")
