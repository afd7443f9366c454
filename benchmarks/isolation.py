"""Each contender runs in a process of its own, and sleeps while the others are timed."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from statistics import median
from typing import TypeAlias

import psutil

from benchmarks.report import seconds

SPAWN = multiprocessing.get_context("spawn")

# Starts a contender, checks its results, and gives its pieces of work by name. It must be picklable.
Setup: TypeAlias = Callable[[], AbstractContextManager[Mapping[str, Callable[[], object]]]]


def _drive(setup: Setup, pipe: Connection) -> None:
    """Time as many calls as each message asks for, and answer with their median."""
    with setup() as works:
        pipe.send(None)
        while order := pipe.recv():
            name, count = order
            pipe.send(median(seconds(works[name]) for _ in range(count)))


class Isolated:
    """Its processes are suspended between its turns, since some peers poll while idle and would slow the others.

    Each turn opens with a few untimed calls of `waking`, so that it catches up on its timers.
    """

    def __init__(self, setup: Setup, waking: tuple[str, int]) -> None:
        self._waking = waking
        self._pipe, theirs = SPAWN.Pipe()
        self._driver = SPAWN.Process(target=_drive, args=(setup, theirs))
        self._driver.start()
        theirs.close()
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
            self._pipe.send(self._waking)
            self._pipe.recv()
            self._pipe.send((work, count))
            return float(self._pipe.recv())

    def close(self) -> None:
        for process in self._processes:
            process.resume()
        self._pipe.send(None)
        self._driver.join()
