"""What runs on a worker for the device `cluster`: the CPU's own kernels, each on one chunk and one thread."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import OutOfMemoryError, TensordError, prefix_error, to_problem
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import Shape
from tensord.spec.tensor import TensorType
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.kernels import overrides
from tensord_service.kernels.array_api.creation import arange

_SMALL_BYTES = 64 << 10


class Slot(int):
    """In place of a tensor: the position of a task's operand."""


@dataclass(frozen=True, repr=False)
class Call:
    """An op and its arguments. Dask looks inside dicts and tuples for its own keys, but not inside this."""

    op: Op
    arguments: Arguments
    step: int

    def with_(self, **changed: Any) -> "Call":
        return Call(self.op, {**self.arguments, **changed}, self.step)


@dataclass(frozen=True, repr=False)
class Sponsor:
    """Whose turn a gathered op waits for."""

    id: str
    tenant: str
    policy: Mapping[str, Any]


class Refusal(Exception):
    """A caller's error on its way back through Dask, as a problem document."""


class Bench:
    """`admit` runs an op under the worker's admission, with all its threads, and joins its operands only then."""

    here: ClassVar["Bench"]

    def __init__(
        self, name: str, pool: BufferPool, admit: Callable[[Sponsor, Call, int, Callable[[], list[Array]]], list[Array]]
    ) -> None:
        self._name, self.cpu, self.admit = name, CpuBackend(pool, 1), admit
        self.is_full = False  # while chunks can go neither to its memory nor to its disk
        self._dispatcher = Dispatcher(OPS.values(), lambda name: self.cpu.keys)
        overrides.register(self._dispatcher, self.cpu.find)
        self.cpu.register(self._dispatcher)
        logging.getLogger("distributed.worker").addFilter(lambda record: "Refusal(" not in record.getMessage())

    def made(self, chunks: list[Array]) -> list[Array]:
        """These are about to stay here. Small ones always may, so that what is here can be reduced."""
        if self.is_full and sum([chunk.nbytes for chunk in chunks]) > _SMALL_BYTES:
            detail = f"the worker {self._name} has no room for more chunks, in its memory or on its disk"
            raise Refusal(to_problem(OutOfMemoryError(f"{detail}; release some tensors, or add workers")))
        return chunks

    def call(self, name: str, **arguments: Any) -> list[Array]:
        op = OPS[name]
        with np.errstate(all="ignore"):
            results = self._dispatcher.call(op, op.replace(op.complete(arguments), self.cpu.upload, np.ndarray))
        return [x.data for x in results]


@contextlib.contextmanager
def blaming(call: Call) -> Iterator[None]:
    try:
        yield
    except TensordError as error:
        raise Refusal(to_problem(prefix_error(error, call.op.name).with_fields(step=call.step, input=None))) from None


def apply(call: Call, *operands: Array) -> list[Array]:
    with blaming(call):
        arguments = call.op.replace(call.arguments, lambda slot: np.asarray(operands[slot]), Slot)
        return Bench.here.made(Bench.here.call(call.op.name, **arguments))


def apply_one(call: Call, *operands: Array) -> Array:
    return apply(call, *operands)[0]


def apply_whole(
    sponsor: Sponsor, call: Call, shapes: Sequence[Shape], earlier: None, *operands: Sequence[Array]
) -> list[Array]:
    """Each operand is a list of all its chunks. `earlier` is only waited for."""

    def join() -> list[Array]:
        return [joined(shape, *own) for shape, own in zip(shapes, operands, strict=True)]

    with blaming(call):
        return Bench.here.made(Bench.here.admit(sponsor, call, sum([x.nbytes for own in operands for x in own]), join))


def joined(shape: Shape, *parts: Array) -> Array:
    """From runs of elements in row-major order."""
    if len(parts) == 1:
        return np.asarray(parts[0]).reshape(shape)
    out, start = Bench.here.cpu.arrays.empty((sum([part.size for part in parts]),), parts[0].dtype), 0
    for part in parts:
        out[start : (start := start + part.size)].reshape(part.shape)[...] = part
    return out.reshape(shape)


def reshaped(shape: Shape, ranges: Sequence[range], *chunks: Array) -> Array:
    parts = [np.asarray(chunk).reshape(-1)[own.start : own.stop] for chunk, own in zip(chunks, ranges, strict=True)]
    chunk = owning(joined(shape, *parts))
    return Bench.here.made([chunk])[0] if parts[1:] else chunk


def part(results: Sequence[Array], position: int, key: tuple[slice, ...] = ()) -> Array:
    return owning(results[position][key] if key else results[position])


def owning(chunk: Array) -> Array:
    """A small view would keep a large array alive, and Dask would count only the view."""
    chunk = np.asarray(chunk)
    return chunk.copy() if 2 * chunk.nbytes < getattr(chunk.base, "nbytes", 0) else chunk


def counted(call: Call, offset: int, shape: Shape, dtype: DType) -> Array:
    """A chunk of an `arange`."""
    arguments = {name: value for name, value in call.arguments.items() if name != "device"}
    with np.errstate(all="ignore"):
        chunk = arange(Bench.here.cpu.arrays, TensorType(shape, dtype), offset=offset, **arguments)
        return Bench.here.made([chunk.astype(dtype, copy=False)])[0]


def shapes_of(results: Sequence[Array]) -> list[Shape]:
    return [x.shape for x in results]


def nothing(*results: object) -> None:
    """It fails if they do, and holds none of them."""
