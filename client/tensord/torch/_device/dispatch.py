"""The kernel of an op in the ATen table. It finds the trace for the kind of call, and replays it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tensord.spec.errors import MissingKernelError
from tensord.torch._aten import TABLE
from tensord.torch._device import calls, transfers
from tensord.torch._device.errors import pytorch_errors
from tensord.torch._device.fallback import run_missing
from tensord.torch._device.interpreter import interpret
from tensord.torch._device.storage import DeviceStorage
from tensord.torch._device.targets import Target, target_of
from tensord.torch._device.traces import Trace
from tensord.torch._device.variants import variant_of

_MAX_TRACES = 1 << 14
_MAX_GUARDED_TRACES = 8
_INTERPRETED = object()  # It takes the place of a trace for a kind of call whose steps depend on data.

_traces: OrderedDict[tuple[Hashable, ...], Any] = OrderedDict()


class _Operands:
    """A call's arguments, split into a key that identifies its kind and the parts that vary within that kind."""

    __slots__ = ("floats", "generator", "has_local_tensor", "key", "storages", "tensors")

    def __init__(self, key: list[Hashable]) -> None:
        self.key = key
        self.tensors: list[torch.Tensor] = []
        self.storages: list[DeviceStorage] = []
        self.floats: list[float] = []
        self.generator: torch.Generator | None = None
        self.has_local_tensor = False

    def add(self, arguments: Iterable[Any], takes_variables: bool) -> None:
        key = self.key
        for x in arguments:
            kind = type(x)
            if kind is int or x is None:
                key.append(x)
            elif isinstance(x, torch.Tensor):
                storage = x.untyped_storage()
                if type(storage) is not DeviceStorage:
                    self.has_local_tensor = True
                    continue
                key += storage.target, storage.contents, x.shape, x.stride(), x.storage_offset(), x.dtype
                key += x.is_conj(), x.is_neg()
                self.tensors.append(x)
                self.storages.append(storage)
            elif kind is list or kind is tuple:
                key += list, len(x)
                self.add(x, False)
            elif kind is float and takes_variables:
                key.append(float)
                self.floats.append(x)
            elif kind is torch.device:
                key.append(target_of(x))
            elif kind is torch.Generator:
                key.append(kind)
                self.generator = x
            else:  # The text tells -0.0 from 0.0, and True from 1.
                key.append(repr(x))


def kernel_for(op: Any) -> Callable[..., Any]:
    """Return the device's kernel for an op of the table, or for an in-place or `out=` variant of one."""
    variant = variant_of(op)
    lowering = TABLE.get(variant.functional if variant else op)
    takes_variables = lowering is not None and lowering.takes_variables
    name = op.name()  # It hashes much faster than the op.

    def kernel(*args: Any, **kwargs: Any) -> Any:
        operands = _Operands([name, torch.get_default_dtype(), *kwargs])
        operands.add((*args, *kwargs.values()) if kwargs else args, takes_variables)
        if operands.has_local_tensor:
            args, kwargs = _with_local_tensors_uploaded(op, args, kwargs)
            return kernel(*args, **kwargs)

        key, cached = _find_trace(tuple(operands.key), operands.floats)
        trace, storages = cached, operands.storages
        if trace is None:
            trace = _trace(op, args, kwargs, takes_variables)
        # A trace takes its operands to be in different storages, so one write would replace the other.
        if trace is _INTERPRETED or (trace.writes_several and len(set(map(id, storages))) < len(storages)):
            target = _common_target(op, args, kwargs)
            try:
                with pytorch_errors():
                    results = interpret(op, args, kwargs, calls.Call(target, operands.generator))
            except MissingKernelError as error:
                return run_missing(op, args, kwargs, error)
        else:
            target = trace.target
            results = trace.replay(operands.tensors, storages, operands.floats, operands.generator)

        if trace is not cached and (cached is None or trace is not _INTERPRETED):
            _traces[key] = trace
            if len(_traces) > _MAX_TRACES:
                _traces.popitem(last=False)
        target.stream.flush_if_full()
        return results

    return kernel


def _find_trace(key: tuple[Hashable, ...], floats: list[float]) -> tuple[tuple[Hashable, ...], Any]:
    """Return the key and the trace for these floats, or else the key for a new trace and None.

    A kind of call keeps a few traces, so that a loop with both `x**2.0` and `x**0.5` does not trace them in turn.
    """
    for _ in range(_MAX_GUARDED_TRACES):
        trace = _traces.get(key)
        if trace is None or trace is _INTERPRETED or not trace.guards or _guards_hold(trace, floats):
            return key, trace
        last, key = key, (*key, Trace)
    return last, None


def _guards_hold(trace: Trace, floats: list[float]) -> bool:
    return all(predicate(variable.evaluate(floats)) == answer for variable, predicate, answer in trace.guards)


def _trace(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], takes_variables: bool) -> Any:
    """Return a trace of the call. If it fails on placeholders, it is interpreted, which raises any real error."""
    target = _common_target(op, args, kwargs)
    try:
        return Trace(op, args, kwargs, target, takes_variables=takes_variables)
    except Exception:
        return _INTERPRETED


def _common_target(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Target:
    leaves = tree_leaves((args, kwargs))
    storages = [x.untyped_storage() for x in leaves if isinstance(x, torch.Tensor)]
    found = [storage.target for storage in storages if type(storage) is DeviceStorage]
    first, *others = found or [target_of(kwargs["device"])]
    for other in others:
        if other is not first:
            raise _mixed_devices(op, first.torch_device, other.torch_device)
    return first


def _with_local_tensors_uploaded(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Upload the CPU tensors that PyTorch lets any device read, which are scalars and indices. Refuse any other."""
    target = _common_target(op, args, kwargs)
    parameters = {parameter.name: parameter for parameter in op._schema.arguments}

    def upload(name: str, argument: Any) -> Any:
        parameter = parameters[name]
        is_written = parameter.alias_info is not None and parameter.alias_info.is_write
        is_index = name == "indices" and isinstance(argument, list)

        def upload_tensor(x: torch.Tensor) -> torch.Tensor:
            if type(x.untyped_storage()) is DeviceStorage:
                return x
            if is_written or not x.is_cpu or (x.ndim and not is_index):
                raise _mixed_devices(op, target.torch_device, x.device)
            return transfers.upload(x, target)

        return tree_map_only(torch.Tensor, upload_tensor, argument)

    return list(map(upload, parameters, args)), {name: upload(name, value) for name, value in kwargs.items()}


def _mixed_devices(op: Any, first: torch.device, second: torch.device) -> RuntimeError:
    return RuntimeError(f"Expected all tensors to be on the same device, but {op} found {first} and {second}")
