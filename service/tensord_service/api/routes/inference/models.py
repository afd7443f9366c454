"""Present saved programs and ops as the protocol's models."""

import functools
import json
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import NAMES, Array
from tensord.spec.errors import InvalidArgumentError, NotFoundError, TensordError, prefix_error, show
from tensord.spec.names import validate_name
from tensord.spec.ops import OPS, find_op
from tensord.spec.ops.definition import Op
from tensord.spec.program import ModeSpec, Program
from tensord.spec.tensor import DependsOnData, TensorType
from tensord_service.api.codecs.fields import require_known_fields
from tensord_service.api.codecs.mode_stacks import read_mode, read_queried_mode
from tensord_service.api.codecs.op_requests import op_program
from tensord_service.api.routes.inference import datatypes
from tensord_service.api.routes.inference.requests import InferenceRequest
from tensord_service.api.routes.saved.calls import decode_saved_call
from tensord_service.engine.context import RequestContext
from tensord_service.state.storage.conditions import Condition

_ITEM = re.compile(r"(\w+)\.([0-9]{1,9})")
_PAGE = 10_000


def _find_model(context: RequestContext, name: str) -> Op | str:
    """Return a saved program's signature, or else an op. The program wins, so that a new op never takes its name."""
    store = context.engine.store
    if name in OPS and name not in store.shadowed_ops(context.tenant):
        return OPS[name]
    try:
        return store.program(context.tenant, validate_name(name, "model"))[1]
    except NotFoundError:
        try:
            return find_op(name)
        except NotFoundError as error:
            advice = error.detail.rpartition("; ")[2].replace("GET /v1/ops", "POST /v2/repository/index")
            raise NotFoundError(f"there is no model {show(name)}; {advice}") from None


def names(context: RequestContext) -> list[str]:
    """List the models: every op, and the tenant's saved programs."""
    models, after = list(OPS), ""
    while page := context.engine.store.programs(context.tenant, "", after, _PAGE):
        context.reserve_overhead(sum([4 * len(saved.name) + 512 for saved in page]))
        models, after = models + [saved.name for saved in page], page[-1].name
    return list(dict.fromkeys(models))


def program_for(context: RequestContext, name: str, request: InferenceRequest) -> Program:
    """Return the program that runs a model on a request's inputs."""
    model, parameters = _find_model(context, name), dict(request.parameters)
    if isinstance(model, str):
        require_known_fields("a saved program's parameters", parameters, ("device", "mode", "disable"))
        modes = [{"name": mode.name, "id": mode.id, **mode.settings} for mode in _modes(parameters.pop("mode", []))]
        arrays = _with_masks(request.arrays, json.loads(model)["inputs"])
        return decode_saved_call(context, name, arrays, {**parameters, "modes": modes}, Condition())

    try:
        stack = _modes(parameters.pop("mode", []))
        options = {key: value for key, value in parameters.items() if type(value) is str}
        values = {key.removeprefix("arg."): value for key, value in parameters.items() if key not in options}
        arrays = _with_masks(request.arrays, ())
        return op_program(model, arrays, _tensor_lists(model, arrays, parameters) | values, options, stack)
    except TensordError as error:
        raise prefix_error(error, model.name) from None


def _with_masks(inputs: Mapping[str, Array], declared: Container[str]) -> dict[str, Array]:
    """Attach each input `NAME.mask` to `NAME` as its missing values, unless the model declares such an input."""
    arrays = dict(inputs)
    for name, x in inputs.items():
        if name in arrays and (mask_name := f"{name}.mask") in inputs and mask_name not in declared:
            if ((mask := arrays.pop(mask_name)).dtype, mask.shape) != (dtypes.bool_, x.shape):
                raise InvalidArgumentError(f"the input {show(mask_name)} must be BOOL, with the shape {list(x.shape)}")
            arrays[name] = missing.join(x, mask)
    return arrays


def _modes(value: Any) -> list[ModeSpec]:
    items = value if type(value) is list else [value]
    return [read_queried_mode(item) if type(item) is str else read_mode(item) for item in items]


def _tensor_lists(op: Op, inputs: Iterable[str], parameters: Mapping[str, Any]) -> dict[str, list[str]]:
    """Group the inputs `arrays.0`, `arrays.1` and so on as the list `arrays`, unless a parameter gives that list."""
    items = sorted([(int(match[2]), match[1], name) for name in inputs if (match := _ITEM.fullmatch(name))])
    lists: dict[str, list[str]] = {}
    for _, argument, name in items:
        if argument in op.tensor_parameters and argument not in parameters:
            lists.setdefault(argument, []).append(name)
    return lists


def metadata(context: RequestContext, name: str) -> dict[str, Any]:
    """Describe a model's inputs and outputs."""
    model = _find_model(context, name)
    signature = json.loads(model) if isinstance(model, str) else _example_signature(model)
    tensors = {
        side: [tensor for item in signature[side].items() for tensor in _describe_tensor(*item)]
        for side in ("inputs", "outputs")
    }
    return {"name": name, "versions": ["1"], "platform": "tensord", **tensors}


def configuration(context: RequestContext, name: str) -> dict[str, Any]:
    """Describe a model in the form of Triton's model configuration."""
    description = metadata(context, name)
    tensors = {
        side[:-1]: [
            {"name": x["name"], "data_type": f"TYPE_{x['datatype']}", "dims": x["shape"]} for x in description[side]
        ]
        for side in ("inputs", "outputs")
    }
    return {"name": name, "platform": "tensord", "backend": "tensord", "max_batch_size": 0, **tensors}


def _describe_tensor(name: str, entry: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Describe one input or output. A masked one is two tensors."""
    dtype, shape = dtypes.from_name(entry["dtype"]), [size if type(size) is int else -1 for size in entry["shape"]]
    data_shape = [*shape, 2] if dtype in dtypes.COMPLEXES else shape
    data = {"name": name, "datatype": datatypes.name_of(dtype), "shape": data_shape}
    return [data, {"name": f"{name}.mask", "datatype": "BOOL", "shape": shape}] if entry.get("masked") else [data]


@functools.cache
def _example_signature(op: Op) -> dict[str, Any]:
    """Derive a signature from an op's example. An op takes many dtypes and ranks, but the protocol can state one."""
    program = op_program(op, {}, dict(op.example), {}, [])
    arrays: Mapping[str, Array] = program.inputs  # type: ignore[assignment]
    arguments, inputs = program.steps[0].args, dict[str, Array]()
    for name in op.tensor_parameters:
        if type(value := arguments[name]) is tuple:
            inputs |= {f"{name}.{index}": arrays[item] for index, item in enumerate(value) if type(item) is str}
        elif type(value) is str:
            inputs[name] = arrays[value]
    results = op.infer(op.replace(arguments, lambda name: TensorType(arrays[name].shape, arrays[name].dtype), str))
    outputs = dict(zip(op.output_names(len(results)), results, strict=True))

    def describe(x: Any) -> dict[str, Any]:
        return {"dtype": NAMES[np.dtype(x.dtype)], "shape": [-1] * (1 if type(x) is DependsOnData else len(x.shape))}

    return {
        "inputs": {name: describe(x) for name, x in inputs.items()},
        "outputs": {name: describe(x) for name, x in outputs.items()},
    }
