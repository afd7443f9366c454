"""What stays in chunks on the device cluster, what is gathered, and the limits of each."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes

import tensord as td
from tensord.spec.boxes import boxes
from tensord_service.backends.cluster.chunks import chunk_count, chunk_sizes, iter_chunks
from tests.support.callers import refusal, step
from tests.support.services import ROOT, wait_for

SHAPES = shapes.array_shapes(min_dims=1, max_dims=3, max_side=5)


def numbered(shape):
    return np.arange(np.prod(shape)).reshape(shape)


@given(shapes.array_shapes(min_dims=0, max_dims=4, max_side=7), st.integers(1, 60))
def test_chunks_are_the_same_runs_as_boxes(shape, limit):
    x = numbered(shape)
    found = [
        x[tuple(map(slice, chunk.starts, np.add(chunk.starts, chunk.shape)))]
        for chunk in iter_chunks(chunk_sizes(shape, limit))
    ]
    assert [chunk.ravel().tolist() for chunk in found] == [
        [*range(b.flat.start, b.flat.stop)] for b in boxes(shape, limit)
    ]
    assert chunk_count(shape, limit) == len(found)


def test_any_slice_reads_and_writes_as_in_numpy(service):
    @settings(max_examples=settings().max_examples // 5)
    @given(st.data(), SHAPES)
    def agrees(data, shape):
        x, key = numbered(shape), data.draw(shapes.basic_indices(shape, allow_newaxis=True))
        key = key if isinstance(key, tuple) else (key,)
        np.testing.assert_array_equal(service.call("getitem", x=x, key=key), x[key], strict=True)
        sizes = [data.draw(st.sampled_from([1, size])) for size in x[key].shape]
        value = -numbered(sizes[data.draw(st.integers(0, len(sizes))) :]).astype(np.int16)
        found = service.call("setitem", x=x, key=key, value=value)
        x[key] = value
        np.testing.assert_array_equal(found, x, strict=True)

    agrees()


def test_elementwise_ops_reductions_slices_and_scans_stay_in_chunks(service):
    data = np.random.default_rng(0).integers(0, 9, (4, 11))

    def work(xp, x):
        y = xp.concat([xp.where(x > 3, x, -x)[::-1, 1:], x.T.reshape(4, 11)], axis=1) + xp.arange(21)
        return xp.cumulative_sum(y, axis=1).max(axis=0), xp.argmin(y), xp.argmax(y, axis=1), y.mean()

    with td.mode("trace") as trace:
        found = [x.tolist() for x in work(td, td.asarray(data))]
    assert found == [x.tolist() for x in work(np, data)]
    assert {entry["path"] for entry in trace.report if "path" in entry} == {"sharded"}
    assert (trace.report[0]["dispatch"], trace.report[0]["chunks"]) == ("DispatchKeySet(Cluster)", 12)
    with td.mode("trace") as trace:
        assert td.sort(td.asarray(data)).tolist() == np.sort(data).tolist()
    assert trace.report[0]["path"] == "gathered"


def test_a_step_that_nothing_reads_still_fails_and_the_earliest_is_the_error(http):
    steps = [step("pow", "a", x1=[2] * 9, x2=[1] * 8 + [-1]), step("take", "b", x=[1], indices=[4])]
    for ordered, code in ((steps, "invalid_argument"), (steps[::-1], "out_of_range")):
        reply = http.post("/v1/run", json={"steps": ordered})
        assert (*refusal(reply), reply.json()["step"]) == (422, code, 0)


def test_too_many_chunks_are_refused_before_any_task_is_made(http):
    reply = http.post("/v1/run", json={"steps": [step("ones", "x", shape=10**7, dtype="bool")], "keep": ["x"]})
    assert refusal(reply) == (413, "too_large")
    assert "2000000 tasks" in reply.json()["detail"]


@pytest.mark.full
def test_the_manuals_example_gives_what_it_shows(url):
    [code] = re.findall(r"```py\n(.*?)```", (ROOT / "docs/guides/sharded-tensors.md").read_text(), re.DOTALL)
    shown = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "TENSORD_URL": url}, text=True)
    assert shown.split() == re.findall(r"# (\d+)", code) == [str(np.sin(np.arange(1000)).argmin())]


def test_a_long_chain_runs_in_several_graphs(service):
    x = td.arange(3)
    for _ in range(300):
        x = x + 1
    assert x.tolist() == [300, 301, 302]


def test_an_upload_is_on_the_api_servers_disk_for_as_long_as_it_is_kept(cluster, service):
    spool = cluster.folder / "data" / "spool"
    others = set(spool.glob("*"))  # of refs that other tests have kept
    td.sync(x := td.asarray(np.arange(9, dtype=np.int16)))
    [file] = set(spool.iterdir()) - others
    assert file.read_bytes() == np.arange(9, dtype=np.int16).tobytes()
    del x
    td.sync()
    wait_for(lambda: not file.exists())


@pytest.mark.parametrize("masked", [False, True])
def test_a_large_tensor_goes_up_and_comes_down_in_pieces_with_a_bar(service, programs, monkeypatch, capsys, masked):
    monkeypatch.setattr("tensord._lazy.chunks.CLUSTER_BYTES", 200)
    monkeypatch.setattr("tensord._display.progress._LONG_BYTES", 200)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    data = numbered((9, 8)).T.astype(">f8")
    data = np.ma.masked_greater(data, 60) if masked else data
    x = td.asarray(data)
    assert "upload" in capsys.readouterr().err
    assert sum(program.uploaded for program in programs) == data.nbytes
    assert max(program.uploaded for program in programs) <= 200

    programs.clear()
    found = (x + 1).numpy()
    assert found.tolist() == (data + 1).tolist()
    assert "download" in capsys.readouterr().err
    assert sum(bool(program.fetch) for program in programs) == 4
