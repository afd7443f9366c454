"""`Service`: single calls, their arguments and errors, and sharing a connection."""

import asyncio
import pickle
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensord as td
from tests.support.arrays import assert_right, from_torch

BASE = np.random.default_rng(0).standard_normal((700, 900), np.float32)
READ_ONLY = np.broadcast_to(BASE[0], (3, 900))


@pytest.mark.parametrize(
    "x",
    [BASE, np.asfortranarray(BASE), BASE[::-1, ::-3], BASE.astype(">f8"), READ_ONLY, BASE[:0], np.array(2.5, ">f4")],
    ids=["plain", "Fortran", "negative strides", "big-endian", "broadcast", "empty", "0-d"],
)
def test_any_numpy_array_goes_in_and_writable_ones_come_out(service, x):
    results = service.call("cummin", x=x, dim=-1)
    assert_right("cummin", (results.values, results.indices), x.astype(x.dtype.newbyteorder("=")), dim=-1)
    assert results.values.flags.writeable
    assert results.indices.flags.writeable


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool])
def test_a_dlpack_array_goes_in(service, dtype):
    x = torch.from_numpy(BASE * 9).to(dtype)[3:, ::2].T
    assert_right("cummax", service.call("cummax", x=x, axis=0), from_torch(x), dim=0)


def test_a_lazily_negated_torch_tensor_keeps_its_sign(service):
    assert service.call("cumsum", x=torch.tensor([1 + 2j, 1 + 3j]).conj().imag, dim=0).tolist() == [-2, -5]
    assert service.call("cumsum", x=torch.tensor([1 + 2j]).conj(), dim=0).tolist() == [1 - 2j]


def test_a_list_keeps_its_large_numbers(service):
    assert service.call("cummin", x=[np.uint64(2**60 + 1), 2**60 + 3], dim=0).values.tolist() == [2**60 + 1] * 2
    assert service.call("cummax", x=[0.5, 10**20], dim=0).values.tolist() == [0.5, 1e20]


@pytest.mark.parametrize(
    ("x", "expected"),
    [([[1, 2]], [[1, 3]]), ((0.5, 1), [0.5, 1.5]), (3, 3), ([1j, 1], [1j, 1 + 1j]), ([2**63, 1], [2**63, 2**63 + 1])],
)
def test_lists_and_numbers_go_in(service, x, expected):
    assert service.call("cumsum", x=x, dim=np.int64(-1)).tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("float32")])
def test_a_dtype_is_a_name_or_numpys(service, dtype):
    assert service.call("cumsum", x=[1], dim=0, dtype=dtype).dtype == np.float32


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [[1], [2, 3]]}, ValueError, "cummin: x: the data is ragged"),
        ({"x": [2**63, -1]}, td.InvalidArgumentError, "does not fit int64"),
        ({"x": [2**70]}, td.InvalidArgumentError, "does not fit int64"),
        ({"x": np.array([{}])}, TypeError, "dtype 'object' is not a tensor"),
        ({"x": [10**5000]}, td.InvalidArgumentError, "thousands of digits"),
        ({"x": [1], "dim": 10**5000}, td.InvalidArgumentError, "thousands of digits"),
        ({"x": [torch.ones(1, requires_grad=True)]}, td.InvalidArgumentError, "detach"),
        ({"input": np.ones(1)}, td.InvalidArgumentError, "no argument 'input'"),
        ({"x": "text"}, td.DTypeError, "is not a tensor"),
        ({"x": torch.ones(1, requires_grad=True)}, td.InvalidArgumentError, "detach"),
        ({"x": torch.ones(1, device="meta")}, td.InvalidArgumentError, "DLPack"),
        ({"x": [1], "dim": 4}, IndexError, "out of range"),
        ({"x": [1], "dim": {1}}, td.InvalidArgumentError, "dim: a set cannot be sent"),
        ({"x": [1], "dtype": torch.int8}, td.DTypeError, "not a dtype"),
        ({"x": [1], "reversed": True}, td.InvalidArgumentError, "no argument 'reversed'"),
        ({"x": [1], "device": "a&b"}, td.DeviceError, "no device 'a&b'"),
    ],
)
def test_a_mistake_raises_a_typed_error(service, arguments, error, message):
    with pytest.raises(error, match=message) as raised:
        service.call("cummin", **{"dim": 0, **arguments})
    assert isinstance(raised.value, td.TensordError)


@pytest.mark.parametrize("op", ["nothing", "../devices", "..", "", "a b?c#d\r\n"])
def test_an_unknown_op_is_not_found_whatever_its_name(service, op):
    with pytest.raises(td.NotFoundError) as raised:
        service.call(op, x=np.zeros(1))
    assert (raised.value.code, raised.value.status) == ("not_found", 404)


def test_a_result_is_not_overwritten_by_later_calls(service):
    kept = service.call("cumsum", x=np.ones(500_000), dim=0)[-5:]
    for _ in range(3):
        service.call("cumsum", x=np.zeros(500_000), dim=0)
    assert kept[-1] == 500_000


def test_results_and_errors_can_cross_to_another_process(service):
    assert pickle.loads(pickle.dumps(service.call("cummin", x=[2, 1], dim=0))).indices.tolist() == [0, 1]  # noqa: S301
    assert str(pickle.loads(pickle.dumps(td.ConnectionFailedError("gone")))) == "gone"  # noqa: S301


def test_a_request_gives_reports_timings_and_progress(service):
    steps = []
    reply = service.request("cumsum", {"x": BASE, "dim": 0}, modes=["trace"], progress=lambda *step: steps.append(step))
    assert [entry["op"] for entry in reply.reports["trace"]] == ["cumsum"]
    assert reply.timings["compute"] > 0
    ends = {direction: (done, total) for direction, done, total in steps}
    assert list(ends) == ["upload", "download"]
    assert all(BASE.nbytes < done == total for done, total in ends.values())


def test_threads_share_a_connection(service):
    def total(size):
        return service.call("cumsum", x=np.ones(size, np.int64), dim=0)[-1]

    sizes = [1 + number**3 % 90_000 for number in range(200)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(total, sizes)) == sizes


def test_tasks_share_an_async_connection_and_a_cancelled_call_harms_no_other(url):
    async def main():
        async with td.connect_async(url) as service:
            doomed = asyncio.create_task(service.call("cumsum", x=np.ones(1 << 23), dim=0))
            await asyncio.sleep(0.005)
            doomed.cancel()
            with pytest.raises(td.OutOfRangeError):
                await service.call("cumsum", x=[1], dim=5)
            return await asyncio.gather(*[service.call("cummin", x=BASE[:rows], dim=0) for rows in range(0, 700, 50)])

    for rows, results in zip(range(0, 700, 50), asyncio.run(main()), strict=True):
        assert_right("cummin", results, BASE[:rows], dim=0)


def test_the_environment_gives_the_defaults(url, monkeypatch):
    monkeypatch.setenv("TENSORD_URL", url)
    monkeypatch.setenv("TENSORD_DEVICE", "tpu")
    with td.connect() as service:
        assert service.call("cumsum", x=[1], dim=0, device="cpu").tolist() == [1]
        with pytest.raises(td.DeviceError, match="'tpu'"):
            service.call("cumsum", x=[1], dim=0)


def test_an_embedded_service_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    threads = set(threading.enumerate())
    with td.embedded() as service:
        assert_right("cummin", service.call("cummin", x=BASE, dim=0), BASE, dim=0)
        assert len(list(tmp_path.iterdir())) == 1
    assert (list(tmp_path.iterdir()), set(threading.enumerate()) - threads) == ([], set())
    with pytest.raises(td.ConnectionFailedError, match="closed"):
        service.call("cummin", x=[1], dim=0)


def test_an_embedded_service_works_inside_an_event_loop_as_in_a_notebook(tmp_path):
    async def cell():
        with td.embedded(data_dir=tmp_path / "kept") as service:
            return service.call("cumsum", x=[1, 2], dim=0).tolist()

    assert asyncio.run(cell()) == [1, 3]
    assert (tmp_path / "kept").is_dir()


def test_a_forked_child_does_not_share_its_parents_socket(url):
    code = f"""
import os, tensord as td
service = td.connect({url!r}, timeout=30)
service.call("cumsum", x=[1], dim=0)
child = os.fork()
mark = 1 if child else 2
assert all(service.call("cumsum", x=[mark], dim=0)[0] == mark for _ in range(300))
raise SystemExit(child and os.waitpid(child, 0)[1] != 0)
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
