"""Portable kernels for the primitives, written against the Array API standard alone.

To add a kernel, write a function `(ns, result, **arguments)` in its family's module and list it in that module's
`FUNCTIONS`. Every backend then runs it, unless the backend has a faster one.

- `ns` is a `Namespace`, and `ns.xp` is the array library.
- `result` has the shape and dtype of the op's first result. The caller casts each result to its declared dtype.
- The arguments have the library's arrays in place of tensors. For an op with an `Elementwise` rule, they have already
  been cast to one dtype.
- A kernel never writes to an array. If it reads values in Python, as `if xp.any(x)` does, `xla` runs it on the host.

Where the standard leaves a result open, as for the position of NaN in a sort, the kernels do not rely on the library.
They do assume two things: integers wrap around in arithmetic and in casts, and a copy keeps the bits of a float.
"""

from collections.abc import Sequence

from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.elementwise import Elementwise
from tensord.spec.sizes import broadcast
from tensord.spec.tensor import TensorType
from tensord_service.kernels.array_api import (
    creation,
    elementwise,
    elimination,
    fft,
    generators,
    indexing,
    linalg,
    manipulation,
    recurrences,
    reductions,
    scans,
    sorting,
    statistics,
)
from tensord_service.kernels.namespace import Function, Namespace, Native
from tensord_service.kernels.promotion import is_identity, promote_operands

_FAMILIES = (
    creation, elementwise, elimination, fft, indexing, linalg, manipulation, recurrences, reductions, scans, sorting,
    statistics, generators,
)  # fmt: skip
FUNCTIONS: dict[str, Function] = {name: function for family in _FAMILIES for name, function in family.FUNCTIONS.items()}


def has_kernel(op: Op) -> bool:
    return isinstance(op.rule, Elementwise) or op.name in FUNCTIONS


def compute(ns: Namespace, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[Native]:
    """Run an op's kernel, and cast its results to the dtypes in `types`. `arguments` must not include `device`."""
    if isinstance(op.rule, Elementwise):
        results = _compute_elementwise(ns, op, [arguments[name] for name in op.tensor_parameters])
    else:
        results = FUNCTIONS[op.name](ns, types[0], **arguments)
    results = results if isinstance(results, tuple) else (results,)
    return [ns.cast(result, expected.dtype) for result, expected in zip(results, types, strict=True)]


def call_elementwise(ns: Namespace, op: Op, *operands: Native) -> Native:
    """Call the kernel that `FUNCTIONS` has for an elementwise op, on arrays of one dtype."""
    types = [ns.type_of(operand) for operand in operands]
    result = TensorType(broadcast(*[x.shape for x in types]), op.rule.dtypes(*types)[1])  # type: ignore[attr-defined]
    return FUNCTIONS[op.name](ns, result, **dict(zip(op.tensor_parameters, operands, strict=True)))


def _compute_elementwise(ns: Namespace, op: Op, operands: Sequence[Native]) -> Native:
    types = [ns.type_of(operand) for operand in operands]
    if len(types) == 1 and is_identity(op, types[0].dtype):
        return operands[0]

    operands = promote_operands(op, operands, types, ns.cast)
    if op.name in FUNCTIONS:
        return call_elementwise(ns, op, *operands)
    return elementwise.call_by_name(ns, op, operands)
