"""Write a file whole or not at all, and the result of `tensord run` to one."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.durability import sync_directory, sync_file
from tensord.spec.errors import InvalidArgumentError, TensordError
from tensord.spec.tables.results import Column, csv_chunks, result_columns
from tensord.spec.tables.table import Table
from tensord.spec.wire import json_encoder, npy, safetensors

SUFFIXES = (".csv", ".json", ".npz", ".safetensors")


class Result(NamedTuple):
    op: str
    outputs: dict[str, Array]
    dim: int
    reverse: bool
    table: Table | None
    report: dict[str, Any] | None  # the table's
    integers: Mapping[int, Array] = {}  # the table's columns whose results stay integers in a float64 output

    def columns(self) -> list[Column]:
        return result_columns(self.op, self.outputs, self.dim, self.table, self.integers)

    def rest(self) -> dict[str, Any]:
        """What a reply holds beside its outputs."""
        return {} if self.report is None else {"table": self.report}


def check_destination(path: Path, source: Path, what: str = "output", suffixes: Sequence[str] = SUFFIXES) -> None:
    """Before the work, so that a slip in the name costs nothing."""
    if path.suffix.lower() not in suffixes:
        raise InvalidArgumentError(f"{path}: the {what}'s name must end in one of {', '.join(suffixes)}")
    _target(path)
    if path.exists() and source.exists() and path.samefile(source):
        raise InvalidArgumentError(f"{path}: this is the input, which the result would replace; choose another name")


def _target(path: Path) -> Path:
    target = path.resolve()
    if not target.parent.is_dir():
        raise InvalidArgumentError(f"{path}: there is no folder {path.parent}")
    if target.exists() and not target.is_file():
        raise InvalidArgumentError(f"{path}: it is a folder, a pipe or a device; name a file")
    return target


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file appears whole or not at all, and a failure leaves an earlier one as it was."""
    target = _target(path)
    partial = target.with_name(f".tensord-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            sync_file(file)
        if target.exists():
            partial.chmod(target.stat().st_mode)
        os.replace(partial, target)
        with contextlib.suppress(OSError):  # the folder may be unreadable, or its file system unable to sync one
            sync_directory(target.parent)
    except TensordError:  # a lost connection is an OSError too
        raise
    except OSError as error:
        raise TensordError(f"{path}: cannot write it: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_file(path: Path, result: Result) -> None:
    with replacing(path) as file:
        if (suffix := path.suffix.lower()) == ".npz":
            arrays, _ = missing.split_all(result.outputs)
            for array in arrays.values():
                npy.check_writable(array)
            np.savez(file, allow_pickle=False, **arrays)
        else:
            file.writelines(_chunks(suffix, result))


def _chunks(suffix: str, result: Result) -> Iterable[bytes | memoryview]:
    if suffix == ".csv":
        return csv_chunks(result.columns())
    if suffix == ".json":
        return json_encoder.reply_chunks(result.outputs, result.rest())
    return safetensors.encode(result.outputs, result.rest()).chunks
