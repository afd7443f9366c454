"""Augmented assignment and attributes, held to what the same statements do in NumPy."""

import numpy as np
import pytest

import tensord as td

pytestmark = pytest.mark.usefixtures("service")

ZERO_DIMENSIONAL = {
    "element": lambda xp, x: x[0, 1],
    "element of a view": lambda xp, x: x.T[1][0],
    "element at a computed index": lambda xp, x: x[0][xp.argmax(x[1])],
    "iterated element": lambda xp, x: next(iter(x[0])),
    "unstacked element": lambda xp, x: xp.unstack(x[0])[0],
    "sum": lambda xp, x: x.sum(),
    "mean": lambda xp, x: xp.mean(x),
    "norm": lambda xp, x: xp.linalg.vector_norm(x),
    "determinant": lambda xp, x: xp.linalg.det(x),
    "dot product": lambda xp, x: x[0] @ x[1],
    "arithmetic on 0-d": lambda xp, x: xp.asarray(1.0) * 2,
    "cast element": lambda xp, x: x[0, 0].astype(xp.float32),
    "copied element": lambda xp, x: x[0, 0].copy(),
    "real part of an element": lambda xp, x: (x * 1j)[0, 0].real,
    "element of 0-d": lambda xp, x: xp.asarray(1.0)[()],
    "asarray": lambda xp, x: xp.asarray(1.0),
    "array copy of an element": lambda xp, x: xp.asarray(x[0, 0], copy=True),
    "zeros": lambda xp, x: xp.zeros(()),
    "zeros_like an element": lambda xp, x: xp.zeros_like(x[0, 0]),
    "cast 0-d": lambda xp, x: xp.zeros(()).astype(xp.float32),
    "where": lambda xp, x: xp.where(x[0, 0] > 0, x[0, 1], 0.0),
    "view with an ellipsis": lambda xp, x: x[0, 1, ...],
    "reshaped view": lambda xp, x: x[:1, :1].reshape(()),
    "view of an element": lambda xp, x: x.sum()[...],
}


@pytest.mark.parametrize("name", ZERO_DIMENSIONAL)
def test_a_scalar_rebinds_and_a_0d_array_is_written_to(name):
    def run(xp):
        x = xp.asarray([[1.0, 2.0], [3.0, 5.0]])
        t = first = ZERO_DIMENSIONAL[name](xp, x)
        history = []
        for _ in range(3):
            t += 1
            history.append(t)
        t *= 2
        return [float(value) for value in (first, *history, t, *x.ravel())]

    assert run(td) == pytest.approx(run(np))


def test_a_scalar_may_change_its_dtype_and_shape_and_writes_go_back_into_the_array():
    def run(xp):
        x = xp.asarray([1, 2, 3])
        total, first = x.sum(), x[0]
        total /= 4
        first += x
        x[1] += 10
        for element in x:
            element += 100
        return total.tolist(), first.tolist(), x.tolist()

    assert run(td) == run(np)


@pytest.mark.parametrize("term", [0.5, np.nan])
def test_an_augmented_assignment_to_an_integer_element_does_not_truncate(term):
    x = td.asarray([1, 2])
    with pytest.raises(td.DTypeError, match="cannot be written to int64"):
        x[0] += term
    assert x.tolist() == [1, 2]


def test_a_write_to_a_view_of_a_scalar_leaves_the_scalar_alone():
    def run(xp):
        total = xp.asarray([1, 2]).sum()
        for view in (total[None], total.reshape(1), total[...]):
            view += 1
        return int(total)

    assert run(td) == run(np)


def test_the_value_of_a_gradient_rebinds():
    value, _ = td.value_and_grad(td.sum)(td.ones(2))
    first = value
    value += 1
    assert (first.item(), value.item()) == (2, 3)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [("shape", (2, 2), "reshape"), ("dtype", td.int8, "astype"), ("device", "xla", "to_device")],
)
def test_an_attribute_cannot_be_changed_apart_from_the_data(name, value, advice):
    for x in (td.arange(4), td.arange(8)[:4]):
        with pytest.raises(AttributeError, match=advice):
            setattr(x, name, value)
        with pytest.raises(AttributeError):
            delattr(x, name)
        assert (x.shape, x.dtype, x.device, x.tolist()) == ((4,), td.int64, "cpu", [0, 1, 2, 3])
