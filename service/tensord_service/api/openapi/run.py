"""The routes that run and explain a program."""

from tensord.spec import wire
from tensord_service.api.openapi.components import (
    BINARY,
    DEADLINE,
    NAMES,
    NUMBER,
    ONCE,
    PROBLEM,
    SCHEMAS,
    STRING,
    TENSORS,
    closed,
    parameter,
)
from tensord_service.api.schemas import Schema, ref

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
_TEMPLATE_FIELDS = {
    "template": {**STRING, "description": "In place of steps: their JSON as text. The service remembers them."},
    "template_id": {**STRING, "description": "In place of steps: the SHA-256 of an earlier template, in hexadecimal."},
    "scalars": {"type": "array", "description": "In order, the floats that a template's elementwise ops take."},
}


RAN = closed(
    {
        "outputs": TENSORS,
        "kept": {"type": "object", "additionalProperties": ref("Kept")},
        "stored": {"type": "object", "additionalProperties": ref("Stored")},
        "lost": NAMES,
        "reports": {"type": "object"},
    },
    "outputs",
)


def _posting(name: str, summary: str, request: Schema, reply: Schema, others: Schema) -> Schema:
    return {
        "post": {
            "tags": ["programs"],
            "operationId": name,
            "summary": summary,
            "requestBody": {"required": True, "content": {wire.JSON: request, **others}},
            "responses": {
                "200": {"description": "Done.", "content": {wire.JSON: {"schema": reply}, **others}},
                "4XX": PROBLEM,
            },
        }
    }


def paths() -> Schema:
    renewed = closed({"expires_in": NUMBER, "gone": {"type": "object", "additionalProperties": ref("Problem")}})
    program, refs = {"schema": ref("Program"), "example": _EXAMPLE}, {"schema": closed({"refs": NAMES}, "refs")}
    question = {**program, "example": {**_EXAMPLE, "inputs": {"price": {"dtype": "float32", "shape": ["N"]}}}}
    request = {**program, "schema": closed(SCHEMAS["Program"]["properties"] | _TEMPLATE_FIELDS)}
    run = _posting("run_program", "Run a program.", request, RAN, {wire.SAFETENSORS: BINARY})
    reuse = parameter("reuse", "query", {"type": "boolean"}, "The same program will come again, with other data.")
    run["post"]["parameters"] = [reuse, ONCE, DEADLINE]
    return {
        "/v1/run": run,
        "/v1/explain": _posting("explain_program", "Say what a program will do.", question, ref("Explanation"), {}),
        "/v1/leases": _posting("renew_leases", "Renew the leases of refs.", refs, renewed, {}),
    }
