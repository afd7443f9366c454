"""One kernel for every primitive. Its rule gives the shapes; memory is taken, shared and reused as on the CPU."""

from collections.abc import Sequence
from typing import Any

from tensord.spec.layouts import Layout
from tensord.spec.ops import BACKEND_OPS, casts, indexing, linalg, views
from tensord.spec.ops.data_dependent import resolve_shapes
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.ops.elementwise import Elementwise
from tensord.spec.sizes import check_limits, size_where, statically_equal
from tensord.spec.symbolic.values import is_symbolic
from tensord.spec.tensor import DependsOnData, TensorType
from tensord_service.backends.cpu.scan_kernels import kernel_for
from tensord_service.backends.meta import layouts, memory
from tensord_service.backends.meta.memory import READ_ONLY, STRIDED, WRITABLE, CopyOrView, MetaContext
from tensord_service.backends.xla import ir
from tensord_service.dispatch import tracing
from tensord_service.dispatch.allocations import MIN_DONATED_SIZE, Allocation
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.table import Kernel
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels import promotion
from tensord_service.kernels.scan_lines import cast_entries


def register(dispatcher: Dispatcher) -> None:
    for op in BACKEND_OPS:
        dispatcher.register(op, DispatchKey.Meta, Kernel("meta", _run))


def _run(op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    own, types, operands = memory.current.get(), op.infer(arguments), op.operands(arguments)
    assert own is not None
    if types and type(types[0]) is DependsOnData:
        types = resolve_shapes(op, arguments, types, own.count)
    for kind in types:
        check_limits(kind.shape)
    device = own.find(operands[0].device if operands else arguments["device"]).name
    key = own.key_of(device)
    if is_identity(op, operands, types[0]):
        results = operands
    elif key in STRIDED:
        if tracing.is_active():
            tracing.annotate(op, casts=_casts(op, arguments, types[0]))
        results = [_strided(own, op, arguments, kind, device) for kind in types]
    else:
        nodes: Sequence[Any] = ir.apply(op, arguments, types) if key is DispatchKey.XLA else [WRITABLE] * len(types)
        results = [
            own.tensor(Layout.contiguous(kind.shape), kind.dtype, device, None, node)
            for kind, node in zip(types, nodes, strict=True)
        ]
    if (target := own.find(arguments.get("device") or device).name) == device:
        return results
    return [own.input_tensor(Layout.contiguous(x.shape), x.dtype, target, None) for x in results]


def is_identity(op: Op, operands: Sequence[Tensor], result: TensorType) -> bool:
    if op.function in (casts.astype, casts.to_device):
        return operands[0].dtype == result.dtype
    return bool(operands) and promotion.is_identity(op, operands[0].dtype)


def _strided(own: MetaContext, op: Op, arguments: Arguments, kind: TensorType, device: str) -> Tensor:
    if (view := layouts.view_layout(op, arguments, kind.shape)) is not None:
        x = arguments["x"]
        data = READ_ONLY if op.function in (views.broadcast_to, linalg.diagonal) else x.data
        return own.tensor(view, kind.dtype, device, x.allocation, data)
    if op.function is views.reshape and is_symbolic(*arguments["x"].shape, *arguments["x"].meta.strides):
        allocation = CopyOrView(own.memory_log, kind.nbytes)
        allocation.base = arguments["x"].allocation
        return own.tensor(Layout.contiguous(kind.shape), kind.dtype, device, allocation, WRITABLE)
    if (spare := donated_operand(op, arguments, kind)) is not None:
        if (kind.size >= MIN_DONATED_SIZE) is not True and type(kind.size) is not int:  # a small one is not reused
            Allocation(own.memory_log, size_where(kind.size < MIN_DONATED_SIZE, kind.nbytes, 0))
        return own.tensor(layouts.layout_of(spare), kind.dtype, device, spare.allocation, WRITABLE)
    return own.tensor(layouts.new_layout(op, arguments, kind.shape), kind.dtype, device, None, WRITABLE)


def donated_operand(op: Op, arguments: Arguments, result: TensorType) -> Tensor | None:
    operands = op.operands(arguments)
    if op.function is indexing.setitem:
        operands = operands[:1] * (sum(x is operands[0] for x in operands) == 1)
    elif not isinstance(op.rule, Elementwise):
        return None
    fitting = [
        x for x in operands if x.is_donated and x.dtype == result.dtype and statically_equal(x.shape, result.shape)
    ]
    if fitting and result.ndim > 1 and op.function is not indexing.setitem:  # its layout must not depend on this choice
        fitting = [
            x
            for x in fitting
            if statically_equal(x.meta.strides, layouts.new_layout(op, arguments, result.shape).strides)
        ]
    return fitting[-1] if fitting else None


def _casts(op: Op, arguments: Arguments, result: TensorType) -> list[dict[str, str]]:
    if isinstance(op.rule, Elementwise):
        return promotion.elementwise_casts(op, arguments)
    if Tag.SCAN not in op.tags:
        return []
    given, inner = arguments["x"].dtype, kernel_for(op.name, result.dtype).dtype
    return cast_entries([("x", given, result.dtype), ("x", result.dtype, inner), ("out", inner, result.dtype)])
