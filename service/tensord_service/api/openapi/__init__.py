"""The OpenAPI entries of the plain ASGI routes, which FastAPI cannot describe by itself."""

from tensord_service.api.openapi import inference, named, ops, run
from tensord_service.api.openapi.components import PROBLEM, SCHEMAS
from tensord_service.api.routes.catalog import PROBES
from tensord_service.api.schemas import Schema


def complete(document: Schema) -> None:
    """Add those entries to the document that FastAPI has generated for the other routes."""
    schemas = document["components"]["schemas"]
    for unused in ("HTTPValidationError", "ValidationError"):  # FastAPI's own error format
        schemas.pop(unused, None)
    schemas.update(SCHEMAS)
    for path in document["paths"].values():
        for operation in path.values():
            if operation["responses"].pop("422", None):
                operation["responses"]["4XX"] = PROBLEM
    document["paths"] = paths = run.paths() | named.paths() | inference.paths() | ops.paths() | document["paths"]
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}, {}]  # a service may have no keys
    for probe in PROBES:
        paths[probe]["get"]["security"] = []
