"""`service.tensors`, against a real service."""

import tracemalloc
from datetime import UTC, datetime, timedelta

import httpx
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import tensord as td
from tensord._http import resources
from tests.support.services import running_service
from tests.support.stored import assert_same

GRID = np.arange(120, dtype=np.float32).reshape(4, 5, 6)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("stored"), "--max-body-size=1000000") as service:
        yield service
    assert "Traceback" not in service.log.read_text()


@pytest.fixture
def stored(served):
    with td.connect(served.url) as service:
        service.tensors.clear()
        yield service.tensors


@pytest.mark.parametrize(
    "x",
    [
        GRID,
        GRID.astype(">f8").T,
        GRID.astype(ml_dtypes.bfloat16),
        GRID * np.complex128(1 + 2j),
        GRID[:, :0],
        np.array(7, np.uint8),
        np.ma.masked_greater(GRID, 100),
    ],
    ids=["plain", "big-endian", "bfloat16", "complex128", "empty", "0-d", "masked"],
)
def test_an_array_comes_back_by_every_way_in_and_out(stored, x):
    stored["put"], stored["tensor"] = x, td.asarray(x)
    stored.update(updated=x)
    for info in stored.list():
        assert_same(stored.read(info.name), x)
        assert_same(stored[info.name].numpy(), x)
        assert (info.shape, info.dtype.name, info.masked) == (x.shape, x.dtype.name, np.ma.isMaskedArray(x))
    assert (list(stored), x.flags.writeable) == (["put", "tensor", "updated"], True)


def test_what_the_sdk_stores_is_there_for_rest(stored, served):
    info = stored.put("a/b", torch.arange(3))
    reply = httpx.get(f"{served.url}/v1/tensors/a/b", headers={"accept": "application/x-safetensors"})
    assert [array.tolist() for array in safetensors.numpy.load(reply.content).values()] == [[0, 1, 2]]
    assert (info.name, info.nbytes) == ("a/b", 24)
    assert httpx.get(reply.url, headers={"if-none-match": info.etag}).status_code == 304
    assert abs(info.modified - datetime.now(UTC)) < timedelta(hours=1)


def test_a_tensor_is_a_snapshot_that_stays_on_the_service(stored, programs):
    stored["w"] = np.arange(50_000.0)
    w = stored["w"]
    stored["w"] = w * 2
    assert [(program.fetch, program.uploaded) for program in programs] == [([], 0)]
    newer = stored["w"]
    newer[0] = -1
    assert stored.read("w", np.s_[:2]).tolist() == [0, 2]
    del stored["w"]
    assert (w[-2:].tolist(), newer[:2].tolist(), float(w.sum())) == ([49_998, 49_999], [-1, 2], 49_999 * 25_000)


def test_any_text_is_a_name(stored):
    names = [".", "..", "a/../b", "/", "//a/", "a\nb", "%2F", "?x=1#y", " ", "a+b&c", "é\0😀", "a~", "é" * 512]
    for number, name in enumerate(names):
        stored[name] = [number]
    assert list(stored) == sorted(names, key=str.encode)
    for number, name in enumerate(names):
        assert (stored.read(name).tolist(), stored.info(name).name) == ([number], name)
        assert stored.pop(name).tolist() == [number]
    assert (len(stored), bool(stored)) == (0, False)


@pytest.mark.parametrize("name", ["", "~ref", "é" * 513, "\ud800", 3, None])
def test_what_cannot_be_a_name_is_refused(stored, name):
    for use in (stored.__getitem__, stored.read, stored.delete, lambda name: stored.update({"a": 1, name: 2})):
        with pytest.raises(td.InvalidArgumentError, match="cannot name a stored tensor"):
            use(name)
    assert (name in stored, len(stored)) == (False, 0)


def test_a_missing_name_is_a_key_error(stored):
    stored["absent/not"] = [1]
    for use in (stored.__getitem__, stored.__delitem__, stored.read, stored.info):
        with pytest.raises(KeyError, match=r"^there is no stored tensor 'absent'$") as raised:
            use("absent")
        assert isinstance(raised.value, td.NotFoundError)
    assert ("absent" in stored, stored.get("absent")) == (False, None)


def test_a_listing_goes_through_its_pages(stored, monkeypatch):
    monkeypatch.setattr(resources, "PAGE", 7)
    names = [f"{group}/{number:02}" for group in ("a", "a%", "b") for number in range(14)]
    stored.update(dict.fromkeys(names, 1.5))
    assert (list(stored), len(stored)) == (sorted(names), 42)
    assert [info.name for info in stored.list("a%")] == names[14:28]


@pytest.mark.parametrize(
    "index", [0, np.int64(-1), (), np.s_[-2:, 3], np.s_[::-2, ..., None, 1:4:2], np.s_[1, 2, 3], np.s_[9:], (None,)]
)
def test_a_part_is_read_as_numpy_would_index_it(stored, index):
    stored["grid"] = GRID
    assert_same(stored.read("grid", index), np.asarray(GRID[index]))


@pytest.mark.parametrize("index", [[0, 1], np.arange(2), True, 1.5, "0", np.s_[0.5:], 4, np.s_[::0]])
def test_an_index_that_is_not_basic_or_does_not_fit_is_refused(stored, index):
    stored["grid"] = GRID
    with pytest.raises(td.InvalidArgumentError):
        stored.read("grid", index)


@pytest.mark.parametrize(
    "given",
    [list, td.asarray, lambda x: td.asarray(x * 2), lambda x: td.asarray(x * 2, device="xla") + 0],
    ids=["list", "one element", "tensor", "xla"],
)
def test_a_condition_guards_against_another_writer(stored, given):
    old = stored.put("w", given([1]), overwrite=False)
    new = stored.put("w", given([2]), if_match=old.etag)
    for stale in (
        lambda: stored.put("w", given([3]), if_match=old.etag),
        lambda: stored.put("w", given([3]), overwrite=False),
        lambda: stored.read("w", if_match=old.etag),
        lambda: stored.delete("w", if_match=old.etag),
    ):
        with pytest.raises(td.PreconditionError):
            stale()
    assert stored.read("w", if_match=new.etag)[-1] == 2
    stored.delete("w", if_match=new.etag)
    with pytest.raises(td.InvalidArgumentError, match="if_match"):
        stored.put("w", [1], if_match="a\r\nb: c")


def test_an_update_stores_all_or_none(stored):
    x = td.arange(4)
    stored.update({"one": x, "same": x, "view": x[::-2], "sum": x.sum(), "list": [0.5]})
    expected = {"one": [0, 1, 2, 3], "same": [0, 1, 2, 3], "view": [3, 1], "sum": 6, "list": [0.5]}
    with pytest.raises(td.LinAlgError, match=r"test_named_tensors\.py"):
        stored.update({"one": x + 1, "new": [1], "bad": td.linalg.inv(td.zeros((2, 2)))})
    assert {name: tensor.tolist() for name, tensor in stored.items()} == expected


def test_a_tensor_of_another_connection_or_without_data_is_refused(stored, served):
    with pytest.raises(td.InvalidArgumentError, match="placeholder"):
        stored["x"] = td.placeholder(td.float32, (2,))
    with td.connect(served.url), pytest.raises(td.DeviceError, match="different connections"):
        stored["x"] = td.ones(2)


@pytest.mark.parametrize("arrange", [np.asarray, np.transpose, lambda x: np.ma.masked_less(x, 0.5)])
def test_an_array_past_the_body_limit_goes_up_in_pieces_without_a_copy(stored, arrange):
    x = arrange(np.random.default_rng(0).random((3, 1000, 1001)))
    tracemalloc.start()
    try:
        stored["large"] = x
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    found = stored.read("large")
    np.testing.assert_array_equal(np.ma.filled(found, -1), np.ma.filled(x, -1))
    assert peak < x.nbytes / 4
    with pytest.raises(td.PreconditionError):
        stored.put("large", x, overwrite=False)
    assert stored.put("large", x[1:], if_match=stored.info("large").etag).shape == x[1:].shape


def test_an_update_past_the_body_limit_is_split(stored):
    arrays = {f"layer{number}": np.full(size, number) for number, size in enumerate([300_000, *[50_000] * 5, 1])}
    stored.update(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(stored.read(name), array)
