"""`tensord backup`, whose copy a service must open as the directory was at one moment."""

import errno
import io
import itertools
import os
import shutil
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import tensord as td
from tensord_service.state.storage import backup
from tests.support.services import ROOT, TENSORD, running_service, wait_for


def tensord_backup(*words, **env):
    return subprocess.run([*TENSORD, "backup", *words], capture_output=True, text=True, env={**os.environ, **env})


@pytest.mark.parametrize("open_files", [pytest.param(0, marks=pytest.mark.full), 4096])
def test_a_backup_during_writes_holds_one_moment(tmp_path, monkeypatch, open_files):
    """In round `n`, the writer appends `n` to the log, and then stores it under two names at once."""
    monkeypatch.setattr(backup, "_MAX_OPEN_FILES", open_files + 4)
    rounds, is_done = [], threading.Event()

    def write(stored):
        for n in itertools.takewhile(lambda _: not is_done.is_set(), itertools.count()):
            stored.append("log", np.ma.masked_equal(np.full(10_000, n), 1))
            stored.update(a=np.full(200_000, n), b=[n])
            rounds.append(n)

    with running_service(tmp_path) as served, td.connect(served.url) as service, ThreadPoolExecutor(1) as thread:
        service.tensors.update({"log": np.zeros(0, int), **{f"old {n}": [n] for n in range(20)}})
        service.programs.save("double", lambda x: x * 2, td.placeholder("x", (1,), td.int64))
        writer, answered = thread.submit(write, service.tensors), []
        try:
            for number in range(3):
                wait_for(lambda: len(rounds) > max(answered, default=0) + 1 or writer.done())
                answered.append(rounds[-1])
                assert backup.back_up(tmp_path / "data", tmp_path / f"copy {number}").damaged == []
        finally:
            is_done.set()
        writer.result()

    for number, at_least in enumerate(answered):
        files = set(os.listdir(tmp_path / f"copy {number}" / "tensors"))
        with td.embedded(data_dir=tmp_path / f"copy {number}") as copy:
            [n], log = copy.tensors.read("b"), copy.tensors.read("log").reshape(-1, 10_000)
            assert (n >= at_least, len(log) - n in (1, 2), (copy.tensors.read("a") == n).all()) == (True, True, True)
            assert log.tolist() == [[None if row == 1 else row] * 10_000 for row in range(len(log))]
            assert (len(copy.tensors), copy.programs["double"]([4]).tolist()) == (23, [8])
            assert set(os.listdir(tmp_path / f"copy {number}" / "tensors")) == files


@pytest.mark.parametrize("format", [1, 2, 3])
def test_a_backup_keeps_its_format_and_changes_nothing(tmp_path, format):
    source = shutil.copytree(ROOT / "tests" / "data" / f"format-{format}", tmp_path / "data ?#%")
    before = {file.relative_to(source): file.read_bytes() for file in source.rglob("*.*")}
    assert backup.back_up(source, tmp_path / "new" / "copy").damaged == []
    assert {file.relative_to(source): file.read_bytes() for file in source.rglob("*.*")} == before

    copy = tmp_path / "new" / "copy"
    assert {file.relative_to(copy) for file in copy.rglob("*.*")} == before.keys()
    with (
        closing(sqlite3.connect(copy / "index.sqlite")) as one,
        closing(sqlite3.connect(source / "index.sqlite")) as other,
    ):
        assert (list(one.iterdump()), *one.execute("PRAGMA user_version")) == (list(other.iterdump()), (format,))


def test_the_command_names_damaged_tensors_and_copies_the_rest(tmp_path):
    with td.embedded(data_dir=tmp_path / "data") as service:
        service.tensors.update(sound=[1], lost=[2], altered=[3])
        files = {info.name: tmp_path / "data" / "tensors" / info.etag.strip('"') for info in service.tensors.list()}
        service.tensors.append("altered", [4])
        done = tensord_backup(tmp_path / "first", TENSORD_DATA_DIR=str(tmp_path / "data"))
        assert (done.returncode, "backed up 3 tensors" in done.stderr) == (0, True)

    files["lost"].with_suffix(".safetensors").unlink()
    files["altered"].with_suffix(".rows").write_bytes(bytes(8))
    done = tensord_backup(tmp_path / "second", "--data-dir", tmp_path / "data")
    assert (done.returncode, [name for name in files if f"'{name}'" in done.stderr]) == (1, ["altered", "lost"])
    with td.embedded(data_dir=tmp_path / "second") as copy:
        assert copy.tensors.read("sound").tolist() == [1]


@pytest.mark.parametrize("open_files", [0, 4096])
def test_files_that_cannot_be_opened_or_read_do_not_stop_a_backup(tmp_path, monkeypatch, open_files):
    with td.embedded(data_dir=tmp_path / "data") as service:
        service.tensors.update(sound=[1], folder=[2], forbidden=[3], failing=[4])
        ids = {info.name: info.etag.strip('"') for info in service.tensors.list()}
    files = {name: tmp_path / "data" / "tensors" / f"{id}.safetensors" for name, id in ids.items()}
    files["folder"].unlink()
    files["folder"].mkdir()

    class Failing(io.FileIO):
        def read(self, size):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def open_badly(path, *arguments, open=Path.open, **options):
        if path == files["forbidden"]:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return Failing(path) if path == files["failing"] else open(path, *arguments, **options)

    monkeypatch.setattr(backup, "_MAX_OPEN_FILES", open_files)
    monkeypatch.setattr(Path, "open", open_badly)
    damaged = backup.back_up(tmp_path / "data", tmp_path / "copy").damaged
    assert {entry.name for entry in damaged} == {"folder", "forbidden", "failing"}
    with td.embedded(data_dir=tmp_path / "copy") as copy:
        assert copy.tensors.read("sound").tolist() == [1]


def test_a_wrong_source_or_target_is_refused_and_left_as_it_is(tmp_path):
    source = shutil.copytree(ROOT / "tests" / "data" / "format-2", tmp_path / "data")
    for target in (source, source / "index.sqlite", tmp_path):
        with pytest.raises(td.InvalidArgumentError, match="new or empty directory"):
            backup.back_up(source, target)
    with pytest.raises(td.InvalidArgumentError, match="not a data directory"):
        backup.back_up(tmp_path / "absent", tmp_path / "copy")
    (source / "index.sqlite").write_bytes(b"x" * 5000)
    with pytest.raises(td.StorageError, match="not a database"):
        backup.back_up(source, tmp_path / "copy")
    assert (sorted(os.listdir(tmp_path)), os.listdir(tmp_path / "copy")) == (["copy", "data"], [])
