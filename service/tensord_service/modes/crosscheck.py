"""The `crosscheck` mode, which compares each op's results with those of a second, independent run."""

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
            expected = self._run_reference(op, arguments)
            if expected is None or memory.current.get():  # meta tensors have no values
                self._skipped += 1
                return results
            self._checked += 1
            for name, result, reference in zip(op.output_names(len(results)), results, expected, strict=True):
                if difference := _largest_difference(result, reference):
                    self._differences.append({"step": tracing.step.get(), "op": op.name, "output": name, **difference})
        return results

    def _run_reference(self, op: Op, arguments: Arguments) -> Sequence[Tensor] | None:
        """Run the op on the other device or in double precision. Return None if it cannot be compared that way."""
        operands = op.operands(arguments)
        if Tag.AUTOGRAD in op.tags:  # converted operands would not be on the tape
            return None
        if (device := self._device) is not None:
            converted = op.replace(arguments, lambda x: x.to_device(device))
            if "device" in converted:
                converted["device"] = device
        elif any(dtypes.to_double(x.dtype) != x.dtype for x in operands):
            converted = op.replace(arguments, lambda x: x.astype(dtypes.to_double(x.dtype)))
            if converted.get("dtype") is not None:
                converted["dtype"] = dtypes.to_double(converted["dtype"])
        else:
            return None
        try:
            expected = op.bind(converted)
            expected[0].wait()  # a lazy device fails only now
            return expected
        except (MissingKernelError, LinAlgError):
            return None

    def report(self) -> dict[str, Any]:
        largest = reports.largest_differences(self._differences, self._top)
        return {"checked": self._checked, "skipped": self._skipped, "differences": largest}


def _largest_difference(result: tensor.Tensor, reference: tensor.Tensor) -> dict[str, Any] | None:
    """Describe the element at which two results differ most, or return None if they are equal.

    `relative` is measured against the largest finite expected element, because a sum that cancels to nearly zero has no
    relative precision of its own.
    """
    if result.shape != reference.shape:
        return {"shape": result.shape, "expected_shape": reference.shape, "absolute": math.inf, "relative": math.inf}
    (actual, mask), expected = missing.split(result.numpy()), missing.split(reference.numpy())[0]
    wide = dtypes.complex128 if result.dtype in dtypes.COMPLEXES else dtypes.float64
    wide_actual, wide_expected = actual.astype(wide), expected.astype(wide)
    is_present = True if mask is None else ~mask
    is_same = actual == expected
    if dtypes.is_inexact(result.dtype):
        is_same = (wide_actual == wide_expected) | (np.isnan(wide_actual) & np.isnan(wide_expected))
    if not (differs := ~is_same & is_present).any():
        return None
    distance = np.where(differs, np.nan_to_num(np.abs(wide_actual - wide_expected), nan=math.inf, posinf=math.inf), -1)
    index = np.unravel_index(distance.argmax(), distance.shape)
    absolute = float(distance[index])
    scale = float(np.max(np.abs(wide_expected), where=np.isfinite(wide_expected) & is_present, initial=0))
    values = {"index": [*map(int, index)], "value": actual[index].item(), "expected": expected[index].item()}
    return {**values, "absolute": absolute, "relative": absolute / scale if scale else math.inf}
