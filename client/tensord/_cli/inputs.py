"""Read the input file of `tensord run`."""

import json
import mmap
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, error_prefix, show
from tensord.spec.tables.cells import Cells, CsvOptions, read_cells
from tensord.spec.tables.table import Table, make_table, split_names
from tensord.spec.wire import json_text, npy, safetensors
from tensord.spec.wire.json_decoder import read_tensor

_UNSUPPORTED_SUFFIXES = (".xls", ".xlsx", ".ods", ".parquet", ".feather", ".gz", ".zip", ".pt", ".pth", ".pkl", ".h5")


class InputOptions(NamedTuple):
    """The flags that say how to read the input."""

    columns: str | None = None
    decimal: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    skip: int | None = None
    tensor: str | None = None
    by: str | None = None
    dtype: str | None = None


def read_input(path: Path, options: InputOptions) -> tuple[Array, Table | None]:
    """Return the file's data, and its table if it is one.

    The suffix decides the format. A file with an unknown suffix, or a pipe, is read as CSV.
    """
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InvalidArgumentError(f"{suffix} files are not read; save it as CSV, JSON, npy, npz or safetensors")
    try:
        data = _read(path, suffix, options)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read it: {error.strerror}") from None

    if isinstance(data, Cells):
        if options.tensor is not None:
            raise InvalidArgumentError("this is a table: choose with --columns, not --tensor")
        columns, by = (None if names is None else split_names(names) for names in (options.columns, options.by))
        table = make_table(data, columns, options.decimal, by, options.dtype)
        return table.data, table
    for flag in ("columns", "by", "decimal", "delimiter", "header", "skip"):
        if getattr(options, flag) is not None:
            raise InvalidArgumentError(f"--{flag} is for a table, and this is a tensor")
    return data, None


def _read(path: Path, suffix: str, options: InputOptions) -> Array | Cells:
    if suffix == ".npy":
        return npy.decode(memoryview(map_file(path)))
    if suffix == ".safetensors":
        tensors, _ = safetensors.decode(memoryview(map_file(path)))
        return tensors[_choose(tensors, options.tensor)]
    if suffix == ".npz":
        return _read_npz(path, options.tensor)
    if suffix == ".json":
        return _read_json(json_text.parse(path.read_bytes()), options.tensor)
    return read_cells(path.read_bytes(), CsvOptions(options.delimiter, options.header, options.skip))


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        if not path.stat().st_size:
            raise MalformedDataError("the file is empty")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _choose(names: Collection[str], requested: str | None) -> str:
    """Return the name of the tensor to read: the one that --tensor names, or else the file's only one."""
    if requested is None and len(names) == 1:
        return next(iter(names))
    if requested is not None and requested in names:
        return requested
    if not names:
        raise MalformedDataError("it holds no tensor")
    problem = "it holds several tensors" if requested is None else f"it has no tensor {show(requested)}"
    raise InvalidArgumentError(f"{problem}; choose with --tensor from {', '.join(map(show, list(names)[:20]))}")


def _read_npz(path: Path, requested: str | None) -> Array:
    """Read one array of an npz file. An array named `A.mask` is the mask of `A`."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            masks = {f"{name}.mask" for name in members} - {requested}
            name = _choose([name for name in members if name not in masks], requested)
            contents = {key: archive.read(members[key]) for key in (name, f"{name}.mask") if key in members}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise MalformedDataError(f"not a valid npz file: {error}") from None
    arrays = {key: npy.decode(memoryview(member)) for key, member in contents.items()}
    data, mask = arrays[name], arrays.get(f"{name}.mask")
    if mask is not None and (mask.dtype, mask.shape) != (dtypes.bool_, data.shape):
        raise MalformedDataError(f"{show(name + '.mask')} is the mask of {show(name)}, and must be bool of its shape")
    return missing.join(data, mask)


def _read_json(document: Any, requested: str | None) -> Array | Cells:
    """Read JSON that holds a tensor, tensors by name (as in a reply), or a table as a list of records."""
    if isinstance(document, list) and document and all(isinstance(record, dict) for record in document):
        return _read_records(document)
    if not isinstance(document, dict) or "data" in document:
        return read_tensor(document)
    tensors = document["outputs"] if isinstance(document.get("outputs"), dict) else document
    if tensors and all(isinstance(value, dict) and "data" not in value for value in tensors.values()):
        raise MalformedDataError('a table in JSON is a list of records; from pandas, use to_json(orient="records")')
    name = _choose(tensors, requested)
    with error_prefix(show(name)):
        return read_tensor(tensors[name])


def _read_records(records: list[dict[str, Any]]) -> Cells:
    def cell(value: Any) -> str:
        if value is None:
            return ""
        return value.strip() if isinstance(value, str) else json.dumps(value)

    names = list(dict.fromkeys(name for record in records for name in record))
    if not names:
        raise MalformedDataError("its records have no fields")
    if len(names) * len(records) > 4 * sum(map(len, records)) + 10_000:
        raise MalformedDataError("its records have few fields in common, and do not make a table")
    columns = [[cell(record.get(name)) for record in records] for name in names]
    typed = frozenset(j for j, name in enumerate(names) if not any(isinstance(r.get(name), str) for r in records))
    return Cells(names, columns, list(range(1, len(records) + 1)), row_unit="record", typed_columns=typed)
