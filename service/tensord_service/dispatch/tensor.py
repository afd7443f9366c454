"""A tensor on the service."""

from collections.abc import Sequence
from typing import Any

from tensord.spec.dtypes import DType
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import Shape
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.shapes.meta import ShapeMeta


class Tensor:
    """A value: nothing writes to it once it is made. `data` is the backend's own array."""

    __slots__ = ("data", "device", "dtype", "keys", "meta")

    def __init__(self, data: Any, dtype: DType, meta: ShapeMeta, device: str, keys: DispatchKeySet) -> None:
        self.data = data
        self.dtype = dtype
        self.meta = meta
        self.device = device
        self.keys = keys

    @property
    def shape(self) -> Shape:
        return self.meta.sizes


class TensorSubclass(Tensor):
    """A tensor that sees its ops after the modes and before the dispatch table."""

    __slots__ = ()

    @classmethod
    def handle(cls, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        """Run the op, as a rule by calling ops on the plain tensors inside."""
        raise NotImplementedError
