"""Find how large an Arrow IPC file is once it is decompressed, which pyarrow does not tell before it allocates that.

The metadata are FlatBuffers tables, whose fields are numbered as in Arrow's `File.fbs` and `Message.fbs`.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

_MAGIC = b"ARROW1"
_FOOTER_DICTIONARIES, _FOOTER_BATCHES, _MESSAGE_HEADER, _DICTIONARY_DATA = 2, 3, 2, 1
_BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 3


class _FlatTable(NamedTuple):
    data: memoryview
    position: int

    def _read(self, format: str, position: int) -> int:
        if position < 0:
            raise ValueError("an offset in its metadata is out of range")
        return int(struct.unpack_from(format, self.data, position)[0])

    def child(self, field: int) -> "_FlatTable | None":
        """Return the table or vector that a field points to, or None if the field is absent."""
        vtable, slot = self.position - self._read("<i", self.position), 4 + 2 * field
        if slot >= self._read("<H", vtable) or not (offset := self._read("<H", vtable + slot)):
            return None
        return _FlatTable(self.data, self.position + offset + self._read("<I", self.position + offset))

    def structs(self, field: int, format: str) -> Iterator[tuple[int, ...]]:
        if (vector := self.child(field)) is not None:
            begin = vector.position + 4
            end = begin + self._read("<I", vector.position) * struct.calcsize(format)
            yield from struct.iter_unpack(format, self.data[begin:end])


def _root(data: memoryview) -> _FlatTable:
    return _FlatTable(data, struct.unpack_from("<I", data)[0])


def is_file(data: bytes | memoryview) -> bool:
    return data[: len(_MAGIC)] == _MAGIC


def inflated_size(data: memoryview) -> int:
    """Return the total size of the compressed buffers of a file or a stream, once they are decompressed."""
    try:
        messages = _file_messages(data) if is_file(data) else pa.ipc.MessageReader.open_stream(pa.py_buffer(data))
        return sum(map(_message_size, messages))
    except (struct.error, EOFError):
        raise ValueError("its metadata is cut short") from None


def _file_messages(data: memoryview) -> Iterator[Any]:
    if data[-len(_MAGIC) :] != _MAGIC:
        raise ValueError("it ends too soon")
    end = len(data) - len(_MAGIC) - 4
    footer = _root(data[max(end - struct.unpack_from("<I", data, end)[0], 0) : end])
    for field in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for offset, _, _ in footer.structs(field, "<Qi4xq"):
            yield pa.ipc.read_message(pa.py_buffer(data[offset:]))


def _message_size(message: Any) -> int:
    if message.type not in ("record batch", "dictionary"):
        return 0
    batch = _root(memoryview(message.metadata)).child(_MESSAGE_HEADER)
    if batch is not None and message.type == "dictionary":
        batch = batch.child(_DICTIONARY_DATA)
    if batch is None or batch.child(_BATCH_COMPRESSION) is None:
        return 0
    # A compressed buffer starts with its full size, or with -1 if it was stored as it is.
    body, buffers = memoryview(message.body or b""), batch.structs(_BATCH_BUFFERS, "<QQ")
    return sum(max(struct.unpack_from("<q", body, offset)[0], 0) for offset, size in buffers if size)
