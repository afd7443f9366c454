"""Special cases that NumPy or CuPy gets wrong, with the values that the Array API standard gives them."""

from math import inf, nan, pi

import numpy as np
import pytest

import tensord as td
from tests.support.devices import PLUG_INS, on_devices

CASES = [
    (
        "floor_divide",
        {"x1": [inf, -inf, inf, 1.0, -1.0], "x2": [2.0, 2.0, -2.0, -inf, inf]},
        [inf, -inf, -inf, -0.0, -0.0],
    ),
    ("pow", {"x1": [-inf, -0.0, 4.0], "x2": 0.5}, [inf, 0.0, 2.0]),
    ("expm1", {"x": [complex(-0.0, 0), complex(inf, 0), complex(nan, 0)]}, [0j, complex(inf, 0), complex(nan, 0)]),
    ("tanh", {"x": [complex(inf, 2), complex(inf, -2)]}, [complex(1, 0), complex(1, -0.0)]),
    ("tanh", {"x": [complex(0, inf), complex(-0.0, nan)]}, [complex(0, nan), complex(-0.0, nan)]),
    ("tan", {"x": [complex(inf, 0), complex(nan, -0.0)]}, [complex(nan, 0), complex(nan, -0.0)]),
    ("acosh", {"x": [complex(0, nan)]}, [complex(nan, pi / 2)]),
    ("expm1", {"x": [complex(2**-70, 2**-80), complex(1000, 0)]}, [complex(2**-70, 2**-80), complex(inf, 0)]),
    *[
        (name, {"x": [complex(-inf, nan), complex(nan, inf), complex(inf, 1)]}, [*[complex(inf, nan)] * 2, inf])
        for name in ("log", "log1p", "log2", "log10")
    ],
    ("log1p", {"x": [complex(-2, 0), complex(-2, -0.0)]}, [complex(0, pi), complex(0, -pi)]),
    ("log2", {"x": [0j]}, [complex(-inf, 0)]),
    ("floor_divide", {"x1": [1.0, 2.5, -1e-300], "x2": [0.1, 0.1, 1e300]}, [1 // 0.1, 2.5 // 0.1, -1.0]),
    ("remainder", {"x1": [1.0, 3.0, 7.0, 7.0], "x2": [0.1, -3.0, inf, -inf]}, [1 % 0.1, -0.0, 7.0, -inf]),
    *[
        ("nextafter", {"x1": np.array([0.0, -0.0], dtype), "x2": np.array([-0.0, 0.0], dtype)}, [-0.0, 0.0])
        for dtype in (td.float16, td.bfloat16, td.float32)
    ],
    ("nextafter", {"x1": np.zeros(1, td.bfloat16), "x2": np.full(1, 2**-130, td.bfloat16)}, [2**-133]),
    *[(name, {"x": [1.0, *[nan] * 999]}, 1) for name in ("argmax", "argmin")],
    *[(name, {"x": [[0, 1, nan, nan, nan], [1, 1, 1, 1, 1]], "axis": 1}, [2, 0]) for name in ("argmax", "argmin")],
]


@pytest.mark.sampled(xla=12, cluster=8)
@on_devices(without=PLUG_INS)
@pytest.mark.parametrize(("op", "arguments", "expected"), CASES)
def test_a_special_case_has_the_standards_value_and_sign(device_service, op, arguments, expected):
    assert repr(device_service.call(op, **arguments).tolist()) == repr(np.array(expected).tolist())
