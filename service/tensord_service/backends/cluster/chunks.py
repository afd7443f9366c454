"""Split a tensor into chunks, and turn a layer of tasks into a `dask.array`.

A tensor's chunks depend only on its shape, and each is a range of its elements in row-major order. Operands of the same
shape therefore always line up, and a reshape moves little data.
"""

import bisect
import itertools
import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import TaskRef

from tensord.spec.dtypes import DType
from tensord.spec.sizes import Shape

_NAME_PREFIX = "tensord-"

Chunks: TypeAlias = tuple[tuple[int, ...], ...]  # for each dim, the sizes along it
Index: TypeAlias = tuple[int, ...]  # of a chunk in the grid
DaskArray: TypeAlias = Any  # a dask.array.Array


class Chunk(NamedTuple):
    """The position, the first element and the shape of one chunk of a tensor."""

    position: Index  # in the grid of chunks
    starts: tuple[int, ...]
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Span(NamedTuple):
    """A range of the elements of one of several flat arrays. `source` is that array's index."""

    source: int
    start: int
    stop: int


def _split(shape: Shape, limit: int) -> tuple[int, int]:
    """Return the dim to split so that a chunk has at most `limit` elements, and the chunk length along it.

    The dims before it have chunks of length 1, and the dims after it stay whole.
    """
    dim, inner_size = len(shape) - 1, 1
    while inner_size * shape[dim] <= limit:
        dim, inner_size = dim - 1, inner_size * shape[dim]
    parts = -(-shape[dim] // (limit // inner_size))
    return dim, -(-shape[dim] // parts)


def chunk_count(shape: Shape, limit: int) -> int:
    """Return the number of chunks of a shape without listing them."""
    if math.prod(shape) <= limit:
        return 1
    dim, step = _split(shape, limit)
    return int(math.prod(shape[:dim]) * -(-shape[dim] // step))


def chunk_sizes(shape: Shape, limit: int) -> Chunks:
    """Return the chunks of a shape in Dask's form. Each has at most `limit` elements."""
    if math.prod(shape) <= limit:
        return tuple([(size,) for size in shape])
    dim, step = _split(shape, limit)
    steps = tuple([min(step, shape[dim] - start) for start in range(0, shape[dim], step)])
    return (*[(1,) * size for size in shape[:dim]], steps, *[(size,) for size in shape[dim + 1 :]])


def iter_chunks(chunks: Chunks) -> Iterator[Chunk]:
    """Yield the chunks of a grid in row-major order."""
    per_dim = [list(zip(itertools.count(), itertools.accumulate(sizes, initial=0), sizes)) for sizes in chunks]
    for entries in itertools.product(*per_dim):
        yield Chunk(*(zip(*entries, strict=True) if entries else ((), (), ())))


def locate_chunks(sizes: Sequence[int], chunks: Chunks) -> Iterator[tuple[Chunk, list[Span]]]:
    """Yield each chunk with the spans that hold its elements, among consecutive flat arrays of these sizes."""
    edges, start = list(itertools.accumulate(sizes, initial=0)), 0
    for chunk in iter_chunks(chunks):
        stop = start + chunk.size
        touched = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
        yield chunk, [Span(n, max(start - edges[n], 0), min(stop, edges[n + 1]) - edges[n]) for n in touched]
        start = stop


def new_name(kind: str) -> str:
    """Return a random task name. Unlike a hash of the work, it never lets two requests share a task."""
    return f"{_NAME_PREFIX}{kind}-{uuid.uuid4().hex}"


def is_unique_name(name: str) -> bool:
    """Return whether a name came from `new_name`. The names that dask.array makes are hashes of the work."""
    return name.startswith(_NAME_PREFIX)


def chunk_ref(array: DaskArray, position: Index = ()) -> TaskRef:
    return TaskRef((array.name, *position))


def dask_array(
    name: str, layer: Mapping[Any, Any], sources: Sequence[DaskArray], chunks: Chunks, dtype: DType
) -> DaskArray:
    """Make an array from a layer of tasks, which has the key `(name, *position)` for each chunk and may have others."""
    graph = HighLevelGraph.from_collections(name, layer, list({source.name: source for source in sources}.values()))
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
