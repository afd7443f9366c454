"""The suites of masked tensors, on xla."""

from tests.service.modes.masked import test_every_op as every_op
from tests.service.modes.masked import test_gradients as gradients
from tests.service.modes.masked import test_propagation as arranging
from tests.service.modes.masked import test_reductions as skipping
from tests.service.modes.masked import test_serialization as travelling

test_every_op = every_op.test_what_is_hidden_never_shows_and_an_op_without_a_rule_says_so
test_arranging = arranging.test_a_result_has_the_gaps_that_numpy_gives_it
test_writes = arranging.test_a_write_closes_gaps_and_opens_them
test_missing_indices = arranging.test_a_missing_truth_selects_nothing_and_a_missing_position_gives_a_gap
test_scans = skipping.test_a_scan_agrees_with_pandas_along_either_dim_and_in_segments
test_carries = skipping.test_a_carry_crosses_gaps_and_a_piece_without_a_value
test_reductions = skipping.test_a_reduction_agrees_with_pandas
test_composites = skipping.test_a_composite_gives_what_the_present_elements_give_alone
test_gradients = gradients.test_first_and_second_derivatives_ignore_the_gaps
test_keeping = travelling.test_a_kept_tensor_keeps_its_gaps

SAMPLED = {
    "test_every_op": 4, "test_arranging": 1, "test_writes": 1, "test_scans": 1, "test_carries": 0, "test_reductions": 1,
    "test_composites": 1, "test_gradients": 1,
}  # fmt: skip
