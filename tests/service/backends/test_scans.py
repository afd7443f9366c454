"""The scans against PyTorch, through the dispatcher, with no web package."""

import itertools
import math
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensord.spec.buffers import BufferPool
from tensord.spec.ops import OPS
from tensord.spec.program import Program, Step
from tensord_service.backends.cpu import scan_plan
from tensord_service.backends.cpu.intrinsics import LANES
from tensord_service.backends.cpu.scan_kernels import kernel_for
from tensord_service.backends.cpu.scan_loops import ALIGN_FROM, NARROW_ROWS
from tensord_service.runtime.runner import Runner
from tests.op_records import ALL, BFLOAT16, COMPLEX, FLOATING, RECORDS, WHOLE, assert_right

LAYOUTS = ["contiguous", "permuted", "sliced", "flipped", "broadcast"]


class GuardedPool(BufferPool):
    """Buffers full of rubbish, between guards. The kernels check no bounds, so a stray write shows here."""

    def __init__(self):
        super().__init__(0)
        self.lent = []

    def take(self, size):
        whole = np.full(size + 1024, 0xA5, np.uint8)
        begin = 448 + -whole.ctypes.data % 64
        self.lent.append((whole[:begin], whole[begin + size :]))
        return whole[begin : begin + size]

    def assert_guards_hold(self):
        assert all((guard == 0xA5).all() for pair in self.lent for guard in pair)


def run(runner, op, x, modes=(), **arguments):
    found = OPS[op]
    step = Step(found, found.complete({"x": "x", **arguments}), found.outputs)
    return runner.run(Program({"x": x}, [step], found.outputs, modes=modes))


def check(op, x, threads=2, **arguments):
    pool, before = GuardedPool(), x.tobytes()
    with closing(Runner(pool, threads)) as runner:
        results = run(runner, op, x, **arguments).outputs.values()
    pool.assert_guards_hold()
    assert x.tobytes() == before
    assert_right(op, results, x, **arguments)


def laid_out(rng, x, layout):
    if layout == "contiguous" or not x.ndim:
        return x
    if layout == "permuted":
        order = rng.permutation(x.ndim)
        return x.transpose(order).copy().transpose(np.argsort(order))
    if layout == "flipped":
        dim = rng.integers(x.ndim)
        return np.flip(np.flip(x, dim).copy(), dim)
    if layout == "broadcast":
        return np.broadcast_to(x[tuple(slice(1 if rng.random() < 0.5 else None) for _ in x.shape)], x.shape)
    steps = rng.integers(1, 3, x.ndim)
    spacious = np.zeros([size * step + 1 for size, step in zip(x.shape, steps, strict=True)], x.dtype)
    view = spacious[tuple(slice(1, None, step) for step in steps)]
    view[...] = x
    return view


def sample(op, shape, dim, dtype="float32", layout="contiguous", seed=0):
    rng = np.random.default_rng(seed)
    return laid_out(rng, RECORDS[op].sample(rng, shape, np.dtype(dtype), dim), layout)


def around(*thresholds):
    return [threshold + offset for threshold in thresholds for offset in (-1, 0, 1)]


SIZES = st.sampled_from([0, 1, 2, 3, 5, 7, 40, *around(LANES, 2 * LANES, NARROW_ROWS, ALIGN_FROM), 700])
SHAPES = st.lists(SIZES, max_size=5).filter(lambda shape: math.prod(filter(None, shape)) <= 30_000).map(tuple)
TINY_THRESHOLDS = st.fixed_dictionaries(
    {
        "PARALLEL_FROM": st.sampled_from([1, 1, 1, 1 << 18]),
        "STREAM_FROM": st.sampled_from([1, 1 << 21]),
        "TASK_SIZE": st.sampled_from([64, 1000, 1 << 21]),
        "BLOCK_SIZE": st.sampled_from([50, 1000, 1 << 16]),
        "WIDEST": st.sampled_from([7, 300, 1 << 12]),
        "NARROWEST": st.sampled_from([1, 20, 1 << 9]),
    }
)


@pytest.mark.parametrize("op", RECORDS)
@given(data=st.data(), shape=SHAPES, thresholds=TINY_THRESHOLDS, seed=st.integers(0, 2**32))
def test_any_scan_agrees_with_pytorch_whatever_the_thresholds(op, data, shape, thresholds, seed):
    rank = max(len(shape), 1)
    dim, dtype = data.draw(st.integers(-rank, rank - 1)), data.draw(st.sampled_from(RECORDS[op].dtypes))
    x = sample(op, shape, dim, dtype, data.draw(st.sampled_from(LAYOUTS)), seed)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in thresholds.items():
            patch.setattr(scan_plan, name, value)
        check(op, x, data.draw(st.integers(1, 7)), dim=dim, reverse=data.draw(st.booleans()))


@pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op in RECORDS for dtype in RECORDS[op].dtypes], ids=str)
def test_every_dtype_in_both_loops_and_directions(op, dtype, monkeypatch):
    monkeypatch.setattr(scan_plan, "PARALLEL_FROM", 1)
    monkeypatch.setattr(scan_plan, "STREAM_FROM", 1)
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
        check(op, sample(op, shape, dim, dtype, seed=seed), 3, dim=dim, reverse=reverse)


_REAL_THRESHOLDS = [
    *[((n,), 0) for n in around(scan_plan.BLOCK_SIZE, scan_plan.PARALLEL_FROM, scan_plan.STREAM_FROM)],
    *[((70, n), 0) for n in around(scan_plan.WIDEST)],
    *[((600, n), 0) for n in around(scan_plan.NARROWEST)],
    *[((n, 1024), 1) for n in around(2 * scan_plan.TASK_SIZE // 1024)],
    *[((8300, n), dim) for n in around(ALIGN_FROM) for dim in (0, 1)],
]


@pytest.mark.parametrize(("shape", "dim"), _REAL_THRESHOLDS, ids=str)
def test_both_sides_of_the_real_thresholds(shape, dim):
    cases = [("cummin", "float32", "contiguous"), ("cummax", "int16", "sliced"), ("cumsum", "int8", "permuted")]
    for seed, (op, dtype, layout) in enumerate(cases, sum(shape)):
        check(op, sample(op, shape, dim, dtype, layout, seed), dim=dim, reverse=bool(seed % 2))


@pytest.mark.parametrize("op", RECORDS)
def test_dtype_casts_before_the_scan(op, monkeypatch):
    monkeypatch.setattr(scan_plan, "BLOCK_SIZE", 32)
    rng = np.random.default_rng(0)
    targets = {"cummin": WHOLE + FLOATING, "cummax": WHOLE + FLOATING, "logcumsumexp": FLOATING + COMPLEX}
    for source, target in itertools.product(ALL, targets.get(op, ALL[1:])):
        if source not in COMPLEX or target in COMPLEX:
            high = 3000 if source in WHOLE and op != "cumprod" else 3  # a float must fit every integer dtype
            x = rng.uniform(0, high, (2, 50)).astype(np.int64 if source in WHOLE else np.float32).astype(source)
            check(op, x, dim=1, dtype=target)


@pytest.mark.parametrize("op", ["cummin", "cummax"])
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_every_half_precision_value_is_ordered_as_pytorch_does(op, dtype):
    every = np.arange(1 << 16, dtype=np.uint16)
    pairs = np.stack([every, np.roll(every, 1), np.random.default_rng(0).permutation(every), every ^ 0x8000])
    check(op, pairs.view(dtype), dim=0)


@pytest.mark.parametrize("op", ["cumsum", "cumprod"])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_floating_sums_and_products_have_pytorchs_bits_on_any_number_of_cores(op, threads):
    x = np.random.default_rng(0).uniform(0.999, 1.001, 600_000)
    with closing(Runner(BufferPool(0), threads)) as runner:
        out = run(runner, op, x, dim=0).outputs["out"]
    assert out.tobytes() == getattr(torch, op)(torch.from_numpy(x), 0).numpy().tobytes()


def test_logcumsumexp_keeps_what_a_plain_logarithm_would_lose():
    with closing(Runner(BufferPool(0))) as runner:
        for dtype in (np.float64, np.complex128):
            out = run(runner, "logcumsumexp", np.array([[0, -50], [1000, 1000]], dtype), dim=1).outputs["out"]
            np.testing.assert_allclose(out[:, 1], [math.exp(-50), 1000 + math.log(2)], rtol=1e-14)


def test_complex_logcumsumexp_at_infinities_and_nan():
    inf, nan = math.inf, math.nan
    x = np.array([[-inf, -inf, 1 + 1j], [1, inf, inf], [1, complex(0, nan), 2]], np.complex128)
    check("logcumsumexp", x, dim=1)


def test_complex_logcumsumexp_takes_pytorchs_branch_where_real_parts_tie():
    check("logcumsumexp", 1j * np.random.default_rng(0).uniform(-9, 9, (200, 2)), dim=1)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16])
def test_a_double_is_rounded_to_half_precision_as_pytorch_does(dtype):
    x = np.array([[1 + 2.0**-11 + 2.0**-40], [1 + 2.0**-8 + 2.0**-40]])  # each just above a tie, but on it in float32
    for op in ("cummin", "cumsum"):
        check(op, x, dim=1, dtype=dtype)


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_a_sum_of_negative_zeros_has_pytorchs_sign(shape):
    check("cumsum", np.full(shape, -0.0), dim=0)


def test_the_highest_rank():
    check("cummin", sample("cummin", (2, 3, 4), 1)[:, ::-1].reshape(2, *[1] * 61, 3, 4), dim=-2)


def test_many_threads_share_one_backend():
    cases = [(op, shape, dim) for op in RECORDS for shape, dim in [((300_000,), 0), ((600, 700), 0), ((9, 5), 1)]]

    def one(seed):
        op, shape, dim = cases[seed % len(cases)]
        x = sample(op, shape, dim, seed=seed)
        assert_right(op, run(runner, op, x, dim=dim).outputs.values(), x, dim=dim)

    with closing(Runner(BufferPool(16 << 20), 3)) as runner, ThreadPoolExecutor(12) as callers:
        list(callers.map(one, range(90)))


@pytest.mark.parametrize(("layout", "path"), [("contiguous",) * 2, ("permuted",) * 2, ("sliced", "strided")])
def test_the_flags_choose_the_path(layout, path):
    x = np.zeros((4, 5, 6), np.float32)
    x = {"contiguous": x, "permuted": x.transpose(2, 0, 1), "sliced": x[:, ::2]}[layout]
    with closing(Runner(BufferPool(0))) as runner:
        [entry] = run(runner, "cummin", x, ["trace"], dim=1).reports["trace"]
    assert entry["path"] == path
    assert entry["inputs"]["x"]["is_contiguous"] == (path == "contiguous")
    assert entry["inputs"]["x"]["is_non_overlapping_and_dense"] == (path != "strided")


@pytest.mark.parametrize(("shape", "dim"), [((1 << 22,), 0), ((2, 1 << 21), 0), ((1 << 21, 2), 1)])
def test_a_cast_makes_no_full_size_temporary(shape, dim):
    x = np.ones(shape, np.int8)
    with closing(Runner(BufferPool(0), 2)) as runner:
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


def test_the_kernels_need_no_web_package():
    code = "import sys, tensord_service.runtime.runner; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "numpy" in loaded
    assert not {"fastapi", "starlette", "pydantic", "uvicorn", "httpx", "httptools", "numba"} & set(loaded)


@pytest.mark.parametrize("shape", [(70,), (70, 3), (70, 20)])
def test_indices_do_not_stop_at_32_bits(shape):
    kernel, first = kernel_for("cummin", np.dtype("float32")), 2**32 - 30
    x = sample("cummin", shape, 0, seed=1).reshape(1, 70, -1)
    results = [np.empty_like(x), np.empty(x.shape, np.int64)]
    kernel(x, results, kernel.new_carry(x.shape[2]), first)
    assert_right("cummin", [results[0], results[1] - first], x, dim=1)


@pytest.mark.full
@pytest.mark.parametrize("dim", [0, 1])
def test_offsets_do_not_stop_at_32_bits(dim):
    x = np.zeros((2**16 + 1, 2**16), np.uint8)
    x[-1, -3] = x[0, -3] = 7
    with closing(Runner(BufferPool(0))) as runner:
        out = run(runner, "cumsum", x, dim=dim, dtype=x.dtype).outputs["out"]
    assert out[-1, -4:].tolist() == [[0, 14, 0, 0], [0, 7, 7, 7]][dim]
    assert out[-2, -4:].tolist() == [[0, 7, 0, 0], [0, 0, 0, 0]][dim]
