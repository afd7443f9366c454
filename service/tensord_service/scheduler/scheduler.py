"""The scheduler, which holds the admission queue and every resource that requests compete for."""

import asyncio
from collections import defaultdict
from enum import IntEnum

from tensord_service.container import usable_cores
from tensord_service.scheduler.accounts import MemoryAccounts
from tensord_service.scheduler.admission.queue import AdmissionQueue
from tensord_service.scheduler.resources import Resource

_SMALL_SLOTS = 16  # for each tenant
_REMOTE_SLOTS = 256


class Slot(IntEnum):
    """The kind of slot that a request runs in."""

    SMALL = 0  # every request starts in one of these, and each tenant has its own
    LARGE = 1  # for a request that needs much memory or time
    REMOTE = 2  # for a request that waits for a Dask worker


class Scheduler:
    """The queue, the slots and the memory accounts of one service. A request uses them through its `Ticket`."""

    def __init__(self, accounts: MemoryAccounts) -> None:
        self.accounts, self.settings = accounts, accounts.settings
        self.queue = AdmissionQueue(self.settings.max_queue)
        self.small_slots = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_SMALL_SLOTS))
        self.slots = {
            Slot.LARGE: self._resource("slots", self.settings.max_running or usable_cores() + 2),
            Slot.REMOTE: self._resource("remote slots", _REMOTE_SLOTS),
        }
        # Queued bodies get only half of the memory, or they could leave none for running their programs.
        self.uploads = self._resource("uploads", max(accounts.host.limit // 2, 1))
        self.uploads.is_held_while_waiting = True
        self.is_stopping = False  # set when the grace period of a shutdown is over

    def _resource(self, name: str, limit: int) -> Resource:
        return Resource(name, limit, self.settings.tenant_quota(limit))
