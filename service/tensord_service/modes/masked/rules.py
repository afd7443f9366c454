"""What each op does with gaps. A composite that is not here decomposes, and any other op is refused.

A value leaves a masked tensor only through `where`, so the cotangent of a missing element is always an exact zero.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.errors import MissingKernelError
from tensord.spec.ops import BACKEND_OPS, OPS, creation, reductions, views
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.ops.elementwise import isnan, pow, sqrt, where
from tensord.spec.ops.indexing import indexed_dims
from tensord.spec.ops.masks import filled, mask_of
from tensord.spec.sizes import with_size
from tensord.spec.tensor import Tensor
from tensord_service.autograd.tape import Tracked
from tensord_service.modes.masked.tensor import Masked, Rule, masked, parts

_NEUTRAL = {
    **dict.fromkeys(("sum", "cumsum", "any"), False),
    **dict.fromkeys(("prod", "cumprod", "all"), True),
    **dict.fromkeys(("min", "cummin"), math.inf),
    **dict.fromkeys(("max", "cummax", "logcumsumexp"), -math.inf),
}


def _plain(op: Op, arguments: Arguments) -> dict[str, Any]:
    return op.replace(arguments, Masked.unwrapped, Masked)


def _either(*masks: Tensor | None) -> Any:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.or_, present) if present else None


def _refuse(op: Op, what: str) -> MissingKernelError:
    return MissingKernelError(f"{op.name}: it has no rule for a masked {what}; close its gaps with filled")


def _filled(x: Any, value: Any) -> Any:
    plain, mask = parts(x)
    return plain if mask is None else where(mask, creation.full((), value, dtype=x.dtype, device=x.device), plain)


def _elementwise(op: Op, arguments: Arguments) -> Sequence[Any]:
    mask, plain = _either(*[x.mask for x in op.operands(arguments, Masked)]), _plain(op, arguments)
    # What lies in a gap must not fail a power of integers, nor put 0 * NaN into the other operand's gradient.
    if op.function is pow or op.operands(plain, Tracked):
        plain = op.replace(plain, lambda x: where(mask, True, x))
    [result] = op.bind(plain)
    return (masked(result, mask if mask.device == result.device else mask.to_device(result.device)),)


def _logic(is_or: bool, op: Op, arguments: Arguments) -> Sequence[Any]:
    """Three-valued logic, as in pandas and SQL: true or missing is true, and false and missing is false."""
    if op.infer(arguments)[0].dtype != dtypes.bool_:
        return _elementwise(op, arguments)
    [result] = op.bind(op.replace(arguments, lambda x: _filled(x, not is_or), Masked))
    is_undecided = ~result if is_or else result
    return (masked(result, is_undecided & _either(*[x.mask for x in op.operands(arguments, Masked)])),)


def _where(op: Op, arguments: Arguments) -> Sequence[Any]:
    (condition, unknown), first, second = (parts(arguments[name]) for name in op.tensor_parameters)
    gaps = [False if mask is None else mask for _, mask in (first, second)]
    chosen = None if first[1] is None and second[1] is None else where(condition, *gaps)
    return (masked(where(condition, first[0], second[0]), _either(unknown, chosen)),)


def _moving(op: Op, arguments: Arguments) -> Sequence[Any]:
    """The mask goes where the elements go."""
    if isinstance(arguments.get("repeats"), Masked):
        raise _refuse(op, "repeats")
    moved = (
        {"arrays": tuple(map(mask_of, arguments["arrays"]))} if "arrays" in arguments else {"x": arguments["x"].mask}
    )
    return (masked(op.bind(_plain(op, arguments))[0], op.bind({**arguments, **moved})[0]),)


def _getitem(op: Op, arguments: Arguments) -> Sequence[Any]:
    """A missing truth selects nothing, and a missing position gives a missing element."""
    (x, mask), given = parts(arguments["x"]), arguments["key"]
    key = tuple([_filled(entry, False) for entry in given])
    found = [None if mask is None else mask[key]]
    for position, (entry, dims) in enumerate(zip(given, indexed_dims(x.shape, given), strict=False)):
        if isinstance(entry, Masked) and entry.dtype != dtypes.bool_:
            # Indexing false and true by the entry's mask spreads that mask as the key spreads the entry.
            truths = (creation.arange(2, device=x.device) == 1).reshape(2, *[1] * (x.ndim - dims.stop))
            marks = views.broadcast_to(truths, with_size(x.shape, dims.start, 2))
            found.append(marks[(*key[:position], entry.mask.astype(dtypes.int64), *key[position + 1 :])])
    return (masked(x[key], _either(*found)),)


def _setitem(op: Op, arguments: Arguments) -> Sequence[Any]:
    if any(isinstance(entry, Masked) and entry.dtype != dtypes.bool_ for entry in arguments["key"]):
        raise _refuse(op, "position")
    (x, mask), (value, gaps) = parts(arguments["x"]), parts(arguments["value"])
    key = tuple([_filled(entry, False) for entry in arguments["key"]])
    if mask is not None or gaps is not None:
        [mask] = op.bind({"x": mask_of(arguments["x"]), "key": key, "value": False if gaps is None else gaps})
    return (masked(op.bind({"x": x, "key": key, "value": value})[0], mask),)


def _neutral(name: str, dtype: DType) -> Any:
    """The element that leaves a scan or a reduction as it is. An infinity stands for the end of the dtype's range."""
    neutral = _NEUTRAL[name]
    if dtypes.is_inexact(dtype) or math.isfinite(neutral):
        return neutral
    low, high = (False, True) if dtype == dtypes.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if neutral > 0 else low


def _scan(op: Op, arguments: Arguments) -> Sequence[Any]:
    """A tie goes to the last index, so the neutral element in a gap never wins where the result is present."""
    if isinstance(arguments["carry"], Masked):
        raise _refuse(op, "carry")
    x, dtype = arguments["x"], op.infer(arguments)[0].dtype
    closed = _filled(x.astype(dtype), _neutral(op.name, dtype))
    results = op.bind({**arguments, "x": closed, "reset": _filled(arguments["reset"], False)})
    count = len(results) - (arguments["carry"] is not False)
    return (*[masked(result, parts(x)[1]) for result in results[:count]], *results[count:])


def _total(op: Op, arguments: Arguments) -> Sequence[Any]:
    x = arguments["x"]
    return op.bind({**arguments, "x": _filled(x, _neutral(op.name, x.dtype))})


def _extreme(op: Op, arguments: Arguments) -> Sequence[Any]:
    x, over = arguments["x"], {name: arguments[name] for name in ("axis", "keepdims")}
    [best] = _total(op, arguments)
    if isinstance(best, Tracked):  # if all that is present ties with the gaps, they must get no share of the gradient
        best = where(best == _neutral(op.name, x.dtype), reductions.mean(x, **over), best)
    return (masked(parts(best)[0], reductions.all(x.mask, **over)),)


def _position(op: Op, arguments: Arguments) -> Sequence[Any]:
    x, axis, keepdims = arguments["x"], arguments["axis"], arguments["keepdims"]
    [best] = _total(OPS[op.name.removeprefix("arg")], {"x": x, "axis": axis, "keepdims": True})
    is_best = ((x.plain == best) | isnan(x.plain)) & ~x.mask
    return (masked(is_best.argmax(axis, keepdims=keepdims), x.mask.all(axis, keepdims=keepdims)),)


def _divided_by_count(total: Tensor, x: Any, axis: Any, keepdims: bool, correction: float = 0) -> Any:
    """`total` over the count of what is present in `x`, less `correction`. It is missing where that is not positive."""
    count = (~x.mask).sum(axis, keepdims=keepdims) - correction
    is_missing = count <= 0
    return masked(total / where(is_missing, 1, count).astype(total.dtype), is_missing)


def _mean(op: Op, arguments: Arguments) -> Sequence[Any]:
    x, axis, keepdims = arguments["x"], arguments["axis"], arguments["keepdims"]
    total = x.sum(axis, dtype=reductions.accumulator_dtype(x), keepdims=keepdims)
    return (_divided_by_count(total, x, axis, keepdims).astype(dtypes.to_inexact(x.dtype)),)


def _spread(op: Op, arguments: Arguments) -> Sequence[Any]:
    (x, dtype), axis, keepdims = reductions.upcast(arguments["x"]), arguments["axis"], arguments["keepdims"]
    total, scale = reductions.scaled_squares(x, axis, keepdims)
    result = _divided_by_count(total, x, axis, keepdims, arguments["correction"])
    if op.function is reductions.std:  # at the cusp the gradient is 0, as for a plain tensor
        result = where(result == 0, 0, sqrt(where(result == 0, 1, result))) / scale
    else:
        result = result / scale / scale
    return (result.astype(dtypes.real_of(dtype)),)


def _pool(op: Op, arguments: Arguments) -> Sequence[Any]:
    """Its parts would skip the gaps in a large window, and not in a small one."""
    x, window = arguments["x"], {own: value for own, value in arguments.items() if own != "count_include_pad"}
    [result] = op.bind({**arguments, "x": _filled(x, False)})
    return (masked(result, OPS["max_pool"].bind({"dilation": 1, **window, "x": x.mask})[0]),)


def _with_mask(op: Op, arguments: Arguments) -> Sequence[Any]:
    x, mask = parts(arguments["x"])
    x = x[...] if isinstance(x, Tracked) else x  # so that the result has a gradient of its own
    return (masked(x, _either(mask, _filled(arguments["mask"], True))),)


def _fill(op: Op, arguments: Arguments) -> Sequence[Any]:
    x, value = arguments["x"], arguments["fill_value"]
    if not isinstance(x, Masked):
        return (x,)
    return (where(x.mask, value.astype(x.dtype), x.plain) if isinstance(value, Tensor) else _filled(x, value),)


def _keeping_the_mask(op: Op, arguments: Arguments) -> Sequence[Any]:
    return (masked(op.bind(_plain(op, arguments))[0], arguments["x"].mask),)


def _grad(op: Op, arguments: Arguments) -> Sequence[Any]:
    """A gradient is plain, and zero in the gaps."""
    closed = {name: _filled(arguments[name], 0) for name in ("y", "cotangent")}
    found = op.bind({**_plain(op, arguments), **closed})
    return [filled(masked(g, parts(x)[1]), 0) for g, x in zip(found, arguments["wrt"], strict=True)]


RULES: dict[str, Rule] = {
    **{op.name: _elementwise for op in BACKEND_OPS if Tag.POINTWISE in op.tags},
    **{op.name: _scan for op in BACKEND_OPS if Tag.SCAN in op.tags},
    **dict.fromkeys(("clip", "to_device"), _elementwise),
    **dict.fromkeys(("relu", "sigmoid"), _elementwise),  # which have derivatives of their own
    **dict.fromkeys(("reshape", "permute_dims", "broadcast_to", "linalg.diagonal", "concat", "repeat"), _moving),
    "contiguous": _moving,
    **dict.fromkeys(("sum", "prod", "any", "all"), _total),
    **dict.fromkeys(("min", "max"), _extreme),
    **dict.fromkeys(("argmin", "argmax"), _position),
    "mean": _mean,
    **dict.fromkeys(("var", "std"), _spread),
    **dict.fromkeys(("max_pool", "avg_pool"), _pool),
    **dict.fromkeys(("track", "stop_gradient"), _keeping_the_mask),
    **dict.fromkeys(("logical_and", "bitwise_and"), functools.partial(_logic, False)),
    **dict.fromkeys(("logical_or", "bitwise_or"), functools.partial(_logic, True)),
    "where": _where,
    "getitem": _getitem,
    "setitem": _setitem,
    "with_mask": _with_mask,
    "mask_of": lambda op, arguments: (arguments["x"].mask,),
    "filled": _fill,
    "grad": _grad,
}
