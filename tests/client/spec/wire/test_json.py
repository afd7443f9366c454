"""Tensors in JSON."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord as td
from tensord.spec.wire import json_encoder, json_text
from tensord.spec.wire.json_decoder import read_tensor
from tests.support.arrays import ALL


def read(text):
    return read_tensor(json_text.parse(text.encode()))


def write(array):
    return b"".join(json_encoder.reply_chunks({"out": array}, {}))


def refuse_constant(token):
    raise AssertionError(f"{token} is not JSON")


@given(
    st.sampled_from(ALL), st.lists(st.integers(0, 4), max_size=4), st.integers(0, 2**32), st.sampled_from([1, 5, 999])
)
def test_any_tensor_survives_as_strict_json(dtype, shape, seed, block):
    raw = np.random.default_rng(seed).choice([0, 0x80, 0x7F, 0xF0, 0xFF, 0x3C, 1], math.prod(shape) * dtype.itemsize)
    x = (raw % 2 if dtype == np.bool_ else raw).astype(np.uint8).view(dtype).reshape(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_encoder, "_BLOCK_ITEMS", block)
        sent = json.loads(write(x), parse_constant=refuse_constant)["outputs"]["out"]
    assert (sent["dtype"], sent["shape"]) == (dtype.name, shape)
    back = read(json.dumps(sent))
    assert (back.dtype, back.shape, repr(back.tolist())) == (x.dtype, x.shape, repr(x.tolist()))


def test_the_written_form():
    x = np.array([[1 + 2j, complex(math.nan, -math.inf)]], np.complex64)
    expected = {"dtype": "complex64", "shape": [1, 2], "data": [[[1.0, 2.0], ["NaN", "-Infinity"]]]}
    assert json.loads(write(x)) == {"outputs": {"out": expected}}


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("[[1, 2], [3, 4]]", "int64", [[1, 2], [3, 4]]),
        ("\N{BYTE ORDER MARK}[1, 2.5]", "float64", [1.0, 2.5]),
        ("[true, false]", "bool", [True, False]),
        ("7", "int64", 7),
        ("[]", "float64", []),
        ('[NaN, -Infinity, "Infinity", 1]', "float64", [math.nan, -math.inf, math.inf, 1.0]),
        ("[-0, 1]", "int64", [0, 1]),
        ("[-0, -0.0, 1e-0]", "float64", [-0.0, -0.0, 1.0]),
        ('{"dtype": "uint64", "data": [18446744073709551615, 2.0]}', "uint64", [2**64 - 1, 2]),
        ('{"dtype": "bool", "data": [0, 1]}', "bool", [False, True]),
        ('{"dtype": "int8", "shape": [2, 1], "data": [1, 2]}', "int8", [[1], [2]]),
        ('{"shape": [], "data": [5]}', "int64", 5),
        ('{"shape": [2, 0, 3], "data": [[], []]}', "float64", [[], []]),
        ('{"dtype": "complex128", "shape": [1, 2], "data": [[1, 2], [3, 4]]}', "complex128", [[1 + 2j, 3 + 4j]]),
    ],
)
def test_each_way_to_write_a_tensor(text, dtype, expected):
    array = read(text)
    assert (array.dtype.name, repr(array.tolist())) == (dtype, repr(expected))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[1], 2]", "ragged"),
        ("[[1], []]", "ragged"),
        ("[[1], null]", "ragged"),
        ('[null, "2"]', "element 1, '2', is not a number"),
        ('[1, "2"]', "element 1, '2', is not a number"),
        ("[1, true]", "element 1, True, is not a number"),
        ("[{}]", "is not a number"),
        ("[9223372036854775808]", "does not fit int64"),
        ("[1e999]", "does not fit float64"),
        (f"[0.5, {10**400}]", "element 1.*does not fit float64"),
        (f"[{'9' * 5000}]", "thousands of digits"),
        ('{"dtype": "float16", "data": [70000]}', "70000, does not fit float16"),
        ('{"dtype": "uint8", "data": [-1]}', "holds the integers 0 to 255"),
        ('{"dtype": "int32", "data": [1.5]}', "1.5, does not fit int32"),
        ('{"dtype": "int32", "data": [NaN]}', "does not fit int32"),
        ('{"dtype": "int64", "data": [9007199254740993.0]}', "may have been rounded"),
        ('{"dtype": "bool", "data": [2]}', "does not fit bool"),
        ('{"dtype": "complex64", "data": [1, 2, 3]}', "pair"),
        ('{"dtype": "object", "data": []}', "'object' is not a dtype"),
        ('{"shape": [3, 2], "data": [[1, 2, 3], [4, 5, 6]]}', "disagrees"),
        ('{"shape": [2], "data": []}', "disagrees"),
        ('{"shape": [1], "data": 5}', "disagrees"),
        ('{"shape": [-1], "data": [1]}', "not a list of sizes"),
        ('{"shape": [true], "data": [1]}', "not a list of sizes"),
        ('{"shape": [0, 4294967296, 4294967296], "data": []}', "too large"),
        ("[" * 65 + "]" * 65, "at most 64 dims"),
        ('{"data": [1], "masks": [true]}', "no 'masks'"),
        ('{"data": [1], "mask": [true, false]}', "mask: shape .1,. disagrees"),
        ('{"data": [1], "mask": [2]}', "mask: element 0, 2, does not fit bool"),
        ('{"data": [1], "mask": ["yes"]}', "mask: element 0, 'yes', is not a bool"),
        ('{"data": [1, 2], "mask": [true, null]}', "mask: it holds a null"),
        ('{"data": [1], "data": [2]}', "'data' is given twice"),
        ('{"dtype": "int8"}', "needs the field data"),
    ],
    ids=lambda text: text[:40],
)
def test_what_would_lose_a_value_is_refused(text, message):
    with pytest.raises(td.TensordError, match=message):
        read(text)


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["NaN", "x", *map(str, ALL)])
_VALUES = st.recursive(_SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=8)


@given(st.dictionaries(st.sampled_from(["dtype", "shape", "data"]), _VALUES))
def test_any_json_gives_a_tensor_or_a_callers_error(value):
    try:
        outcome = read(json.dumps(value))
    except td.TensordError as error:
        outcome = error
    assert isinstance(outcome, np.ndarray) or 400 <= outcome.status < 500
