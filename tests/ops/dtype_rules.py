"""The dtypes that results should have, and the casts that references need. Nothing here comes from tensord."""

import functools

import numpy as np
import torch

from tests.support.arrays import ALL, BFLOAT16, COMPLEX, FLOATING, WHOLE

BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64 = WHOLE
FLOAT16, _, FLOAT32, FLOAT64 = FLOATING
COMPLEX64, COMPLEX128 = COMPLEX

INTEGERS = WHOLE[1:]
SIGNED, UNSIGNED = INTEGERS[:4], INTEGERS[4:]
HALVES = [FLOAT16, BFLOAT16]
REAL = WHOLE + FLOATING
INEXACT = FLOATING + COMPLEX
NUMERIC = ALL[1:]

_KINDS = [[BOOL], INTEGERS, FLOATING, COMPLEX]
_DEFAULTS = {bool: BOOL, int: INT64, float: FLOAT64, complex: COMPLEX128}


def kind(dtype):
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    return next(level for level, members in enumerate(_KINDS) if dtype in members)


def can_meet(a, b):
    return not ({a, b} & {UINT64} and {a, b} & set(SIGNED))


def _promoted(a, b):
    if a in WHOLE and b in WHOLE:  # NumPy's table is the standard's, and PyTorch lacks the wider unsigned dtypes
        return np.promote_types(a, b)
    if a in WHOLE or b in WHOLE:
        return max(a, b, key=kind)
    name = str(torch.promote_types(getattr(torch, a.name), getattr(torch, b.name))).removeprefix("torch.")
    return next(dtype for dtype in ALL if dtype.name == name)


def common(*operands):
    """The dtype in which arrays and Python scalars meet. A scalar counts only if it is of a higher kind."""
    dtype = functools.reduce(_promoted, [x.dtype for x in operands if isinstance(x, np.ndarray)], BOOL)
    for default in [_DEFAULTS[type(x)] for x in operands if not isinstance(x, np.ndarray)]:
        if kind(default) > kind(dtype):
            dtype = complex_of(dtype) if default == COMPLEX128 else default
    return dtype


def floating(dtype):
    return FLOAT64 if dtype in WHOLE else dtype


def working(dtype):
    return FLOAT32 if dtype in HALVES else dtype


def real_of(dtype):
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def complex_of(dtype):
    return COMPLEX64 if working(dtype) in (FLOAT32, COMPLEX64) else COMPLEX128


def summed(dtype):
    return dtype if dtype in INEXACT else UINT64 if dtype in UNSIGNED else INT64


def cast(x, dtype):
    return np.asarray(x).astype(dtype)


def double(x):
    return cast(x, COMPLEX128 if np.iscomplexobj(x) else FLOAT64)


def wide(x):
    """Floats in double precision. Integers stay as they are, and so wrap as they should."""
    return x if x.dtype in WHOLE else double(x)


def rounded(x, dtype):
    """A result in double precision, as if it had been computed in float32 where `dtype` is of half precision."""
    return cast(cast(x, working(dtype)), dtype)
