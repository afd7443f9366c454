"""How each op treats missing values. A composite with no rule here is decomposed, and any other op is refused.

A value leaves a masked tensor only through `where`, so the gradient of a missing element is always exactly zero.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops import BACKEND_OPS, OPS, creation, reductions, views
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.ops.elementwise import isnan, pow, sqrt, where
from tensord.spec.ops.indexing import indexed_dims
from tensord.spec.ops.masks import filled, mask_of
from tensord.spec.sizes import with_size
from tensord.spec.tensor import Tensor
from tensord_service.autograd.tape import Tracked
from tensord_service.kernels.grouped_scans import scan_groups
from tensord_service.modes.masked import statistics
from tensord_service.modes.masked.tensor import Masked, Rule, masked, split_mask, unsupported

_IDENTITIES = {
    **dict.fromkeys(("sum", "cumsum", "any"), False),
    **dict.fromkeys(("prod", "cumprod", "all"), True),
    **dict.fromkeys(("min", "cummin"), math.inf),
    **dict.fromkeys(("max", "cummax", "logcumsumexp"), -math.inf),
}


def _unmasked(op: Op, arguments: Arguments) -> dict[str, Any]:
    return op.replace(arguments, Masked.unwrapped, Masked)


def _union(*masks: Tensor | None) -> Any:
    """Return the union of the masks that are not None, or None if all are."""
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.or_, present) if present else None


def _filled(x: Any, value: Any) -> Any:
    """Return a plain tensor with `value` in place of each missing element.

    Any unmasked argument is returned as it is.
    """
    plain, mask = split_mask(x)
    return plain if mask is None else where(mask, creation.full((), value, dtype=x.dtype, device=x.device), plain)


def _elementwise(op: Op, arguments: Arguments) -> Sequence[Any]:
    mask, plain = _union(*[x.mask for x in op.operands(arguments, Masked)]), _unmasked(op, arguments)
    # The value under a mask must not make an integer power fail, nor put 0 * NaN into the other operand's gradient.
    if op.function is pow or op.operands(plain, Tracked):
        plain = op.replace(plain, lambda x: where(mask, True, x))
    [result] = op.bind(plain)
    return (masked(result, mask if mask.device == result.device else mask.to_device(result.device)),)


def _and_or(is_or: bool, op: Op, arguments: Arguments) -> Sequence[Any]:
    """Apply three-valued logic, as pandas and SQL do: true or missing is true, and false and missing is false."""
    if op.infer(arguments)[0].dtype != dtypes.bool_:
        return _elementwise(op, arguments)
    [result] = op.bind(op.replace(arguments, lambda x: _filled(x, not is_or), Masked))
    is_undecided = ~result if is_or else result
    return (masked(result, is_undecided & _union(*[x.mask for x in op.operands(arguments, Masked)])),)


def _where(op: Op, arguments: Arguments) -> Sequence[Any]:
    (condition, unknown), first, second = (split_mask(arguments[name]) for name in op.tensor_parameters)
    branch_masks = [False if mask is None else mask for _, mask in (first, second)]
    chosen = None if first[1] is None and second[1] is None else where(condition, *branch_masks)
    return (masked(where(condition, first[0], second[0]), _union(unknown, chosen)),)


def _rearrange(op: Op, arguments: Arguments) -> Sequence[Any]:
    """Run an op that only moves elements, and move the mask in the same way."""
    if isinstance(arguments.get("repeats"), Masked):
        raise unsupported(op, "repeats")
    moved = (
        {"arrays": tuple(map(mask_of, arguments["arrays"]))} if "arrays" in arguments else {"x": arguments["x"].mask}
    )
    return (masked(op.bind(_unmasked(op, arguments))[0], op.bind({**arguments, **moved})[0]),)


def _getitem(op: Op, arguments: Arguments) -> Sequence[Any]:
    """Index a tensor. A missing boolean selects nothing, and a missing integer index gives a missing element."""
    (x, mask), original_key = split_mask(arguments["x"]), arguments["key"]
    key = tuple([_filled(entry, False) for entry in original_key])
    masks = [None if mask is None else mask[key]]
    for position, (entry, dims) in enumerate(zip(original_key, indexed_dims(x.shape, original_key), strict=False)):
        if isinstance(entry, Masked) and entry.dtype != dtypes.bool_:
            # Indexing false and true by the entry's mask spreads that mask as the key spreads the entry.
            false_and_true = (creation.arange(2, device=x.device) == 1).reshape(2, *[1] * (x.ndim - dims.stop))
            spread = views.broadcast_to(false_and_true, with_size(x.shape, dims.start, 2))
            masks.append(spread[(*key[:position], entry.mask.astype(dtypes.int64), *key[position + 1 :])])
    return (masked(x[key], _union(*masks)),)


def _setitem(op: Op, arguments: Arguments) -> Sequence[Any]:
    if any(isinstance(entry, Masked) and entry.dtype != dtypes.bool_ for entry in arguments["key"]):
        raise unsupported(op, "position")
    (x, mask), (value, value_mask) = split_mask(arguments["x"]), split_mask(arguments["value"])
    key = tuple([_filled(entry, False) for entry in arguments["key"]])
    if mask is not None or value_mask is not None:
        written = False if value_mask is None else value_mask
        [mask] = op.bind({"x": mask_of(arguments["x"]), "key": key, "value": written})
    return (masked(op.bind({"x": x, "key": key, "value": value})[0], mask),)


def _identity(name: str, dtype: DType) -> Any:
    """Return the identity element of a scan or a reduction. For an integer dtype, its bounds replace the infinities."""
    identity = _IDENTITIES[name]
    if dtypes.is_inexact(dtype) or math.isfinite(identity):
        return identity
    low, high = dtypes.bounds(dtype)
    return high if identity > 0 else low


def _scan(op: Op, arguments: Arguments) -> Sequence[Any]:
    """Scan with the identity element in place of missing values.

    A tie goes to the last index, so in `cummin` and `cummax` a missing element never wins where the result is present.
    """
    if isinstance(arguments["carry"], Masked):
        raise unsupported(op, "carry")
    x, dtype = arguments["x"], op.infer(arguments)[0].dtype
    values = _filled(x.astype(dtype), _identity(op.name, dtype))
    arguments = {**arguments, "x": values, "reset": _filled(arguments["reset"], False)}
    results = op.bind(arguments) if arguments["by"] is None else scan_groups(op, arguments)
    count = len(results) - (arguments["carry"] is not False)
    parts = map(split_mask, results[:count])
    return (*[masked(result, _union(mask, split_mask(x)[1])) for result, mask in parts], *results[count:])


def _reduce(op: Op, arguments: Arguments) -> Sequence[Any]:
    x = arguments["x"]
    return op.bind({**arguments, "x": _filled(x, _identity(op.name, x.dtype))})


def _min_or_max(op: Op, arguments: Arguments) -> Sequence[Any]:
    x, options = arguments["x"], {name: arguments[name] for name in ("axis", "keepdims")}
    [best] = _reduce(op, arguments)
    # If every present value equals the identity, it ties with the missing ones, which must get none of the gradient.
    if isinstance(best, Tracked):
        best = where(best == _identity(op.name, x.dtype), reductions.mean(x, **options), best)
    return (masked(split_mask(best)[0], reductions.all(x.mask, **options)),)


def _argmin_or_argmax(op: Op, arguments: Arguments) -> Sequence[Any]:
    x, axis, keepdims = arguments["x"], arguments["axis"], arguments["keepdims"]
    [best] = _reduce(OPS[op.name.removeprefix("arg")], {"x": x, "axis": axis, "keepdims": True})
    is_best = ((x.plain == best) | isnan(x.plain)) & ~x.mask
    return (masked(is_best.argmax(axis, keepdims=keepdims), x.mask.all(axis, keepdims=keepdims)),)


def _divided_by_count(total: Tensor, x: Any, axis: Any, keepdims: bool, correction: float = 0) -> Any:
    """Divide `total` by the count of present values in `x`, less `correction`.

    The result is missing where that divisor is not positive.
    """
    count = (~x.mask).sum(axis, keepdims=keepdims) - correction
    is_missing = count <= 0
    return masked(total / where(is_missing, 1, count).astype(total.dtype), is_missing)


def _mean(op: Op, arguments: Arguments) -> Sequence[Any]:
    x, axis, keepdims = arguments["x"], arguments["axis"], arguments["keepdims"]
    total = x.sum(axis, dtype=reductions.accumulator_dtype(x), keepdims=keepdims)
    return (_divided_by_count(total, x, axis, keepdims).astype(dtypes.to_inexact(x.dtype)),)


def _var_or_std(op: Op, arguments: Arguments) -> Sequence[Any]:
    (x, dtype), axis, keepdims = reductions.upcast(arguments["x"]), arguments["axis"], arguments["keepdims"]
    total, scale = reductions.scaled_squares(x, axis, keepdims)
    result = _divided_by_count(total, x, axis, keepdims, arguments["correction"])
    if op.function is reductions.std:  # at the cusp the gradient is 0, as for a plain tensor
        result = where(result == 0, 0, sqrt(where(result == 0, 1, result))) / scale
    else:
        result = result / scale / scale
    return (result.astype(dtypes.real_of(dtype)),)


def _pool(op: Op, arguments: Arguments) -> Sequence[Any]:
    """Pool a tensor, so that a window with any missing value gives a missing result.

    Decomposing the op would skip the missing values of a large window, but not those of a small one.
    """
    x, window = arguments["x"], {name: value for name, value in arguments.items() if name != "count_include_pad"}
    [result] = op.bind({**arguments, "x": _filled(x, False)})
    return (masked(result, OPS["max_pool"].bind({"dilation": 1, **window, "x": x.mask})[0]),)


def _with_mask(op: Op, arguments: Arguments) -> Sequence[Any]:
    x, mask = split_mask(arguments["x"])
    x = x[...] if isinstance(x, Tracked) else x  # so that the result has a gradient of its own
    return (masked(x, _union(mask, _filled(arguments["mask"], True))),)


def _fill(op: Op, arguments: Arguments) -> Sequence[Any]:
    x, value = arguments["x"], arguments["fill_value"]
    if not isinstance(x, Masked):
        return (x,)
    return (where(x.mask, value.astype(x.dtype), x.plain) if isinstance(value, Tensor) else _filled(x, value),)


def _refuse(op: Op, arguments: Arguments) -> Sequence[Any]:
    raise unsupported(op, "operand, since it takes the mask separately")


def _keep_mask(op: Op, arguments: Arguments) -> Sequence[Any]:
    return (masked(op.bind(_unmasked(op, arguments))[0], arguments["x"].mask),)


def _grad(op: Op, arguments: Arguments) -> Sequence[Any]:
    """Compute gradients as plain tensors, which are zero where a value is missing."""
    seeds = {name: _filled(arguments[name], 0) for name in ("y", "cotangent")}
    gradients = op.bind({**_unmasked(op, arguments), **seeds})
    return [filled(masked(g, split_mask(x)[1]), 0) for g, x in zip(gradients, arguments["wrt"], strict=True)]


RULES: dict[str, Rule] = {
    **{op.name: _elementwise for op in BACKEND_OPS if Tag.POINTWISE in op.tags},
    **{op.name: _scan for op in BACKEND_OPS if Tag.SCAN in op.tags},
    **dict.fromkeys(("clip", "to_device"), _elementwise),
    **dict.fromkeys(("relu", "sigmoid"), _elementwise),  # not decomposed, since they have derivative rules
    **dict.fromkeys(("reshape", "permute_dims", "broadcast_to", "linalg.diagonal", "concat", "repeat"), _rearrange),
    "contiguous": _rearrange,
    **dict.fromkeys(("sum", "prod", "any", "all"), _reduce),
    **dict.fromkeys(("min", "max"), _min_or_max),
    **dict.fromkeys(("argmin", "argmax"), _argmin_or_argmax),
    "mean": _mean,
    **dict.fromkeys(("var", "std"), _var_or_std),
    **dict.fromkeys(("max_pool", "avg_pool"), _pool),
    **dict.fromkeys(("track", "stop_gradient"), _keep_mask),
    **dict.fromkeys(("logical_and", "bitwise_and"), functools.partial(_and_or, False)),
    **dict.fromkeys(("logical_or", "bitwise_or"), functools.partial(_and_or, True)),
    **dict.fromkeys(("window_reduce", "ewm_reduce", "group_order"), _refuse),
    **statistics.RULES,
    "where": _where,
    "getitem": _getitem,
    "setitem": _setitem,
    "with_mask": _with_mask,
    "mask_of": lambda op, arguments: (arguments["x"].mask,),
    "filled": _fill,
    "grad": _grad,
}
