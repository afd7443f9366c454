"""Our own threads for kernels that release the GIL. Numba's parallel layer aborts when two requests enter it."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeAlias

from tensord_service.container import usable_cores
from tensord_service.dispatch import hooks

Task: TypeAlias = Callable[[], None]


class Threads:
    """The caller works too, so its tasks finish even when every helper is busy with another request."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count or usable_cores()
        self._helpers = ThreadPoolExecutor(max(self.count - 1, 1), "tensord-kernel")

    def run(self, tasks: Iterable[Task]) -> None:
        queue, caller = deque(tasks), hooks.request.get()
        if len(queue) == 1:
            return queue[0]()
        helping = [self._helpers.submit(_help, queue, caller) for _ in range(min(self.count, len(queue)) - 1)]
        try:
            _drain(queue)
        finally:
            queue.clear()
            started = [future for future in helping if not future.cancel()]
            wait(started)
        for future in started:
            future.result()
        return None

    def close(self) -> None:
        self._helpers.shutdown()


def _help(queue: deque[Task], caller: hooks.RequestHooks) -> None:
    token = hooks.request.set(caller)  # so that a long task stops at the request's deadline
    try:
        _drain(queue)
    finally:
        hooks.request.reset(token)


def _drain(queue: deque[Task]) -> None:
    while queue:
        task = None
        with contextlib.suppress(IndexError):  # another thread took the last one
            task = queue.popleft()
        if task is not None:
            task()
