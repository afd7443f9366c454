"""Hooks for the schemathesis process: steer some requests past the first checks, and write down every reply.

A request that is random in all its parts is nearly always refused, and then tests no kernel.
"""

import copy
import io
import json
import os
import random
import sys
from urllib.parse import urlsplit

import numpy as np
import schemathesis
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tensord.spec import dtypes, wire
from tensord.spec.ops import OPS
from tensord.spec.wire import safetensors

_SERVICE = urlsplit(os.environ["FUZZ_URL"])
_chance = random.Random(os.environ["FUZZ_SEED"])
_SHAPES = [(), (0,), (1,), (3,), (2, 2), (3, 3), (2, 3), (0, 2), (2, 0), (1, 2, 2)]
_EDGES = [
    None,
    True,
    0,
    1,
    -1,
    2,
    33,
    2**31,
    2**40,
    2**63 - 1,
    -(2**63),
    2**64,
    1e308,
    "NaN",
    [],
    [0],
    [0, 2**40],
    [-1],
]
_MODES = ["trace", "profile", "check_finite", "autocast", "no_grad"]


def _only_the_service(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments[:2] if event == "socket.getaddrinfo" else arguments[1]
        if address != (_SERVICE.hostname, _SERVICE.port):
            raise RuntimeError(f"schemathesis may reach only the service, not {address}")


sys.addaudithook(_only_the_service)


def _npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _safetensors(array):
    return b"".join(safetensors.encode({"x": array}, {}).chunks)


_ARRAYS = arrays.arrays(
    st.sampled_from([dtype for dtype in dtypes.NAMES if dtype != dtypes.bfloat16]), st.sampled_from(_SHAPES)
)
_TABLES = st.sampled_from([b"a,b\n1,2\n3,4\n", b"day;a\n2020-01-02;1,5\n2020-01-01;\n", b"1\n2\n3\n"])
for _media, _valid in {
    wire.NPY: _ARRAYS.map(_npy),
    wire.SAFETENSORS: _ARRAYS.map(_safetensors),
    wire.CSV: _TABLES,
}.items():
    schemathesis.openapi.media_type(_media, _valid | st.binary())


def _odd_tensor(example):
    """A valid tensor of any dtype, with values at its edges, and often with the example's shape."""
    name, dtype = _chance.choice(list(dtypes.BY_NAME.items()))
    shape = np.shape(example.get("data") if isinstance(example, dict) else example)
    shape = shape if _chance.random() < 0.6 else _chance.choice(_SHAPES)
    if dtypes.is_inexact(dtype):
        values = [0, -0.0, 1, -2.5, float(dtypes.finfo(dtype).max), "NaN", "Infinity", "-Infinity"]
    else:
        values = [0, 1] if name == "bool" else [0, 1, 2, np.iinfo(dtype).min, np.iinfo(dtype).max]
    values += [None] * (_chance.random() < 0.1)
    data = [
        _chance.choices(values, k=2) if dtype in dtypes.COMPLEXES else _chance.choice(values)
        for _ in range(np.prod(shape, dtype=int))
    ]
    return {"dtype": name, "shape": list(shape), "data": data}


def _steered(content, generated):
    """The operation's example, but for an argument or two."""
    body = copy.deepcopy(content["example"])
    generated = generated if isinstance(generated, dict) else {}
    for name, schema in content["schema"].get("properties", {}).items():
        if name in generated and _chance.random() < 0.3:
            body[name] = generated[name]
        elif name in body and "TensorInput" in json.dumps(schema.get("anyOf", schema)) and _chance.random() < 0.5:
            is_listed = "items" in json.dumps(schema)
            body[name] = list(map(_odd_tensor, body[name])) if is_listed else _odd_tensor(body[name])
    return body


def _one_step(schema):
    """A program of any op. The document cannot say what a step's arguments are."""
    op = _chance.choice(list(OPS.values()))
    content = schema.raw_schema["paths"][f"/v1/ops/{op.name}"]["post"]["requestBody"]["content"][wire.JSON]
    out = list(op.outputs) or ["out"]
    step = {
        "op": op.name,
        "args": _steered(content, {name: _chance.choice(_EDGES) for name in op.parameter_types}),
        "out": out,
    }
    effect = _chance.choice([{"fetch": out}, {"keep": out}, {"store": {name: name for name in out}}])
    return {"steps": [step], **effect}


@schemathesis.hook
def before_call(context, case, kwargs):
    # schemathesis learns names from listings, and what was saved beforehand must last for the requests that use it.
    if case.method in ("PUT", "DELETE") and "beforehand" in str(case.path_parameters):
        case.path_parameters = {"name": "cummin"}
    if (case.meta and case.meta.phase.name == "examples") or _chance.random() < 0.4:
        return
    if case.path_parameters and _chance.random() < 0.5:
        case.path_parameters = dict.fromkeys(case.path_parameters, "cummin")  # an op, and soon a tensor and a program
    if case.operation.label in ("POST /v1/programs/{name}", "POST /v1/tensors/{name}") and _chance.random() < 0.7:
        case.path_parameters = {"name": "saved beforehand"}
    case.headers = {name: value for name, value in case.headers.items() if _chance.random() < 0.1}
    case.query = {name: value for name, value in (case.query or {}).items() if _chance.random() < 0.1}
    content = case.operation.definition.raw.get("requestBody", {}).get("content", {}).get(wire.JSON, {})
    if "example" in content and (case.media_type == wire.JSON or _chance.random() < 0.6):
        case.media_type, case.body = wire.JSON, _steered(content, case.body)
        if case.path in ("/v1/run", "/v1/explain") and _chance.random() < 0.6:
            case.body = _one_step(case.operation.schema)
    if case.path.startswith("/v1/ops/") and _chance.random() < 0.15:
        case.query["mode"] = _chance.choice(_MODES)
    if _chance.random() < 0.2:
        case.headers["Accept"] = _chance.choice([wire.SAFETENSORS, wire.NPY, wire.CSV])


@schemathesis.hook
def after_call(context, case, response):
    request = response.request
    record = {
        "operation": case.operation.label,
        "request": f"{request.method} {request.url} {request.body!r}"[:2000],
        "status": response.status_code,
        "media": response.headers.get("content-type", [""])[0],
        "reply": response.content.decode(errors="replace") if response.status_code >= 400 else None,
    }
    with open("replies.jsonl", "a") as file:
        print(json.dumps(record), file=file)
