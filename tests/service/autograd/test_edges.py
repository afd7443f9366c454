"""Gradients where a plain formula overflows, cancels or divides by zero, and where PyTorch's is no reference."""

import numpy as np
import pytest
import torch

from tensord.spec import dtypes
from tensord.spec.ops import OPS, gradients
from tensord.spec.program import Program, Step
from tests.service.autograd.harness import on
from tests.support.devices import on_devices, runner_for, skip_unless_supported

NAN, INF = np.nan, np.inf


def gradient_of_sum(device, op, x, *args, **kwargs):
    with on(device) as upload:
        x = gradients.track(upload(x))
        results = OPS[op].function(x, *args, **kwargs)
        [found] = gradients.grad((results[0] if isinstance(results, tuple) else results).sum(), (x,))
        assert found.dtype == x.dtype
        return found.numpy().astype(float)


@pytest.mark.sampled(xla=3, cluster=0)
@pytest.mark.parametrize(
    ("op", "x", "args", "expected"),
    [
        ("cummin", [2, NAN, 1, NAN, 0], (0,), [1, 2, 0, 2, 0]),
        ("cummax", [-INF, -INF, INF, 1], (0,), [1, 1, 2, 0]),
        ("logcumsumexp", [-INF, -INF, 0, -INF], (0,), [0, 0, 2, 0]),
        ("logcumsumexp", [1, INF, 2], (0,), [1, NAN, 0]),
        ("cumprod", [0, 1e200, 1e200, 1e200, 2], (0,), [INF, 0, 0, 0, 0]),
        ("max", [1, NAN, NAN], (), [0, 0.5, 0.5]),
        ("std", [2, 2, 2], (), [0, 0, 0]),
        ("linalg.vector_norm", [0, 0], (), [0, 0]),
        ("linalg.matrix_norm", [[0, 0]], (), [[0, 0]]),
        ("linalg.det", np.diag([1, 1, 0]), (), np.diag([0, 0, 1])),
        ("linalg.det", np.zeros((3, 3)), (), np.zeros((3, 3))),
        ("linalg.eigvalsh", np.eye(2), (), np.eye(2)),
        ("atan2", [0], (0.0,), [0]),
        ("sqrt", [0], (), [INF]),
    ],
)
def test_the_gradient_at_a_special_point(device, op, x, args, expected):
    np.testing.assert_allclose(gradient_of_sum(device, op, np.array(x, float), *args), expected, atol=1e-14)


@pytest.mark.sampled(xla=2)
@on_devices(without=["cluster"])
@pytest.mark.parametrize(
    ("op", "dtype", "x", "args"),
    [
        ("logcumsumexp", "bfloat16", [200, 201, 199, 200], (0,)),
        ("logcumsumexp", "float32", [3e6, 3e6 + 1, 3e6 - 1], (0,)),
        ("cumprod", "float16", [2**-14, 2**-14, 2**14, 2**13], (0,)),
        ("cumsum", "bfloat16", [1] * 1000, (0,)),
        ("prod", "float16", [300, 300, 0.01, 0.02], ()),
        ("asinh", "float16", [300, -1000], ()),
        ("atanh", "bfloat16", [0.97, -0.91], ()),
        ("atan2", "float16", [300, 2], (400.0,)),
        ("log10", "float16", [30000], ()),
        ("linalg.vector_norm", "float16", [3 * 2**-20, 4 * 2**-20], ()),
        ("linalg.det", "float16", [[2**-17, 0], [0, 8]], ()),
    ],
)
def test_a_narrow_dtype_does_not_overflow_or_cancel_on_the_way(device, op, dtype, x, args):
    skip_unless_supported(device, dtype)
    x = np.array(x, dtypes.BY_NAME[dtype])
    wide = torch.tensor(x.astype(float), requires_grad=True)
    function = getattr(torch.linalg if "." in op else torch, op.rpartition(".")[2])
    function(wide, *[torch.tensor(arg).double() if isinstance(arg, float) else arg for arg in args]).sum().backward()
    limits = dtypes.finfo(x.dtype)
    found = gradient_of_sum(device, op, x, *args)
    np.testing.assert_allclose(found, wide.grad, rtol=float(limits.eps), atol=float(limits.smallest_subnormal))


@pytest.mark.sampled(cpu=3, xla=0)
@on_devices("cpu", "cuda", "xla")
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("op", ["cummin", "cumsum", "cumprod", "logcumsumexp"])
def test_a_scan_that_is_shared_among_threads(device, op, dim):
    x = np.random.default_rng(0).uniform(0.9, 1.1, (601, 450))
    theirs = torch.tensor(x, requires_grad=True)
    results = getattr(torch, op)(theirs, dim)
    (results[0] if op == "cummin" else results).sum().backward()
    np.testing.assert_allclose(gradient_of_sum(device, op, x, dim), theirs.grad, rtol=1e-9)


@on_devices(without=["cluster"])
def test_no_step_reuses_the_memory_of_what_the_tape_holds(device):
    """`c` and `a` are large, and are last named long before the backward pass reads them."""
    steps = [
        ("exp", {"x": "k"}, "c"),
        ("multiply", {"x1": "x", "x2": "c"}, "p"),
        ("negative", {"x": "c"}, "unused"),
        ("exp", {"x": "p"}, "a"),
        ("stop_gradient", {"x": "a"}, "held"),
        ("square", {"x": "a"}, "b"),
        ("add", {"x1": "held", "x2": 1.0}, "also unused"),
        ("sin", {"x": "k"}, "seed"),
        ("add", {"x1": "b", "x2": "x"}, "y"),
        ("grad", {"y": "y", "wrt": ("x",), "cotangent": "seed"}, "slope"),
    ]
    x, k = np.random.default_rng(0).uniform(-1, 1, (2, 5000))
    steps = [Step(OPS[op], OPS[op].complete(arguments), [out]) for op, arguments, out in steps]
    with on(device):
        found = (
            runner_for(device)
            .run(Program({"x": x, "k": k}, steps, ["slope"], device, requires_grad=["x"]))
            .outputs["slope"]
        )
    np.testing.assert_allclose(found, np.sin(k) * (2 * np.exp(k) * np.exp(2 * x * np.exp(k)) + 1), rtol=1e-12)


@on_devices(without=["cluster"])
def test_of_the_values_written_to_one_position_only_the_one_that_stays_has_a_gradient(device):
    with on(device) as upload:
        values = gradients.track(upload([1.0, 2.0, 3.0, 4.0]))
        written = OPS["setitem"].function(upload(np.zeros(3)), (upload([2, 0, 2, -1]),), values)
        [found] = gradients.grad(written.sum(), (values,))
        assert found.numpy().tolist() == np.isin([1, 2, 3, 4], written.numpy()).tolist()
