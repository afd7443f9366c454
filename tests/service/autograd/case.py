"""What a gradient case is, and the seeded draws for its arguments."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensord.spec.ops import OPS
from tests.ops.samples import Call


class Case(NamedTuple):
    """`ours`, and `theirs` in PyTorch, both take the sample. Each floating array in it is a variable."""

    op: str
    ours: Callable
    theirs: Callable
    sample: Call
    is_smooth: bool  # if not, finite differences say nothing


def smooth(op, theirs, *samples, ours=None):
    return [Case(op, ours or OPS[op].function, theirs, sample, True) for sample in samples]


def kinked(op, theirs, *samples, ours=None):
    return [case._replace(is_smooth=False) for case in smooth(op, theirs, *samples, ours=ours)]


def through(op, theirs, *samples, before=lambda x: x, after=lambda out: out):
    """Smooth cases, with the same operators on both sides of each library's op."""

    def around(function):
        return lambda x, *args, **kwargs: after(function(before(x), *args, **kwargs))

    return smooth(op, around(theirs), *samples, ours=around(OPS[op].function))


class Draw:
    def __init__(self, seed, name):
        self.rng = np.random.default_rng([seed, zlib.crc32(name.encode())])

    def __call__(self, *shape, low=-2.0, high=2.0, dtype="float64"):
        """One value from the middle of each of as many bins, so that no two are close."""
        count = int(np.prod(shape))
        fractions = (self.rng.permutation(count) + self.rng.uniform(0.2, 0.8, count)) / max(count, 1)
        return (low + (high - low) * fractions).reshape(shape).astype(dtype)

    def positive(self, *shape):
        return self(*shape, low=0.4)

    def complex(self, *shape):
        return np.asarray(self(*shape) + 1j * self(*shape))

    def integers(self, *shape, below):
        return np.asarray(self.rng.integers(below, size=shape))

    def flags(self, *shape):
        return np.asarray(self(*shape) > 0.7)

    def matrices(self, *shape):
        """Well conditioned, with singular values and eigenvalues that lie apart."""
        rows, columns = shape[-2:]
        return self(*shape, low=-0.3, high=0.3) + np.eye(rows, columns) * (1 + 1.2 * np.arange(columns))


def array(*values):
    return np.array(values, float)
