import copy

import pytest
import torch
from torch.nn import functional

import tensord as td


def test_pytorchs_own_handlers_catch_an_error_of_the_service(tensord_device):
    with pytest.raises(torch.linalg.LinAlgError) as singular:
        torch.linalg.inv(torch.zeros(2, 2, device=tensord_device)).cpu()
    assert isinstance(singular.value, td.LinAlgError)

    with pytest.raises(RuntimeError, match="index 5") as out_of_range:
        torch.ones(2, device=tensord_device).gather(0, torch.tensor([5], device=tensord_device)).cpu()
    rebuilt = copy.copy(out_of_range.value)  # As pickling does, this rebuilds it.
    assert (isinstance(rebuilt, IndexError), str(rebuilt)) == (True, str(out_of_range.value))


MIXED = {
    "matmul": lambda x, wide: x @ wide,
    "linear": lambda x, wide: functional.linear(wide, x, x[0]),
    "convolution": lambda x, wide: functional.conv1d(wide[None], x[..., None]),
    "layer_norm": lambda x, wide: functional.layer_norm(wide, (2,), x[0]),
    "batch_norm": lambda x, wide: functional.batch_norm(wide, x[0], x[1]),
    "index_put": lambda x, wide: x.index_put((x[0].long(),), wide),
    "index_add": lambda x, wide: x.index_add(0, x[0].long(), wide),
}


@pytest.mark.parametrize("name", MIXED)
def test_mixed_dtypes_that_eager_refuses_are_refused_with_the_cause(tensord_device, name):
    for device, message in ("cpu", None), (tensord_device, r"float\d+ and torch.float\d+"):
        x = torch.ones(2, 2, device=device)
        with pytest.raises(RuntimeError, match=message):
            MIXED[name](x, x.double())


OVERFLOWING = {
    "fill": lambda x: x.fill_(1e5),
    "full": lambda x: torch.full_like(x, 1e5),
    "clamp": lambda x: x.clamp(min=1e5),
    "alpha": lambda x: x.add(x, alpha=1e5),
    "where": lambda x: torch.where(x > 0, x, -1e9),
    "product": lambda x: x * 1e5,
}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", OVERFLOWING)
def test_a_number_that_overflows_half_precision_is_refused_where_eager_refuses_it(tensord_device, name, size):
    def outcome(device):
        try:
            return OVERFLOWING[name](torch.ones(size, dtype=torch.float16, device=device)).tolist()
        except RuntimeError as error:
            return "overflow" in str(error)

    assert outcome(tensord_device) == outcome("cpu")


def test_a_mean_of_integers_is_exact_or_refused(tensord_device):
    x = torch.arange(-20, 16).reshape(1, 1, 6, 6) * (2**45 + 1)
    assert torch.equal(functional.avg_pool2d(x.to(tensord_device), 3).cpu(), functional.avg_pool2d(x, 3))
    with pytest.raises(RuntimeError, match=r"2\^53"):
        functional.avg_pool2d(x.to(tensord_device) * 1001, 3).cpu()
