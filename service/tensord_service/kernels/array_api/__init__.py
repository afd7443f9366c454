"""Kernels that need only the Array API standard, and never write to an array.

Where the standard leaves a result open, as for the place of NaN in a sort, they do not ask the library for it. They do
take two things for granted: integers wrap, in arithmetic and in casts, and a copy keeps a float's bits.
"""

from collections.abc import Sequence

from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.elementwise import Elementwise
from tensord.spec.tensor import TensorType
from tensord_service.kernels.array_api import (
    creation,
    elementwise,
    fft,
    indexing,
    linalg,
    manipulation,
    reductions,
    scans,
    sorting,
)
from tensord_service.kernels.namespace import Function, Namespace, Native

FUNCTIONS: dict[str, Function] = {
    **creation.FUNCTIONS,
    **manipulation.FUNCTIONS,
    **reductions.FUNCTIONS,
    **fft.FUNCTIONS,
    **indexing.FUNCTIONS,
    **linalg.FUNCTIONS,
    **scans.FUNCTIONS,
    **sorting.FUNCTIONS,
}


def serves(op: Op) -> bool:
    return isinstance(op.rule, Elementwise) or op.name in FUNCTIONS


def compute(ns: Namespace, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[Native]:
    """`arguments` has the library's arrays for tensors, and no `device`. `types` is what the op's rule gave."""
    if isinstance(op.rule, Elementwise):
        results = elementwise.compute(ns, op, [arguments[name] for name in op.tensor_parameters])
    else:
        results = FUNCTIONS[op.name](ns, types[0], **arguments)
    results = results if isinstance(results, tuple) else (results,)
    return [ns.cast(result, kind.dtype) for result, kind in zip(results, types, strict=True)]
