"""An inference request under /v2, as far as its tensors. An input is its JSON, a zero byte, and its binary data."""

import json

from tensord.spec import dtypes
from tensord_service.api.routes.inference.datatypes import DTYPES
from tensord_service.api.routes.inference.requests import read_request
from tests.fuzz.mutations import json_mutator

_TEXT = {"name": "x", "shape": [2, 2], "datatype": "FP32", "data": [1, 2.5, float("nan"), 4]}
_BINARY = {"name": "y", "shape": [3], "datatype": "INT16", "parameters": {"binary_data_size": 6}}
_OUTPUT = {"name": "values", "parameters": {"binary_data": True}}
_REQUESTS = [
    ({"id": "a", "inputs": [_TEXT], "outputs": [_OUTPUT], "parameters": {"dim": 0, "timeout": 5}}, None),
    ({"inputs": [_TEXT, _BINARY], "parameters": {"binary_data_output": True, "complex_pairs": "x"}}, b"abcdef"),
    ({"inputs": [{**_BINARY, "datatype": "BOOL", "shape": [2, 3]}]}, b"\0\1\0\1\0\1"),
    ({"inputs": [{**_BINARY, "datatype": "FP64", "shape": [0, 2], "parameters": {"binary_data_size": 0}}]}, b""),
]
SEEDS = [json.dumps(head).encode() + (b"" if rest is None else b"\0" + rest) for head, rest in _REQUESTS]
WORDS = [*DTYPES, "BYTES", "binary_data", "binary_data_size", "binary_data_output", "complex_pairs", "classification"]

_mutate_json = json_mutator([json.dumps(head) for head, _ in _REQUESTS], WORDS)


def mutate(data, chance):
    head, zero, rest = data.partition(b"\0")
    return (_mutate_json(head, chance) or head) + zero + rest


def check(data):
    head, zero, rest = data.partition(b"\0")
    request = read_request(memoryview(bytearray(head + rest)), len(head) if zero else None)
    assert all(array.dtype in dtypes.NAMES for array in request.arrays.values())
    assert sum(array.nbytes for array in request.arrays.values()) >= len(rest)
    assert request.seconds is None or request.seconds > 0
