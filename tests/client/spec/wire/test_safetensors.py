"""The safetensors format, against its library."""

import io
import json

import numpy as np
import pytest
import safetensors.torch as library

import tensord as td
from tensord.spec.wire import safetensors
from tests.support.arrays import ALL, from_torch, to_torch


def joined(body):
    data = b"".join(body.chunks)
    assert len(data) == body.size
    return data


def by_hand(header, data=b""):
    text = json.dumps(header).encode()
    return memoryview(len(text).to_bytes(8, "little") + text + data)


def described(tensors):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (2, 3, 5)])
def test_safetensors_agrees_with_the_library_both_ways(shape, tmp_path):
    rng = np.random.default_rng(0)
    tensors = {dtype.name: np.asarray(rng.integers(0, 99, shape)).astype(dtype).T for dtype in ALL[:-1]}
    (tmp_path / "t").write_bytes(joined(safetensors.encode(tensors, {"a": 1})))
    assert described({name: from_torch(t) for name, t in library.load_file(tmp_path / "t").items()}) == described(
        tensors
    )

    saved = library.save({name: to_torch(array) for name, array in tensors.items()}, {"tensord": '{"a": 1}', "b": ""})
    ours, rest = safetensors.decode(memoryview(saved))
    assert (described(ours), rest) == (described(tensors), {"a": 1})


def test_complex128_travels_as_pairs_of_float64():
    data = joined(safetensors.encode({"z": np.array([1 + 2j])}, {"dim": 0}))
    assert library.load(data)["z"].tolist() == [[1.0, 2.0]]
    tensors, rest = safetensors.decode(memoryview(data))
    assert (tensors["z"].tolist(), rest) == ([1 + 2j], {"dim": 0})


def test_neither_direction_copies_a_plain_array():
    x = np.arange(9.0)
    assert np.shares_memory(np.asarray(list(safetensors.encode({"x": x}, {}).chunks)[1]), x)
    body = np.frombuffer(joined(safetensors.encode({"odd": np.zeros(3, np.int8), "x": x}, {})), np.uint8).copy()
    assert np.shares_memory(safetensors.decode(body.data)[0]["x"], body)


def test_a_misaligned_tensor_and_loose_bools_are_made_sound():
    header = {
        "flags": {"dtype": "BOOL", "shape": [3], "data_offsets": [0, 3]},
        "x": {"dtype": "F64", "shape": [1], "data_offsets": [3, 11]},
    }
    for padding in range(8):
        tensors, _ = safetensors.decode(
            by_hand({**header, "__metadata__": {"p": " " * padding}}, b"\0\1\7" + np.float64(2).tobytes())
        )
        assert (tensors["x"].flags.aligned, tensors["x"].tolist(), tensors["flags"].tobytes()) == (
            True,
            [2.0],
            b"\0\1\1",
        )


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"x": entry(shape=[3])}, "tensor 'x': float32 of shape .* needs 12 bytes, but there are 8"),
        ({"x": entry([4], [0, 16])}, "describes 16 bytes of data, but 8 follow"),
        ({"x": entry([1], [0, 4])}, "describes 4 bytes of data, but 8 follow"),
        ({"x": entry(), "y": entry()}, "overlap"),
        ({"x": entry([1], [4, 8])}, "gaps"),
        ({"x": entry(offsets=[-8, 0])}, "data_offsets"),
        ({"x": entry(shape=[-1, -2])}, "not a list of sizes"),
        ({"x": entry(shape=[2**62, 2**62])}, "too large"),
        ({"x": entry(dtype="F8_E4M3")}, "not supported"),
        ({"x": 1}, "needs dtype"),
        ([], "JSON object"),
        ({"x": entry(), "__metadata__": {"tensord": 1}}, "strings"),
        ({"x": entry(), "__metadata__": {"tensord": '{"complex128": ["x"]}'}}, "F64 with a last dim of 2"),
        ({"x": entry(), "__metadata__": {"tensord": '{"complex128": ["y"]}'}}, "must list tensors"),
    ],
)
def test_a_lying_safetensors_header_is_refused(header, message):
    with pytest.raises(td.TensordError, match=message):
        safetensors.decode(by_hand(header, bytes(8)))


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()
