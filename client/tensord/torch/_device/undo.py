"""Undo the writes that a failed op has spoiled.

An op that fails on the service raises its error at the next read, although later ops have been recorded since. In eager
PyTorch those would never have been called, so a tensor that they spoiled gets its earlier value back.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensord._lazy.batches import error_of
from tensord._lazy.failures import step_numbers
from tensord._lazy.graph import Value, next_number
from tensord.spec.errors import TensordError

# When a storage was written to, the storage, and the value and contents that it had before.
Write = tuple[int, weakref.ref[Any], Value | None, Any]


class Transaction(NamedTuple):
    """The writes between two numbers, which are undone together. `undo` then restores the state on the client."""

    start: int
    end: int
    undo: Callable[[], None]


class UndoLog:
    """The writes of one connection whose values have not been computed yet."""

    def __init__(self) -> None:
        self.writes: list[Write] = []
        self.transactions: list[Transaction] = []
        self._settled = -1  # An op with a lower number ran with an earlier request.

    def settle(self, before: int) -> list[TensordError]:
        """Undo what has failed, forget the ops before this number, which have run, and return the errors."""
        write_count, histories = len(self.writes), dict[Any, list[Write]]()
        for write in self.writes[:write_count]:
            if (storage := write[1]()) is not None and storage._value is not None:
                histories.setdefault(storage, []).append(write)

        failed = {storage: history for storage, history in histories.items() if storage._value.error is not None}
        errors = [storage._value.error for storage in failed]
        if failed:
            self._undo(histories, {storage: self._failed_at(storage, history) for storage, history in failed.items()})

        # The log is shortened last, so that an interrupt leaves the rest to the next call.
        pending = [history for storage, history in histories.items() if storage._value.node is not None]
        self.writes[:write_count] = [write for history in pending for write in history]
        del self.transactions[: sum([transaction.end < before for transaction in self.transactions])]
        self._settled = before
        return errors

    def _failed_at(self, storage: Any, history: Sequence[Write]) -> float:
        """Return the number of the first op whose failure spoiled a storage.

        For an error that is older, or that has no op, it is that of the first write that passed the error on.
        """
        first = math.inf
        results = [*[value for _, _, value, _ in history[1:]], storage._value]
        for (number, *_), result in zip(history, results, strict=True):
            if result is not None and (error := error_of(result)) is not None:
                step = step_numbers.get(error, -1)
                first = min(first, step if step > self._settled else number)
        return first

    def _undo(self, histories: dict[Any, list[Write]], failed_at: dict[Any, float]) -> None:
        spoiled = [write[0] for storage, at in failed_at.items() for write in histories[storage] if write[0] >= at]
        aborted = [each for each in self.transactions if any(each.start < number < each.end for number in spoiled)]

        for storage, history in histories.items():
            since = failed_at.get(storage, math.inf)
            numbers = [write[0] for write in history if any(each.start < write[0] < each.end for each in aborted)]
            # A storage that has been given a good value since then keeps it.
            if numbers and (storage in failed_at or numbers[-1] == history[-1][0]):
                since = min(since, numbers[0])
            # A storage that was still empty has no value to go back to.
            for number, _, value, contents in history:
                if number >= since and value is not None:
                    if error_of(value) is None:  # A gradient may have failed before it was clipped, and stays so.
                        _restore(storage, value, contents)
                    break
        for transaction in reversed(aborted):
            transaction.undo()

    def add_write(self, storage: Any) -> None:
        """Remember what a storage holds, before it is written to."""
        self.writes.append((next_number(), weakref.ref(storage), storage._value, storage.contents))


def _restore(storage: Any, value: Value, contents: Any) -> None:
    if contents.nbytes >= storage.nbytes():  # A storage that has grown since cannot take its old value.
        storage._value, storage.contents = value, contents
        storage.target.stream.session.track(storage)
