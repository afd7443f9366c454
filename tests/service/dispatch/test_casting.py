"""The casts that the dispatcher applies to operands."""

from types import SimpleNamespace

import pytest

from tensord.spec.dtypes import float32, float64, int64
from tensord_service.dispatch.casting import Operands, needs_dynamic_casting


@pytest.mark.parametrize(
    ("results", "inputs", "outputs", "expected"),
    [
        ([float32], [float32, int64], [float32], False),
        ([float32], [float64, int64], [float32], True),
        ([float32], [float32, float32], [float32], True),
        ([float32], [int64, float32], [float32], True),
        ([float32], [float32, int64], [float64], True),
        ([float32, int64], [float32, int64], [float32, float32], True),
        ([], [float32, int64], [float64], False),
        ([], [float32, int64], [], False),
        ([], [float32, float64], [], True),
    ],
)
def test_a_cast_is_needed_where_any_dtype_differs_from_the_declared_one(results, inputs, outputs, expected):
    kernel = SimpleNamespace(arguments=[float32, int64], results=results)
    assert needs_dynamic_casting(kernel, Operands(inputs, outputs)) is expected


def test_the_wrong_number_of_operands_is_an_error():
    with pytest.raises(ValueError, match="not as many"):
        needs_dynamic_casting(SimpleNamespace(arguments=[float32], results=[]), Operands([float32, float32]))
