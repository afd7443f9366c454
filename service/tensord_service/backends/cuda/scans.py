"""One scan on a card: choose a path by the layout, and launch its plan."""

import math
from typing import NamedTuple

import numpy as np

from tensord.spec.dtypes import NAMES, Array, DType
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import wrap_dim
from tensord_service.backends.cuda.card import Card
from tensord_service.backends.cuda.scan_plan import PARTIAL_BYTES, THREADS, plan_scan
from tensord_service.dispatch.casting import Operands, needs_dynamic_casting
from tensord_service.dispatch.inline import leave_event_loop
from tensord_service.dispatch.tensor import Tensor
from tensord_service.shapes.meta import ShapeMeta
from tensord_service.shapes.traversal import memory_order


class _Declared(NamedTuple):
    arguments: tuple[DType, ...]
    results: tuple[DType, ...]


class Scan:
    """Making one compiles its kernel, on the caller's thread, so that the card serves others meanwhile."""

    def __init__(self, op: Op, arguments: Arguments) -> None:
        self._x = x = arguments["x"]
        self._reverse: bool = arguments["reverse"]
        self._dtypes = tuple(result.dtype for result in op.infer(arguments))
        self.card: Card = x.data.card
        self.path, self._order = memory_order(x.meta)
        sizes = [x.shape[d] for d in self._order]
        dim = self._order.index(wrap_dim(arguments["dim"], x.shape)) if sizes else 0
        self._shape = (math.prod(sizes[:dim]), sizes[dim] if sizes else 1, math.prod(sizes[dim + 1 :]))

        dtype = self._dtypes[0]
        casts = needs_dynamic_casting(_Declared((dtype,), self._dtypes), Operands((x.dtype,), self._dtypes))
        self.casts = [{"operand": "x", "from": NAMES[x.dtype], "to": NAMES[dtype]}] if casts else []
        if x.meta.numel:
            self.plan = plan_scan(
                op.name,
                x.dtype,
                dtype,
                self._shape,
                strided=self.path == "strided",
                multiprocessors=self.card.driver.multiprocessors,
            )
            leave_event_loop()
            self._compiled = self.card.driver.compile(self.plan.variant.source())

    def launch(self) -> list[Tensor]:
        """On the card's thread. The results are ready when the stream has got that far."""
        card, meta = self.card, self._x.meta
        outputs = [card.allocate(meta.numel * dtype.itemsize) for dtype in self._dtypes]
        if meta.numel:
            plan, (outer, n, inner) = self.plan, self._shape
            # These two return to the pool at once. Whatever takes them next is behind this launch on the stream.
            partials = card.allocate(outer * plan.pieces * inner * PARTIAL_BYTES if plan.pieces > 1 else 0)
            layout = card.put(_layout(meta)) if plan.variant.strided else partials
            x = self._x.data.memory.ptr + meta.storage_offset * self._x.dtype.itemsize
            pointers = (x, layout.ptr, outputs[0].ptr, outputs[-1].ptr, partials.ptr)
            arguments = (*pointers, outer, n, inner, plan.length, plan.pieces, self._reverse)
            for name in ("total", "scan") if plan.pieces > 1 else ("scan",):
                card.driver.launch(self._compiled, name, plan.blocks, THREADS, arguments)

        strides, step = [0] * len(meta.sizes), 1
        for dim in reversed(self._order):
            strides[dim], step = step, step * max(meta.sizes[dim], 1)
        return [
            card.tensor(memory, dtype, ShapeMeta(meta.sizes, tuple(strides)))
            for memory, dtype in zip(outputs, self._dtypes, strict=True)
        ]


def _layout(meta: ShapeMeta) -> Array:
    """As `fetch` in scan.cu reads it."""
    dims = [pair for pair in zip(meta.sizes, meta.strides, strict=True) if pair[0] > 1]
    return np.array([len(dims), *[number for pair in reversed(dims) for number in pair]], np.int64).view(np.uint8)
