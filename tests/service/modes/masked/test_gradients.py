"""The gradient at a missing element is zero. Elsewhere it is PyTorch's for the present elements alone."""

import numpy as np
import pytest
import torch

import tensord as td
from tensord.spec.ops import OPS
from tests.support.devices import on_devices
from tests.support.masked_arrays import random_masked

pytestmark = pytest.mark.usefixtures("service")
MASK = np.array([1, 1, 0, 0, 1, 0, 1, 1, 0, 0, 1], bool)
WILD = [np.nan, np.inf, 0, -np.inf, -5, 1]
PRESENT = np.array([0.7, 0.3, 0.9, 0.2, 0.5])

FUNCTIONS = {
    **{op: (lambda xp, x, op=op: getattr(xp, op)(x, 0).values) for op in ("cummin", "cummax")},
    **{op: (lambda xp, x, op=op: getattr(xp, op)(x, 0)) for op in ("cumsum", "cumprod", "logcumsumexp")},
    **{op: (lambda xp, x, op=op: getattr(xp, op)(x, 0)) for op in ("softmax", "log_softmax", "logsumexp")},
    **{op: (lambda xp, x, op=op: getattr(xp, op)(x)) for op in ("sum", "prod", "min", "max", "mean")},
    **{op: (lambda xp, x, op=op: getattr(xp, op)(x, correction=1)) for op in ("var", "std")},
    **{op: (lambda xp, x, op=op: getattr(xp, op)(x)) for op in ("log", "sqrt", "atanh", "sigmoid", "relu", "rsqrt")},
    "norm": lambda xp, x: xp.linalg.vector_norm(x),
    "drawdown": lambda xp, x: xp.min(x / xp.cummax(x, 0).values),
    "power": lambda xp, x: x**x / xp.sum(x),
    "where": lambda xp, x: xp.where(x > 0.4, xp.log(x), x * x),
    "reversed": lambda xp, x: (
        td.logcumsumexp(x, 0, reverse=True) if xp is td else torch.logcumsumexp(x.flip(0), 0).flip(0)
    ),
}


@pytest.mark.sampled(xla=1, torch=1, strict=1)
@on_devices(without=["cuda", "cluster"])
@pytest.mark.usefixtures("device_service")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives_ignore_the_missing_values(name):
    def loss(xp, x):
        return xp.sum(xp.sin(FUNCTIONS[name](xp, x)))

    data = np.empty(len(MASK))
    data[MASK], data[~MASK] = WILD, PRESENT
    leaf = torch.tensor(PRESENT, requires_grad=True)
    [first] = torch.autograd.grad(loss(torch, leaf), leaf, create_graph=True)
    [second] = torch.autograd.grad(first.square().sum(), leaf)
    for x, close in ((np.ma.array(data, mask=MASK), lambda x: x), (data, lambda x: td.with_mask(x, td.asarray(MASK)))):
        slope = td.grad(lambda x, close=close: loss(td, close(x)))
        curve = td.grad(lambda x, slope=slope: td.sum(td.square(slope(x))))
        for got, expected in ((slope(x).numpy(), first), (curve(x).numpy(), second)):
            assert type(got) is np.ndarray
            assert got[MASK].tolist() == [0] * MASK.sum()
            np.testing.assert_allclose(got[~MASK], expected.detach(), atol=1e-12)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.family == "scans" and not op.is_composite])
def test_a_line_without_a_value_spoils_no_gradient_in_segments_or_through_a_carry(name):
    def loss(x, scan=OPS[name].function):
        head = scan(x[:3], 0, reset=td.asarray([[False], [False], [True]]), carry=True)
        return td.sum(head[0]) + td.sum(scan(x[3:], 0, carry=head.carry)[0])

    x = random_masked((7, 4))
    x += np.random.default_rng(0).random(x.shape) / 2  # no ties
    slope, steps = td.grad(loss)(x).numpy(), np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    changes = [(loss(td.asarray(x + step)) - loss(td.asarray(x - step))) / 2e-6 for step in steps]
    np.testing.assert_allclose(slope.ravel(), td.stack(changes).numpy(), atol=1e-6, equal_nan=False)


def test_a_plain_operand_gets_nothing_from_the_missing_values_of_the_other():
    x = random_masked((5, 4))
    slope = td.grad(lambda w: td.sum(td.asarray(x) * w))(np.ones(4))
    assert slope.tolist() == x.filled(0).sum(0).tolist()


@pytest.mark.parametrize(("op", "limit"), [("min", np.inf), ("max", -np.inf)])
def test_a_missing_value_takes_no_share_of_an_extreme(op, limit):
    assert td.grad(OPS[op].function)(np.ma.array([limit, 0], mask=[0, 1])).tolist() == [1, 0]


def test_a_masked_tensor_is_another_than_its_data(http):
    steps = [
        {"op": "with_mask", "args": {"x": "x", "mask": [False, True]}, "out": ["m"]},
        {"op": "concat", "args": {"arrays": ["x", "m"]}, "out": ["both"]},
        {"op": "sum", "args": {"x": "both"}, "out": ["y"]},
        {"op": "grad", "args": {"y": "y", "wrt": ["x", "m"]}, "out": ["dx", "dm"]},
    ]
    program = {"inputs": {"x": {"data": [1.0, 2.0], "requires_grad": True}}, "steps": steps, "fetch": ["dx", "dm"]}
    assert [out["data"] for out in http.post("/v1/run", json=program).json()["outputs"].values()] == [[2, 1], [1, 0]]
