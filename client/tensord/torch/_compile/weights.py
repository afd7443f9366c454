"""Cache a model's weights on the service. PyTorch passes them with every call, and several graphs may share them."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensord._lazy.session import Device
from tensord._namespace.transfers import asarray, sync
from tensord.spec.tensor import Tensor
from tensord.torch._arrays import to_numpy
from tensord.torch._compile.changes import Fingerprint

_BATCH_BYTES = 64 << 20  # the most bytes of weights that one request uploads

_caches: dict[tuple[int, str], "WeightCache"] = {}


class Weight:
    """One version of a tensor on the service. `users` are the models built from it, which are dropped with it."""

    def __init__(self, x: torch.Tensor, device: Device, on_freed: Callable[[Any], None]) -> None:
        self.fingerprint = Fingerprint(x)
        self.remote: Tensor = asarray(to_numpy(x), device=device)
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        # Evict the weight when the tensor is freed, since its id may be reused, and also when its storage is replaced.
        self._weak_refs = weakref.ref(x, on_freed), weakref.ref(x.untyped_storage(), on_freed)


class WeightCache:
    """The weights on one device of one connection."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self._by_id: dict[int, Weight] = {}

    def current(self, tensors: Sequence[torch.Tensor]) -> tuple[Weight, ...]:
        """Return the service's copies of these tensors, first uploading those that are new or have changed."""
        stale = {id(x): x for x in tensors if not self._is_current(x)}
        for key in stale:  # the old versions go first, so that a model never needs memory for two
            self.evict(key)
        self._upload(stale)
        return tuple([self._by_id[id(x)] for x in tensors])

    def _is_current(self, x: torch.Tensor) -> bool:
        weight = self._by_id.get(id(x))
        return weight is not None and weight.fingerprint.matches(x)

    def _upload(self, tensors: dict[int, torch.Tensor]) -> None:
        batch: dict[int, Weight] = {}
        size = 0
        for remaining, (key, x) in zip(reversed(range(len(tensors))), tensors.items(), strict=True):
            batch[key] = Weight(x, self.device, lambda _, key=key: self.evict(key))  # type: ignore[misc]
            size += x.nbytes
            if size >= _BATCH_BYTES or not remaining:
                sync(*[weight.remote for weight in batch.values()])
                self._by_id |= batch
                batch, size = {}, 0

    def evict(self, key: int) -> None:
        """Drop a weight and the models that use it. The garbage collector also calls this, so it takes no lock."""
        if weight := self._by_id.pop(key, None):
            for user in list(weight.users):
                user.drop()

    def clear(self) -> None:
        for key in list(self._by_id):
            self.evict(key)


def cache_of(device: Device) -> WeightCache:
    """Return a device's cache. Creating one clears the caches of connections that have been closed."""
    key = id(device.session), str(device)
    if key not in _caches:
        for other, cache in list(_caches.items()):
            if cache.device.session.is_closed:
                cache.clear()
                _caches.pop(other, None)
    return _caches.get(key) or _caches.setdefault(key, WeightCache(device))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_caches.clear)
