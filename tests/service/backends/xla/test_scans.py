"""The suites of the scans, on xla."""

import numpy as np
import pytest

from tensord_service.backends.xla.lowerings.associative import LONGEST_BLOCK
from tests.service.backends import test_scans as plain
from tests.service.backends import test_segments_and_carries as carried
from tests.support.arrays import RECORDS
from tests.support.scans import around, check, sample

test_any_layout = plain.test_any_layout_agrees_with_pytorch
test_every_dtype = plain.test_every_dtype_in_one_pass_and_in_two
test_every_layout = plain.test_every_layout_along_every_dim
test_dtype_casts_first = plain.test_dtype_casts_before_the_scan
test_subnormal_numbers = plain.test_subnormal_numbers_keep_their_order
test_a_zero_in_a_product = plain.test_a_zero_holds_a_product_at_zero_however_large_the_rest
test_every_run_is_the_same = plain.test_floating_results_are_the_same_on_every_run
test_every_half = plain.test_every_half_precision_value_is_ordered_as_pytorch_does
test_logcumsumexp = plain.test_logcumsumexp_keeps_what_a_plain_logarithm_would_lose
test_complex_logcumsumexp = plain.test_complex_logcumsumexp_at_infinities_and_nan
test_rounding_to_half = plain.test_a_double_is_rounded_to_half_precision_as_pytorch_does
test_the_highest_rank = plain.test_the_highest_rank
test_many_threads = plain.test_many_threads_share_one_backend

test_segments_and_chunks = carried.test_every_dtype_in_segments_and_chunks
test_every_plan = carried.test_every_kind_of_plan_in_segments_and_chunks
test_segments_alone = carried.test_segments_alone_and_chunks_alone_in_every_layout
test_what_a_carry_holds = carried.test_a_carry_holds_the_accumulator_its_index_and_the_offset_of_each_line
test_a_carry_is_wide = carried.test_a_carry_keeps_what_rounding_the_result_loses
test_a_signalling_nan = carried.test_a_signalling_nan_passes_through_a_carry_with_its_bits
test_a_large_offset = carried.test_indices_go_on_from_a_large_offset
test_no_elements = carried.test_no_elements_hand_the_carry_on_and_a_single_one_is_a_line
test_an_absurd_carry = carried.test_a_carry_whose_counts_are_absurd_is_refused

SAMPLED = {
    "test_any_layout": 0, "test_every_dtype": 2, "test_every_layout": 0, "test_dtype_casts_first": 0,
    "test_every_run_is_the_same": 0, "test_every_half": 2, "test_many_threads": 0, "test_segments_and_chunks": 0,
    "test_every_plan": 0, "test_segments_alone": 0, "test_a_signalling_nan": 1, "test_complex_logcumsumexp": 0,
    "test_each_depth_of_blocks": 2, "test_each_dtype_in_segments_and_chunks": 2,
}  # fmt: skip


@pytest.mark.parametrize("n", around(LONGEST_BLOCK, LONGEST_BLOCK**2))
def test_each_depth_of_blocks(n):
    check("xla", "cummin", sample("cummin", (n, 2), 0, seed=n), dim=0)


@pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op in RECORDS for dtype in RECORDS[op].dtypes], ids=str)
def test_each_dtype_in_segments_and_chunks(op, dtype):
    rng = np.random.default_rng([*f"{op}{dtype}".encode()])
    x = sample(op, (3, 300), 1, dtype, seed=rng.integers(100))
    carried.check_both("xla", op, x, 1, rng, reverse=bool(rng.integers(2)))
