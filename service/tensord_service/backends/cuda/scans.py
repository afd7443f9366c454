"""One scan on a card: choose a path by the layout, and launch its plan."""

import struct
from typing import NamedTuple

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import Shape
from tensord_service.backends.cuda.device import CudaDevice
from tensord_service.backends.cuda.driver import Memory
from tensord_service.backends.cuda.scan_plan import PARTIAL_BYTES, THREADS, Work, gathering_source, parts, plan_scan
from tensord_service.dispatch.casting import Operands, needs_dynamic_casting
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.scan_lines import Lines, cast_entries, check_carry, lines_of
from tensord_service.shapes.meta import ShapeMeta
from tensord_service.shapes.traversal import merged_dims

_LAYOUT_BYTES = 16 + 64 * 16  # of `Layout` in layouts.cu


class _Declared(NamedTuple):
    arguments: tuple[DType, ...]
    results: tuple[DType, ...] = ()


class Scan:
    """Making one compiles its kernel and checks its carry, on the caller's thread, while the card serves others."""

    def __init__(self, op: Op, arguments: Arguments) -> None:
        self._x = x = arguments["x"]
        self._reset: Tensor | None = arguments["reset"]
        self._direction = -1 if arguments["reverse"] else 1
        self._types = op.infer(arguments)
        self.card: CudaDevice = x.data.card
        self._lines = lines = lines_of(x.meta, arguments["dim"])
        carry = arguments["carry"]
        self._work = Work(
            op.name, x.dtype, self._types[0].dtype, lines.path == "strided", self._reset is not None, carry is not False
        )
        casts = needs_dynamic_casting(_Declared((self._work.dtype,)), Operands((x.dtype,)))
        self.path, self.casts = lines.path, cast_entries([("x", x.dtype, self._work.dtype)] if casts else [])
        self._earlier = _gather(op, carry, lines) if isinstance(carry, Tensor) and carry.meta.numel else None
        if x.meta.numel:
            self.plan = plan_scan(self._work, lines.folded, self.card.driver.multiprocessors)
            self._compiled = self.card.driver.compile(self.plan.variant.source())
            self._layouts = b"".join(
                _layout(operand, x.shape, lines) for operand in (x, x if self._reset is None else self._reset)
            )

    def launch(self) -> list[Tensor]:
        """On the card's thread. The results are ready when the stream has got that far."""
        metas = [_packed(result.shape, self._lines) for result in self._types]
        sizes = [meta.numel * result.dtype.itemsize for meta, result in zip(metas, self._types, strict=True)]
        if self._x.meta.numel:
            outputs = [self.card.allocate(size) for size in sizes]
            self._launch(outputs)
        else:  # only a carry can have elements, and it is handed on as it came
            outputs = [self.card.allocate(0) for _ in sizes[:-1]]
            zeros = np.broadcast_to(np.uint8(0), sizes[-1])
            outputs.append(self.card.put(zeros) if self._earlier is None else self._earlier)
        return [
            self.card.tensor(memory, result.dtype, meta)
            for memory, result, meta in zip(outputs, self._types, metas, strict=True)
        ]

    def _launch(self, outputs: list[Memory]) -> None:
        card, plan, (outer, n, inner) = self.card, self.plan, self._lines.folded
        # This returns to the pool at once. Whatever takes it next is behind this launch on the stream.
        partials = card.allocate(outer * plan.pieces * inner * PARTIAL_BYTES if plan.pieces > 1 else 0)
        resets = 0 if self._reset is None else _address(self._reset)
        inputs = (_address(self._x), resets, 0 if self._earlier is None else self._earlier.ptr)
        values, indices, carry = outputs[0], outputs[min(1, len(outputs) - 1)], outputs[-1]  # or any, if never written
        results = (values.ptr, indices.ptr, carry.ptr, partials.ptr)
        job = _pack(*inputs, *results, outer, n, inner, plan.length, plan.pieces, self._direction) + self._layouts
        for name in ("total", "scan") if plan.pieces > 1 else ("scan",):
            card.driver.launch(self._compiled, name, plan.blocks, THREADS, job)


def _gather(op: Op, carry: Tensor, lines: Lines) -> Memory:
    """A carry in the order of x's memory, once the card has found its counts sound."""
    card: CudaDevice = carry.data.card
    outer, _, inner = lines.folded
    compiled, blocks = card.driver.compile(gathering_source(carry.dtype)), parts(outer * inner, THREADS)
    warps = blocks * THREADS // 32

    def launch() -> tuple[Memory, Memory]:
        gathered, faults = card.allocate(carry.meta.numel * carry.dtype.itemsize), card.allocate(warps)
        job = _pack(_address(carry), gathered.ptr, faults.ptr, outer, inner) + _layout(carry, carry.shape, lines)
        card.driver.launch(compiled, "gather", blocks, THREADS, job)
        return gathered, faults

    gathered, faults = card.run(launch)
    if card.download(card.tensor(faults, dtypes.bool_, ShapeMeta((warps,), (1,)))).any():
        check_carry(op.name, card.download(carry), lines.order[lines.dim])
    return gathered


def _address(tensor: Tensor) -> int:
    return int(tensor.data.memory.ptr + tensor.meta.storage_offset * tensor.dtype.itemsize)


def _pack(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _packed(shape: Shape, lines: Lines) -> ShapeMeta:
    strides, step = [0] * len(shape), 1
    for dim in reversed(lines.order if shape else ()):
        strides[dim], step = step, step * max(shape[dim], 1)
    return ShapeMeta(shape, tuple(strides))


def _layout(tensor: Tensor, shape: Shape, lines: Lines) -> bytes:
    """The `Layout` of a tensor that is broadcast to `shape`."""
    own = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.meta.strides, strict=True)]
    strides = [0] * (len(shape) - len(own)) + own
    dims = [(shape[d], strides[d]) for d in lines.order] if shape else []
    # From the fastest dim on, and as few as will do: each one more costs a division for every element.
    columns, rows = merged_dims(dims[lines.dim + 1 :])[::-1], merged_dims(dims[: lines.dim + 1])[::-1]
    numbers = [number for dim in columns + rows for number in dim]
    return _pack(len(columns), len(rows), *numbers).ljust(_LAYOUT_BYTES, b"\0")
