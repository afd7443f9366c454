"""Neither binary format's decoder fails in an unexpected way on a damaged body."""

import io

import numpy as np
import pytest
import safetensors.torch as library
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensord as td
from tensord.spec.wire import npy, safetensors


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


@pytest.mark.parametrize(
    ("decode", "good"),
    [(npy.decode, saved(np.ones((2, 3)))), (safetensors.decode, library.save({"x": torch.ones(2, 3)}))],
    ids=["npy", "safetensors"],
)
@given(
    st.lists(st.tuples(st.integers(0, 80), st.sampled_from(b"\0\xff019-,:[]{}()'\"L ")), max_size=3),
    st.none() | st.integers(0, 170),
)
def test_a_damaged_body_gives_a_tensor_or_a_callers_error(decode, good, changes, length):
    body = bytearray(good)
    for position, byte in changes:
        body[position] = byte
    status = 400
    try:
        decode(memoryview(body)[:length])
    except td.TensordError as error:
        status = error.status
    assert 400 <= status < 500
