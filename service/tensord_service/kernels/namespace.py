"""An Array API namespace on one device, spoken to in tensord's dtypes."""

import math
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import BY_NAME, NAMES, Array, DType
from tensord.spec.errors import DTypeError, MissingKernelError, TooLargeError
from tensord.spec.promotion import DEFAULTS
from tensord.spec.sizes import MAX_RANK, Shape
from tensord.spec.tensor import TensorType
from tensord_service.kernels.overrides.arrays import rounded

Native: TypeAlias = Any  # an array of the library
# Takes the namespace, the type of the first result, and the op's arguments. The caller casts what it gives.
Function: TypeAlias = Callable[..., Any]


class _Functions:
    """A namespace, in which a missing name is a missing kernel."""

    def __init__(self, namespace: Any, device: str, prefix: str = "") -> None:
        self._namespace, self._device, self._prefix = namespace, device, prefix

    def __getattr__(self, name: str) -> Any:
        if (found := getattr(self._namespace, name, None)) is None:
            raise MissingKernelError(f"the namespace of the device {self._device} has no {self._prefix}{name}")
        found = _Functions(found, self._device, f"{name}.") if name in ("linalg", "fft") and not self._prefix else found
        setattr(self, name, found)
        return found


class Namespace:
    """`from_host` may keep the array that it gets, and decides the library's device. `name` is for messages."""

    def __init__(
        self,
        name: str,
        xp: Any,
        from_host: Callable[[Array], Native],
        to_host: Callable[[Native], Array],
        held: Collection[DType] | None = None,
    ) -> None:
        self.name, self.from_host, self.to_host = name, from_host, to_host
        self.xp: Any = _Functions(xp, name)
        self._device = getattr(from_host(np.zeros(1, bool)), "device", None)  # a Dask array has none
        info = xp.__array_namespace_info__()
        self._finds_nonzero = info.capabilities()["data-dependent shapes"]
        self._max_rank = info.capabilities().get("max dimensions") or MAX_RANK
        if held is None:  # the standard has no half precision, so it lists none
            listed = [BY_NAME[name] for name in info.dtypes(device=self._device) if name in BY_NAME]
            held = [*listed, *[half for half in dtypes.HALVES if hasattr(xp, NAMES[half])]]
        self.dtypes = {dtype: getattr(xp, name) for dtype, name in NAMES.items() if dtype in held}

    def dtype(self, dtype: DType) -> Any:
        require_held(self.name, dtype, self.dtypes)
        return self.dtypes[dtype]

    def require_rank(self, shape: Shape) -> None:
        if len(shape) > self._max_rank:
            raise TooLargeError(f"the device {self.name} takes at most {self._max_rank} dims, not {len(shape)}")

    def dtype_of(self, x: Native) -> DType:
        own = x.dtype  # which need not be hashable
        for dtype, native in self.dtypes.items():
            if own == native:
                return dtype
        raise DTypeError(f"the device {self.name} made an array of {own}, which is not among its dtypes")

    def type_of(self, operand: Any) -> Any:
        """An array as a rule sees it. A Python scalar stays."""
        return operand if type(operand) in DEFAULTS else TensorType(tuple(operand.shape), self.dtype_of(operand))

    def cast(self, operand: Any, dtype: DType) -> Native:
        """A Python scalar or an array, as an array of this dtype."""
        native = self.dtype(dtype)
        if type(operand) in DEFAULTS:
            return self.from_host(np.array(rounded(operand, dtype)))
        if operand.dtype == native:
            return operand
        if dtype == dtypes.bool_ and self.dtype_of(operand) in dtypes.COMPLEXES:
            return operand != 0
        return self.xp.astype(operand, native)

    def widened(self, x: Native) -> Native:
        """In a dtype that has the standard's arithmetic and order."""
        dtype = self.dtype_of(x)
        return self.cast(x, dtypes.int8 if dtype == dtypes.bool_ else dtypes.working(dtype))

    def arange(self, count: int) -> Native:
        return self.xp.arange(count, dtype=self.dtype(dtypes.int64), device=self._device)

    def zeros(self, shape: Shape, dtype: DType) -> Native:
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=self._device)

    def flat(self, x: Native) -> Native:
        return self.xp.reshape(x, (math.prod(x.shape),))

    def positions(self, mask: Native) -> Native:
        """Where a vector of bools is true."""
        if self._finds_nonzero:
            return self.cast(self.xp.nonzero(mask)[0], dtypes.int64)
        counts = self.xp.cumulative_sum(self.cast(mask, dtypes.int64))
        total = int(counts[-1]) if mask.shape[0] else 0
        return self.cast(self.xp.searchsorted(counts, self.arange(total), side="right"), dtypes.int64)


def require_held(device: str, dtype: DType, held: Collection[DType]) -> None:
    if dtype not in held:
        raise DTypeError(f"the device {device} has no {NAMES[dtype]}; it has {', '.join(NAMES[own] for own in held)}")
