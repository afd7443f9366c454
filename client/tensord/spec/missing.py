"""An array with gaps is a `numpy.ma.MaskedArray`. That module is slow to import, so a plain array never touches it."""

import sys
from collections.abc import Callable, Mapping

import numpy as np

from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError


def is_masked(value: object) -> bool:
    return type(value) is not np.ndarray and "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def join(data: Array, mask: Array | None) -> Array:
    """It shares both arrays' memory. The fill value is given, since NumPy's own fits neither bfloat16 nor int8."""
    if mask is None:
        return data
    array: Array = np.ma.MaskedArray(data, mask, shrink=False, fill_value=data.dtype.type(0))
    return array


def split(array: Array) -> tuple[Array, Array | None]:
    """The data, and the mask if there is one."""
    return (np.asarray(array), np.ma.getmaskarray(array)) if is_masked(array) else (array, None)


def split_all(arrays: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, str]]:
    """Plain arrays, as a file holds them, and for each that was masked the name of its mask."""
    plain, masks = dict(arrays), {}
    for name, array in arrays.items():
        plain[name], mask = split(array)
        if mask is not None:
            masks[name] = f"{name}.mask"
            while masks[name] in plain:
                masks[name] += "_"
            plain[masks[name]] = mask
    return plain, masks


def require_complete(array: Array) -> Array:
    """A plain array, for a place that cannot hold a gap."""
    data, mask = split(array)
    if mask is not None and mask.any():
        raise InvalidArgumentError(
            f"{mask.sum()} of its {mask.size} elements are missing; read it with numpy(), or close the gaps with filled"
        )
    return data


def rearrange(function: Callable[[Array], Array], array: Array) -> Array:
    """Copy or rearrange an array, and its mask in the same way."""
    data, mask = split(array)
    return function(data) if mask is None else join(function(data), function(mask))
