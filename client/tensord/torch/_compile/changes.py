"""Detect that a tensor has changed, however it was written to.

PyTorch's version counter misses writes through `.data` or NumPy, by fused optimizers, and under `inference_mode`. A
checksum sees them all, but reads the whole tensor. So a large storage is also marked copy-on-write, a mark that PyTorch
removes whenever it hands out a writable pointer. While the mark stands, the checksum is skipped.
"""

import threading
from typing import Any

import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from tensord.torch._arrays import to_bytes

_MIN_MARKED_BYTES = 64 << 10  # the checksum of a smaller tensor costs about as much as checking the mark

# A storage gets a new token each time it is marked, so that marking it for one observer hides no write from another.
_tokens = WeakIdKeyDictionary()
_unmarkable = WeakIdKeyDictionary()
_lock = threading.Lock()


class Fingerprint:
    """Identifies the values that a tensor has now."""

    def __init__(self, x: torch.Tensor) -> None:
        self._metadata = _metadata(x)
        self._stamp = _watch(x)
        self._checksum = _checksum(x)

    def matches(self, x: torch.Tensor) -> bool:
        """Return whether `x` still has those values."""
        if _metadata(x) != self._metadata:
            return False
        if self._stamp is not None and self._stamp == _stamp(x):
            return True

        # Reading a tensor can remove the mark too, so a missing mark alone does not mean a change.
        stamp = _watch(x)
        if _checksum(x) != self._checksum:
            return False
        self._stamp = stamp
        return True


def _watch(x: torch.Tensor) -> tuple[Any, ...] | None:
    """Mark the storage of `x` and return its stamp, or return None if a mark could miss the next write.

    Call this before taking the checksum, so that a write by another thread in between is seen at the next call.
    """
    if x.nbytes < _MIN_MARKED_BYTES or not x.is_cpu:
        return None
    with _lock:
        if _reference_counts(x) != _UNSHARED:
            return None
        is_marked = torch._C._is_cow_tensor(x) and x.untyped_storage() in _tokens
        return _stamp(x) if is_marked or _mark(x.untyped_storage()) else None


def _metadata(x: torch.Tensor) -> tuple[Any, ...]:
    return x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()


def _checksum(x: torch.Tensor) -> int:
    return xxhash.xxh3_64_intdigest(to_bytes(x).data)


def _stamp(x: torch.Tensor) -> tuple[Any, ...] | None:
    """Return a value that stays the same for as long as the storage keeps its present mark."""
    if not torch._C._is_cow_tensor(x):
        return None
    return _tokens.get(x.untyped_storage()), 0 if x.is_inference() else x._version


def _reference_counts(x: torch.Tensor) -> tuple[int, int]:
    """Return the use counts of a tensor and its storage.

    A NumPy array or a DLPack capsule can write without PyTorch's knowledge, but it raises one of these counts.
    """
    return x._use_count(), torch._C._storage_Use_Count(x.untyped_storage()._cdata)


def _mark(storage: torch.UntypedStorage) -> bool:
    """Make a storage copy-on-write. It fails for memory that PyTorch does not own, such as a mapped file."""
    if storage in _unmarkable:
        return False
    alias = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)

    # Growing a copy-on-write storage corrupts it. Exporting it to NumPy makes PyTorch refuse that with a plain error.
    alias.numpy()
    try:
        torch._lazy_clone(alias)  # the clone is dropped at once, so the next write copies nothing
    except RuntimeError:
        _unmarkable[storage] = True
        return False
    _tokens[storage] = object()
    return True


_UNSHARED = _reference_counts(torch.empty(1, device="cpu"))
