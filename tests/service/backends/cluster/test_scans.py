"""What can go wrong in a scan on the borders of chunks."""

import itertools

import numpy as np
import pytest
import torch

from tests.support.services import CHUNK_SIZE


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("op", ["cummin", "cummax"])
def test_ties_and_nan_on_borders(service, op, reverse, dim):
    """Every pair of these stands on the two sides of the first border, and the second has a tie with one of them."""
    special = np.array([0x7FC00001, 0xFFC00002, 0, 0x80000000, 0x3F800000], np.uint32).view(np.float32)
    lines = np.full((len(special) ** 2, 3 * CHUNK_SIZE), 9 if op == "cummin" else -9, np.float32)
    lines[:, CHUNK_SIZE - 1 : CHUNK_SIZE + 1] = list(itertools.product(special, special))
    lines[:, 2 * CHUNK_SIZE] = lines[:, CHUNK_SIZE - 1]
    x = lines if dim else lines.T.copy()
    flip = (lambda a: np.flip(a, dim).copy()) if reverse else (lambda a: a)
    indices = getattr(torch, op)(torch.from_numpy(flip(x)), dim).indices.numpy()
    indices = x.shape[dim] - 1 - flip(indices) if reverse else indices

    found = service.call(op, x=x, dim=dim, reverse=reverse)
    np.testing.assert_array_equal(found.indices, indices)
    assert found.values.tobytes() == np.take_along_axis(x, indices, dim).tobytes()


def test_indices_are_global_across_many_groups_of_chunks(service):
    x = np.random.default_rng(0).integers(0, 40, 43 * CHUNK_SIZE) - np.arange(43 * CHUNK_SIZE) // 9
    expected = torch.cummin(torch.from_numpy(x), 0)
    found = service.call("cummin", x=x, dim=0)
    assert (found.values.tolist(), found.indices.tolist()) == (expected.values.tolist(), expected.indices.tolist())


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_chunk_whose_product_is_out_of_range_by_itself_is_right_with_its_carry(service, dtype):
    x = np.array(
        [[2.0**-200] * CHUNK_SIZE, [2.0**400] * CHUNK_SIZE, [2.0**-400] * CHUNK_SIZE, [3] * CHUNK_SIZE], dtype
    ).ravel()
    np.testing.assert_array_equal(service.call("cumprod", x=x, dim=0), np.cumprod(x))
    reset = np.arange(x.size) == CHUNK_SIZE + 3
    expected = np.concatenate([np.cumprod(x[: CHUNK_SIZE + 3]), np.cumprod(x[CHUNK_SIZE + 3 :])])
    np.testing.assert_array_equal(service.call("cumprod", x=x, dim=0, reset=reset), expected)
