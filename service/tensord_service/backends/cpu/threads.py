"""A thread pool for kernels that release the GIL. Numba's parallel layer would abort when two requests entered it."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeAlias

from tensord_service.container import usable_cores
from tensord_service.dispatch import hooks

Task: TypeAlias = Callable[[], None]


class Threads:
    """Runs tasks in parallel. The calling thread takes part, so it makes progress even if the pool is busy."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count or usable_cores()
        self._pool = ThreadPoolExecutor(max(self.count - 1, 1), "tensord-kernel")

    def run(self, tasks: Iterable[Task]) -> None:
        """Run the tasks, and return when all have finished. After an error, the remaining ones are dropped."""
        queue, request = deque(tasks), hooks.request.get()
        if len(queue) == 1:
            return queue[0]()
        extra_threads = min(self.count, len(queue)) - 1
        futures = [self._pool.submit(_drain_for_request, queue, request) for _ in range(extra_threads)]
        try:
            _drain(queue)
        finally:
            queue.clear()
            started = [future for future in futures if not future.cancel()]
            wait(started)
        for future in started:
            future.result()
        return None

    def close(self) -> None:
        self._pool.shutdown()


def _drain_for_request(queue: deque[Task], request: hooks.RequestHooks) -> None:
    token = hooks.request.set(request)  # This lets a long task stop at the request's deadline.
    try:
        _drain(queue)
    finally:
        hooks.request.reset(token)


def _drain(queue: deque[Task]) -> None:
    while queue:
        try:
            task = queue.popleft()
        except IndexError:  # Another thread took the last one.
            return
        task()
