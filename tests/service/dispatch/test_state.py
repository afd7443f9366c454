"""The dispatcher's state for each thread and task."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensord_service.dispatch import state
from tensord_service.dispatch.keys import DispatchKey
from tensord_service.dispatch.state import Disabled


@pytest.fixture(autouse=True)
def clean():
    with state.using(state.CLEAN):
        yield


def test_the_stack_counts_from_the_bottom_and_pops_from_the_top():
    state.push_mode("a")
    state.push_mode("b")
    assert (state.mode_count(), state.mode_at(0), state.mode_at(1)) == (2, "a", "b")
    for index in (-1, 2):
        with pytest.raises(IndexError, match="out of range"):
            state.mode_at(index)
    assert [state.pop_mode(), state.pop_mode()] == ["b", "a"]
    with pytest.raises(IndexError, match="empty"):
        state.pop_mode()


@pytest.mark.parametrize(
    ("disabled", "on", "all_off"),
    [(Disabled.ENABLED, True, False), (Disabled.SUBCLASSES, True, False), (Disabled.ALL, False, True)],
)
def test_modes_are_on_unless_all_is_disabled_or_the_stack_is_empty(disabled, on, all_off):
    state.set_disabled(disabled)
    assert not state.modes_are_on()
    state.push_mode("a")
    assert (state.disabled(), state.modes_are_on(), state.all_is_disabled()) == (disabled, on, all_off)


def test_a_snapshot_is_immutable_and_carries_the_whole_state_to_another_thread():
    state.push_mode("a")
    state.set_disabled(Disabled.SUBCLASSES)
    with state.excluding(DispatchKey.XLA):
        taken = state.snapshot()
    state.push_mode("b")
    with pytest.raises(AttributeError):
        taken.modes = ()

    def elsewhere():
        before = state.mode_count()
        state.restore(taken)
        return before, state.snapshot().modes, state.disabled(), list(state.snapshot().excluded)

    with ThreadPoolExecutor() as threads:
        assert threads.submit(elsewhere).result() == (0, ("a",), Disabled.SUBCLASSES, [DispatchKey.XLA])


def test_tasks_on_one_thread_keep_their_own_stacks_and_a_cancelled_one_is_restored():
    async def request(name, hold):
        try:
            with state.using(state.snapshot()):
                state.push_mode(name)
                await hold.wait()
                return state.snapshot().modes
        except asyncio.CancelledError:
            return state.snapshot().modes

    async def main():
        hold = asyncio.Event()
        tasks = [asyncio.create_task(request(name, hold)) for name in "abc"]
        await asyncio.sleep(0)
        tasks[1].cancel()
        hold.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [("a",), (), ("c",)]
