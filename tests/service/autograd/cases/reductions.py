"""Reductions, normalizations and Fourier transforms."""

import functools
import math

import numpy as np
import torch
from torch.nn import functional

from tensord.spec import dtypes
from tests.ops.samples import call
from tests.service.autograd.case import array, kinked, smooth


def _prod(x, dim, keepdim):
    for one in np.atleast_1d(dim).tolist():
        x = x.prod(one, keepdim=True)
    return x if keepdim else x.squeeze(dim)


_REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "prod": _prod,
    "max": torch.amax,
    "min": torch.amin,
    "var": functools.partial(torch.var, correction=0),
    "std": functools.partial(torch.std, correction=0),
    "logsumexp": torch.logsumexp,
    "linalg.vector_norm": torch.linalg.vector_norm,
}


def _reduced(name, x, axis=None, keepdims=False, dtype=None, **settings):
    if axis == () or not x.ndim:
        return _REDUCTIONS[name](x[None], dim=0, keepdim=False, **settings)
    return _REDUCTIONS[name](x, dim=tuple(range(x.ndim)) if axis is None else axis, keepdim=keepdims, **settings)


def _reductions(r):
    theirs = {name: functools.partial(_reduced, name) for name in _REDUCTIONS}
    for name, reduced in theirs.items():
        x = r(2, 3, 2)
        yield smooth(
            name, reduced, call(r(3, 4), axis=1), call(x), call(x, axis=(-1, 0)), call(x, axis=1, keepdims=True)
        )
        yield smooth(name, reduced, call(r()), call(r(2), axis=()))
        yield smooth(name, reduced, call(r(0, 2), axis=1)) if name not in ("var", "std") else []
        yield smooth(name, reduced, call(r.complex(2, 3), axis=1)) if name not in ("max", "min", "logsumexp") else []
    for name in ("sum", "prod"):
        yield smooth(name, theirs[name], call(r(2, 0), axis=1), call(r(3, dtype="float32"), dtype=dtypes.float64))
    for name in ("var", "std"):
        yield smooth(name, theirs[name], call(r(2, 4), axis=-1, correction=1))
    ties = np.array([[1.0, 3, 3, 1], [2, 2, 2, 2], [0, 3, 0, 0]])
    for name in ("max", "min"):
        yield kinked(name, theirs[name], call(ties), call(ties, axis=1))
    yield smooth("prod", theirs["prod"], call(np.array([[2.0, 0, 3], [0, 2, 0], [0, 0, 0], [1, 2, 3]]), axis=1))
    yield smooth("logsumexp", theirs["logsumexp"], call(array(1, -math.inf, 0.5)))
    norm = "linalg.vector_norm"
    for order in (0, 1, 3, 0.5, -1, math.inf, -math.inf):
        yield smooth(norm, theirs[norm], call(r(2, 4), axis=1, ord=order), call(r.complex(4), ord=order))
    yield kinked(norm, theirs[norm], *[call(array(-2, 0, 2, 1), ord=order) for order in (1, 2, 3, math.inf)])


def _layer_norm(x, weight=1, bias=0, eps=1e-5):
    return functional.layer_norm(x, x.shape[-1:], eps=eps) * weight + bias


def _normalizations(r):
    for name in ("softmax", "log_softmax"):
        yield smooth(name, getattr(torch, name), call(r(3, 4), -1), call(r(3, 2) + 800, 0), call(r(2, 0), 1))
    yield smooth("softmax", torch.softmax, call(array(1, -math.inf, 1), 0))
    yield smooth("layer_norm", _layer_norm, call(r(2, 5), r(5), r(5)), call(r(4), eps=0.1))


def _transform(name, x, axis=None, axes=None, **settings):
    return getattr(torch.fft, name)(x, dim=axes if name.endswith("n") else -1 if axis is None else axis, **settings)


def _transforms(r):
    for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "fftn", "ifftn", "rfftn", "irfftn"):
        x = r if name in ("rfft", "ihfft", "rfftn") else r.complex
        if name.endswith("n"):
            samples = call(r(3, 4)), call(x(3, 2, 4), s=(3, 5), axes=(2, 0), norm="ortho")
        else:
            sized = [(3, "ortho"), (4, "forward"), (9, "backward"), (12, "ortho"), (1, "backward")]
            samples = call(r(2, 4)), call(x(5)), *[call(x(5, 2), n=n, axis=0, norm=norm) for n, norm in sized]
        yield smooth(f"fft.{name}", functools.partial(_transform, name), *samples)


def cases(r):
    for group in (_reductions, _normalizations, _transforms):
        yield from group(r)
