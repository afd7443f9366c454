"""The scans' entry on the CPU."""

from collections.abc import Sequence

import numpy as np

from tensord.spec.ops.definition import Arguments, Op
from tensord_service.backends.cpu import scan_kernels, scan_plan
from tensord_service.backends.cpu.arrays import NumpyArrays
from tensord_service.backends.scan_lines import check_carry, lines_of
from tensord_service.dispatch import notes
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor


def scan(arrays: NumpyArrays, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    x: Tensor = arguments["x"]
    types, lines = op.infer(arguments), lines_of(x.meta, arguments["dim"])
    reset, given, carry = arguments["reset"], arguments["carry"], None
    if isinstance(given, Tensor):
        carry = given.data
        check_carry(op.name, carry, lines.order[lines.dim])
    elif given:
        carry = np.broadcast_to(np.zeros((), types[-1].dtype), types[-1].shape)
    resets = None if reset is None else np.broadcast_to(reset.data, x.shape)
    dtype = types[0].dtype
    kernel = scan_kernels.kernel_for(op.name, dtype)
    planned = scan_plan.Scan(kernel, x.data, lines, dtype, arguments["reverse"], arrays.result_pool, resets, carry)
    planned.run(arrays.threads)
    if notes.wanted():
        notes.add(op, path=lines.path, casts=planned.casts())
    return [arrays.wrap(result) for result in planned.results]
