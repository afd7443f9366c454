"""Explain a function of arrays, run the same program on a real service, and compare the two."""

import contextlib

import numpy as np
import pytest

import tensord as td
from tensord._http import calls
from tensord._lazy.tracing import TracedProgram
from tensord.spec.wire import safetensors
from tensord_service.backends.cpu.arrays import NumpyArrays
from tests.support.expressions import python

# The manual names these as ops whose results may lie otherwise than is explained.
UNPREDICTED_LAYOUTS = {"sort", "nonzero", "take_along_axis", "linalg.cholesky", "linalg.qr"}


@contextlib.contextmanager
def measured_service():
    """Start an embedded service, and yield the counter of live tensor bytes on its device `cpu`."""
    made, make = [], NumpyArrays.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NumpyArrays, "__init__", lambda self, *given: make(self, *given) or made.append(self))
        with td.embedded():
            yield made[0].usage


class Inputs:
    """Placeholders for arrays. With `is_symbolic`, each size above 1 in the first `dims` is a symbol."""

    def __init__(self, is_symbolic, dims=64):
        self._dims = dims
        self.is_symbolic, self.arrays, self.point = is_symbolic, {}, {}

    def __call__(self, x):
        self.arrays[name := f"x{len(self.arrays)}"] = x.copy()
        shape = [
            f"n{size}" if self.is_symbolic and size > 1 and d < self._dims else size for d, size in enumerate(x.shape)
        ]
        self.point.update({f"n{size}": size for size in x.shape})
        return td.placeholder(name, shape, x.dtype, masked=np.ma.isMaskedArray(x))


def traced_run(usage, tensors, arrays):
    """Run the program that computes `tensors`, and return its trace and its peak memory."""
    traced = TracedProgram([x._current_value() for x in tensors])
    uploads, program = traced.program()
    program["inputs"].update({name: {"shape": x.entry["shape"]} for name, x in traced.placeholders.items()})
    given = uploads | {name: arrays[name] for name in traced.placeholders}
    request = calls.Request("/v1/run", safetensors.encode(given, calls.to_json({**program, "modes": ["trace"]})))
    trace = calls.decode_tensors(traced.session.connection.send(request))[1].get("reports", {}).get("trace", [])
    # Nothing else may be freed during the run: not dropped tensors, nor the results of the request that has just ended.
    traced.session._leases.release_now()
    traced.session.connection.send(calls.json_request("/v1/run", {}))
    usage.peak = before = usage.live
    traced.run({name: arrays[name] for name in traced.placeholders})
    return trace, usage.peak - before


def assert_as_the_run(usage, tensors, inputs, *, layouts=True):
    """Check that `td.explain` describes what a real run does, and return the explained peak and the real one."""
    explanation, point = td.explain(*tensors), dict(inputs.point)
    trace, peak = traced_run(usage, tensors, inputs.arrays)
    assert [step["op"] for step in explanation.steps] == [entry["op"] for entry in trace]
    for position, (step, entry) in enumerate(zip(explanation.steps, trace, strict=True)):
        assert (step["dispatch"], step["casts"]) == (entry["dispatch"], entry["casts"]), step["op"]
        for name, real in zip(step["out"], entry["outputs"].values(), strict=True):
            said = explanation.values[name]
            for size, actual in zip(said["shape"], real["shape"], strict=True):
                if explanation.symbols.get(size, {}).get("step") == position:
                    point.setdefault(size, actual)
            shape, strides = ([python(size)(point) for size in said[field]] for field in ("shape", "strides"))
            assert (said["dtype"], shape, "masked" in said) == (real["dtype"], real["shape"], "masked" in real)
            long = [dim for dim, size in enumerate(shape) if size > 1 and 0 not in shape]
            if layouts and step["op"] not in UNPREDICTED_LAYOUTS:
                assert [strides[dim] for dim in long] == [real["strides"][dim] for dim in long], (
                    f"{step['op']}: strides"
                )
    if explanation.symbols.keys() - point.keys():  # hidden in a broadcast
        return None, peak
    assert not (broken := [guard for guard in explanation.guards if not python(guard)(point)]), broken
    return python(explanation.peak_bytes)(point) - python(explanation.resident_bytes)(point), peak
