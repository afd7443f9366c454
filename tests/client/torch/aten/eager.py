"""Compare a function on the device with the same function in eager PyTorch."""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def extreme_values(dtype):
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * 4, 1e-4, 0.3, 0.5, 0.999, 1, 1.5, 2, 3, 7.9, 8, 25.25, 100, limits.max / 4, math.inf]
    return torch.tensor([*sizes, *[-float(size) for size in sizes], math.nan], dtype=torch.float64).to(dtype)


def on_device(device, function, *args):
    results = function(*tree_map_only(torch.Tensor, lambda x: x.to(device), args))
    return [x.cpu() for x in tree_leaves(results)]


def assert_as_eager(device, function, *args, **tolerances):
    expected = tree_leaves(function(*tree_map_only(torch.Tensor, torch.clone, args)))
    torch.testing.assert_close(on_device(device, function, *args), expected, equal_nan=True, **tolerances)


def with_gradients(function):
    """Return a function that gives the result of `function` and the gradients of its floating operands."""

    def differentiated(*args):
        args = [x.detach().requires_grad_() for x in args]
        result = function(*args)
        weights = torch.linspace(1, 2, result.numel()).reshape(result.shape).to(result)
        return result.detach(), torch.autograd.grad(result, args, weights)

    return differentiated
