"""The kernels of a plug-in device.

Each op tries the plug-in's kernel, then the Array API kernel on the plug-in's namespace, and then the CPU if the
plug-in allows that.
"""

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
from tensord_service.backends.plug_ins.library import require_dtype
from tensord_service.dispatch import tracing
from tensord_service.dispatch.allocations import Allocation
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.table import Kernel
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels import array_api
from tensord_service.kernels.namespace import Native, round_scalar
from tensord_service.kernels.promotion import promote_operands

# One way to compute an op. It raises MissingKernelError or DTypeError to pass the call to the next one.
Implementation = Callable[[Op, Arguments], Sequence[Tensor]]


def may_have_a_kernel(op: Op) -> bool:
    """Whether a plug-in may supply a kernel for an op. The service runs the other ops itself."""
    return not (Tag.BACKEND_INDEPENDENT in op.tags or Tag.HOST_GENERATED in op.tags or op.function is to_device)


class Kernels:
    """Registers and runs the kernels at one plug-in's dispatch key."""

    def __init__(self, device: PlugInDevice, cpu: CpuBackend, dispatcher: Dispatcher) -> None:
        self._device, self._declared, self._cpu, self._dispatcher = device, device.declared, cpu, dispatcher

    def register(self) -> None:
        dispatcher, declared = self._dispatcher, self._declared
        if declared.cpu_fallback:
            dispatcher.register_fallback(self._device.key, self._kernel([("cpu", self._fall_back)]))
        for op in OPS.values():
            if candidates := self._candidates(op):
                dispatcher.register(op, self._device.key, self._kernel(candidates))
            elif may_have_a_kernel(op):
                dispatcher.exclude_default(op, self._device.key)  # The default kernels need NumPy or CuPy.

    def _candidates(self, op: Op) -> list[tuple[str, Implementation]]:
        """Return the implementations to try for an op, in order, each with its name for the trace."""
        declared = self._declared
        if op.function is to_device:
            return [("transfer", lambda op, arguments: [arguments["x"]])]
        if Tag.HOST_GENERATED in op.tags:
            return [("made on the host", self._run_on_host)]
        candidates: list[tuple[str, Implementation]] = []
        if op.name in declared.kernels:
            candidates.append((f"kernel of {self._device.package}", self._run_plug_in_kernel))
            candidates += [("its definition", Op.decompose)] * op.is_composite
        if declared.namespace and array_api.has_kernel(op):
            candidates.append((f"namespace {declared.namespace}", self._run_array_api))
        elif Tag.CONVERSION in op.tags:  # Composites call these even when there is nothing to convert.
            candidates.append(("identity", self._unchanged))
        return [*candidates, ("cpu", self._fall_back)] if candidates and declared.cpu_fallback else candidates

    def _kernel(self, candidates: Sequence[tuple[str, Implementation]]) -> Kernel:
        return Kernel(candidates[0][0], functools.partial(self._run, candidates))

    def _run(
        self, candidates: Sequence[tuple[str, Implementation]], op: Op, keys: DispatchKeySet, arguments: Arguments
    ) -> Sequence[Tensor]:
        self._device.library()
        op.infer(arguments)  # Check the arguments first, so that an invalid call does not look like a missing kernel.
        for position, (name, implementation) in enumerate(candidates):
            try:
                results = implementation(op, arguments)
            except (MissingKernelError, DTypeError):
                if position == len(candidates) - 1:
                    raise
            else:
                if position and tracing.is_active():
                    tracing.annotate(op, passed_to=name)
                break
        if (target := arguments.get("device")) in (None, self._device.name):
            return results
        return [self._move(result, target) for result in results]

    def _move(self, x: Tensor, device: str) -> Tensor:
        if x.device != self._device.name:  # A composite's body has already moved it.
            return x
        on_cpu = self._cpu.upload(self._device.download(x))
        return self._at_cpu_key(OPS["to_device"], {"x": on_cpu, "device": device})[0]

    def _at_cpu_key(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        with tracing.suspended():
            return self._dispatcher.redispatch(op, self._cpu.keys, arguments, below=DispatchKey.Autograd)

    def _run_on_host(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        host_arguments = op.replace(arguments, lambda x: self._cpu.upload(self._device.download(x)))
        host_arguments.update({"device": self._cpu.name} if "device" in host_arguments else {})
        return [self._device.upload(self._cpu.download(result)) for result in self._at_cpu_key(op, host_arguments)]

    def _fall_back(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        results = self._run_on_host(op, arguments)
        self._device.count_fallback(op)
        return results

    def _unchanged(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        x = arguments["x"]
        if (dtype := arguments.get("dtype", x.dtype)) != x.dtype:
            raise MissingKernelError(f"the device {self._device.name} cannot cast {NAMES[x.dtype]} to {NAMES[dtype]}")
        return [x]

    def _run_array_api(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        library, types = self._device.library(), op.infer(arguments)
        assert library.namespace is not None
        for expected in types:  # Refuse an unsupported result before any work is done.
            library.namespace.dtype(expected.dtype)
            library.namespace.require_rank(() if isinstance(expected, DependsOnData) else expected.shape)
        with library.translate_errors():
            output = array_api.compute(library.namespace, op, _unwrap_arguments(op, arguments), types)
        return self._wrap_results(op, arguments, types, output)

    def _run_plug_in_kernel(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        """Call the plug-in's kernel with the op's signature. An elementwise op's operands are promoted first."""
        library, types = self._device.library(), op.infer(arguments)
        for expected in types:
            require_dtype(self._device.name, expected.dtype, library.dtypes)
        kernel_types = types
        if isinstance(op.rule, Elementwise):
            operands = [arguments[name] for name in op.tensor_parameters]
            operands = promote_operands(op, operands, operands, self._cast)
            arguments = dict(zip(op.tensor_parameters, operands, strict=True))
            kernel_types = op.infer(arguments)
        named = _unwrap_arguments(op, arguments)
        named.update({"dtype": types[0].dtype} if "dtype" in named else {})
        if Tag.SCAN in op.tags:
            named.pop("by", None)  # The dispatcher has turned the groups into segments.
        positional: list[Any] = []
        for name, parameter in op.parameters.items():
            if name in named and parameter.kind is not parameter.KEYWORD_ONLY:
                positional += named.pop(name) if parameter.kind is parameter.VAR_POSITIONAL else [named.pop(name)]
        with library.translate_errors():
            output = self._declared.kernels[op.name](*positional, **named)
        if output is NotImplemented:
            raise MissingKernelError(f"the kernel of the device {self._device.name} does not take these arguments")
        results = self._wrap_results(op, arguments, kernel_types, output if isinstance(output, tuple) else (output,))
        return [self._cast(result, expected.dtype) for result, expected in zip(results, types, strict=True)]

    def _cast(self, operand: Any, dtype: DType) -> Tensor:
        if type(operand) in SCALAR_DTYPES:
            return self._device.upload(np.array(round_scalar(operand, dtype)))
        if operand.dtype == dtype:
            return operand  # type: ignore[no-any-return]
        arguments = {"x": operand, "dtype": dtype, "copy": False, "device": None}
        return self._dispatcher.redispatch(OPS["astype"], self._device.keys, arguments, below=DispatchKey.Autograd)[0]

    def _wrap_results(
        self, op: Op, arguments: Arguments, types: Sequence[TensorType], arrays: Sequence[Native]
    ) -> list[Tensor]:
        """Wrap arrays as tensors, after checking that they have the types on which the plan relies."""
        namespace, operands, results = self._device.library().namespace, op.operands(arguments), []
        prefix = f"{self._device.package} gave {op.name}"
        if len(arrays) != len(types):
            raise RuntimeError(f"{prefix} {len(arrays)} results, not {len(types)}")
        for array, expected in zip(arrays, types, strict=True):
            if not hasattr(array, "shape"):
                raise RuntimeError(f"{prefix} the result {show(array)}, which is no array")
            if not isinstance(expected, DependsOnData) and tuple(array.shape) != expected.shape:
                raise RuntimeError(f"{prefix} a result of shape {tuple(array.shape)}, not {expected.shape}")
            if namespace and array.dtype != namespace.dtype(expected.dtype):
                raise RuntimeError(f"{prefix} a result of {array.dtype}, not {expected.dtype}")
            results.append(self._device.wrap(array, expected.dtype, _shared_allocation(op, operands, array)))
        return results


def _unwrap_arguments(op: Op, arguments: Arguments) -> dict[str, Any]:
    natives = op.replace(arguments, lambda x: x.data)
    natives.pop("device", None)
    return natives


def _shared_allocation(op: Op, operands: Sequence[Tensor], result: Native) -> Allocation | None:
    """Guess which operand's allocation a result shares, if any. The standard offers no way to find out."""
    if Tag.VIEW in op.tags and not op.is_composite and op.function is not diagonal and len(operands) == 1:
        [x] = operands
        is_broadcast = x.allocation is not None and x.nbytes > x.allocation.size
        return None if op.function is reshape and is_broadcast else x.allocation
    return next((x.allocation for x in operands if x.data is result), None)
