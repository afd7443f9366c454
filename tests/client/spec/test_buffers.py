"""The pool of reusable buffers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensord.spec.buffers import BufferPool

MIB = 1 << 20


def test_a_returned_buffer_serves_a_near_size_and_is_aligned():
    pool = BufferPool(8 * MIB)
    pool.take(MIB + 2).fill(7)
    again = pool.take(MIB + 1)
    assert (again.size, again.ctypes.data % 64, pool.idle_bytes, (again == 7).all()) == (MIB + 1, 0, 0, True)


@pytest.mark.parametrize(
    "reader",
    [
        lambda lease: lease[5:].view(np.int8).reshape(-1, 1).T,
        lambda lease: lease.view(np.float32).data[3:],
        lambda lease: np.frombuffer(lease.data[8:], np.int64)[::2],
        lambda lease: np.from_dlpack(lease[1:]),
    ],
)
def test_a_buffer_returns_only_when_its_last_reader_is_gone(reader):
    pool = BufferPool(8 * MIB)
    held = reader(pool.take(MIB))
    assert pool.idle_bytes == 0
    del held
    assert pool.idle_bytes == MIB


def test_idle_buffers_are_bounded_and_closing_frees_them():
    pool = BufferPool(3 * MIB)
    held = [pool.take(size * MIB) for size in (1, 1, 2, 1, 4)]
    late = held.pop(0)
    del held
    assert MIB < pool.idle_bytes <= 3 * MIB
    pool.close()
    del late
    assert pool.idle_bytes == 0


def test_threads_never_hold_one_buffer_at_once():
    pool = BufferPool(4 * MIB)

    def use(mark):
        buffer = pool.take(MIB)
        buffer.fill(mark % 256)
        return (buffer == mark % 256).all()

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(use, range(1000)))
