"""What the fuzzers found in requests. What they found in one parser is among that parser's tests."""

import io

import numpy as np
import pytest

from tensord.spec import wire


def post_npy(http, op, array):
    np.save(file := io.BytesIO(), array)
    return http.post(f"/v1/ops/{op}", content=file.getvalue(), headers={"content-type": wire.NPY})


@pytest.mark.parametrize(
    ("shape", "message"),
    [((), "arrays is a tensor of shape (), but should be a list"), ((2**39, 0), "a list may have 65536 items")],
)
def test_a_tensor_in_place_of_a_list_needs_rows_and_not_too_many(http, shape, message):
    reply = post_npy(http, "concat", np.zeros(shape))
    assert reply.status_code == 422
    assert message in reply.json()["detail"]


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex64"])
def test_a_vector_in_place_of_a_list_keeps_its_dtype(http, dtype):
    out = post_npy(http, "stack", np.arange(3).astype(dtype)).json()["outputs"]["out"]
    assert (out["dtype"], out["shape"]) == (dtype, [3])


def test_a_table_with_missing_values_in_place_of_a_list_keeps_them(http):
    reply = http.post("/v1/ops/concat", content="a,b\n1,NA\n3,4\n", headers={"content-type": wire.CSV})
    assert reply.json()["outputs"]["out"]["mask"] == [False, True, False, False]
