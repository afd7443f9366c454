"""Samples: the arguments of one call, with NumPy arrays for tensors, and the seeded draws that make them."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.ops.dtype_rules import BOOL, UNSIGNED, can_meet, real_of
from tests.support.arrays import ALL, COMPLEX, WHOLE

SHAPES = [(5,), (), (0,), (3, 4), (2, 0, 3), (2, 1, 4)]
BROADCASTS = [((3, 4), (4,)), ((3, 1), (1, 4)), ((), (5,)), ((2, 3), ()), ((), ()), ((0, 3), (1, 3)), ((1,), (2, 0))]
LARGE = (1100, 1000)  # enough for the CPU to share the work among threads


class Call(NamedTuple):
    args: tuple
    kwargs: dict

    def map(self, function):
        """The call with each of its arrays replaced, also those in a list or a key."""

        def visit(value):
            if isinstance(value, list | tuple):
                return type(value)(map(visit, value))
            return function(value) if isinstance(value, np.ndarray) else value

        return Call(visit(self.args), {name: visit(value) for name, value in self.kwargs.items()})

    def __str__(self):
        args, kwargs = self.map(lambda x: f"{x.dtype.name}{list(x.shape)}")
        text = ", ".join([*map(str, args), *[f"{name}={value}" for name, value in kwargs.items()]])
        return text.replace("'", "")


def call(*args, **kwargs):
    return Call(args, kwargs)


def edges(dtype):
    """The values at which kernels go wrong. None is subnormal, since a GPU flushes those."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in WHOLE:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0, 1, 2, 7, high - 1, high, *([-1, -3, low + 1, low] if low else [])], dtype)
    if dtype in COMPLEX:
        parts = [0.0, -0.0, 1.5, -np.inf, np.nan]
        return np.array([complex(real, imag) for real in parts for imag in parts], dtype)
    return np.array([0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2, -2.5, 3, -3, 20, np.inf, -np.inf, np.nan]).astype(dtype)


def extremes(dtype):
    """For a floating dtype: values whose squares, or whose sums with 1, it cannot hold."""
    limits = ml_dtypes.finfo(real_of(dtype))
    large, small = float(limits.max) / 4, max(float(limits.eps) ** 2, float(limits.smallest_normal) * 4)
    return np.array([large, -large, small, -small]).astype(dtype)


class Draw:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, shape, dtype, low=-4, high=4):
        """As `dense`, but now and then one dim repeats, which the service then gets as a broadcast."""
        x = self.dense(shape, dtype, low, high)
        if x.size > 1 and self.rng.random() < 0.15:
            return np.broadcast_to(x.take([0], self.rng.integers(x.ndim)), x.shape)
        return x

    def dense(self, shape, dtype, low=-4, high=4):
        """Values spread evenly over as much of the range as the dtype has."""
        if dtype == BOOL:
            return np.asarray(self.rng.random(shape) < 0.5)
        if dtype in WHOLE:
            low = max(low, 0) if dtype in UNSIGNED else low
            return np.asarray(self.rng.integers(np.ceil(low), np.floor(high), shape, endpoint=True)).astype(dtype)
        real, imag = self.rng.uniform(low, high, (2, *shape))
        return np.asarray(real + 1j * imag if dtype in COMPLEX else real).astype(dtype)

    def among(self, values, shape):
        return np.asarray(values[self.rng.integers(len(values), size=shape)])

    def edgy(self, shape, dtype):
        """Many ties, among the `edges`."""
        return self.among(edges(dtype), shape)

    def spiked(self, shape, dtype):
        """Ordinary values, and in a real floating dtype one each of NaN, the infinities and -0.0."""
        x = self.dense(shape, dtype)
        if dtype not in WHOLE + COMPLEX:
            x.flat[self.rng.choice(x.size, 4, replace=False)] = [np.nan, np.inf, -np.inf, -0.0]
        return x

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def partner(self, dtype, dtypes=ALL):
        """Another dtype, which `dtype` can be promoted with."""
        return self.pick([other for other in dtypes if other != dtype and can_meet(dtype, other)])
