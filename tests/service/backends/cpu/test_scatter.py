"""The CPU's compiled `scatter_add`, against `np.add.at` in double precision."""

import tracemalloc

import numpy as np
import pytest

from tensord.spec import dtypes
from tensord.spec.errors import OutOfRangeError
from tensord_service.backends.cpu import scatter
from tests.support.scans import LAYOUTS, laid_out, scanning

# The shapes of x and of the index, and the dim.
SHAPES = [
    ((50,), (9000,), 0),
    ((700, 30), (700, 400), 1),
    ((40, 4200), (70, 4200), 0),
    ((5, 3), (5000, 2), 0),
    ((9, 20, 150), (7, 300, 131), -2),
    ((4, 5, 6, 7, 8), (3, 4, 70, 5, 7), 2),
    ((1, 9000), (1, 9000), 0),
]


def scattered(x, dim, index, src):
    with scanning("cpu") as run:
        return run("scatter_add", x, dim=dim, index=index, src=src).outputs["out"]


def assert_as_numpy(x, dim, index, src):
    assert index.size >= scatter.MIN_COMPILED_SIZE
    key = list(np.indices(index.shape, sparse=True))
    key[dim] = index
    expected, before = x.astype(dtypes.to_double(x.dtype)), x.tobytes()
    np.add.at(expected, tuple(key), np.broadcast_to(np.asarray(src).astype(dtypes.compute_dtype(x.dtype)), index.shape))
    found = scattered(x, dim, index, src)
    assert (found.dtype, found.shape, x.tobytes()) == (x.dtype, x.shape, before)
    assert found.tobytes() == expected.astype(x.dtype).tobytes()


def positions(rng, shape, dim, size):
    """In runs, as a scan gives them, and from either end."""
    drawn = rng.integers(-size, size, shape)
    return drawn.take(np.sort(rng.integers(shape[dim], size=shape[dim])), dim)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "reach", "dim"), SHAPES)
def test_every_layout_adds_in_the_order_of_the_index(shape, reach, dim, layout):
    rng = np.random.default_rng(0)
    x, src = (rng.standard_normal(sizes, np.float32) for sizes in (shape, reach))
    x, index, src = (laid_out(rng, array, layout) for array in (x, positions(rng, reach, dim, shape[dim]), src))
    assert_as_numpy(x, dim, index, src)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "src_dtype", "index_dtype"),
    [
        ("float16", "float64", "int8"),
        ("bfloat16", "bfloat16", "uint64"),
        ("float32", "int32", "uint8"),
        ("int8", "int8", "int32"),
        pytest.param("int64", "bool", "int64", marks=pytest.mark.full),
        pytest.param("complex128", "complex64", "int16", marks=pytest.mark.full),
    ],
)
def test_operands_are_cast_and_integers_wrap(dtype, src_dtype, index_dtype, dim):
    rng = np.random.default_rng(1)
    x, src = (rng.uniform(-100, 100, (100, 100)).astype(dtypes.BY_NAME[name]) for name in (dtype, src_dtype))
    index = rng.integers(0, 9, x.shape).astype(index_dtype)
    assert_as_numpy(x, dim, index, src)
    assert_as_numpy(x, dim, index, src[0])
    assert_as_numpy(x, dim, index, 3)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("at", [(0, 0), (300, 301), (-1, -1)])
@pytest.mark.parametrize("bad", [600, -601, -(2**63), 2**64 - 1])
def test_a_position_out_of_range_is_named(dim, at, bad):
    index = np.zeros((600, 600), np.uint64 if bad > 2**63 else np.int64)
    index[at] = bad
    with pytest.raises(OutOfRangeError, match=f"index {bad} is out of range for dim {dim}, which has size 600"):
        scattered(np.zeros(index.shape, np.float32), dim, index, 1)


@pytest.mark.parametrize(("shape", "dim"), [((0, 100), 0), ((100, 0), 1)])
def test_an_empty_dim_has_no_position(shape, dim):
    with pytest.raises(OutOfRangeError, match="which has size 0"):
        scattered(np.zeros(shape, np.float32), dim, np.zeros((100, 100), np.int64), 1)


def test_broadcasts_take_no_memory():
    x, shape = np.zeros((2, 2000), np.float32), (2000, 2000)
    index, src = np.broadcast_to(np.arange(2000, dtype=np.int32)[:, None] % 2, shape), np.broadcast_to(0.5, shape)
    scattered(x, 0, index, src)  # compiles
    tracemalloc.start()
    try:
        found, peak = scattered(x, 0, index, src), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found == 500).all()
    assert peak < index.size
