"""Streams, which decide when a connection's recorded ops run, and raise their errors."""

import threading
import weakref

from tensord._lazy.failures import raise_copy, step_numbers, step_threads
from tensord._lazy.graph import Value, next_number
from tensord._lazy.session import Session
from tensord.spec.dtypes import Array
from tensord.spec.errors import TensordError
from tensord.torch._device.errors import pytorch_errors
from tensord.torch._device.guard import protect_from_interrupts
from tensord.torch._device.repeated_reads import RepeatedReads
from tensord.torch._device.shortages import run_what_fits
from tensord.torch._device.undo import UndoLog

# The ops that may be pending without a read. It is far more than the SDK allows, so that a training step stays whole.
MAX_PENDING_OPS = 1 << 15

# The errors of all streams that a failed tensor still holds.
live_errors: weakref.WeakSet[TensordError] = weakref.WeakSet()


class Stream:
    """The ops of one connection, in the order that they were called."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.request_count = 0  # How often the pending ops have been run.
        self.undo_log = UndoLog()
        self.log_write = self.undo_log.add_write
        self.checks: list[Value] = []
        self._held_errors: weakref.WeakKeyDictionary[threading.Thread, TensordError] = weakref.WeakKeyDictionary()
        self._repeated_reads = RepeatedReads()
        self._lock = threading.RLock()

    @property
    def is_usable(self) -> bool:
        return not (self.session.is_closed or self.session.is_forked)

    def keep(self, value: Value) -> None:
        """Compute a value with the next request although no tensor holds it, because its step may fail."""
        self.checks.append(value)

    def flush_if_full(self) -> None:
        """End an op: run the pending ops if there are too many. If they can never run, raise the reason at once."""
        protect_from_interrupts()
        session = self.session
        if session.is_full(MAX_PENDING_OPS) or session.is_closed or session.is_forked:
            self.run()

    def read(self, value: Value) -> Array:
        """Return a value's data. If that takes a request, it also runs all pending ops."""
        self.raise_held_error()
        array = None
        if value.error is not None:  # A read by the SDK may have run it, and left its writes to be undone.
            self.run()
        elif value.local is None and not value.is_abstract:
            key = self._repeated_reads.recall(value)
            array = self.run(value) if value.local is None else None
            self._repeated_reads.remember(key, value)
        with pytorch_errors():
            return self.session.read(value) if array is None else array

    def run(self, read: Value | None = None) -> Array | None:
        """Run the pending ops, raise the error of the first that failed, and return the data of `read`."""
        self.session.check_process()  # In a forked child, nothing may ever release the lock.
        with self._lock, pytorch_errors():
            start, checks = next_number(), self.checks.copy()
            is_chunked = read is not None and self.session.reads_in_chunks(read)
            array, computed = run_what_fits(self.session, checks, None if is_chunked else read)
            self.request_count += 1

            errors = [value.error for value in computed if value.error is not None]
            errors = list(dict.fromkeys(errors + self.undo_log.settle(start)))
            live_errors.update(errors)
            del self.checks[: len(checks)]
            self._hand_out(errors)
        self.raise_held_error()
        return array

    def raise_held_error(self) -> None:
        """Raise the error of an op that this thread called, whichever thread's request ran it."""
        if self._held_errors and (error := self._held_errors.pop(threading.current_thread(), None)):
            with pytorch_errors():
                raise_copy(error)

    def _hand_out(self, errors: list[TensordError]) -> None:
        """Hold each thread's first error for it. This thread takes those that belong to no running thread."""
        for error in sorted(errors, key=lambda error: step_numbers.get(error, -1)):
            owners = [thread for thread in threading.enumerate() if thread.ident == step_threads.get(error)]
            self._held_errors.setdefault(owners[0] if owners else threading.current_thread(), error)
