"""The SDK's evaluator: check an op on the caller's line, and record it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensord._client.service import current
from tensord._lazy import abstract, reading, scopes, views
from tensord._lazy.graph import Node, Value
from tensord._lazy.session import Device, raise_failure
from tensord._lazy.tensor import RemoteTensor, beside, check_same_service
from tensord._lazy.views import ViewStep
from tensord.spec import dtypes, gaps
from tensord.spec.errors import InvalidArgumentError, naming, show
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.elementwise import Elementwise
from tensord.spec.sizes import within_limits
from tensord.spec.symbolic.values import symbol
from tensord.spec.tensor import DependsOnData, Tensor, TensorType


def device_named(name: str | None, like: Device | None = None) -> Device:
    """On the service of `like`, or else the current one. None is `like` itself, or else the default."""
    if isinstance(name, Device):
        if like is not None:
            check_same_service(like, name)
        name.session.check_process()
        return name
    if name is not None and not isinstance(name, str):
        raise InvalidArgumentError(f"device is {show(name)}, but should be a name such as 'cpu' or 'cuda'")
    if like is not None:
        return like if name is None else like.session.device(name)
    service = current()
    return service._session().device(service.device if name is None else name)


def record(op: Op, given: Arguments) -> Sequence[Tensor]:
    if isinstance(op.rule, Elementwise) and (result := _plainly(op, given)) is not None:
        return (result,)
    own = _device_of_operands(op, given) or device_named(given.get("device"))
    session = own.session
    session.check_process()
    if session.tapes:
        _check_settings(op, given)
    arguments = op.convert(given, partial(beside, own), symbol)
    if op.is_composite and op.family == "views":
        with naming(op.name):
            return op.decompose(arguments)
    scope = scopes.current()
    types, device = op.infer(arguments if scope is None else scope.retyped(op, arguments)), own
    if "device" in arguments:
        arguments["device"] = device = device_named(arguments["device"], own)
    if op.name in _WITHOUT_A_STEP and (same := _WITHOUT_A_STEP[op.name](op, arguments, types[0])) is not None:
        session.catch_up()
        return (same,)

    values = session.record(Node(op, op.replace(arguments, RemoteTensor._current), scope), types, device)
    if types and type(types[0]) is DependsOnData and not values[0].is_abstract:
        session.run(values)
        raise_failure(values)
    is_array = _gives_an_array(op, arguments)
    results = [RemoteTensor(value, is_array=is_array) for value in values]
    session.catch_up()
    return results


def _gives_an_array(op: Op, arguments: Arguments) -> bool:
    """Whether NumPy's function would give a 0-d result as an array, and not as a scalar."""
    if op.family == "casts" and "x" in arguments:
        return not arguments["x"]._is_scalar
    return op.family in ("creation", "random", "views") or op.name in ("where", "setitem")


def _plainly(op: Op, given: Arguments) -> RemoteTensor | None:
    """The short way for an elementwise op outside any mode, where each operand is a whole tensor or a plain number."""
    arguments: dict[str, Any] = {}
    device = None
    for name in op.tensors:
        x = given[name]
        if type(x) is RemoteTensor and x._base is None and (device is None or x.device is device):
            arguments[name], device = x._value, x.device
        elif type(x) is float or type(x) is int:
            arguments[name] = x
        else:
            return None
    if device is None or scopes.current() is not None or (session := device.session).is_forked:
        return None
    types = op.infer(arguments)
    result = RemoteTensor(session.record(Node(op, arguments, None), types, device)[0])
    session.catch_up()
    return result


def _check_settings(op: Op, given: Arguments) -> None:
    """A tensor that stands for a plain number, such as an end of `linspace`, is read."""
    for name, value in given.items():
        if type(value) is RemoteTensor and name not in op.tensors:
            value._keep_gradient(f"{op.name}: its setting {name}")


def _device_of_operands(op: Op, arguments: Arguments) -> Device | None:
    for name in op.tensors:
        value = arguments[name]
        if type(value) is RemoteTensor:
            return value.device
        if isinstance(value, list | tuple) and not op.kinds[name].is_tensor:
            for item in value:
                if type(item) is RemoteTensor:
                    return item.device
    return None


def _view(op: Op, arguments: Arguments, result: TensorType) -> RemoteTensor | None:
    x: RemoteTensor = arguments["x"]
    return x._view(ViewStep(op.name, arguments.get(views.SETTINGS[op.name]), result.shape), result.dtype)


def _getitem(op: Op, arguments: Arguments, result: TensorType) -> RemoteTensor | None:
    x, key = arguments["x"], arguments["key"]
    if tensors := [entry for entry in key if type(entry) is RemoteTensor]:
        if any(entry.shape or entry.dtype == dtypes.bool_ for entry in tensors) or not result.shape:
            return None
        if any(entry._is_abstract for entry in (x, *tensors)):
            return None
        # A 0-d integer tensor stands for NumPy's scalar, so the result is a view, which must know its place.
        key = tuple([int(entry) if type(entry) is RemoteTensor else entry for entry in key])
        op.infer(arguments := {"x": x, "key": key})
    if within_limits(result.shape) or any(entry is Ellipsis for entry in key):
        return _view(op, arguments, result)
    # One element is a copy, as NumPy's scalar is.
    base, chain = x._root._value, (*x._chain, ViewStep(op.name, key, ()))
    if scopes.current() is not None or x.device.session.is_taped(base) or abstract.is_view(base, chain):
        return None
    if (found := reading.at_hand(base, chain)) is not None:
        return RemoteTensor(Value.of(gaps.on_both(np.copy, found), x.device))
    element = views.derived(base, chain)
    element.origin = (base, chain) if base.origin is None else None
    return RemoteTensor(element)


def _reshape(op: Op, arguments: Arguments, result: TensorType) -> RemoteTensor | None:
    x: RemoteTensor = arguments["x"]
    copy = arguments["copy"]
    if not x._chain or views.layout(x._root.shape, x._chain).reshaped(result.shape):
        x = x.copy() if copy else x  # type: ignore[assignment]
        return x._view(ViewStep(op.name, result.shape, result.shape), x.dtype)
    if copy is False:
        raise InvalidArgumentError(f"reshape: this view cannot have shape {result.shape} without a copy")
    return None


def _part(op: Op, arguments: Arguments, result: TensorType) -> RemoteTensor | None:
    x: RemoteTensor = arguments["x"]
    if x.dtype in dtypes.COMPLEXES:
        return _view(op, arguments, result)
    return x if op.name == "real" else None


def _unchanged(op: Op, arguments: Arguments, result: TensorType) -> RemoteTensor | None:
    x: RemoteTensor = arguments["x"]
    if result.dtype != x.dtype or arguments["device"] is not x.device:
        return None
    if not arguments.get("copy"):
        return x
    scope = scopes.current()
    if x._chain and ((x.size > 1) & (x.size < x._root.size)) is True:  # a part would keep the whole alive
        return RemoteTensor(x.device.session.emit("concat", x.device, scope, arrays=(x._current(),)))
    # Values never change, so a copy shares one.
    return RemoteTensor(x._current(), is_array=not x._is_scalar) if scope is None else None


_WITHOUT_A_STEP: dict[str, Any] = {
    **dict.fromkeys(views.SETTINGS, _view),
    "getitem": _getitem,
    "reshape": _reshape,
    "real": _part,
    "imag": _part,
    "astype": _unchanged,
    "to_device": _unchanged,
}
