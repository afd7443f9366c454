"""Ops that only move elements. For most, NumPy moves the elements' numbers, and PyTorch gathers by those."""

import functools

import numpy as np
import torch

from tensord.spec.ops import OPS
from tests.ops.samples import call
from tests.service.autograd.case import array, kinked, smooth

_ = slice(None)


def _moved(function, *args, **kwargs):
    """Number 0 is a zero that the op made."""
    elements = [torch.zeros(1, dtype=torch.float64)]

    def numbered(x):
        if isinstance(x, list | tuple):
            return type(x)(map(numbered, x))
        if not torch.is_tensor(x) or not x.requires_grad:
            return x.numpy() if torch.is_tensor(x) else x
        first = sum(map(len, elements))
        elements.append(x.reshape(-1))
        return np.arange(first, first + x.numel()).reshape(x.shape)

    results = function(*numbered(args), **{name: numbered(value) for name, value in kwargs.items()})
    parts = results if isinstance(results, tuple | list) else [results]
    return tuple(torch.cat(elements)[torch.from_numpy(np.array(numbers))] for numbers in parts)


def _written(x, key, value):
    x[key] = value
    return x


_NUMPY = {
    "getitem": lambda x, key: x[key],
    "setitem": _written,
    "contiguous": lambda x, memory_format=None: x,
    "linalg.diagonal": np.linalg.diagonal,
    "fft.fftshift": np.fft.fftshift,
    "fft.ifftshift": np.fft.ifftshift,
}


def _keys(r, *positions):
    """For a shape of (3, 4, 2)."""
    at, mask = np.array(positions), r.flags(3, 4)
    yield from [(1,), (_, slice(None, None, -2)), (-1, None, ..., 1), (1, 2, 0), (slice(0),), (...,)]
    yield from [(at,), (at[:, None], ...), (np.array(1),), (_, at), (at, _, np.array([1, 0, 1]))]
    yield from [(at[:, None], at), (at[:0],), (mask,), (r.flags(3, 4, 2),), (..., np.array([True, False]))]
    yield from [(np.array(True),), (np.array([True, False, True]), np.array([3, 3])), (None, at, 0)]


def _samples(r):
    x, whole = r(3, 4, 2), np.empty((3, 4, 2))
    return {
        "reshape": [call(x, (4, -1)), call(r(), (1, 1)), call(r(0, 2), (2, 0))],
        "permute_dims": [call(x, (1, -1, 0)), call(r(), ())],
        "broadcast_to": [call(r(3, 1), (2, 3, 4)), call(r(), (2,)), call(r(1, 2), (0, 2)), call(r(2), (1, 2))],
        "contiguous": [call(x), call(r(2, 3, 1, 2), memory_format="channels_last")],
        "broadcast_arrays": [call(r(3, 1), r(2), r())],
        "expand_dims": [call(x, 1)],
        "squeeze": [call(r(1, 3, 1))],
        "flip": [call(x, axis=(0, 2)), call(r())],
        "moveaxis": [call(x, 0, -1)],
        "matrix_transpose": [call(x)],
        "unstack": [call(x, axis=1)],
        "linalg.diagonal": [call(x, offset=offset) for offset in (0, 1, -1, 5)],
        "tril": [call(x, k=-1)],
        "triu": [call(x, k=1)],
        "meshgrid": [call(r(2), r(3), r(2))],
        "getitem": [*[call(x, key) for key in _keys(r, 2, -1, 2)], call(r(), (None,)), call(r(), (np.array(False),))],
        "setitem": [
            *[call(x, key, r(*whole[key].shape)) for key in _keys(r, -1, 0, 1)],
            *[call(x, key, value) for key in list(_keys(r, -1, 0, 1))[::3] for value in (r(), 0)],
            call(x, (0,), r(1, 1, 2)),
            call(x, (0,), r(2, dtype="float32")),
        ],
        "take": [call(x, np.array([5, 5, -1])), call(x, np.array([3, 0, 3]), axis=1)],
        "take_along_axis": [call(x, r.integers(*shape, below=4), axis=1) for shape in ((3, 5, 2), (1, 2, 2))],
        "concat": [
            call((r(2, 3), r(2, 0), r(2, 1)), axis=-1),
            call((r(2, 2), r(), r(3)), axis=None),
            call((r(2), r(3, dtype="float32"))),
        ],
        "stack": [call((r(2, 3), r(2, 3)), axis=1), call((r(), r()))],
        "repeat": [
            call(x, 2, axis=-2),
            call(x, np.array([2, 0, 3]), axis=0),
            *[call(given, repeats) for given in (r(2, 2), r(), r(0)) for repeats in (0, 2, np.array([3]))],
        ],
        "tile": [call(r(2, 3), (2, 1, 2))],
        "roll": [call(x, (1, -2), axis=(0, 1)), call(x, 5)],
        "pad": [call(r(2, 3), ((1, 0), (2, 4)), mode) for mode in ("constant", "edge", "reflect", "wrap")],
        "fft.fftshift": [call(x)],
        "fft.ifftshift": [call(x, axes=0)],
    }


def _scatter_add(x, dim, index, src):
    return x.scatter_add(dim, index % max(x.shape[dim], 1), torch.as_tensor(src, dtype=x.dtype).expand(index.shape))


def _sort(x, axis=-1, descending=False):
    return x.sort(dim=axis, descending=descending, stable=True).values


def _topk(x, k, axis=-1, largest=True):
    return _sort(x, axis, largest).narrow(axis, 0, k)


def _reused(library_concat, x):
    """Parts of one tensor that overlap, and the whole of it."""
    return library_concat((x[1:], x[:2], x * x, x[1:2]))


def cases(r):
    for name, samples in _samples(r).items():
        yield smooth(name, functools.partial(_moved, _NUMPY.get(name) or getattr(np, name)), *samples)
    ours = functools.partial(_reused, OPS["concat"].function)
    yield smooth("getitem", functools.partial(_reused, torch.cat), call(r(3, 2)), call(r.complex(3)), ours=ours)
    index = r.integers(2, 5, below=6) - 3
    sources = r(2, 5), r(5), r(), 1.5, r(2, 1, dtype="float32")
    yield smooth("scatter_add", _scatter_add, *[call(r(3, 3), -1, index, src) for src in sources])
    yield smooth("scatter_add", _scatter_add, call(r(3, 6), 0, index, r(2, 5)), call(r(2), 0, index[0, :0], r(0)))
    yield smooth("diff", torch.diff, call(r(2, 5), n=2), call(r(2, 3), axis=0, prepend=r(1, 3), append=r(2, 3)))
    yield smooth("sort", _sort, call(r(3, 4)), call(r(3, 4), axis=0, descending=True), call(r(0, 2)))
    yield smooth("topk", _topk, call(r(3, 4), 2), call(r(3, 4), 1, axis=0, largest=False))
    ties = array(1, 2, 1, 2, 0, 1)
    yield kinked("sort", _sort, call(ties), call(ties, descending=True))
    yield kinked("topk", _topk, call(ties, 3))
