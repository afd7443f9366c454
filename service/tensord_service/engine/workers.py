"""The threads that run requests. Each request starts from a clean context."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tensord.spec import limits

T = TypeVar("T")


class Workers:
    """Threads start as they are needed. Work that waits for its turn keeps its thread."""

    def __init__(self, count: int | None = None, own: limits.Limits = limits.CEILINGS) -> None:
        self._threads = ThreadPoolExecutor(count, "tensord-worker")
        self._clean = contextvars.Context()
        self._clean.run(limits.current.set, own)

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._clean.copy().run, work)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
