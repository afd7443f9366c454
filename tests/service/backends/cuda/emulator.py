"""An emulated GPU, in place of `CupyDriver`. It runs the real source of our kernels on the CPU.

Work on its stream does not start until someone waits for it, so a missing wait gives wrong data. New memory is filled
with a pattern, and lies between guard bytes that show a write out of bounds.
"""

import ctypes
import functools
import gc
import subprocess
import tempfile
import threading
import weakref
from collections import deque
from pathlib import Path

import numpy as np

_GUARD = 256
_running = threading.Lock()  # a library's shared memory is static


@functools.cache
def _library(source):
    flags = ["-std=c++17", "-O0", "-shared", "-fPIC", "-fno-gnu-unique", "-fcf-protection=none", "-pipe"]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "g++",
            *flags,
            "-include",
            Path(__file__).with_name("on_cpu.h"),
            "-xc++",
            "-",
            "-o",
            f"{folder}/k.so",
        ]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/k.so")


class _Memory:
    def __init__(self, size):
        self.whole = np.full(size + 2 * _GUARD, 0xA5, np.uint8)
        self.bytes = self.whole[_GUARD:-_GUARD]
        self.ptr = self.whole.ctypes.data + _GUARD


class EmulatedDriver:
    model, capability = "emulated", 90

    def __init__(self, multiprocessors=3, capacity=1 << 30):
        self.multiprocessors, self.capacity = multiprocessors, capacity
        self.used = self.peak = self.pinned = self.pooled = 0
        self.launched = []
        self._stream, self._queued, self._blocks = deque(), 0, []

    def attach(self):
        self._thread = threading.current_thread()

    def _on_its_thread(self):
        assert threading.current_thread() is self._thread

    def is_context_lost(self):
        return False

    def memory(self):
        self._on_its_thread()
        return {"total": self.capacity, "available": self.capacity - self.used, "pooled": self.pooled}

    def free_pooled(self):
        self._on_its_thread()
        self.pooled = 0

    def allocate(self, size):
        self._on_its_thread()
        if self.used + size > self.capacity:
            gc.collect()  # as CuPy's pool does
        if self.used + size > self.capacity:
            raise MemoryError
        memory = _Memory(size)
        self._blocks.append(memory.whole)  # work on the stream may still use what is freed
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(memory, self._free, size)
        return memory

    def _free(self, size):
        self.used -= size

    def allocate_pinned(self, size):
        self.pinned += 1
        return np.empty(size, np.uint8)

    def _queue(self, work):
        self._on_its_thread()
        self._stream.append(work)
        self._queued += 1

    def to_device(self, pinned, memory, offset):
        self._queue(functools.partial(np.copyto, memory.bytes[offset : offset + pinned.size], pinned))

    def to_host(self, pinned, memory, offset):
        self._queue(functools.partial(np.copyto, pinned, memory.bytes[offset : offset + pinned.size]))

    def compile(self, source, save=True):
        return _library(source)

    def launch(self, compiled, name, blocks, threads, job):
        def run():
            with _running:
                diverged = compiled.launch(getattr(compiled, name), blocks, threads, job, len(job))
            assert not diverged

        assert 0 < blocks < 2**31
        self.launched.append(name)
        self._queue(run)

    def record_event(self):
        self._on_its_thread()
        marked = self._queued

        def wait():
            while self._queued - len(self._stream) < marked:
                self._stream.popleft()()

        return wait

    def assert_guards_hold(self):
        assert all((block[:_GUARD] == 0xA5).all() and (block[-_GUARD:] == 0xA5).all() for block in self._blocks)


class FailingDriver(EmulatedDriver):
    """Its kernel of `logcumsumexp` destroys the context. As in CUDA, the launch succeeds and every later wait fails."""

    _is_lost = False

    def compile(self, source, save=True):
        return None if "LogAdd>" in source else super().compile(source)

    def launch(self, compiled, *arguments):
        self._is_lost |= compiled is None
        super().launch(compiled, *arguments)

    def is_context_lost(self):
        return self._is_lost

    def record_event(self):
        if self._is_lost:
            raise RuntimeError("cudaErrorAssert: device-side assert triggered")
        return super().record_event()
