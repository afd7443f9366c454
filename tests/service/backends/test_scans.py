"""The scans against PyTorch, on every device. `emulated` is the CUDA backend with its kernels run on the CPU."""

import itertools
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord_service.backends.cpu import scan_plan
from tests.support.arrays import (
    ALL,
    BFLOAT16,
    COMPLEX,
    FLOATING,
    RECORDS,
    WHOLE,
    assert_right,
    assert_right_in_any_order,
)
from tests.support.devices import DEVICES, on_devices, supports
from tests.support.sampling import is_exhaustive, some
from tests.support.scans import LAYOUTS, check, dtypes_of, each_device, each_dtype, sample, scanning
from tests.support.services import ROOT


@pytest.mark.sampled(2, xla=0, cluster=0, torch=1, strict=1)
@each_device
@pytest.mark.parametrize("op", RECORDS)
def test_any_layout_agrees_with_pytorch(device, op):
    sizes = st.sampled_from([0, 1, 2, 3, 5, 9, 31, 33, 70, 257, 2049, 9001])
    shapes = st.lists(sizes, max_size=4).filter(lambda shape: math.prod(filter(None, shape)) <= 60_000).map(tuple)

    @settings(max_examples=60 if is_exhaustive(device) else 8)
    @given(st.data(), shapes, st.sampled_from(dtypes_of(op, device)), st.sampled_from(LAYOUTS), st.integers(0, 2**32))
    def agrees(data, shape, dtype, layout, seed):
        rank = max(len(shape), 1)
        dim, cores, reverse = data.draw(st.tuples(st.integers(-rank, rank - 1), st.integers(1, 9), st.booleans()))
        check(device, op, sample(op, shape, dim, dtype, layout, seed), cores, dim=dim, reverse=reverse)

    agrees()


@pytest.mark.sampled(5, xla=1, cluster=1, torch=3, strict=3)
@each_device
@each_dtype
def test_every_dtype_in_one_pass_and_in_two(device, op, dtype):
    if not supports(device, dtype):
        with pytest.raises(TypeError, match=f"the device {device} has no {dtype}"):
            check(device, op, np.ones(2, dtype), dim=0)
        return

    layouts = [((), 0), ((0, 3), 0), ((3, 0), 0), ((40, 37), 1), ((9001,), 0)]
    cases = list(itertools.product(layouts, [False, True]))
    if device in ("xla", "cluster"):
        cases = cases[::3]  # there, each costs a compilation or a graph of tasks
    for seed, ((shape, dim), reverse) in enumerate(cases):
        check(device, op, sample(op, shape, dim, dtype, seed=seed), dim=dim, reverse=reverse)


@pytest.mark.sampled(xla=0, cluster=0, torch=0, strict=0)
@each_device
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_along_every_dim(device, layout):
    for seed, (dim, reverse) in enumerate(itertools.product(range(3), [False, True])):
        check(device, "cummin", sample("cummin", (3, 700, 17), dim, layout=layout, seed=seed), dim=dim, reverse=reverse)


@pytest.mark.sampled(2, xla=0, cluster=0, torch=1, strict=1)
@each_device
@pytest.mark.parametrize("op", RECORDS)
def test_dtype_casts_before_the_scan(device, op, monkeypatch):
    monkeypatch.setattr(scan_plan, "BLOCK_SIZE", 32)
    rng = np.random.default_rng(0)
    targets = {"cummin": WHOLE + FLOATING, "cummax": WHOLE + FLOATING, "logcumsumexp": FLOATING + COMPLEX}
    pairs = [(a, b) for a, b in itertools.product(ALL, targets.get(op, ALL[1:])) if a not in COMPLEX or b in COMPLEX]
    pairs = [pair for pair in pairs if supports(device, *pair)]
    # The CPU casts before its kernel runs, so there a pair of dtypes costs no compilation.
    for source, target in some(pairs, 5, in_full_pass=None if device in ("cpu", "cuda") else 20):
        high = 3000 if source in WHOLE and op != "cumprod" else 3  # a float must fit every integer dtype
        x = rng.uniform(0, high, (2, 50)).astype(np.int64 if source in WHOLE else np.float32).astype(source)
        check(device, op, x, dim=1, dtype=target)


@each_device
def test_subnormal_numbers_keep_their_order(device):
    check(device, "cummin", np.array([3, 1, 2, 0, 1], np.uint32).view(np.float32), dim=0)


@each_device
def test_a_zero_holds_a_product_at_zero_however_large_the_rest(device):
    x = np.full(20_000, 1e30)
    x[1] = 0
    with scanning(device) as scan:
        assert scan("cumprod", x, dim=0).outputs["out"].tolist() == [1e30] + [0] * 19_999


@pytest.mark.sampled(xla=0, cluster=0, torch=0, strict=0)
@each_device
@pytest.mark.parametrize("op", ["cumsum", "cumprod", "logcumsumexp"])
def test_floating_results_are_the_same_on_every_run(device, op):
    x = np.random.default_rng(0).uniform(0.999, 1.001, 3_000_000 if device == "cuda" else 20_000)
    with scanning(device) as scan:
        assert len({scan(op, x, dim=0).outputs["out"].tobytes() for _ in range(3)}) == 1


@pytest.mark.sampled(xla=2, cluster=0, torch=2)
@on_devices(*DEVICES, "emulated", without=["strict"])
@pytest.mark.parametrize("op", ["cummin", "cummax"])
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_every_half_precision_value_is_ordered_as_pytorch_does(device, op, dtype):
    every = np.arange(1 << 16, dtype=np.uint16)
    pairs = np.stack([every, np.roll(every, 1), np.random.default_rng(0).permutation(every), every ^ 0x8000])
    check(device, op, pairs.view(dtype), dim=0)


@each_device
def test_logcumsumexp_keeps_what_a_plain_logarithm_would_lose(device):
    with scanning(device) as scan:
        for dtype in (np.float64, np.complex128):
            out = scan("logcumsumexp", np.array([[0, -50], [1000, 1000]], dtype), dim=1).outputs["out"]
            np.testing.assert_allclose(out[:, 1], [math.exp(-50), 1000 + math.log(2)], rtol=1e-14)


@pytest.mark.sampled(xla=0, cluster=0)
@each_device
def test_complex_logcumsumexp_at_infinities_and_nan(device):
    inf, nan = math.inf, math.nan
    x = np.array([[-inf, -inf, 1 + 1j], [1, inf, inf], [1, complex(0, nan), 2]], np.complex128)
    check(device, "logcumsumexp", x, dim=1)


@on_devices(*DEVICES, "emulated", without=["strict"])
@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16])
def test_a_double_is_rounded_to_half_precision_as_pytorch_does(device, dtype):
    x = np.array([[1 + 2.0**-11 + 2.0**-40], [1 + 2.0**-8 + 2.0**-40]])  # each just above a tie, but on it in float32
    for op in ("cummin", "cumsum"):
        check(device, op, x, dim=1, dtype=dtype)


@each_device
def test_the_highest_rank(device):
    check(device, "cummin", sample("cummin", (2, 3, 4), 1)[:, ::-1].reshape(2, *[1] * 61, 3, 4), dim=-2)


@on_devices("cpu", "cuda", "emulated")
@pytest.mark.parametrize(("layout", "path"), [("contiguous",) * 2, ("permuted",) * 2, ("sliced", "strided")])
def test_the_flags_choose_the_path(device, layout, path):
    x = np.zeros((4, 5, 6), np.float32)
    x = {"contiguous": x, "permuted": x.transpose(2, 0, 1), "sliced": x[:, ::2]}[layout]
    with scanning(device) as scan:
        [entry] = scan("cummin", x, ["trace"], dim=1).reports["trace"]
    assert entry["path"] == path
    assert entry["inputs"]["x"]["is_contiguous"] == (path == "contiguous")
    assert entry["inputs"]["x"]["is_non_overlapping_and_dense"] == (path != "strided")


@pytest.mark.sampled(xla=0, cluster=0, torch=0, strict=0)
@each_device
def test_many_threads_share_one_backend(device):
    shapes = [((9001,), 0), ((9, 5), 1)] if device == "emulated" else [((300_000,), 0), ((600, 700), 0), ((9, 5), 1)]
    cases = [(op, shape, dim) for op in RECORDS for shape, dim in shapes]

    def one(seed):
        op, shape, dim = cases[seed % len(cases)]
        x = sample(op, shape, dim, seed=seed)
        results = scan(op, x, dim=dim).outputs.values()
        (assert_right if device == "cpu" else assert_right_in_any_order)(op, results, x, dim=dim)

    with scanning(device) as scan, ThreadPoolExecutor(12) as callers:
        list(callers.map(one, range(90)))


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_offsets_do_not_stop_at_32_bits(device, dim):
    x = np.zeros((2**16 + 1, 2**16), np.uint8)
    x[-1, -3] = x[0, -3] = 7
    with scanning(device) as scan:
        out = scan("cumsum", x.reshape(-1) if dim is None else x, dim=dim or 0, dtype=x.dtype).outputs["out"]
    expected = {0: [[0, 7, 0, 0], [0, 14, 0, 0]], 1: [[0, 0, 0, 0], [0, 7, 7, 7]], None: [[7] * 4, [7, 14, 14, 14]]}
    assert out.reshape(x.shape)[-2:, -4:].tolist() == expected[dim]


@pytest.mark.full
def test_the_kernels_and_their_tests_need_no_web_package():
    code = "import sys, tests.conftest, tests.support.scans, benchmarks.cuda; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    loaded = set(done.stdout.split())
    assert "tensord_service.backends.cuda.scans" in loaded
    assert not {"fastapi", "starlette", "pydantic", "uvicorn", "httpx", "httptools", "numba", "cupy"} & loaded
