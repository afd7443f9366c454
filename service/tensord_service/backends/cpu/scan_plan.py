"""One scan on the CPU: choose a path by the layout, cut the work into tiles for the threads, and cast in blocks.

A tensor is seen as [outer, n, inner], and scanned along n. A tile is a box of the outer dims and a box of the inner
ones. Tiles are independent. With fewer tiles than threads, the lines are cut as well: a first pass finds the carry
into each piece, and a second scans the pieces at once.
"""

import itertools
import math
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tensord.spec.boxes import Box, boxes
from tensord.spec.buffers import BufferPool, aligned_empty
from tensord.spec.dtypes import HALVES, NAMES, Array, DType, float32, float64, int64
from tensord_service.backends.cpu.scan_kernels import Carry, ScanKernel, kernel_for
from tensord_service.backends.cpu.threads import Task, Threads
from tensord_service.dispatch.casting import Operands, needs_dynamic_casting
from tensord_service.shapes.meta import ShapeMeta
from tensord_service.shapes.traversal import memory_order

# All in elements.
PARALLEL_FROM = 1 << 18  # below this, waking a thread costs more than it saves
STREAM_FROM = 1 << 21  # from here on, the results would not stay in the cache anyway
TASK_SIZE = 1 << 21  # at most, so that a thread that falls behind leaves work to the others
BLOCK_SIZE = 1 << 16  # a staged block stays in the core's own cache
WIDEST = 1 << 12  # a tile's carry stays there too
NARROWEST = 1 << 9  # threads that share shorter rows than this get in each other's way
_PEEK = 16  # rows


class _Tile(NamedTuple):
    outer: Box
    inner: Box


class Scan:
    """`results` are allocated at once, and `run` writes every element of them."""

    def __init__(
        self, kernel: ScanKernel, x: Array, meta: ShapeMeta, dim: int, dtype: DType, reverse: bool, pool: BufferPool
    ) -> None:
        self._kernel, self._dtype, self._reverse = kernel, dtype, reverse
        self._scan = partial(kernel, reverse=reverse, stream=x.size >= STREAM_FROM)
        self.path, order = memory_order(meta)
        if self.path == "permuted":
            x, dim = x.transpose(order), order.index(dim)

        kinds = (dtype, *kernel.results[1:])
        self.results = [pool.take(x.size * kind.itemsize).view(kind).reshape(x.shape) for kind in kinds]
        self._n = x.shape[dim] if x.ndim else 1
        folded = (math.prod(x.shape[:dim]), self._n, math.prod(x.shape[dim + 1 :]))
        self._out = [result.reshape(folded) for result in self.results]
        self._x, self._dim = (x, dim) if self.path == "strided" else (x.reshape(folded), 1)
        if self.path == "permuted":
            self.results = [result.transpose(np.argsort(order)) for result in self.results]

        needs_cast = needs_dynamic_casting(kernel, Operands((x.dtype,), kinds))
        self._staged = needs_cast or self.path == "strided"
        self._input_dtypes = _cast_chain(x.dtype, dtype, kernel.dtype) if needs_cast else [x.dtype]

    def casts(self) -> list[dict[str, str]]:
        chain = itertools.pairwise([self._x.dtype, *self._input_dtypes])
        steps = [*[("x", *step) for step in chain], ("out", self._kernel.dtype, self._dtype)]
        return [{"operand": name, "from": NAMES[old], "to": NAMES[new]} for name, old, new in steps if old != new]

    def run(self, threads: Threads) -> None:
        size, (outer, n, inner) = self._x.size, self._out[0].shape
        if not size:
            return
        if not self.results[0].ndim and not self._kernel.indexed:  # PyTorch copies it, where 0 + -0.0 would be 0.0
            with np.errstate(all="ignore"):
                np.copyto(self._out[0], reduce(np.astype, self._input_dtypes, self._x), casting="unsafe")
            return
        count = threads.count if size >= PARALLEL_FROM else 1
        if count == 1 and inner <= WIDEST and not self._staged:
            carry = self._kernel.new_carry(inner)
            self._scan(self._x, self._out, carry)
            return

        strips = math.ceil(count / outer)
        width = min(inner, WIDEST, BLOCK_SIZE, max(math.ceil(inner / strips), NARROWEST))
        most = BLOCK_SIZE if self._staged else min(TASK_SIZE, math.ceil(size / count))
        shape, dim = self._x.shape, self._dim
        outers, inners = boxes(shape[:dim], max(most // (n * width), 1)), boxes(shape[dim + 1 :], width)
        tiles = [_Tile(*pair) for pair in itertools.product(outers, inners)]

        pieces = min(count // len(tiles), n // 2) if self._kernel.can_cut_lines else 1
        if pieces > 1 and all(tile.outer.size == 1 for tile in tiles):
            self._run_in_pieces(tiles, pieces, threads)
        elif count > 1:
            threads.run([partial(self._write, tile, range(n)) for tile in tiles])
        else:
            for tile in tiles:
                self._write(tile, range(n))

    def _run_in_pieces(self, tiles: list[_Tile], pieces: int, threads: Threads) -> None:
        # The last piece needs no total. The others are totalled in halves, so that the first pass uses every thread.
        edges = [self._n * i // (2 * pieces) for i in range(2 * pieces + 1)]
        direction = -1 if self._reverse else 1
        halves = [range(*pair) for pair in itertools.pairwise(edges)][::direction][:-2]
        wholes = [range(*pair) for pair in itertools.pairwise(edges[::2])][::direction]

        totals = [self._kernel.new_carry(len(halves), tile.inner.size) for tile in tiles]
        threads.run(
            partial(self._total, tile, rows, Carry(total.state[i], total.at[i]))
            for tile, total in zip(tiles, totals, strict=True)
            for i, rows in enumerate(halves)
        )
        tasks: list[Task] = []
        for tile, total in zip(tiles, totals, strict=True):
            state, at = self._running(total)
            tasks.append(partial(self._write, tile, wholes[0]))
            for i, rows in enumerate(wholes[1:]):
                tasks.append(partial(self._write, tile, rows, Carry(state[2 * i + 1], at[2 * i + 1])))
        threads.run(tasks)

    def _running(self, totals: Carry) -> Carry:
        """The carry after each of several pieces, from the total of each: a scan in the accumulator's dtype."""
        kernel = kernel_for(self._kernel.op, self._kernel.wide)
        results = [np.empty((1, *totals.state.shape), kind) for kind in kernel.results]
        carry = kernel.new_carry(totals.state.shape[1])
        kernel(totals.state[None], results, carry)
        return Carry(results[0][0], np.take_along_axis(totals.at, results[1][0], 0) if kernel.indexed else totals.at)

    def _own_carry(self, tile: _Tile) -> Carry:
        """Each row writes the carry. So it has cache lines of its own, and no vector of it straddles two pages."""
        return Carry(aligned_empty(tile.inner.size, self._kernel.wide), aligned_empty(tile.inner.size, int64))

    def _total(self, tile: _Tile, rows: range, total: Carry) -> None:
        carry, indexed = self._own_carry(tile), self._kernel.indexed
        if indexed:
            # Records are slow to pass, and a falling line has its best near its end, so start with that in hand.
            # The full walk ends on these rows again, which settles ties and NaNs as if this one had not been.
            self._walk(tile, rows[:_PEEK] if self._reverse else rows[-_PEEK:], carry, resume=False, store=False)
        self._walk(tile, rows, carry, resume=indexed, store=False)
        total.state[:], total.at[:] = carry

    def _write(self, tile: _Tile, rows: range, earlier: Carry | None = None) -> None:
        carry = self._own_carry(tile)
        if earlier is not None:
            carry.state[:], carry.at[:] = earlier
        self._walk(tile, rows, carry, resume=earlier is not None, store=True)

    def _walk(self, tile: _Tile, rows: range, carry: Carry, *, resume: bool, store: bool) -> None:
        height = max(BLOCK_SIZE // (tile.outer.size * tile.inner.size), 1) if self._staged else len(rows)
        for begin in rows[::height][:: -1 if self._reverse else 1]:
            span = slice(begin, min(begin + height, rows.stop))
            x = self._x[(*tile.outer.slices, span, *tile.inner.slices)]
            out = [result[tile.outer.flat, span, tile.inner.flat] for result in self._out] if store else None
            if self._staged:
                self._scan_staged(x, tile, out, carry, begin, resume)
            else:
                self._scan(x, out, carry, begin, resume)
            resume = True

    def _scan_staged(
        self, x: Array, tile: _Tile, out: list[Array] | None, carry: Carry, first: int, resume: bool
    ) -> None:
        """Gather and cast one block, scan it, and cast its values into place."""
        with np.errstate(all="ignore"):
            for dtype in self._input_dtypes:
                x = x.astype(dtype, order="C", copy=False)
            x = x.reshape(tile.outer.size, -1, tile.inner.size)
            if out is None or out[0].dtype == x.dtype:
                self._scan(x, out, carry, first, resume)
            else:
                values = np.empty_like(x)
                self._scan(x, [values, *out[1:]], carry, first, resume)
                np.copyto(out[0], values, casting="unsafe")


def _cast_chain(given: DType, asked: DType, declared: DType) -> list[DType]:
    """Rounding to the dtype that was asked for comes before widening for the kernel."""
    if np.can_cast(given, asked):
        return [declared]
    chain = [float32, asked] if given == float64 and asked in HALVES else [asked]  # PyTorch rounds twice too
    return chain if asked == declared else [*chain, declared]
