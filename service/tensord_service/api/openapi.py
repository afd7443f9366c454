"""Each op's entry in the OpenAPI document, made from its definition. One route serves them all."""

from typing import Any

from tensord.spec import dtypes, wire
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Op
from tensord.spec.program import DISABLES
from tensord.spec.sizes import MAX_RANK
from tensord_service.api.gate import PROBES
from tensord_service.api.schemas import Schema, ref, request_schema
from tensord_service.api.tensors import MAX_PAGE
from tensord_service.shapes.meta import FLAGS

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_TEXT = {"schema": {"type": "string"}}
_STRING, _NUMBER = {"type": "string"}, {"type": "number"}
_NAMES = {"type": "array", "items": _STRING}
_OPTIONS_OF_AN_INPUT = {"device": _STRING, "requires_grad": {"type": "boolean"}}
_STACK: dict[str, Schema] = {"modes": {"type": "array", "items": ref("Mode")}, "disable": {"enum": list(DISABLES)}}
_BOUND = {"anyOf": [{"type": ["integer", "string", "null"]}, ref("Size")]}
_SIZE, _TRUTH = {"type": ["integer", "string"]}, {"type": ["boolean", "string"]}
_SIZES = {"type": "array", "items": _SIZE, "maxItems": MAX_RANK}
_LAYOUT = {"dtype": {"enum": list(dtypes.BY_NAME)}, "shape": _SIZES, "strides": _SIZES, "storage_offset": _SIZE}
_TENSORS = {"type": "object", "additionalProperties": ref("Tensor")}
_EXAMPLE = {
    "inputs": {"price": [10.0, 12.0, 9.0, 11.0]},
    "steps": [
        {"op": "cummax", "args": {"x": "price", "dim": 0}, "out": ["peak", "peak_at"]},
        {"op": "divide", "args": {"x1": "price", "x2": "peak"}, "out": ["ratio"]},
        {"op": "min", "args": {"x": "ratio"}, "out": ["worst"]},
    ],
    "fetch": ["worst"],
    "keep": ["peak"],
}


def _closed(properties: dict[str, Any], *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


_TENSOR: Schema = {
    "type": "object",
    "properties": {
        "dtype": {"enum": list(dtypes.BY_NAME)},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": MAX_RANK},
        "data": ref("TensorData"),
        "mask": ref("TensorData"),
    },
    "additionalProperties": False,
}
_SCHEMAS: dict[str, Schema] = {
    "TensorData": {
        "description": "An element, or nested lists of them. A complex element is [re, im], and a missing one null.",
        "anyOf": [
            {"type": ["number", "boolean", "null"]},
            {"enum": ["NaN", "Infinity", "-Infinity"]},
            {"type": "array", "items": ref("TensorData")},
        ],
    },
    "Tensor": {**_TENSOR, "required": ["dtype", "shape", "data"]},
    "TensorInput": {
        "description": "A tensor, whose data may be flat if it has a shape; a ref; or the data alone.",
        "anyOf": [
            {**_TENSOR, "properties": {**_TENSOR["properties"], **_OPTIONS_OF_AN_INPUT}, "required": ["data"]},
            _closed({"ref": _STRING, **_OPTIONS_OF_AN_INPUT}, "ref"),
            ref("TensorData"),
        ],
    },
    "Size": _closed({"size": {"type": "string", "description": "An expression over the symbols."}}, "size"),
    "NamedInput": {
        "description": "A program's input. Its shape may have symbols. For an explanation it needs no data.",
        "anyOf": [
            _closed(
                {
                    **_TENSOR["properties"],
                    **_LAYOUT,
                    **_OPTIONS_OF_AN_INPUT,
                    "ref": _STRING,
                    "masked": {"type": "boolean"},
                }
            ),
            ref("TensorData"),
            ref("Complex"),
        ],
    },
    "Complex": _closed(
        {"complex": {"type": "array", "items": ref("TensorData"), "minItems": 2, "maxItems": 2}}, "complex"
    ),
    "Index": {
        "type": "array",
        "items": {
            "anyOf": [
                {"type": ["integer", "null"]},
                {"const": "..."},
                _closed({"slice": {"type": "array", "items": _BOUND}}, "slice"),
                ref("Size"),
                ref("TensorInput"),
            ]
        },
    },
    "Mode": {
        "description": "A mode's name, with its settings beside it. GET /v1/modes lists them.",
        "anyOf": [_STRING, {"type": "object", "properties": {"name": _STRING, "id": _STRING}, "required": ["name"]}],
    },
    "Program": _closed(
        {
            "inputs": {"type": "object", "additionalProperties": ref("NamedInput")},
            "steps": {
                "type": "array",
                "items": _closed(
                    {"op": _STRING, "args": {"type": "object"}, "out": _NAMES, "symbols": _NAMES, **_STACK}, "op", "out"
                ),
            },
            **dict.fromkeys(("fetch", "keep", "release"), _NAMES),
            "store": {"type": "object", "additionalProperties": _STRING},
            "device": _STRING,
            **_STACK,
        }
    ),
    "Explanation": _closed(
        {
            "values": {
                "type": "object",
                "additionalProperties": _closed(
                    {
                        **_LAYOUT,
                        "numel": _SIZE,
                        **dict.fromkeys(FLAGS, _TRUTH),
                        "device": _STRING,
                        "masked": {"const": True},
                    },
                    *(*_LAYOUT, "numel", *FLAGS, "device"),
                ),
            },
            "guards": _NAMES,
            "symbols": {"type": "object", "additionalProperties": _closed({"step": {"type": "integer"}, "max": _SIZE})},
            "steps": {
                "type": "array",
                "items": _closed({"op": _STRING, "out": _NAMES, "dispatch": _STRING, "casts": {"type": "array"}}),
            },
            "peak_bytes": _SIZE,
            "resident_bytes": _SIZE,
            "ir": _STRING,
        },
        *("values", "guards", "symbols", "steps", "peak_bytes", "resident_bytes"),
    ),
    "Kept": _closed(
        {"ref": _STRING, "dtype": _STRING, "shape": {"type": "array"}, "device": _STRING, "expires_in": _NUMBER}
        | {"masked": {"const": True}},
        *("ref", "dtype", "shape", "device", "expires_in"),
    ),
    "Stored": _closed(
        {**dict.fromkeys(("name", "dtype", "etag", "modified"), _STRING), "shape": {"type": "array"}, "bytes": _NUMBER}
        | {"masked": {"const": True}},
        *("name", "dtype", "shape", "bytes", "etag", "modified"),
    ),
    "Problem": {
        "type": "object",
        "properties": {
            **{name: {"type": "string"} for name in ("type", "title", "code", "detail", "input", "mode")},
            **{name: {"type": "integer"} for name in ("status", "step", "limit", "needed", "allowed", "retry_after")},
        },
        "required": ["type", "title", "status", "code", "detail"],
    },
}
_PROBLEM = {"description": "What was wrong.", "content": {wire.PROBLEM: {"schema": ref("Problem")}}}
_OPTIONS: list[tuple[str, Schema, str]] = [
    ("device", {"type": "string", "default": "cpu"}, "Where the op runs."),
    ("mode", _NAMES, "The mode stack, from the bottom. Each is a name, or a JSON object with settings too."),
    ("disable", _STACK["disable"], "Let the op see plain data; with all, no mode sees it either."),
    ("columns", {"type": "string"}, "For a CSV body: the columns to scan, as A,B."),
    ("decimal", {"enum": [".", ","]}, "For a CSV body: the decimal mark."),
    ("delimiter", {"type": "string"}, "For a CSV body: the character between cells."),
    ("header", {"type": "boolean"}, "For a CSV body: whether its first row names the columns."),
    ("skip", {"type": "integer", "minimum": 0}, "For a CSV body: how many lines are above the table."),
]


def _operation(op: Op) -> Schema:
    in_query = [
        ("arg.mode" if name == "mode" else name, schema, "For a body that is not JSON.")
        for name, schema in request_schema(op)["properties"].items()
        if name not in op.tensors and name != "device"
    ]
    outputs = {**_TENSORS, "properties": {name: ref("Tensor") for name in op.outputs}, "required": op.outputs}
    reply = {
        "type": "object",
        "properties": {"outputs": outputs, "reports": {"type": "object"}, "table": {"type": "object"}},
        "required": ["outputs"],
    }
    others = {wire.SAFETENSORS: _BINARY, wire.CSV: _TEXT}
    return {
        "tags": ["ops"],
        "operationId": op.name,
        "summary": op.doc.partition("\n")[0],
        "description": op.doc,
        "parameters": [
            {
                "name": name,
                "in": "query",
                "schema": {k: v for k, v in schema.items() if k != "default"},
                "description": text,
            }
            for name, schema, text in (*_OPTIONS, *in_query)
        ],
        "requestBody": {
            "required": True,
            "content": {wire.JSON: {"schema": request_schema(op), "example": op.example}, wire.NPY: _BINARY, **others},
        },
        "responses": {
            "200": {
                "description": "The results, in the format that Accept picks.",
                "content": {wire.JSON: {"schema": reply}, **others, **({} if op.outputs[1:] else {wire.NPY: _BINARY})},
            },
            "4XX": _PROBLEM,
        },
    }


def _posting(name: str, summary: str, request: Schema, reply: Schema, others: Schema) -> Schema:
    return {
        "post": {
            "tags": ["programs"],
            "operationId": name,
            "summary": summary,
            "requestBody": {"required": True, "content": {wire.JSON: request, **others}},
            "responses": {
                "200": {"description": "Done.", "content": {wire.JSON: {"schema": reply}, **others}},
                "4XX": _PROBLEM,
            },
        }
    }


def _program_paths() -> Schema:
    kept = {"type": "object", "additionalProperties": ref("Kept")}
    stored = {"type": "object", "additionalProperties": ref("Stored")}
    ran = _closed(
        {"outputs": _TENSORS, "kept": kept, "stored": stored, "lost": _NAMES, "reports": {"type": "object"}}, "outputs"
    )
    renewed = _closed({"expires_in": _NUMBER, "gone": {"type": "object", "additionalProperties": ref("Problem")}})
    program, refs = {"schema": ref("Program"), "example": _EXAMPLE}, {"schema": _closed({"refs": _NAMES}, "refs")}
    question = {**program, "example": {**_EXAMPLE, "inputs": {"price": {"dtype": "float32", "shape": ["N"]}}}}
    return {
        "/v1/run": _posting("run_program", "Run a program.", program, ran, {wire.SAFETENSORS: _BINARY}),
        "/v1/explain": _posting("explain_program", "Say what a program will do.", question, ref("Explanation"), {}),
        "/v1/leases": _posting("renew_leases", "Renew the leases of refs.", refs, renewed, {}),
    }


def _parameter(name: str, place: str, schema: Schema, text: str) -> Schema:
    return {"name": name, "in": place, "schema": schema, "description": text, "required": place == "path"}


def _tensor_paths() -> Schema:
    def operation(name: str, summary: str, parameters: list[Schema], replies: Schema, **more: Any) -> Schema:
        head = {"tags": ["tensors"], "operationId": name, "summary": summary, "parameters": parameters}
        return {**head, "responses": {**replies, "4XX": _PROBLEM}, **more}

    def reply(text: str, schema: Schema, **others: Any) -> Schema:
        return {"description": text, "content": {wire.JSON: {"schema": schema}, **others}}

    named = [
        {
            **_parameter("name", "path", {**_STRING, "minLength": 1}, "Any text, unless it starts with ~."),
            "example": "w",
        },
        _parameter("If-Match", "header", _STRING, "Only if the tensor has this ETag."),
        _parameter("If-None-Match", "header", _STRING, "Only if it has not; with *, only if there is none."),
    ]
    paging = [
        _parameter("prefix", "query", _STRING, "Only names that start so."),
        _parameter("after", "query", _STRING, "The `next` of the page before."),
        _parameter("limit", "query", {"type": "integer", "minimum": 1, "maximum": MAX_PAGE}, "The size of a page."),
    ]
    listed = {"tensors": {"type": "array", "items": ref("Stored")}, "next": {"type": ["string", "null"]}}
    page = reply("A page.", _closed({**listed, "bytes": _NUMBER, "quota": _NUMBER}, "tensors", "next"))
    files = {wire.SAFETENSORS: _BINARY, wire.NPY: _BINARY, wire.CSV: _TEXT}
    body = {"required": True, "content": {wire.JSON: {"schema": ref("TensorInput"), "example": [1.0, 2.0]}, **files}}
    written = {"200": reply("Replaced.", ref("Stored")), "201": reply("Created.", ref("Stored"))}
    read = {"200": reply("The tensor.", ref("Tensor"), **files), "304": {"description": "It is as the caller has it."}}
    index = _parameter("index", "query", _STRING, "A part, as Python writes it: -5:,3")
    return {
        "/v1/tensors": {"get": operation("list_tensors", "List the stored tensors.", paging, {"200": page})},
        "/v1/tensors/{name}": {
            "put": operation("put_tensor", "Store a tensor.", [*named, _ONCE], written, requestBody=body),
            "get": operation("get_tensor", "Read a tensor.", [*named, index], read),
            "delete": operation(
                "delete_tensor", "Delete a tensor.", [*named, _ONCE], {"204": {"description": "Gone."}}
            ),
        },
    }


_ONCE = _parameter("Idempotency-Key", "header", _STRING, "A repeat of this request keeps and stores nothing anew.")
_DEADLINE = _parameter("Tensord-Deadline", "header", _NUMBER, "Seconds, after which the program stops.")


def add_ops(document: Schema) -> None:
    """Complete the document that FastAPI made of the other routes."""
    schemas = document["components"]["schemas"]
    for unused in ("HTTPValidationError", "ValidationError"):  # FastAPI's own error format
        schemas.pop(unused, None)
    schemas.update(_SCHEMAS)
    for path in document["paths"].values():
        for operation in path.values():
            if operation["responses"].pop("422", None):
                operation["responses"]["4XX"] = _PROBLEM
    ops = {f"/v1/ops/{name}": {"post": _operation(op)} for name, op in OPS.items()}
    document["paths"] = paths = _program_paths() | _tensor_paths() | ops | document["paths"]
    paths["/v1/run"]["post"]["parameters"] = [_ONCE, _DEADLINE]
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}, {}]  # a service may have no keys
    for probe in PROBES:
        paths[probe]["get"]["security"] = []
