"""What a tenant could hold without keeping a tensor: slow transfers, and idempotency records."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import tensord as td
from tensord._http.connections import Connection
from tests.support.callers import NPY, MiB, answer, npy, path, refusal, shared, step
from tests.support.services import wait_for


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    flags = "--memory-limit", "128MiB", "--disk-quota", "64KiB", "--queue-seconds", "30"
    with shared(tmp_path_factory.mktemp("accounts"), *flags, tenants=("ann", "bob")) as served:
        yield served


def needs_most_of_the_memory(caller):
    return caller.run(step("ones", "x", shape=90 * MiB, dtype="uint8"))


def test_a_slow_upload_gives_way_to_another_tenant(team):
    with team.ann.connection() as slow:
        slow.sendall(team.ann.head("/v1/ops/abs", 80 * MiB, **{"content-type": NPY}) + bytes(MiB))
        wait_for(lambda: team.bob.memory()["used"] == 80 * MiB)
        assert needs_most_of_the_memory(team.bob).status_code == 200
        status, problem = answer(slow)
    assert (status, problem["code"], "too slowly" in problem["detail"]) == (429, "busy", True)


@pytest.mark.parametrize("is_resident", [False, True])
def test_a_reply_that_is_not_read_gives_way_to_another_tenant(team, is_resident):
    if is_resident:
        ref = team.ann.keep(80 * MiB)
        steps, fields = [], {"inputs": {"x": {"ref": ref}}, "release": [ref]}
    else:
        steps, fields = [step("ones", "x", shape=80 * MiB, dtype="uint8")], {}
    with team.ann.start(*steps, **fields, fetch=["x"], accept="application/x-safetensors") as unread:
        unread.recv(1)
        unread.sendall(team.ann.head("/healthz", 0, "GET"))  # a further request does not hide the first
        assert team.bob.memory()["used"] >= 80 * MiB
        assert needs_most_of_the_memory(team.bob).status_code == 200


def test_a_slow_upload_that_nobody_else_waits_for_goes_on(team):
    body = npy(np.ones(5 * MiB))
    with team.ann.connection() as slow:
        slow.sendall(team.ann.head("/v1/ops/sum", len(body), **{"content-type": NPY}) + body[:MiB])
        wait_for(lambda: team.bob.memory()["used"] == len(body))
        late = team.ann.run(step("ones", "x", shape=90 * MiB, dtype="uint8"), headers={"tensord-deadline": "4.5"})
        assert late.status_code == 408  # she waits for herself, for longer than a slow transfer is given
        slow.sendall(body[MiB:])
        assert answer(slow)[1]["outputs"]["out"]["data"] == 5 * MiB


def with_long_names(caller, key, count, **effects):
    """A program whose record holds the names of all that it fetches, at 256 bytes each."""
    names = [f"{n:x>256}" for n in range(count)]
    inputs = dict.fromkeys(["x", *names], [0])  # noqa: RUF024
    return caller.run(inputs=inputs, fetch=names, **effects, headers={"idempotency-key": key})


def test_a_record_in_memory_counts_against_its_tenant_until_its_refs_are_released(team):
    reply = with_long_names(team.ann, "in memory", 4000, keep=["x"])
    assert team.ann.memory()["yours"] > 4000 * 256
    team.ann.run(release=[reply.json()["kept"]["x"]["ref"]])
    assert team.ann.memory()["yours"] == 0


@pytest.mark.full
def test_records_on_disk_count_against_the_quota_across_a_restart_until_they_expire(tmp_path):
    def store(caller, key):
        return with_long_names(caller, key, 1500, store={"x": "w"})

    options = {"tenants": ("ann", "bob")}
    with shared(tmp_path, "--disk-quota", "64KiB", **options) as team:
        replies = [store(team.ann, str(n)) for n in range(4)]
        assert [reply.status_code for reply in replies] == [200, 200, 200, 413]
        assert refusal(replies[-1]) == (413, "quota_exceeded")
        assert store(team.ann, "0").json()["stored"] == replies[0].json()["stored"]
        assert store(team.bob, "0").status_code == 200
    with shared(tmp_path, "--disk-quota", "64KiB", **options) as team:
        assert store(team.ann, "4").status_code == 413
        assert team.ann.delete(path("w"), headers={"idempotency-key": "5"}).status_code == 204

    with closing(sqlite3.connect(team.data / "index.sqlite")) as index, index:
        index.execute("UPDATE receipts SET expires = (julianday('now') - 2440587.5) * 86400 + 8")
    with shared(tmp_path, "--disk-quota", "64KiB", **options) as team:
        wait_for(lambda: team.ann.get("/v1/tensors").json()["bytes"] == 0, 30)
        assert store(team.ann, "6").status_code == 200


def test_the_sdk_gives_back_what_an_interrupted_request_kept(team, monkeypatch):
    def interrupted(connection, request, progress=None):
        monkeypatch.undo()
        connection.send(request, progress)
        raise KeyboardInterrupt

    with td.connect(team.url, api_key=team.keys["ann"]):
        x = td.ones(MiB) + 1
        monkeypatch.setattr(Connection, "send", interrupted)
        with pytest.raises(KeyboardInterrupt):
            td.sync(x)
        assert team.ann.memory()["yours"] // MiB == 8
        td.sync(x)
        assert (team.ann.memory()["yours"] // MiB, float(td.sum(x))) == (8, 2 * MiB)
    assert team.ann.memory()["yours"] == 0


def test_a_request_whose_key_has_been_released_keeps_nothing(team):
    team.ann.run(release=["key:given up"])
    late = team.ann.run(step("ones", "x", shape=9), keep=["x"], headers={"idempotency-key": "given up"})
    assert (refusal(late), team.ann.memory()["yours"]) == ((422, "invalid_argument"), 0)
