"""Copy tensors between this machine and a service, and between devices."""

import numpy as np
import torch

from tensord._lazy import tensor
from tensord._lazy.graph import SMALL_BYTES
from tensord.spec.ops.casts import astype
from tensord.torch._arrays import to_numpy, to_torch
from tensord.torch._device import storage
from tensord.torch._device.targets import Target


def upload(x: torch.Tensor, target: Target) -> torch.Tensor:
    """Return a copy of a local tensor on the device. Its data is sent with the next request."""
    if x.is_meta:
        raise NotImplementedError("a meta tensor has no data to copy; bind its module with tensord.torch.load")
    return storage.from_remote(tensor.to_remote(to_numpy(x), target.device), target)


def download(x: torch.Tensor) -> torch.Tensor:
    """Return a tensor's data on the CPU. The result may share a cache's memory, so it must only be read."""
    source = x.untyped_storage()
    if not x.numel() or source._value is None:
        return torch.zeros(x.shape, dtype=x.dtype, device="cpu")

    # The client keeps a small storage once it is read, so reading its elements one by one takes a single request.
    is_whole = x.numel() * x.itemsize >= source.nbytes()
    if not (is_whole or source.nbytes() <= SMALL_BYTES or source._value.local is not None):
        return download(x.clone())
    array = source.target.stream.read(source._value).transpose(source.contents.order)
    data = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    elements = to_torch(data[: data.size - data.size % x.itemsize]).view(x.dtype)
    result = elements.as_strided(x.shape, x.stride(), x.storage_offset())
    result = result.conj() if x.is_conj() else result
    return result.neg() if x.is_neg() else result


def move(x: torch.Tensor, target: Target) -> torch.Tensor:
    """Return a copy of a tensor on another of our devices. Between two connections, it passes through this machine."""
    if x.untyped_storage().target.stream is not target.stream:
        return upload(download(x), target)
    remote = storage.to_remote(x)
    return storage.from_remote(astype(remote, remote.dtype, device=target.device), target)
