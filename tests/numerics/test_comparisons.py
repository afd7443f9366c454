"""Comparisons across dtypes, against Python's own, which are exact for any integer and float."""

import bisect
import itertools
import math
import operator

import numpy as np
import pytest

import tensord as td
from tests.support.arrays import BFLOAT16
from tests.support.devices import DEVICES, supports
from tests.support.sampling import is_full_pass

pytestmark = pytest.mark.sampled(strict=0, cluster=0)

OPERATORS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float16, BFLOAT16, np.float32, np.float64]
# Each dtype's last exact integer and the ends of its range, with their neighbours.
EDGES = sorted({s * 2**p + d for p in (0, 7, 8, 11, 16, 24, 31, 32, 53, 63, 64) for d in (-1, 0, 1) for s in (-1, 1)})
COMMON_PAIRS = [(np.int64, np.float32), (np.int64, np.float64), (np.uint64, np.int64), (np.int32, np.float16)]


def edge_values(dtype):
    """The dtype's values at the edges, sorted, with NaN last."""
    if dtype in INTEGERS:
        return np.array([n for n in EDGES if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max], dtype)
    with np.errstate(over="ignore"):
        return np.array([*sorted([*map(float, EDGES), 0.5, -2.5, math.inf, -math.inf]), math.nan]).astype(dtype)


def dtype_pairs(device):
    is_thorough = device == "cpu" or is_full_pass()
    pairs = [*itertools.product(INTEGERS, FLOATS), (np.uint64, np.int8), (np.uint64, np.int64)]
    pairs = pairs if is_thorough else COMMON_PAIRS
    return [pair for pair in pairs if supports(device, *pair)]


def position(line, number, side):
    key = lambda n: (n != n, 0 if n != n else n)  # noqa: E731
    return (bisect.bisect_left if side == "left" else bisect.bisect_right)(line, key(number), key=key)


def test_tensors_of_any_two_dtypes_compare_exactly(device):
    for pair in dtype_pairs(device):
        a, b = map(edge_values, pair)
        x, y = td.asarray(a)[:, None], td.asarray(b)
        found = [(compare, compare(x, y), compare(y, x)) for compare in OPERATORS]
        for compare, forward, backward in found:
            assert forward.tolist() == [[compare(m, n) for n in b.tolist()] for m in a.tolist()], (pair, compare)
            assert backward.tolist() == [[compare(n, m) for n in b.tolist()] for m in a.tolist()], (pair, compare)


@pytest.mark.sampled(xla=0)
def test_searches_across_dtypes_are_exact(device):
    for pair in dtype_pairs(device):
        for a, b in itertools.permutations(map(edge_values, pair)):
            line, sought = td.asarray(a), td.asarray(b)
            members = td.isin(sought, line[::2]), td.isin(sought, line[::2], invert=True)
            positions = {side: td.searchsorted(line, sought, side=side) for side in ("left", "right")}
            expected = [any(n == m for m in a[::2].tolist()) for n in b.tolist()]
            assert members[0].tolist() == expected == [not found for found in members[1].tolist()], pair
            for side, found in positions.items():
                assert found.tolist() == [position(a.tolist(), n, side) for n in b.tolist()], (pair, side)


@pytest.mark.sampled(xla=0)
@pytest.mark.parametrize(
    ("device", "dtype"),
    # The comparison is rewritten before it reaches a backend, so two dtypes are enough on most devices.
    [
        *itertools.product(DEVICES, [np.int64, np.float32]),
        *itertools.product(["cpu"], [np.int8, np.uint64, np.float16, np.float64]),
    ],
    indirect=["device"],
)
def test_python_numbers_compare_exactly(device, dtype):
    values = edge_values(dtype)
    x, listed = td.asarray(values), values.tolist()
    numbers = [2049, 2**24 + 1, -(2**53) - 1, 2**63, -1, 10**400, 2.0**53, 2.0**63, 0.5, 1e300, -math.inf, math.nan]
    numbers += [1e5, 2049.0, 1e-60, -1e-60]
    found = [
        (number, [compare(x, number) for compare in OPERATORS], td.less(number, x), td.isin(x, number),
         td.isin(number, x), [td.searchsorted(x, number, side=side) for side in ("left", "right")])
        for number in numbers
    ]  # fmt: skip
    for number, results, reflected, members, is_member, positions in found:
        for compare, result in zip(OPERATORS, results, strict=True):
            assert result.tolist() == [compare(n, number) for n in listed], (number, compare)
        assert reflected.tolist() == [number < n for n in listed], number
        assert members.tolist() == [n == number for n in listed], number
        assert is_member.item() == any(n == number for n in listed), number
        assert [y.item() for y in positions] == [position(listed, number, side) for side in ("left", "right")], number


def test_the_first_integer_that_float32_lacks_is_not_its_neighbour(device):
    whole, rounded = td.asarray([2**24 + 1]), td.asarray([2**24], dtype=td.float32)
    assert [(whole > rounded).item(), (whole == rounded).item(), td.isin(whole, rounded).item()] == [True, False, False]
    assert [td.searchsorted(rounded, whole).item(), td.searchsorted(whole, rounded, side="right").item()] == [1, 0]
    assert (whole + rounded).dtype == td.float32


def test_complex_numbers_equal_integers_exactly(device):
    whole, z = td.asarray([2**24 + 1, 2**24, 3]), td.asarray([2**24, 2**24, 3 + 1j], dtype=td.complex64)
    assert (whole == z).tolist() == (~(z != whole)).tolist() == td.isin(whole, z).tolist() == [False, True, False]
    assert td.isin(z, whole[::2]).tolist() == (z == 2**24 + 1).tolist() == [False] * 3
    assert (td.asarray([2**53 + 1, 2**53]) == complex(2**53)).tolist() == [False, True]


def test_missing_values_stay_missing(device):
    whole = td.asarray(np.ma.array([2**53 + 1, 0], mask=[False, True]))
    assert (whole > td.asarray([2.0**53, 0.0])).tolist() == (whole != 0.5).tolist() == [True, None]


def test_a_python_float_means_the_nearest_float32_and_a_numpy_one_means_itself(device):
    values = np.array([0.1, np.finfo(np.float32).max], np.float32)
    for number in (0.1, np.float64(0.1), np.float32(0.1), 3.4028235e38):
        assert (td.asarray(values) == number).tolist() == (values == number).tolist()


def test_a_large_operand_at_its_last_use_is_not_overwritten_halfway(device):
    whole = np.arange(100_000) + 2**53
    found = (td.asarray(whole) + 0) > (td.asarray(whole.astype(np.float64)) + 0)
    assert found.tolist() == [n > float(n) for n in whole.tolist()]
