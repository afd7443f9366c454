"""Decode the body of an inference request: its tensors, its parameters and the outputs that it asks for."""

from typing import Any, NamedTuple

from tensord.spec import missing
from tensord.spec.dtypes import NAMES, Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, TensordError, show
from tensord.spec.sizes import validate_shape
from tensord.spec.wire import json_text
from tensord.spec.wire.json_decoder import read_tensor
from tensord.spec.wire.raw import check_size, view_as_array
from tensord_service.api.codecs.fields import checked_bool, checked_text, get_field, require_known_fields
from tensord_service.api.codecs.symbols import blame_input
from tensord_service.api.routes.inference import datatypes

# The last three are not in the protocol, but KServe's clients send them.
_FIELDS = ("id", "parameters", "inputs", "outputs", "model_name", "model_version", "from_grpc")
_IGNORED_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end", "priority")  # no model has a state or a batcher


class InferenceRequest(NamedTuple):
    id: str | None
    arrays: dict[str, Array]
    parameters: dict[str, Any]  # those for the model
    outputs: dict[str, bool]  # the requested outputs, each with whether to send it in binary; empty means all
    is_binary: bool  # the default for the outputs
    accepts_pairs: bool  # whether complex outputs may be sent as pairs of floats
    seconds: float | None  # the timeout
    model_name: str | None
    model_version: str | None

    @property
    def is_strict_json(self) -> bool:
        """Whether the caller is KServe's client, which cannot read a bare `NaN`. It alone sends `model_name`."""
        return self.model_name is not None

    @property
    def accepts_only_text(self) -> bool:
        return not any(self.outputs.values() or [self.is_binary])


def read_request(body: memoryview, json_size: int | None) -> InferenceRequest:
    """Decode a request. `json_size` is the length of its JSON if binary data follows that, or else None."""
    if json_size is not None and json_size > len(body):
        raise MalformedDataError(f"Inference-Header-Content-Length is {json_size}, but the body has {len(body)} bytes")
    document, rest = json_text.parse_object(body[:json_size]), body[len(body) if json_size is None else json_size :]
    require_known_fields("an inference request", document, _FIELDS)
    id, model_name, model_version = (
        None if document.get(name) is None else checked_text(name, document[name])
        for name in ("id", "model_name", "model_version")
    )
    parameters = {
        name: value
        for name, value in get_field(document, "parameters", dict).items()
        if name not in _IGNORED_PARAMETERS and not name.startswith("triton_")
    }
    is_binary = checked_bool("binary_data_output", parameters.pop("binary_data_output", False))
    pairs, timeout = parameters.pop("complex_pairs", False), parameters.pop("timeout", 0)
    if type(timeout) is not int or not 0 <= timeout < 2**64:
        raise InvalidArgumentError(f"timeout is {show(timeout)}; use a number of microseconds, or 0 for none")
    paired = (
        set() if type(pairs) is bool else {name.strip() for name in checked_text("complex_pairs", pairs).split(",")}
    )

    arrays: dict[str, Array] = {}
    for entry in get_field(document, "inputs", list):
        name = _read_name("input", entry, arrays)
        try:
            array, rest = _read_input(entry, rest)
            if model_name is not None and missing.is_masked(array):
                raise InvalidArgumentError(
                    "its data has null, which KServe's client writes for NaN and for infinity alike; send it in binary"
                )
            arrays[name] = datatypes.from_pairs(missing.require_complete(array)) if name in paired else array
        except TensordError as error:
            raise blame_input(error, name) from None
    if len(rest):
        raise MalformedDataError(f"the body has {len(rest)} bytes more than its inputs' binary_data_size add up to")
    if unknown := paired - arrays.keys():
        raise InvalidArgumentError(f"complex_pairs names {show(min(unknown))}, which is no input")

    outputs: dict[str, bool] = {}
    for entry in get_field(document, "outputs", list):
        name = _read_name("output", entry, outputs)
        require_known_fields("an output", entry, ("name", "parameters"))
        outputs[name] = checked_bool("binary_data", _parameter(entry, "binary_data", is_binary))
    seconds = timeout / 1e6 or None
    return InferenceRequest(
        id, arrays, parameters, outputs, is_binary, pairs is not False, seconds, model_name, model_version
    )


def _read_name(kind: str, entry: Any, earlier: dict[str, Any]) -> str:
    """Return the name of an input or an output, which must not be among the earlier ones."""
    if type(entry) is not dict or type(name := entry.get("name")) is not str:
        raise InvalidArgumentError(f"each {kind} is an object with a name, not {show(entry)}")
    if name in earlier:
        raise InvalidArgumentError(f"the {kind} {show(name)} is given twice")
    return name


def _parameter(entry: dict[str, Any], name: str, default: Any) -> Any:
    parameters = get_field(entry, "parameters", dict)
    if "classification" in parameters or "shared_memory_region" in parameters:
        raise InvalidArgumentError("classification and shared memory are extensions that this service lacks")
    return parameters.get(name, default)


def _read_input(entry: dict[str, Any], rest: memoryview) -> tuple[Array, memoryview]:
    """Read one input from its JSON or from the start of the binary data. Return it and the rest of that data."""
    require_known_fields("an input", entry, ("name", "shape", "datatype", "parameters", "data"))
    dtype, shape = datatypes.dtype_named(entry.get("datatype")), validate_shape(entry.get("shape"))
    size = _parameter(entry, "binary_data_size", None)
    if (size is None) == (entry.get("data") is None):
        raise InvalidArgumentError("it needs either data or the parameter binary_data_size")
    if size is None:
        return read_tensor({"dtype": NAMES[dtype], "shape": shape, "data": entry["data"]}), rest
    if type(size) is not int or not 0 <= size <= len(rest):
        raise MalformedDataError(
            f"binary_data_size is {show(size)}, and {len(rest)} bytes are left after Inference-Header-Content-Length"
        )
    check_size(size, dtype, shape)
    return view_as_array(rest[:size], dtype, shape), rest[size:]
