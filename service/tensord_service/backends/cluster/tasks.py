"""The tasks of the `cluster` device. Each runs a CPU kernel on one chunk, on one thread of a Dask worker."""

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


class OperandIndex(int):
    """A placeholder for a tensor argument: the position of that tensor among a task's operands."""


@dataclass(frozen=True, repr=False)
class Call:
    """An op and its arguments. It is a class, because Dask searches dicts and tuples for task keys."""

    op: Op
    arguments: Arguments
    step: int

    def with_arguments(self, **changed: Any) -> "Call":
        return Call(self.op, {**self.arguments, **changed}, self.step)


@dataclass(frozen=True, repr=False)
class Requester:
    """The request and the tenant that a gathered op is admitted for, and the service's limits."""

    id: str
    tenant: str
    policy: Mapping[str, Any]


class TaskError(Exception):
    """An error in the caller's program, carried back through Dask as a problem document."""


class ChunkRunner:
    """The CPU kernels of one Dask worker.

    `run_gathered` runs an op on whole operands, with all the worker's threads. It joins their chunks after admission.
    """

    current: ClassVar["ChunkRunner"]

    def __init__(
        self,
        name: str,
        pool: BufferPool,
        run_gathered: Callable[[Requester, Call, int, Callable[[], list[Array]]], list[Array]],
    ) -> None:
        self._name, self.cpu, self.run_gathered = name, CpuBackend(pool, 1), run_gathered
        self.is_full = False  # true while neither the worker's memory nor its disk can take more chunks
        self._dispatcher = Dispatcher(OPS.values(), lambda name: self.cpu.keys)
        overrides.register(self._dispatcher, self.cpu.find)
        self.cpu.register(self._dispatcher)
        logging.getLogger("distributed.worker").addFilter(lambda record: "TaskError(" not in record.getMessage())

    def require_space(self, chunks: list[Array]) -> list[Array]:
        """Return new chunks, or raise an error if the worker cannot store them.

        Small chunks are always accepted, so that a full worker can still reduce what it holds.
        """
        if self.is_full and sum([chunk.nbytes for chunk in chunks]) > _SMALL_BYTES:
            detail = f"the worker {self._name} has no room for more chunks, in its memory or on its disk"
            raise TaskError(to_problem(OutOfMemoryError(f"{detail}; release some tensors, or add workers")))
        return chunks

    def call(self, name: str, **arguments: Any) -> list[Array]:
        """Run an op on NumPy arrays."""
        op = OPS[name]
        with np.errstate(all="ignore"):
            results = self._dispatcher.call(op, op.replace(op.complete(arguments), self.cpu.upload, np.ndarray))
        return [x.data for x in results]


@contextlib.contextmanager
def errors_attributed_to(call: Call) -> Iterator[None]:
    """Turn an op's error into a `TaskError` that names the op and its step."""
    try:
        yield
    except TensordError as error:
        raise TaskError(to_problem(prefix_error(error, call.op.name).with_fields(step=call.step, input=None))) from None


def apply(call: Call, *operands: Array) -> list[Array]:
    with errors_attributed_to(call):
        arguments = call.op.replace(call.arguments, lambda slot: np.asarray(operands[slot]), OperandIndex)
        return ChunkRunner.current.require_space(ChunkRunner.current.call(call.op.name, **arguments))


def apply_one(call: Call, *operands: Array) -> Array:
    return apply(call, *operands)[0]


def apply_whole(
    requester: Requester, call: Call, shapes: Sequence[Shape], earlier: None, *operands: Sequence[Array]
) -> list[Array]:
    """Run a gathered op. Each operand is a list of all its chunks, and `earlier` only orders the tasks."""

    def join() -> list[Array]:
        return [joined(shape, *chunks) for shape, chunks in zip(shapes, operands, strict=True)]

    with errors_attributed_to(call):
        size = sum([x.nbytes for chunks in operands for x in chunks])
        return ChunkRunner.current.require_space(ChunkRunner.current.run_gathered(requester, call, size, join))


def joined(shape: Shape, *parts: Array) -> Array:
    """Concatenate the elements of these arrays, in row-major order, into one array of the given shape."""
    if len(parts) == 1:
        return np.asarray(parts[0]).reshape(shape)
    out, start = ChunkRunner.current.cpu.arrays.empty((sum([part.size for part in parts]),), parts[0].dtype), 0
    for part in parts:
        out[start : (start := start + part.size)].reshape(part.shape)[...] = part
    return out.reshape(shape)


def reshaped(shape: Shape, ranges: Sequence[range], *chunks: Array) -> Array:
    """Build one chunk of a reshaped tensor from ranges of the flattened source chunks."""
    parts = [np.asarray(chunk).reshape(-1)[span.start : span.stop] for chunk, span in zip(chunks, ranges, strict=True)]
    chunk = detach(joined(shape, *parts))
    return ChunkRunner.current.require_space([chunk])[0] if parts[1:] else chunk


def part(results: Sequence[Array], position: int, key: tuple[slice, ...] = ()) -> Array:
    """Select one of an op's results, or a slice of it."""
    return detach(results[position][key] if key else results[position])


def detach(chunk: Array) -> Array:
    """Copy a small view, which would otherwise keep a large array alive while Dask counts only the view."""
    chunk = np.asarray(chunk)
    return chunk.copy() if 2 * chunk.nbytes < getattr(chunk.base, "nbytes", 0) else chunk


def arange_chunk(call: Call, offset: int, shape: Shape, dtype: DType) -> Array:
    """Compute the chunk of an `arange` that starts at this offset."""
    arguments = {name: value for name, value in call.arguments.items() if name != "device"}
    with np.errstate(all="ignore"):
        chunk = arange(ChunkRunner.current.cpu.arrays, TensorType(shape, dtype), offset=offset, **arguments)
        return ChunkRunner.current.require_space([chunk.astype(dtype, copy=False)])[0]


def shapes_of(results: Sequence[Array]) -> list[Shape]:
    return [x.shape for x in results]


def discard(*results: object) -> None:
    """Return nothing. As a task, this fails if its dependencies do, and keeps none of them in memory."""
