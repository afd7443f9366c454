"""The disk quota, when leases hold versions that have been replaced."""

import numpy as np
import pytest

import tensord as td
from tensord_service.state.storage.conditions import Condition
from tensord_service.state.storage.directory import DataDirectory
from tensord_service.state.storage.entries import Entry
from tensord_service.state.storage.holds import Hold
from tests.support.callers import MiB, refusal, shared, step
from tests.support.services import wait_for
from tests.support.stored import assert_same

QUOTA = 4 * MiB
X = np.arange(3 * MiB // 8, dtype=np.float64)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with shared(tmp_path_factory.mktemp("quota"), "--memory-limit=64MiB", f"--disk-quota={QUOTA}") as service:
        yield service


@pytest.fixture
def service(served):
    """In the end, nothing is left on disk or in memory."""
    with td.connect(served.url) as service:
        yield service
        service.tensors.clear()
        for name in list(service.programs):
            del service.programs[name]
    wait_for(lambda: not bytes_on_disk(served) and not served.anyone.memory()["used"], 10)


def bytes_on_disk(served):
    try:
        return sum(file.stat().st_size for file in (served.data / "tensors").iterdir())
    except FileNotFoundError:  # a file has just been removed
        return bytes_on_disk(served)


def test_held_versions_never_exceed_the_disk_quota_and_are_refused_when_memory_is_full(served, service):
    caller, refs = served.anyone, []
    while (reply := caller.save("x", X + len(refs))).is_success:
        refs.append(caller.run(inputs={"x": {"ref": "x"}}, keep=["x"]).json()["kept"]["x"]["ref"])
        wait_for(lambda: bytes_on_disk(served) <= QUOTA, 10)
        assert len(refs) * X.nbytes <= 64 * MiB + QUOTA
    assert (refusal(reply), len(refs) > 12) == ((413, "quota_exceeded"), True)
    for n, ref in enumerate(refs):
        reply = caller.run(step("getitem", "y", x="x", key=[5]), inputs={"x": {"ref": ref}}, fetch=["y"])
        assert reply.json()["outputs"]["y"]["data"] == 5 + n
    caller.run(release=refs)
    assert caller.save("x", X).is_success


def test_a_tensor_that_fills_the_quota_can_be_updated_from_its_handle(served, service):
    service.tensors["x"] = X
    for _ in range(25):
        x = service.tensors["x"]
        service.tensors["x"] = x + 1
    assert_same(x.numpy(), X + 24)
    assert_same(service.tensors.read("x"), X + 25)
    wait_for(lambda: bytes_on_disk(served) <= QUOTA, 10)


@pytest.mark.parametrize("write", ["store", "append", "save"])
def test_every_write_can_use_the_room_of_a_deleted_tensor_that_is_held(served, service, write):
    stored, masked = service.tensors, np.ma.masked_equal(X, 3)
    stored.update(x=X[:100], y=X[:0])
    first = stored["x"]
    stored.append("x", masked[100:][::-1])
    stored.append("x", masked[:100])
    second = stored.pop("x")
    if write == "store":
        stored["y"] = second
    elif write == "append":
        stored.append("y", X)
    else:
        service.programs.save("add", lambda k: k + X[: MiB // 8], td.placeholder("k", (), td.float64))
    wait_for(lambda: len(list(served.data.glob("tensors/*.safetensors"))) == 1, 10)
    assert_same(first.numpy(), X[:100])
    assert_same(second.numpy(), np.ma.concatenate([X[:100], masked[100:][::-1], masked[:100]]))


def test_a_hold_that_begins_while_the_new_version_is_written_is_counted(tmp_path):
    directory = DataDirectory(tmp_path, lambda _: QUOTA)
    store, old, holds = directory.store(), Entry.new("ann", "x", X), []
    store.write("ann", [(old, X)], Condition(), None, lambda: None)

    def take_hold():
        holds.append(Hold(store.find("ann", ["x"])["x"], "cpu"))

    with pytest.raises(td.QuotaError):
        store.write("ann", [(Entry.new("ann", "x", X), X)], Condition(), None, take_hold)
    assert directory.files.list_ids() == {old.file}
    directory.close()


@pytest.mark.full
def test_dask_workers_compute_on_a_version_that_was_moved_to_memory(tmp_path, cluster):
    flags = "--scheduler", cluster.address, f"--disk-quota={QUOTA}"
    with shared(tmp_path, *flags) as served, td.connect(served.url) as service:
        service.tensors["x"] = X
        x = service.tensors["x"]
        service.tensors["x"] = x + 1
        assert (service.tensors["x"].sum() - x.sum()).item() == len(X)
