"""The payloads between the API server and a worker. Dask pickles them, and a caller's bytes are only ever array data.

Each is a class, because Dask searches dicts, lists and tuples for its own markers and keys.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensord.spec import missing
from tensord.spec.dtypes import Array, DType
from tensord.spec.program import Program
from tensord.spec.sizes import Shape

SMALL_REPLY = 64 << 10  # results up to this size come with the summary, before memory is reserved for them


class PackedArray:
    """An array as plain bytes, which Dask sends without a copy. A broadcast array is not expanded."""

    def __init__(self, array: Array) -> None:
        data, mask = missing.split(array)
        compact = data[(*[slice(None if stride else 1) for stride in data.strides], ...)]
        self._bytes = np.ascontiguousarray(compact).reshape(-1).view(np.uint8)
        self._compact_shape, self._shape, self._dtype = compact.shape, data.shape, data.dtype
        self._mask = None if mask is None else PackedArray(mask)
        self.nbytes: int = self._bytes.nbytes + (self._mask.nbytes if self._mask else 0)

    def unpack(self) -> Array:
        data = self._bytes.view(self._dtype).reshape(self._compact_shape)
        data = data if self._compact_shape == self._shape else np.broadcast_to(data, self._shape)
        return missing.join(data, self._mask.unpack() if self._mask else None)


@dataclass(repr=False)
class NamedTensor:
    """One version of a named tensor. It has no data if the worker is believed to have that already."""

    dtype: DType
    shape: Shape
    is_masked: bool
    data: PackedArray | None = None


@dataclass(repr=False)
class ProgramRequest:
    """A program for a worker, with its inputs. `policy` holds the service's settings that also apply to workers.

    The arrays that came inline have been moved from `program` to `inline`.
    """

    program: Program
    id: str
    tenant: str
    policy: dict[str, Any]
    inline: dict[str, PackedArray]
    stored: dict[str, NamedTensor]  # by version
    versions: dict[str, str]  # by ref
    leased: dict[str, tuple[str, PackedArray]]  # by ref, the device and data of a tensor that the API server holds
    resident: list[str]  # the refs of the tensors that are on workers, which Dask passes as task arguments

    @property
    def nbytes(self) -> int:
        others = [payload.data for payload in self.stored.values()] + [data for _, data in self.leased.values()]
        return sum([payload.nbytes for payload in (*self.inline.values(), *others) if payload])

    def __sizeof__(self) -> int:
        return self.nbytes


@dataclass(repr=False)
class TensorMetadata:
    """The dtype, layout and device of a tensor."""

    dtype: DType
    shape: Shape
    strides: Shape
    device: str
    is_masked: bool


@dataclass(repr=False)
class ResultArrays:
    """The values that a program fetches or stores."""

    fetched: dict[str, PackedArray]
    stored: dict[str, PackedArray]

    def __sizeof__(self) -> int:
        return sum([payload.nbytes for payload in (*self.fetched.values(), *self.stored.values())])


@dataclass(repr=False)
class ResultSummary:
    """The outcome of a program. It failed with `problem`, or needs the data of the `absent` versions, or ran."""

    problem: dict[str, Any] | None = None
    absent: list[str] = field(default_factory=list)
    kept: dict[str, TensorMetadata] = field(default_factory=dict)
    fetched: list[TensorMetadata] = field(default_factory=list)
    stored: list[TensorMetadata] = field(default_factory=list)
    reports: dict[str, Any] = field(default_factory=dict)
    copy_seconds: float = 0
    waited: float = 0
    arrays: ResultArrays | None = None
