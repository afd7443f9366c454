"""Runs one scan on the CPU: chooses a path by the layout, splits the work among the threads, and casts in blocks.

A tensor is seen as [outer, n, inner], and scanned along n. A tile is a box of the outer dims and a box of the inner
ones, and tiles are independent. With fewer tiles than threads, the lines are split into pieces as well: a first pass
finds the carry into each piece, and a second pass scans all the pieces at once.

Input that needs a cast or has awkward strides is "staged", which means that it is copied to a small buffer, one block
at a time.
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
from tensord_service.backends.cpu.arrays import unbroadcast
from tensord_service.backends.cpu.scan_kernels import Carry, ScanKernel, kernel_for
from tensord_service.backends.cpu.threads import Task, Threads
from tensord_service.dispatch.casting import Operands, needs_dynamic_casting
from tensord_service.kernels.scan_lines import Lines, cast_entries

# These sizes are in elements.
MIN_PARALLEL_SIZE = 1 << 18  # Below this, waking a thread costs more than it saves.
MIN_STREAMED_SIZE = 1 << 21  # From here on, the results would not stay in the cache anyway.
TASK_SIZE = 1 << 21  # Tasks are no larger, so that a thread that falls behind leaves work to the others.
BLOCK_SIZE = 1 << 16  # A staged block stays in the core's private cache.
MAX_TILE_WIDTH = 1 << 12  # So does a tile's carry.
MIN_TILE_WIDTH = 1 << 9  # Threads that share shorter rows than this contend for cache lines.
_SEED_ROWS = 16  # The rows from which `_total` takes its first guess at the extreme.


class _Tile(NamedTuple):
    outer: Box
    inner: Box


class Scan:
    """One call of a scan. `results` are allocated at once, and `run` fills them. `resets` has the shape of `x`."""

    def __init__(
        self, kernel: ScanKernel, x: Array, lines: Lines, dtype: DType, reverse: bool, pool: BufferPool,
        resets: Array | None = None, carry: Array | None = None,
    ) -> None:  # fmt: skip
        self._kernel, self._dtype, self._reverse = kernel, dtype, reverse
        self._scan = partial(kernel, reverse=reverse, stream=x.size >= MIN_STREAMED_SIZE)
        path, order, dim, folded = lines
        if path == "permuted":
            x = x.transpose(order)
            resets, carry = (None if array is None else array.transpose(order) for array in (resets, carry))

        result_dtypes = (dtype, *kernel.results[1:])
        self.results = [pool.take(x.size * each.itemsize).view(each).reshape(x.shape) for each in result_dtypes]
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
            with contextlib.suppress(ValueError):  # NumPy raises this for resets that only a copy could reshape.
                self._resets = None if resets is None else resets.reshape(folded, copy=False)
                self._x, self._dim, gathers = x.reshape(folded), 1, False

        needs_cast = needs_dynamic_casting(kernel, Operands((x.dtype,), result_dtypes))
        self._staged = needs_cast or gathers
        self._input_dtypes = _cast_chain(x.dtype, dtype, kernel.dtype) if needs_cast else [x.dtype]
        # The carry as [outer, inner]. It starts as the caller's, and each tile updates its part.
        self._carried: Carry | None = None
        self._stores = True

    def casts(self) -> list[dict[str, str]]:
        """Describe the casts that this scan makes, for the trace."""
        chain = itertools.pairwise([self._x.dtype, *self._input_dtypes])
        return cast_entries([*[("x", *step) for step in chain], ("out", self._kernel.dtype, self._dtype)])

    def run(self, threads: Threads) -> None:
        if not self._x.size:
            return

        inner = self._out[0].shape[2]
        if self._packed is not None:
            self._carried = scan_carry.unpack(self._packed, self._kernel, self._n, self._reverse)
            self._run_in_tiles(threads)
            scan_carry.advance(self._packed, self._carried, self._kernel, self._n)
        # PyTorch copies a 0-d tensor, whereas adding it to 0 would turn -0.0 into 0.0.
        elif not self.results[0].ndim and not self._kernel.has_indices:
            with np.errstate(all="ignore"):
                np.copyto(self._out[0], reduce(np.astype, self._input_dtypes, self._x), casting="unsafe")
        elif self._x.size < MIN_PARALLEL_SIZE and inner <= MAX_TILE_WIDTH and not self._staged:
            self._scan(self._x, self._out, self._kernel.new_carry(inner), 0, False, self._resets)
        else:
            self._run_in_tiles(threads)

    def final_carry(self, threads: Threads) -> Array:
        """Compute only the final carry of a scan that has one, and leave the other results unwritten."""
        self._stores = False
        self.run(threads)
        return self.results[-1]

    def _run_in_tiles(self, threads: Threads) -> None:
        size, (outer, n, inner) = self._x.size, self._out[0].shape
        count = threads.count if size >= MIN_PARALLEL_SIZE else 1
        strips = math.ceil(count / outer)
        width = min(inner, MAX_TILE_WIDTH, BLOCK_SIZE, max(math.ceil(inner / strips), MIN_TILE_WIDTH))
        task_size = BLOCK_SIZE if self._staged else min(TASK_SIZE, math.ceil(size / count))
        shape, dim = self._x.shape, self._dim
        outers, inners = boxes(shape[:dim], max(task_size // (n * width), 1)), boxes(shape[dim + 1 :], width)
        tiles = [_Tile(*pair) for pair in itertools.product(outers, inners)]

        pieces = min(count // len(tiles), n // 2) if self._kernel.can_split_lines else 1
        if pieces > 1 and all(tile.outer.size == 1 for tile in tiles):
            self._run_in_pieces(tiles, pieces, threads)
        elif count > 1:
            threads.run([partial(self._write, tile, range(n), self._initial_carry(tile)) for tile in tiles])
        else:
            for tile in tiles:
                self._write(tile, range(n), self._initial_carry(tile))

    def _run_in_pieces(self, tiles: list[_Tile], pieces: int, threads: Threads) -> None:
        # The last piece needs no total. The others are totalled in halves, so that the first pass uses every thread.
        edges = [self._n * i // (2 * pieces) for i in range(2 * pieces + 1)]
        direction = -1 if self._reverse else 1
        half_rows = [range(*pair) for pair in itertools.pairwise(edges)][::direction][:-2]
        piece_rows = [range(*pair) for pair in itertools.pairwise(edges[::2])][::direction]

        totals = [self._kernel.new_carry(len(half_rows), tile.inner.size) for tile in tiles]
        threads.run(
            partial(self._total, tile, rows, Carry(total.state[i], total.extreme_index[i]))
            for tile, total in zip(tiles, totals, strict=True)
            for i, rows in enumerate(half_rows)
        )
        tasks: list[Task] = []
        for tile, total in zip(tiles, totals, strict=True):
            initial = self._initial_carry(tile)
            restarts = np.array([self._restarts(tile, rows) for rows in half_rows])
            state, extreme_index, _ = self._running_carries(initial, total, restarts)
            tasks.append(partial(self._write, tile, piece_rows[0], initial))
            for i, rows in enumerate(piece_rows[1:]):
                tasks.append(partial(self._write, tile, rows, Carry(state[2 * i + 1], extreme_index[2 * i + 1])))
        threads.run(tasks)

    def _restarts(self, tile: _Tile, rows: range) -> Array:
        """Return for each column whether it has a reset among these rows."""
        if self._resets is None:
            return np.zeros(tile.inner.size, bool)
        resets = self._resets[(*tile.outer.slices, slice(rows.start, rows.stop), *tile.inner.slices)]
        has_reset = unbroadcast(resets).any(tuple(range(self._dim + 1)))
        return np.broadcast_to(has_reset, resets.shape[self._dim + 1 :]).reshape(-1)

    def _running_carries(self, initial: Carry | None, totals: Carry, restarts: Array) -> Carry:
        """Return the carry after each piece, by scanning the pieces' totals in the accumulator's dtype."""
        state, extreme_index, _ = totals
        if initial is not None:
            restarts[0] |= initial.extreme_index < 0
            state, extreme_index = np.vstack([initial.state, state]), np.vstack([initial.extreme_index, extreme_index])
            restarts = np.vstack([restarts[0], restarts])

        kernel = kernel_for(self._kernel.op, self._kernel.accumulator)
        results = [np.empty((1, *state.shape), result_dtype) for result_dtype in kernel.results]
        resets = restarts[None] if restarts.any() else None
        kernel(state[None], results, kernel.new_carry(state.shape[1]), resets=resets)
        extreme_index = np.take_along_axis(extreme_index, results[1][0], 0) if kernel.has_indices else extreme_index
        return Carry(results[0][0, -len(totals.extreme_index) :], extreme_index[-len(totals.extreme_index) :])

    def _initial_carry(self, tile: _Tile) -> Carry | None:
        """Return a copy of a tile's carry, since another thread may finish these lines before this one starts."""
        if self._carried is None:
            return None
        return Carry(*[part[tile.outer.flat, tile.inner.flat].flatten() for part in self._carried[:2]])

    def _new_carry(self, tile: _Tile) -> Carry:
        """Allocate an aligned carry. Every row writes it, so it must not share a cache line or split a vector."""
        bases = None if self._carried is None else self._carried.base
        base = None if bases is None else bases[tile.outer.flat, tile.inner.flat].ravel()
        size = tile.inner.size if base is None else base.size
        return Carry(aligned_empty(size, self._kernel.accumulator), aligned_empty(size, int64), base)

    def _total(self, tile: _Tile, rows: range, total: Carry) -> None:
        """Compute the carry of these rows alone, without storing any results."""
        carry, has_indices = self._new_carry(tile), self._kernel.has_indices
        if has_indices:
            # Each new extreme is slow, and a monotonic line has its best near its end, so scan the last rows first.
            # The full pass ends on these rows again, so ties and NaNs come out as they would without this one.
            last_rows = rows[:_SEED_ROWS] if self._reverse else rows[-_SEED_ROWS:]
            self._scan_rows(tile, last_rows, carry, resume=False, store=False)
        self._scan_rows(tile, rows, carry, resume=has_indices, store=False)
        total.state[:], total.extreme_index[:], _ = carry

    def _write(self, tile: _Tile, rows: range, earlier: Carry | None) -> None:
        """Scan these rows of a tile from the carry `earlier`, and save the carry if they end the lines."""
        carry = self._new_carry(tile)
        if earlier is not None:
            carry.state[:], carry.extreme_index[:], _ = earlier
        self._scan_rows(tile, rows, carry, resume=earlier is not None, store=self._stores)
        if self._carried is not None and (0 if self._reverse else self._n - 1) in rows:
            for part, final in zip(self._carried[:2], carry[:2], strict=True):
                part[tile.outer.flat, tile.inner.flat] = final.reshape(tile.outer.size, -1)

    def _scan_rows(self, tile: _Tile, rows: range, carry: Carry, *, resume: bool, store: bool) -> None:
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


def _cast_chain(source: DType, requested: DType, declared: DType) -> list[DType]:
    """Return the dtypes to cast the input through: it is rounded to the requested one, then widened for the kernel."""
    if np.can_cast(source, requested):
        return [declared]
    # PyTorch rounds twice too.
    chain = [float32, requested] if source == float64 and requested in HALVES else [requested]
    return chain if requested == declared else [*chain, declared]
