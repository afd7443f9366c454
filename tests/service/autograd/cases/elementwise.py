"""Elementwise ops, casts and activations."""

import numpy as np
import torch
from torch.nn import functional

from tensord.spec import dtypes
from tensord.spec.ops import OPS
from tests.ops.samples import call
from tests.service.autograd.case import array, kinked, smooth

_HOLOMORPHIC = """acos acosh asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2 negative positive reciprocal
    rsqrt sin sinh sqrt square tan tanh"""
_DOMAINS = {
    **dict.fromkeys(("acos", "asin", "atanh", "tan"), (-0.8, 0.8)),
    **dict.fromkeys(("log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sqrt"), (0.4, 3)),
    "acosh": (1.3, 3),
}
_THEIRS = {
    "sign": torch.sgn,
    "imag": lambda x: x.imag if x.is_complex() else 0 * x,
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "nextafter": lambda a, b: a + 0 * b,
    "make_complex": torch.complex,
    "gelu": functional.gelu,
    "track": torch.clone,
}


def _theirs(name):
    function = _THEIRS.get(name) or getattr(torch, name)
    return lambda *operands: function(
        *[x if torch.is_tensor(x) and x.dtype != torch.int64 else _double(x) for x in operands]
    )


def _double(x):
    return torch.as_tensor(x, dtype=torch.float64)


def _unary(r):
    of_complex = (*_HOLOMORPHIC.split(), "abs", "sign", "conj", "real", "imag")
    for name in (*of_complex, "ceil", "floor", "round", "trunc", "sigmoid", "relu", "gelu", "track"):
        low, high = _DOMAINS.get(name, (-2, 2))
        yield smooth(name, _theirs(name), *[call(r(*shape, low=low, high=high)) for shape in ((2, 4), (), (0, 2))])
        yield smooth(name, _theirs(name), call(r.complex(8))) if name in of_complex else []
    for name in ("abs", "sign", "relu"):
        yield kinked(name, _theirs(name), call(array(0, -0.0, 1, -1)))
    yield kinked("abs", torch.abs, call(np.array([0j, 1j])))
    yield kinked("sign", torch.sgn, call(np.array([0j, 1j])))
    yield smooth("sigmoid", torch.sigmoid, call(array(-800, 800)))
    yield smooth("gelu", functional.gelu, call(r(6), approximate="tanh"))
    yield kinked(
        "stop_gradient", lambda x: x * x.detach(), call(r(4)), ours=lambda x: x * OPS["stop_gradient"].function(x)
    )


def _binary(r):
    of_complex = ("add", "subtract", "multiply", "divide", "pow")
    others = "atan2 copysign floor_divide hypot logaddexp maximum minimum nextafter remainder"
    for name in (*of_complex, *others.split()):
        x = r.positive if name == "pow" else r
        pairs = [(x(2, 3), r.positive(2, 3) * [1, -1, 1]), (x(2, 1), r(4)), (x(), r(2)), (x(0, 2), r(1, 2))]
        pairs += [(x(4), 1.7), (1.7, r(4)), (x(4), np.array([3, -3, 5, 7])), (np.array([3, 1]), r(2))]
        pairs += [(x(2, 1).astype("float32"), r(2))]
        if name in ("floor_divide", "remainder"):  # one pair for each step, away from its edges
            pairs[0] = array(-3.3, 0.6, 2.9, 5.3), array(1.4, -1.7, 2.1, -1.2)
        if name in of_complex:
            pairs += [(r.complex(4), r.complex(4)), (r.positive(4), r.complex(2, 1)), (r.complex(4), r(4))]
        yield smooth(name, _theirs(name), *[call(*pair) for pair in pairs])
    yield smooth("make_complex", torch.complex, call(r(2, 3), r(2, 3)), call(r(2, 1), r(3)))
    yield smooth("multiply", lambda x: x * x * 2j, call(r(3)), ours=lambda x: x * x * 2j)

    around_zero = array(-1.5, 0, 2)
    yield smooth("pow", torch.pow, *[call(around_zero, power) for power in (0, 1, 2, 3, 2.0)])
    yield smooth("pow", torch.pow, call(around_zero, np.array([[0], [2], [3]])), call(0.0, array(1.5, 3)))
    for name in ("maximum", "minimum"):
        yield kinked(
            name, _theirs(name), call(array(1, 2, 3), array(3, 2, 1)), call(around_zero, 0), call(2, around_zero)
        )
    yield kinked("copysign", torch.copysign, call(array(0, 1, -1), array(-1, -0.0, 0)))


def _choices(r):
    flags = r.flags(2, 3)
    pairs = (r(2, 3), r(3)), (r(), 2.0), (0.5, r(4, 1, 1)), (r(3, dtype="float32"), r(3))
    yield smooth("where", torch.where, *[call(flags, *pair) for pair in pairs])
    yield smooth("where", lambda c, a, b: torch.where(c, a, b + 0j), call(flags, r.complex(3), r(3)))
    yield smooth("where", lambda c, a, b: torch.where(c != 0, a, b), call(r(3), r(3), r(3)))

    low, high = r(6, high=-0.3), r(2, 1, low=0.3)
    bounds = (low, high), (-0.5, 1.0), (low, None), (None, high), (high, low)
    yield smooth("clip", torch.clamp, *[call(r(2, 6), *pair) for pair in bounds])
    yield kinked("clip", torch.clamp, call(array(-2, -1, 0, 1, 2), -1, 1))
    clip = OPS["clip"].function
    yield smooth("clip", lambda x, at: at + 0 * x, call(r(6), r(6)), ours=lambda x, at: clip(x, at, at))


def _casts(r):
    yield smooth("astype", lambda x, dtype: x, call(r(3), dtypes.float64), call(r(3, dtype="float32"), dtypes.float64))
    yield smooth("astype", lambda x, dtype: x + 0j, call(r(3), dtypes.complex128))
    yield smooth(
        "to_device", torch.sin, call(r(3)), ours=lambda x: OPS["sin"].function(x.to_device("cpu")).to_device(x.device)
    )
    yield smooth("full", lambda shape, x: x.expand(shape), call((2, 3), r()), call((2, 3), r(3)))
    yield smooth("full_like", lambda like, x: x.expand(like.shape), call(r(2, 3), r(3)))


def cases(r):
    for group in (_unary, _binary, _choices, _casts):
        yield from group(r)
