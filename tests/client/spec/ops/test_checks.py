"""A check on the service names the first offending value, and does not copy the tensor that it guards."""

import numpy as np
import pytest

import tensord as td
from tensord.spec.ops.checks import checked
from tests.support.devices import on_devices


def test_the_error_names_the_first_offending_value(device_service):
    x = td.asarray(np.array([[1, 5], [-3, -7]]))
    with pytest.raises(td.OutOfRangeError, match="found -3, and"):
        checked(x, x > 0, "found {}, and" + "so on" * 200, "out_of_range", x).numpy()


def test_a_tensor_without_elements_passes(device_service):
    x = td.zeros((0, 3))
    assert checked(x, x > 0, "found {}", values=x).numpy().shape == (0, 3)


@on_devices(without=["cluster"])  # A tensor that is large enough to be overwritten would have too many chunks.
def test_a_write_to_a_checked_tensor_leaves_its_operand_alone(device_service):
    x = td.arange(300_000.0) * 1
    y = checked(x, td.asarray(True), "never") + 1
    td.sync(x, y)
    np.testing.assert_array_equal(x.numpy(), np.arange(300_000.0))
    np.testing.assert_array_equal(y.numpy(), np.arange(300_000.0) + 1)


def test_a_check_needs_no_memory_for_its_result(service):
    def peak(function):
        return td.explain(function(td.placeholder("x", (1_000_000,), td.float64))).peak_bytes

    assert peak(lambda x: checked(x, td.asarray(True), "never").sum()) < peak(lambda x: x.sum()) + 1000
