"""Open a checkpoint: one safetensors file, or the shards that an `index.json` lists."""

import mmap
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from tensord._cli.inputs import map_file
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, error_prefix, show
from tensord.spec.wire import json_text, safetensors


class Shard(NamedTuple):
    """A mapped safetensors file, and the tensors to take from it."""

    mapped: mmap.mmap
    tensors: Mapping[str, Array]
    metadata: Mapping[str, str]


def open_checkpoint(path: Path) -> list[Shard]:
    """Map a checkpoint's files, and check all their headers. A file whose name ends in `.json` is an index."""
    if path.suffix.lower() != ".json":
        return [_open_shard(path)]

    shards = []
    for file, names in _read_index(path).items():
        with error_prefix(f"its shard {show(file)}"):
            shard = _open_shard(path.parent / _relative_path(file))
            if absent := [name for name in names if name not in shard.tensors]:
                raise MalformedDataError(f"it lacks the tensor {show(absent[0])}, which the index assigns to it")
        shards.append(shard._replace(tensors={name: shard.tensors[name] for name in names}))
    return shards


def _read_index(path: Path) -> dict[str, list[str]]:
    """Return the names of the tensors in each shard."""
    weight_map = json_text.parse_object(memoryview(_map(path))).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise MalformedDataError("an index needs a weight_map, which maps each tensor's name to the file of its shard")
    names = defaultdict(list)
    for name, file in weight_map.items():
        names[file].append(name)
    return names


def _relative_path(file: str) -> Path:
    """Check that a shard's path stays in the index's folder. Links are followed, since download caches use them."""
    path = PureWindowsPath(file)  # It knows both separators, and drives.
    if path.anchor or ".." in path.parts or not file.isprintable():
        raise MalformedDataError("it must be a path inside the index's folder, with no root and no ..")
    if path.suffix.lower() in (".bin", ".pt", ".pth"):
        raise MalformedDataError("it is a pickle, which is never read; use the checkpoint's safetensors files")
    return Path(*path.parts)


def _open_shard(path: Path) -> Shard:
    mapped = _map(path)
    return Shard(mapped, *safetensors.open_file(memoryview(mapped)))


def _map(path: Path) -> mmap.mmap:
    try:
        if path.exists() and not path.is_file():
            raise InvalidArgumentError("it is a folder or a pipe; name a safetensors file or an index.json")
        return map_file(path)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read it: {error.strerror}") from None
