"""Special cases that NumPy gets wrong, with the values that the Array API standard gives them."""

from math import inf, nan

import numpy as np
import pytest

CASES = [
    (
        "floor_divide",
        {"x1": [inf, -inf, inf, 1.0, -1.0], "x2": [2.0, 2.0, -2.0, -inf, inf]},
        [inf, -inf, -inf, -0.0, -0.0],
    ),
    ("pow", {"x1": [-inf, -0.0, 4.0], "x2": 0.5}, [inf, 0.0, 2.0]),
    ("expm1", {"x": [complex(-0.0, 0), complex(inf, 0), complex(nan, 0)]}, [0j, complex(inf, 0), complex(nan, 0)]),
    ("tanh", {"x": [complex(inf, 2), complex(inf, -2)]}, [complex(1, 0), complex(1, -0.0)]),
]


@pytest.mark.parametrize(("op", "arguments", "expected"), CASES)
def test_a_special_case_has_the_standards_value_and_sign(service, op, arguments, expected):
    assert repr(service.call(op, **arguments).tolist()) == repr(np.array(expected).tolist())
