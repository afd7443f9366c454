"""From the body of an inference request to its tensors, its parameters and the outputs that it asks for."""

from typing import Any, NamedTuple

from tensord.spec import missing
from tensord.spec.dtypes import NAMES, Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, TensordError, show
from tensord.spec.sizes import validate_shape
from tensord.spec.wire import json_text
from tensord.spec.wire.json_decoder import read_tensor
from tensord.spec.wire.raw import check_size, view_as_array
from tensord_service.api.codecs.inputs import text
from tensord_service.api.codecs.programs import field, only_fields
from tensord_service.api.codecs.symbols import about_input
from tensord_service.api.routes.inference import datatypes

# The last three are not in the protocol. KServe's clients send them.
_FIELDS = ("id", "parameters", "inputs", "outputs", "model_name", "model_version", "from_grpc")
_NO_EFFECT = ("sequence_id", "sequence_start", "sequence_end", "priority")  # no model has a state or a batcher


class Inference(NamedTuple):
    id: str | None
    arrays: dict[str, Array]
    parameters: dict[str, Any]  # those for the model
    outputs: dict[str, bool]  # whether each is wanted in binary; if there is none, all are wanted
    is_binary: bool  # what holds then
    takes_pairs: bool
    seconds: float | None
    model_name: str | None
    model_version: str | None

    @property
    def is_strict_json(self) -> bool:
        """KServe's client, which names the model in the body as Triton's does not, cannot read a bare `NaN`."""
        return self.model_name is not None

    @property
    def wants_only_text(self) -> bool:
        return not any(self.outputs.values() or [self.is_binary])


def read_request(body: memoryview, head: int | None) -> Inference:
    if head is not None and head > len(body):
        raise MalformedDataError(f"Inference-Header-Content-Length is {head}, but the body has {len(body)} bytes")
    document, rest = json_text.parse_object(body[:head]), body[len(body) if head is None else head :]
    only_fields("an inference request", document, _FIELDS)
    id, model_name, model_version = (
        None if document.get(name) is None else text(name, document[name])
        for name in ("id", "model_name", "model_version")
    )
    given = field(document, "parameters", dict)
    parameters = {name: own for name, own in given.items() if name not in _NO_EFFECT and not name.startswith("triton_")}
    is_binary = _truth("binary_data_output", parameters.pop("binary_data_output", False))
    pairs, timeout = parameters.pop("complex_pairs", False), parameters.pop("timeout", 0)
    if type(timeout) is not int or not 0 <= timeout < 2**64:
        raise InvalidArgumentError(f"timeout is {show(timeout)}; use a number of microseconds, or 0 for none")
    paired = set() if type(pairs) is bool else {name.strip() for name in text("complex_pairs", pairs).split(",")}

    arrays: dict[str, Array] = {}
    for entry in field(document, "inputs", list):
        name = _name("input", entry, arrays)
        try:
            array, rest = _read_input(entry, rest)
            if model_name is not None and missing.is_masked(array):
                raise InvalidArgumentError(
                    "its data has null, which KServe's client writes for NaN and for infinity alike; send it in binary"
                )
            arrays[name] = datatypes.from_pairs(missing.require_complete(array)) if name in paired else array
        except TensordError as error:
            raise about_input(error, name) from None
    if len(rest):
        raise MalformedDataError(f"the body has {len(rest)} bytes more than its inputs' binary_data_size add up to")
    if unknown := paired - arrays.keys():
        raise InvalidArgumentError(f"complex_pairs names {show(min(unknown))}, which is no input")

    outputs: dict[str, bool] = {}
    for entry in field(document, "outputs", list):
        name = _name("output", entry, outputs)
        only_fields("an output", entry, ("name", "parameters"))
        outputs[name] = _truth("binary_data", _parameter(entry, "binary_data", is_binary))
    seconds = timeout / 1e6 or None
    return Inference(id, arrays, parameters, outputs, is_binary, pairs is not False, seconds, model_name, model_version)


def _name(what: str, entry: Any, earlier: dict[str, Any]) -> str:
    if type(entry) is not dict or type(name := entry.get("name")) is not str:
        raise InvalidArgumentError(f"each {what} is an object with a name, not {show(entry)}")
    if name in earlier:
        raise InvalidArgumentError(f"the {what} {show(name)} is given twice")
    return name


def _parameter(entry: dict[str, Any], name: str, default: Any) -> Any:
    parameters = field(entry, "parameters", dict)
    if "classification" in parameters or "shared_memory_region" in parameters:
        raise InvalidArgumentError("classification and shared memory are extensions that this service lacks")
    return parameters.get(name, default)


def _truth(name: str, value: Any) -> bool:
    if type(value) is not bool:
        raise InvalidArgumentError(f"{name} is {show(value)}, but should be true or false")
    return value


def _read_input(entry: dict[str, Any], rest: memoryview) -> tuple[Array, memoryview]:
    """Gives what is left of the bytes too."""
    only_fields("an input", entry, ("name", "shape", "datatype", "parameters", "data"))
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
