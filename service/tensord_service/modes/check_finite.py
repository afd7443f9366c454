"""The `check_finite` mode, which finds the first op that produces NaN or infinity."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import numpy as np

from tensord.spec import dtypes, tensor
from tensord.spec.errors import NotFiniteError
from tensord.spec.ops import elementwise, masks
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.backends.meta import memory
from tensord_service.dispatch import state
from tensord_service.dispatch.tensor import Tensor


class CheckFinite:
    """Stops at the first step whose result holds NaN or infinity, and names the step and the element."""

    def __init__(self, allow_infinity: bool = False) -> None:
        self._allow_infinity, self._checked = allow_infinity, 0

    def handle(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        results = op.bind(arguments)
        with state.isolated():
            for name, result in zip(op.output_names(len(results)), results, strict=True):
                if problem := self._describe_non_finite(name, result):
                    operands = [(key, x) for key in op.tensor_parameters for x in _tensors(arguments[key])]
                    cause = next(filter(None, starmap(self._describe_non_finite, operands)), None)
                    raise NotFiniteError(problem + (f", and its operand {cause}" if cause else ""))
        self._checked += 1
        return results

    def _describe_non_finite(self, name: str, x: tensor.Tensor) -> str | None:
        """Describe the first element that is not finite, if there is one. Missing values are skipped."""
        if not dtypes.is_inexact(x.dtype):
            return None
        is_bad = masks.filled(elementwise.isnan(x) if self._allow_infinity else ~elementwise.isfinite(x), False)
        has_any = is_bad.any()
        if memory.current.get() or not has_any:  # meta tensors have no values
            return None
        index = tuple(map(int, np.unravel_index(int(is_bad.argmax()), x.shape)))
        return f"{name}{list(index) if index else ''} is {x[index].item()}"

    def report(self) -> dict[str, Any]:
        return {"checked": self._checked}


def _tensors(argument: Any) -> list[Tensor]:
    return [x for x in (argument if isinstance(argument, tuple) else (argument,)) if isinstance(x, Tensor)]
