"""JSON text and the tensor in it, against Python's `json`, NumPy's reading of nested lists, and a round trip."""

import json

import numpy as np

from tensord.spec import dtypes, limits, missing
from tensord.spec.errors import MalformedDataError, TooLargeError
from tensord.spec.wire import json_decoder, json_encoder, json_text
from tests.fuzz.mutations import json_mutator

SEEDS = [
    b"7",
    rb'{"data": [[1]], "dtype": "\u0069nt8"}',
    b"[[1, 2.5], [-0, 4e-3]]",
    b"[true, null, false]",
    b'["NaN", Infinity, "-Infinity", -0.0]',
    b'{"dtype": "int8", "shape": [2, 2], "data": [1, 2, 3, -128], "mask": [[true, false], [false, false]]}',
    b'{"dtype": "uint64", "data": [18446744073709551615, 2.0, null]}',
    b'{"dtype": "complex64", "shape": [2], "data": [[1, "NaN"], null]}',
    b'{"dtype": "complex128", "data": [1, 2], "mask": true}',
    b'{"dtype": "bfloat16", "shape": [2, 0, 3], "data": [[], []]}',
    b'{"dtype": "float16", "shape": [], "data": 65504}',
    b'{"dtype": "bool", "data": [0, 1, true]}',
]
WORDS = [*dtypes.BY_NAME, "dtype", "shape", "data", "mask", "null", "true", "NaN", "-Infinity", "-0", "e999", "\ufeff"]
WORDS += ["[[[[[[[[", "]]]]]]]]", '\\"', "\\\\", '"["', "\\ud800", "9007199254740993"]
mutate = json_mutator(SEEDS, WORDS)


def check(data):
    try:
        theirs = [json.loads(data.decode("utf-8-sig"), parse_constant=str)]
    except (ValueError, RecursionError):
        theirs = []
    try:
        value = json_text.parse(memoryview(data))
    except MalformedDataError as error:
        is_our_rule = "twice" in error.detail
        assert not theirs or is_our_rule, "Python reads it"
        raise
    assert [value] == theirs
    _check_the_depth_limit(data, _depth(value))

    array = json_decoder.read_tensor(value)
    _compare(array, value if isinstance(value, dict) else {"data": value})
    if json_encoder.item_count(array.shape) < 10_000:
        reply = json.loads(b"".join(json_encoder.reply_chunks({"x": array}, {})))
        again = json_decoder.read_tensor(reply["outputs"]["x"])
        assert (again.dtype, again.shape) == (array.dtype, array.shape)
        assert repr([part.tolist() for part in _parts(again)]) == repr([part.tolist() for part in _parts(array)])


def _depth(value):
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth, level = depth + 1, [child for item in level for child in (item if type(item) is list else item.values())]
    return depth


def _check_the_depth_limit(data, depth):
    """It counts brackets without parsing, and must still be exact."""
    for most in range(max(depth - 1, 1), depth + 1):
        token = limits.current.set(limits.Limits(json_depth=most))
        try:
            json_text.parse(data)
        except TooLargeError:
            assert most < depth
        else:
            assert most == depth
        finally:
            limits.current.reset(token)


def _parts(array):
    return [part for part in missing.split(array) if part is not None]


def _leaves(data):
    return [leaf for item in data for leaf in _leaves(item)] if isinstance(data, list) else [data]


def _compare(array, given):
    assert given.get("dtype") in (None, array.dtype.name)
    assert given.get("shape") in (None, list(array.shape))
    leaves, (values, mask) = _leaves(given["data"]), missing.split(array)
    assert (mask is not None) == (None in leaves or given.get("mask") is not None)
    if None in leaves and values.dtype in dtypes.COMPLEXES:
        return
    flat = values.reshape(-1).view(dtypes.real_of(values.dtype))
    for position, (leaf, element) in enumerate(zip(leaves, flat, strict=True)):
        if leaf is None:
            assert mask.reshape(-1)[position]
        elif dtypes.is_inexact(flat.dtype):
            assert repr(float(element)) == repr(float(np.float64(float(leaf)).astype(flat.dtype)))
            assert np.isfinite(element) != isinstance(leaf, str)
        else:
            assert element.item() == leaf
