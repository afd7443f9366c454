"""PyTorch has no `reverse`, `reset` or `carry`, so its plain scan runs on each segment of each line of the whole."""

import functools
import itertools

import numpy as np
import torch

from tensord.spec import dtypes
from tensord.spec.ops import OPS, creation, joining, views
from tests.ops.samples import call
from tests.service.autograd.case import array, kinked, smooth, through

SCANS = ("cummin", "cummax", "cumsum", "cumprod", "logcumsumexp")


def _values(results):
    return results[0] if isinstance(results, tuple) else results


def _whole(name, x, dim, reverse=False, reset=None, dtype=None):
    if reverse:
        return _whole(name, x.flip(dim), dim, reset=None if reset is None else reset.expand(x.shape).flip(dim)).flip(
            dim
        )
    if reset is None or not x.ndim:
        return _values(getattr(torch, name)(x, dim))
    lines, flags = (tensor.movedim(dim, -1) for tensor in (x, reset.expand(x.shape)))
    scanned = [
        _whole(name, segment, 0)
        for line, starts in zip(lines.reshape(-1, x.shape[dim]), flags.reshape(-1, x.shape[dim]), strict=True)
        for segment in line.tensor_split([at for at in starts.nonzero()[:, 0].tolist() if at])
    ]
    return torch.cat(scanned).reshape(lines.shape).movedim(-1, dim)


def _in_pieces(name, cuts, x, dim, reverse=False, reset=None):
    """Each piece goes on from the carry of the one before."""
    carry, pieces, order = True, [], -1 if reverse else 1
    for pair in list(itertools.pairwise((0, *cuts, None)))[::order]:
        key = views.axis_key(dim % x.ndim, slice(*pair))
        flags = None if reset is None else views.broadcast_to(reset, x.shape)[key]
        values, *_, carry = OPS[name].function(x[key], dim, reverse=reverse, reset=flags, carry=carry)
        pieces.append(values)
    return joining.concat(tuple(pieces[::order]), axis=dim)


def _from_a_carry(name, accumulator, x, offset):
    """The carry is a variable, and only the new carry's accumulator is used."""
    counts = [creation.full_like(accumulator, count) for count in (0, offset)]
    return OPS[name].function(x, 0, carry=joining.concat((accumulator, *counts)))[-1][0]


def _last(name, accumulator, x, offset):
    return _whole(name, torch.cat((accumulator, x)) if offset else x, 0)[-1]


def _cumulative(scan, identity, x, axis=0, include_initial=False):
    initial = torch.full_like(x.narrow(axis, 0, int(include_initial)), identity)
    return torch.cat((initial, scan(x, axis)), axis)


def _options(r, x, dim):
    resets = None, r.flags(*x.shape), r.flags(x.shape[-1])
    return [call(x, dim, reverse=reverse, reset=reset) for reverse in (False, True) for reset in resets]


def cases(r):
    for name in SCANS:
        whole = functools.partial(_whole, name)
        yield smooth(name, whole, call(r(3, 6), 1), *_options(r, r(7, 2), 0), *_options(r, r(2, 5, 3), -2)[4:])
        yield smooth(name, whole, call(r(), 0), call(r(), -1, reverse=True, reset=np.array(True)), call(r(1), 0))
        yield smooth(
            name, whole, call(r(0, 2), 0), call(r(0, 2), 1), call(r(5, dtype="float32"), 0, dtype=dtypes.float64)
        )
        pieces = functools.partial(_in_pieces, name, (0, 2, 3, 3))
        yield smooth(name, whole, *_options(r, r(2, 7), 1), call(r(6, 2), 0, reset=r.flags(2)), ours=pieces)
        resumed = call(r(1, 6), r(2, 6), 4), call(r(1, 6), r(2, 6), 0), call(r(1, 2), r(0, 2), 4)
        yield smooth(name, functools.partial(_last, name), *resumed, ours=functools.partial(_from_a_carry, name))
        if name in ("cummin", "cummax"):
            ties = _options(r, r.integers(2, 8, below=2).astype(float), 1)
            yield kinked(name, whole, *ties)
            yield kinked(name, whole, *ties, ours=pieces)
        else:  # small angles, so that a logarithm keeps to one branch
            yield smooth(name, whole, call(r(5) + 0.5j * r(5), 0, reverse=True))

    zeros = np.array([[2, 0, 3, 4, -1, 2], [0, 0, 2, 3, 1, 2], [1.5, 2, 0, -1, 0, 0], [2, 3, -1, 2, 1, 0]])
    whole = functools.partial(_whole, "cumprod")
    yield smooth("cumprod", whole, *_options(r, zeros, 1))
    yield smooth("cumprod", whole, *_options(r, zeros, 1)[::4], ours=functools.partial(_in_pieces, "cumprod", (2, 4)))

    # The exponential of the results is finite where they are not, and is a plain sum.
    nothing, exp = -np.inf, OPS["exp"].function
    with_missing = np.array([[nothing, nothing, 1, nothing, 0.5], [0.3, nothing, nothing, 2, nothing], [nothing] * 5])
    for scan in (OPS["logcumsumexp"].function, functools.partial(_in_pieces, "logcumsumexp", (1, 3))):
        yield smooth(
            "logcumsumexp",
            lambda x, dim, **options: _whole("cumsum", x.exp(), dim, **options),
            *_options(r, with_missing, 1)[::2],
            ours=lambda *args, scan=scan, **options: exp(scan(*args, **options)),
        )
    yield through("logcumsumexp", torch.logcumsumexp, call(array(-9, 9, 8.9, -5, 9.1), 0), before=lambda x: 100 * x,
                  after=lambda out: out / 100)  # fmt: skip

    for name, scan, identity in (("cumulative_sum", torch.cumsum, 0), ("cumulative_prod", torch.cumprod, 1)):
        samples = call(r(5)), call(r(2, 3), axis=1, include_initial=True)
        yield smooth(name, functools.partial(_cumulative, scan, identity), *samples)
