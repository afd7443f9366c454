"""One scan on the CPU: choose a path by the layout, cut the work into tiles for the threads, and cast in blocks.

A tensor is seen as [outer, n, inner], and scanned along n. A tile is a box of the outer dims and a box of the inner
ones. Tiles are independent. With fewer tiles than threads, the lines are cut as well: a first pass finds the carry
into each piece, and a second scans the pieces at once.
"""

import contextlib
import itertools
import math
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tensord.spec.boxes import Box, boxes
from tensord.spec.buffers import BufferPool, aligned_empty
from tensord.spec.dtypes import HALVES, Array, DType, float32, float64, int64
from tensord.spec.ops.scans import CARRY_SIZE
from tensord_service.backends.cpu import scan_carry
from tensord_service.backends.cpu.scan_kernels import Carry, ScanKernel, kernel_for
from tensord_service.backends.cpu.threads import Task, Threads
from tensord_service.dispatch.casting import Operands, needs_dynamic_casting
from tensord_service.kernels.scan_lines import Lines, cast_entries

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
    """`results` are allocated at once, and `run` writes every element of them. `resets` has the shape of `x`."""

    def __init__(
        self, kernel: ScanKernel, x: Array, lines: Lines, dtype: DType, reverse: bool, pool: BufferPool,
        resets: Array | None = None, carry: Array | None = None,
    ) -> None:  # fmt: skip
        self._kernel, self._dtype, self._reverse = kernel, dtype, reverse
        self._scan = partial(kernel, reverse=reverse, stream=x.size >= STREAM_FROM)
        path, order, dim, folded = lines
        if path == "permuted":
            x = x.transpose(order)
            resets, carry = (None if array is None else array.transpose(order) for array in (resets, carry))

        kinds = (dtype, *kernel.results[1:])
        self.results = [pool.take(x.size * kind.itemsize).view(kind).reshape(x.shape) for kind in kinds]
        self._n = folded[1]
        self._out = [result.reshape(folded) for result in self.results]
        self._packed: Array | None = None
        if carry is not None:
            self.results.append(pool.take(carry.nbytes).view(carry.dtype).reshape(carry.shape))
            self.results[-1][...] = carry
            self._packed = self.results[-1].reshape(folded[0], CARRY_SIZE, folded[2])
        if path == "permuted":
            self.results = [result.transpose(np.argsort(order)) for result in self.results]

        self._x, self._resets, self._dim, gathers = x, resets, dim, True
        if path != "strided":
            with contextlib.suppress(ValueError):  # from resets that only a copy could fold
                self._resets = None if resets is None else resets.reshape(folded, copy=False)
                self._x, self._dim, gathers = x.reshape(folded), 1, False

        needs_cast = needs_dynamic_casting(kernel, Operands((x.dtype,), kinds))
        self._staged = needs_cast or gathers
        self._input_dtypes = _cast_chain(x.dtype, dtype, kernel.dtype) if needs_cast else [x.dtype]
        self._carried: Carry | None = None  # as [outer, inner]: before the scan, and tile by tile after it
        self._stores = True

    def casts(self) -> list[dict[str, str]]:
        chain = itertools.pairwise([self._x.dtype, *self._input_dtypes])
        return cast_entries([*[("x", *step) for step in chain], ("out", self._kernel.dtype, self._dtype)])

    def run(self, threads: Threads) -> None:
        if not self._x.size:
            return
        if self._packed is not None:
            self._carried = scan_carry.unpack(self._packed, self._kernel, self._n, self._reverse)
            self._run_in_tiles(threads)
            scan_carry.advance(self._packed, self._carried, self._kernel, self._n)
        elif not self.results[0].ndim and not self._kernel.indexed:  # PyTorch copies it, where 0 + -0.0 would be 0.0
            with np.errstate(all="ignore"):
                np.copyto(self._out[0], reduce(np.astype, self._input_dtypes, self._x), casting="unsafe")
        elif self._x.size < PARALLEL_FROM and (inner := self._out[0].shape[2]) <= WIDEST and not self._staged:
            self._scan(self._x, self._out, self._kernel.new_carry(inner), 0, False, self._resets)
        else:
            self._run_in_tiles(threads)

    def final_carry(self, threads: Threads) -> Array:
        """In place of `run`, for a scan with a carry. It leaves the other results unwritten."""
        self._stores = False
        self.run(threads)
        return self.results[-1]

    def _run_in_tiles(self, threads: Threads) -> None:
        size, (outer, n, inner) = self._x.size, self._out[0].shape
        count = threads.count if size >= PARALLEL_FROM else 1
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
            threads.run([partial(self._write, tile, range(n), self._given(tile)) for tile in tiles])
        else:
            for tile in tiles:
                self._write(tile, range(n), self._given(tile))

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
            given = self._given(tile)
            state, at, _ = self._running(given, total, np.array([self._restarts(tile, rows) for rows in halves]))
            tasks.append(partial(self._write, tile, wholes[0], given))
            for i, rows in enumerate(wholes[1:]):
                tasks.append(partial(self._write, tile, rows, Carry(state[2 * i + 1], at[2 * i + 1])))
        threads.run(tasks)

    def _restarts(self, tile: _Tile, rows: range) -> Array:
        """For each column, whether it has a reset among these rows."""
        if self._resets is None:
            return np.zeros(tile.inner.size, bool)
        resets = self._resets[(*tile.outer.slices, slice(rows.start, rows.stop), *tile.inner.slices)]
        distinct = resets[tuple(slice(None if stride else 1) for stride in resets.strides)]
        found = distinct.any(tuple(range(self._dim + 1)))
        return np.broadcast_to(found, resets.shape[self._dim + 1 :]).reshape(-1)

    def _running(self, given: Carry | None, totals: Carry, restarts: Array) -> Carry:
        """The carry after each of several pieces, from the total of each: a scan in the accumulator's dtype."""
        state, at, _ = totals
        if given is not None:
            restarts[0] |= given.at < 0
            state, at, restarts = (
                np.vstack(pair) for pair in [(given.state, state), (given.at, at), (restarts[0], restarts)]
            )
        kernel = kernel_for(self._kernel.op, self._kernel.wide)
        results = [np.empty((1, *state.shape), kind) for kind in kernel.results]
        kernel(
            state[None], results, kernel.new_carry(state.shape[1]), resets=restarts[None] if restarts.any() else None
        )
        at = np.take_along_axis(at, results[1][0], 0) if kernel.indexed else at
        return Carry(results[0][0, -len(totals.at) :], at[-len(totals.at) :])

    def _given(self, tile: _Tile) -> Carry | None:
        """A copy, since another thread may end these lines before they are begun."""
        if self._carried is None:
            return None
        return Carry(*[part[tile.outer.flat, tile.inner.flat].flatten() for part in self._carried[:2]])

    def _own_carry(self, tile: _Tile) -> Carry:
        """Each row writes the carry. So it has cache lines of its own, and no vector of it straddles two pages."""
        bases = None if self._carried is None else self._carried.base
        base = None if bases is None else bases[tile.outer.flat, tile.inner.flat].ravel()
        size = tile.inner.size if base is None else base.size
        return Carry(aligned_empty(size, self._kernel.wide), aligned_empty(size, int64), base)

    def _total(self, tile: _Tile, rows: range, total: Carry) -> None:
        carry, indexed = self._own_carry(tile), self._kernel.indexed
        if indexed:
            # Records are slow to pass, and a falling line has its best near its end, so start with that in hand.
            # The full walk ends on these rows again, which settles ties and NaNs as if this one had not been.
            self._walk(tile, rows[:_PEEK] if self._reverse else rows[-_PEEK:], carry, resume=False, store=False)
        self._walk(tile, rows, carry, resume=indexed, store=False)
        total.state[:], total.at[:], _ = carry

    def _write(self, tile: _Tile, rows: range, earlier: Carry | None) -> None:
        carry = self._own_carry(tile)
        if earlier is not None:
            carry.state[:], carry.at[:], _ = earlier
        self._walk(tile, rows, carry, resume=earlier is not None, store=self._stores)
        if self._carried is not None and (0 if self._reverse else self._n - 1) in rows:
            for part, final in zip(self._carried[:2], carry[:2], strict=True):
                part[tile.outer.flat, tile.inner.flat] = final.reshape(tile.outer.size, -1)

    def _walk(self, tile: _Tile, rows: range, carry: Carry, *, resume: bool, store: bool) -> None:
        height = max(BLOCK_SIZE // (tile.outer.size * tile.inner.size), 1) if self._staged else len(rows)
        for begin in rows[::height][:: -1 if self._reverse else 1]:
            span = slice(begin, min(begin + height, rows.stop))
            box = (*tile.outer.slices, span, *tile.inner.slices)
            x, resets = self._x[box], None if self._resets is None else self._resets[box]
            out = [result[tile.outer.flat, span, tile.inner.flat] for result in self._out] if store else None
            if self._staged:
                self._scan_staged(x, tile, out, carry, begin, resume, resets)
            else:
                self._scan(x, out, carry, begin, resume, resets)
            resume = True

    def _scan_staged(
        self, x: Array, tile: _Tile, out: list[Array] | None, carry: Carry, first: int, resume: bool,
        resets: Array | None,
    ) -> None:  # fmt: skip
        """Gather and cast one block, scan it, and cast its values into place."""
        with np.errstate(all="ignore"):
            for dtype in self._input_dtypes:
                x = x.astype(dtype, order="C", copy=False)
            x = x.reshape(tile.outer.size, -1, tile.inner.size)
            resets = None if resets is None else resets.reshape(x.shape)
            if out is None or out[0].dtype == x.dtype:
                self._scan(x, out, carry, first, resume, resets)
            else:
                values = np.empty_like(x)
                self._scan(x, [values, *out[1:]], carry, first, resume, resets)
                np.copyto(out[0], values, casting="unsafe")


def _cast_chain(given: DType, asked: DType, declared: DType) -> list[DType]:
    """Rounding to the dtype that was asked for comes before widening for the kernel."""
    if np.can_cast(given, asked):
        return [declared]
    chain = [float32, asked] if given == float64 and asked in HALVES else [asked]  # PyTorch rounds twice too
    return chain if asked == declared else [*chain, declared]
