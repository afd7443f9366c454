"""Write files atomically, and write the result of `tensord run` to a file."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from tensord._cli.inputs import TABLE_FORMATS
from tensord.spec import missing, wire
from tensord.spec.dtypes import Array
from tensord.spec.durability import sync_directory, sync_file
from tensord.spec.errors import InvalidArgumentError, TensordError
from tensord.spec.wire import json_encoder, npy, safetensors

if TYPE_CHECKING:
    from tensord.spec.tables.results import ResultColumn
    from tensord.spec.tables.table import Table

_MAX_THREADS = 8
TABLE_SUFFIXES = [suffix for suffix, format in TABLE_FORMATS.items() if format in wire.WRITTEN_TABLES]
SUFFIXES = (*TABLE_SUFFIXES, ".json", ".npz", ".safetensors")


class Result(NamedTuple):
    """The outputs of `tensord run`, with the options and the table that they came from."""

    op: str
    outputs: dict[str, Array]
    dim: int
    reverse: bool
    table: "Table | None"
    report: dict[str, Any] | None  # How the table was read.
    integers: Mapping[int, Array] = {}  # The columns whose results stay integers in a float64 output.

    def columns(self) -> "list[ResultColumn]":
        from tensord.spec.tables.results import result_columns  # pyarrow is slow to import.

        return result_columns(self.op, self.outputs, self.dim, self.table, self.integers)

    def table_chunks(self, format: str) -> Iterator[bytes]:
        from tensord.spec.tables.writing import table_chunks

        return table_chunks(self.columns(), format, min(os.cpu_count() or 1, _MAX_THREADS))

    def metadata(self) -> dict[str, Any]:
        """Return the fields that a reply has besides its outputs."""
        return {} if self.report is None else {"table": self.report}


def check_destination(path: Path, source: Path, what: str = "output", suffixes: Sequence[str] = SUFFIXES) -> None:
    """Validate an output path before any work is done, so that a mistake in it wastes no time."""
    if path.suffix.lower() not in suffixes:
        raise InvalidArgumentError(f"{path}: the {what}'s name must end in one of {', '.join(suffixes)}")
    _resolve_target(path)
    if path.exists() and source.exists() and path.samefile(source):
        raise InvalidArgumentError(f"{path}: this is the input, which the result would replace; choose another name")


def _resolve_target(path: Path) -> Path:
    target = path.resolve()
    if not target.parent.is_dir():
        raise InvalidArgumentError(f"{path}: there is no folder {path.parent}")
    if target.exists() and not target.is_file():
        raise InvalidArgumentError(f"{path}: it is a folder, a pipe or a device; name a file")
    return target


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block succeeds. On failure, `path` is left as it was."""
    target = _resolve_target(path)
    partial = target.with_name(f".tensord-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            sync_file(file)
        if target.exists():
            partial.chmod(target.stat().st_mode)
        os.replace(partial, target)
        with contextlib.suppress(OSError):  # The folder may be unreadable, or not support syncing.
            sync_directory(target.parent)
    except TensordError:  # A lost connection is an OSError too, but not a failure to write.
        raise
    except OSError as error:
        raise TensordError(f"{path}: cannot write it: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_file(path: Path, result: Result) -> None:
    with atomic_write(path) as file:
        if (suffix := path.suffix.lower()) == ".npz":
            arrays, _ = missing.split_all(result.outputs)
            for array in arrays.values():
                npy.check_writable(array)
            np.savez(file, allow_pickle=False, **arrays)
        else:
            file.writelines(_chunks(suffix, result))


def _chunks(suffix: str, result: Result) -> Iterable[bytes | memoryview]:
    if suffix in TABLE_SUFFIXES:
        return result.table_chunks(TABLE_FORMATS[suffix])
    if suffix == ".json":
        return json_encoder.reply_chunks(result.outputs, result.metadata())
    return safetensors.encode(result.outputs, result.metadata()).chunks
