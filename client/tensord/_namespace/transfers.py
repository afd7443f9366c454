"""The functions that send data to a service or fetch it as a data frame, and that wait for pending ops."""

from collections import deque
from typing import Any

from tensord._arrays.conversion import to_array
from tensord._arrays.lists import first_tensor
from tensord._client.service import current_service, resolve_device
from tensord._lazy.tensor import RemoteTensor, to_remote
from tensord._tables.labels import with_labels
from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.errors import DTypeError, InvalidArgumentError, error_prefix
from tensord.spec.ops.casts import astype
from tensord.spec.tensor import Tensor


def asarray(obj: Any, /, *, dtype: DType | None = None, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Create a tensor from an array, nested lists, a number, or a data frame or series of pandas, Polars or Arrow.

    Missing values in a frame or a series, including NaN, are masked. Tensors in a list are stacked on their service.

    The data is copied, so changing `obj` afterwards does not affect the tensor, and is uploaded with the next request.
    A tensor is returned as it is, unless `copy` is true or its dtype or device changes.
    """
    with error_prefix("asarray"):
        dtype = None if dtype is None else dtypes.as_dtype(dtype)
        if isinstance(obj, RemoteTensor):
            result = astype(obj, obj.dtype if dtype is None else dtype, copy=bool(copy), device=device)
            if copy is False and result is not obj:
                raise InvalidArgumentError("copy is False, but another dtype or device takes a copy")
            return result if result is obj or result.ndim else result[...]  # A scalar becomes a 0-d array.
        if copy is False:
            raise InvalidArgumentError("copy is False, but a service cannot share this machine's memory")
        obj = list(obj) if isinstance(obj, deque) else obj
        target = resolve_device(device)
        if isinstance(first := first_tensor(obj), RemoteTensor) and first.device.session is not target.session:
            target = resolve_device(device, like=first.device)
        result = to_remote(obj, target, dtype)
    target.session.flush_if_needed()
    return result


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Create a tensor, as `asarray` does, from an array in this machine's memory that supports DLPack."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} does not support DLPack; use asarray")
    if copy is False and not isinstance(x, Tensor):
        raise BufferError("from_dlpack: copy is False, but a service cannot share this machine's memory")
    return asarray(x, device=device, copy=copy)


def to_frame(tensor: Any, /, like: Any) -> Any:
    """Return the values of a tensor or an array with the labels of `like`, a pandas, Polars or Arrow frame or series.

    The result is of the same library, and has the tensor's dtype and that library's own missing values. The tensor has
    the shape of `like`, or one value for each of its columns, for each of its rows, or for each pair of its columns.
    If it has no values for the columns of `like` that are not numbers, a result of the frame's shape keeps those.

    With as many rows as columns, a vector has one value for each column, and a square matrix has the frame's shape.
    """
    with error_prefix("to_frame"):
        if fields := getattr(tensor, "_fields", None):
            raise InvalidArgumentError(f"it takes one tensor, not {' and '.join(fields)}; pass its .{fields[0]}")
        return with_labels(to_array(tensor), like)


def sync(*tensors: Tensor) -> None:
    """Run the pending ops without downloading their results, and release the tensors that are no longer used.

    It raises the first error among `tensors`. With no arguments, it applies to the current service, and raises the
    first error among the tensors that it ran.
    """
    if not tensors:
        current_service()._session().sync()
    by_session: dict[Any, list[Any]] = {}
    for tensor in tensors:
        if not isinstance(tensor, RemoteTensor):
            raise DTypeError(f"sync: it takes tensors, not a {type(tensor).__name__}")
        by_session.setdefault(tensor.device.session, []).append(tensor._root._value)
    for session, values in by_session.items():
        session.sync(values)
