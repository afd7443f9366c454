"""Elementwise ops. The reference casts the operands to their common dtype, computes in double, and rounds once."""

import operator

import numpy as np
import scipy.special
import torch

from tests.ops.dtype_rules import (
    BOOL,
    COMPLEX64,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    INTEGERS,
    NUMERIC,
    REAL,
    SIGNED,
    UINT8,
    UINT64,
    cast,
    common,
    floating,
    kind,
    real_of,
    rounded,
    wide,
    working,
)
from tests.ops.record import (
    CLOSE,
    COMPLEXES,
    EQUAL,
    EXACT,
    MATRIX,
    ROUNDED,
    VECTOR,
    WHOLES,
    Invalid,
    Record,
    Tolerance,
    WrongDType,
    fails,
    refuses,
)
from tests.ops.samples import BROADCASTS, LARGE, SHAPES, call, edges, extremes
from tests.support.arrays import ALL, BFLOAT16, COMPLEX, FLOATING, WHOLE, from_torch, to_torch

REAL_NUMERIC = INTEGERS + FLOATING
_SCALARS = [True, 3, 0.3, 1.5 - 2j]  # one of each kind
_MIXTURES = [(INT32, BFLOAT16), (FLOAT16, INT64), (FLOAT16, BFLOAT16), (UINT8, INT8), (FLOAT64, COMPLEX64)]
_REASONS = {0: "bool does not support this arithmetic", 2: "it takes integers or bool", 3: "has no order"}


def _same(dtype):
    return dtype


def _truth(dtype):
    return BOOL


def _reference(function, computed=_same, result=_same):
    def reference(*operands):
        dtype = computed(common(*operands))
        exact = [wide(cast(x, dtype if np.ndim(x) else working(dtype))) for x in operands]
        return rounded(function(*exact), result(dtype))

    return reference


def _other_dtypes(dtypes, count):
    reasons = {**_REASONS, 3: _REASONS[3 if FLOAT32 in dtypes else 2]}
    others = [dtype for dtype in ALL if dtype not in dtypes]
    return [refuses(WrongDType, reasons[kind(dtype)], *[np.ones(2, dtype)] * count) for dtype in others]


def unary(function, dtypes=ALL, compare=EXACT, computed=_same, result=_same, *, domain=(-4, 4), far=True, large=False):
    """`far` adds huge and tiny values. Complex infinities are for ops that treat each part by itself."""

    def samples(draw, dtype):
        parts = [draw.dense((24,), dtype, *domain)]
        parts += [edges(dtype)] if dtype not in COMPLEX or compare is EXACT else [np.zeros(0, dtype)]
        parts += [extremes(dtype)] if dtype in FLOATING and far else []
        yield call(np.concatenate(parts))
        for shape in SHAPES + [LARGE] * (large and dtype == FLOAT32):
            yield call(draw(shape, dtype, *domain))

    return Record(dtypes, samples, _reference(function, computed, result), compare, _other_dtypes(dtypes, 1))


def transcendental(function, dtypes=ALL, **options):
    return unary(function, dtypes, CLOSE, floating, **options)


def binary(
    function, dtypes=ALL, compare=EXACT, computed=_same, result=_same, *, into_domain=None, more=None, refusals=()
):
    """`into_domain` takes a sample's operands into the op's domain, and `more` yields further samples."""

    def operands(draw, dtype):
        has_edges = dtype not in COMPLEX or compare is EXACT
        values = np.concatenate([draw.dense((6,), dtype), edges(dtype)[: None if has_edges else 0]])
        yield values[:, None].copy(), values
        scalars = [scalar for scalar in _SCALARS if common(values, scalar) in dtypes]
        for position, (left, right) in enumerate(BROADCASTS):
            yield draw(left, dtype), draw(right, dtype)
            yield draw(left, dtype), draw(right, draw.partner(dtype, dtypes))
            x, scalar = draw(left, dtype), scalars[position % len(scalars)]
            yield (x, scalar) if position < len(scalars) else (scalar, x)
        for pair in _MIXTURES if dtype == (FLOAT32 if FLOAT32 in dtypes else INT32) else ():
            if set(pair) <= set(dtypes):  # with integers that bfloat16 has to round
                yield [
                    draw((9,), operand_dtype, *((-300, 300) if operand_dtype == INT32 else ()))
                    for operand_dtype in pair
                ]

    def samples(draw, dtype):
        for pair in operands(draw, dtype):
            yield call(*(into_domain(*pair) if into_domain else pair))
        yield from more(draw, dtype) if more else ()

    refusals = [
        *refusals,
        *_other_dtypes(dtypes, 2),
        refuses(Invalid, "the shapes (3,) and (2,) do not broadcast", WHOLES, WHOLES[:2]),
    ]
    if computed is _same and result is _same:
        refusals.append(refuses(WrongDType, "no integer dtype holds both", WHOLES, WHOLES.astype("uint64")))
        refusals.append(refuses(Invalid, "x2 is 300, which does not fit uint8", WHOLES.astype("uint8"), 300))
    return Record(dtypes, samples, _reference(function, computed, result), compare, refusals)


def _beyond_the_dtype(draw, dtype):
    if dtype == FLOAT32:
        yield call(edges(INT64)[:, None].copy(), edges(UINT64))
    for whole in (UINT8, INT64, UINT64) if dtype == FLOAT32 else ():
        for beyond in (np.iinfo(whole).min - 1, np.iinfo(whole).max + 1):
            yield from (call(edges(whole), beyond), call(beyond, edges(whole)))


def comparison(function, dtypes=REAL):
    record = binary(function, dtypes, result=_truth, more=_beyond_the_dtype)

    def reference(x1, x2):
        """Python compares its own numbers exactly. A Python float stands for the nearest one of the tensor's kind."""
        if type(x1) in (float, complex) or type(x2) in (float, complex):
            return record.reference(x1, x2)
        return cast(function(*[cast(wide(x) if isinstance(x, np.ndarray) else x, object) for x in (x1, x2)]), BOOL)

    return Record(dtypes, record.samples, reference, EXACT, record.refusals)


def _large(draw, dtype):
    if dtype == FLOAT32:
        yield call(draw(LARGE, dtype), draw(LARGE[1:], np.dtype("int16")))


def _far(draw, dtype):
    if dtype in FLOATING:
        yield call(extremes(dtype)[:, None].copy(), extremes(dtype))


def _shift(function):
    def shift(x, count):
        bits = 8 * x.itemsize
        one = np.frompyfunc(lambda a, n: function(a, n if 0 <= n < bits else bits) % 2**bits, 2, 1)
        return cast(cast(one(cast(x, object), cast(count, object)), f"uint{bits}"), x.dtype)

    return binary(shift, INTEGERS)


def _floor_divide(a, b):
    """With an infinite operand, the standard has the quotient itself."""
    return a // b if a.dtype in WHOLE else np.where(np.isinf(a) | np.isinf(b), a / b, a // b)


def _power(a, b):
    return np.power(a, b) if a.dtype in WHOLE else np.float_power(a, b)


def _has_a_power(a, b):
    if common(a, b) in SIGNED and isinstance(b, np.ndarray):
        return a, np.where(b < 0, ~b, b)
    if common(a, b) in COMPLEX and isinstance(a, np.ndarray):  # the standard leaves a complex power of 0 open
        return np.where(a == 0, np.ones_like(a), a), b
    return a, b


def _roots(draw, dtype):
    if dtype in FLOATING:
        yield from (call(edges(dtype), exponent) for exponent in (0.5, 2, -1, 0))


def _without_zeros(a, b):
    """Next to zero lies a subnormal number, and a complex quotient by zero is left open."""
    return [np.where(x == 0, np.ones_like(x), x) if isinstance(x, np.ndarray) else x for x in (a, b)]


def _has_a_quotient(a, b):
    return _without_zeros(a, b) if common(a, b) in COMPLEX else (a, b)


def _nextafter(a, b):
    dtype = floating(common(a, b))
    return from_torch(to_torch(cast(a, dtype)).nextafter(to_torch(cast(b, dtype))))


def _whole_stays(function):
    return lambda x: x if x.dtype in WHOLE else function(x)


def _where_samples(draw, dtype):
    yield call(draw((4, 6), BOOL), draw.edgy((4, 6), dtype), draw.edgy((6,), dtype))
    for left, right in BROADCASTS:
        yield call(draw(right, BOOL), draw(left, dtype), draw(right, draw.partner(dtype)))
    for scalar in _SCALARS:
        yield call(draw((3, 1), BOOL), draw((4,), dtype), scalar)
        yield call(draw((4,), BOOL), scalar, draw((), dtype))
    yield call(draw.edgy((9,), dtype), 1, 2.5)
    if dtype == FLOAT32:
        yield call(draw(LARGE, BOOL), draw(LARGE, dtype), -0.0)


def _where(condition, x1, x2):
    return np.where(cast(condition, BOOL), cast(x1, common(x1, x2)), cast(x2, common(x1, x2)))


def _clip_samples(draw, dtype):
    yield call(draw.edgy((4, 6), dtype), draw((6,), dtype, -3, 1), draw((4, 1), dtype, 1, 3))
    yield call(draw((5,), dtype))
    yield call(draw((), dtype), max=draw((3,), dtype))
    yield call(draw((9,), dtype), -0.5, 2.5)
    yield call(draw((4,), dtype), min=np.nan)
    if dtype != BOOL:
        yield call(draw((0, 2), dtype), 1, 2)
        yield call(draw.edgy((9,), dtype), min=1)
        yield call(draw((9,), dtype), -1000, 1000)
        yield call(draw((9,), dtype), max=draw((9,), draw.partner(dtype, REAL_NUMERIC), 0, 3))


def _clip(x, min=None, max=None):
    bounds = [bound for bound in (min, max) if bound is not None]
    dtype = common(x, *bounds) if x.dtype in WHOLE and common(x, *bounds) in FLOATING else x.dtype
    x, *bounds = (cast(a, object if dtype in WHOLE else float) for a in (x, *bounds))
    x = x if min is None else np.maximum(x, bounds[0])
    return cast(x if max is None else np.minimum(x, bounds[-1]), dtype)


_NEXTAFTER = binary(np.nextafter, REAL, computed=floating, into_domain=_without_zeros)
_NEGATIVE_POWER = fails(Invalid, "an integer to a negative power", WHOLES, WHOLES - 1)

RECORDS = {
    "abs": unary(np.abs, ALL, Tolerance(2, signed_zeros=True), result=real_of),
    "acos": transcendental(np.arccos, domain=(-1, 1)),
    "acosh": transcendental(np.arccosh, domain=(1, 9)),
    "add": binary(np.add, more=_large),
    "asin": transcendental(np.arcsin, domain=(-1, 1)),
    "asinh": transcendental(np.arcsinh),
    "atan": transcendental(np.arctan),
    "atan2": binary(np.arctan2, REAL, CLOSE, floating),
    "atanh": transcendental(np.arctanh, domain=(-1, 1)),
    "bitwise_and": binary(operator.and_, WHOLE),
    "bitwise_invert": unary(operator.invert, WHOLE),
    "bitwise_left_shift": _shift(operator.lshift),
    "bitwise_or": binary(operator.or_, WHOLE),
    "bitwise_right_shift": _shift(operator.rshift),
    "bitwise_xor": binary(operator.xor, WHOLE),
    "ceil": unary(_whole_stays(np.ceil), REAL),
    "conj": unary(np.conj),
    "copysign": binary(np.copysign, REAL, EXACT, floating),
    "cos": transcendental(np.cos),
    "cosh": transcendental(np.cosh),
    "divide": binary(np.divide, ALL, ROUNDED, floating, into_domain=_has_a_quotient),
    "equal": comparison(operator.eq, ALL),
    "erf": transcendental(scipy.special.erf, REAL, large=True).with_gradient(
        torch.erf, lambda draw: [call(draw(*shape)) for shape in ((2, 4), (), (0, 2))]
    ),
    "exp": transcendental(np.exp, large=True),
    "expm1": transcendental(np.expm1),
    "floor": unary(_whole_stays(np.floor), REAL),
    "floor_divide": binary(_floor_divide, REAL_NUMERIC),
    "greater": comparison(operator.gt),
    "greater_equal": comparison(operator.ge),
    "hypot": binary(np.hypot, REAL, CLOSE, floating, more=_far),
    "isfinite": unary(np.isfinite, result=_truth),
    "isinf": unary(np.isinf, result=_truth),
    "isnan": unary(np.isnan, result=_truth),
    "less": comparison(operator.lt),
    "less_equal": comparison(operator.le),
    "log": transcendental(np.log, domain=(0.1, 9)),
    "log1p": transcendental(np.log1p, domain=(-0.9, 9)),
    "log2": transcendental(np.log2, domain=(0.1, 9)),
    "log10": transcendental(np.log10, domain=(0.1, 9)),
    "logaddexp": binary(np.logaddexp, REAL, Tolerance(64), floating, more=_far),
    "logical_and": binary(np.logical_and, computed=_truth),
    "logical_not": unary(np.logical_not, computed=_truth),
    "logical_or": binary(np.logical_or, computed=_truth),
    "logical_xor": binary(np.logical_xor, computed=_truth),
    "maximum": binary(np.maximum, REAL, EQUAL),
    "minimum": binary(np.minimum, REAL, EQUAL),
    "multiply": binary(np.multiply, ALL, ROUNDED),
    "negative": unary(np.negative, NUMERIC),
    "nextafter": Record(REAL, _NEXTAFTER.samples, _nextafter, EXACT, _NEXTAFTER.refusals),
    "not_equal": comparison(operator.ne, ALL),
    "positive": unary(np.positive, NUMERIC),
    "pow": binary(_power, NUMERIC, CLOSE, into_domain=_has_a_power, more=_roots, refusals=[_NEGATIVE_POWER]),
    "reciprocal": unary(np.reciprocal, ALL, ROUNDED, floating, far=False),
    "remainder": binary(np.remainder, REAL_NUMERIC),
    "round": unary(_whole_stays(np.rint)),
    "sign": unary(np.sign, NUMERIC, Tolerance(0, 4)),
    "signbit": unary(np.signbit, REAL, EXACT, floating, _truth),
    "sin": transcendental(np.sin),
    "sinh": transcendental(np.sinh),
    "sqrt": unary(np.sqrt, ALL, ROUNDED, floating, domain=(0, 9)),
    "square": unary(np.square, NUMERIC, ROUNDED),
    "subtract": binary(np.subtract, NUMERIC),
    "tan": transcendental(np.tan),
    "tanh": transcendental(np.tanh),
    "trunc": unary(_whole_stays(np.trunc), REAL),
    "where": Record(
        ALL,
        _where_samples,
        _where,
        refusals=[
            refuses(Invalid, "do not broadcast", VECTOR[:2], MATRIX, 0),
            refuses(Invalid, "x2 is -1, which does not fit uint8", VECTOR, WHOLES.astype("uint8"), -1),
        ],
    ),
    "clip": Record(
        REAL,
        _clip_samples,
        _clip,
        EQUAL,
        [refuses(WrongDType, "has no order", COMPLEXES), refuses(Invalid, "do not broadcast", MATRIX, VECTOR[:2])],
    ),
}
