"""The suites of the ops, the masks, the gradients and the modes, on cluster, in chunks of a few elements."""

from itertools import filterfalse

import pytest

import tensord as td
from tests.ops import test_records as records
from tests.ops import test_special_cases as special
from tests.ops.harness import chosen_samples
from tests.ops.records import RECORDS
from tests.service.api.routes import test_ops as routes
from tests.service.autograd import test_edges as edges
from tests.service.autograd import test_requests as requests
from tests.service.autograd import test_rules as rules
from tests.service.modes import test_modes as modes
from tests.service.modes.masked import test_every_op as every_op
from tests.service.modes.masked import test_propagation as arranging
from tests.service.modes.masked import test_reductions as skipping
from tests.service.modes.masked import test_serialization as travelling
from tests.support.services import running_service

pytestmark = pytest.mark.usefixtures("service", "in_process")

test_refusals = records.test_a_refusal_opens_with_the_ops_name_and_says_what_is_wrong
test_a_view_on_its_way = records.test_a_view_keeps_its_values_on_the_way_to_a_device
test_seeds = records.test_a_seed_gives_the_same_values_each_time_and_everywhere_and_another_seed_others
test_special_cases = special.test_a_special_case_has_the_standards_value_and_sign
test_known_faults = routes.test_a_known_fault_gives_the_right_values
test_known_refusals = routes.test_a_known_fault_is_refused_with_its_cause

test_every_op_with_gaps = every_op.test_what_is_hidden_never_shows_and_an_op_without_a_rule_says_so
test_arranging_gaps = arranging.test_a_result_has_the_gaps_that_numpy_gives_it
test_writes_with_gaps = arranging.test_a_write_closes_gaps_and_opens_them
test_scans_with_gaps = skipping.test_a_scan_agrees_with_pandas_along_either_dim_and_in_segments
test_reductions_with_gaps = skipping.test_a_reduction_agrees_with_pandas
test_keeping_gaps = travelling.test_a_kept_tensor_keeps_its_gaps

test_special_points = edges.test_the_gradient_at_a_special_point
test_known_gradients = requests.test_a_known_fault_gives_the_right_gradient
test_a_kept_tensor = requests.test_a_kept_tensor_is_detached_and_its_ref_may_require_a_gradient_anew

test_check_finite = modes.test_check_finite_names_the_first_step_and_the_element
test_check_finite_of_a_gradient = modes.test_check_finite_sees_a_gradient
test_autocast = modes.test_autocast_lowers_products_and_keeps_sums_wide
test_crosscheck_in_float64 = modes.test_crosscheck_reports_the_largest_differences_from_float64
test_crosscheck_on_the_cpu = modes.test_crosscheck_on_another_device

SAMPLED = {
    "test_results": 2, "test_results_of_large_samples": 0, "test_refusals": 15, "test_special_cases": 15,
    "test_known_gradients": 3, "test_seeds": 0, "test_autocast": 0,
    "test_every_op_with_gaps": 1, "test_arranging_gaps": 0, "test_writes_with_gaps": 0, "test_scans_with_gaps": 0,
    "test_reductions_with_gaps": 0, "test_special_points": 3, "test_derivatives": 0,
}  # fmt: skip


def is_small(sample):
    sizes = [0]
    sample.map(lambda x: sizes.append(x.size))
    return max(sizes) <= 64


@pytest.fixture(scope="module")
def coarse(cluster, tmp_path_factory):
    """A second API server of the same workers. Chunks of a few elements would take a large sample minutes."""
    flags = "--scheduler", cluster.address, "--chunk-size", "200003"
    with running_service(tmp_path_factory.mktemp("coarse"), *flags) as served:
        yield served.url


@pytest.mark.parametrize("name", RECORDS)
def test_results(name, monkeypatch):
    monkeypatch.setattr(records, "chosen_samples", lambda name: filter(is_small, chosen_samples(name)))
    records.test_results_equal_the_reference_and_have_the_predicted_shapes_and_dtypes(name, "cluster")


@pytest.mark.parametrize("name", RECORDS)
def test_results_of_large_samples(name, monkeypatch, coarse):
    if not (samples := list(filterfalse(is_small, chosen_samples(name)))):
        pytest.skip("it has none")
    monkeypatch.setattr(records, "chosen_samples", lambda name: samples)
    with td.connect(coarse):
        records.test_results_equal_the_reference_and_have_the_predicted_shapes_and_dtypes(name, "cluster")


@pytest.mark.parametrize("op", ["cummin", "cumsum", "max", "getitem", "concat", "broadcast_to", "where", "matmul"])
def test_derivatives(op):
    """One of each kind of graph. Finite differences make hundreds of programs, and the rules are made of ops."""
    rules.test_first_and_second_derivatives_agree_with_pytorch_and_finite_differences(op, "cluster", 0)
