"""All that a service's requests compete for."""

import asyncio
from collections import defaultdict
from enum import IntEnum

from tensord_service.container import usable_cores
from tensord_service.scheduler.accounts import MemoryAccounts
from tensord_service.scheduler.admission.queue import AdmissionQueue
from tensord_service.scheduler.resources import Resource

_SMALL_REQUESTS = 16  # of one tenant, at once
_REMOTE_SLOTS = 256


class Slot(IntEnum):
    """The kind of slot that a request runs in."""

    SMALL = 0  # every request starts in one of its tenant's own
    LARGE = 1
    REMOTE = 2  # it waits for a Dask worker


class Scheduler:
    def __init__(self, accounts: MemoryAccounts) -> None:
        self.accounts, self.settings = accounts, accounts.settings
        self.queue = AdmissionQueue(self.settings.max_queue)
        self.small_slots = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_SMALL_REQUESTS))
        self.slots = {
            Slot.LARGE: self._resource("slots", self.settings.max_running or usable_cores() + 2),
            Slot.REMOTE: self._resource("remote slots", _REMOTE_SLOTS),
        }
        # Bodies that wait for their turn may not take all the memory that they will need to run.
        self.uploads = self._resource("uploads", max(accounts.host.limit // 2, 1))
        self.uploads.is_held_while_waiting = True
        self.is_stopping = False  # once the time for running requests is up

    def _resource(self, name: str, limit: int) -> Resource:
        return Resource(name, limit, self.settings.tenant_quota(limit))
