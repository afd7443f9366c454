"""Who computes each op on a plug-in's device: its own kernel, its namespace, or if it asks for that, the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, MissingKernelError, show
from tensord.spec.ops import OPS
from tensord.spec.ops.casts import to_device
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.ops.elementwise import Elementwise
from tensord.spec.ops.linalg import diagonal
from tensord.spec.ops.views import reshape
from tensord.spec.promotion import SCALAR_DTYPES
from tensord.spec.tensor import DependsOnData, TensorType
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.plug_ins.device import PlugInDevice
from tensord_service.backends.plug_ins.library import require_held
from tensord_service.dispatch import tracing
from tensord_service.dispatch.allocations import Allocation
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.table import Kernel
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels import array_api
from tensord_service.kernels.namespace import Native, round_scalar
from tensord_service.kernels.promotion import promote_operands

Way = Callable[[Op, Arguments], Sequence[Tensor]]  # raises MissingKernelError or DTypeError if it cannot


def may_have_a_kernel(op: Op) -> bool:
    return not (Tag.BACKEND_INDEPENDENT in op.tags or Tag.HOST_GENERATED in op.tags or op.function is to_device)


class Kernels:
    def __init__(self, device: PlugInDevice, cpu: CpuBackend, dispatcher: Dispatcher) -> None:
        self._device, self._declared, self._cpu, self._dispatcher = device, device.declared, cpu, dispatcher

    def register(self) -> None:
        dispatcher, declared = self._dispatcher, self._declared
        if declared.cpu_fallback:
            dispatcher.register_fallback(self._device.key, self._kernel([("cpu", self._on_cpu)]))
        for op in OPS.values():
            if ways := self._ways(op):
                dispatcher.register(op, self._device.key, self._kernel(ways))
            elif may_have_a_kernel(op):
                dispatcher.exclude_default(op, self._device.key)  # which is written for NumPy and CuPy

    def _ways(self, op: Op) -> list[tuple[str, Way]]:
        """Who may compute an op, the first choice first."""
        declared = self._declared
        if op.function is to_device:
            return [("transfer", lambda op, arguments: [arguments["x"]])]
        if Tag.HOST_GENERATED in op.tags:
            return [("made on the host", self._through_the_host)]
        ways: list[tuple[str, Way]] = []
        if op.name in declared.kernels:
            ways.append((f"kernel of {self._device.package}", self._by_own_kernel))
            ways += [("its definition", Op.decompose)] * op.is_composite
        if declared.namespace and array_api.has_kernel(op):
            ways.append((f"namespace {declared.namespace}", self._by_namespace))
        elif Tag.CONVERSION in op.tags:  # composites call these where there may be nothing to do
            ways.append(("identity", self._unchanged))
        return [*ways, ("cpu", self._on_cpu)] if ways and declared.cpu_fallback else ways

    def _kernel(self, ways: Sequence[tuple[str, Way]]) -> Kernel:
        return Kernel(ways[0][0], functools.partial(self._run, ways))

    def _run(
        self, ways: Sequence[tuple[str, Way]], op: Op, keys: DispatchKeySet, arguments: Arguments
    ) -> Sequence[Tensor]:
        self._device.library()
        op.infer(arguments)  # so that no way takes the caller's mistake for a lack of its own
        for position, (name, way) in enumerate(ways):
            try:
                results = way(op, arguments)
            except (MissingKernelError, DTypeError):
                if position == len(ways) - 1:
                    raise
            else:
                if position and tracing.is_active():
                    tracing.annotate(op, passed_to=name)
                break
        if (asked := arguments.get("device")) in (None, self._device.name):
            return results
        return [self._moved(result, asked) for result in results]

    def _moved(self, x: Tensor, device: str) -> Tensor:
        if x.device != self._device.name:  # a composite's body has moved it
            return x
        on_cpu = self._cpu.upload(self._device.download(x))
        return self._at_cpu_key(OPS["to_device"], {"x": on_cpu, "device": device})[0]

    def _at_cpu_key(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        with tracing.suspended():
            return self._dispatcher.redispatch(op, self._cpu.keys, arguments, below=DispatchKey.Autograd)

    def _through_the_host(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        there = op.replace(arguments, lambda x: self._cpu.upload(self._device.download(x)))
        there.update({"device": self._cpu.name} if "device" in there else {})
        return [self._device.upload(self._cpu.download(result)) for result in self._at_cpu_key(op, there)]

    def _on_cpu(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        results = self._through_the_host(op, arguments)
        self._device.count_fallback(op)
        return results

    def _unchanged(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        x = arguments["x"]
        if (dtype := arguments.get("dtype", x.dtype)) != x.dtype:
            raise MissingKernelError(f"the device {self._device.name} cannot cast {NAMES[x.dtype]} to {NAMES[dtype]}")
        return [x]

    def _by_namespace(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        library, types = self._device.library(), op.infer(arguments)
        assert library.namespace is not None
        for kind in types:  # refuse before any work is done
            library.namespace.dtype(kind.dtype)
            library.namespace.require_rank(() if isinstance(kind, DependsOnData) else kind.shape)
        with library.failures():
            found = array_api.compute(library.namespace, op, _natives(op, arguments), types)
        return self._results(op, arguments, types, found)

    def _by_own_kernel(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        library, types = self._device.library(), op.infer(arguments)
        for kind in types:
            require_held(self._device.name, kind.dtype, library.dtypes)
        given = types
        if isinstance(op.rule, Elementwise):
            operands = [arguments[name] for name in op.tensor_parameters]
            arguments = dict(
                zip(op.tensor_parameters, promote_operands(op, operands, operands, self._cast), strict=True)
            )
            given = op.infer(arguments)
        named = _natives(op, arguments)
        named.update({"dtype": types[0].dtype} if "dtype" in named else {})
        positional: list[Any] = []
        for name, parameter in op.parameters.items():
            if name in named and parameter.kind is not parameter.KEYWORD_ONLY:
                positional += named.pop(name) if parameter.kind is parameter.VAR_POSITIONAL else [named.pop(name)]
        with library.failures():
            found = self._declared.kernels[op.name](*positional, **named)
        if found is NotImplemented:
            raise MissingKernelError(f"the kernel of the device {self._device.name} does not take these arguments")
        results = self._results(op, arguments, given, found if isinstance(found, tuple) else (found,))
        return [self._cast(result, kind.dtype) for result, kind in zip(results, types, strict=True)]

    def _cast(self, operand: Any, dtype: DType) -> Tensor:
        if type(operand) in SCALAR_DTYPES:
            return self._device.upload(np.array(round_scalar(operand, dtype)))
        if operand.dtype == dtype:
            return operand  # type: ignore[no-any-return]
        arguments = {"x": operand, "dtype": dtype, "copy": False, "device": None}
        return self._dispatcher.redispatch(OPS["astype"], self._device.keys, arguments, below=DispatchKey.Autograd)[0]

    def _results(
        self, op: Op, arguments: Arguments, types: Sequence[TensorType], arrays: Sequence[Native]
    ) -> list[Tensor]:
        """As tensors, if they are what the rule said: callers have planned on that."""
        namespace, operands, results = self._device.library().namespace, op.operands(arguments), []
        gave = f"{self._device.package} gave {op.name}"
        if len(arrays) != len(types):
            raise RuntimeError(f"{gave} {len(arrays)} results, not {len(types)}")
        for array, kind in zip(arrays, types, strict=True):
            if not hasattr(array, "shape"):
                raise RuntimeError(f"{gave} the result {show(array)}, which is no array")
            if not isinstance(kind, DependsOnData) and tuple(array.shape) != kind.shape:
                raise RuntimeError(f"{gave} a result of shape {tuple(array.shape)}, not {kind.shape}")
            if namespace and array.dtype != namespace.dtype(kind.dtype):
                raise RuntimeError(f"{gave} a result of {array.dtype}, not {kind.dtype}")
            results.append(self._device.wrap(array, kind.dtype, _shared(op, operands, array)))
        return results


def _natives(op: Op, arguments: Arguments) -> dict[str, Any]:
    natives = op.replace(arguments, lambda x: x.data)
    natives.pop("device", None)
    return natives


def _shared(op: Op, operands: Sequence[Tensor], result: Native) -> Allocation | None:
    """The allocation that a result is taken to share. The standard cannot tell whether it does."""
    if Tag.VIEW in op.tags and not op.is_composite and op.function is not diagonal and len(operands) == 1:
        [x] = operands
        is_spread = x.allocation is not None and x.nbytes > x.allocation.size
        return None if op.function is reshape and is_spread else x.allocation
    return next((x.allocation for x in operands if x.data is result), None)
