"""A plug-in device. Run `pip install examples/torch-device` where the service is installed, and restart it."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import tensord as td
from tensord_service.plug_in import Device

if TYPE_CHECKING:  # PyTorch takes seconds to import, which can wait until the device is used
    from torch import Tensor

INEXACT = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


def from_numpy(array: NDArray[Any]) -> "Tensor":
    import torch

    if array.dtype == td.bfloat16:  # it comes from ml_dtypes, which PyTorch does not know
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(x: "Tensor") -> Any:
    import torch

    return x.view(torch.int16).numpy().view(td.bfloat16) if x.dtype == torch.bfloat16 else x.numpy(force=True)


def cummin(x: "Tensor", dim: int, *, reverse: bool, dtype: np.dtype[Any], reset: Any, carry: Any) -> Any:
    """Use PyTorch's kernel for a plain scan. With any option, fall back to tensord's Array API kernel."""
    is_plain = not reverse and reset is None and carry is False and str(x.dtype) == f"torch.{dtype}"
    return x.cummin(dim) if is_plain else NotImplemented


device = Device(
    key="PrivateUse1",
    namespace="tensord_torch.namespace",
    kernels={"cummin": cummin, "erf": lambda x: x.erf()},
    from_numpy=from_numpy,
    to_numpy=to_numpy,
    dtypes=[*(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), "bool", *INEXACT],
    cpu_fallback=True,  # PyTorch holds uint16, uint32 and uint64, but has few ops for them
)
