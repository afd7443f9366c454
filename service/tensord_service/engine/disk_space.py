"""Make room in a tenant's disk quota, by moving the replaced versions that its leases hold to memory."""

from collections.abc import Callable, Collection
from typing import TypeVar

from tensord.spec.errors import DamagedError, QuotaError, TooLargeError
from tensord_service.engine import tensor_registry
from tensord_service.engine.context import RequestContext
from tensord_service.state.storage.entries import Entry
from tensord_service.state.storage.holds import Hold

T = TypeVar("T")


def write_with_room(context: RequestContext, write: Callable[[], T], replacing: Collection[str] = ()) -> T:
    """Call a function that writes to the store. If only held versions are in its way, move them and call it again.

    `replacing` has the names of the tensors that it overwrites.
    """
    while True:
        try:
            return write()
        except QuotaError as error:
            store = context.engine.store
            holds = error.needed and store.holds_to_move(context.tenant, replacing, error.needed - store.quota)
            if not holds:
                raise
            try:
                _move_to_memory(context, holds)
            except (QuotaError, TooLargeError, DamagedError):
                raise error from None


def _move_to_memory(context: RequestContext, holds: list[Hold]) -> None:
    """Load the versions of these holds, count them against the memory quota, and let go of their files."""
    moved: dict[Entry, Entry] = {}
    for hold in holds:
        if (entry := hold.entry).resident is not None:  # another request has just moved it
            continue
        if entry not in moved:
            if (ref := f"~{entry.version}") not in context.entries:
                tensor_registry.pin(context, {ref: entry})
            tensor = tensor_registry.load(context, entry, "cpu")
            context.require_within_quota({context.engine.host: entry.nbytes})
            moved[entry] = entry.in_memory(tensor)
        hold.move_to(moved[entry])
    context.engine.unload(list(moved.values()))
