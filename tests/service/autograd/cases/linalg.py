"""Products and factorizations. A factor's signs are arbitrary, so the loss sees only what does not depend on them."""

import math

import numpy as np
import torch
from torch import linalg

from tensord.spec.ops import OPS
from tests.ops.samples import call
from tests.service.autograd.case import smooth, through


def _symmetric(x):
    return (x + x.mT) / 2


def _promoted(function):
    def promoting(a, b, **settings):
        dtype = torch.promote_types(a.dtype, b.dtype)
        return function(a.to(dtype), b.to(dtype), **settings)

    return promoting


def _products(r):
    shapes = [((2, 3), (3, 4)), ((3,), (3,)), ((3,), (2, 3, 2)), ((2, 2, 3), (3,)), ((2, 2, 3), (3, 2))]
    shapes += [((2, 1, 2, 3), (3, 3, 1)), ((2, 3), (2, 3, 2)), ((3,), (3, 2)), ((2, 0), (0, 3)), ((0, 2, 3), (3, 2))]
    pairs = [(r(*left), r(*right)) for left, right in shapes]
    pairs += [(r.complex(2, 3), r.complex(3)), (r(2, 3), r.complex(3, 2)), (r(3), r.integers(3, 2, below=4))]
    yield smooth("matmul", _promoted(torch.matmul), *[call(*pair) for pair in [*pairs, (r(3, dtype="float32"), r(3))]])
    samples = call(r(2, 3), r(3, 2), axes=1), call(r(2, 3, 2), r(3, 2), axes=((1, 0), (0, 1)))
    yield smooth("tensordot", lambda a, b, axes: torch.tensordot(a, b, axes), *samples)
    yield smooth("vecdot", linalg.vecdot, call(r(2, 3), r(3)), call(r.complex(3), r.complex(3)))
    samples = (
        call("bij,bjk,k->ib", r(2, 2, 3), r(2, 3, 2), r(2)),
        call("iij->i", r(3, 3, 2)),
        call("...,...", r(2, 1), r(3)),
    )
    yield smooth("einsum", torch.einsum, *samples)
    yield smooth("linalg.outer", torch.outer, call(r(2), r(3)))
    yield smooth("linalg.cross", linalg.cross, call(r(2, 3), r(1, 3)))
    yield smooth("linalg.trace", lambda x, offset: x.diagonal(offset, -2, -1).sum(-1), call(r(2, 3, 4), offset=1))


def _by_minors(x):
    """A polynomial, whose derivatives are right at a singular matrix too."""
    if len(x) == 1:
        return x[0, 0]
    return sum((-1) ** i * x[i, 0] * _by_minors(torch.cat((x[:i, 1:], x[i + 1 :, 1:]))) for i in range(len(x)))


def _squares(r):
    m = r.matrices
    squares = call(m(3, 3)), call(m(2, 2, 2)[:, ::-1]), call(m(1, 1)), call(r(0, 2, 2)), call(r(0, 0))
    for name in ("inv", "det", "slogdet"):
        yield smooth(f"linalg.{name}", getattr(linalg, name), *squares)
    yield smooth("linalg.inv", linalg.inv, call(m(2, 2) + 1j * r(2, 2) / 4))
    singular = [[1.0, 2, 3], [2, 4, 6], [0, 1, 5]], [[0.0, 2], [0, 1]], [[0.0]]
    yield smooth("linalg.det", _by_minors, *[call(np.array(x)) for x in singular])
    yield smooth("linalg.matrix_power", linalg.matrix_power, *[call(m(3, 3) / 2, n) for n in (3, 0, -2)])
    pairs = (
        (m(3, 3), r(3, 2)),
        (m(3, 3), r(3)),
        (m(2, 3, 3), r(3)),
        (m(2, 1, 2, 2), r(3, 2, 1)),
        (m(2, 2), r.complex(2)),
    )
    yield smooth("linalg.solve", _promoted(linalg.solve), *[call(*pair) for pair in pairs])

    both = squares[0], call(m(2, 2, 2)), *squares[2:]
    yield through("linalg.cholesky", linalg.cholesky, *both, call(m(3, 3), upper=True), before=_symmetric)
    yield through("linalg.eigvalsh", linalg.eigvalsh, *both, before=_symmetric)
    for after in (lambda out: (out[0], out[1] * out[1][..., :1, :]), lambda out: out[0], lambda out: out[1] ** 2):
        yield through("linalg.eigh", linalg.eigh, *both[:3], before=_symmetric, after=after)

    # Sums over the eigenvalues, which come in any order. A rotation has complex ones.
    general = *both[:2], call(m(3, 3) + np.array([[0, 2, 0], [-2, 0, 0], [0, 0, 0]]))
    yield through("linalg.eigvals", linalg.eigvals, *general, after=lambda values: (abs(values) ** 3).sum(-1) / 9)
    yield through(
        "linalg.eig", linalg.eig, *general, after=lambda out: (abs(out[1]) ** 2 * out[0][..., None, :]).sum(-1)
    )


def _signed_qr(out):
    signs = out[0][..., :1, :]
    return out[0] * signs, out[1] * signs.mT


def _signed_svd(out):
    count = out[1].shape[-1]
    u, vh = out[0][..., :count], out[2][..., :count, :]
    return u * u[..., :1, :], out[1], vh * u[..., :1, :].mT


def _last_projectors(x):
    """Onto the columns that only the full factors have."""
    u, values, vh = OPS["linalg.svd"].function(x)
    return u[:, values.shape[0] :] @ u[:, values.shape[0] :].mT, vh[values.shape[0] :].mT @ vh[values.shape[0] :]


def _null_projectors(x):
    return torch.eye(len(x)) - x @ linalg.pinv(x), torch.eye(len(x.mT)) - linalg.pinv(x) @ x


def _rectangles(r):
    m = r.matrices
    shapes = [call(m(*shape)) for shape in ((4, 3), (2, 4), (2, 3, 3), (1, 1))]
    yield through("linalg.qr", linalg.qr, *shapes, call(m(2, 3), mode="complete"), after=_signed_qr)
    yield through("linalg.qr", linalg.qr, *shapes[:2], after=lambda out: out[1] ** 2)
    reduced = [call(*sample.args, full_matrices=False) for sample in shapes]
    yield through("linalg.svd", linalg.svd, *reduced, *shapes[:2], after=_signed_svd)
    for part in range(3):
        yield through("linalg.svd", linalg.svd, *reduced[:2], after=lambda out, part=part: out[part] ** 2)
    yield smooth("linalg.svd", _null_projectors, call(m(4, 2)), call(m(2, 3)), ours=_last_projectors)
    yield smooth("linalg.svdvals", linalg.svdvals, *shapes, call(r(0, 2)))
    yield smooth("linalg.pinv", linalg.pinv, *shapes, call(np.eye(3, 2)))
    yield through("linalg.pinv", linalg.pinv, call(m(3, 2), rtol=1e-6), before=lambda x: x @ x.mT)
    orders = "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf
    yield smooth("linalg.matrix_norm", linalg.matrix_norm, *[call(m(2, 3, 3), ord=order) for order in orders])


def _solve_triangular(a, b, upper=False, unit_diagonal=False):
    return linalg.solve_triangular(a, b, upper=upper, unitriangular=unit_diagonal)


def _eliminations(r):
    m = r.matrices
    shapes = [call(m(*shape)[..., ::-1, :]) for shape in ((4, 3), (2, 4), (2, 3, 3), (1, 1))]
    yield through("linalg.lu_factor", linalg.lu_factor, *shapes, after=lambda out: out[0])
    squares = call(m(3, 3)), call(m(2, 2, 2))
    yield through("linalg.partial_cholesky", linalg.cholesky_ex, *squares, before=_symmetric, after=lambda out: out[0])
    yield smooth("linalg.matrix_exp", linalg.matrix_exp, call(r(3, 3) / 2), call(r(2, 2, 2)))
    samples = [call(m(3, 3), r(2, 3, 2), **options) for options in ({}, {"upper": True}, {"unit_diagonal": True})]
    yield smooth("linalg.solve_triangular", _solve_triangular, *samples)


def cases(r):
    for group in (_products, _squares, _rectangles, _eliminations):
        yield from group(r)
