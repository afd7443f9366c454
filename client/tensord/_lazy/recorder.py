"""The SDK's evaluator: check an op on the caller's line, and record it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensord._lazy import placeholders, reader, scopes, signatures, views
from tensord._lazy.graph import Value
from tensord._lazy.session import Device, raise_failure
from tensord._lazy.signatures import Signature
from tensord._lazy.tensor import RemoteTensor, beside
from tensord._lazy.views import ViewStep
from tensord.spec import dtypes, missing
from tensord.spec.errors import InvalidArgumentError, error_prefix
from tensord.spec.ops import OPS
from tensord.spec.ops.casts import imag
from tensord.spec.ops.definition import Arguments, Op, Tag, op_of
from tensord.spec.ops.elementwise import where
from tensord.spec.ops.indexing import getitem, setitem
from tensord.spec.ops.views import reshape
from tensord.spec.symbolic.values import symbol
from tensord.spec.tensor import Tensor

_MAKE_ARRAYS = frozenset({Tag.FACTORY, Tag.RANDOM, Tag.VIEW})


class Recorder:
    """The evaluator behind `bind` on the client.

    `resolve_device` turns a `device` argument into a `Device`. It is passed in because that takes the current service,
    which belongs to the layer above this package.
    """

    def __init__(self, resolve_device: Callable[..., Device]) -> None:
        self._resolve_device = resolve_device

    def record(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        """Check a call, unless one like it has been checked before, and add its step to those that are pending."""
        device = target = _device_of_operands(op, arguments) or self._resolve_device(arguments.get("device"))
        session, scope = device.session, scopes.current()
        session.check_process()
        if session.tapes:
            _check_settings(op, arguments)
        if op.is_composite and Tag.VIEW in op.tags:
            with error_prefix(op.name):
                return op.decompose(op.convert(arguments, partial(beside, device), symbol))
        if "device" in arguments:
            target = self._resolve_device(arguments["device"], device)
            arguments = {**arguments, "device": target}

        signature, operands, literals = signatures.resolve(op, arguments, device, scope, beside)
        if op in _WITHOUT_A_STEP and (same := _WITHOUT_A_STEP[op](signature, *operands)) is not None:
            session.catch_up()
            return (same,)

        values = session.record(signature, [x._current_value() for x in operands], literals, target, scope)
        if values and values[0].shape is None:
            session.run(values)
            raise_failure(values)
        results = []
        for value in values:
            results.append(RemoteTensor(value, not value.shape and _gives_an_array(op, operands)))
        session.catch_up(values[0].node if values else None)
        return results


def _gives_an_array(op: Op, operands: list[RemoteTensor]) -> bool:
    """Whether NumPy's function would give a 0-d result as an array, and not as a scalar."""
    if Tag.CONVERSION in op.tags or op.function is imag:
        return not operands[0]._acts_as_scalar
    return op.function is not getitem and (op.function in (where, setitem) or not op.tags.isdisjoint(_MAKE_ARRAYS))


def _check_settings(op: Op, given: Arguments) -> None:
    """A tensor that stands for a plain number, such as an end of `linspace`, is read."""
    for name, value in given.items():
        if type(value) is RemoteTensor and name not in op.tensor_parameters:
            value._keep_gradient(f"{op.name}: its setting {name}")


def _device_of_operands(op: Op, arguments: Arguments) -> Device | None:
    for name in op.tensor_parameters:
        value = arguments[name]
        if type(value) is RemoteTensor:
            return value.device
        if isinstance(value, (list, tuple)) and not op.parameter_types[name].is_tensor:
            for item in value:
                if type(item) is RemoteTensor:
                    return item.device
    return None


def _view(signature: Signature, x: RemoteTensor) -> RemoteTensor | None:
    function, [result] = signature.op.function, signature.results
    setting = signature.arguments.get(views.SETTINGS[function])
    return x._view(ViewStep(function, setting, result.shape, None, signature), result.dtype)


def _getitem(signature: Signature, x: RemoteTensor, *tensors: RemoteTensor) -> RemoteTensor | None:
    key, [result] = signature.arguments["key"], signature.results
    if tensors:
        if any(entry.shape or entry.dtype == dtypes.bool_ for entry in tensors) or not result.shape:
            return None
        if any(entry._is_abstract for entry in (x, *tensors)):
            return None
        # A 0-d integer tensor stands for NumPy's scalar, so the result is a view, which must know its place.
        positions = map(int, tensors)
        key = tuple([next(positions) if isinstance(entry, Tensor) else entry for entry in key])
        signature = signatures.resolve(signature.op, {"x": x, "key": key}, x.device, None)[0]
    if result.shape or any(entry is Ellipsis for entry in key):
        return _view(signature, x)
    # One element is a copy, as NumPy's scalar is.
    base, chain = x._root._value, (*x._chain, ViewStep(getitem, key, (), None, signature))
    if scopes.current() is not None or x.device.session.is_taped(base) or placeholders.is_view(base, chain):
        return None
    if (found := reader.at_hand(base, chain)) is not None:
        return RemoteTensor(Value.of(missing.rearrange(np.copy, found), x.device))
    element = views.derived(base, chain)
    element.origin = (base, chain) if base.origin is None else None
    return RemoteTensor(element)


def _reshape(signature: Signature, x: RemoteTensor) -> RemoteTensor | None:
    copy, shape = signature.arguments["copy"], signature.results[0].shape
    if not x._chain or views.layout(x._root.shape, x._chain).reshaped(shape):
        x = x.copy() if copy else x  # type: ignore[assignment]
        return x._view(ViewStep(reshape, shape, shape), x.dtype)
    if copy is False:
        raise InvalidArgumentError(f"reshape: this view cannot have shape {shape} without a copy")
    return None


def _real(signature: Signature, x: RemoteTensor) -> RemoteTensor | None:
    return _view(signature, x) if x.dtype in dtypes.COMPLEXES else x


def _imag(signature: Signature, x: RemoteTensor) -> RemoteTensor | None:
    return _view(signature, x) if x.dtype in dtypes.COMPLEXES else None


def _unchanged(signature: Signature, x: RemoteTensor) -> RemoteTensor | None:
    if signature.results[0].dtype != x.dtype or signature.arguments["device"] != x.device:
        return None
    if not signature.arguments.get("copy"):
        return x
    scope = scopes.current()
    if x._chain and ((x.size > 1) & (x.size < x._root.size)) is True:  # a part would keep the whole alive
        return RemoteTensor(x.device.session.emit("concat", x.device, scope, arrays=(x._current_value(),)))
    # Values never change, so a copy shares one.
    return RemoteTensor(x._current_value(), is_array=not x._acts_as_scalar) if scope is None else None


# The ops whose result may be a view, or the operand itself. Each rule gives None where a step is needed after all.
_WITHOUT_A_STEP: dict[Op, Callable[..., RemoteTensor | None]] = {
    **{op_of(function): _view for function in views.SETTINGS},
    OPS["getitem"]: _getitem,
    OPS["reshape"]: _reshape,
    OPS["real"]: _real,
    OPS["imag"]: _imag,
    OPS["astype"]: _unchanged,
    OPS["to_device"]: _unchanged,
}
