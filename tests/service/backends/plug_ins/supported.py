"""Which of the suites' cases a device can hold. The standard has no half precision, so `strict` has none."""

import numpy as np
import pytest

from tests.support.arrays import BFLOAT16

HALVES = (np.dtype("float16"), BFLOAT16)


def holds(device, *dtypes):
    return device != "strict" or not any(np.dtype(dtype) in HALVES for dtype in dtypes)


def sampled(cases, count, always=()):
    """A seeded sample, and the rest for the full pass."""
    cases = list(cases)
    chosen = set(np.random.default_rng(len(cases)).permutation(len(cases))[:count])
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[] if is_chosen else [pytest.mark.full])
        for position, case in enumerate(cases)
        for is_chosen in [position in chosen or case in always]
    ]
