"""The entry points of the CPU's scans, for the dispatcher and for plans."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.tensor import TensorType
from tensord_service.backends.cpu import scan_kernels, scan_plan
from tensord_service.backends.cpu.arrays import NumpyArrays
from tensord_service.dispatch import tracing
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.scan_lines import check_carry, lines_of

_lines_of = functools.lru_cache(maxsize=1024)(lines_of)  # Tensors with the same layout share their `meta`.


def scan(arrays: NumpyArrays, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    return specialize(arrays, op, arguments, op.infer(arguments))(op.operands(arguments))


def specialize(
    arrays: NumpyArrays, op: Op, arguments: Arguments, types: Sequence[TensorType]
) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    """Return the kernel for operands of these dtypes and shapes."""
    dim, reverse, dtype = arguments["dim"], arguments["reverse"], types[0].dtype
    names = [name for name in op.tensor_parameters if isinstance(arguments[name], Tensor)]
    starts_new_carry, kernel = arguments["carry"] is True, scan_kernels.kernel_for(op.name, dtype)

    def run(operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x, resets, carry = operands[0], None, None
        lines = _lines_of(x.meta, dim)
        if "reset" in names:
            resets = np.broadcast_to(operands[names.index("reset")].data, x.shape)
        if "carry" in names:
            carry = operands[names.index("carry")].data
            check_carry(op.name, carry, lines.order[lines.dim])
        elif starts_new_carry:
            carry = np.broadcast_to(np.zeros((), types[-1].dtype), types[-1].shape)

        scan_call = scan_plan.Scan(kernel, x.data, lines, dtype, reverse, arrays.result_pool, resets, carry)
        scan_call.run(arrays.threads)
        if tracing.is_active():
            tracing.annotate(op, path=lines.path, casts=scan_call.casts())
        return [arrays.wrap(result) for result in scan_call.results]

    return run
