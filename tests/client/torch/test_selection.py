"""The ops that select, scatter, count and create elements agree with eager PyTorch where its OpInfos do not look."""

import random

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import tensord as td
import tensord.torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::UserWarning")


def operands():
    """Return a matrix with ties, and indices with repeats that fit either of its dims."""
    return torch.randint(-4, 5, (6, 8)) / 2, torch.tensor([5, 0, 2, 2, 0, 2])


def assigned(x, key, values):
    x = x.clone()
    x[key] = values
    return x


def bag(x, i, mode, **options):
    offsets = torch.stack([i[1], i[2], i[2], i[0], i[0] + 1])  # The second bag is empty, and so is the last.
    return functional.embedding_bag(i, x, offsets, mode=mode, **options)


def segments(x, i, reduce):
    return torch.segment_reduce(x.reshape(-1, 4)[:11], reduce, lengths=i)


# The results of these have shapes that do not depend on data.
STATIC = {
    "a number by a mask": lambda x, i: assigned(x, x > 0, 7),
    "a number by a mask of columns": lambda x, i: assigned(x, (slice(None), x[0] > 0), 7),
    "a row by a mask of rows": lambda x, i: assigned(x, i > 1, x[1]),
    "accumulate by a mask": lambda x, i: x.index_put((x > 0,), x[0, 0], accumulate=True),
    "accumulate by negative indices": lambda x, i: x.index_put((i - 6, -i), x[:, 0], accumulate=True),
    "masked_scatter": lambda x, i: x.masked_scatter(x > 0, x.T),
    "put": lambda x, i: x.put(-i, x[:, 1], accumulate=True),
    "index_add": lambda x, i: x.index_add(1, i, x[:, :6], alpha=3),
    "index_fill": lambda x, i: x.index_fill(1, -i, 7),
    **{
        f"{reduce} {include_self}": lambda x, i, reduce=reduce, include_self=include_self: x.scatter_reduce(
            1, i.expand(4, 6), x[2:, 2:], reduce, include_self=include_self
        )
        for reduce in ("sum", "prod", "mean", "amax", "amin")
        for include_self in (True, False)
    },
    "index_reduce": lambda x, i: x.index_reduce(0, i, x.flip(1), "amax"),
    "embedding": lambda x, i: functional.embedding(i.view(2, 3), x, padding_idx=5, scale_grad_by_freq=True),
    **{f"bag {mode}": lambda x, i, mode=mode: bag(x, i, mode) for mode in ("sum", "mean", "max")},
    "bag with NaN": lambda x, i: bag(x.detach().sqrt(), i, "max"),
    "bag with padding": lambda x, i: bag(x, i, "max", padding_idx=0, include_last_offset=True),
    "bag with weights": lambda x, i: bag(x, i, "sum", per_sample_weights=x[:, 0]),
    **{f"segment {name}": lambda x, i, name=name: segments(x, i, name) for name in ("mean", "max", "prod")},
    "nonzero_static": lambda x, i: torch.nonzero_static(x > 1, size=20, fill_value=-3),
    "repeat_interleave": lambda x, i: x.repeat_interleave(i, 0, output_size=11),
    "searchsorted": lambda x, i: torch.searchsorted(x.detach().sort().values, x.detach() / x.detach().flip(0)),
    "bucketize": lambda x, i: torch.bucketize(x.detach() / x.detach().flip(0), i.sort().values, right=True),
    "isin": lambda x, i: torch.isin(x, i),
    "histc": lambda x, i: torch.histc(x.detach(), 7),
    "histogram": lambda x, i: tuple(torch.histogram(x.detach(), 8, weight=x.detach().abs(), density=True)),
    "view as bytes": lambda x, i: x.detach().view(torch.uint8) + 0,
    "narrow_copy": lambda x, i: x.narrow_copy(1, -4, 3),
    "as_strided_scatter": lambda x, i: x.as_strided_scatter(x[:2, :2] + 9, (2, 2), (3, 1), 4),
    "resize_": lambda x, i: x.detach().clone().resize_(3, 5),
    "triangles": lambda x, i: [f(4, 5, -1, device=x.device) for f in (torch.tril_indices, torch.triu_indices)],
    "range": lambda x, i: torch.range(1, 4, 0.5, device=x.device),
    "linspace": lambda x, i: torch.linspace(i[0], i[1], 11, dtype=torch.int32, device=x.device),
    "windows": lambda x, i: [
        getattr(torch, f"{name}_window")(length, periodic, device=x.device)
        for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")
        for length, periodic in [(0, True), (1, False), (6, True), (7, False)]
    ],
}  # fmt: skip


def results_and_gradient(function, x, i):
    x = x.clone().requires_grad_()
    results = function(x, i)
    if isinstance(results, torch.Tensor) and results.requires_grad:
        weights = torch.arange(results.numel(), device=x.device).view(results.shape) % 5 - 2.0
        return results.detach(), torch.autograd.grad(results, x, weights)
    return results


def assert_agrees(function, device):
    inputs = operands()
    found = results_and_gradient(function, *[x.to(device) for x in inputs])
    expected = results_and_gradient(function, *inputs)
    torch.testing.assert_close(tree_map_only(torch.Tensor, torch.Tensor.cpu, found), expected, equal_nan=True)


@pytest.mark.parametrize("name", STATIC)
def test_results_and_gradients_on_the_device(name, tensord_device):
    assert_agrees(STATIC[name], tensord_device)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", STATIC)
def test_results_and_gradients_on_xla(name, url):
    assert_agrees(STATIC[name], tensord.torch.device(url, "xla"))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", STATIC)
def test_results_in_a_compiled_graph(name, remote):
    inputs = operands()
    torch.testing.assert_close(remote(STATIC[name])(*inputs), STATIC[name](*inputs), equal_nan=True)


def test_an_op_whose_shape_is_static_reads_nothing(tensord_device, sent):
    x, i = (x.to(tensord_device) for x in operands())
    selected = x[:2, :2] + 1
    for name, function in {
        **STATIC,
        "values by a mask": lambda x, i: assigned(x, (i > 1, slice(2)), selected[:1]),
    }.items():
        function(x, i)
        assert not sent, name


@pytest.mark.parametrize("accumulate", [False, True])
def test_index_put_with_any_mix_of_masks_indices_and_whole_dims(accumulate, tensord_device):
    rng, shape = random.Random(0), (3, 4, 3, 2)
    for _ in range(60):
        x, indices = torch.randn(shape), []
        for size in shape[: rng.randint(1, 4)]:
            two = torch.randint(-size, size, (2,)) if accumulate else torch.randperm(size)[:2]
            indices.append(rng.choice([None, None, two, two[:, None], two[0], torch.randperm(size) < 2]))
        if all(index is None for index in indices):
            continue
        selected = torch.ops.aten.index(x, indices).shape
        values = torch.randn([rng.choice([size, size, 1]) for size in selected[rng.randint(0, len(selected)) :]])
        arguments = tree_map_only(torch.Tensor, lambda x: x.to(tensord_device), (x, indices, values))
        found = torch.ops.aten.index_put(*arguments, accumulate)
        torch.testing.assert_close(found.cpu(), torch.ops.aten.index_put(x, indices, values, accumulate))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, i: assigned(x, x[:1] > 0, 1), IndexError, "mask"),
        (lambda x, i: assigned(x, x > -9, x[0]), td.InvalidArgumentError, "broadcast"),
        (lambda x, i: x.index_put((i, i + 3), x[0, 0], accumulate=True), td.OutOfRangeError, "index 8"),
        (lambda x, i: x.index_add(0, i, x[0]), (RuntimeError, td.InvalidArgumentError), "source|indices"),
        (lambda x, i: x.index_reduce(0, i + 1, x, "amax"), td.OutOfRangeError, "index 6"),
        (lambda x, i: x.masked_scatter(x > -9, x[0]), td.InvalidArgumentError, "selects 48 elements"),
        (lambda x, i: x.repeat_interleave(i, 0, output_size=9), td.InvalidArgumentError, "sum of repeats, 11"),
        (lambda x, i: functional.embedding_bag(i, x, i[:2]), td.InvalidArgumentError, "offsets must start at 0"),
        (lambda x, i: torch.histc(x / 0), td.InvalidArgumentError, "not finite"),
        (lambda x, i: torch.searchsorted(x[:, 0], x, sorter=i - 1), td.OutOfRangeError, "index -1"),
    ],
)
def test_an_invalid_call_is_an_error(function, error, message, tensord_device):
    with pytest.raises(error, match=message):
        function(*[x.to(tensord_device) for x in operands()]).cpu()


def test_an_assertion_fails_although_no_result_depends_on_it(tensord_device):
    torch._assert_async(torch.zeros(1, device=tensord_device), "{0.__class__} is {} wrong")
    with pytest.raises(td.InvalidArgumentError, match=r"\{0.__class__\} is \{\} wrong"):
        torch.tensord.synchronize(tensord_device)
