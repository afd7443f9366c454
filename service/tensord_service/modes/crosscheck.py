"""The `crosscheck` mode."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord.spec import dtypes, missing, reports, tensor
from tensord.spec.errors import InvalidArgumentError, LinAlgError, MissingKernelError
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord_service.backends.meta import memory
from tensord_service.dispatch import state, tracing
from tensord_service.dispatch.tensor import Tensor


class Crosscheck:
    """Runs each op again, on another device or else in float64, and reports the largest differences."""

    def __init__(self, device: str | None = None, top: int = reports.DEFAULT_TOP) -> None:
        if top < 1:
            raise InvalidArgumentError(f"top is {top}; use 1 or more")
        self._device, self._top = device, top
        self._checked = self._skipped = 0
        self._differences: list[dict[str, Any]] = []

    def handle(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        results = op.bind(arguments)
        with state.isolated():
            expected = self._again(op, arguments)
            if expected is None or memory.current.get():  # an explanation has no values
                self._skipped += 1
                return results
            self._checked += 1
            for name, own, other in zip(op.output_names(len(results)), results, expected, strict=True):
                if found := _largest_difference(own, other):
                    self._differences.append({"step": tracing.step.get(), "op": op.name, "output": name, **found})
        return results

    def _again(self, op: Op, arguments: Arguments) -> Sequence[Tensor] | None:
        """None where a second run can show nothing."""
        operands = op.operands(arguments)
        if Tag.AUTOGRAD in op.tags:  # a copy of y has no tape
            return None
        if (device := self._device) is not None:
            other = op.replace(arguments, lambda x: x.to_device(device))
            other.update({"device": device} if "device" in other else {})
        elif any(dtypes.to_double(x.dtype) != x.dtype for x in operands):
            other = op.replace(arguments, lambda x: x.astype(dtypes.to_double(x.dtype)))
            other.update({"dtype": dtypes.to_double(other["dtype"])} if other.get("dtype") is not None else {})
        else:
            return None
        try:
            expected = op.bind(other)
            expected[0].wait()  # a lazy device fails only now
            return expected
        except (MissingKernelError, LinAlgError):
            return None

    def report(self) -> dict[str, Any]:
        largest = reports.largest_differences(self._differences, self._top)
        return {"checked": self._checked, "skipped": self._skipped, "differences": largest}


def _largest_difference(own: tensor.Tensor, other: tensor.Tensor) -> dict[str, Any] | None:
    """`relative` is to the largest finite expected element, since a sum that cancels has no precision of its own."""
    if own.shape != other.shape:
        return {"shape": own.shape, "expected_shape": other.shape, "absolute": math.inf, "relative": math.inf}
    (got, mask), expected = missing.split(own.numpy()), missing.split(other.numpy())[0]
    wide = dtypes.complex128 if own.dtype in dtypes.COMPLEXES else dtypes.float64
    a, b = got.astype(wide), expected.astype(wide)
    is_present = True if mask is None else ~mask
    is_same = (a == b) | (np.isnan(a) & np.isnan(b)) if dtypes.is_inexact(own.dtype) else got == expected
    if not (differs := ~is_same & is_present).any():
        return None
    apart = np.where(differs, np.nan_to_num(np.abs(a - b), nan=math.inf, posinf=math.inf), -1)
    at = np.unravel_index(apart.argmax(), apart.shape)
    absolute, scale = float(apart[at]), float(np.max(np.abs(b), where=np.isfinite(b) & is_present, initial=0))
    values = {"index": [*map(int, at)], "value": got[at].item(), "expected": expected[at].item()}
    return {**values, "absolute": absolute, "relative": absolute / scale if scale else math.inf}
