"""Where a request's work runs: inline if it is tiny, else on a thread. Either way it starts from a clean context."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tensord.spec import limits
from tensord_service.dispatch.inline import NeedsWorker, running_inline

T = TypeVar("T")


class Workers:
    """Threads start as they are needed. Work that waits for its turn keeps its thread."""

    def __init__(self, count: int | None = None, own: limits.Limits = limits.CEILINGS) -> None:
        self._threads = ThreadPoolExecutor(count, "tensord-worker")
        self._clean = contextvars.Context()
        self._clean.run(limits.current.set, own)
        self._inline = self._clean.copy()
        self._inline.run(running_inline.set, True)

    async def run(
        self, work: Callable[[], T], may_be_tiny: bool, enter: Callable[[], Awaitable[None]] | None = None
    ) -> T:
        """An inline try that gives up is run again from its start, on a thread, once `enter` has returned."""
        if may_be_tiny:
            try:
                return self._inline.copy().run(work)
            except NeedsWorker:
                pass
        if enter:
            await enter()
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._clean.copy().run, work)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
