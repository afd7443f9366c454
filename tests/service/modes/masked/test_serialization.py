"""Masks in JSON, in safetensors, in `numpy.ma` arrays and in kept tensors."""

import json

import numpy as np
import pytest
import safetensors.numpy

import tensord as td
from tests.support.arrays import ALL
from tests.support.devices import on_devices

SAFETENSORS = {"content-type": "application/x-safetensors", "accept": "application/x-safetensors"}


def visible(tensor):
    return tensor["dtype"], np.ma.array(tensor["data"], tensor["dtype"], mask=tensor["mask"]).tolist()


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([1, None, 3], ("int64", [1, None, 3])),
        ([[True, None]], ("bool", [[True, None]])),
        ([None, None], ("float64", [None, None])),
        ({"dtype": "uint8", "data": None}, ("uint8", None)),
        ({"data": [1.5, 2], "mask": [False, False]}, ("float64", [1.5, 2])),
        ({"data": [1, None, 3], "mask": [True, False, False]}, ("int64", [None, None, 3])),
        ({"shape": [2, 1], "data": [1, 2], "mask": [0, 1]}, ("int64", [[1], [None]])),
    ],
)
def test_a_null_or_a_mask_in_json_is_a_missing_value(http, x, expected):
    assert visible(http.post("/v1/ops/stop_gradient", json={"x": x}).json()["outputs"]["out"]) == expected


@pytest.mark.parametrize(
    ("data", "mask"),
    [([[1, 2], None], [False, True]), ([[1, None], [3, 4]], [True, False]), ([None, None], [True, True])],
)
def test_a_null_stands_for_a_complex_number_or_for_one_of_its_parts(http, data, mask):
    reply = http.post("/v1/ops/mask_of", json={"x": {"dtype": "complex64", "shape": [2], "data": data}})
    assert reply.json()["outputs"]["out"]["data"] == mask


def saved(masks, **tensors):
    return safetensors.numpy.save({"x": np.array([1, 9, 2]), **tensors}, {"tensord": json.dumps({"masks": masks})})


def test_a_mask_in_safetensors_is_a_second_tensor_that_the_metadata_names(http, tmp_path):
    reply = http.post("/v1/ops/cumsum?dim=0", content=saved({"x": "m"}, m=np.arange(3) == 1), headers=SAFETENSORS)
    (tmp_path / "reply").write_bytes(reply.content)
    with safetensors.safe_open(tmp_path / "reply", "numpy") as file:
        mask = file.get_tensor(json.loads(file.metadata()["tensord"])["masks"]["out"])
        assert np.ma.array(file.get_tensor("out"), mask=mask).tolist() == [1, None, 3]


@pytest.mark.parametrize(
    ("masks", "mask", "message"),
    [
        *[(masks, [True] * 3, "masks must map") for masks in (["m"], None, {"x": "n"}, {"y": "m"}, {"x": ["m"]})],
        *[({"x": "m"}, mask, "mask of 'x' must be a BOOL tensor of its shape") for mask in ([1, 0, 1], [True])],
        ({"m": "m"}, [True] * 3, "with no mask itself"),
    ],
)
def test_a_bad_mask_in_safetensors_is_refused(http, masks, mask, message):
    reply = http.post("/v1/ops/cumsum?dim=0", content=saved(masks, m=np.array(mask)), headers=SAFETENSORS)
    assert reply.status_code == 400
    assert message in reply.json()["detail"]


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_a_numpy_masked_array_comes_back_as_it_went(service, dtype):
    grid = np.arange(12).reshape(3, 4)
    x = np.ma.array(grid.astype(dtype), mask=grid % 5 == 1, fill_value=dtype.type(0))
    for given in (x, x.T[::-1], x[0, 1, ...], x[:0], np.ma.array(x.data)):
        for got in (service.call("stop_gradient", x=given), td.stop_gradient(td.asarray(given)).numpy()):
            assert (type(got), got.shape, got.dtype) == (np.ma.MaskedArray, given.shape, given.dtype)
            assert got.tolist() == given.tolist()


@on_devices("cpu", "xla", "cluster")
def test_a_kept_tensor_keeps_its_missing_values(device_http):
    step = {"op": "cumsum", "args": {"x": "x", "dim": 0}, "out": ["y"]}
    inputs = {"x": {"data": [1.0, None, 2.0], "requires_grad": True}}
    kept = device_http.post("/v1/run", json={"inputs": inputs, "steps": [step], "keep": ["x", "y"]}).json()["kept"]
    assert [entry["masked"] for entry in kept.values()] == [True, True]
    refs = [entry["ref"] for entry in kept.values()]
    reply = device_http.post("/v1/ops/add", json={"x1": {"ref": refs[0]}, "x2": {"ref": refs[1]}})
    assert visible(reply.json()["outputs"]["out"]) == ("float64", [2, None, 5])
    device_http.post("/v1/run", json={"release": refs}).raise_for_status()
