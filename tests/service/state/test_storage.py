"""Crashes, full disks, damage, and directories that a service must not open."""

import hashlib
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors

import tensord as td
from tensord_service.state.storage.directory import DataDirectory
from tests.support.callers import MiB, path, refusal, shared, step
from tests.support.services import ROOT, TENSORD, wait_for
from tests.support.stored import bytes_moved

SERVICE_FILES = {"lock", "index.sqlite", "index.sqlite-journal", "tensors"}


def files(data):
    """By name, as each file itself says."""
    found = {}
    for file in (data / "tensors").iterdir():
        with safetensors.safe_open(file, "np") as opened:
            found[opened.metadata()["tensord"].split('"name":"')[1].split('"')[0]] = file
    return found


@pytest.mark.full
def test_kill_9_during_writes_loses_no_answered_write_and_leaves_nothing_torn_or_stray(tmp_path):
    """A writer has its own names. After a crash they hold its last answered version, or the one that it was sending."""
    sizes = {"small": 3, "large": 500_000, "pair": 50_000, "comes and goes": 1000}
    allowed, chance, cut_short = defaultdict(lambda: {None}), random.Random(0), 0
    rounds, busy = 12, set()

    def has_unfinished_write(data):
        return len(list((data / "tensors").iterdir())) > len(sizes) + 1  # the pair has two files

    def write(caller, name, first):
        with suppress(httpx.TransportError):
            for version in range(first, first + 10**5):
                version = None if name == "comes and goes" and None not in allowed[name] else version
                allowed[name].add(version)
                if version is None:
                    reply = caller.delete(path(name))
                elif name == "pair":
                    steps = step("full", "a", shape=sizes[name], fill_value=version), step("abs", "b", x="a")
                    reply = caller.run(*steps, store={"a": name, "b": "its twin"})
                else:
                    reply = caller.save(name, np.full(sizes[name], version))
                assert reply.is_success, reply.text
                allowed[name] = {version}
                busy.add(name)

    for attempt in range(rounds + 1):
        with shared(tmp_path) as served, ThreadPoolExecutor(len(sizes)) as threads:
            stored = {name: served.anyone.load(name) for name in served.anyone.names()}
            assert len(list((served.data / "tensors").iterdir())) == len(stored)
            assert {file.name for file in served.data.iterdir()} <= SERVICE_FILES
            np.testing.assert_array_equal(stored.pop("its twin", None), stored.get("pair"))
            for name, size in sizes.items():
                version = int(stored[name][0]) if name in stored else None
                assert version in allowed[name], (attempt, name)
                assert version is None or np.array_equal(stored[name], np.full(size, version))
                allowed[name] = {version}
            if attempt < rounds:
                busy.clear()
                writers = [threads.submit(write, served.anyone, name, attempt * 10**5) for name in sizes]
                wait_for(lambda: len(busy) == len(sizes))
                time.sleep(chance.uniform(0, 0.2))
                if attempt % 3:  # one crash in three comes at any moment, and the others just as a write has begun
                    wait_for(lambda: has_unfinished_write(served.data), interval=0)
                served.process.kill()
                served.process.wait()
                for writer in writers:
                    writer.result()
                cut_short += has_unfinished_write(served.data)
    assert len(stored) >= 3
    assert cut_short, "no crash came in the middle of a write"


def test_a_write_is_synced_before_it_is_recorded(tmp_path, monkeypatch):
    """kill -9 spares the page cache, so it cannot show this."""
    synced, sync = [], os.fsync

    def noting(descriptor):
        sync(descriptor)
        with closing(sqlite3.connect(tmp_path / "index.sqlite")) as index:
            synced.append(
                (Path(os.readlink(f"/proc/self/fd/{descriptor}")), *index.execute("SELECT count(*) FROM tensors"))
            )

    with td.embedded(data_dir=tmp_path) as service:
        monkeypatch.setattr(os, "fsync", noting)
        service.tensors["w"] = np.ones(2)
    assert synced == [(files(tmp_path)["w"], (0,)), (tmp_path / "tensors", (0,))]


@pytest.mark.full
def test_a_full_disk_fails_that_write_and_loses_nothing(tmp_path):
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    (data := tmp_path / "data").mkdir()
    mounting = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"', data]
    with shared(tmp_path, command=(*mounting, *TENSORD, "serve")) as served:
        caller, inside = served.anyone, Path(f"/proc/{served.process.pid}/root{data}")
        kept = np.arange(4 * MiB // 8)
        assert [caller.save(name, x).status_code for name, x in (("w", kept), ("spare", kept[:9]))] == [201, 201]
        assert refusal(caller.save("w", -kept)) == (507, "storage_failed")
        with (inside / "another program's").open("wb", 0) as file, suppress(OSError):
            while file.write(bytes(4096)):
                pass
        assert refusal(caller.save("tiny", kept[:1])) == (507, "storage_failed")
        assert caller.delete(path("spare")).status_code == 204
        assert (caller.names(), len(list((inside / "tensors").iterdir()))) == (["w"], 1)
        np.testing.assert_array_equal(caller.load("w"), kept)
        (inside / "another program's").unlink()
        assert caller.save("tiny", kept[:1]).status_code == 201


def test_a_write_that_fails_halfway_leaves_no_file(tmp_path):
    with shared(tmp_path, command=("prlimit", f"--fsize={MiB}", *TENSORD, "serve")) as served:
        caller = served.anyone
        caller.save("a", np.ones(1))
        reply = caller.run(step("zeros", "a", shape=1), step("ones", "b", shape=MiB), store={"a": "a", "b": "b"})
        assert refusal(reply) == (507, "storage_failed")
        assert (list(files(served.data)), caller.load("a")) == (["a"], 1)


@pytest.mark.full
def test_a_damaged_file_fails_its_own_name_alone(tmp_path):
    harms = {
        "flipped": lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\1"),
        "short": lambda file: os.truncate(file, 100),
        "long": lambda file: os.truncate(file, 2**36),
        "gone": Path.unlink,
    }
    with shared(tmp_path) as served:
        for name in (*harms, "sound"):
            served.anyone.save(name, np.arange(100))
    for name, file in files(served.data).items():
        harms.get(name, str)(file)
    with shared(tmp_path) as served:
        caller = served.anyone
        for name in harms:
            assert refusal(reply := caller.get(path(name))) == (500, "tensor_damaged")
            assert (name in reply.text, str(tmp_path) in reply.text) == (True, False)
        assert (caller.load("sound").sum(), len(caller.names())) == (4950, 5)
        assert (caller.save("short", np.ones(1)).status_code, caller.delete(path("gone")).status_code) == (200, 204)
        assert caller.load("short") == 1


def contents(folder):
    return {
        file: hashlib.sha256(file.read_bytes()).digest()
        for file in folder.rglob("*")
        if file.suffix in (".sqlite", ".safetensors")
    }


def test_a_second_service_on_a_directory_is_refused(tmp_path):
    with td.embedded(data_dir=tmp_path) as first:
        done = subprocess.run([*TENSORD, "serve", "--port=0", "--data-dir", tmp_path], capture_output=True, timeout=60)
        assert (done.returncode, b"another service is using" in done.stderr) == (1, True)
        with pytest.raises(td.StartupError, match="another service is using"):
            td.embedded(data_dir=tmp_path)
        first.tensors["w"] = [1]
    with td.embedded(data_dir=tmp_path) as second:
        assert list(second.tensors) == ["w"]


def newer(index):
    with closing(sqlite3.connect(index)) as database:
        database.execute("PRAGMA user_version = 4")


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (newer, "has format 4, and this tensord reads up to 3"),
        (lambda index: index.write_bytes(b""), "missing or empty, yet there are tensors"),
        (lambda index: index.write_bytes(b"x" * 5000), "not a database"),
        (lambda index: index.write_bytes(index.read_bytes()[:4096] + bytes(index.stat().st_size - 4096)), "cannot use"),
    ],
)
def test_a_directory_that_cannot_be_trusted_is_refused_and_left_as_it_is(tmp_path, harm, words):
    with td.embedded(data_dir=tmp_path) as service:
        service.tensors["w"] = [1]
    harm(tmp_path / "index.sqlite")
    before = contents(tmp_path)
    with pytest.raises(td.StartupError, match=words):
        td.embedded(data_dir=tmp_path)
    assert contents(tmp_path) == before


def test_a_directory_of_format_1_opens_whole(tmp_path):
    """tests/data/format-1 is never made again: each later release must open these very bytes."""
    shutil.copytree(ROOT / "tests" / "data" / "format-1", tmp_path / "data")
    expected = {
        "default": {
            "model/layer 1/é": {"dtype": "bfloat16", "shape": [2, 2], "data": [[1.5, -2.0], ["NaN", "Infinity"]]},
            "gaps": {"dtype": "int16", "shape": [3], "data": [1, 2, 3], "mask": [False, True, False]},
            "wave": {"dtype": "complex128", "shape": [1], "data": [[0.1, -0.2]]},
            "empty": {"dtype": "bool", "shape": [0, 2], "data": []},
        },
        "ann": {"gaps": {"dtype": "uint64", "shape": [], "data": 2**64 - 1}},
    }
    with shared(tmp_path, tenants=expected) as served:
        for tenant, tensors in expected.items():
            caller = getattr(served, tenant)
            assert {name: caller.get(path(name)).json() for name in caller.names()} == tensors
            assert caller.save("new", np.ones(1)).status_code == 201
            assert caller.put("/v1/programs/new", json={"inputs": {"x": [1]}, "fetch": ["x"]}).status_code == 201


def test_a_directory_of_format_2_opens_whole(tmp_path):
    """Nor is this one. It has a program in JSON, and one in safetensors from the SDK, with a constant."""
    shutil.copytree(ROOT / "tests" / "data" / "format-2", tmp_path / "data")
    with shared(tmp_path, tenants=("default", "ann")) as served:
        assert served.default.load("w").tolist() == [[1, 2], [3, 4]]
        described = served.default.get("/v1/programs/model/é").json()
        assert (described["inputs"], described["tensors"]) == ({"x": {"dtype": "float32", "shape": ["B", 2]}}, ["w"])
        reply = served.default.post("/v1/programs/model/é", json={"inputs": {"x": [[1, 0], [1, 1], [0, 0]]}})
        assert reply.json()["outputs"]["out"]["data"] == [[11, 22], [14, 26], [10, 20]]
        reply = served.ann.post("/v1/programs/low", json={"inputs": {"x": [3, 1, 2]}})
        assert [output["data"] for output in reply.json()["outputs"].values()] == [[3, 1, 1], [0, 1, 1]]
        assert [program["name"] for program in served.ann.get("/v1/programs").json()["programs"]] == ["low"]


def test_a_directory_of_format_3_opens_whole(tmp_path):
    """Nor is this one. Its tensors were appended to, and the rows of "long" fill more than a block."""
    data = shutil.copytree(ROOT / "tests" / "data" / "format-3", tmp_path / "data")
    with td.embedded(data_dir=data) as service:
        assert {name: service.tensors.read(name).tolist() for name in service.tensors} == {
            "plain": [1.5, 2.5],
            "long": [n % 7 for n in range(270_000)],
            "masked from the start": [[1, None], [3, 4], [None, 6]],
            "masked later": [1, 2, None, 4, 5],
        }
        assert service.programs["double"]([2.0]).tolist() == [4.0]
        assert service.tensors.append("long", [9]).shape == (270_001,)


# It opens a data directory, and dies at the given step of SQLite's virtual machine, with changes already in the file.
_DIES_WHILE_OPENING = """
import itertools, os, pathlib, shutil, sqlite3, sys
from tensord_service.state.storage.directory import DataDirectory

def connect(*arguments, connect=sqlite3.connect, **options):
    database, steps = connect(*arguments, **options), itertools.count()
    database.executescript("PRAGMA cache_size = 1; PRAGMA cache_spill = 1")
    database.set_progress_handler(lambda: next(steps) == last_step and os.kill(os.getpid(), 9), 1)
    return database

sqlite3.connect = connect
for last_step in itertools.count(0, 23):
    folder = shutil.copytree(sys.argv[1], pathlib.Path(sys.argv[2], str(last_step)))
    if not os.fork():
        DataDirectory(folder, int)
        os._exit(0)
    if os.wait()[1] != 9:
        break
"""


@pytest.mark.full
@pytest.mark.parametrize("format", [1, 2])
def test_a_kill_at_any_point_of_a_migration_loses_nothing(tmp_path, format):
    source = ROOT / "tests" / "data" / f"format-{format}"
    subprocess.run([sys.executable, "-c", _DIES_WHILE_OPENING, source, tmp_path / "killed"], check=True, timeout=120)

    def opened(folder):
        with (
            closing(DataDirectory(folder, int)) as directory,
            closing(sqlite3.connect(folder / "index.sqlite")) as index,
        ):
            dump, store = list(index.iterdump()), directory.store()
            return dump, [
                repr(store.read(entry)) for tenant in ("default", "ann") for entry in store.page(tenant, "", "", 9)
            ]

    killed = list((tmp_path / "killed").iterdir())
    assert any((folder / "index.sqlite-journal").exists() for folder in killed)
    expected = opened(shutil.copytree(source, tmp_path / "undisturbed"))
    assert [opened(folder) for folder in killed] == [expected] * len(killed)


def test_a_tensor_from_before_format_3_takes_appends_and_is_read_whole_only_once(tmp_path):
    x = np.arange(MiB)
    with td.embedded(data_dir=tmp_path) as service:
        service.tensors["x"] = x
    with closing(sqlite3.connect(tmp_path / "index.sqlite")) as index, index:
        index.execute("DELETE FROM checksums")  # which is how a migration leaves it
    with td.embedded(data_dir=tmp_path) as service:
        service.tensors.append("x", [-1])
        assert service.tensors.read("x", np.s_[-2:]).tolist() == [MiB - 1, -1]
    with td.embedded(data_dir=tmp_path) as service, bytes_moved() as moved:
        assert service.tensors.read("x", np.s_[:2]).tolist() == [0, 1]
    assert moved.read < x.nbytes / 4


@pytest.mark.full
def test_a_damaged_program_says_so_until_it_is_saved_again(tmp_path):
    program = {"inputs": {"x": [1234]}, "fetch": ["x"]}
    with shared(tmp_path) as served:
        assert served.anyone.put("/v1/programs/p", json=program).status_code == 201
    index = tmp_path / "data" / "index.sqlite"
    index.write_bytes(index.read_bytes().replace(b"[1234]", b"[1235]"))
    with shared(tmp_path) as served:
        assert refusal(served.anyone.post("/v1/programs/p")) == (500, "tensor_damaged")
        assert refusal(served.anyone.get("/v1/programs/p?source=true")) == (500, "tensor_damaged")
        assert served.anyone.put("/v1/programs/p", json=program).status_code == 200
        assert served.anyone.post("/v1/programs/p").json()["outputs"]["x"]["data"] == [1234]
