"""Read the input file of `tensord run`."""

import mmap
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensord.spec import dtypes, missing, wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, error_prefix, show
from tensord.spec.tables.options import Budget, TableOptions
from tensord.spec.wire import json_text, npy, safetensors
from tensord.spec.wire.json_decoder import read_tensor

if TYPE_CHECKING:
    from tensord.spec.tables.table import Table

TABLE_FORMATS = {
    ".csv": wire.CSV,
    **dict.fromkeys((".parquet", ".pq"), wire.PARQUET),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), wire.ARROW_FILE),
    ".arrows": wire.ARROW_STREAM,
    **dict.fromkeys((".xlsx", ".xlsm"), wire.XLSX),
    **dict.fromkeys((".jsonl", ".ndjson"), wire.JSON_LINES),
}
_TENSOR_SUFFIXES = (".json", ".npy", ".npz", ".safetensors")
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".zip", ".bz2", ".xz", ".zst", ".tar", ".pt", ".pth", ".pkl", ".h5")


def read_input(path: Path, options: TableOptions, tensor: str | None, budget: Budget) -> "Array | Table":
    """Return the file's table, or its tensor. `tensor` names one, if the file has several.

    The suffix decides the format. A file with an unknown suffix, or a pipe, is read as CSV.
    """
    is_gzipped = path.suffix.lower() == ".gz"
    suffix = (Path(path.stem) if is_gzipped else path).suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES or (is_gzipped and suffix in _TENSOR_SUFFIXES):
        raise InvalidArgumentError(
            f"{suffix}{'.gz' * is_gzipped} files are not read; save it as CSV, Parquet, Arrow, xlsx, JSON Lines, JSON, "
            "npy, npz or safetensors"
        )
    try:
        content = _read_tensor_file(path, suffix, tensor) if suffix in _TENSOR_SUFFIXES else path.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read it: {error.strerror}") from None

    if not isinstance(content, bytes | list):
        for flag, value in options._asdict().items():
            if value != TableOptions._field_defaults[flag] and flag != "dtype":
                raise InvalidArgumentError(f"--{flag} is for a table, and this is a tensor")
        return content
    if tensor is not None:
        raise InvalidArgumentError("this is a table: choose with --columns, not --tensor")

    from tensord.spec.tables import reading  # pyarrow is slow to import.

    if isinstance(content, list):
        return reading.read_records(content, options, budget)
    data = reading.gunzip(content, budget) if is_gzipped else content
    return reading.read_table(data, TABLE_FORMATS.get(suffix, wire.CSV), options, budget)


def _read_tensor_file(path: Path, suffix: str, requested: str | None) -> Array | list[dict[str, Any]]:
    if suffix == ".npy":
        return npy.decode(memoryview(map_file(path)))
    if suffix == ".safetensors":
        tensors, _ = safetensors.decode(memoryview(map_file(path)))
        return tensors[_choose(tensors, requested)]
    if suffix == ".npz":
        return _read_npz(path, requested)
    return _read_json(json_text.parse(path.read_bytes()), requested)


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


def _read_json(document: Any, requested: str | None) -> Array | list[dict[str, Any]]:
    """Read JSON that holds a tensor, tensors by name (as in a reply), or a table as a list of records."""
    if isinstance(document, list) and document and all(isinstance(record, dict) for record in document):
        return document
    if not isinstance(document, dict) or "data" in document:
        return read_tensor(document)
    tensors = document["outputs"] if isinstance(document.get("outputs"), dict) else document
    if tensors and all(isinstance(value, dict) and "data" not in value for value in tensors.values()):
        raise MalformedDataError('a table in JSON is a list of records; from pandas, use to_json(orient="records")')
    name = _choose(tensors, requested)
    with error_prefix(show(name)):
        return read_tensor(tensors[name])
