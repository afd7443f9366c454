"""Every differentiable op, against PyTorch and against finite differences."""

import itertools

import numpy as np
import pytest

from tensord.spec import dtypes
from tests.ops.records import RECORDS
from tests.service.autograd.cases import cases_by_op
from tests.service.autograd.harness import Ours, PyTorch, derivatives, direction_at, on, point_of
from tests.support.devices import DEVICES, PLUG_INS, supports
from tests.support.sampling import some

STEP = 1e-6
NARROW = ["float32", "float16", "bfloat16"]
# One op for each kind of task graph. The rules are made of ops, so they are the same on every device.
ON_CLUSTER = ["cummin", "cumsum", "max", "getitem", "concat", "broadcast_to", "where", "matmul"]
ON_CLUSTER += [name for name, record in RECORDS.items() if record.gradient]


def wide_cases():
    for op in cases_by_op():
        yield from ((device, op, 0) for device in DEVICES if device != "cluster" or op in ON_CLUSTER)
        for device, seed in itertools.product(["cpu", "cuda"], [1, 2, 3]):
            yield pytest.param(device, op, seed, marks=pytest.mark.full)


def narrow_cases():
    for number, op in enumerate(cases_by_op()):
        for device, dtype in itertools.product(["cpu", "cuda", *PLUG_INS], NARROW):
            if supports(device, dtype):
                yield device, op, dtype
        yield "xla", op, NARROW[number % len(NARROW)]  # each costs a compilation


def assert_close(what, found, expected, tolerance):
    assert np.isfinite(expected).all(), f"{what}: the reference is not finite"
    bound = tolerance * np.abs(expected).max(initial=0.1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=bound, err_msg=what)


def eps_of(point):
    return max(float(dtypes.finfo(x.dtype).eps) for x in point)


def check_each(cases, check):
    failures = []
    for number, case in enumerate(cases):
        try:
            check(case)
        except Exception as error:
            failures.append(f"case {number}, {case.op}({case.sample}): {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.sampled(45, xla=2, torch=4, strict=4, cluster=0)
@pytest.mark.parametrize(("device", "op", "seed"), list(wide_cases()), indirect=["device"])
def test_first_and_second_derivatives_agree_with_pytorch_and_finite_differences(op, device, seed):
    def check(case):
        point = point_of(case)
        found, expected = (derivatives(library, case, point, 2) for library in (ours, PyTorch()))
        assert np.isfinite(found[2]).all()
        expected[2] = np.where(np.isnan(expected[2]), found[2], expected[2])  # where PyTorch's rule divides by a zero
        for order in range(3):
            assert_close(f"order {order}", found[order], expected[order], max(1e-10, 8 * eps_of(point)))
        # Finite differences check the rule itself, which no device changes.
        if device in ("cpu", "cuda") and case.is_smooth and all(x.dtype == float for x in point):
            direction = direction_at(point)
            ahead, behind = (
                derivatives(ours, case, [np.asarray(x + step * d) for x, d in zip(point, direction, strict=True)], 1)
                for step in (STEP, -STEP)
            )
            slopes = found[1] @ np.concatenate([d.ravel() for d in direction]), found[2]
            for order, slope in enumerate(slopes):
                assert_close(
                    f"differences of order {order + 1}", slope, (ahead[order] - behind[order]) / (2 * STEP), 1e-5
                )

    with on(device) as upload:
        ours = Ours(upload)
        cases = cases_by_op(seed)[op]
        check_each(some(cases, 1, in_full_pass=2) if device in ("xla", "cluster") else cases, check)


@pytest.mark.sampled(60, xla=2, torch=12, strict=4)
@pytest.mark.parametrize(("device", "op", "dtype"), list(narrow_cases()), indirect=["device"])
def test_a_narrow_gradient_keeps_its_dtype_and_is_near_the_wide_one(op, device, dtype):
    def check(case):
        point = [x.astype(dtypes.BY_NAME[dtype]) for x in point_of(case)]
        found, expected = (derivatives(library, case, point, 1)[1] for library in (Ours(upload), PyTorch()))
        assert_close(dtype, found, expected, (32 if dtype == "float32" else 4) * eps_of(point))

    with on(device) as upload:
        check_each(cases_by_op()[op][:1], check)
