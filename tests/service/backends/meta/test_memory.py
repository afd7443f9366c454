"""The estimates of memory, beside what NumPy really allocates."""

import tracemalloc

import pytest

import tensord as td
from tensord_service.backends.meta import memory
from tensord_service.engine import interpreter
from tensord_service.engine.meter import Meter
from tests.support.callers import MiB
from tests.support.large_calls import DTYPES, PRIMITIVES, answers
from tests.support.sampling import is_full_pass


@pytest.fixture(scope="module")
def embedded():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORD_POOL_SIZE", "0")
        patch.setenv("TENSORD_THREADS", "2")
        patch.setattr("tensord_service.backends.cpu.arrays.BLOCK_SIZE", 1 << 13)
        with td.embedded() as service:
            yield service


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", PRIMITIVES)
def test_no_kernel_takes_more_than_was_claimed_for_it(embedded, name, monkeypatch):
    figures, run, expect = {}, interpreter._run_metered, Meter.reserve

    def measuring(instruction, *rest):
        if instruction.op.name != name or memory.current.get():
            return run(instruction, *rest)
        run(instruction, *rest)  # compilers and imports first
        figures["claimed"] = 0
        tracemalloc.start()
        try:
            return run(instruction, *rest)
        finally:
            figures["pair"] = tracemalloc.get_traced_memory()[1], figures["claimed"]
            tracemalloc.stop()

    def noting(self, device, size, seconds=0):
        figures["claimed"] = max(figures.get("claimed", 0), size)
        expect(self, device, size, seconds)

    monkeypatch.setattr(interpreter, "_run_metered", measuring)
    monkeypatch.setattr(Meter, "reserve", noting)
    over, dtypes = [], DTYPES if is_full_pass() else DTYPES[:3]
    for arguments, _ in answers(embedded, name, dtypes):
        taken, claimed = figures.pop("pair", (0, 0))  # an op that gives its operand back has no instruction
        if taken > claimed * 9 // 8 + MiB // 2:  # the pool rounds up by an eighth
            over.append((taken, claimed, {key: getattr(x, "dtype", type(x)) for key, x in arguments.items()}))
    assert over == []
