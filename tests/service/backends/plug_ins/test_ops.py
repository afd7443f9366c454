"""The suites of the ops, of the known faults and of masked tensors, through a service that has the plug-ins."""

import functools

import httpx
import numpy as np
import pytest

import tensord as td
from tests.ops import harness, test_records
from tests.ops.records import RECORDS
from tests.service.api.routes import test_ops as rest
from tests.service.autograd import test_requests as gradient_requests
from tests.service.backends.plug_ins.supported import holds, sampled
from tests.service.modes.masked import test_every_op, test_propagation, test_reductions
from tests.service.modes.masked import test_gradients as masked_gradients

pytestmark = pytest.mark.usefixtures("service")

# These have the most code of their own.
INTRICATE = [
    "getitem",
    "setitem",
    "scatter_add",
    "cummin",
    "sort",
    "unique_all",
    "erf",
    "make_complex",
    "astype",
    "add",
]
WIDE_UNSIGNED = {np.dtype(name) for name in ("uint16", "uint32", "uint64")}


def dtypes_in(sample):
    """Those of the operands, and of the settings."""
    found = [value for value in (*sample.args, *sample.kwargs.values()) if isinstance(value, np.dtype)]
    sample.map(lambda x: found.append(x.dtype))
    return set(found)


def cpu_fallbacks(http):
    return next(entry for entry in http.get("/v1/devices").json()["devices"] if entry["name"] == "torch")[
        "cpu_fallbacks"
    ]


@pytest.mark.sampled(10)
@pytest.mark.parametrize("name", sampled(RECORDS, 4, INTRICATE))
def test_results_equal_the_reference_and_only_wide_unsigned_integers_need_the_cpu(name, device, http, monkeypatch):
    def check(samples):
        monkeypatch.setattr(test_records, "chosen_samples", lambda name: samples)
        test_records.test_results_equal_the_reference_and_have_the_predicted_shapes_and_dtypes(name, device)

    if name not in INTRICATE:  # in the full pass too, the dtypes take turns at the others' samples
        monkeypatch.setattr(harness, "is_full_pass", lambda: False)
    samples = [sample for sample in harness.chosen_samples(name) if holds(device, *dtypes_in(sample))]
    if device == "strict":  # which has no fallback
        check(samples)
        return
    before = cpu_fallbacks(http)
    check([sample for sample in samples if not dtypes_in(sample) & WIDE_UNSIGNED])
    assert cpu_fallbacks(http) == before
    check([sample for sample in samples if dtypes_in(sample) & WIDE_UNSIGNED])


@pytest.mark.parametrize("name", [name for name in RECORDS if any(r.depends_on_data for r in RECORDS[name].refusals)])
def test_a_refusal_that_depends_on_data_is_the_cpus(name, device):
    test_records.test_a_refusal_opens_with_the_ops_name_and_says_what_is_wrong(name, device)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in RECORDS if RECORDS[name].refusals])
def test_every_refusal_is_the_cpus(name, device):
    test_records.test_a_refusal_opens_with_the_ops_name_and_says_what_is_wrong(name, device)


@pytest.mark.parametrize("name", [name for name in RECORDS if name.startswith("random.")])
def test_a_seed_gives_the_cpus_values(name, device):
    test_records.test_a_seed_gives_the_same_values_each_time_and_everywhere_and_another_seed_others(name, device)


def test_a_view_keeps_its_values_on_the_way(device):
    test_records.test_a_view_keeps_its_values_on_the_way_to_a_device(device)


@pytest.mark.parametrize("case", rest.CASES, ids=lambda case: case["fault"])
def test_a_known_fault(url, device, case, monkeypatch):
    with httpx.Client(base_url=url, params={"device": device}, timeout=120) as http:
        if "gradient_of_sum" in case:
            monkeypatch.setattr(gradient_requests, "run", functools.partial(gradient_requests.run, device=device))
            http.params = {}
            gradient_requests.test_a_known_fault_gives_the_right_gradient(http, case)
        elif "refused" in case:
            rest.test_a_known_fault_is_refused_with_its_cause(http, case)
        elif holds(device, case["args"]["x"]["dtype"]):
            rest.test_a_known_fault_gives_the_right_values(http, case)
        else:
            assert "422 unsupported_dtype" in rest.problem(http.post(f"/v1/ops/{case['op']}", json=case["args"]))


def test_the_suites_below_run_on_the_device(service, device):
    reply = service.request("add", {"x1": [1], "x2": 1}, modes=["trace"])
    assert "PrivateUse" in reply.reports["trace"][0]["dispatch"]
    assert td.asarray(np.ma.array([1], mask=[True])).device == device


@pytest.mark.parametrize("name", sampled(test_every_op.NAMES, 4))
def test_what_is_hidden_never_shows(service, device, name, monkeypatch):
    calls = [call for call in test_every_op.calls(name) if holds(device, *dtypes_in(call[0]))]
    monkeypatch.setattr(test_every_op, "calls", lambda name: calls)
    test_every_op.test_what_is_hidden_never_shows_and_an_op_without_a_rule_says_so(service, name)


@pytest.mark.parametrize("op", test_reductions.SCANS)
def test_a_masked_scan_agrees_with_pandas(service, op):
    for dtype, reverse in (("float64", True), ("int8", False)):
        test_reductions.test_a_scan_agrees_with_pandas_along_either_dim_and_in_segments(service, op, dtype, reverse)
        test_reductions.test_a_carry_crosses_gaps_and_a_piece_without_a_value(service, op, dtype)


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max", "mean", "var", "std", "any", "all"])
def test_a_masked_reduction_agrees_with_pandas(service, op):
    test_reductions.test_a_reduction_agrees_with_pandas(service, op, "float64")


def test_gaps_follow_an_index(service):
    test_propagation.test_a_missing_truth_selects_nothing_and_a_missing_position_gives_a_gap(service)
    test_propagation.test_a_write_closes_gaps_and_opens_them(test_propagation.A)


@pytest.mark.parametrize("name", sampled(masked_gradients.FUNCTIONS, 1))
def test_derivatives_ignore_the_gaps(name):
    masked_gradients.test_first_and_second_derivatives_ignore_the_gaps(name)
