"""The kernel of one pointwise op or of a fused group of them. A large tensor passes through it block by block.

Each op applies the function that the dispatcher's kernel would, to operands of the same dtypes, so the results have
the same bits.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter, call, itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensord.spec.buffers import SMALLEST_POOLED
from tensord.spec.dtypes import Array
from tensord.spec.sizes import Shape
from tensord_service.backends.cpu.arrays import MIN_PARALLEL_SIZE, NumpyArrays
from tensord_service.backends.cpu.reductions import Reduction, Split
from tensord_service.dispatch.allocations import MIN_DONATED_SIZE
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.overrides.arrays import Pointwise

BLOCK_BYTES = 1 << 20  # The size of one temporary. It fits the cache, and smaller blocks make threads wait for the GIL.
_DATA = attrgetter("data")

# An op's function, a getter that picks its operands from the registers, and the register of its result.
_Step: TypeAlias = tuple[Pointwise, Callable[[Sequence[Any]], Sequence[Any]], int]


class PointwiseOp(NamedTuple):
    """One pointwise op, resolved for the dtypes of its operands."""

    function: Pointwise
    rounding: Callable[[Any], Any]  # Converts an operand that is a Python scalar.
    result: Tensor  # A meta tensor with the result's dtype and layout.
    is_fusible: bool


def items_getter(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `itemgetter`, but the getter returns a sequence even for one position or none."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class PointwiseKernel:
    """A kernel that applies a sequence of pointwise ops, and returns the last one's result.

    It is called with `tensor_count` tensors, followed by one Python scalar for each of `roundings`. Each op comes with
    the positions of its operands in a list of those arguments followed by the ops' results.
    """

    def __init__(
        self,
        arrays: NumpyArrays,
        ops: Sequence[tuple[PointwiseOp, Sequence[int]]],
        tensor_count: int,
        roundings: Sequence[Callable[[Any], Any]],
    ) -> None:
        self._arrays, self._tensor_count, self._roundings = arrays, tensor_count, roundings
        result = ops[-1][0].result
        self._shape, self._dtype, self._strides = result.shape, result.dtype, result.meta.strides
        self._is_small = result.nbytes < SMALLEST_POOLED and result.size < MIN_PARALLEL_SIZE
        self._can_overwrite = result.size >= MIN_DONATED_SIZE
        count = tensor_count + len(roundings)
        self._function, item_sizes = ops[0][0].function, list[int]()
        if len(ops) > 1 or list(ops[0][1]) != list(range(count)):
            steps, item_sizes = _assign_registers(ops, count)
            self._function = partial(_evaluate, steps[:-1], steps[-1], [None] * len(item_sizes))
        self._block_size = BLOCK_BYTES // max(item_sizes) if len(ops) > 1 else 0
        if isinstance(self._function, np.ufunc):  # A ufunc has no temporaries.
            self._block_size = BLOCK_BYTES
        live_elements = result.size if result.size < MIN_PARALLEL_SIZE else self._block_size * arrays.threads.count
        # An op that casts or selects has up to two more temporaries.
        self.scratch_bytes = live_elements * (sum(item_sizes) + 2 * max(item_sizes)) if len(ops) > 1 else 0

    def __call__(self, operands: Sequence[Any]) -> Sequence[Tensor]:
        natives = self._unwrap(operands)
        for x in operands[: self._tensor_count] if self._can_overwrite else ():
            if x.is_donated:
                self._compute(natives, self._shape, x.data)
                return (x,)
        array = self._function(*natives) if self._is_small else self._compute(natives, self._shape, None)
        return (self._arrays.wrap(array),)

    def reduce(self, reduction: Reduction, split: Split, operands: Sequence[Any]) -> Sequence[Tensor]:
        """Reduce the result one slab at a time, so that it never exists as a whole."""
        natives = [np.broadcast_to(x, self._shape) if x.ndim else x for x in self._unwrap(operands)]

        def slab(slices: tuple[slice, ...]) -> Array:
            parts = [x[slices] if x.ndim else x for x in natives]
            return self._compute(parts, next(x.shape for x in parts if x.ndim), None)

        return reduction.reduce_slabs(split, slab)

    def _unwrap(self, operands: Sequence[Any]) -> list[Any]:
        count = self._tensor_count
        if not self._roundings:
            return list(map(_DATA, operands))
        return [*map(_DATA, operands[:count]), *map(call, self._roundings, operands[count:])]

    def _compute(self, natives: Sequence[Any], shape: Shape, out: Array | None) -> Array:
        """Compute the result in `out`, or in a pooled buffer with the planned layout if that is None."""
        if out is None:
            order = sorted(range(len(shape)), key=lambda dim: -self._strides[dim])
            out = self._arrays.empty(tuple([shape[dim] for dim in order]), self._dtype)
            out = out.transpose(sorted(range(len(shape)), key=order.__getitem__))
        if math.prod(shape) < MIN_PARALLEL_SIZE:
            self._function(*natives, out=out)
        else:
            self._arrays.map(self._function, natives, shape, self._dtype, out, self._block_size)
        return out


def _assign_registers(ops: Sequence[tuple[PointwiseOp, Sequence[int]]], first: int) -> tuple[list[_Step], list[int]]:
    """Assign each result a register, reusing one whose value is dead and has the same dtype and layout.

    Return the steps, and the item size of each register.
    """
    last_uses = {source: position for position, (_, sources) in enumerate(ops) for source in sources}
    registers, item_sizes, steps = list(range(first)), list[int](), []
    layouts: list[Hashable] = [None] * first
    free_registers = defaultdict[Hashable, list[int]](list)
    for position, ((function, _, result, _), sources) in enumerate(ops):
        for source in set(sources):
            # A 0-d result is a NumPy scalar, which cannot be overwritten.
            if source >= first and last_uses[source] == position and result.shape:
                free_registers[layouts[source]].append(registers[source])
        layouts.append((result.dtype, result.meta.strides))
        if free_registers[layouts[-1]]:
            registers.append(free_registers[layouts[-1]].pop())
        else:
            registers.append(first + len(item_sizes))
            item_sizes.append(result.dtype.itemsize)
        steps.append((function, items_getter([registers[source] for source in sources]), registers[-1]))
    return steps, item_sizes


def _evaluate(
    body: Sequence[_Step], last: _Step, unset: Sequence[None], *operands: Any, out: Array | None = None
) -> Any:
    registers = [*operands, *unset]
    for function, read, target in body:
        registers[target] = function(*read(registers), out=registers[target])
    function, read, target = last
    return function(*read(registers), out=registers[target] if out is None else out)
