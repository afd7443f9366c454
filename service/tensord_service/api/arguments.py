"""The pydantic model of an op's arguments, made from its definition."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.errors import DTypeError, InvalidArgumentError, show
from tensord.spec.ops.definition import Op

_DTypeName: Any = Literal[tuple(dtypes.BY_NAME)]
_WireDType = Annotated[_DTypeName, pydantic.AfterValidator(dtypes.BY_NAME.__getitem__)]
_ON_THE_WIRE: dict[Any, Any] = {DType: _WireDType, DType | None: _WireDType | None}


@functools.cache
def settings_model(op: Op) -> type[pydantic.BaseModel]:
    """The arguments that are not tensors."""
    fields: dict[str, Any] = {
        name: (_ON_THE_WIRE.get(p.annotation, p.annotation), ... if p.default is p.empty else p.default)
        for name, p in op.parameters.items()
        if name not in op.tensors
    }
    return pydantic.create_model(op.name, **fields)


@functools.cache
def _validators(op: Op) -> dict[str, Any]:
    fields = settings_model(op).model_fields
    return {name: pydantic.TypeAdapter(field.rebuild_annotation()).validator for name, field in fields.items()}


class QueryText(str):
    """An argument from the query, where `1` and `true` can only be written as text."""


def checked_settings(op: Op, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """JSON's values must have the right type already: `"1"`, `1.5` and `true` are no dim."""
    settings = {}
    for name, validator in _validators(op).items():
        value = arguments[name]
        try:
            settings[name] = validator.validate_python(value, strict=not isinstance(value, QueryText))
        except pydantic.ValidationError as error:
            kind = DTypeError if op.parameters[name].annotation in _ON_THE_WIRE else InvalidArgumentError
            reason = error.errors(include_url=False)[0]["msg"].removeprefix("Input ")
            raise kind(f"{op.name}: {name} is {show(value)}, but {reason}") from None
    return settings
