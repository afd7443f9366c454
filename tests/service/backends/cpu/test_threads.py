"""The CPU backend's pool of threads."""

import threading
from contextlib import closing

import pytest

from tensord_service.backends.cpu.threads import Threads


def test_tasks_run_on_as_many_threads_as_asked():
    together = threading.Barrier(3, timeout=30)
    arrived = []
    with closing(Threads(3)) as threads:
        threads.run([lambda: arrived.append(together.wait())] * 3)
    assert sorted(arrived) == [0, 1, 2]


def test_a_helpers_failure_reaches_the_caller():
    together, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def task():
        together.wait()
        if threading.current_thread() is not caller:
            raise MemoryError

    with closing(Threads(2)) as threads, pytest.raises(MemoryError):
        threads.run([task, task])


def test_a_caller_does_not_wait_for_helpers_that_serve_another():
    busy, release, done = threading.Barrier(3, timeout=30), threading.Event(), []
    with closing(Threads(2)) as threads:
        other = threading.Thread(target=threads.run, args=([lambda: (busy.wait(), release.wait(30))] * 2,))
        other.start()
        busy.wait()
        threads.run([lambda: done.append(release.is_set())] * 4)
        release.set()
        other.join()
    assert done == [False] * 4
