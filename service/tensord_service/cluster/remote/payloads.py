"""What travels between the API server and a worker. Dask pickles these, and a caller's bytes are only ever their data.

Each is a class of its own, since Dask looks inside dicts, lists and tuples for its own markers and keys.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensord.spec import missing
from tensord.spec.dtypes import Array, DType
from tensord.spec.program import Program
from tensord.spec.sizes import Shape

SMALL_REPLY = 64 << 10  # bytes that come with the summary, before the API server has made room for them


class Packed:
    """An array as plain bytes, which are sent from where they lie. A broadcast stays one."""

    def __init__(self, array: Array) -> None:
        data, mask = missing.split(array)
        distinct = data[(*[slice(None if stride else 1) for stride in data.strides], ...)]
        self._bytes = np.ascontiguousarray(distinct).reshape(-1).view(np.uint8)
        self._distinct, self._shape, self._dtype = distinct.shape, data.shape, data.dtype
        self._mask = None if mask is None else Packed(mask)
        self.nbytes: int = self._bytes.nbytes + (self._mask.nbytes if self._mask else 0)

    def unpacked(self) -> Array:
        data = self._bytes.view(self._dtype).reshape(self._distinct)
        data = data if self._distinct == self._shape else np.broadcast_to(data, self._shape)
        return missing.join(data, self._mask.unpacked() if self._mask else None)


@dataclass(repr=False)
class Stored:
    """One version of a named tensor. It comes without its data if the worker is thought to have that."""

    file: str
    dtype: DType
    shape: Shape
    is_masked: bool
    data: Packed | None = None


@dataclass(repr=False)
class Order:
    """`program` lacks its inline inputs, which are in `inline`. `policy` has the settings that hold on workers too."""

    program: Program
    id: str
    tenant: str
    policy: dict[str, Any]
    inline: dict[str, Packed]
    stored: dict[str, Stored]  # by name
    carried: dict[str, tuple[str, Packed]]  # by ref, the device and data of a tensor that the API server holds
    resident: list[str]  # the refs of the task's other arguments

    @property
    def nbytes(self) -> int:
        others = [own.data for own in self.stored.values()] + [data for _, data in self.carried.values()]
        return sum([own.nbytes for own in (*self.inline.values(), *others) if own])

    def __sizeof__(self) -> int:
        return self.nbytes


@dataclass(repr=False)
class Kind:
    """A tensor without its data."""

    dtype: DType
    shape: Shape
    strides: Shape
    device: str
    is_masked: bool


@dataclass(repr=False)
class Arrays:
    fetched: dict[str, Packed]
    stored: dict[str, Packed]

    def __sizeof__(self) -> int:
        return sum([own.nbytes for own in (*self.fetched.values(), *self.stored.values())])


@dataclass(repr=False)
class Summary:
    """How a program went. It has a `problem`, or `lacks` the data of some named tensors, or else has run."""

    problem: dict[str, Any] | None = None
    lacks: list[str] = field(default_factory=list)
    kept: dict[str, Kind] = field(default_factory=dict)
    fetched: list[Kind] = field(default_factory=list)
    stored: list[Kind] = field(default_factory=list)
    reports: dict[str, Any] = field(default_factory=dict)
    copy_seconds: float = 0
    waited: float = 0
    arrays: Arrays | None = None
