"""Linear algebra, against PyTorch in double precision. A factor that is not unique is held to what defines it."""

import numpy as np
import scipy.optimize
import torch

import tensord as td
from tensord.spec.ops import linalg
from tests.ops.dtype_rules import (
    BOOL,
    FLOAT32,
    HALVES,
    INT64,
    NUMERIC,
    cast,
    common,
    complex_of,
    double,
    floating,
    real_of,
    rounded,
    summed,
    wide,
    working,
)
from tests.ops.record import (
    COMPLEXES,
    EXACT,
    MATRIX,
    SOLVED,
    SUMMED,
    VECTOR,
    Invalid,
    Record,
    WrongDType,
    bad_axis,
    fails,
    refuses,
)
from tests.ops.records.products import product
from tests.ops.records.reductions import MANY_AXES, ONE_AXIS, reduction
from tests.ops.records.views import rearranging
from tests.ops.samples import call
from tests.support.arrays import ALL, COMPLEX, to_torch

_SQUARES = [(4, 4), (2, 3, 3), (1, 1), (2, 1, 2, 2), (0, 0), (0, 2, 2)]
_RECTANGLES = [(4, 3), (3, 5), (2, 3, 3), (2, 1, 4, 2), (1, 1), (0, 3), (3, 0), (0, 2, 3)]

_NO_MATRIX = [refuses(Invalid, "a matrix needs two dims", VECTOR)]
_NOT_SQUARE = [*_NO_MATRIX, refuses(Invalid, "has shape (2, 3), but must be square", MATRIX)]
_NOT_FINITE = [fails(td.LinAlgError, "holds NaN or infinity", np.full((2, 2), bad)) for bad in (np.nan, np.inf)]
_SINGULAR = np.array([[[2.0, 0], [0, 1]], [[1, 2], [2, 4]]])


def _adjoint(x):
    return x.conj().mT


def _regular(draw, shape, dtype):
    """Well conditioned, by a heavy diagonal. The rows are shuffled, so that it takes pivoting."""
    x = double(draw.dense(shape, dtype, -1, 1))
    x = (np.triu(x, 1) if dtype == BOOL else x) + 6 * np.eye(*shape[-2:])
    return cast(x[..., draw.rng.permutation(shape[-2]), :], dtype)


def _positive_definite(draw, shape, dtype):
    below = np.tril(double(draw.dense(shape, dtype, -1, 1)), -1) * (dtype != BOOL)
    return cast(below + _adjoint(below) + np.diag(5 + np.arange(shape[-1])), dtype)


def _any_matrix(draw, shape, dtype):
    return draw(shape, dtype)


def _matrices(make, shapes, *options):
    def samples(draw, dtype):
        yield from (call(make(draw, shape, dtype), **given) for shape in shapes for given in ({}, *options))

    return samples


def _same(dtype):
    return dtype


def _torch(function, *results):
    """Each of `results` gives a result's dtype from the operands' floating one."""

    def reference(*args, **kwargs):
        dtype = floating(common(*[x for x in args if isinstance(x, np.ndarray)]))
        found = function(*call(*args).map(lambda x: to_torch(double(cast(x, dtype)))).args, **kwargs)
        found = found if isinstance(found, tuple) else [found]
        return [rounded(x.numpy(force=True), of(dtype)) for x, of in zip(found, results or [_same], strict=True)]

    return reference


def _assert_near(got, wanted, dtype, what):
    """For a product of several factors, each rounded to `dtype`."""
    eps = 200 * np.finfo(working(dtype)).eps + 3 * {HALVES[0]: 2.0**-10, HALVES[1]: 2.0**-7}.get(dtype, 0)
    assert np.abs(got - wanted).max(initial=0) <= eps * np.abs(wanted).max(initial=1), what


def _assert_orthonormal(columns, dtype):
    _assert_near(_adjoint(columns) @ columns, np.eye(columns.shape[-1]), dtype, "the vectors are not orthonormal")


def _check_qr(results, expected, sample):
    (q, r), dtype = map(double, results), results[0].dtype
    _assert_orthonormal(q, dtype)
    assert not np.tril(r, -1).any(), "R is not upper triangular"
    _assert_near(q @ r, double(sample.args[0]), dtype, "Q @ R is not x")


def _check_svd(results, expected, sample):
    (u, s, vh), dtype = map(double, results), results[0].dtype
    SOLVED(results[1:2], expected[1:2])
    _assert_orthonormal(u, dtype)
    _assert_orthonormal(_adjoint(vh), dtype)
    count = s.shape[-1]
    _assert_near(u[..., :count] * s[..., None, :] @ vh[..., :count, :], double(sample.args[0]), dtype, "it is not x")


def _check_eigh(results, expected, sample):
    (values, vectors), dtype = map(double, results), results[1].dtype
    SOLVED(results[:1], expected[:1])
    _assert_orthonormal(vectors, dtype)
    rebuilt = vectors * values[..., None, :] @ _adjoint(vectors)
    _assert_near(np.tril(rebuilt), np.tril(double(sample.args[0])), dtype, "they do not make up x")


def _check_eigvals(results, expected, sample):
    for at in np.ndindex(results[0].shape[:-1]):
        got, wanted = results[0][at], expected[0][at]
        _, partners = scipy.optimize.linear_sum_assignment(np.abs(got[:, None] - wanted))
        SOLVED([got], [wanted[partners]])


def _check_eig(results, expected, sample):
    (values, vectors), dtype = map(double, results), results[0].dtype
    _check_eigvals(results, expected, sample)
    _assert_near(np.linalg.norm(vectors, axis=-2), np.ones(values.shape), dtype, "a vector is not of length 1")
    _assert_near(double(sample.args[0]) @ vectors, vectors * values[..., None, :], dtype, "they are no eigenvectors")


def _with_distinct_eigenvalues(draw, shape, dtype):
    """Those that repeat are ill conditioned."""
    if dtype == BOOL:
        return np.broadcast_to(np.roll(np.eye(shape[-1], dtype=bool), 1, 0), shape)
    return cast(double(draw.dense(shape, dtype, -1, 1)) + np.diag(8 * np.arange(shape[-1])), dtype)


def _eig_samples(draw, dtype):
    yield from _matrices(_with_distinct_eigenvalues, _SQUARES)(draw, dtype)
    yield call(cast(np.roll(np.eye(3), 1, 0), dtype))  # real, with complex eigenvalues


def _hermitian_below(draw, shape, dtype):
    """What lies above the diagonal must not be read."""
    return np.where(np.tri(shape[-1], dtype=bool), _positive_definite(draw, shape, dtype), draw(shape, dtype))


def _determinant_samples(draw, dtype):
    yield from _matrices(_regular, _SQUARES)(draw, dtype)
    yield call(np.zeros((2, 2), dtype))


def _solve_samples(draw, dtype):
    shapes = [((4, 4), (4, 2)), ((3, 3), (3,)), ((3, 3, 3), (3,)), ((3, 3, 3), (3, 3)), ((2, 1, 3, 3), (4, 3, 1))]
    shapes += [((3, 3), (2, 4, 3, 2)), ((2, 2), (0, 2, 1))]
    for left, right in [*shapes, ((0, 0), (0,)), ((2, 2), (2, 0)), ((0, 2, 2), (2, 1))]:
        yield call(_regular(draw, left, dtype), draw(right, dtype))
    yield call(_regular(draw, (3, 3), dtype), draw((3, 2), draw.partner(dtype)))


def _trace_samples(draw, dtype):
    yield from _matrices(_any_matrix, _RECTANGLES[:4], {"offset": 1}, {"offset": -2})(draw, dtype)
    yield from (call(draw((0, 2), dtype)), call(draw((2, 2), dtype), offset=5))
    yield call(draw((3, 3), dtype, 0, 4), dtype=draw.pick(COMPLEX if dtype in COMPLEX else NUMERIC))


def _trace(x, offset=0, dtype=None):
    dtype = dtype or summed(x.dtype)
    return rounded(np.trace(wide(cast(x, dtype)), offset, -2, -1), dtype)


def _power_samples(draw, dtype):
    for shape, n in [((3, 3), 3), ((2, 3, 3), 0), ((2, 2), 1), ((2, 2, 2), 2), ((3, 3), 6), ((0, 0), 2)]:
        yield call(draw(shape, dtype, -2, 2), n)
    yield from (call(_regular(draw, (2, 3, 3), dtype), n) for n in (-1, -3))


def _matrix_power(x, n):
    if n < 0:
        return rounded(np.linalg.matrix_power(double(x), n), floating(x.dtype))
    return rounded(np.linalg.matrix_power(wide(x), n), x.dtype)


def _rank_samples(draw, dtype):
    yield from _matrices(_regular, _RECTANGLES)(draw, dtype)
    yield call(_regular(draw, (2, 5), dtype)[[0, 1, 0, 1]])
    yield call(np.zeros((2, 3), dtype))
    graded = cast([np.diag([100, 10, 1])] * 2, dtype)
    yield from (call(graded, rtol=rtol) for rtol in (0.05, np.array([0.5, 0.001], FLOAT32), np.array(0.05)))


def _with_rtol(function, result):
    def reference(x, rtol=None):
        default = max(x.shape[-2:]) * np.finfo(working(floating(x.dtype))).eps
        return _torch(function, result)(x, rtol=to_torch(double(default if rtol is None else rtol)))

    return reference


def _vector_norm_samples(draw, dtype):
    for order in (0, 1, 3, 0.5, -1, -2, np.inf, -np.inf):
        yield call(draw((3, 4), dtype), axis=draw.pick([None, 0, -1]), ord=order)
    yield from (call(draw((0, 2), dtype), axis=0, ord=order) for order in (0, 1, 2))
    yield call(draw((4,), dtype, 100, 120))  # whose squares overflow int8, and add up to near float16's end


def _vector_norm(x, axis=None, keepdims=False, ord=2):
    return rounded(np.linalg.vector_norm(double(x), axis=axis, keepdims=keepdims, ord=ord), real_of(floating(x.dtype)))


def _matrix_norm_samples(draw, dtype):
    yield call(draw((3, 4), dtype))
    for position, order in enumerate(["fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf]):
        yield call(draw(_RECTANGLES[position % 4], dtype), ord=order, keepdims=position % 3 == 0)
    yield from (call(draw((0, 3), dtype)), call(draw((0, 2, 3), dtype), ord=1))


def _lu_samples(draw, dtype):
    yield from _matrices(_regular, _SQUARES + _RECTANGLES + [(7, 7)])(draw, dtype)
    yield call(cast(np.array([[0, 1, 1], [0, 0, 1], [0, 1, 0]]), dtype))


def _lu_factor(x):
    factors, pivots, _ = torch.linalg.lu_factor_ex(x)
    order = torch.arange(x.shape[-2]).expand(x.shape[:-1]).clone()
    for *batch, row in np.ndindex(pivots.shape):
        rows = [row, pivots[*batch, row].item() - 1]
        order[*batch, rows] = order[*batch, rows[::-1]]
    return factors, pivots.long() - 1, order


def _triangular_samples(draw, dtype):
    shapes = [((5, 5), (5, 2)), ((2, 1, 3, 3), (4, 3, 1)), ((2, 1, 1), (1, 3)), ((0, 0), (0, 2)), ((2, 2), (2, 0))]
    for left, right in shapes:
        for options in ({}, {"upper": True}, {"unit_diagonal": True}):
            yield call(_positive_definite(draw, left, dtype), draw(right, dtype), **options)


def _solve_triangular(a, b, upper=False, unit_diagonal=False):
    return torch.linalg.solve_triangular(a, b, upper=upper, unitriangular=unit_diagonal)


def _partial_cholesky_samples(draw, dtype):
    yield from _hermitians(draw, dtype)
    yield call(cast(np.array([np.diag([1, 1, 1, 0, 1]), np.eye(5), np.zeros((5, 5))]), dtype))


def _check_partial_cholesky(results, expected, sample):
    EXACT(results[1:], expected[1:])
    SOLVED(*[[factor[info == 0]] for factor, info in (results, expected)])


def _exponential_samples(draw, dtype):
    yield from (call(draw(shape, dtype, -2, 2)) for shape in _SQUARES)
    yield call(np.zeros((2, 2), dtype))


def _to_int64(dtype):
    return INT64


_hermitians = _matrices(_hermitian_below, _SQUARES)
_linalg = torch.linalg

# fmt: off
_RECORDS = {
    "cholesky": Record(
        ALL, _matrices(_positive_definite, _SQUARES, {"upper": True}), _torch(_linalg.cholesky), SOLVED,
        [*_NOT_SQUARE, fails(td.LinAlgError, "not positive definite", -np.eye(2)),
         fails(td.LinAlgError, "not positive definite", np.array([np.eye(2), -np.eye(2)]))],
    ),
    "inv": Record(
        ALL, _matrices(_regular, _SQUARES), _torch(_linalg.inv), SOLVED,
        [*_NOT_SQUARE, *[fails(td.LinAlgError, "singular", x) for x in (_SINGULAR, _SINGULAR[1])]],
    ),
    "det": Record(ALL, _determinant_samples, _torch(_linalg.det), SOLVED, _NOT_SQUARE),
    "slogdet": Record(ALL, _determinant_samples, _torch(_linalg.slogdet, _same, real_of), SOLVED, _NOT_SQUARE),
    "solve": Record(
        # PyTorch would take a batch of vectors where the standard has a matrix.
        ALL, _solve_samples, _torch(lambda a, b: _linalg.inv(a) @ b), SOLVED,
        [refuses(Invalid, "must be square", MATRIX, VECTOR), refuses(Invalid, "needs 2 rows", np.eye(2), VECTOR),
         *[fails(td.LinAlgError, "singular", x, VECTOR[:2]) for x in (_SINGULAR, _SINGULAR[1])]],
    ),
    "lu_factor": Record(
        ALL, _lu_samples, _torch(_lu_factor, _same, _to_int64, _to_int64), SOLVED, _NO_MATRIX, linalg.lu_factor
    ),
    "solve_triangular": Record(
        ALL, _triangular_samples, _torch(_solve_triangular), SOLVED,
        [refuses(Invalid, "must be square", MATRIX, MATRIX), refuses(Invalid, "needs 3 rows", np.eye(3), MATRIX),
         refuses(Invalid, "a matrix needs two dims", np.eye(3), VECTOR)],
        linalg.solve_triangular,
    ),
    "partial_cholesky": Record(
        ALL, _partial_cholesky_samples, _torch(_linalg.cholesky_ex, _same, _to_int64), _check_partial_cholesky,
        _NOT_SQUARE, linalg.partial_cholesky,
    ),
    "matrix_exp": Record(ALL, _exponential_samples, _torch(_linalg.matrix_exp), SOLVED, _NOT_SQUARE, linalg.matrix_exp),
    "eigh": Record(ALL, _hermitians, _torch(_linalg.eigh, real_of, _same), _check_eigh, _NOT_SQUARE + _NOT_FINITE),
    "eigvalsh": Record(ALL, _hermitians, _torch(_linalg.eigvalsh, real_of), SOLVED, _NOT_SQUARE + _NOT_FINITE),
    "eig": Record(
        ALL, _eig_samples, _torch(_linalg.eig, complex_of, complex_of), _check_eig, _NOT_SQUARE + _NOT_FINITE
    ),
    "eigvals": Record(
        ALL, _eig_samples, _torch(_linalg.eigvals, complex_of), _check_eigvals, _NOT_SQUARE + _NOT_FINITE
    ),
    "qr": Record(
        ALL, _matrices(_any_matrix, _RECTANGLES, {"mode": "complete"}), _torch(_linalg.qr, _same, _same), _check_qr,
        [*_NO_MATRIX, refuses(Invalid, "should be 'reduced' or 'complete'", MATRIX, mode="r")],
    ),
    "svd": Record(
        ALL, _matrices(_any_matrix, _RECTANGLES, {"full_matrices": False}), _torch(_linalg.svd, _same, real_of, _same),
        _check_svd, _NO_MATRIX + _NOT_FINITE,
    ),
    "svdvals": Record(
        ALL, _matrices(_any_matrix, _RECTANGLES), _torch(_linalg.svdvals, real_of), SOLVED, _NO_MATRIX + _NOT_FINITE
    ),
    "diagonal": rearranging(
        np.linalg.diagonal,
        [call((4, 5)), call((2, 3, 4), offset=2), call((4, 2), offset=-1), call((2, 2), offset=5),
         call((2, 2), offset=-5), call((0, 3))],
        _NO_MATRIX,
    ),
    "trace": Record(
        ALL, _trace_samples, _trace, SUMMED,
        [*_NO_MATRIX, refuses(WrongDType, "would drop the imaginary parts", np.diag(COMPLEXES), dtype="float64")],
    ),
    "outer": product(
        np.outer, [call([3], [4]), call([1], [2]), call([0], [2])],
        [refuses(Invalid, "it takes two vectors", MATRIX, VECTOR)],
    ),
    "cross": product(
        np.linalg.cross,
        [call([9, 3], [9, 3]), call([3], [3]), call([2, 1, 3], [4, 3]), call([3, 2], [3, 1], axis=-2),
         call([3, 2], [3, 2], axis=0), call([0, 3], [3])],
        [*bad_axis(MATRIX, MATRIX), refuses(Invalid, "must have size 3", VECTOR, VECTOR[:2]),
         refuses(WrongDType, "bool does not support this arithmetic", VECTOR > 0, VECTOR > 0)],
        NUMERIC,
    ),
    "matrix_power": Record(
        ALL, _power_samples, _matrix_power, SOLVED,
        [refuses(Invalid, "must be square", MATRIX, 2), fails(td.LinAlgError, "singular", _SINGULAR, -1),
         refuses(Invalid, "n is 0.5, but should be an integer", np.eye(2), 0.5)],
    ),
    "matrix_rank": Record(
        ALL, _rank_samples, _with_rtol(_linalg.matrix_rank, _to_int64), EXACT, _NO_MATRIX + _NOT_FINITE
    ),
    "pinv": Record(ALL, _rank_samples, _with_rtol(_linalg.pinv, _same), SOLVED, _NO_MATRIX + _NOT_FINITE),
    "vector_norm": reduction(_vector_norm, ALL, SUMMED, ONE_AXIS + MANY_AXES, _vector_norm_samples),
    "matrix_norm": Record(
        ALL, _matrix_norm_samples, _torch(_linalg.matrix_norm, real_of), SOLVED,
        [*_NO_MATRIX, refuses(Invalid, "ord is 3", MATRIX, ord=3), refuses(Invalid, "ord is 'max'", MATRIX, ord="max")],
    ),
}
RECORDS = {f"linalg.{name}": record for name, record in _RECORDS.items()}
