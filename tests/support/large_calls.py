"""For every primitive, calls that are large enough for the pool and the threads."""

import numpy as np

import tensord as td
from tensord.spec.ops import OPS

SHAPE = (600, 520)
DTYPES = "float32", "float16", "int8", "complex64", "bool"
PRIMITIVES = [name for name, op in OPS.items() if not op.is_composite and op.family not in ("masks", "gradients")]


def _settings(name, x, rng):
    """Arguments beside the first tensor, for each variant."""
    op, rows = OPS[name], rng.integers(0, 500, 700)
    if op.family == "scans":
        reset = rng.random(SHAPE) < 0.01
        return [{"dim": 0}, {"dim": 1, "reverse": True}, {"dim": 1, "reset": reset, "carry": True}]
    if op.family == "reductions" or name in ("sort", "argsort"):
        return [{"axis": 0}, {"axis": 1}, {}]
    if op.family in ("elementwise", "linalg"):
        return [{}]
    if op.family == "fft":
        return [{"axis": 0}, {"n": 1009}]
    return {
        "astype": [{"dtype": "float64"}, {"dtype": "bool"}],
        "linear_recurrence": [{"dim": 0}, {"dim": 1, "reverse": True, "reset": x[:, :1] == 0}],
        "to_device": [{"device": "cpu"}],
        "reshape": [{"shape": [-1]}],
        "permute_dims": [{"axes": [1, 0]}],
        "broadcast_to": [{"shape": [2, *SHAPE]}],
        "repeat": [{"repeats": 2}, {"repeats": rows[:600] % 4, "axis": 0}, {"repeats": np.array([3])}],
        "getitem": [
            {"key": key} for key in (rows, x != 0, (rows[:, None], rows), (x[:, 0] != 0, slice(None, None, -1)))
        ],
        "setitem": [{"key": key, "value": x[0, 0]} for key in (rows, x != 0, (rows[:, None], rows), 3)]
        + [{"key": x != 0, "value": x[x != 0]}],
        "scatter_add": [{"dim": dim, "index": rng.integers(0, 500, SHAPE), "src": x} for dim in (0, 1)],
        "searchsorted": [{"x1": np.sort(x.ravel()), "x2": x}],
        "bincount": [{"x": x.ravel(), "weights": weights} for weights in (None, x.ravel())]
        + [{"x": rows[:9] * 1000, "minlength": 9}],
        "check": [{"condition": np.array(True), "message": "x is wrong"}],
        "philox": [{"seed": np.array(1), "shape": SHAPE, "dtype": dtype} for dtype in ("float32", "int64")],
        "bitcast": [{"x": x.ravel(), "dtype": dtype} for dtype in ("bool", "int64")],
        "bin_edges": [{"bins": 10}, {"bins": 300_000}, {"bins": np.sort(x.ravel())}],
        "pair_moments": [{"x": x.reshape(6, -1), "present": x.reshape(6, -1) != 0, "pairs": np.ones((6, 6), bool)}],
        "matmul": [{"x2": x.T[:, :150]}, {"x1": x[:, None, :40], "x2": x[:40].real.astype("float64")}],
        "concat": [{"arrays": [x, x]}, {"arrays": [x, x.astype("complex128")], "axis": 1}],
    }.get(name, [{}])


def calls(name, dtypes=DTYPES):
    """Generate complete arguments for an op, with arrays for its tensors. The op may refuse some of them."""
    op, rng = OPS[name], np.random.default_rng(0)
    for position, dtype in enumerate(dtypes):
        x = (rng.random(SHAPE) * 100 * (rng.random(SHAPE) < 0.9)).astype(dtype)
        x = np.asfortranarray(x) if position % 2 else x
        if op.family == "linalg":
            x = (np.eye(24) * 99 + np.ones((500, 24, 24))).astype(dtype)
        if op.family in ("creation", "random"):
            given = {"shape": SHAPE, "fill_value": 1, "start": 0, "stop": 400_000, "num": 400_000, "n": 400_000}
            given |= {"seed": 1, "high": 100, "dtype": dtype}
            yield {key: value for key, value in given.items() if key in op.parameters}
            continue
        required = {key: x for key in op.tensor_parameters if key not in op.defaults}
        for settings in _settings(name, x, rng):
            yield required | settings


def answers(service, name, dtypes=DTYPES, before=lambda: None):
    """Yield each of `calls` that the op accepts, with its outputs."""
    found = 0
    for arguments in calls(name, dtypes):
        before()
        try:
            outputs = service.request(name, arguments).outputs
        except td.InvalidArgumentError:
            continue
        found += 1
        yield arguments, outputs
    assert found, f"{name} took none of the calls"
