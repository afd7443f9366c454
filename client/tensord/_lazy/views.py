"""Views, on a service whose tensors are values.

A view is a base and a chain of steps. It records nothing until it is used, and is then derived from what the base holds
at that time. A write goes the other way: each step puts its changed result back into its operand.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensord._lazy import scopes
from tensord._lazy.graph import Value
from tensord._lazy.scopes import Scope
from tensord._lazy.session import Session
from tensord._lazy.signatures import Signature
from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.layouts import VIEW_PARAMETERS, Layout
from tensord.spec.ops import indexing
from tensord.spec.ops.casts import imag, real
from tensord.spec.ops.definition import op_of
from tensord.spec.ops.gradients import stop_gradient
from tensord.spec.ops.indexing import getitem
from tensord.spec.ops.linalg import diagonal
from tensord.spec.ops.views import broadcast_to, permute_dims, reshape
from tensord.spec.sizes import Shape
from tensord.spec.symbolic.values import is_symbolic

MAX_CHAIN = 12  # a longer one is restated by its layout, so that a loop of views holds bounded memory

# The one setting of each op that is a view.
SETTINGS = {**VIEW_PARAMETERS, real: "", imag: ""}
_GATHER = None  # no op: its setting is a `Layout` of the base, and it reads and writes by position
_READ_ONLY = {broadcast_to: "a broadcast", diagonal: "a diagonal"}


class ViewStep(NamedTuple):
    op: Any  # the op's function
    setting: Any
    shape: Shape
    scope: Scope | None = None
    signature: Signature | None = None  # of the op that takes this step, if the caller's call has given it already


Chain: TypeAlias = tuple[ViewStep, ...]


def extended(base: Shape, chain: Chain, step: ViewStep) -> Chain:
    chain = (*chain, step)
    if len(chain) <= MAX_CHAIN:
        return chain
    found, shape = layout(base, chain), step.shape
    if is_symbolic(*base, *shape, *found.strides, found.offset):
        return chain
    flat = found.reshaped((math.prod(shape),))
    if flat is not None and (flat.strides[0] or flat.shape[0] < 2):
        count, stride = flat.shape[0], flat.strides[0] or 1
        stop = flat.offset + count * stride
        part = slice(flat.offset, None if stop < 0 else stop, stride)
        whole = (math.prod(base),)
        short: Chain = (ViewStep(reshape, whole, whole), ViewStep(getitem, (part,), flat.shape))
        short = (*short, ViewStep(reshape, shape, shape))
    else:
        short = (ViewStep(_GATHER, found, shape),)
    # Taking a part commutes with the other steps. A broadcast to the same shape keeps the view read-only.
    short += tuple([ViewStep(old.op, None, shape) for old in chain if old.op in (real, imag)])
    short += tuple([ViewStep(reshape, shape, shape, scope) for scope in {old.scope for old in chain} if scope])
    return (*short, ViewStep(broadcast_to, shape, shape)) if any(old.op in _READ_ONLY for old in chain) else short


def layout(base: Shape, chain: Chain) -> Layout:
    found: Any = Layout.contiguous(base)
    for op, setting, shape, *_ in chain:
        if op in VIEW_PARAMETERS:
            found = found.after_view(op, setting, shape)
        elif op is _GATHER:
            found = setting
    result: Layout = found
    return result


def check_writable(chain: Chain) -> None:
    for step in chain:
        if step.op in _READ_ONLY:
            raise InvalidArgumentError(f"a view of {_READ_ONLY[step.op]} cannot be written to; write to its copy()")


def applied(array: Array, chain: Chain) -> Array:
    """The view of an array that is here."""
    data, mask = missing.split(array)
    if mask is None or any(step.scope and step.scope.disable for step in chain):
        return _applied(data, chain)
    moves = tuple([step for step in chain if step.op not in (real, imag)])
    return missing.join(_applied(data, chain), _applied(mask, moves))


def _applied(array: Array, chain: Chain) -> Array:
    for op, setting, shape, *_ in chain:
        if op is getitem:
            array = array[setting if any(entry is Ellipsis for entry in setting) else (*setting, ...)]
        elif op is diagonal:
            array = array.diagonal(max(min(setting, array.shape[-1]), -array.shape[-2]), -2, -1)
        elif op is _GATHER:
            strides = [stride * array.itemsize for stride in setting.strides]
            array = np.ndarray(shape, array.dtype, array.reshape(-1).copy(), setting.offset * array.itemsize, strides)
        else:
            array = getattr(np, op.__name__)(array, *([setting] if SETTINGS[op] else []))
    return array


def derived(value: Value, chain: Chain) -> Value:
    for op, setting, _, scope, signature in chain:
        if signature is not None:
            [value] = value.device.session.record(signature, (value,), (), value.device, scope)
        elif op is _GATHER:
            value = _emit(getitem, _flat(value), scope, key=(_positions(setting, value),))
        else:
            value = _emit(op, value, scope, **({SETTINGS[op]: setting} if SETTINGS[op] else {}))
    return value


def written(base: Value, chain: Chain, setitem: Signature | None, given: list[Value]) -> Value:
    """The base after a `setitem` on its view, whose other operands are `given`.

    Without a signature, `given` holds the view's whole new value.
    """
    session, operands, scope = base.device.session, [base], scopes.current()
    if scope is not None and scope.is_no_grad and session.is_taped(base):
        # Only what is written loses its gradient, and not the rest of the base.
        scope, given = scope.with_grad, [_emit(stop_gradient, x) if dtypes.is_inexact(x.dtype) else x for x in given]
    for step in chain[: len(chain) - (setitem is None)]:
        operands.append(derived(operands[-1], (step._replace(scope=None),)))
    [new] = given if setitem is None else session.record(setitem, (operands[-1], *given), (), base.device, scope)
    for position in range(len(chain) - 1, -1, -1):
        (op, setting, *_), old = chain[position], operands[position]
        if op is getitem:
            new = _emit(indexing.setitem, old, scope, key=setting, value=new)
        elif op is permute_dims:
            new = _emit(op, new, scope, axes=tuple(np.argsort([axis % len(setting) for axis in setting]).tolist()))
        elif op in (real, imag):
            parts = {"real": new, "imag": _emit(imag, old)} if op is real else {"real": _emit(real, old), "imag": new}
            new = session.emit("make_complex", old.device, scope, **parts)
        else:
            if op is _GATHER:
                new = _emit(indexing.setitem, _flat(old), scope, key=(_positions(setting, old),), value=new)
            new = _emit(reshape, new, scope, shape=old.shape)
    return new


def _emit(op: Any, x: Value, scope: Scope | None = None, **settings: Any) -> Value:
    session: Session = x.device.session
    return session.emit(op_of(op).name, x.device, scope, x=x, **settings)


def _flat(value: Value) -> Value:
    return _emit(reshape, value, shape=(value.size,))


def _positions(where: Layout, like: Value) -> Value:
    device = like.device
    session: Session = device.session
    positions = session.emit("full", device, shape=(), fill_value=where.offset, dtype=dtypes.int64, device=device)
    for size, stride in zip(where.shape, where.strides, strict=True):
        steps = session.emit(
            "multiply", device, x1=session.emit("arange", device, start=size, device=device), x2=stride
        )
        positions = session.emit("add", device, x1=_emit(getitem, positions, key=(..., None)), x2=steps)
    return positions
