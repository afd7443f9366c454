import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

CALLS = {
    "linear": lambda x, low: functional.linear(x, x, low[0]),
    "matmul": lambda x, low: x @ low,
    "float64": lambda x, low: x.double() @ x.double(),
    "einsum": lambda x, low: torch.einsum("ij,jk->ik", x, x),
    "conv": lambda x, low: functional.conv1d(x[None], x[..., None]),
    "attention": lambda x, low: functional.scaled_dot_product_attention(*[x[None, None]] * 3),
    "loss": lambda x, low: functional.mse_loss(low, low * 2),
    "cross_entropy": lambda x, low: functional.cross_entropy(low, x.argmax(1)),
    "prod": lambda x, low: low.prod(0),
    "softmax": lambda x, low: low.softmax(0),
    "mixed_cat": lambda x, low: torch.cat([low, x]),
    "low_stack": lambda x, low: torch.stack([low, low]),
    "integer_cat": lambda x, low: torch.cat([x.long(), x.long()]),
}


@pytest.mark.sampled(10)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CALLS)
def test_an_op_gives_the_dtype_and_the_values_of_the_cpus_autocast(tensord_device, name, dtype):
    local, results = torch.randn(4, 4), []
    for x in (local.to(tensord_device), local):
        with torch.autocast(x.device.type, dtype):
            results.append(CALLS[name](x, x.to(dtype)).cpu())
    assert_close(*results, atol=3e-2, rtol=3e-2)


def test_a_weight_is_cast_once_in_a_block_and_again_in_the_next(tensord_device):
    weight = torch.ones(2, 2, device=tensord_device, requires_grad=True)
    with torch.autocast("tensord", torch.bfloat16):
        with torch.autocast("tensord", torch.bfloat16):
            first = weight.mm(weight)
        second = weight.mm(weight)
    assert first.grad_fn.next_functions[0][0] is second.grad_fn.next_functions[1][0]

    weight.data.mul_(2)
    with torch.autocast("tensord", torch.bfloat16):
        assert weight.mm(weight).tolist() == [[8, 8], [8, 8]]
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_and_grows_as_on_the_cpu(tensord_device, fused):
    initial, batch = nn.Linear(4, 3), torch.randn(5, 4)

    def train(device):
        model, scales = copy.deepcopy(initial).to(device), []
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20, growth_interval=2)
        for _ in range(9):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = functional.mse_loss(model(batch.to(device)), batch[:, :3].to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, model.cpu().state_dict()

    scales, weights = train(torch.device("cpu"))
    assert min(scales) < 2.0**20
    assert scales != sorted(scales, reverse=True)
    assert_close(train(tensord_device), (scales, weights), atol=1e-3, rtol=0)
