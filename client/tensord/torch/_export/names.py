"""Name a program's inputs after the parameters of `forward`, and its outputs after the keys of what that returns."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensord.spec.errors import InvalidArgumentError
from tensord.spec.symbolic.values import validate_symbol_name


def input_names(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Return a name for each leaf of the arguments. Those in a list or a dict are named like `xs_0` or `batch_mask`."""
    names: list[str] = []
    for parameter in inspect.signature(module.forward).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{position}" for position in range(len(args))]
        names.append(parameter.name)

    leaves = pytree.tree_leaves_with_path({**dict(zip(names, args, strict=False)), **kwargs})
    return _distinct([_identifier(_joined(path)) for path, _ in leaves], ())


def output_names(structure: pytree.TreeSpec, taken: Sequence[str]) -> list[str]:
    """Return a name for each leaf of the result: its key or field, or `out` and its position."""
    example = pytree.tree_unflatten([torch.empty(0) for _ in range(structure.num_leaves)], structure)
    names = [_joined(path) for path, _ in pytree.tree_leaves_with_path(example)]
    return _distinct([name if name[:1].isalpha() else f"out{name}" for name in names], taken)


def _joined(path: Sequence[Any]) -> str:
    return "_".join([str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", key)))) for key in path])


def _identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)[:60]
    try:
        return validate_symbol_name(name)
    except InvalidArgumentError:  # It is a reserved word, such as `min`.
        return f"{name}_"


def _distinct(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    """Add underscores to each name that is in use."""
    used = dict.fromkeys(taken)
    for name in names:
        while name in used:
            name += "_"
        used[name] = None
    return list(used)[len(taken) :]
