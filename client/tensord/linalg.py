"""The Array API's linear algebra extension."""

from tensord.spec.ops import linalg as _linalg
from tensord.spec.ops.linalg import *  # noqa: F403
from tensord.spec.ops.products import matmul, tensordot, vecdot
from tensord.spec.ops.views import matrix_transpose

__all__ = ["matmul", "matrix_transpose", "tensordot", "vecdot"]
__all__ += _linalg.__all__
