"""Inputs and results that share memory."""

import numpy as np
import pytest
import torch
from torch import nn

import tensord as td

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
close = torch.testing.assert_close
REFUSAL = "shares memory with another of its inputs"


def write_then_read(a, b):
    a.add_(10)
    return b * 2


def vector():
    return torch.arange(8.0)


OVERLAPPING = {
    "shifted": lambda v: (v[:2], v[1:3]),
    "shifted back": lambda v: (v[1:3], v[:2]),
    "detached": lambda v: (v[:2], v[:2].detach()),
    "strided": lambda v: (v[::4], v[1::3][:2]),
    "expanded": lambda v: (v[:2], v[1].expand(2)),
    "two storages": lambda v: (torch.from_numpy(v.numpy()[:2]), torch.from_numpy(v.numpy()[1:3])),
    "two dtypes": lambda v: (v[:2], v.view(torch.int16)[3:5]),
}


@pytest.mark.parametrize("after_separate", [False, True])
def test_a_write_to_overlapping_inputs_is_refused_and_changes_nothing(remote, subtests, after_separate):
    for name, take in OVERLAPPING.items():
        with subtests.test(name):
            torch.compiler.reset()
            compiled, v = remote(write_then_read, fullgraph=True), vector()
            if after_separate:
                compiled(take(vector())[0], take(vector())[1])
            with pytest.raises(Exception, match=f"{REFUSAL}|Aliased inputs share storage"):  # ours, or PyTorch's
                compiled(*take(v))
            close(v, vector())


def test_disjoint_views_and_one_tensor_passed_twice_give_eagers_result(remote):
    compiled = remote(write_then_read, fullgraph=True)
    for take in (lambda v: (v[:2], v[2:4]), lambda v: (v[::4], v[1::4]), lambda v: (v, v)):
        compiled(take(vector())[0], take(vector())[1])
        ours, theirs = vector(), vector()
        close((compiled(*take(ours)), ours), (write_then_read(*take(theirs)), theirs))


def test_inputs_that_are_only_read_may_overlap(remote):
    def function(out, a, b):
        return out.copy_(a + b)

    v = vector()
    close(remote(function)(torch.empty(2), v[:2], v[1:3]), v[:2] + v[1:3])


@torch.no_grad()
def test_a_write_to_a_view_of_a_weight_is_refused(remote):
    model = nn.Linear(2, 2)
    compiled = remote(lambda x: model(x.add_(1)))
    compiled(torch.ones(2))
    with pytest.raises(td.InvalidArgumentError, match=REFUSAL):
        compiled(model.weight.detach()[0])


def test_a_write_to_an_input_that_overlaps_itself_is_refused(remote):
    with pytest.raises(Exception, match=REFUSAL):
        remote(lambda x: x[0].add_(1) + x[1])(vector().unfold(0, 3, 1))


def test_as_strided_does_not_mistake_a_slice_for_its_storage(remote):
    compiled = remote(lambda x: x.as_strided((2,), (1,), 1) + 1)
    close(compiled(torch.arange(4.0)), torch.tensor([2.0, 3.0]))
    with pytest.raises(td.MissingKernelError, match="as_strided of a part"):
        compiled(vector()[4:])


def several_views(x):
    y = x.mT * 2
    return y[0], y.mT.view(-1), y.split([1, 2])[1], y.detach(), y.diagonal(), y[:, :1].expand(-1, 2), y.clone()


def test_a_write_to_one_result_shows_in_its_views(remote):
    compiled = remote(several_views, fullgraph=True)
    for rows in (3, 4):
        x = torch.randn(rows, 3)
        got, expected = compiled(x), several_views(x)
        for position in range(5):
            got[position].add_(1)
            expected[position].add_(1)
            close(got, expected)


@torch.no_grad()
def test_views_stay_linked_across_a_graph_break(remote):
    def function(x):
        y = x + weight * 2
        row, scaled = y[0], weight * 3
        part = scaled[:1]
        torch._dynamo.graph_break()
        np.negative(y.numpy(), out=y.numpy())
        scaled.add_(1)
        return row, part

    weight, x = nn.Parameter(torch.randn(3)), torch.randn(2, 3)
    compiled = remote(function)
    for _ in range(2):
        close(compiled(x), function(x))
