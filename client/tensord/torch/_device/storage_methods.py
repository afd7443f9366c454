"""The methods of a storage that would use its memory or its allocator, neither of which the device has."""

import functools
from typing import Any, Self

import torch

from tensord.torch._device.targets import DEVICE_TYPE


class StorageWithoutMemory(torch.UntypedStorage):  # type: ignore[misc]
    """A storage that does its work through a tensor of its bytes."""

    def new(self) -> Any:
        return torch.UntypedStorage(device=self.device)

    def resize_(self, size: int) -> Self:
        if size < self.nbytes():
            raise NotImplementedError(f"a storage on {self.device} cannot shrink; delete its tensors to free it")
        _bytes_of(self).resize_(size)
        return self

    def to(self, *, device: Any, non_blocking: bool = False) -> Any:
        return super().to(device=device)  # A copy that does not block would need pinned memory.

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            raise NotImplementedError(f"a storage on {self.device} cannot be sliced; slice a tensor over it")
        return super().__getitem__(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.serialization.default_restore_location, (self.cpu(), str(self.device))

    def _byteswap(self, element_size: int) -> None:
        local = self.cpu()
        local._byteswap(element_size)
        self.copy_(local)

    def _write_file(self, *args: Any) -> None:
        self.cpu()._write_file(*args)

    def _set_from_file(self, *args: Any) -> Self:
        self.copy_(torch.UntypedStorage(self.nbytes())._set_from_file(*args))
        return self


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def register(storage_class: type[StorageWithoutMemory]) -> None:
    """Let PyTorch create, copy and save storages of this class. It expects each storage to be a plain one."""
    torch.UntypedStorage.__new__ = staticmethod(functools.partial(_new_storage, torch.UntypedStorage.__new__))
    is_storage = torch.is_storage
    torch.is_storage = functools.wraps(is_storage)(lambda obj: type(obj) is storage_class or is_storage(obj))
    storage_class.__name__ = "UntypedStorage"  # A file names the class, and must load without tensord.
    wrap = torch.TypedStorage._new_wrapped_storage

    def wrap_any(self: torch.TypedStorage, storage: torch.UntypedStorage) -> torch.TypedStorage:
        if type(storage) is storage_class:
            return torch.TypedStorage(wrap_storage=storage, dtype=self.dtype, _internal=True)
        return wrap(self, storage)

    torch.TypedStorage._new_wrapped_storage = wrap_any


def _new_storage(new: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Create a storage. For the device, PyTorch would call an allocator that is null."""
    device = kwargs.get("device")
    if device is None or torch.device(device).type != DEVICE_TYPE:
        return new(cls, *args, **kwargs)
    size_or_bytes = args[0] if args else kwargs.get("size", kwargs.get("sequence", 0))
    create = torch.tensor if hasattr(size_or_bytes, "__len__") else torch.empty
    return create(size_or_bytes, dtype=torch.uint8, device=device).untyped_storage()
