"""The suites of the scans on cluster, and what can go wrong on the borders of chunks."""

import itertools

import numpy as np
import pytest
import torch

from tests.service.backends import test_scans as plain
from tests.service.backends import test_segments_and_carries as carried
from tests.service.backends.cluster.conftest import CHUNK

# Dask draws from `random` on the link's thread, which Hypothesis takes for a strategy's doing.
pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore:Do not use the `random`")]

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
    "test_any_layout": 0, "test_every_dtype": 1, "test_every_layout": 0, "test_dtype_casts_first": 0,
    "test_every_run_is_the_same": 0, "test_every_half": 0, "test_many_threads": 0, "test_segments_and_chunks": 0,
    "test_every_plan": 0, "test_segments_alone": 0, "test_a_signalling_nan": 1, "test_complex_logcumsumexp": 0,
    "test_an_absurd_carry": 2, "test_ties_and_nan_on_borders": 2,
}  # fmt: skip


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("op", ["cummin", "cummax"])
def test_ties_and_nan_on_borders(service, op, reverse, dim):
    """Every pair of these stands on the two sides of the first border, and the second has a tie with one of them."""
    special = np.array([0x7FC00001, 0xFFC00002, 0, 0x80000000, 0x3F800000], np.uint32).view(np.float32)
    lines = np.full((len(special) ** 2, 3 * CHUNK), 9 if op == "cummin" else -9, np.float32)
    lines[:, CHUNK - 1 : CHUNK + 1] = list(itertools.product(special, special))
    lines[:, 2 * CHUNK] = lines[:, CHUNK - 1]
    x = lines if dim else lines.T.copy()
    flip = (lambda a: np.flip(a, dim).copy()) if reverse else (lambda a: a)
    indices = getattr(torch, op)(torch.from_numpy(flip(x)), dim).indices.numpy()
    indices = x.shape[dim] - 1 - flip(indices) if reverse else indices

    found = service.call(op, x=x, dim=dim, reverse=reverse)
    np.testing.assert_array_equal(found.indices, indices)
    assert found.values.tobytes() == np.take_along_axis(x, indices, dim).tobytes()


def test_indices_are_global_across_many_groups_of_chunks(service):
    x = np.random.default_rng(0).integers(0, 40, 43 * CHUNK) - np.arange(43 * CHUNK) // 9
    expected = torch.cummin(torch.from_numpy(x), 0)
    found = service.call("cummin", x=x, dim=0)
    assert (found.values.tolist(), found.indices.tolist()) == (expected.values.tolist(), expected.indices.tolist())


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_chunk_whose_product_is_out_of_range_by_itself_is_right_with_its_carry(service, dtype):
    x = np.array([[2.0**-200] * CHUNK, [2.0**400] * CHUNK, [2.0**-400] * CHUNK, [3] * CHUNK], dtype).ravel()
    np.testing.assert_array_equal(service.call("cumprod", x=x, dim=0), np.cumprod(x))
    reset = np.arange(x.size) == CHUNK + 3
    expected = np.concatenate([np.cumprod(x[: CHUNK + 3]), np.cumprod(x[CHUNK + 3 :])])
    np.testing.assert_array_equal(service.call("cumprod", x=x, dim=0, reset=reset), expected)
