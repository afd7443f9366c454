"""A model is one of the tenant's saved programs, or else an op."""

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
from tensord_service.api.codecs.mode_stacks import read_mode, read_queried_mode
from tensord_service.api.codecs.op_requests import program_of
from tensord_service.api.codecs.programs import only_fields
from tensord_service.api.routes.inference import datatypes
from tensord_service.api.routes.inference.requests import Inference
from tensord_service.api.routes.saved.calls import called
from tensord_service.engine.context import RequestContext
from tensord_service.state.storage.entries import Condition

_ITEM = re.compile(r"(\w+)\.([0-9]{1,9})")
_PAGE = 10_000


def _found(context: RequestContext, name: str) -> Op | str:
    """An op, or a program's signature. The program comes first, so that a new op never takes a name from one."""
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
    listed, after = list(OPS), ""
    while page := context.engine.store.programs(context.tenant, "", after, _PAGE):
        context.reserve_overhead(sum([4 * len(saved.name) + 512 for saved in page]))
        listed, after = listed + [saved.name for saved in page], page[-1].name
    return list(dict.fromkeys(listed))


def program_for(context: RequestContext, name: str, request: Inference) -> Program:
    model, parameters = _found(context, name), dict(request.parameters)
    if isinstance(model, str):
        only_fields("a saved program's parameters", parameters, ("device", "mode", "disable"))
        modes = [{"name": use.name, "id": use.id, **use.settings} for use in _modes(parameters.pop("mode", []))]
        return called(
            context,
            name,
            _with_masks(request.arrays, json.loads(model)["inputs"]),
            {**parameters, "modes": modes},
            Condition(),
        )
    try:
        stack = _modes(parameters.pop("mode", []))
        options = {own: value for own, value in parameters.items() if type(value) is str}
        given = {own.removeprefix("arg."): value for own, value in parameters.items() if own not in options}
        arrays = _with_masks(request.arrays, ())
        return program_of(model, arrays, _lists(model, arrays, parameters) | given, options, stack)
    except TensordError as error:
        raise prefix_error(error, model.name) from None


def _with_masks(given: Mapping[str, Array], declared: Container[str]) -> dict[str, Array]:
    """The input `NAME.mask` has the gaps of `NAME`, unless the model has an input of that very name."""
    arrays = dict(given)
    for name, x in given.items():
        if name in arrays and (own := f"{name}.mask") in given and own not in declared:
            if ((mask := arrays.pop(own)).dtype, mask.shape) != (dtypes.bool_, x.shape):
                raise InvalidArgumentError(f"the input {show(own)} must be BOOL, with the shape {list(x.shape)}")
            arrays[name] = missing.join(x, mask)
    return arrays


def _modes(given: Any) -> list[ModeSpec]:
    return [
        read_queried_mode(one) if type(one) is str else read_mode(one)
        for one in (given if type(given) is list else [given])
    ]


def _lists(op: Op, inputs: Iterable[str], parameters: Mapping[str, Any]) -> dict[str, list[str]]:
    """The inputs `arrays.0`, `arrays.1` and so on are the items of `arrays`, unless a parameter lists them."""
    items = sorted([(int(match[2]), match[1], name) for name in inputs if (match := _ITEM.fullmatch(name))])
    return {
        own: [name for _, whose, name in items if whose == own]
        for own in op.tensor_parameters
        if own not in parameters and any(own == whose for _, whose, _ in items)
    }


def metadata(context: RequestContext, name: str) -> dict[str, Any]:
    model = _found(context, name)
    signature = json.loads(model) if isinstance(model, str) else _of_example(model)
    tensors = {
        side: [own for item in signature[side].items() for own in _described(*item)] for side in ("inputs", "outputs")
    }
    return {"name": name, "versions": ["1"], "platform": "tensord", **tensors}


def configuration(context: RequestContext, name: str) -> dict[str, Any]:
    """Triton's form of the same."""
    described = metadata(context, name)
    tensors = {
        side[:-1]: [
            {"name": x["name"], "data_type": f"TYPE_{x['datatype']}", "dims": x["shape"]} for x in described[side]
        ]
        for side in ("inputs", "outputs")
    }
    return {"name": name, "platform": "tensord", "backend": "tensord", "max_batch_size": 0, **tensors}


def _described(name: str, entry: Mapping[str, Any]) -> list[dict[str, Any]]:
    dtype, shape = dtypes.from_name(entry["dtype"]), [size if type(size) is int else -1 for size in entry["shape"]]
    own = {"name": name, "datatype": datatypes.name_of(dtype), "shape": shape + [2] * (dtype in dtypes.COMPLEXES)}
    return [own, {"name": f"{name}.mask", "datatype": "BOOL", "shape": shape}] if entry.get("masked") else [own]


@functools.cache
def _of_example(op: Op) -> dict[str, Any]:
    """An op takes many dtypes and ranks, and the protocol can state one."""
    program = program_of(op, {}, dict(op.example), {}, [])
    arrays: Mapping[str, Array] = program.inputs  # type: ignore[assignment]
    arguments, inputs = program.steps[0].args, {}
    for own in op.tensor_parameters:
        items = arguments[own] if type(arguments[own]) is tuple else None
        for position, item in enumerate([arguments[own]] if items is None else items):
            if type(item) is str:
                inputs[own if items is None else f"{own}.{position}"] = arrays[item]
    results = op.infer(op.replace(arguments, lambda own: TensorType(arrays[own].shape, arrays[own].dtype), str))
    outputs = dict(zip(op.output_names(len(results)), results, strict=True))

    def typed(x: Any) -> dict[str, Any]:
        return {"dtype": NAMES[np.dtype(x.dtype)], "shape": [-1] * (1 if type(x) is DependsOnData else len(x.shape))}

    return {
        side: {own: typed(x) for own, x in found.items()} for side, found in (("inputs", inputs), ("outputs", outputs))
    }
