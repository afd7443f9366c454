"""The scans' own suites."""

import itertools

import numpy as np
import pytest

from tests.service.backends import test_scans as scans
from tests.service.backends import test_segments_and_carries as segments
from tests.service.backends.plug_ins.supported import HALVES, holds, sampled
from tests.support.arrays import RECORDS
from tests.support.scans import LAYOUTS, check

pytestmark = pytest.mark.usefixtures("in_process")
PAIRS = [(op, dtype) for op in RECORDS for dtype in RECORDS[op].dtypes]


@pytest.fixture(autouse=True)
def only_what_the_device_holds(device, monkeypatch):
    for record in RECORDS.values():
        monkeypatch.setattr(record, "dtypes", [dtype for dtype in record.dtypes if holds(device, dtype)])


@pytest.mark.parametrize("op", sampled(RECORDS, 0, ["cummin"]))
def test_any_layout_agrees_with_pytorch(device, op):
    scans.test_any_layout_agrees_with_pytorch(device, op)


@pytest.mark.parametrize(("op", "dtype"), sampled(PAIRS, 4), ids=str)
def test_a_dtype_whole_and_in_segments_and_chunks(device, op, dtype, monkeypatch):
    if not holds(device, dtype):
        with pytest.raises(TypeError, match=f"the device strict has no {dtype}"):
            check(device, op, np.ones(2, dtype), dim=0)
        return
    scans.test_every_dtype_in_one_pass_and_in_two(device, op, dtype)
    monkeypatch.setattr(segments, "some_dtypes", lambda op, device: [dtype])
    segments.test_every_dtype_in_segments_and_chunks(device, op)


@pytest.mark.parametrize("op", sampled(RECORDS, 1))
def test_dtype_casts_before_the_scan(device, op, monkeypatch):
    some = scans.some
    monkeypatch.setattr(
        scans, "some", lambda pairs, *rest: some([pair for pair in pairs if holds(device, *pair)], *rest)
    )
    scans.test_dtype_casts_before_the_scan(device, op, monkeypatch)


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_along_every_dim(device, layout):
    scans.test_every_layout_along_every_dim(device, layout)
    segments.test_segments_alone_and_chunks_alone_in_every_layout(device, layout)


@pytest.mark.full
@pytest.mark.parametrize("op", ["cummin", "cumsum"])
def test_long_and_wide_tensors_in_segments_and_chunks(device, op):
    segments.test_every_kind_of_plan_in_segments_and_chunks(device, op)


@pytest.mark.parametrize(
    "case",
    [
        scans.test_subnormal_numbers_keep_their_order,
        scans.test_a_zero_holds_a_product_at_zero_however_large_the_rest,
        scans.test_logcumsumexp_keeps_what_a_plain_logarithm_would_lose,
        scans.test_complex_logcumsumexp_at_infinities_and_nan,
        scans.test_the_highest_rank,
        pytest.param(scans.test_many_threads_share_one_backend, marks=pytest.mark.full),
        segments.test_a_carry_holds_the_accumulator_its_index_and_the_offset_of_each_line,
        segments.test_indices_go_on_from_a_large_offset,
        segments.test_no_elements_hand_the_carry_on_and_a_single_one_is_a_line,
    ],
)
def test_a_special_case(device, case):
    case(device)


@pytest.mark.parametrize("device", ["torch"])
def test_half_precision(device):
    segments.test_a_carry_keeps_what_rounding_the_result_loses(device)
    for dtype, nan in zip(HALVES, (0xFC01, 0x7F83), strict=True):
        scans.test_a_double_is_rounded_to_half_precision_as_pytorch_does(device, dtype)
        scans.test_every_half_precision_value_is_ordered_as_pytorch_does(device, "cummax", dtype)
        segments.test_a_signalling_nan_passes_through_a_carry_with_its_bits(device, dtype, np.uint16(nan))


def test_a_signalling_nan_passes_through_a_carry(device):
    segments.test_a_signalling_nan_passes_through_a_carry_with_its_bits(device, np.float32, np.uint32(0xFF800005))


def test_a_carry_whose_counts_are_absurd_is_refused(device):
    counts = [*np.array([-1, 0.5, 2**53, np.nan, np.inf]), np.int64(-1), np.uint64(2**63), np.complex128(1j)]
    for (row, name), count in itertools.product([(1, "index"), (2, "offset")], counts):
        segments.test_a_carry_whose_counts_are_absurd_is_refused(device, row, name, count)


def test_a_segments_product_survives_a_part_that_would_overflow(device):
    x, reset = np.array([1e-300, 1e-8, 1e300, 1e300, 7, 0, 1e300, 1e300]), np.arange(8) == 4
    with segments.scans_on(device) as scan:
        [out] = scan("cumprod", x, dim=0, reset=reset)
    np.testing.assert_allclose(out, [*np.cumprod(x[:4]), *np.cumprod(x[4:])], rtol=1e-14)
