"""What is particular to the CPU: its thresholds, its order of summing, and its casts in blocks."""

import itertools
import math
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensord.spec.buffers import BufferPool
from tensord_service.backends.cpu import scan_plan
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.cpu.intrinsics import LANES
from tensord_service.backends.cpu.scan_kernels import kernel_for
from tensord_service.backends.cpu.scan_loops import MIN_ALIGNED_LENGTH, NARROW_ROWS
from tensord_service.engine.runner import Runner
from tests.support.arrays import RECORDS, assert_right
from tests.support.scans import LAYOUTS, around, check, dtypes_of, each_dtype, run, sample

SIZES = st.sampled_from([0, 1, 2, 3, 5, 7, 40, *around(LANES, 2 * LANES, NARROW_ROWS, MIN_ALIGNED_LENGTH), 700])
SHAPES = st.lists(SIZES, max_size=5).filter(lambda shape: math.prod(filter(None, shape)) <= 30_000).map(tuple)
TINY_THRESHOLDS = st.fixed_dictionaries(
    {
        "MIN_PARALLEL_SIZE": st.sampled_from([1, 1, 1, 1 << 18]),
        "MIN_STREAMED_SIZE": st.sampled_from([1, 1 << 21]),
        "TASK_SIZE": st.sampled_from([64, 1000, 1 << 21]),
        "BLOCK_SIZE": st.sampled_from([50, 1000, 1 << 16]),
        "MAX_TILE_WIDTH": st.sampled_from([7, 300, 1 << 12]),
        "MIN_TILE_WIDTH": st.sampled_from([1, 20, 1 << 9]),
    }
)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("op", RECORDS)
@given(data=st.data(), shape=SHAPES, thresholds=TINY_THRESHOLDS, seed=st.integers(0, 2**32))
def test_any_scan_agrees_with_pytorch_whatever_the_thresholds(op, data, shape, thresholds, seed):
    rank = max(len(shape), 1)
    dim, dtype = data.draw(st.integers(-rank, rank - 1)), data.draw(st.sampled_from(dtypes_of(op)))
    x = sample(op, shape, dim, dtype, data.draw(st.sampled_from(LAYOUTS)), seed)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in thresholds.items():
            patch.setattr(scan_plan, name, value)
        check("cpu", op, x, data.draw(st.integers(1, 7)), dim=dim, reverse=data.draw(st.booleans()))


@pytest.mark.sampled(2)
@each_dtype
def test_every_dtype_in_both_loops_and_directions(op, dtype, monkeypatch):
    monkeypatch.setattr(scan_plan, "MIN_PARALLEL_SIZE", 1)
    monkeypatch.setattr(scan_plan, "MIN_STREAMED_SIZE", 1)
    layouts = [
        ((), 0),
        ((0, 3), 0),
        ((3, 0), 0),
        ((601,), 0),
        ((9, 35), 1),
        ((300, 3), 0),
        ((2, 9, 291), 1),
        ((40, 32), 0),
    ]
    for seed, ((shape, dim), reverse, _) in enumerate(itertools.product(layouts, [False, True], range(3))):
        check("cpu", op, sample(op, shape, dim, dtype, seed=seed), 3, dim=dim, reverse=reverse)


_REAL_THRESHOLDS = [
    *[((n,), 0) for n in around(scan_plan.BLOCK_SIZE, scan_plan.MIN_PARALLEL_SIZE, scan_plan.MIN_STREAMED_SIZE)],
    *[((70, n), 0) for n in around(scan_plan.MAX_TILE_WIDTH)],
    *[((600, n), 0) for n in around(scan_plan.MIN_TILE_WIDTH)],
    *[((n, 1024), 1) for n in around(2 * scan_plan.TASK_SIZE // 1024)],
    *[((8300, n), dim) for n in around(MIN_ALIGNED_LENGTH) for dim in (0, 1)],
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("shape", "dim"), _REAL_THRESHOLDS, ids=str)
def test_both_sides_of_the_real_thresholds(shape, dim):
    cases = [("cummin", "float32", "contiguous"), ("cummax", "int16", "sliced"), ("cumsum", "int8", "permuted")]
    for seed, (op, dtype, layout) in enumerate(cases, sum(shape)):
        check("cpu", op, sample(op, shape, dim, dtype, layout, seed), 2, dim=dim, reverse=bool(seed % 2))


@pytest.mark.parametrize("op", ["cumsum", "cumprod"])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_floating_sums_and_products_have_pytorchs_bits_on_any_number_of_cores(op, threads):
    x = np.random.default_rng(0).uniform(0.999, 1.001, 600_000)
    with closing(Runner([CpuBackend(BufferPool(0), threads)])) as runner:
        out = run(runner, op, x, dim=0).outputs["out"]
    assert out.tobytes() == getattr(torch, op)(torch.from_numpy(x), 0).numpy().tobytes()


def test_complex_logcumsumexp_takes_pytorchs_branch_where_real_parts_tie():
    check("cpu", "logcumsumexp", 1j * np.random.default_rng(0).uniform(-9, 9, (200, 2)), dim=1)


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_a_sum_of_negative_zeros_has_pytorchs_sign(shape):
    check("cpu", "cumsum", np.full(shape, -0.0), dim=0)


@pytest.mark.parametrize(("shape", "dim"), [((1 << 22,), 0), ((2, 1 << 21), 0), ((1 << 21, 2), 1)])
def test_a_cast_makes_no_full_size_temporary(shape, dim):
    x = np.ones(shape, np.int8)
    with closing(Runner([CpuBackend(BufferPool(0), 2)])) as runner:
        run(runner, "cumsum", x, dim=dim, dtype=np.dtype("int16"))
        tracemalloc.start()
        out = run(runner, "cumsum", x, dim=dim, dtype=np.dtype("int16")).outputs["out"]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak - out.nbytes < x.size  # the kernel's dtype would take eight times that


def test_a_kernel_refuses_operands_that_still_need_a_cast():
    kernel = kernel_for("cumsum", np.dtype("int64"))
    wide, narrow = np.zeros((1, 4, 1), np.int64), np.zeros((1, 4, 1), np.int32)
    for x, out in [(narrow, wide), (wide, narrow)]:
        with pytest.raises(AssertionError, match="cast first"):
            kernel(x, [out], kernel.new_carry(1))


@pytest.mark.parametrize("shape", [(70,), (70, 3), (70, 20)])
def test_indices_do_not_stop_at_32_bits(shape):
    kernel, first = kernel_for("cummin", np.dtype("float32")), 2**32 - 30
    x = sample("cummin", shape, 0, seed=1).reshape(1, 70, -1)
    results = [np.empty_like(x), np.empty(x.shape, np.int64)]
    kernel(x, results, kernel.new_carry(x.shape[2]), first)
    assert_right("cummin", [results[0], results[1] - first], x, dim=1)
