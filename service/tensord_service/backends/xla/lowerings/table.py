"""What a lowering is, and the instruction that it makes of a node."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax import numpy as jnp

from tensord.spec.dtypes import DType
from tensord.spec.ops.definition import Arguments
from tensord.spec.promotion import SCALAR_DTYPES
from tensord.spec.sizes import Shape
from tensord.spec.tensor import TensorType
from tensord_service.backends.xla import ir
from tensord_service.backends.xla.lowerings.casts import cast
from tensord_service.kernels import array_api, namespace

Native: TypeAlias = Any  # an array of JAX's, or what stands for one while a function is traced
Stage: TypeAlias = Callable[[TensorType, dict[str, Any]], Arguments]


class Site(NamedTuple):
    """The shape and dtype of an op's first result, and the way to make it fail.

    `check(judge, *arrays)` has `judge` called with those small arrays once they are computed. It may raise.
    """

    shape: Shape
    dtype: DType
    check: Callable[..., None]


class Operand(TensorType):
    """A tensor argument, as a stage sees it."""

    __slots__ = ("value",)

    def __init__(self, value: ir.Value) -> None:
        super().__init__(value.type.shape, value.type.dtype)
        self.value = value


def rounded(given: Any, dtype: DType) -> Any:
    """A Python scalar as a parameter of this dtype. A tensor stays as it is."""
    return namespace.rounded(given, dtype) if type(given) in SCALAR_DTYPES else given


def scalars(*names: str) -> Stage:
    """The stage of an op whose scalars take its result's dtype."""
    return lambda result, given: {**given, **{name: rounded(given[name], result.dtype) for name in names}}


class Lowering(NamedTuple):
    """`stage` runs on the host each time, and gives the executable's parameters as NumPy scalars.

    `trace` runs once for an executable. It takes a `Site` and the staged arguments, with an array for each tensor and
    parameter. Its results are cast to the op's dtypes. It can depend on nothing that is not in the cache's key.
    """

    trace: Callable[..., Any]
    stage: Stage = scalars()
    can_fail: Callable[[Arguments], bool] = lambda arguments: False

    def instruction(self, node: ir.Node) -> tuple["Instruction", list[ir.Value | np.generic]]:
        operands: list[ir.Value | np.generic] = []

        def slotted(given: Any) -> Any:
            if isinstance(given, Operand | np.generic):
                operands.append(given.value if isinstance(given, Operand) else given)
                return ir.Slot(len(operands) - 1)
            return given

        arguments = node.arguments(lambda value: value.node.data if ir.is_scalar(value) else Operand(value))  # type: ignore[attr-defined]
        arguments.pop("device", None)
        with np.errstate(all="ignore"):
            staged = {name: ir.mapped(slotted, given) for name, given in self.stage(node.types[0], arguments).items()}
        results = tuple([(kind.shape, kind.dtype) for kind in node.types])
        return Instruction(node.kind, self, staged, results, self.can_fail(arguments)), operands


class _Jax(namespace.Namespace):
    xp = jnp

    def cast(self, operand: Any, dtype: DType) -> Native:
        return cast(operand, dtype)


def from_array_api(name: str, *scalar_names: str) -> Lowering:
    """The shared kernel of an op, which must not read its operands' values while it is traced."""
    return Lowering(partial(array_api.FUNCTIONS[name], _Jax()), scalars(*scalar_names))


class Instruction:
    """A node without its data. Two that are equal compute the same function of their operands."""

    __slots__ = ("_attributes", "_can_fail", "_key", "_lowering", "_results")

    def __init__(
        self,
        kind: str,
        lowering: Lowering,
        attributes: Arguments,
        results: Sequence[tuple[Shape, DType]],
        can_fail: bool,
    ) -> None:
        self._lowering, self._attributes, self._results, self._can_fail = lowering, attributes, results, can_fail
        self._key = kind, repr(attributes), results  # as text, since 1 == True and a slice has no hash

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Instruction) and self._key == other._key

    def trace(self, operands: Sequence[Native], check: Callable[..., None]) -> list[Native]:
        if not self._can_fail and all(0 in shape for shape, _ in self._results):
            return [jnp.zeros(shape, dtype) for shape, dtype in self._results]
        found = self._lowering.trace(Site(*self._results[0], check), **ir.filled(self._attributes, operands))
        found = found if isinstance(found, tuple | list) else [found]
        assert [x.shape for x in found] == [shape for shape, _ in self._results], self._key
        return [cast(x, dtype) for x, (_, dtype) in zip(found, self._results, strict=True)]
