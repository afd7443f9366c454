"""Segmented and resumed scans on every device, against PyTorch's scan of each segment by itself."""

import itertools
import math
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensord as td
from tensord_service.backends.cpu import scan_plan
from tests.service.backends.cuda.emulator import EmulatedDriver
from tests.support.arrays import BFLOAT16, RECORDS, assert_right, assert_right_in_any_order
from tests.support.devices import DEVICES, PLUG_INS, on_devices, skip_unless_supported, supports
from tests.support.sampling import is_exhaustive, repeats_another_dtype
from tests.support.scans import LAYOUTS, each_device, laid_out, sample, scanning


@contextmanager
def scans_on(device, cores=3):
    with scanning(device, cores) as run:
        yield lambda op, x, **arguments: list(run(op, x, **arguments).outputs.values())


def assert_segments_right(device, op, results, x, dim, reset=None, reverse=False, **arguments):
    def in_a_row(array):
        return np.moveaxis(np.atleast_1d(np.broadcast_to(array, x.shape)), dim, -1).reshape(-1)

    assert all(result.shape == x.shape for result in results)
    if not x.size:
        return
    n = x.shape[dim] if x.ndim else 1
    is_start = in_a_row(False if reset is None else reset)
    is_start = (np.roll(is_start, 1) if reverse else is_start) | (np.arange(x.size) % n == 0)
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=x.size)
    elements, values, *indices = map(in_a_row, (x, *results))
    for length in np.unique(lengths):  # the segments of one length are the rows of one table
        first = starts[lengths == length, None]
        at = first + np.arange(length)
        got = [values[at], *[found[at] - first % n for found in indices]]
        compare = assert_right if device == "cpu" else assert_right_in_any_order
        compare(op, got, elements[at], dim=1, reverse=reverse, **arguments)


def in_chunks(scan, op, x, dim, cuts, reset=None, reverse=False, relay=lambda carry: carry, **arguments):
    """The results of a resumed scan, put together as one scan of the whole would give them."""
    chunks, carry = [], True
    for begin, end in list(itertools.pairwise([0, *cuts, x.shape[dim]]))[:: -1 if reverse else 1]:
        span = (*[slice(None)] * (dim % x.ndim), slice(begin, end))
        resets = {} if reset is None else {"reset": np.broadcast_to(reset, x.shape)[span]}
        values, *indices, carry = scan(op, x[span], dim=dim, reverse=reverse, carry=carry, **resets, **arguments)
        chunks.append([values, *[found + (begin if reverse else 0) for found in indices]])
        carry = relay(carry)
    return [np.concatenate(parts[:: -1 if reverse else 1], dim) for parts in zip(*chunks, strict=True)]


def some_resets(rng, shape, layout="contiguous", *, broadcast=False):
    if broadcast:
        shape = tuple(size if rng.random() < 0.6 else 1 for size in shape[rng.integers(2) :])
    return laid_out(rng, np.asarray(rng.random(shape) < rng.choice([0.0002, 0.003, 0.05, 0.6])), layout)


def check_both(device, op, x, dim, rng, reverse, cores=3, layout="contiguous", broadcast=False, **arguments):
    """Segments and chunks at once, so that one compiled kernel serves."""
    reset = some_resets(rng, x.shape, layout, broadcast=broadcast)
    cuts = sorted(rng.integers(0, x.shape[dim] + 1, rng.integers(3)))
    with scans_on(device, cores) as scan:
        results = in_chunks(
            scan, op, x, dim, cuts, reset, reverse, lambda c: laid_out(rng, c, _kept(layout)), **arguments
        )
    assert_segments_right(device, op, results, x, dim, reset, reverse, **arguments)


def _kept(layout):
    return "flipped" if layout == "broadcast" else layout  # a broadcast would change the values


def some_dtypes(op, device):
    """Return one dtype that differs by op, since each costs a compilation, or all of them in an exhaustive run."""
    if is_exhaustive(device) or device == "cuda":
        return [dtype for dtype in RECORDS[op].dtypes if supports(device, dtype)]
    dtype = {"cummin": BFLOAT16, "cummax": "uint64", "cumsum": "complex64"}.get(op, "float64")
    return [dtype if supports(device, dtype) else "float32"]


@pytest.mark.sampled(2, xla=0, cluster=0)
@each_device
@pytest.mark.parametrize("op", RECORDS)
def test_every_dtype_in_segments_and_chunks(device, op):
    for seed, dtype in enumerate(some_dtypes(op, device)):
        rng = np.random.default_rng(seed)
        layouts = [((40, 37), 1), ((15_001,), 0), *[((900, 19), 0)] * is_exhaustive(device)]
        for (shape, dim), reverse in itertools.product(layouts, [False, True]):
            check_both(device, op, sample(op, shape, dim, dtype, seed=seed), dim, rng, reverse)


@pytest.mark.sampled(1)
@on_devices("xla")
@pytest.mark.parametrize(
    ("op", "dtype"),
    [(op, dtype) for op in RECORDS for dtype in RECORDS[op].dtypes if not repeats_another_dtype("xla", dtype)],
    ids=str,
)
def test_each_dtype_in_segments_and_chunks_on_xla(device, op, dtype):
    """One layout for each dtype, because the test above takes only one dtype there."""
    rng = np.random.default_rng([*f"{op}{dtype}".encode()])
    x = sample(op, (3, 300), 1, dtype, seed=rng.integers(100))
    check_both(device, op, x, 1, rng, reverse=bool(rng.integers(2)))


# With three multiprocessors: one pass and two, narrow and wide tiles, lines shorter than a thread's rows, and a thread
# for each column.
_PLANS = [((40_001,), 0), ((2, 30_000), 1), ((5000, 1), 1), ((3000, 7), 1), ((9001, 3), 0), ((700, 5, 3), 1),
          ((2001, 33), 0), ((9, 65, 40), 1), ((19, 6200), 0), ((200, 11, 32), 1)]  # fmt: skip


@pytest.mark.sampled(1, emulated=0, xla=0, cluster=0, torch=0, strict=0)
@each_device
@pytest.mark.parametrize("op", ["cummin", "cumsum"])
def test_every_kind_of_plan_in_segments_and_chunks(device, op):
    for seed, ((shape, dim), reverse) in enumerate(itertools.product(_PLANS, [False, True])):
        rng, layout = np.random.default_rng(seed), LAYOUTS[seed % len(LAYOUTS)]
        x = sample(op, shape, dim, layout="sliced", seed=seed)
        check_both(device, op, x, dim, rng, reverse, layout=layout, broadcast=seed % 3 == 0)


@pytest.mark.sampled(2, xla=0, cluster=0, torch=0, strict=0)
@each_device
@pytest.mark.parametrize("layout", LAYOUTS)
def test_segments_alone_and_chunks_alone_in_every_layout(device, layout):
    with scans_on(device) as scan:
        for seed, (dim, reverse) in enumerate(itertools.product(range(3), [False, True])):
            rng, x = np.random.default_rng(seed), sample("cummin", (33, 70, 35), dim, layout=layout, seed=seed)
            reset = some_resets(rng, x.shape, LAYOUTS[seed % len(LAYOUTS)], broadcast=reverse)
            results = scan("cummin", x, dim=dim, reverse=reverse, reset=reset)
            assert_segments_right(device, "cummin", results, x, dim, reset, reverse)
            assert_right("cummin", in_chunks(scan, "cummin", x, dim, [9], reverse=reverse), x, dim=dim, reverse=reverse)


@pytest.mark.gpu
@pytest.mark.parametrize("op", RECORDS)
def test_sizes_that_fill_a_real_gpu(op):
    layouts = [((3_000_001,), 0), ((70_001, 2), 0), ((300, 4099), 1), ((2, 1280, 1280), 1), ((9, 600_001), 0)]
    with scans_on("cuda") as scan:
        for seed, ((shape, dim), reverse) in enumerate(itertools.product(layouts, [False, True])):
            rng, x = np.random.default_rng(seed), sample(op, shape, dim, seed=seed)
            reset = some_resets(rng, shape, broadcast=reverse)
            results = scan(op, x, dim=dim, reverse=reverse, reset=reset)
            assert_segments_right("cuda", op, results, x, dim, reset, reverse)
            check_both("cuda", op, x, dim, rng, reverse)


_THRESHOLDS = {
    "MIN_PARALLEL_SIZE": [1, 1, 1, 1 << 18],
    "MIN_STREAMED_SIZE": [1, 1 << 21],
    "TASK_SIZE": [64, 1000, 1 << 21],
    "BLOCK_SIZE": [50, 1000, 1 << 16],
    "MAX_TILE_WIDTH": [7, 300, 1 << 12],
    "MIN_TILE_WIDTH": [1, 20, 1 << 9],
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("op", "dtype"), [("cummin", "float32"), ("cumsum", "float32"), ("cumsum", "int8")])
@settings(max_examples=settings().max_examples // 2)
@given(
    shape=st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 17, 40, 129, 700]), min_size=1, max_size=4).filter(
        lambda shape: math.prod(filter(None, shape)) <= 10_000
    ),
    seed=st.integers(0, 2**32),
)
def test_any_segments_and_chunks_on_the_cpu_whatever_the_thresholds(op, dtype, shape, seed):
    rng = np.random.default_rng(seed)
    dim, cores, reverse = int(rng.integers(-len(shape), len(shape))), int(rng.integers(1, 8)), rng.random() < 0.5
    x = sample(op, tuple(shape), dim, dtype, rng.choice(LAYOUTS), seed)
    with pytest.MonkeyPatch.context() as patch:
        for name, values in _THRESHOLDS.items():
            patch.setattr(scan_plan, name, int(rng.choice(values)))
        check_both("cpu", op, x, dim, rng, reverse, cores, rng.choice(LAYOUTS), broadcast=rng.random() < 0.5)
        with scans_on("cpu", cores) as scan:
            results = in_chunks(scan, op, x, dim, [x.shape[dim] // 3], reverse=reverse)
        assert_right(op, results, x, dim=dim, reverse=reverse)


@each_device
def test_a_carry_holds_the_accumulator_its_index_and_the_offset_of_each_line(device):
    x = np.array([[5, 4, 6], [5, 6, 7], [5, 6, 7], [5, 6, 7]], np.float32)
    earlier = np.array([[1, 2, 10], [9, 0, 7], [-1, 3, 0], [1, 2, 10]], np.float64)  # the third line is fresh
    reset = np.arange(12).reshape(4, 3) == 9  # and the last starts with a reset
    with scans_on(device) as scan:
        values, indices, carry = scan("cummin", x, dim=1, carry=earlier, reset=reset)
        assert values.tolist() == [[1] * 3, *[[5] * 3] * 3]
        assert indices.tolist() == [[2] * 3, [7] * 3, [0] * 3, [10] * 3]
        assert (carry.dtype, carry.tolist()) == (np.float64, [[1, 2, 13], [5, 7, 10], [5, 0, 3], [5, 10, 13]])

        _, indices, carry = scan("cummin", x, dim=1, carry=earlier, reset=reset, reverse=True)
        assert indices.tolist() == [[5] * 3, [0, 1, 2], [0, 1, 2], [0, 5, 5]]
        assert carry.tolist() == [[1, 5, 13], [5, 0, 10], [5, 0, 3], [5, 0, 13]]

        out, carry = scan("cumsum", x, dim=1, carry=earlier, reset=reset)
        assert out.tolist() == [[6, 10, 16], [14, 20, 27], [5, 11, 18], [5, 11, 18]]
        assert carry.tolist() == [[16, 0, 13], [27, 0, 10], [18, 0, 3], [18, 0, 13]]


@on_devices(*DEVICES, "emulated", without=["strict"])
def test_a_carry_keeps_what_rounding_the_result_loses(device):
    with scans_on(device) as scan:
        out, carry = scan("cumsum", np.array([2048, 1], np.float16), dim=0, carry=True)
        assert (out.tolist(), carry.tolist()) == ([2048, 2048], [2049, 0, 2])
        assert scan("cumsum", np.ones(1, np.float16), dim=0, carry=carry)[0].tolist() == [2050]
        out, carry = scan("cumsum", np.array([-100, -100], np.int8), dim=0, dtype=np.dtype("int8"), carry=True)
        assert (out.tolist(), carry.dtype, carry.tolist()) == ([-100, 56], np.int64, [-200, 0, 2])


@pytest.mark.sampled(xla=1, cluster=1)
@each_device
@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(np.float16, np.uint16(0xFC01)), (BFLOAT16, np.uint16(0x7F83)), (np.float32, np.uint32(0xFF800005))],
)
def test_a_signalling_nan_passes_through_a_carry_with_its_bits(device, dtype, bits):
    skip_unless_supported(device, dtype)
    x = np.array([bits, 0], bits.dtype).view(dtype)
    with scans_on(device) as scan:
        assert in_chunks(scan, "cummin", x, 0, [1])[0].view(bits.dtype).tolist() == [bits, bits]
        low_payload = np.array([0x7FF0000000000001, 0, 0x3FF0000000000000], np.uint64).view(np.float64)
        assert np.isnan(scan("cummin", x[1:], dim=0, carry=low_payload)[0].view(dtype).astype(np.float32)).all()


@pytest.mark.parametrize("device", ["cpu", "emulated"])
@pytest.mark.parametrize("shape", [(256, 4096), (8, 16, 8192)])
def test_a_broadcast_reset_is_not_expanded(device, shape):
    x = np.ones(shape, np.float32) if device == "cpu" else np.ones((*shape[:-1], 40), np.float32)
    reset, driver = (np.arange(shape[-2]) % 4 == 0)[:, None], EmulatedDriver()
    with scanning(device, driver=driver) as scan:
        scan("cumsum", x, dim=x.ndim - 2, reset=reset)
        tracemalloc.start()
        out = scan("cumsum", x, dim=x.ndim - 2, reset=reset).outputs["out"]
        peak = tracemalloc.get_traced_memory()[1] if device == "cpu" else driver.peak - x.nbytes
        tracemalloc.stop()
    assert (out == np.arange(shape[-2])[:, None] % 4 + 1).all()
    assert peak - out.nbytes < x.size // 2


@each_device
def test_indices_go_on_from_a_large_offset(device):
    with scans_on(device) as scan:
        _, indices, carry = scan("cummin", np.array([3, 1], np.float32), dim=0, carry=np.array([2.0, 2**40, 2**52]))
    assert (indices.tolist(), carry.tolist()) == ([2**40, 2**52 + 1], [1, 2**52 + 1, 2**52 + 2])


@each_device
def test_no_elements_hand_the_carry_on_and_a_single_one_is_a_line(device):
    earlier = np.array([[1.5, 2, 3], [4, 5, 6]]).T
    with scans_on(device) as scan:
        assert scan("cummin", np.ones((0, 2), np.float32), dim=0, carry=earlier)[2].tolist() == earlier.tolist()
        assert scan("cumsum", np.ones((0, 2), np.float32), dim=0, carry=True)[1].tolist() == [[0, 0]] * 3
        assert scan("cumsum", np.ones((2, 0), np.float32), dim=0, carry=np.zeros((3, 0)))[1].shape == (3, 0)
        for is_reset, expected in [(False, [1.5, 2, [1.5, 2, 4]]), (True, [7, 3, [7, 3, 4]])]:
            results = scan("cummin", np.array(7, np.float32), dim=0, carry=earlier[:, 0], reset=np.array(is_reset))
            assert [result.tolist() for result in results] == expected
        results = scan("cumsum", np.array(7, np.float32), dim=-1, carry=earlier[:, 0], reset=np.array(False))
        assert [result.tolist() for result in results] == [8.5, [8.5, 0, 4]]


@pytest.mark.sampled(cluster=2)
@each_device
@pytest.mark.parametrize(("row", "name"), [(1, "index"), (2, "offset")])
@pytest.mark.parametrize(
    "count",
    [*np.array([-1, 0.5, 2**53, np.nan, np.inf]), np.int64(-1), np.int64(2**53), np.uint64(2**63), np.complex128(1j)],
    ids=repr,
)
def test_a_carry_whose_counts_are_absurd_is_refused(device, row, name, count):
    carry = np.zeros((300, 3), count.dtype)
    carry[290, row] = count
    with scans_on(device) as scan, pytest.raises(td.InvalidArgumentError, match=f"cumsum: the carry has the {name} "):
        scan("cumsum", np.ones((300, 0), count.dtype), dim=1, carry=carry)


@on_devices(*PLUG_INS)
def test_a_segments_product_survives_a_part_that_would_overflow(device):
    x, reset = np.array([1e-300, 1e-8, 1e300, 1e300, 7, 0, 1e300, 1e300]), np.arange(8) == 4
    with scans_on(device) as scan:
        [out] = scan("cumprod", x, dim=0, reset=reset)
    np.testing.assert_allclose(out, [*np.cumprod(x[:4]), *np.cumprod(x[4:])], rtol=1e-14)
