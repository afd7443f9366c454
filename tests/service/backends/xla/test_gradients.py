"""The suites of the gradients, on xla."""

import pytest

from tests.service.autograd import test_coverage as coverage
from tests.service.autograd import test_edges as edges
from tests.service.autograd import test_requests as requests
from tests.service.autograd import test_rules as rules
from tests.service.autograd.cases import cases_by_op

test_special_points = edges.test_the_gradient_at_a_special_point
test_narrow_edges = edges.test_a_narrow_dtype_does_not_overflow_or_cancel_on_the_way
test_a_large_scan = edges.test_a_scan_that_is_shared_among_threads
test_what_the_tape_holds = edges.test_no_step_reuses_the_memory_of_what_the_tape_holds
test_repeated_writes = edges.test_of_the_values_written_to_one_position_only_the_one_that_stays_has_a_gradient

test_known_faults = requests.test_a_known_fault_gives_the_right_gradient
test_a_kept_tensor = requests.test_a_kept_tensor_is_detached_and_its_ref_may_require_a_gradient_anew
test_no_grad = requests.test_a_step_under_no_grad_gives_a_constant
test_a_long_tape = requests.test_a_tape_of_20000_steps_is_walked_and_freed_without_recursion

SAMPLED = {
    "test_first_and_second_derivatives": 3, "test_a_narrow_gradient": 5, "test_special_points": 5,
    "test_narrow_edges": 2, "test_a_large_scan": 0, "test_a_long_tape": 0,
}  # fmt: skip


@pytest.mark.parametrize("op", cases_by_op())
def test_first_and_second_derivatives(op):
    rules.test_first_and_second_derivatives_agree_with_pytorch_and_finite_differences(op, "xla", 0)


@pytest.mark.parametrize(
    ("op", "dtype"), [(op, ("float32", "float16", "bfloat16")[i % 3]) for i, op in enumerate(cases_by_op())]
)
def test_a_narrow_gradient(op, dtype):
    rules.test_a_narrow_gradient_keeps_its_dtype_and_is_near_the_wide_one(op, "xla", dtype)


def test_a_gradient_that_has_no_rule_is_refused():
    coverage.test_the_arbitrary_columns_of_a_complete_factor_have_no_rule("xla")
