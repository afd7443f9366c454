"""The client's evaluator, which checks each op as it is called and records it to run later."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensord._arrays.groups import with_group_keys
from tensord._lazy import placeholders, reader, scopes, signatures, views
from tensord._lazy.graph import Value, raise_first_error
from tensord._lazy.session import Device
from tensord._lazy.signatures import Signature
from tensord._lazy.tensor import RemoteTensor, operand_on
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

_TAGS_OF_ARRAY_RESULTS = frozenset({Tag.FACTORY, Tag.RANDOM, Tag.VIEW})


class Recorder:
    """The evaluator behind `bind` on the client.

    `resolve_device` turns a `device` argument into a `Device`. It is passed in because that takes the current service,
    which belongs to the layer above this package.
    """

    def __init__(self, resolve_device: Callable[..., Device]) -> None:
        self._resolve_device = resolve_device

    def record(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        """Check a call, unless one with the same signature was checked before, and add it to the pending steps."""
        device = target = _device_of_operands(op, arguments) or self._resolve_device(arguments.get("device"))
        session, scope = device.session, scopes.current()
        session.check_process()
        if "by" in arguments:
            arguments = with_group_keys(op, arguments)
        if session.tapes:
            _check_settings(op, arguments)
        if op.is_composite and Tag.VIEW in op.tags:
            with error_prefix(op.name):
                return op.decompose(op.convert(arguments, partial(operand_on, device), symbol))
        if "device" in arguments:
            target = self._resolve_device(arguments["device"], device)
            arguments = {**arguments, "device": target}

        signature, operands, literals = signatures.resolve(op, arguments, device, scope, operand_on)
        if op in _VIEW_RULES and (view := _VIEW_RULES[op](signature, *operands)) is not None:
            session.flush_if_needed()
            return (view,)

        values = session.record(signature, [x._current_value() for x in operands], literals, target, scope)
        if values and values[0].shape is None:  # The shape depends on data, so the op must run now.
            session.run(values)
            raise_first_error(values)
        results = []
        for value in values:
            results.append(RemoteTensor(value, not value.shape and _returns_array(op, operands)))
        session.flush_if_needed(values[0].node if values else None)
        return results


def _returns_array(op: Op, operands: list[RemoteTensor]) -> bool:
    """Return whether NumPy's function would return a 0-d result as an array, and not as a scalar."""
    if Tag.CONVERSION in op.tags or op.function is imag:
        return not operands[0]._acts_as_scalar
    if op.function is getitem:
        return False
    return op.function in (where, setitem) or not op.tags.isdisjoint(_TAGS_OF_ARRAY_RESULTS)


def _check_settings(op: Op, arguments: Arguments) -> None:
    """Reject a tensor with a gradient that is passed where a plain number is read, such as an end of `linspace`."""
    for name, value in arguments.items():
        if type(value) is RemoteTensor and name not in op.tensor_parameters:
            value._check_implicit_read(f"{op.name}: its setting {name}")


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
    argument = signature.arguments.get(views.PARAMETER_NAMES[function])
    return x._view(ViewStep(function, argument, result.shape, None, signature), result.dtype)


def _getitem(signature: Signature, x: RemoteTensor, *tensors: RemoteTensor) -> RemoteTensor | None:
    """Return a view for a basic index, a copy for a single element, and None for an advanced index."""
    key, [result] = signature.arguments["key"], signature.results
    if tensors:
        if any(entry.shape or entry.dtype == dtypes.bool_ for entry in tensors) or not result.shape:
            return None
        if any(entry._is_abstract for entry in (x, *tensors)):
            return None
        # A 0-d integer tensor acts as a NumPy scalar, so the result is a view, and a view needs a concrete index.
        positions = map(int, tensors)
        key = tuple([next(positions) if isinstance(entry, Tensor) else entry for entry in key])
        signature = signatures.resolve(signature.op, {"x": x, "key": key}, x.device, None)[0]
    if result.shape or any(entry is Ellipsis for entry in key):
        return _view(signature, x)

    # A single element is a copy and not a view, like a NumPy scalar.
    base, chain = x._root._value, (*x._chain, ViewStep(getitem, key, (), None, signature))
    if scopes.current() is not None or x.device.session.is_taped(base) or placeholders.is_abstract_view(base, chain):
        return None
    if (cached := reader.read_cached(base, chain)) is not None:
        return RemoteTensor(Value.from_array(missing.rearrange(np.copy, cached), x.device))
    element = views.record_view(base, chain)
    element.origin = (base, chain) if base.origin is None else None
    return RemoteTensor(element)


def _reshape(signature: Signature, x: RemoteTensor) -> RemoteTensor | None:
    copy, shape = signature.arguments["copy"], signature.results[0].shape
    if not x._chain or views.layout_of(x._root.shape, x._chain).reshaped(shape):
        x = x.copy() if copy else x  # type: ignore[assignment]
        return x._view(ViewStep(reshape, shape, shape), x.dtype)
    if copy is False:
        raise InvalidArgumentError(f"reshape: this view cannot have shape {shape} without a copy")
    return None


def _real(signature: Signature, x: RemoteTensor) -> RemoteTensor | None:
    return _view(signature, x) if x.dtype in dtypes.COMPLEXES else x


def _imag(signature: Signature, x: RemoteTensor) -> RemoteTensor | None:
    return _view(signature, x) if x.dtype in dtypes.COMPLEXES else None


def _conversion(signature: Signature, x: RemoteTensor) -> RemoteTensor | None:
    """Handle an `astype` or a `to_device` that changes neither the dtype nor the device."""
    if signature.results[0].dtype != x.dtype or signature.arguments["device"] != x.device:
        return None
    if not signature.arguments.get("copy"):
        return x
    scope = scopes.current()
    # Sharing the value of a small view would keep its whole base alive.
    if x._chain and ((x.size > 1) & (x.size < x._root.size)) is True:
        return RemoteTensor(x.device.session.emit("concat", x.device, scope, arrays=(x._current_value(),)))
    # Values are immutable, so a copy can share the original's.
    return RemoteTensor(x._current_value(), is_array=not x._acts_as_scalar) if scope is None else None


# The ops whose result may be a view or the operand itself. A rule returns None if a step must be recorded after all.
_VIEW_RULES: dict[Op, Callable[..., RemoteTensor | None]] = {
    **{op_of(function): _view for function in views.PARAMETER_NAMES},
    OPS["getitem"]: _getitem,
    OPS["reshape"]: _reshape,
    OPS["real"]: _real,
    OPS["imag"]: _imag,
    OPS["astype"]: _conversion,
    OPS["to_device"]: _conversion,
}
