"""Chains of small elementwise ops take a short way at both ends, and write over their intermediate results."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord as td

pytestmark = pytest.mark.usefixtures("service")

_UNARY = ["negative", "positive", "abs", "floor", "square", "sign"]
_BINARY = ["add", "subtract", "multiply", "maximum"]
_RECENT = st.sampled_from([-1, -1, -1, -2, 0, 1, 2, 3])
_STEP = st.tuples(st.sampled_from(_UNARY + _BINARY), _RECENT, _RECENT | st.just(None), st.booleans())


def _results(xp, inputs, steps):
    """The inputs, the last result, and those that the steps ask to hold."""
    values, held = list(inputs), list(inputs)
    for name, first, second, is_held in steps:
        operands = [values[first], *([] if name in _UNARY else [3 if second is None else values[second]])]
        values.append(getattr(xp, name)(*operands[:: 1 if first % 2 else -1]))
        held += values[-1:] * (is_held and first == -2)
    return [*held, values[-1]]


@given(st.sampled_from([("int8", "int32"), ("float32", "float64")]), st.lists(_STEP, min_size=1, max_size=40))
def test_a_chain_gives_numpys_results_and_changes_nothing_that_is_held(dtypes, steps):
    square = np.arange(-4, 5).reshape(3, 3).astype(dtypes[0])
    local = [square[0], square.astype(dtypes[1]), square.T, square]
    remote = [td.asarray(square[0]), td.asarray(local[1]), td.asarray(square).T, td.asarray(square)]
    td.sync(*remote)
    with np.errstate(all="ignore"):
        expected = _results(np, local, steps)
    for found, wanted in zip(_results(td, remote, steps), expected, strict=True):
        np.testing.assert_array_equal(td.concat([found]).numpy(), wanted, strict=True)  # not the SDK's own copy


def test_a_chain_is_promoted_by_a_tensor_of_the_same_width_or_by_a_scalar():
    x = td.asarray([1, 2], dtype=td.int8)
    found = ((x > 1) - x).tolist(), (x * 2 + 0.5).tolist()  # an assert would hold the intermediate results
    assert found == ([-1, -1], [2.5, 4.5])


def test_a_complex_product_is_rounded_as_numpy_rounds_it():
    a, b = np.array([0.1 + 0.1j]), np.array([0.1 - 0.1j])
    found = -td.asarray(a) * td.asarray(b)
    assert found.tolist() == (-a * b).tolist()


def test_a_chain_leaves_what_a_gradient_needs():
    x, scale = td.asarray([1.0, 2.0]), td.asarray([3.0, 4.0])
    found = td.grad(lambda x: td.sum(td.exp(x * (scale + 1)) * 2 + 1))(x)
    np.testing.assert_allclose(found.numpy(), 2 * np.array([4, 5]) * np.exp([4, 10]))


def test_a_chain_takes_on_the_missing_values_of_an_operand():
    random_masked = td.asarray(np.ma.array([1.0, 2.0], mask=[False, True]))
    found = (td.asarray([1.0, 1.0]) * 2 + random_masked) * 2
    assert found.tolist() == [6, None]
