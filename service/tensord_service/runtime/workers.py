"""Where a request's work runs: inline if it is tiny, else on a thread. Either way it starts from a clean context."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tensord_service.dispatch.inline import NeedsWorker, running_inline

T = TypeVar("T")


class Workers:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(thread_name_prefix="tensord-worker")
        self._inline = contextvars.Context()
        self._inline.run(running_inline.set, True)

    async def run(self, work: Callable[[], T], *, may_be_tiny: bool) -> T:
        """`work` must have no effect until it ends: an inline try that gives up is run again from its start."""
        if may_be_tiny:
            try:
                return self._inline.copy().run(work)
            except NeedsWorker:
                pass
        return await asyncio.get_running_loop().run_in_executor(self._threads, contextvars.Context().run, work)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
