"""safetensors, against the format's own library and a round trip.

An input that starts with a brace is a header, a zero byte and the data, so that a mutation keeps the length right.
"""

import contextlib
import json

import numpy as np
import safetensors as library

from tensord.spec import dtypes, missing
from tensord.spec.errors import MalformedDataError, TensordError
from tensord.spec.wire import safetensors
from tests.fuzz.mutations import json_mutator


def _encoded(tensors, rest):
    return b"".join(safetensors.encode(tensors, rest).chunks)


def _apart(body):
    end = 8 + int.from_bytes(body[:8], "little")
    return body[8:end].rstrip(), body[end:]


def framed(data):
    header, _, rest = data.partition(b"\0")
    return len(header).to_bytes(8, "little") + header + rest if data.startswith(b"{") else data


_FILES = [
    _encoded({}, {}),
    *[_encoded({"x": np.ones((2, 1), dtype)}, {"dim": 0}) for dtype in dtypes.BY_NAME.values()],
    _encoded({"a": np.arange(3, dtype="int8"), "b": np.ones(()), "empty": np.ones((0, 5), "float32")}, {}),
    _encoded({"x": np.ma.masked_array([1j, 2], [True, False]), "y": np.ma.masked_array(1, True)}, {}),
]
SEEDS = [_FILES[1], *[b"\0".join(_apart(file)) for file in _FILES]]
WORDS = ["__metadata__", "tensord", "complex128", "masks", "dtype", "shape", "data_offsets", "x", "x.mask", "y", "-0"]
WORDS += ["BOOL", "I8", "U16", "BF16", "F64", "C64", "F8_E4M3", "\\u0078", "\\ud800", "null", "true", "[]", "{}"]

_HEADERS = [_apart(file)[0] for file in _FILES]
_RESTS = [json.loads(header).get("__metadata__", {}).get("tensord", "{}") for header in _HEADERS]
_mutate_header, _mutate_rest = json_mutator(_HEADERS, WORDS), json_mutator(_RESTS, WORDS)


def mutate(data, chance):
    header, zero, tail = data.partition(b"\0")
    try:
        fields = json.loads(header)
        fields["__metadata__"]["tensord"] = _mutate_rest(fields["__metadata__"]["tensord"], chance).decode()
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        fields = None
    header = json.dumps(fields).encode() if fields and chance.random() < 0.4 else _mutate_header(header, chance)
    return header and header + zero + tail


def check(data):
    body = framed(data)
    with contextlib.suppress(TensordError):
        safetensors.open_file(memoryview(body))
    try:
        theirs = dict(library.deserialize(body))
    except library.SafetensorError:
        theirs = None
    try:
        tensors, rest = safetensors.decode(memoryview(body))
    except MalformedDataError as error:
        is_our_rule = b"tensord" in body or b"\\u" in body or "twice" in error.detail or "digits" in error.detail
        assert theirs is None or is_our_rule, "the library reads it"
        raise
    for name, array in tensors.items() if theirs else ():
        values, given = missing.split(array)[0], bytes(theirs[name]["data"])
        assert [*values.shape, *[2] * (values.dtype == dtypes.complex128)] == theirs[name]["shape"]
        assert values.tobytes() == (bytes(map(bool, given)) if values.dtype == dtypes.bool_ else given)
        assert values.flags.aligned

    again, same_rest = safetensors.decode(memoryview(_encoded(tensors, rest)))
    assert _contents(again) == _contents(tensors)
    assert same_rest.keys() == rest.keys()

    opened, metadata = safetensors.open_file(memoryview(body))
    assert [(name, x.dtype, x.shape) for name, x in opened.items()] == [
        (n, x.dtype, x.shape) for n, x in tensors.items()
    ]
    safetensors.lay_out_file({name: (x.dtype, x.shape, missing.is_masked(x)) for name, x in opened.items()}, metadata)


def _contents(tensors):
    return {
        name: [(part.dtype, part.shape, part.tobytes()) for part in missing.split(array) if part is not None]
        for name, array in tensors.items()
    }
