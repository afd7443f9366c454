"""Streams, which decide when a connection's recorded ops run, and what is left when one of them fails."""

import threading
import weakref
from typing import Any

from tensord._lazy.failures import raise_copy, step_numbers
from tensord._lazy.graph import Value, next_number
from tensord._lazy.session import Session
from tensord.spec.dtypes import Array
from tensord.spec.errors import TensordError
from tensord.torch._device.repeated_reads import RepeatedReads

# The ops that may be pending without a read. It is far more than the SDK allows, so that a training step stays whole.
MAX_PENDING_OPS = 1 << 15


class Stream:
    """The ops of one connection, in the order that they were called.

    An op that fails on the service raises its error at the next read, although later ops have been recorded since. In
    eager PyTorch those would never have been called, so a tensor that they spoiled gets its earlier value back.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.request_count = 0  # How often the pending ops have been run.
        self._writes: list[tuple[int, weakref.ref[Any], Value | None, Any]] = []
        self._checks: list[Value] = []
        self._repeated_reads = RepeatedReads()
        self._lock = threading.RLock()

    def log_write(self, storage: Any) -> None:
        """Remember what a storage holds, before it is written to."""
        self._writes.append((next_number(), weakref.ref(storage), storage._value, storage.contents))

    def keep(self, value: Value) -> None:
        """Compute a value with the next request although no tensor holds it, because its step may fail."""
        self._checks.append(value)

    def flush_if_full(self) -> None:
        if self.session.is_full(MAX_PENDING_OPS):
            self.run()

    def read(self, value: Value) -> Array:
        """Return a value's data. If that takes a request, it also runs all pending ops."""
        array = None
        if value.local is None and value.error is None and not value.is_abstract:
            key = self._repeated_reads.recall(value)
            array = self.run(value) if value.local is None else None
            self._repeated_reads.remember(key, value)
        return self.session.read(value) if array is None else array

    def run(self, read: Value | None = None) -> Array | None:
        """Run the pending ops, raise the error of the first that failed, and return the data of `read`."""
        with self._lock:
            write_count, check_count = len(self._writes), len(self._checks)
            is_chunked = read is not None and self.session.reads_in_chunks(read)
            array, computed = self.session.run(self._checks[:check_count], None if is_chunked else read)
            self.request_count += 1
            writes = self._writes[:write_count]
            del self._writes[:write_count], self._checks[:check_count]

            errors = [value.error for value in computed if value.error is not None]
            errors += self._undo_failed(writes)
        if errors:
            raise_copy(min(errors, key=lambda error: step_numbers.get(error, -1)))
        return array

    def _undo_failed(self, writes: list[tuple[int, weakref.ref[Any], Value | None, Any]]) -> list[TensordError]:
        """Give each failed storage the value that it had when the failed op was called, and return the errors."""
        errors = []
        for number, reference, value, contents in writes:
            storage = reference()
            if storage is None or (error := storage._value.error) is None:
                continue
            # A storage that was still empty then was created after the failure, and has no value to go back to.
            if value is not None and number > step_numbers.get(error, number):
                errors.append(error)
                storage._value, storage.contents = value, contents
                self.session.track(storage)
        return errors
