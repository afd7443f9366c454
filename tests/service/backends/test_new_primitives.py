"""A new primitive runs on every backend from its definition and its one Array API kernel."""

import math
from contextlib import closing

import numpy as np
import pytest

import tensord as td
from tensord.spec import dtypes
from tensord.spec.buffers import BufferPool
from tensord.spec.ops import BACKEND_OPS, OPS
from tensord.spec.ops.definition import Tag, op_of, primitive
from tensord.spec.ops.elementwise import Elementwise
from tensord.spec.ops.reductions import reduced_shape
from tensord.spec.program import ModeSpec, Program, Step
from tensord.spec.tensor import Axes, Operand, TensorType
from tensord_service.backends import installed
from tensord_service.backends.plug_ins.backend import PlugInBackend
from tensord_service.backends.plug_ins.device import PlugInDevice
from tensord_service.engine.dry_run import DryRun
from tensord_service.engine.runner import Runner
from tensord_service.kernels import array_api
from tensord_service.plug_in import Device

X = np.array([[3.0, -1.0, 2.0], [0.5, 4.0, -6.0]], np.float32)


@primitive(Elementwise(dtypes.to_inexact), Tag.POINTWISE, x1=[1.0], x2=2.0)
def squared_difference(x1: Operand, x2: Operand) -> td.Tensor:
    """An elementwise op that no array library has."""


@primitive(Elementwise(dtypes.to_inexact), Tag.POINTWISE, x=[1.0])
def rectify(x: td.Tensor) -> td.Tensor:
    """An elementwise op whose kernel reads its operand's values, and may return the operand itself."""


@primitive(lambda x, slope: (TensorType(x.shape, x.dtype),), Tag.POINTWISE, x=[1.0], slope=0.5)
def leak(x: td.Tensor, slope: float) -> td.Tensor:
    """A pointwise op with a setting."""


def reduction_rule(x, axis, keepdims):
    return (TensorType(reduced_shape(x.shape, axis, keepdims), x.dtype),)


@primitive(reduction_rule, Tag.REDUCTION, x=[1.0])
def peak_to_peak(x: td.Tensor, *, axis: Axes = None, keepdims: bool = False) -> td.Tensor:
    """A reduction."""


@primitive(lambda x, fill: (TensorType((2 * x.shape[0], *x.shape[1:]), x.dtype),), x=[1.0], fill=0.0)
def pad_rows(x: td.Tensor, fill: Operand) -> td.Tensor:
    """An op with no tag, and a scalar operand."""


KERNELS = {
    squared_difference: lambda ns, result, x1, x2: (x1 - x2) * (x1 - x2),
    rectify: lambda ns, result, x: ns.xp.where(x < 0, 0.0, x) if ns.xp.any(x < 0) else x,
    leak: lambda ns, result, x, slope: ns.xp.where(x < 0, x * slope, x),
    peak_to_peak: lambda ns, result, x, **settings: ns.xp.max(x, **settings) - ns.xp.min(x, **settings),
    pad_rows: lambda ns, result, x, fill: ns.xp.concat([x, ns.xp.broadcast_to(ns.cast(fill, result.dtype), x.shape)]),
}
CASES = {
    "squared_difference": ({"x1": "x", "x2": 2.0}, np.square(X - 2)),
    "rectify": ({"x": "x"}, np.maximum(X, 0)),
    "leak": ({"x": "x", "slope": 0.25}, np.maximum(X, X / 4)),
    "peak_to_peak": ({"x": "x", "axis": 1}, np.ptp(X, axis=1)),
    "pad_rows": ({"x": "x", "fill": 7.0}, np.pad(X, [(0, 2), (0, 0)], constant_values=7)),
}


@pytest.fixture
def runner(monkeypatch):
    ops = [op_of(function) for function in KERNELS]
    for op in ops:
        monkeypatch.setitem(OPS, op.name, op)
        monkeypatch.setitem(array_api.FUNCTIONS, op.name, KERNELS[op.function])

    backends = installed.backends(BufferPool(0))
    strict = PlugInDevice("strictest", "a-package", Device(key="PrivateUse3", namespace="array_api_strict"))
    BACKEND_OPS.extend(ops)
    try:
        with closing(Runner([*backends, PlugInBackend(strict, backends[0])])) as runner:
            yield runner
    finally:
        del BACKEND_OPS[-len(ops) :]


def step(name, out, **arguments):
    return Step(OPS[name], OPS[name].complete(arguments), [out])


def program(name, device, modes=()):
    return Program({"x": X}, [step(name, "y", **CASES[name][0])], None, device, [ModeSpec(mode) for mode in modes])


@pytest.mark.parametrize("device", ["cpu", "xla", "strictest"])
@pytest.mark.parametrize("modes", [(), ("trace",)], ids=["planned", "dispatched"])
@pytest.mark.parametrize("name", CASES)
def test_a_new_primitive_runs_on_each_device(runner, name, device, modes):
    result = runner.run(program(name, device, modes)).outputs["y"]
    np.testing.assert_array_equal(result, CASES[name][1], strict=True)


@pytest.mark.parametrize("name", CASES)
def test_a_new_primitive_runs_on_the_meta_key(runner, name):
    result, expected = DryRun(runner, program(name, "cpu"), {}).run()["y"], CASES[name][1]
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize("name", CASES)
def test_xla_compiles_a_new_kernel_unless_it_reads_values(runner, name):
    [entry] = runner.run(program(name, "xla", ["trace"])).reports["trace"]
    assert (entry.get("path") == "host") == (name == "rectify")
    assert runner.device("xla").describe()["executables"]["misses"] == (name != "rectify")


@pytest.mark.parametrize("size", [8, 1 << 12, 1 << 19])
def test_a_kernel_may_return_its_operand_without_a_later_op_overwriting_it(runner, size):
    steps = [step("rectify", "a", x="x"), step("sqrt", "b", x="a"), step("add", "y", x1="b", x2="x")]
    x = np.full(size, 5.0)
    result = runner.run(Program({"x": x}, steps, None, "cpu", [])).outputs["y"]
    assert (x == 5).all()
    assert (result == math.sqrt(5) + 5).all()
