"""JSON Schema for an op's arguments, made from its definition."""

from typing import Any

from tensord.spec import dtypes
from tensord.spec.ops.definition import Op
from tensord.spec.ops.parameters import NOT_FINITE, Kind

Schema = dict[str, Any]

_PLAIN: dict[type, list[Schema]] = {
    type(None): [{"type": "null"}],
    bool: [{"type": "boolean"}],
    int: [{"type": "integer"}],
    float: [{"type": "number"}, {"enum": list(NOT_FINITE)}],
    complex: [{"$ref": "#/components/schemas/Complex"}],
    str: [{"type": "string"}],
}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _schema(kind: Kind) -> Schema:
    if kind.is_key:
        return ref("Index")
    options = [ref("TensorInput")] if kind.is_tensor else []
    options += [{"enum": list(dtypes.BY_NAME)}] if kind.is_dtype else []
    options += [{"enum": list(kind.words)}] if kind.words else []
    options += [{"type": "array", "items": _schema(kind.item)}] if kind.item else []
    options += [option for plain, schemas in _PLAIN.items() if plain in kind.plain for option in schemas]
    return options[0] if len(options) == 1 else {"anyOf": options}


def request_schema(op: Op) -> Schema:
    properties = {
        name: {**_schema(kind), **({"default": op.defaults[name]} if name in op.defaults else {})}
        for name, kind in op.kinds.items()
    }
    required = [name for name in op.kinds if name not in op.defaults]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
