"""Buffers pass between tenants, so no op may give back what it found in one."""

import numpy as np
import pytest

import tensord as td
from tensord.spec.buffers import BufferPool
from tests.ops.harness import first_sample, record_call
from tests.ops.records import RECORDS
from tests.support.callers import MiB, shared, step
from tests.support.large_calls import PRIMITIVES, answers


@pytest.fixture(scope="module")
def embedded():
    with td.embedded() as service:
        yield service


@pytest.fixture
def left(monkeypatch):
    """Every buffer that the pool lends, of any size, holds this byte throughout."""
    byte, take = [0], BufferPool.take

    def used(array):
        array[:] = byte[0]
        return array

    monkeypatch.setattr(BufferPool, "take", lambda pool, size: used(take(pool, size)))
    return byte


def same_with_either(left, run):
    results = []
    for left[0] in (0x01, 0x4A):
        results.append([np.asarray(array).tobytes() for array in run()])
    return results[0] == results[1]


@pytest.mark.sampled(50)
@pytest.mark.parametrize("name", RECORDS)
def test_no_op_shows_what_was_in_its_buffers(embedded, name, left):
    def small():
        return [x.numpy() for x in record_call(name, first_sample(name), "cpu", np.random.default_rng(0))]

    def large():
        return [x for _, outputs in answers(embedded, name, ("float32", "int8")) for x in outputs.values()]

    for run in (small, large)[: 1 + (name in PRIMITIVES)]:
        assert same_with_either(left, run)


def test_this_check_sees_a_kernel_that_leaves_an_element_unwritten(embedded, left, monkeypatch):
    from tensord_service.kernels.overrides.generic import FUNCTIONS

    monkeypatch.setitem(FUNCTIONS, "full", lambda arrays, result, **_: arrays.empty(result.shape, result.dtype))
    assert not same_with_either(left, lambda: [embedded.call("empty", shape=[3])])


def test_a_buffer_that_held_one_tenants_data_gives_the_next_nothing(tmp_path):
    with shared(tmp_path, tenants=("ann", "bob")) as team:
        for device in ("cpu", "xla"):
            secret = team.ann.run(step("full", "x", shape=MiB, fill_value=7.0), keep=["x"], device=device).json()
            team.ann.run(release=[secret["kept"]["x"]["ref"]])
            pooled = {
                entry["name"]: entry["memory"].get("pooled") for entry in team.ann.get("/v1/devices").json()["devices"]
            }
            assert pooled[device] >= 8 * MiB
            with td.connect(team.url, api_key=team.keys["bob"], device=device) as bob:
                assert not bob.call("empty", shape=MiB).any()
