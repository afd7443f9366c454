"""Prepare a caller's example arguments for `torch.export`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.export.dynamic_shapes import _combine_args, _DerivedDim, _tree_map_with_path
from torch.utils import _pytree as pytree


def prepare(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any, device: str | None
) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """Return contiguous copies of the arguments on a device, and their dynamic shapes.

    Export would take a tensor that is passed twice for one input, would rely on an example's strides, and would refuse
    a dynamic dim of size 1.
    """
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):  # They know the tensors by identity.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    copies = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device, copy=True, memory_format=torch.contiguous_format), (args, kwargs)
    )
    if dynamic_shapes:
        by_name = _combine_args(module, *copies)
        arguments = by_name if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(by_name.values())
        _tree_map_with_path(_grow, arguments, dynamic_shapes, tree_name="inputs")
    return *copies, dynamic_shapes


def _grow(path: object, x: Any, dims: Any) -> None:
    """Repeat a tensor, in place, along each dim of size 1 that must be dynamic."""
    if isinstance(x, torch.Tensor) and isinstance(dims, dict | tuple | list):
        for dim, kind in dims.items() if isinstance(dims, dict) else enumerate(dims):
            is_dynamic = kind == Dim.DYNAMIC or (isinstance(kind, Dim) and not isinstance(kind, _DerivedDim))
            if is_dynamic and x.shape[dim : dim + 1] == (1,):
                x.data = torch.cat([x, x], dim)
