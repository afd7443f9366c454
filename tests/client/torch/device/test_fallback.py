import pytest
import torch
from torch.testing import assert_close

import tensord as td
import tensord.torch
from tensord.torch._aten import TABLE
from tensord.torch._aten.table import Lowering


@torch.library.custom_op("test_fallback::double", mutates_args=(), device_types="cpu")
def double(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


@torch.library.custom_op("test_fallback::increment", mutates_args=["x"], device_types="cpu")
def increment(x: torch.Tensor) -> None:
    x.numpy()[...] += 1


double.register_autograd(lambda ctx, gradient: double(gradient))


@pytest.fixture
def without_lowering(monkeypatch):
    """Has the lowering of `atan2` refuse its arguments. The tests use a shape that no other has traced."""

    def refuse(out, *args):
        raise td.MissingKernelError("these arguments are not supported")

    monkeypatch.setitem(TABLE, torch.ops.aten.atan2.default, Lowering(refuse, False))


def test_a_missing_op_is_named_with_the_way_to_opt_in(tensord_device, without_lowering):
    x = torch.ones(1, 13, 1, device=tensord_device)
    with pytest.raises(td.MissingKernelError, match=r"(?s)torch\.ops\.test_fallback\.double.*local_fallback\(\)"):
        double(x)
    with pytest.raises(td.MissingKernelError, match=r"(?s)run torch\.atan2: these arguments.*local_fallback\(\)"):
        torch.atan2(x, x)


def test_ops_that_ran_locally_are_listed_and_warned_about_once(tensord_device):
    x = torch.arange(4.0, device=tensord_device, requires_grad=True)

    def compute():
        (y := double(double(x + 1))).sum().backward()
        increment(x.grad[1::2])
        return y

    with pytest.warns(UserWarning, match="ran on this machine") as warned, tensord.torch.local_fallback() as names:
        y = compute()

    assert (y.device, y.tolist(), x.grad.tolist()) == (tensord_device, [4, 8, 12, 16], [4, 5, 4, 5])
    assert names == ["torch.ops.test_fallback.double", "torch.ops.test_fallback.increment"]
    assert len(warned) == 2
    with pytest.raises(td.MissingKernelError):
        double(x)


def test_each_variant_of_a_refused_op_runs_locally(tensord_device, without_lowering):
    def variants(x):
        out, base = x.new_empty(0), x.repeat(2, 1, 1)
        assert torch.atan2(x, x + 1, out=out) is out
        base[1:].atan2_(x + 1)
        return torch.atan2(x, x + 1), out, base

    x = torch.randn(1, 13, 1)
    with pytest.warns(UserWarning, match="these arguments"), tensord.torch.local_fallback() as names:
        assert_close(variants(x.to(tensord_device)), variants(x), check_device=False)
    assert names == ["torch.atan2", "Tensor.atan2_"]
