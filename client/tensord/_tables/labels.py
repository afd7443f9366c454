"""Decide, by an array's shape, which labels of a frame or a series belong to it."""

from typing import Any

from tensord._tables.builders import BUILDERS, Builder
from tensord._tables.frames import columns_of, has_number_dtype, is_frame, is_frame_or_series, library_of, to_native
from tensord._tables.series import read_series
from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import DTypeError, InvalidArgumentError


def with_labels(array: Array, like: Any) -> Any:
    """Return a copy of the array as a frame or a series, with the library and the labels of `like`."""
    if not is_frame_or_series(like):
        raise InvalidArgumentError(
            f"like is a {type(like).__name__}, but should be a data frame or a series of pandas, Polars or Arrow"
        )
    native, library = to_native(like)
    if library not in BUILDERS:
        raise InvalidArgumentError(f"like wraps a {type(native).__name__}; convert it to pandas, Polars or Arrow")
    if array.dtype.kind == "c" and library != "pandas":
        raise DTypeError(f"{library} has no complex numbers; convert the real and the imaginary part separately")

    # No library has bfloat16. Column-major order lets each column be used without another copy.
    dtype = dtypes.float32 if array.dtype == dtypes.bfloat16 else dtypes.native(array.dtype)
    data, mask = missing.split(array)
    array = missing.join(data.astype(dtype, order="F"), None if mask is None else mask.copy(order="F"))

    builder = BUILDERS[library](native)
    if is_frame(native):
        result = _like_frame(array, builder, [column for _, column in columns_of(native, library)])
    else:
        result = _like_series(array, builder)

    cls: type = type(like)
    if library_of(cls) == "narwhals":
        import narwhals as nw

        return nw.from_native(result, allow_series=True)
    return result


def _like_series(array: Array, builder: Builder) -> Any:
    shape = (len(builder.like), *builder.item_shape())
    if array.shape not in (shape, shape[:1]):
        raise InvalidArgumentError(f"the tensor has shape {array.shape}, but like is a series of shape {shape}")
    return builder.series(array)


def _like_frame(array: Array, builder: Builder, columns: list[Any]) -> Any:
    rows, everything = len(builder.like), list(range(len(columns)))
    # `select_dtypes("number")` of pandas and `selectors.numeric()` of Polars leave out booleans, which a tensor takes.
    is_number = [has_number_dtype(column) for column in columns]
    numbers = [j for j in everything if is_number[j]]
    readable = [j for j in everything if is_number[j] or _is_readable(columns[j])]

    for positions in (readable, numbers):
        if (result := _for_columns(array, builder, positions)) is not None:
            return result
    if array.shape in ((rows,), (rows, 1)):
        return builder.by_row(array.reshape(rows), as_frame=array.ndim == 2)
    # The caller may have turned the other columns into numbers.
    if (result := _for_columns(array, builder, everything)) is not None:
        return result

    width = len(readable)
    numeric = "" if width == len(columns) else f", {width} of them numeric"
    raise InvalidArgumentError(
        f"the tensor has shape {array.shape}, but like has {rows} rows and {len(columns)} columns{numeric}; the shapes "
        f"that fit are {(rows, width)}, {(width,)} for the columns, {(rows,)} for the rows, and {(width, width)} for "
        "pairs of columns; for a part of the frame, pass that part as like"
    )


def _for_columns(array: Array, builder: Builder, positions: list[int]) -> Any:
    """Label the array's last dim with the columns at these positions, or return None if its shape does not fit them."""
    width = len(positions)
    if array.shape == (len(builder.like), width):
        return builder.frame(positions, _columns_in(array))
    if array.shape == (width,):
        return builder.by_column(positions, array)
    if array.shape in ((1, width), (width, width)):
        return builder.summary(positions, _columns_in(array), is_square=len(array) > 1)
    return None


def _is_readable(column: Any) -> bool:
    try:
        read_series(column, allow_nested=False)
    except (DTypeError, InvalidArgumentError):
        return False
    return True


def _columns_in(array: Array) -> list[Array]:
    data, mask = missing.split(array)
    return [missing.join(data[:, j], None if mask is None else mask[:, j]) for j in range(data.shape[1])]
