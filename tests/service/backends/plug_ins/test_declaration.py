"""What each field of a declaration does, and what becomes of a library's lacks and a kernel's faults."""

import sys
from types import SimpleNamespace

import array_api_compat.numpy
import numpy as np
import pytest

import tensord as td
from tensord.spec.buffers import BufferPool
from tensord.spec.ops import OPS
from tensord.spec.program import ModeSpec, Program, Step
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.plug_ins.backend import PlugInBackend
from tensord_service.backends.plug_ins.device import PlugInDevice
from tensord_service.engine.runner import Runner
from tensord_service.plug_in import Device

NUMPY = "array_api_compat.numpy"
X = np.array([3.0, 1.0, 2.0])


def device(**fields):
    """A function that runs an op on such a device, and gives its first result and its trace."""
    cpu, plug_in = CpuBackend(BufferPool(0), 1), PlugInDevice("mine", "my-package", Device(key="PrivateUse1", **fields))
    runner = Runner([cpu, PlugInBackend(plug_in, cpu)])

    def call(op, **arguments):
        arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        step = Step(OPS[op], OPS[op].complete({**arguments, **{name: name for name in arrays}}), None)
        outcome = runner.run(Program(arrays, [step], None, "mine", [ModeSpec("trace")]))
        return next(iter(outcome.outputs.values())), outcome.reports["trace"][0]

    call.describe = plug_in.describe
    return call


@pytest.fixture
def numpy_with(monkeypatch):
    def namespace(**changes):
        functions = {name: getattr(array_api_compat.numpy, name) for name in dir(array_api_compat.numpy)}
        monkeypatch.setitem(sys.modules, "changed", SimpleNamespace(**{**functions, **changes}))
        return "changed"

    return namespace


def test_a_function_that_the_namespace_lacks_is_named(numpy_with):
    call = device(namespace=numpy_with(hypot=None, linalg=None))
    with pytest.raises(td.MissingKernelError, match="hypot: the namespace of the device mine has no hypot"):
        call("hypot", x1=X, x2=1)
    with pytest.raises(td.MissingKernelError, match="has no linalg"):
        call("linalg.inv", x=np.eye(2))


def test_the_cpu_steps_in_only_where_that_is_asked_for_and_it_shows(numpy_with):
    def lacking(x):
        raise NotImplementedError("not for float64")

    with pytest.raises(td.MissingKernelError, match="sqrt: the device mine cannot do this: not for float64"):
        device(namespace=numpy_with(sqrt=lacking))("sqrt", x=X)
    call = device(namespace=numpy_with(sqrt=lacking), cpu_fallback=True)
    out, entry = call("sqrt", x=X**2)
    assert (out.tolist(), entry["passed_to"], call.describe()["cpu_fallbacks"]) == ([3, 1, 2], "cpu", {"sqrt": 1})


def test_without_a_namespace_the_cpu_is_the_tables_fallback():
    call = device(kernels={"abs": np.abs}, from_numpy=np.asarray, cpu_fallback=True)
    out, entry = call("cumsum", x=X, dim=0)
    assert (out.tolist(), entry["kernel"]) == ([3, 4, 6], "fallback: cpu")
    assert call("arange", start=3)[0].tolist() == [0, 1, 2]
    with pytest.raises(td.OutOfRangeError, match="index 3 is out of range"):
        call("take", x=X, indices=np.array([3]))


def test_a_scan_is_refused_where_its_wide_accumulator_is_missing():
    call = device(namespace=NUMPY, dtypes=["bool", "int64", "float32"])
    assert call("cummin", x=X.astype("float32"), dim=0)[0].tolist() == [3, 1, 1]
    with pytest.raises(td.DTypeError, match="cumsum: the device mine has no float64; it has bool, int64, float32"):
        call("cumsum", x=X.astype("float32"), dim=0)


def test_more_dims_than_the_namespace_has_are_refused(numpy_with):
    numpy_info = array_api_compat.numpy.__array_namespace_info__()
    info = SimpleNamespace(
        dtypes=numpy_info.dtypes, capabilities=lambda: {**numpy_info.capabilities(), "max dimensions": 4}
    )
    call = device(namespace=numpy_with(__array_namespace_info__=lambda: info))
    for op, arguments in [("abs", {"x": np.ones([1] * 5)}), ("zeros", {"shape": [1] * 5})]:
        with pytest.raises(td.TooLargeError, match="the device mine takes at most 4 dims, not 5"):
            call(op, **arguments)


def test_a_factorization_that_gives_nan_has_failed(numpy_with):
    call = device(namespace=numpy_with(linalg=SimpleNamespace(inv=lambda x: x * np.nan)))
    with pytest.raises(td.LinAlgError, match="a matrix is singular"):
        call("linalg.inv", x=np.ones((2, 2)))


def test_a_kernel_gets_the_ops_arguments_with_the_dtype_settled():
    seen = []
    kernels = {"sum": lambda *args, **kwargs: seen.append((args, kwargs)) or NotImplemented}
    out, entry = device(namespace=NUMPY, kernels=kernels)("sum", x=np.array([200, 100], np.uint8))
    [((x,), settings)] = seen
    assert (x.tolist(), settings) == ([200, 100], {"axis": None, "dtype": np.uint64, "keepdims": False})
    assert (out, entry["passed_to"]) == (300, f"namespace {NUMPY}")


def test_an_elementwise_kernel_computes_half_precision_in_float32():
    seen = []
    call = device(namespace=NUMPY, kernels={"add": lambda *operands: seen.extend(operands) or np.add(*operands)})
    out, _ = call("add", x1=X.astype("float16"), x2=0.1)
    assert ([x.dtype for x in seen], seen[1]) == ([np.float32] * 2, np.float32(0.1))
    np.testing.assert_array_equal(out, X.astype("float16") + np.float16(0.1), strict=True)


def test_a_kernel_may_take_a_composite_or_leave_it_to_its_definition():
    call = device(namespace=NUMPY, kernels={"flip": lambda x, *, axis: x[::-1] if axis == 0 else NotImplemented})
    (direct, first), (defined, second) = call("flip", x=X, axis=0), call("flip", x=X)
    assert direct.tolist() == defined.tolist() == [2, 1, 3]
    assert (first.get("passed_to"), second["passed_to"]) == (None, "its definition")


@pytest.mark.parametrize("kernel", [lambda x: x[1:], lambda x: x.astype("float32"), lambda x: (x, x), lambda x: None])
def test_a_result_that_breaks_the_ops_rule_never_reaches_the_caller(kernel, caplog):
    with pytest.raises(td.ServiceError):
        device(namespace=NUMPY, kernels={"exp": kernel})("exp", x=X)
    assert "my-package gave" in caplog.text


def test_a_library_that_does_not_start_makes_its_device_unavailable():
    with pytest.raises(td.DeviceError, match=r"the device mine, of my-package, did not start: .*nothing"):
        device(namespace="numpy:nothing")("abs", x=X)
