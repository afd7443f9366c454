"""Each contender runs in a process of its own, and sleeps while the others are timed."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import TypeAlias

import psutil

from benchmarks.report import interleaved, seconds

SPAWN = multiprocessing.get_context("spawn")

# Starts a contender, checks its results, and yields its workloads by name. It must be picklable.
Setup: TypeAlias = Callable[[], AbstractContextManager[Mapping[str, Callable[[], object]]]]


def _drive(setup: Setup, pipe: Connection) -> None:
    """Time as many calls as each message asks for, and answer with their median."""
    with setup() as workloads:
        pipe.send(None)
        while message := pipe.recv():
            name, count = message
            pipe.send(median(seconds(workloads[name]) for _ in range(count)))


class Isolated:
    """A contender whose processes are suspended while others are timed, because some peers poll when idle.

    Each timing starts with a few untimed calls of the `warm_up` workload, so that the contender's timers catch up.
    """

    def __init__(self, setup: Setup, warm_up: tuple[str, int]) -> None:
        self._warm_up = warm_up
        self._pipe, child_pipe = SPAWN.Pipe()
        self._driver = SPAWN.Process(target=_drive, args=(setup, child_pipe))
        self._driver.start()
        child_pipe.close()
        self._pipe.recv()
        driver = psutil.Process(self._driver.pid)
        self._processes = [driver, *driver.children(recursive=True)]
        for process in self._processes:
            process.suspend()

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        for process in self._processes:
            process.resume()
        yield
        for process in self._processes:
            process.suspend()

    def time(self, work: str, count: int) -> float:
        with self._awake():
            self._pipe.send(self._warm_up)
            self._pipe.recv()
            self._pipe.send((work, count))
            return float(self._pipe.recv())

    def close(self) -> None:
        for process in self._processes:
            process.resume()
        self._pipe.send(None)
        self._driver.join()


def time_isolated(
    setups: Mapping[str, Setup], warm_up: tuple[str, int], work: str, count: int, rounds: int
) -> dict[str, list[float]]:
    """Start each contender in its own process, and time `count` calls of its workload `work` in each round."""
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(contextlib.closing(Isolated(s, warm_up))) for name, s in setups.items()}
        return interleaved({name: partial(each.time, work, count) for name, each in running.items()}, rounds)
