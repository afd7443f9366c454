"""Derive a JSON Schema for an op's arguments, or for a mode's settings, from its definition."""

from typing import Any

from tensord.spec import dtypes
from tensord.spec.ops.definition import Op
from tensord.spec.ops.parameters import NOT_FINITE, ParameterType
from tensord_service.modes.registry import ModeDefinition

Schema = dict[str, Any]

_SCHEMAS_BY_TYPE: dict[type, list[Schema]] = {
    type(None): [{"type": "null"}],
    bool: [{"type": "boolean"}],
    int: [{"type": "integer"}],
    float: [{"type": "number"}, {"enum": list(NOT_FINITE)}],
    complex: [{"$ref": "#/components/schemas/Complex"}],
    str: [{"type": "string"}],
}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _schema(kind: ParameterType) -> Schema:
    """Return the schema of all the values that a parameter accepts."""
    if kind.is_key:
        return ref("Index")
    options = [ref("TensorInput")] if kind.is_tensor else []
    options += [{"enum": list(dtypes.BY_NAME)}] if kind.is_dtype else []
    options += [{"enum": list(kind.literals)}] if kind.literals else []
    options += [{"type": "array", "items": _schema(kind.item)}] if kind.item else []
    options += [{"type": "string", "description": "An expression over the symbols."}] if kind.is_size else []
    options += [ref("Size")] if kind.is_size or (kind.is_tensor and int in kind.python_types) else []
    options += [
        option for plain, schemas in _SCHEMAS_BY_TYPE.items() if plain in kind.python_types for option in schemas
    ]
    return options[0] if len(options) == 1 else {"anyOf": options}


def request_schema(definition: Op | ModeDefinition) -> Schema:
    properties = {
        name: {**_schema(kind), **({"default": definition.defaults[name]} if name in definition.defaults else {})}
        for name, kind in definition.parameter_types.items()
    }
    required = [name for name in definition.parameter_types if name not in definition.defaults]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
