"""The OpenAPI entries of the routes that run a program, explain one, and renew leases."""

from tensord.spec import wire
from tensord_service.api.openapi.components import (
    BINARY,
    DEADLINE,
    IDEMPOTENCY_KEY,
    NAMES,
    NUMBER,
    SCHEMAS,
    STRING,
    TENSORS,
    object_schema,
    operation,
    parameter,
    reply,
    request_body,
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
    "template": {**STRING, "description": "The JSON text of the steps, in place of `steps`. The service caches them."},
    "template_id": {**STRING, "description": "The hexadecimal SHA-256 of an earlier `template`, in place of `steps`."},
    "scalars": {"type": "array", "description": "New values for the floats in a template's elementwise ops, in order."},
}


RUN_REPLY = object_schema(
    {
        "outputs": TENSORS,
        "kept": {"type": "object", "additionalProperties": ref("Kept")},
        "stored": {"type": "object", "additionalProperties": ref("Stored")},
        "lost": NAMES,
        "reports": {"type": "object"},
    },
    "outputs",
)


def _post(name: str, summary: str, body: Schema, success: Schema, *parameters: Schema) -> Schema:
    return {"post": operation("programs", name, summary, list(parameters), {"200": success}, requestBody=body)}


def paths() -> Schema:
    binary = {wire.SAFETENSORS: BINARY}
    program = request_body(object_schema(SCHEMAS["Program"]["properties"] | _TEMPLATE_FIELDS), _EXAMPLE, binary)
    results = reply("The program's results.", RUN_REPLY, **binary)
    reuse = parameter("reuse", "query", {"type": "boolean"}, "Cache the program, to send it again with other data.")

    symbolic = {**_EXAMPLE, "inputs": {"price": {"dtype": "float32", "shape": ["N"]}}}
    to_explain, explanation = request_body(ref("Program"), symbolic, {}), reply("The explanation.", ref("Explanation"))

    refs = {"required": True, "content": {wire.JSON: {"schema": object_schema({"refs": NAMES}, "refs")}}}
    renewed = object_schema({"expires_in": NUMBER, "gone": {"type": "object", "additionalProperties": ref("Problem")}})
    return {
        "/v1/run": _post("run_program", "Run a program.", program, results, reuse, IDEMPOTENCY_KEY, DEADLINE),
        "/v1/explain": _post("explain_program", "Explain a program without running it.", to_explain, explanation),
        "/v1/leases": _post("renew_leases", "Renew the leases of refs.", refs, reply("Renewed.", renewed)),
    }
