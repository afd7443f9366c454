"""The suites of gradients. No plug-in has a line of code for them."""

import pytest

from tests.service.autograd import test_edges, test_rules
from tests.service.autograd.cases import cases_by_op
from tests.service.backends.plug_ins.supported import holds, sampled

pytestmark = pytest.mark.usefixtures("in_process")


def cases_of(test):
    return next(mark.args[1] for mark in test.pytestmark)


@pytest.mark.parametrize("op", sampled(cases_by_op(), 3, ["scatter_add"]))
def test_derivatives_agree_with_pytorch_and_finite_differences(op, device):
    test_rules.test_first_and_second_derivatives_agree_with_pytorch_and_finite_differences(op, device, 0)
    for dtype in ("float32", "float16", "bfloat16"):
        if holds(device, dtype):
            test_rules.test_a_narrow_gradient_keeps_its_dtype_and_is_near_the_wide_one(op, device, dtype)


def test_special_points(device):
    for case in cases_of(test_edges.test_the_gradient_at_a_special_point):
        test_edges.test_the_gradient_at_a_special_point(device, *case)


def test_narrow_dtypes(device):
    for case in cases_of(test_edges.test_a_narrow_dtype_does_not_overflow_or_cancel_on_the_way):
        if holds(device, case[1]):
            test_edges.test_a_narrow_dtype_does_not_overflow_or_cancel_on_the_way(device, *case)


def test_the_tape_keeps_its_values(device):
    test_edges.test_no_step_reuses_the_memory_of_what_the_tape_holds(device)
    test_edges.test_of_the_values_written_to_one_position_only_the_one_that_stays_has_a_gradient(device)
