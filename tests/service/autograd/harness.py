"""Differentiate a case on a device, through the dispatcher and with no web package, and in PyTorch."""

from contextlib import contextmanager

import numpy as np
import torch

from tensord.spec import dtypes
from tensord.spec.evaluation import evaluator
from tensord.spec.ops import casts, gradients
from tensord_service.dispatch import state
from tests.support.devices import runner_for


@contextmanager
def on(device):
    """Run the block's ops on the service's tensors in this process, and yield a function that uploads an array."""
    runner = runner_for(device)
    token = evaluator.set(runner.dispatcher.call)
    try:
        with state.using(state.CLEAN), np.errstate(all="ignore"):
            yield lambda x: runner.device(device).upload(np.array(x))
    finally:
        evaluator.reset(token)


class Ours:
    """The operations that `derivatives` needs, in tensord."""

    def __init__(self, upload):
        self.constant, self.complex = upload, casts.make_complex

    def variable(self, x):
        return gradients.track(self.constant(x))

    def call(self, case, args, kwargs):
        return case.ours(*args, **kwargs)

    def parts(self, out):
        parts = [out.real, out.imag] if out.dtype in dtypes.COMPLEXES else [out]
        return [part.astype(dtypes.float64) for part in parts if part.dtype in dtypes.FLOATS]

    def grad(self, y, wrt):
        found = gradients.grad(y, tuple(wrt), create_graph=True)
        assert [(g.shape, g.dtype, g.device) for g in found] == [(x.shape, x.dtype, x.device) for x in wrt]
        return found

    def numpy(self, x):
        return x.numpy().astype(float)


class PyTorch:
    """The operations that `derivatives` needs, in PyTorch and always in double precision."""

    complex = staticmethod(torch.complex)

    def constant(self, x):
        return torch.from_numpy(np.array(x))

    def variable(self, x):
        return self.constant(x.astype(float)).requires_grad_()

    def call(self, case, args, kwargs):
        return case.theirs(*args, **kwargs)

    def parts(self, out):
        return [out.real, out.imag] if out.is_complex() else [out.double()] if out.is_floating_point() else []

    def grad(self, y, wrt):
        if not y.requires_grad:
            return [torch.zeros_like(x) for x in wrt]
        found = torch.autograd.grad(y, wrt, create_graph=True, allow_unused=True)
        return [torch.zeros_like(x) if g is None else g for g, x in zip(found, wrt, strict=True)]

    def numpy(self, x):
        return x.numpy(force=True)


def point_of(case):
    """Return the values of a case's variables. A complex array counts as two real ones."""
    point = []
    case.sample.map(
        lambda x: point.extend([x.real, x.imag] if x.dtype.kind == "c" else [x] * dtypes.is_inexact(x.dtype))
    )
    return point


def direction_at(point):
    """Return a seeded direction in which to differentiate at a point."""
    rng = np.random.default_rng(1)
    return [rng.uniform(-1, 1, x.shape) for x in point]


def derivatives(library, case, point, order):
    """Return a loss of the case's results, its gradient, and at order 2 the gradient of a directional derivative.

    The loss has squares, so that the cotangents depend on the variables even where the op is linear.
    """
    variables = [library.variable(x) for x in point]
    unused, rng = iter(variables), np.random.default_rng(0)

    def tensor(x):
        if x.dtype.kind == "c":
            return library.complex(next(unused), next(unused))
        return next(unused) if dtypes.is_inexact(x.dtype) else library.constant(x)

    results = library.call(case, *case.sample.map(tensor))
    loss = library.constant(0.0)
    for part in [part for out in (results if isinstance(results, tuple) else [results]) for part in library.parts(out)]:
        linear, square = (library.constant(rng.uniform(0.5, 1.5, tuple(part.shape))) for _ in range(2))
        loss = loss + (part * (linear + square * part / 4)).sum()
    found = [[loss], library.grad(loss, variables)]
    if order == 2:
        slope = sum((g * library.constant(d)).sum() for g, d in zip(found[1], direction_at(point), strict=True))
        found.append(library.grad(slope, variables))
    return [np.concatenate([library.numpy(x).ravel() for x in tensors]) for tensors in found]
