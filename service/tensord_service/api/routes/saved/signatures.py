"""Validate a program that is being saved, and derive its signature."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.program import Ref, blame_step, is_unnamed
from tensord_service.api.codecs.fields import get_field
from tensord_service.api.codecs.symbols import FreeSymbols
from tensord_service.api.routes.explain import explain
from tensord_service.engine import tensor_registry
from tensord_service.engine.context import RequestContext

_DATA_FIELDS = {"data", "ref", "complex"}


def signature_of(context: RequestContext, arrays: Mapping[str, Array], document: dict[str, Any]) -> dict[str, Any]:
    """Return a program's inputs, outputs, guards, named tensors and device. Raise an error if it cannot be saved."""
    for effect in ("keep", "store", "release"):
        if document.get(effect):
            raise InvalidArgumentError(f"a saved program has no {effect}; give that in a call of it")
    if not document.get("fetch"):
        raise InvalidArgumentError("a saved program needs fetch, which names its outputs")
    symbols = FreeSymbols(partial(tensor_registry.type_of, context))
    program, explanation = explain(context, arrays, document, symbols)

    refs = {name: source.name for name, source in program.inputs.items() if type(source) is Ref}
    for name, ref in refs.items():
        if ref.startswith("~"):
            subject = "" if is_unnamed(name) else f"input {show(name)}: "
            detail = f"{subject}a leased ref would not last as long as the program; store the tensor under a name"
            raise blame_step(InvalidArgumentError(detail).with_fields(input=name), program)
    entries = {name: entry for name, entry in get_field(document, "inputs", dict).items() if type(entry) is dict}
    bound = {size.strip() for entry in entries.values() for size in entry.get("shape") or () if type(size) is str}
    if unbound := symbols.names.keys() - bound:
        raise InvalidArgumentError(
            f"no call could give the symbol {min(unbound)} a value, since no input has it alone as a size"
        )

    values = explanation["values"]
    parameters = [name for name, entry in entries.items() if name not in arrays and not entry.keys() & _DATA_FIELDS]
    return {
        "inputs": {name: {"dtype": values[name]["dtype"], "shape": entries[name]["shape"]} for name in parameters},
        "outputs": {
            name: {key: values[name][key] for key in ("dtype", "shape", "masked") if key in values[name]}
            for name in program.fetch or ()
        },
        "guards": explanation["guards"],
        "tensors": sorted(set(refs.values())),
        "device": program.device,
    }
