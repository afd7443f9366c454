"""Reductions, selections and distances on the device, for NaN, infinities, ties and tensors without elements."""

import pytest
import torch
from torch.nn import functional

from tensord.torch._aten import distances
from tests.client.torch.aten.eager import assert_as_eager, with_gradients

nan, inf = torch.nan, torch.inf
TENSORS = {
    "extreme": torch.tensor([
        [3, nan, 1, nan, 2], [nan] * 5, [inf, 1, -inf, 1, 0], [2, 2, 1, 1, 3], [-inf] * 5, [1, inf, inf, 0, 0],
    ]),
    "integers": torch.tensor([[3, -1, 3, 2**62, -1], [0, 0, 0, 0, -(2**63)]]),
    "bool": torch.tensor([[True, False, True, False], [False] * 4]),
    "no lines": torch.ones(0, 3),
    "empty lines": torch.ones(3, 0),
    "scalar": torch.tensor(2.5),
}  # fmt: skip
ALONG_A_DIM = {
    **{name: getattr(torch, name) for name in (
        "sum", "nansum", "mean", "nanmean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all",
        "var", "std", "logsumexp", "median", "nanmedian", "cumsum", "cumprod", "cummax", "cummin",
        "logcumsumexp", "count_nonzero",
    )},
    "aminmax": lambda x, dim: torch.aminmax(x, dim=dim),
    "kthvalue": lambda x, dim: torch.kthvalue(x, 1, dim).values,
    "mode": lambda x, dim: torch.mode(x.nan_to_num(), dim).values,
    "sort": lambda x, dim: [torch.sort(x, dim=dim, stable=True, descending=down) for down in (False, True)],
    "topk": lambda x, dim: [torch.topk(x, 1, dim, largest).values for largest in (False, True)],
    "median of all": lambda x, dim: (torch.median(x), torch.nanmedian(x)),
    "quantile": lambda x, dim: (torch.quantile(x, 0.3, dim), torch.nanquantile(x, 0.3, dim)),
    **{f"norm {p}": lambda x, dim, p=p: torch.linalg.vector_norm(x, p, dim) for p in (0, 1, 2, 3, -1, inf, -inf)},
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.sampled(30)
@pytest.mark.parametrize("kind", TENSORS)
@pytest.mark.parametrize("name", ALONG_A_DIM)
def test_a_reduction_gives_the_result_of_eager_wherever_that_has_one(tensord_device, name, kind):
    x = TENSORS[kind]
    dim = max(x.ndim - 1, 0)
    try:
        ALONG_A_DIM[name](x, dim)
    except (RuntimeError, IndexError):
        pytest.skip("eager PyTorch refuses the call")
    assert_as_eager(tensord_device, ALONG_A_DIM[name], x, dim)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, inf])
def test_distances_in_blocks_and_between_equal_rows(tensord_device, monkeypatch, p):
    monkeypatch.setattr(distances, "_BLOCK_ELEMENTS", 50)
    x = torch.randn(7, 3)
    x[4], x[2, 0] = x[1], x[3, 0]
    assert_as_eager(tensord_device, with_gradients(lambda x: functional.pdist(x, p)), x)
    assert_as_eager(tensord_device, with_gradients(lambda a, b: torch.cdist(a, b, p)), x.expand(2, 7, 3), x[:5])
