"""Convert what a caller passes as an op's `by` to something that a tensor can hold."""

from typing import Any

import numpy as np

from tensord._arrays.lists import SEQUENCES
from tensord._tables.frames import has_number_dtype, is_frame_or_series
from tensord._tables.keys import group_keys
from tensord.spec import dtypes, exact
from tensord.spec.errors import InvalidArgumentError, error_prefix, show
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.tensor import Tensor


def with_group_keys(op: Op, arguments: Arguments) -> Arguments:
    """Return the arguments with integer codes in place of a `by` that holds labels. Numbers and tensors stay."""
    by = arguments.get("by")
    if by is None or "by" not in op.tensor_parameters:
        return arguments
    with error_prefix(op.name), error_prefix("by"):
        if isinstance(by, str):
            raise InvalidArgumentError(f"it takes a column, not its name; write frame[{show(by)}]")
        return {**arguments, "by": group_keys(by)} if _holds_labels(by) else arguments


def _holds_labels(by: Any) -> bool:
    if isinstance(by, SEQUENCES):
        return not all(exact.is_number_type(cls) or issubclass(cls, Tensor) for cls in set(map(type, by)))
    if isinstance(by, np.ndarray):
        return by.dtype.kind not in "biufc" and by.dtype != dtypes.bfloat16
    return is_frame_or_series(by) and not has_number_dtype(by)
