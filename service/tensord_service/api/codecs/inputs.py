"""Collect a request's input tensors: those in its binary data, those written out in its JSON, and refs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.ops.parameters import as_scalar
from tensord.spec.program import UNNAMED_PREFIX, AbstractInput, Ref
from tensord.spec.wire.json_decoder import read_tensor
from tensord_service.api.codecs.fields import checked_text


class Inputs:
    """The inputs of a program that is being read, with the devices that they name and which require a gradient."""

    def __init__(self) -> None:
        self.sources: dict[str, Array | Ref | AbstractInput] = {}
        self.input_devices: dict[str, str] = {}
        self.requires_grad: list[str] = []

    def take_options(self, name: str, entry: dict[str, Any]) -> dict[str, Any]:
        """Record an input's `device` and `requires_grad`, and return the rest of its entry."""
        rest = dict(entry)
        if "device" in rest:
            self.input_devices[name] = checked_text("device", rest.pop("device"))
        if type(requires_grad := rest.pop("requires_grad", False)) is not bool:
            raise InvalidArgumentError(f"requires_grad is {show(requires_grad)}, but should be true or false")
        if requires_grad:
            self.requires_grad.append(name)
        return rest

    def add(self, name: str, value: Any) -> None:
        """Add an input that is an array, or the JSON of a ref, a number or a tensor."""
        if isinstance(value, dict) and ("device" in value or "requires_grad" in value):
            value = self.take_options(name, value)
        if isinstance(value, np.ndarray):
            self.sources[name] = value
        elif isinstance(value, Mapping) and "ref" in value:
            if len(value) > 1:
                extra = min(value.keys() - {"ref"})
                raise InvalidArgumentError(f"a ref has its own data, so it cannot have the field {show(extra)}")
            self.sources[name] = Ref(checked_text("ref", value["ref"]))
        elif isinstance(number := as_scalar(value), complex):
            self.sources[name] = np.asarray(number)
        else:
            self.sources[name] = read_tensor(value)

    def add_unnamed(self, value: Any) -> str:
        """Add a tensor that is written inside a step's arguments, and return the name generated for it."""
        name = f"{UNNAMED_PREFIX}{len(self.sources)}"
        self.add(name, value)
        return name
