"""Dispatch keys and key sets, modelled on PyTorch's `DispatchKey` and `DispatchKeySet`."""

from collections.abc import Iterator
from enum import IntEnum


class DispatchKey(IntEnum):
    """The keys, lowest priority first. `Autograd` is an alias for the seven autograd keys, and no tensor has it."""

    Undefined = 0
    CPU = 1
    CUDA = 2
    XLA = 3
    Cluster = 4
    Meta = 5
    PrivateUse1 = 6
    PrivateUse2 = 7
    PrivateUse3 = 8
    AutogradCPU = 9
    AutogradCUDA = 10
    AutogradXLA = 11
    AutogradPrivateUse1 = 12
    AutogradPrivateUse2 = 13
    AutogradPrivateUse3 = 14
    AutogradOther = 15
    Autograd = 16


_BY_VALUE = tuple(DispatchKey)
BACKEND_KEYS = _BY_VALUE[DispatchKey.CPU : DispatchKey.AutogradCPU]
AUTOGRAD_KEYS = _BY_VALUE[DispatchKey.AutogradCPU : DispatchKey.Autograd]


def _bit(key: DispatchKey) -> int:
    if key is DispatchKey.Autograd:
        raise ValueError("Autograd is an alias, and no set holds it; use runtime_key_set(DispatchKey.Autograd)")
    return 1 << key >> 1  # Undefined has no bit


class DispatchKeySet:
    """An immutable set of runtime keys. It iterates and prints highest first."""

    __slots__ = ("_bits",)
    _bits: int

    def __new__(cls, *keys: DispatchKey) -> "DispatchKeySet":
        return _from_bits(sum({_bit(key) for key in keys}))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a DispatchKeySet is immutable")

    def __reduce__(self) -> tuple[type, tuple[DispatchKey, ...]]:
        return DispatchKeySet, tuple(self)

    def __or__(self, other: "DispatchKeySet") -> "DispatchKeySet":
        return _from_bits(self._bits | other._bits)

    def __and__(self, other: "DispatchKeySet") -> "DispatchKeySet":
        return _from_bits(self._bits & other._bits)

    def __sub__(self, other: "DispatchKeySet") -> "DispatchKeySet":
        return _from_bits(self._bits & ~other._bits)

    def add(self, key: DispatchKey) -> "DispatchKeySet":
        return _from_bits(self._bits | _bit(key))

    def remove(self, key: DispatchKey) -> "DispatchKeySet":
        return _from_bits(self._bits & ~_bit(key))

    def below(self, key: DispatchKey) -> "DispatchKeySet":
        """Return the keys of lower priority than `key`, or than all the keys that an alias stands for."""
        return _from_bits(self._bits & max(_bit(runtime_keys(key)[0]) - 1, 0))

    def highest(self) -> DispatchKey:
        """Return the key of highest priority, or `Undefined` for the empty set."""
        return _BY_VALUE[self._bits.bit_length()]

    def __contains__(self, key: DispatchKey) -> bool:
        return bool(self._bits & 1 << key >> 1)

    def __iter__(self) -> Iterator[DispatchKey]:
        return (key for key in reversed(_BY_VALUE) if key in self)

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DispatchKeySet) and self._bits == other._bits

    def __hash__(self) -> int:
        return hash(self._bits)

    def __repr__(self) -> str:
        return f"DispatchKeySet({', '.join(key.name for key in self)})"


_interned: dict[int, DispatchKeySet] = {}  # at most 2^15, and a look-up is quicker than a new object


def _from_bits(bits: int) -> DispatchKeySet:
    keys = _interned.get(bits)
    if keys is None:
        keys = object.__new__(DispatchKeySet)
        object.__setattr__(keys, "_bits", bits)
        _interned[bits] = keys
    return keys


NO_KEYS = DispatchKeySet()


def runtime_keys(key: DispatchKey) -> tuple[DispatchKey, ...]:
    """Return the keys that a key or an alias stands for, lowest first."""
    return AUTOGRAD_KEYS if key is DispatchKey.Autograd else (key,)


def runtime_key_set(key: DispatchKey) -> DispatchKeySet:
    return DispatchKeySet(*runtime_keys(key))


def is_included_in_alias(key: DispatchKey, alias: DispatchKey) -> bool:
    return key in runtime_key_set(alias)


def autograd_key(backend: DispatchKey) -> DispatchKey:
    """Return the autograd key that goes with a backend. Cluster and Meta share AutogradOther."""
    return DispatchKey.__members__.get(f"Autograd{backend.name}", DispatchKey.AutogradOther)
