"""Read and write files in blocks that each have a CRC-32, so that a part can be verified without the rest."""

import zlib
from typing import BinaryIO, NamedTuple

BLOCK_BYTES = 256 << 10
_CRC_BYTES = 4


class ChecksumError(Exception):
    """A file does not hold the bytes that were written to it."""


class Checksums:
    """Computes the checksum of each block of a file from its bytes, which may come in pieces of any size."""

    def __init__(self) -> None:
        self._of_full_blocks, self._crc, self._filled = bytearray(), 0, 0

    def update(self, piece: memoryview) -> None:
        while piece:
            head, piece = piece[: BLOCK_BYTES - self._filled], piece[BLOCK_BYTES - self._filled :]
            self._crc, self._filled = zlib.crc32(head, self._crc), self._filled + len(head)
            if self._filled == BLOCK_BYTES:
                self._of_full_blocks += _pack(self._crc)
                self._crc = self._filled = 0

    def digest(self) -> bytes:
        return bytes(self._of_full_blocks) + (_pack(self._crc) if self._filled else b"")


class Tail(NamedTuple):
    """The committed part of an append-only file: how many bytes it holds, and their CRC-32.

    In the file, each full block is followed by the CRC-32 of all the data up to there. Committed bytes never change, so
    an earlier `Tail` of the same file can still be read.
    """

    size: int = 0
    crc: int = 0

    @property
    def file_size(self) -> int:
        return self.size + self.size // BLOCK_BYTES * _CRC_BYTES

    def extend(self, file: BinaryIO, piece: memoryview) -> "Tail":
        """Write more bytes to a file whose position is this tail's end, and return the longer tail."""
        size, crc = self
        while piece:
            room = BLOCK_BYTES - size % BLOCK_BYTES
            head, piece = piece[:room], piece[room:]
            size, crc = size + len(head), zlib.crc32(head, crc)
            file.write(head)
            if len(head) == room:
                file.write(_pack(crc))
        return Tail(size, crc)


class BlockReader:
    """Reads ranges of a file's data, and verifies each block that they touch."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self._cached: tuple[int, memoryview] | None = None  # the last block of which only a part was wanted

    def read_into(self, start: int, out: memoryview) -> None:
        while out:
            number, skipped = divmod(start, BLOCK_BYTES)
            length = min(BLOCK_BYTES, self._size - number * BLOCK_BYTES)
            count = min(length - skipped, len(out))
            if count == length:
                self._read_block(number, out[:count])
            else:
                if self._cached is None or self._cached[0] != number:
                    self._read_block(number, block := memoryview(bytearray(length)))
                    self._cached = number, block
                out[:count] = self._cached[1][skipped : skipped + count]
            start, out = start + count, out[count:]

    def _read_block(self, number: int, out: memoryview) -> None:
        raise NotImplementedError

    def _read_and_verify(self, out: memoryview, initial_crc: int, expected: bytes | None) -> None:
        """Fill `out` from the file's position. If `expected` is None, the checksum follows in the file."""
        count = self._file.readinto(out)  # type: ignore[attr-defined]
        if count != len(out) or _pack(zlib.crc32(out, initial_crc)) != (expected or self._file.read(_CRC_BYTES)):
            raise ChecksumError


class ImmutableReader(BlockReader):
    """Reads a file whose `checksums`, from `Checksums.digest`, are stored elsewhere."""

    def __init__(self, file: BinaryIO, size: int, checksums: bytes) -> None:
        if len(checksums) != -(-size // BLOCK_BYTES) * _CRC_BYTES:
            raise ChecksumError
        super().__init__(file, size)
        self._checksums = checksums

    def _read_block(self, number: int, out: memoryview) -> None:
        self._file.seek(number * BLOCK_BYTES)
        self._read_and_verify(out, 0, self._checksums[number * _CRC_BYTES : (number + 1) * _CRC_BYTES])


class TailReader(BlockReader):
    """Reads an append-only file, up to the end of a `Tail`."""

    def __init__(self, file: BinaryIO, tail: Tail) -> None:
        super().__init__(file, tail.size)
        self._crc = tail.crc

    def _read_block(self, number: int, out: memoryview) -> None:
        self._file.seek(max(Tail(number * BLOCK_BYTES).file_size - _CRC_BYTES, 0))
        initial_crc = int.from_bytes(self._file.read(_CRC_BYTES), "little") if number else 0
        is_last = (number + 1) * BLOCK_BYTES >= self._size
        self._read_and_verify(out, initial_crc, _pack(self._crc) if is_last else None)


def _pack(crc: int) -> bytes:
    return crc.to_bytes(_CRC_BYTES, "little")
