import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def second_derivative(x):
    (first,) = torch.autograd.grad(Cube.apply(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def with_hook(x):
    y = x.requires_grad_() * 2
    y.register_hook(lambda gradient: gradient * gradient.max().item())
    y.square().sum().backward()
    return x.grad


def in_inference_mode(x):
    with torch.inference_mode():
        y = (x * 2).T
        y[0] += 1
    return y + 1, y.is_inference()


def energy(x):
    return (x.tanh() * x.sum(-1, keepdim=True) + 2).square().sum()


@pytest.mark.parametrize(
    "function",
    [
        second_derivative,
        with_hook,
        in_inference_mode,
        func.vmap(func.grad(energy)),
        func.jacrev(torch.sin),
        func.hessian(energy),
        lambda x: func.jvp(energy, (x,), (x * 2,)),
        lambda x: func.functionalize(lambda y: y.clone().T.mul_(2))(x),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_autograd_agrees_with_eager(tensord_device, function):
    x = torch.randn(2, 3, dtype=torch.float64)
    assert_close(function(x.to(tensord_device)), function(x), check_device=False)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["tensor", "before_node", "after_node", "accumulated", "function"])
def test_an_error_in_a_backward_pass_is_raised_as_it_is(tensord_device, place, error):
    def fail(*_):
        raise error("from the hook")

    x = torch.ones(2, device=tensord_device, requires_grad=True)
    y = type("Failing", (Cube,), {"backward": staticmethod(fail)}).apply(x) if place == "function" else x * 2
    registers = {
        "tensor": y.register_hook,
        "before_node": y.grad_fn.register_prehook,
        "after_node": y.grad_fn.register_hook,
        "accumulated": x.register_post_accumulate_grad_hook,
    }
    if place in registers:
        registers[place](fail)
    with pytest.raises(error, match="from the hook"):
        y.sum().backward()
    assert with_hook(torch.ones(1, device=tensord_device)).item() == 32


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_mode_names_the_function(tensord_device):
    x = torch.zeros(2, device=tensord_device, requires_grad=True)
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"SqrtBackward0.* returned nan"):
        (x.sqrt() * 0).sum().backward()


def test_threads_run_backward_passes_at_once(tensord_device):
    inputs = torch.randn(12, 2, 3, dtype=torch.float64)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda x: second_derivative(x.to(tensord_device))[0].cpu(), inputs))
    assert_close(actual, [second_derivative(x)[0] for x in inputs])


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_checkpointing_repeats_dropout_and_autocast(tensord_device, use_reentrant, is_mixed):
    initial = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)).to(tensord_device)
    x = torch.randn(4, 8).to(tensord_device).requires_grad_()

    def gradients(call):
        torch.manual_seed(1)
        with torch.autocast("tensord", torch.bfloat16, enabled=is_mixed):
            y = call(model := copy.deepcopy(initial), x)
        y.float().square().sum().backward()
        return [each.grad.cpu() for each in model.parameters()], torch.rand(3, device=tensord_device).cpu()

    expected = gradients(lambda model, x: model(x))
    assert_close(gradients(lambda model, x: checkpoint(model, x, use_reentrant=use_reentrant)), expected)


def test_fork_rng_restores_the_devices_state(tensord_device):
    with torch.random.fork_rng([tensord_device]):
        inside = torch.rand(4, device=tensord_device).tolist()
    assert inside == torch.rand(4, device=tensord_device).tolist() != torch.rand(4, device=tensord_device).tolist()


_LATE_REGISTRATION = """
import os, signal, threading, torch, tensord, tensord.torch

torch.ones(1, requires_grad=True).sum().backward()
torch.manual_seed(5)
first = tensord.torch.device()
drawn = torch.rand(3, device=first).tolist()
torch.manual_seed(5)
assert drawn == torch.rand(3, device=first).tolist()

with tensord.connect():
    second = tensord.torch.device()
    assert second.index == 1
    x = torch.ones(3, device=second, requires_grad=True)
    def gradient():
        return torch.autograd.grad(x.view(1, 3).T.view(3).square().sum(), x)[0]

    assert gradient().tolist() == [2, 2, 2]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As Jupyter does for each cell.
    x * 2
    for count in range(60):
        try:
            threading.Timer(0.002 + count * 3e-5, os.kill, (os.getpid(), signal.SIGINT)).start()
            for _ in range(2000):  # Python drops an interrupt that arrives in a finalizer.
                gradient()
        except KeyboardInterrupt:
            pass
    assert gradient().tolist() == [2, 2, 2]
"""


@pytest.mark.full
def test_a_late_registration_a_second_index_and_interrupts_do_not_abort(url):
    done = subprocess.run(
        [sys.executable, "-c", _LATE_REGISTRATION], env={**os.environ, "TENSORD_URL": url}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]
