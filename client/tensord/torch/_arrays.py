"""Convert between PyTorch's tensors and dtypes and NumPy's, without copying."""

from types import SimpleNamespace

import numpy as np
import torch

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import DTypeError

_TENSORD_DTYPES = {getattr(torch, name): dtype for name, dtype in dtypes.BY_NAME.items()}
TORCH_DTYPES = {dtype: torch_dtype for torch_dtype, dtype in _TENSORD_DTYPES.items()}


def dtype_of(torch_dtype: torch.dtype) -> DType:
    if torch_dtype not in _TENSORD_DTYPES:
        raise DTypeError(f"tensord has no {torch_dtype}; it has {', '.join(dtypes.BY_NAME)}")
    return _TENSORD_DTYPES[torch_dtype]


def to_numpy(x: torch.Tensor) -> Array:
    """Return an array over the tensor's memory. It uses DLPack, since `Tensor.numpy` makes a tensor non-resizable."""
    plain = x.detach().cpu().resolve_conj().resolve_neg()
    if plain.numel() and torch._C._is_cow_tensor(plain):  # exporting it would count as a write
        return memory_at(plain.const_data_ptr(), plain).view(dtype_of(x.dtype))
    if x.dtype == torch.bfloat16:
        return np.from_dlpack(plain.view(torch.int16)).view(dtypes.bfloat16)
    return np.from_dlpack(plain)


def memory_at(address: int, x: torch.Tensor) -> Array:
    """Return a read-only array of raw elements at this address, with the layout of `x`, which it keeps alive."""
    strides = tuple([stride * x.itemsize for stride in x.stride()])
    layout = {"shape": tuple(x.shape), "strides": strides, "typestr": f"|V{x.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (address, True), "version": 3}, owner=x))


def to_bytes(x: torch.Tensor) -> Array:
    """Return the elements' bytes in memory order. A dense tensor is not copied."""
    return to_numpy(x).ravel(order="K").view(np.uint8)


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype == dtypes.bfloat16:
        return torch.from_numpy(array.view(dtypes.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def dim_order(example: torch.Tensor) -> list[int]:
    """Return the dims by descending stride. Symbolic strides take their values from the traced call."""
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in example.stride()]
    return sorted(range(example.ndim), key=lambda dim: -(strides[dim] or 0))
