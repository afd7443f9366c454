"""What keeps a version of a named tensor readable after its name has been overwritten or deleted."""

import threading

from tensord_service.state.storage.entries import Entry, SharedFiles

_lock = threading.Lock()  # so that a set of holds does not change while it is listed


class Hold:
    """What a lease has in place of a tensor when it keeps a named one. The version stays readable while this is alive.

    Its data is loaded onto `device` only when a program needs it.
    """

    def __init__(self, entry: Entry, device: str) -> None:
        self.entry, self.device = entry, device
        self.move_to(entry)

    def move_to(self, entry: Entry) -> None:
        """Hold this entry in place of the present one, which has the same data."""
        with _lock:
            self.entry.holds.discard(self)
            self.entry.shared.holds.discard(self)
            self.entry = entry
            entry.holds.add(self)
            entry.shared.holds.add(self)


def holds_on(files: SharedFiles) -> list[Hold]:
    with _lock:
        return list(files.holds)
