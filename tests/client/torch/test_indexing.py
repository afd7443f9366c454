"""Each op that takes an index accepts the indices that eager PyTorch does, and names one that is out of range."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import tensord as td

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

OPS = {
    "embedding": lambda x, i: functional.embedding(i, x[:, None]),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select by int32": lambda x, i: x.index_select(0, i.int()),
    "gather": lambda x, i: x.gather(0, i),
    "scatter": lambda x, i: x.scatter(0, i, x),
    "scatter of a number": lambda x, i: x.scatter(0, i, 2),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_add_": lambda x, i: x[None].clone().index_add_(-1, i, x[None, :2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2),
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[:2], accumulate=True),
    "take": lambda x, i: x.take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i, 0),
    "max_unpool": lambda x, i: functional.max_unpool1d(x[:4].view(2, 2), i.expand(2, 2), 100),
    "one_hot": lambda x, i: functional.one_hot(i, 200),
    "cross_entropy": lambda x, i: functional.cross_entropy(x.expand(2, -1), i),
}


def check_bounds(remote, name, device):
    function, x = OPS[name], torch.randn(200)
    compiled = remote(function, fullgraph=True, device=device)
    for position in (0, 199, 200, -1, -100, -200, -201, 400, -(2**31)):
        index = torch.tensor([3, position])
        try:
            expected = function(x, index)
        except (IndexError, RuntimeError):
            with pytest.raises(td.OutOfRangeError, match=f"index {position} is out of range"):
                compiled(x, index)
        else:
            torch.testing.assert_close(compiled(x, index), expected)


@pytest.mark.parametrize("name", OPS)
def test_bounds_on_cpu(remote, name):
    check_bounds(remote, name, "cpu")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", OPS)
def test_bounds_on_xla(remote, name):
    check_bounds(remote, name, "xla")


@torch.no_grad()
def test_an_index_that_is_a_buffer_is_checked_at_every_call(remote):
    model = nn.Embedding(5, 2)
    model.positions = nn.Buffer(torch.tensor([0, -2]))
    compiled = remote(lambda x: x + model(model.positions))
    for _ in range(2):
        with pytest.raises(td.OutOfRangeError, match="index -2 is out of range"):
            compiled(torch.ones(2))
    model.positions.abs_()
    torch.testing.assert_close(compiled(torch.ones(2)), 1 + model(model.positions))


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_bytes_are_a_mask_and_an_index_may_have_no_dims_or_no_elements(remote):
    def function(x, mask, zero):
        written = (
            x.index_put((mask,), x[0], accumulate=True),
            x[0].scatter(0, zero, x[1]),
            x[0].scatter_add(0, zero, x[1]),
        )
        return *written, x[0].index_select(0, zero), x.gather(0, zero.expand(2, 0)), x.scatter(0, zero.expand(0), 1)

    inputs = torch.randn(3), torch.tensor([0, 0, 2], dtype=torch.uint8), torch.tensor(0)
    torch.testing.assert_close(remote(function)(*inputs), function(*inputs))
