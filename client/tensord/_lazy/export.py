"""Trace a Python function, and encode it as the request body that saves it as a program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensord._http import calls
from tensord._lazy import scopes
from tensord._lazy.graph import Value
from tensord._lazy.placeholders import Placeholder
from tensord._lazy.session import Session
from tensord._lazy.tensor import RemoteTensor, check_same_service
from tensord._lazy.tracing import TracedProgram
from tensord.spec.dtypes import NAMES
from tensord.spec.errors import DTypeError, InvalidArgumentError, TooLargeError, show
from tensord.spec.program import MAX_SAVED_BYTES
from tensord.spec.tensor import Tensor
from tensord.spec.wire import safetensors
from tensord.spec.wire.raw import Body


def trace(session: Session, function: Callable[..., Any], placeholders: Sequence[Tensor]) -> tuple[TracedProgram, Body]:
    """Call the function on the placeholders, and return the traced program with its request body."""
    _placeholders_by_name(session, placeholders)
    session.run()  # Whatever was computed earlier becomes a constant, whether or not it has been read.
    with session.tracing(), scopes.suspended():
        return encode(session, placeholders, function(*placeholders))


def encode(
    session: Session,
    placeholders: Sequence[Tensor],
    returned: Any,
    *,
    checks: Sequence[Any] = (),
    guards: Sequence[str] = (),
) -> tuple[TracedProgram, Body]:
    """Return the program that computes `returned` from the placeholders, with its request body.

    The steps of the tensors in `checks` run too. A placeholder that is `stored_as` a name stands for that named tensor.
    """
    parameters, results = _placeholders_by_name(session, placeholders), _named_results(session, returned)
    traced = TracedProgram([*results.values(), *[x._current_value() for x in checks]])
    for name, value in traced.placeholders.items():
        if parameters.get(name) is not value and value.stored_as is None:
            raise InvalidArgumentError(f"the function uses the placeholder {name}, which is not among its arguments")
    if duplicates := results.keys() & parameters.keys():
        raise InvalidArgumentError(f"{min(duplicates)} is the name of an input, and of an output")

    constants = [x for x in traced.inputs.values() if x.stored_as is None and not isinstance(x, Placeholder)]
    if (size := sum([x.nbytes for x in constants])) > MAX_SAVED_BYTES:
        raise TooLargeError(
            f"the function uses {size} bytes of unnamed tensors, and a program may have at most {MAX_SAVED_BYTES}; "
            "store them in service.tensors, and take them from there"
        )
    arrays = {x.name: session.read(x) for x in constants}
    inputs = {name: {**x.entry} for name, x in parameters.items()} | {x.name: {"device": x.device} for x in constants}
    for x in traced.inputs.values():
        if x.stored_as is not None:  # Include its type, so that a call fails clearly if that has changed.
            inputs[x.name] = {"ref": x.stored_as, "dtype": NAMES[x.dtype], "shape": x.shape, "device": x.device}

    steps = traced.program()[1]["steps"]
    steps += [{"op": "getitem", "args": {"x": x.name, "key": [...]}, "out": [name]} for name, x in results.items()]
    device = next(iter((parameters or results).values())).device
    _hoist_device(device, list(inputs.values()), steps)
    document = {"inputs": inputs, "steps": steps, "fetch": list(results), "device": device}
    if guards:
        document["guards"] = guards
    return traced, safetensors.encode(arrays, calls.to_json(document))


def _placeholders_by_name(session: Session, placeholders: Sequence[Tensor]) -> dict[str, Placeholder]:
    by_name = {}
    for x in placeholders:
        if not (isinstance(x, RemoteTensor) and isinstance(value := x._current_value(), Placeholder)):
            raise DTypeError("each argument after the function must come from td.placeholder")
        check_same_service(session.device("cpu"), x.device)
        if value.name in by_name:
            raise InvalidArgumentError(f"two placeholders have the name {value.name}")
        by_name[value.name] = value
    return by_name


def _named_results(session: Session, results: Any) -> dict[str, Value]:
    """Name the function's results: by their keys or fields, as `out0`, `out1` and so on, or as `out`."""
    if isinstance(results, tuple | list):
        names = getattr(results, "_fields", None) or [f"out{position}" for position in range(len(results))]
        results = dict(zip(names, results, strict=True))
    elif not isinstance(results, Mapping):
        results = {"out": results}
    if not results:
        raise InvalidArgumentError("the function returns no tensor")
    for name, x in results.items():
        if not isinstance(x, RemoteTensor):
            raise DTypeError(f"the function must give tensors, and its {name} is a {type(x).__name__}")
        if not isinstance(name, str) or name.rstrip("_").isdecimal():  # Intermediate values have numbers for names.
            raise InvalidArgumentError(f"{show(name)} cannot name an output; use text that is not a number")
        check_same_service(session.device("cpu"), x.device)
    return {name: x._current_value() for name, x in results.items()}


def _hoist_device(device: str, inputs: Sequence[dict[str, Any]], steps: Sequence[dict[str, Any]]) -> None:
    """If everything is on one device, remove it from the inputs and steps, so that a call may choose another."""
    devices = [entry["device"] for entry in inputs] + [step["args"].get("device") for step in steps]
    if {device, None}.issuperset(devices) and all(step["op"] != "to_device" for step in steps):
        for entry in inputs:
            del entry["device"]
        for step in steps:
            step["args"] = {name: value for name, value in step["args"].items() if name != "device"}
