"""Python and NumPy scalars as operands."""

import itertools
import operator

import numpy as np
import pytest
import torch

import tensord as td
from tests.support.arrays import BFLOAT16
from tests.support.devices import on_devices

pytestmark = pytest.mark.sampled(strict=0, cluster=0)

HALVES = pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)


@on_devices(without=["strict"])
@HALVES
def test_a_python_scalar_is_not_rounded_to_half_precision(device, dtype):
    values = np.array([60000, 0.001, -3, 2048], dtype)
    cases = [
        ("divide", 1e5), ("multiply", 1e-8), ("multiply", 100_000), ("add", -70_000), ("subtract", 2049),
        ("remainder", 2049), ("floor_divide", 1.001), ("pow", 1.0004), ("atan2", 1e5), ("hypot", 1e-9),
    ]  # fmt: skip
    x = td.asarray(values)
    found = [(name, n, getattr(td, name)(x, n), getattr(td, name)(n, x)) for name, n in cases]
    with np.errstate(all="ignore"):
        for name, number, forward, backward in found:
            function, wide = getattr(np, name), values.astype(np.float32)
            for result, expected in ((forward, function(wide, number)), (backward, function(number, wide))):
                assert result.dtype == dtype
                np.testing.assert_array_equal(
                    result.astype(td.float32), expected.astype(dtype).astype(np.float32), name
                )


@on_devices(without=["strict"])
def test_half_precision_scales_as_in_pytorch_in_place_and_in_gradients(device):
    expected = (torch.tensor([60000], dtype=torch.float16) / 1e5).tolist()
    x = td.asarray([60000], dtype=td.float16)
    gradient = td.grad(lambda y: td.sum(y / 1e5 * x))(td.ones(1, dtype=td.float16))
    added = td.scatter_add(-x, 0, td.asarray([0]), 70_000)
    quotient, by_count = x / 1e5, x / td.count_nonzero(td.ones(100_000))
    x /= 1e5
    assert quotient.tolist() == x.tolist() == by_count.tolist() == gradient.tolist() == expected
    assert added.tolist() == [10_000]


def test_a_numpy_scalar_keeps_its_dtype(device):
    x, factor = td.asarray([2_000_000], dtype=td.int32), np.int64(10_000)
    for product in (x * factor, factor * x, td.multiply(x, factor), np.multiply(x, factor)):
        assert (product.dtype, product.tolist()) == (td.int64, [20_000_000_000])


def test_numpy_scalars_promote_as_in_numpy(service):
    kinds = [
        np.bool_,
        np.int8,
        np.uint8,
        np.int32,
        np.int64,
        np.uint64,
        np.float16,
        np.float32,
        np.float64,
        np.complex64,
    ]
    for kind, other in itertools.product(kinds, repeat=2):
        values, scalar = np.array([100, 0, 7]).astype(kind), other(101.3)
        is_weak = values.dtype.kind in "fc" and scalar.dtype.kind in "iu"  # an integer never widens a floating tensor
        scalar_for_numpy = scalar.item() if is_weak else scalar
        x, flags = td.asarray(values), values != 0
        for found, expected in (
            (x * scalar, values * scalar_for_numpy),
            (scalar + x, scalar_for_numpy + values),
            (td.where(flags, x, scalar), np.where(flags, values, scalar_for_numpy)),
            (service.call("multiply", x1=values, x2=scalar), values * scalar_for_numpy),
        ):
            assert found.dtype == expected.dtype == td.result_type(x, scalar), (kind, other)
            np.testing.assert_array_equal(found, expected)


def test_a_numpy_integer_is_not_rounded_to_half_precision_nor_in_a_comparison(service):
    assert (td.asarray([60000], dtype=td.float16) / np.int64(100_000)).tolist() == [np.float16(0.6)]
    x, scalar = td.asarray([2**53, 2**53 + 1], dtype=td.uint64), np.int64(2**53 + 1)
    assert (x == scalar).tolist() == td.isin(x, scalar).tolist() == [False, True]


def test_a_numpy_scalar_gives_its_dtype_where_nothing_else_does(service):
    assert td.full(2, np.float32(1)).dtype == service.call("full", shape=[2], fill_value=np.float32(1)).dtype == "f4"
    assert td.add(np.int8(1), 2).dtype == td.result_type(np.int8(1), 2) == np.add(np.int8(1), 2).dtype
    assert td.where([True], np.int8(1), np.int16(2)).dtype == np.int16
    with pytest.raises(td.InvalidArgumentError, match="does not fit int8"):
        td.full(2, np.int64(300), dtype=td.int8)


def test_a_bound_of_a_wider_dtype_does_not_wrap_around_in_clip(service):
    x = td.asarray([1, 1, 1], dtype=td.int8)
    assert td.clip(x, td.asarray([1000, 5, -1000]), td.asarray([2000, 2000, -500])).tolist() == [127, 5, -128]


@pytest.mark.parametrize("time", [np.timedelta64(1, "ns"), np.timedelta64(1, "s"), np.datetime64(1, "ns")], ids=repr)
def test_a_duration_or_a_date_is_not_taken_for_a_number(service, time):
    x = td.asarray([1, 2])
    uses = [
        lambda: x + time, lambda: td.add(time, x), lambda: x == time, lambda: operator.iadd(x, time),
        lambda: x[time], lambda: operator.setitem(x, 0, time), lambda: td.full(2, time), lambda: td.arange(time),
        lambda: td.clip(x, time), lambda: td.roll(x, time), lambda: td.zeros(np.array([time])),
        lambda: td.asarray(time), lambda: td.asarray([time], dtype=td.int64), lambda: td.result_type(x, time),
        lambda: service.call("add", x1=[1], x2=time), lambda: service.call("roll", x=[1, 2], shift=time),
        lambda: service.call("zeros", shape=np.array([time])),
    ]  # fmt: skip
    for use in uses:
        with pytest.raises(td.DTypeError):
            use()
