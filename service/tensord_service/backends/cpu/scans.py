"""The scans' entry on the CPU."""

from collections.abc import Sequence

from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import wrap_dim
from tensord_service.backends.cpu import scan_kernels, scan_plan
from tensord_service.backends.cpu.arrays import NumpyArrays
from tensord_service.dispatch import notes
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor


def scan(arrays: NumpyArrays, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    x: Tensor = arguments["x"]
    dtype = op.infer(arguments)[0].dtype
    kernel = scan_kernels.kernel_for(op.name, dtype)
    dim = wrap_dim(arguments["dim"], x.shape)
    planned = scan_plan.Scan(kernel, x.data, x.meta, dim, dtype, arguments["reverse"], arrays.pool)
    planned.run(arrays.threads)
    if notes.wanted():
        notes.add(op, path=planned.path, casts=planned.casts())
    return [arrays.wrap(result) for result in planned.results]
