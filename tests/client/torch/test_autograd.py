"""A gradient through a compiled function is eager PyTorch's, or an error."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional

import tensord as td

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:The .grad attribute")
close = torch.testing.assert_close


def loss(x):
    return (x**2 * x.sin()).sum()


def wave(x):
    return x.sin() * x.sum()


def partly_constant(x):
    with torch.no_grad():
        scale = x * 2
    return (x * scale).sum()


TRANSFORMS = {
    "grad": func.grad(loss),
    "grad_and_value": func.grad_and_value(loss),
    "second derivative": func.grad(lambda x: func.grad(loss)(x).sum()),
    "vjp": lambda x: func.vjp(wave, x)[1](x + 1),
    "jvp": lambda x: func.jvp(wave, (x,), (x + 1,)),
    "jacrev": func.jacrev(wave),
    "jacfwd": func.jacfwd(wave),
    "hessian": func.hessian(loss),
    "vmap of grad": func.vmap(func.grad(loss)),
    "no_grad inside": func.grad(partly_constant),
    "interpolation": func.grad(lambda x: loss(functional.interpolate(x[None, None], 5, mode="linear"))),
}


SLOW = {"jacfwd", "hessian", "second derivative", "interpolation"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.full] * (name in SLOW)) for name in TRANSFORMS])
def test_a_transform_inside_the_function_runs_on_the_service(remote, sent, name):
    x = torch.randn(3)
    close(remote(TRANSFORMS[name], fullgraph=True)(x), TRANSFORMS[name](x))
    assert sent


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_the_gradient_of_a_modules_parameters(remote, mode):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    gradient = func.grad(lambda parameters, x: loss(func.functional_call(model, parameters, x)))
    with mode():
        parameters = dict(model.named_parameters())
        close(remote(gradient, fullgraph=True)(parameters, x), gradient(parameters, x))


def tangent_of(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x.detach(), x.detach() + 1)) + x.sum()).tangent


def accumulated(function, x, **options):
    (function(x) + x.sum()).backward(**options)
    return x.grad


THROUGH_THE_RESULT = {
    "autograd.grad": lambda f, x: torch.autograd.grad(f(x) + x.sum(), x),
    "allow_unused": lambda f, x: torch.autograd.grad(f(x), x, allow_unused=True),
    "an earlier leaf": lambda f, x: torch.autograd.grad(f(x * 2) + x.sum(), x),
    "backward": accumulated,
    "backward with inputs": lambda f, x: accumulated(f, x, inputs=[x]),
    "functional.jacobian": torch.autograd.functional.jacobian,
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", THROUGH_THE_RESULT)
def test_a_gradient_through_the_result(remote, name):
    compiled, x = remote(loss), torch.randn(3)
    compiled(x)  # a graph that was compiled without gradients must not be taken for this call
    gradient = THROUGH_THE_RESULT[name]
    close(gradient(compiled, x.clone().requires_grad_()), gradient(loss, x.clone().requires_grad_()))


def test_a_tangent_is_refused(remote):
    with pytest.raises(td.MissingKernelError, match="cannot carry a forward-mode tangent"):
        tangent_of(remote(loss), torch.randn(3))


@pytest.mark.parametrize("function", [loss, lambda x: x.mul_(2).sin().sum()])
def test_a_second_backward_pass_through_the_first_is_refused(remote, function):
    x = torch.randn(3, requires_grad=True)
    y = remote(function)(x + 1) + x.sum() ** 2
    with pytest.raises((RuntimeError, td.MissingKernelError), match="double backward"):
        torch.autograd.grad(torch.autograd.grad(y, x, create_graph=True)[0].sum(), x)


def gradient_by_autograd(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(x) + x.sum(), x)


def gradient_across_a_break(x):
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return loss(y) + x.sum()

    return func.grad(broken)(x)


def dual_made_inside(compile, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(compile(lambda x: wave(forward_ad.make_dual(x, x + 1)))(x)).tangent


RIGHT_OR_REFUSED = {
    "grad outside": lambda compile, x: func.grad(lambda x: compile(loss)(x) + x.sum())(x),
    "jvp outside": lambda compile, x: func.jvp(compile(wave), (x,), (x + 1,)),
    "jacrev outside": lambda compile, x: func.jacrev(compile(wave))(x),
    "vmap outside": lambda compile, x: func.vmap(compile(loss))(x),
    "autograd inside": lambda compile, x: compile(gradient_by_autograd)(x),
    "a returned pullback": lambda compile, x: compile(lambda x: func.vjp(wave, x))(x)[1](x),
    "a graph break": lambda compile, x: compile(gradient_across_a_break)(x),
    "a dual made inside": dual_made_inside,
}


@pytest.mark.parametrize("name", RIGHT_OR_REFUSED)
def test_other_ways_to_differentiate_are_right_or_refused(remote, name):
    x = torch.randn(3)
    expected = RIGHT_OR_REFUSED[name](lambda function: function, x)
    try:
        got = RIGHT_OR_REFUSED[name](remote, x)
    except (td.MissingKernelError, torch._dynamo.exc.TorchDynamoException):
        return
    close(got, expected)


def test_a_gradient_that_does_not_pass_through_the_graph_is_kept(remote):
    x = torch.randn(3, requires_grad=True)
    constant = remote(lambda x: (x.detach() * 2, x * 3))(x)[0]
    close(torch.autograd.grad((constant * x).sum(), x)[0], x.detach() * 2)


def test_a_change_of_the_gradient_mode_outlasts_the_call(remote):
    def function(x):
        y = x * 2
        torch.set_grad_enabled(False)
        return y, x * 3

    with torch.enable_grad():
        results = remote(function)(torch.randn(3, requires_grad=True))
        assert not torch.is_grad_enabled()
    assert [result.requires_grad for result in results] == [True, False]
