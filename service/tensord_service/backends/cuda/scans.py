"""The kernel of the five scans on a GPU. It packs the parameters of the CUDA kernels, and launches them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import Shape
from tensord_service.backends.cuda.compiler import THREADS, ceil_div, pack_integers
from tensord_service.backends.cuda.device import CudaDevice, address
from tensord_service.backends.cuda.driver import Memory
from tensord_service.backends.cuda.scan_plan import PARTIAL_BYTES, ScanSpec, gather_source, plan_scan
from tensord_service.dispatch import tracing
from tensord_service.dispatch.casting import Operands, needs_dynamic_casting
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.scan_lines import Lines, cast_entries, check_carry, lines_of
from tensord_service.shapes.meta import ShapeMeta
from tensord_service.shapes.traversal import merged_dims

_LAYOUT_BYTES = 16 + 64 * 16  # of `Layout` in layouts.cu


class _Declared(NamedTuple):
    arguments: tuple[DType, ...]
    results: tuple[DType, ...] = ()


def run(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    scan = Scan(op, arguments)
    if tracing.is_active():
        tracing.annotate(op, path=scan.path, casts=scan.casts)
    return scan.device.run(scan.launch)


class Scan:
    """One call of a scan. The constructor compiles the kernel on the caller's thread, so the GPU's is not held up."""

    def __init__(self, op: Op, arguments: Arguments) -> None:
        self._x = x = arguments["x"]
        self._reset: Tensor | None = arguments["reset"]
        self._direction = -1 if arguments["reverse"] else 1
        self._types = op.infer(arguments)
        self.device: CudaDevice = x.data.device
        self._lines = lines = lines_of(x.meta, arguments["dim"])
        carry = arguments["carry"]
        self._spec = ScanSpec(
            op.name, x.dtype, self._types[0].dtype, lines.path == "strided", self._reset is not None, carry is not False
        )
        casts = needs_dynamic_casting(_Declared((self._spec.dtype,)), Operands((x.dtype,)))
        self.path, self.casts = lines.path, cast_entries([("x", x.dtype, self._spec.dtype)] if casts else [])
        self._earlier = _gather(op, carry, lines) if isinstance(carry, Tensor) and carry.meta.numel else None
        if x.meta.numel:
            self.plan = plan_scan(self._spec, lines.folded, self.device.driver.multiprocessors)
            self._compiled = self.device.driver.compile(self.plan.variant.source())
            self._layouts = b"".join(
                _layout(operand, x.shape, lines) for operand in (x, x if self._reset is None else self._reset)
            )

    def launch(self) -> list[Tensor]:
        """Queue the kernels on the stream, and return their results. Call this on the GPU's thread."""
        metas = [_packed(result.shape, self._lines) for result in self._types]
        sizes = [meta.numel * result.dtype.itemsize for meta, result in zip(metas, self._types, strict=True)]
        if self._x.meta.numel:
            outputs = [self.device.allocate(size) for size in sizes]
            self._launch(outputs)
        else:  # only a carry can have elements, and it is returned unchanged
            outputs = [self.device.allocate(0) for _ in sizes[:-1]]
            zeros = np.broadcast_to(np.uint8(0), sizes[-1])
            outputs.append(self.device.copy_from_host(zeros) if self._earlier is None else self._earlier)
        return [
            self.device.tensor(memory, result.dtype, meta)
            for memory, result, meta in zip(outputs, self._types, metas, strict=True)
        ]

    def _launch(self, outputs: list[Memory]) -> None:
        device, plan, (outer, n, inner) = self.device, self.plan, self._lines.folded
        # This memory returns to the pool at once. That is safe, since its next user comes later on the same stream.
        partials = device.allocate(outer * plan.pieces * inner * PARTIAL_BYTES if plan.pieces > 1 else 0)
        resets = 0 if self._reset is None else address(self._reset)
        inputs = (address(self._x), resets, 0 if self._earlier is None else self._earlier.ptr)
        # For a result that the op does not have, any address will do, since the kernel never writes there.
        values, indices, carry = outputs[0], outputs[min(1, len(outputs) - 1)], outputs[-1]
        results = (values.ptr, indices.ptr, carry.ptr, partials.ptr)
        job = (
            pack_integers(*inputs, *results, outer, n, inner, plan.length, plan.pieces, self._direction) + self._layouts
        )
        for name in ("total", "scan") if plan.pieces > 1 else ("scan",):
            device.driver.launch(self._compiled, name, plan.blocks, THREADS, job)


def _gather(op: Op, carry: Tensor, lines: Lines) -> Memory:
    """Return a packed copy of a carry in the order of x's memory, or raise if its counts are invalid."""
    device: CudaDevice = carry.data.device
    outer, _, inner = lines.folded
    compiled, blocks = device.driver.compile(gather_source(carry.dtype)), ceil_div(outer * inner, THREADS)
    warps = blocks * THREADS // 32

    def launch() -> tuple[Memory, Memory]:
        gathered, faults = device.allocate(carry.meta.numel * carry.dtype.itemsize), device.allocate(warps)
        job = pack_integers(address(carry), gathered.ptr, faults.ptr, outer, inner) + _layout(carry, carry.shape, lines)
        device.driver.launch(compiled, "gather", blocks, THREADS, job)
        return gathered, faults

    gathered, faults = device.run(launch)
    if device.download(device.tensor(faults, dtypes.bool_, ShapeMeta((warps,), (1,)))).any():
        check_carry(op.name, device.download(carry), lines.order[lines.dim])
    return gathered


def _packed(shape: Shape, lines: Lines) -> ShapeMeta:
    """Return the metadata of a dense result whose dims lie in memory in the same order as x's."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(lines.order if shape else ()):
        strides[dim], step = step, step * max(shape[dim], 1)
    return ShapeMeta(shape, tuple(strides))


def _layout(tensor: Tensor, shape: Shape, lines: Lines) -> bytes:
    """Return the bytes of the `Layout` in layouts.cu for a tensor that is broadcast to `shape`."""
    unpadded = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.meta.strides, strict=True)]
    strides = [0] * (len(shape) - len(unpadded)) + unpadded
    dims = [(shape[d], strides[d]) for d in lines.order] if shape else []
    # The dims are merged where possible, since each further one costs a division for every element.
    columns, rows = merged_dims(dims[lines.dim + 1 :])[::-1], merged_dims(dims[: lines.dim + 1])[::-1]
    numbers = [number for dim in columns + rows for number in dim]
    return pack_integers(len(columns), len(rows), *numbers).ljust(_LAYOUT_BYTES, b"\0")
