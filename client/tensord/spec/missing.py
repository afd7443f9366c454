"""Helpers for arrays with missing values, which are `numpy.ma.MaskedArray`s.

`numpy.ma` is slow to import, so these functions do not touch it for a plain array.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError


def is_masked(value: object) -> bool:
    return type(value) is not np.ndarray and "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def join(data: Array, mask: Array | None) -> Array:
    """Return a masked array that shares memory with `data` and `mask`, or `data` itself if the mask is None."""
    if mask is None:
        return data
    # NumPy's default fill value fits neither bfloat16 nor int8.
    array: Array = np.ma.MaskedArray(data, mask, shrink=False, fill_value=data.dtype.type(0))
    return array


def split(array: Array) -> tuple[Array, Array | None]:
    """Return an array's data and its mask, which is None for a plain array."""
    return (np.asarray(array), np.ma.getmaskarray(array)) if is_masked(array) else (array, None)


def split_all(arrays: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the arrays with each mask as a separate entry, as a file holds them, and the masks' names by array."""
    plain = dict(arrays)
    masks = mask_names(arrays, [name for name, array in arrays.items() if is_masked(array)])
    for name, mask_name in masks.items():
        plain[name], plain[mask_name] = np.asarray(arrays[name]), np.ma.getmaskarray(arrays[name])
    return plain, masks


def mask_names(names: Collection[str], masked: Iterable[str]) -> dict[str, str]:
    """Choose a name for the mask of each `masked` array, which is not among the `names` of all the arrays."""
    masks = {name: f"{name}.mask" for name in masked}
    for name in masks:
        while masks[name] in names:
            masks[name] += "_"
    return masks


def require_complete(array: Array) -> Array:
    """Return the data as a plain array, or raise an error if any element is missing."""
    data, mask = split(array)
    if mask is not None and mask.any():
        raise InvalidArgumentError(
            f"{mask.sum()} of its {mask.size} elements are missing; read it with numpy(), or replace them with filled()"
        )
    return data


def rearrange(function: Callable[[Array], Array], array: Array) -> Array:
    """Apply a function that copies or rearranges elements to both an array's data and its mask."""
    data, mask = split(array)
    return function(data) if mask is None else join(function(data), function(mask))
