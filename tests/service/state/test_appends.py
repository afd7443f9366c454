"""Appending to a named tensor, against NumPy's `concatenate`."""

import os
import random
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors.numpy

import tensord as td
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.wire import SAFETENSORS
from tensord.spec.wire.safetensors import encode
from tensord_service.state.storage.backup import back_up
from tensord_service.state.storage.conditions import Condition
from tensord_service.state.storage.directory import DataDirectory
from tensord_service.state.storage.entries import Entry
from tensord_service.state.storage.rows import AppendedRows
from tests.client.http.lossy_proxy import lossy_proxy
from tests.support.callers import NPY, MiB, npy, path, refusal, shared
from tests.support.services import TENSORD, wait_for, worker_of
from tests.support.stored import assert_same, bytes_moved


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with shared(tmp_path_factory.mktemp("appends"), "--max-body-size=4MiB", "--disk-quota=32MiB") as service:
        yield service


@pytest.fixture
def stored(served):
    """In the end, nothing is left on disk."""
    with td.connect(served.url) as service:
        yield service.tensors
        service.tensors.clear()
    wait_for(lambda: not any((served.data / "tensors").iterdir()), 10)
    assert served.anyone.get("/v1/tensors").json()["bytes"] == 0


def post(caller, name, rows, **headers):
    return caller.post(path(name), content=npy(rows), headers={"content-type": NPY, **headers})


@pytest.mark.sampled(4)
@pytest.mark.parametrize("row_shape", [(), (3,), (2, 0), (5, 7)], ids=str)
@pytest.mark.parametrize("dtype", [np.float64, np.int8, bool, np.complex128, ml_dtypes.bfloat16])
def test_appends_read_back_as_their_concatenation(stored, dtype, row_shape):
    chance = np.random.default_rng([np.dtype(dtype).num, *row_shape])
    rows_per_block = (256 << 10) // max(np.zeros(row_shape, dtype).nbytes, 1)

    def draw():
        count = chance.choice([0, 1, 3, rows_per_block - 1, rows_per_block, 2 * rows_per_block + 1])
        data = chance.integers(0, 100, (count, *row_shape)).astype(dtype)
        mask = chance.random(data.shape) < 0.3
        return np.ma.array(data, mask=mask) if chance.random() < 0.25 and mask.any() else data

    stored["x"] = expected = draw()
    for _ in range(6):
        info = stored.append("x", rows := draw())
        join = np.ma.concatenate if np.ma.isMaskedArray(expected) or np.ma.isMaskedArray(rows) else np.concatenate
        expected = join([expected, rows])
        assert (info, info.shape, info.masked) == (stored.info("x"), expected.shape, np.ma.isMaskedArray(expected))
        start = chance.integers(len(expected) + 1)
        assert_same(stored.read("x", np.s_[start : start + 5]), expected[start : start + 5])
        assert_same(stored.read("x", np.s_[-4:]), expected[-4:])
    assert_same(stored.read("x"), expected)


def test_rows_may_be_lists_a_frame_or_a_tensor_on_the_service(stored):
    stored["x"] = np.zeros((1, 2), np.float32)
    stored.append("x", [[1, 0.1]])
    stored.append("x", [])
    stored.append("x", td.ones((2, 2), dtype=td.float32)[::2] * 2)
    stored.append("x", stored["x"][1:2])
    stored.append("x", np.array([[3, 4], [5, 6]], ">i2").T)
    assert not stored.append("x", np.ma.array([[7, 8]])).masked
    stored.append("x", pd.DataFrame({"a": [9.5], "b": [np.nan]}))
    stored.append("x", [[None, 1]])
    rows = [[0, 0], [1, 0.1], [2, 2], [1, 0.1], [3, 5], [4, 6], [7, 8], [9.5, np.nan], [np.nan, 1]]
    assert_same(stored.read("x"), np.ma.masked_invalid(np.array(rows, np.float32)))


def test_a_frames_column_of_none_is_appended_as_missing(stored):
    stored["x"] = [[1, 100]]
    stored.append("x", pd.DataFrame({"a": [None], "b": [400]}))
    assert stored.read("x").tolist() == [[1, 100], [None, 400]]


def test_rows_past_the_body_limit_are_appended_at_once(stored):
    rows = np.arange(MiB, dtype=np.float64)
    stored["x"] = rows[:2]
    stored.append("x", rows)
    assert_same(stored.read("x"), np.concatenate([rows[:2], rows]))


def test_a_post_takes_the_bodies_of_a_put(served, stored):
    caller, stored["x"], stored["more"] = served.anyone, np.zeros((0, 2), np.float32), [[5, 6]]
    bodies = [
        ("application/json", "[[0.1, 2]]"),
        ("text/csv", "day,a,b\nMonday,0.1,4\n"),
        ("application/vnd.apache.parquet", pd.DataFrame({"a": [0.5], "b": [1]}).to_parquet()),
        ("application/json", '{"ref": "more"}'),
        (NPY, npy(np.array([[7, 8]]))),
        ("application/x-safetensors", safetensors.numpy.save({"any": np.array([[9, 10]], np.float16)})),
    ]
    for count, (media, body) in enumerate(bodies, 1):
        reply = caller.post(path("x"), content=body, headers={"content-type": media})
        assert (reply.status_code, reply.json()["shape"]) == (200, [count, 2]), reply.text
        assert reply.headers["etag"] == reply.json()["etag"] == stored.info("x").etag
    typed = {"dtype": "float64", "data": [[0.1, 0]]}
    assert refusal(caller.post(path("x"), json=typed)) == (422, "unsupported_dtype")
    assert refusal(caller.post(path("x"), json=[[0.1, 0]], params={"round": "false"})) == (422, "unsupported_dtype")
    assert caller.post(path("x"), json=typed, params={"round": "true"}).is_success
    assert_same(
        stored.read("x"), np.array([[0.1, 2], [0.1, 4], [0.5, 1], [5, 6], [7, 8], [9, 10], [0.1, 0]], np.float32)
    )


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        ("int64", np.array([1.5])),
        ("int64", [1.5]),
        ("int64", np.array([np.nan])),
        ("int64", np.array([2.0**63])),
        ("int64", np.array([2**63], np.uint64)),
        ("uint64", np.array([-1])),
        ("int8", [128]),
        ("bool", [2]),
        ("float64", np.array([2**53 + 1])),
        ("float64", np.array([2**63 - 1])),
        ("float32", [2**24 + 1]),
        ("float32", np.array([0.1])),
        ("float32", [1e300]),
        ("float16", np.array([1e30], ml_dtypes.bfloat16)),
        ("float64", [1j]),
        ("float64", np.array([complex(np.nan, 1)])),
        ("float32", np.r_[np.ones(100_000), 0.1]),
    ],
)
def test_a_value_that_the_stored_dtype_would_change_is_refused(served, stored, dtype, rows):
    before = stored.put("x", np.ones(1, dtype))
    with pytest.raises(td.DTypeError, match=f"cannot append to 'x': .*{dtype}"):
        stored.append("x", rows)
    assert (stored.info("x"), len(list((served.data / "tensors").iterdir()))) == (before, 1)


def test_a_value_that_fits_or_is_masked_is_converted(stored):
    stored.update(whole=np.zeros(0, np.int8), real=np.zeros(0, np.float32))
    stored.append("whole", np.ma.masked_invalid([2.0, np.nan]))
    stored.append("real", np.array([np.nan, -np.inf, 0.5]))
    stored.append("real", np.array([2 + 0j]))
    assert stored.read("whole").tolist() == [2, None]
    assert_same(stored.read("real"), np.array([np.nan, -np.inf, 0.5, 2], np.float32))


def test_a_wrong_shape_name_or_version_is_refused(stored):
    first, stored["scalar"] = stored.put("x", np.ones((2, 3))), 1.0
    for rows, words in [
        ([[1, 2]], r"need \(N, 3\), not \(1, 2\)$"),
        ([1, 2, 3], "single row in a list"),
        (1, r"not \(\)"),
    ]:
        with pytest.raises(td.InvalidArgumentError, match=words):
            stored.append("x", rows)
    with pytest.raises(td.InvalidArgumentError, match="it has no rows"):
        stored.append("scalar", [1])
    with pytest.raises(KeyError, match="no stored tensor 'absent'; store its first rows"):
        stored.append("absent", [1])
    second = stored.append("x", [[1, 2, 3]], if_match=first.etag)
    with pytest.raises(td.PreconditionError):
        stored.append("x", [[1, 2, 3]], if_match=first.etag)
    assert stored.info("x") == second


def test_the_quota_counts_appended_rows(served, stored):
    rows, stored["x"] = np.zeros(3 * MiB, np.uint8), np.zeros(0, np.uint8)
    for _ in range(10):
        stored.append("x", rows)
    assert served.anyone.get("/v1/tensors").json()["bytes"] // MiB == 30
    with pytest.raises(td.QuotaError):
        stored.append("x", rows)
    assert stored.append("x", rows[:9]).shape == (30 * MiB + 9,)


def test_an_append_whose_reply_is_lost_takes_effect_once(served, stored):
    stored["x"] = [0]
    with lossy_proxy(served.url) as proxy, td.connect(proxy.url) as service:
        proxy.lose(2)
        info = service.tensors.append("x", [1, 2], if_match=stored.info("x").etag)
        assert (info, stored.read("x").tolist(), proxy.cuts) == (stored.info("x"), [0, 1, 2], [])


def test_concurrent_appends_lose_nothing_and_readers_see_whole_versions(served, stored):
    stored["x"], caller, is_done = np.zeros((0, 500), np.int64), served.anyone, threading.Event()

    def read():
        seen = np.zeros((0, 500))
        while not is_done.is_set():
            earlier, seen = seen, caller.load("x")
            assert len(seen) % 30 == 0
            np.testing.assert_array_equal(seen[: len(earlier)], earlier)

    with ThreadPoolExecutor(5) as threads:
        reader = threads.submit(read)
        try:
            replies = list(threads.map(lambda n: post(caller, "x", np.full((30, 500), n)), range(40)))
        finally:
            is_done.set()
        reader.result()
    appends = caller.load("x").reshape(40, -1)
    for n, reply in enumerate(replies):  # each reply says where its rows went
        assert (appends[reply.json()["shape"][0] // 30 - 1] == n).all()


def test_an_append_that_races_with_an_overwrite_goes_before_or_after_it(served, stored):
    caller, stored["x"] = served.anyone, [0]
    with ThreadPoolExecutor(2) as threads:
        for n in range(1, 15):
            append = threads.submit(post, caller, "x", np.full(100_000, -n))
            threads.submit(caller.save, "x", np.array([n])).result()
            found = (append.result().raise_for_status(), caller.load("x"))[1]
            assert (found[0], len(found) in (1, 100_001), (found[1:] == -n).all()) == (n, True, True)


def test_an_append_moves_only_its_own_rows_even_if_the_tensor_is_loaded(tmp_path):
    with td.embedded(data_dir=tmp_path) as service:
        service.tensors["x"] = np.ones((MiB, 2))
        service.tensors.append("x", np.ones((1, 2)))
        before = service.tensors["x"]
        assert before.sum().item() == 2 * MiB + 2
        with bytes_moved() as moved:
            service.tensors.append("x", np.ones((3, 2)))
            service.tensors.append("x", [[1, None]])
        assert moved.read + moved.written < MiB
        assert (before.sum().item(), service.tensors["x"].sum().item()) == (2 * MiB + 2, 2 * MiB + 9)


def test_appended_rows_are_synced_before_they_are_recorded(tmp_path, monkeypatch):
    synced, sync = [], os.fsync

    def noting(descriptor):
        sync(descriptor)
        with closing(sqlite3.connect(tmp_path / "index.sqlite")) as index:
            file = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
            synced.append((file.suffix or file.name, *index.execute("SELECT shape FROM tensors").fetchone()))

    with td.embedded(data_dir=tmp_path) as service:
        service.tensors["x"] = [1]
        monkeypatch.setattr(os, "fsync", noting)
        service.tensors.append("x", [None])
    assert synced == [(".rows", "[1]"), (".mask", "[1]"), ("tensors", "[1]")]


def test_damage_to_appended_rows_is_reported(tmp_path):
    harms = {
        "flipped": lambda file: file.write_bytes(b"\1" + file.read_bytes()[1:]),
        "short": lambda file: os.truncate(file, 100),
        "gone": Path.unlink,
    }
    with td.embedded(data_dir=tmp_path) as service:
        for name, harm in harms.items():
            service.tensors[name] = [0]
            file = service.tensors.append(name, np.arange(50_000)).etag[1:33]
            harm(tmp_path / "tensors" / f"{file}.rows")
            with pytest.raises(td.DamagedError, match=name):
                service.tensors.read(name)
        for name in ("short", "gone"):
            with pytest.raises(td.DamagedError, match=name):
                service.tensors.append(name, [1])


@pytest.mark.full
def test_an_append_that_fails_halfway_leaves_nothing(tmp_path):
    with shared(tmp_path, command=("prlimit", f"--fsize={MiB}", *TENSORD, "serve")) as served:
        caller = served.anyone
        caller.save("x", np.ones(1))
        post(caller, "x", np.ones(2))
        zeros = caller.run({"op": "zeros", "args": {"shape": MiB}, "out": ["z"]}, keep=["z"]).json()["kept"]["z"]
        assert refusal(caller.post(path("x"), json={"ref": zeros["ref"]})) == (507, "storage_failed")
        assert [file.stat().st_size for file in served.data.glob("tensors/*.rows")] == [16]
        post(caller, "x", np.ones(1))
        assert caller.load("x").tolist() == [1] * 4


@pytest.mark.full
@pytest.mark.parametrize("victim", ["service", "worker"])
def test_kill_9_during_appends_loses_no_answered_append_and_a_retry_adds_its_rows_once(tmp_path, victim):
    """Append number `n` of a name has the value `n`. After a crash, the last one is repeated with the same key."""
    sizes, chance, cut_short = {"small": 3, "large": 200_000, "masked": 40_000}, random.Random(0), 0
    answered = dict.fromkeys(sizes, 0)

    def rows(name, n):
        data = np.full(sizes[name], n, np.int32)
        return np.ma.array(data, mask=np.arange(len(data)) % 7 == n % 7) if name == "masked" and n else data

    def append_next(caller, name):
        data, mask = np.ma.getdata(x := rows(name, answered[name])), np.ma.getmaskarray(x)
        metadata = {"tensord": '{"masks":{"x":"mask"}}'}
        body = safetensors.numpy.save({"mask": mask, "x": data}, metadata)
        headers = {"content-type": "application/x-safetensors", "idempotency-key": f"{name} {answered[name]}"}
        caller.post(path(name), content=body, headers=headers).raise_for_status()
        answered[name] += 1

    def write(caller, name, is_killed):
        with suppress(httpx.HTTPError):
            while not is_killed.is_set():
                append_next(caller, name)

    def file_bytes():
        return sum(file.stat().st_size for file in (tmp_path / "data").glob("tensors/*.rows"))

    for attempt in range(4):
        with shared(tmp_path) as served, td.connect(served.url) as service, ThreadPoolExecutor(3) as threads:
            for name, size in sizes.items():
                if not attempt:
                    service.tensors[name] = np.zeros(0, np.int32)
                assert service.tensors.info(name).shape[0] / size in (answered[name], answered[name] + 1)
                append_next(served.anyone, name)
                expected = np.ma.concatenate([rows(name, n) for n in range(answered[name])])
                np.testing.assert_array_equal(np.ma.filled(service.tensors.read(name), -1), expected.filled(-1))
            data_bytes = [4 * size * answered[name] for name, size in sizes.items()]
            assert file_bytes() == sum(size + size // (256 << 10) * 4 for size in data_bytes)

            process, is_killed = served.process if victim == "service" else worker_of(served), threading.Event()
            writers = [threads.submit(write, served.anyone, name, is_killed) for name in sizes]
            time.sleep(chance.uniform(0.05, 0.2))
            wait_for(lambda before=file_bytes(): file_bytes() > before + 1000, interval=0)  # noqa: B008
            is_killed.set()
            process.kill()
            for writer in writers:
                writer.result()
            cut_short += file_bytes() > 1.0001 * sum(4 * size * answered[name] for name, size in sizes.items())
            for name in sizes if victim == "worker" else ():  # a new worker writes over what the old one left
                append_next(served.anyone, name)
    assert cut_short, "no crash came in the middle of an append"


def test_a_backup_keeps_column_names_and_refuses_rows_that_were_read_for_others(tmp_path):
    x, names = np.ones((1, 2)), ("é", "b" * 10_000)
    with closing(DataDirectory(tmp_path / "data", int)) as directory:
        directory.store().write("ann", [(Entry.new("ann", "x", x, names), x)], Condition(), None, lambda: None)
        assert not back_up(tmp_path / "data", tmp_path / "copy").damaged

    with closing(DataDirectory(tmp_path / "copy", int)) as directory:
        store = directory.store()

        def append(columns):
            return store.append("ann", "x", AppendedRows(x, False, columns), Condition(), lambda _: None, lambda: None)

        with pytest.raises(InvalidArgumentError, match="other columns"):
            append(names[::-1])
        assert store.used("ann") > 10_000
        _, new = append(names)
        assert (new.shape, new.columns) == ((2, 2), names)


@pytest.mark.parametrize("to_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frames_columns_are_matched_by_name(service, to_frame):
    service.tensors["framed"] = to_frame({"a": [1.0], "b": [2.0]})
    service.tensors.append("framed", to_frame({"b": [4.0, None], "a": [3.0, 5.0]}))
    with pytest.raises(td.InvalidArgumentError, match="the column 'b' is only in the stored tensor"):
        service.tensors.append("framed", to_frame({"a": [0.0], "c": [0.0]}))
    service.tensors.append("framed", np.array([[7.0, 8.0]]))
    assert service.tensors.read("framed").tolist() == [[1, 2], [3, 4], [5, None], [7, 8]]
    del service.tensors["framed"]


@pytest.mark.parametrize("columns", ["ab", ["a"], ["a", "a"], ["a", 1], None])
def test_column_names_that_do_not_fit_the_tensor_are_refused(http, columns):
    body = b"".join(encode({"x": np.ones((1, 2))}, {"columns": columns}).chunks)
    reply = http.put("/v1/tensors/misnamed", content=body, headers={"content-type": SAFETENSORS})
    assert (reply.status_code, "a distinct name for each column" in reply.text) == (422, True)
