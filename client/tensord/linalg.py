"""The Array API's linear algebra extension."""

# ruff: noqa: I001
# fmt: off
from tensord.spec.ops.linalg import (
    cholesky, cross, det, diagonal, eig, eigh, eigvals, eigvalsh, inv, matrix_norm, matrix_power, matrix_rank, outer,
    pinv, qr, slogdet, solve, svd, svdvals, trace, vector_norm,
)
from tensord.spec.ops.products import matmul, tensordot, vecdot
from tensord.spec.ops.views import matrix_transpose

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals",
    "tensordot", "trace", "vecdot", "vector_norm",
]
