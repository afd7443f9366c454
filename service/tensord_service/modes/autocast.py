"""The `autocast` mode, which chooses each op's precision as `torch.autocast` does."""

from collections.abc import Sequence
from typing import Any

from tensord.spec import autocast, dtypes, tensor
from tensord.spec.dtypes import DType
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.dispatch.tensor import Tensor


class Autocast:
    """Runs products in lower precision, and keeps reductions and scans wide."""

    def __init__(self, dtype: autocast.Precision = autocast.DEFAULT_PRECISION) -> None:
        self._low_dtype = dtypes.from_name(dtype)
        self._counts = {"lowered": 0, "widened": 0}

    def handle(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        return op.bind(autocast.cast_arguments(op, arguments, self._low_dtype, self._cast))

    def _cast(self, x: tensor.Tensor, dtype: DType) -> tensor.Tensor:
        self._counts["lowered" if dtype.itemsize < x.dtype.itemsize else "widened"] += 1
        return x.astype(dtype)

    def report(self) -> dict[str, Any]:
        return self._counts
