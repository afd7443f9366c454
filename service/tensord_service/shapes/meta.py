"""The sizes and strides of a tensor, and seven values derived from them, after PyTorch's `SymbolicShapeMeta`."""

import math
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from tensord.spec.sizes import Condition, Shape, Size
from tensord.spec.symbolic.values import is_symbolic, size_hint
from tensord_service.shapes import layouts
from tensord_service.shapes.layouts import CHANNELS_LAST, CHANNELS_LAST_3D

T = TypeVar("T")

FLAGS = (
    "is_contiguous",
    "is_channels_last_contiguous",
    "is_channels_last_3d_contiguous",
    "is_channels_last",
    "is_channels_last_3d",
    "is_non_overlapping_and_dense",
)


class _derived(Generic[T]):
    """A property that is computed on first use, and then cached in `_cache`."""

    def __init__(self, compute: Callable[["ShapeMeta"], T]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, meta: "ShapeMeta", owner: type) -> T:
        value: T | None = meta._cache.get(self._name)
        if value is None:
            # setdefault is atomic, so a value that was set in the meantime stays.
            value = meta._cache.setdefault(self._name, self._compute(meta))
        return value


class ShapeMeta:
    """A tensor's sizes, strides and storage offset, in elements, with cached layout flags.

    Many threads may read it at once. After changing `sizes` or `strides`, call the `refresh_*` methods while no other
    thread reads.
    """

    __slots__ = ("_cache", "sizes", "storage_offset", "strides", "strides_valid")

    def __init__(
        self, sizes: Shape = (0,), strides: Shape = (1,), storage_offset: Size = 0, *, strides_valid: bool = True
    ) -> None:
        self.sizes = sizes
        self.strides = strides
        self.storage_offset = storage_offset
        self.strides_valid = strides_valid
        self._cache: dict[str, Any] = {}

    def __copy__(self) -> Self:
        duplicate = type(self)(self.sizes, self.strides, self.storage_offset, strides_valid=self.strides_valid)
        duplicate._cache = self._cache.copy()
        return duplicate

    def has(self, name: str) -> bool:
        """Return whether a derived value is cached."""
        if name != "numel" and name not in FLAGS:
            raise ValueError(f"{name!r} is not a derived value")
        return name in self._cache

    @_derived
    def numel(self) -> Size:
        return math.prod(self.sizes)

    @_derived
    def is_contiguous(self) -> Condition:
        if not self.strides_valid:
            return False
        return (self.numel == 0) | layouts.is_packed(self.sizes, self.strides, reversed(range(len(self.sizes))))

    @_derived
    def is_channels_last_contiguous(self) -> Condition:
        return self._is_strided(rank=4) and layouts.is_packed(self.sizes, self.strides, CHANNELS_LAST)

    @_derived
    def is_channels_last_3d_contiguous(self) -> Condition:
        return self._is_strided(rank=5) and layouts.is_packed(self.sizes, self.strides, CHANNELS_LAST_3D)

    @_derived
    def is_channels_last(self) -> Condition:
        return self._is_strided(rank=4) and layouts.is_ordered(self.sizes, self.strides, CHANNELS_LAST)

    @_derived
    def is_channels_last_3d(self) -> Condition:
        return self._is_strided(rank=5) and layouts.is_ordered(self.sizes, self.strides, CHANNELS_LAST_3D)

    @_derived
    def is_non_overlapping_and_dense(self) -> Condition:
        if not self.strides_valid:
            return False
        packed = self.is_contiguous
        if len(self.sizes) == 4:
            packed |= self.is_channels_last_contiguous
        elif len(self.sizes) == 5:
            packed |= self.is_channels_last_3d_contiguous
        if is_symbolic(*self.sizes, *self.strides):
            # If the tensor is provably dense in the order that typical sizes give, the general formula is not needed.
            order = sorted(
                range(len(self.sizes)), key=lambda dim: (size_hint(self.strides[dim]), size_hint(self.sizes[dim]))
            )
            packed |= layouts.is_packed(self.sizes, self.strides, order) is True
        return packed is True or packed | layouts.is_packed_in_some_order(self.sizes, self.strides)

    def refresh_numel(self) -> None:
        self._cache.pop("numel", None)

    def refresh_contiguous(self) -> None:
        for flag in FLAGS:
            self._cache.pop(flag, None)

    def assume_contiguous(self, value: Condition = True) -> None:
        self._cache["is_contiguous"] = value

    def assume_channels_last_contiguous(self, value: Condition = True) -> None:
        self._cache["is_channels_last_contiguous"] = value

    def assume_channels_last_3d_contiguous(self, value: Condition = True) -> None:
        self._cache["is_channels_last_3d_contiguous"] = value

    def assume_channels_last(self, value: Condition = True) -> None:
        self._cache["is_channels_last"] = value

    def assume_channels_last_3d(self, value: Condition = True) -> None:
        self._cache["is_channels_last_3d"] = value

    def assume_non_overlapping_and_dense(self, value: Condition = True) -> None:
        self._cache["is_non_overlapping_and_dense"] = value

    def _is_strided(self, rank: int) -> bool:
        return self.strides_valid and len(self.sizes) == rank
