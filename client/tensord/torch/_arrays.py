"""PyTorch's tensors and dtypes as NumPy's, and back, over the same memory."""

from types import SimpleNamespace

import numpy as np
import torch

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import DTypeError

_OURS = {getattr(torch, name): dtype for name, dtype in dtypes.BY_NAME.items()}
THEIRS = {dtype: theirs for theirs, dtype in _OURS.items()}


def dtype_of(theirs: torch.dtype) -> DType:
    if theirs not in _OURS:
        raise DTypeError(f"tensord has no {theirs}; it has {', '.join(dtypes.BY_NAME)}")
    return _OURS[theirs]


def to_numpy(x: torch.Tensor) -> Array:
    """Unlike `Tensor.numpy`, DLPack leaves the tensor resizable."""
    plain = x.detach().cpu().resolve_conj().resolve_neg()
    if plain.numel() and torch._C._is_cow_tensor(plain):  # exporting it would count as a write
        return memory_at(plain.const_data_ptr(), plain).view(dtype_of(x.dtype))
    if x.dtype == torch.bfloat16:
        return np.from_dlpack(plain.view(torch.int16)).view(dtypes.bfloat16)
    return np.from_dlpack(plain)


def memory_at(address: int, x: torch.Tensor) -> Array:
    """A read-only array of raw elements at this address, with the shape and strides of `x`, which it keeps alive."""
    strides = tuple([stride * x.itemsize for stride in x.stride()])
    layout = {"shape": tuple(x.shape), "strides": strides, "typestr": f"|V{x.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (address, True), "version": 3}, owner=x))


def to_bytes(x: torch.Tensor) -> Array:
    """The elements' bytes in memory order. A dense tensor is not copied."""
    return to_numpy(x).ravel(order="K").view(np.uint8)


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype == dtypes.bfloat16:
        return torch.from_numpy(array.view(dtypes.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def dim_order(example: torch.Tensor) -> list[int]:
    """The dims by falling stride. For sizes that vary, as they were in the call that was traced."""
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in example.stride()]
    return sorted(range(example.ndim), key=lambda dim: -(strides[dim] or 0))
