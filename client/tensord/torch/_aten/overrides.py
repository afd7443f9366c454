"""Replace the built-in decompositions that differ from eager PyTorch, and that run before our table is consulted."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensord.torch._aten.interpolation import INTERPOLATIONS
from tensord.torch._aten.losses import multilabel_margin_loss

_KEYS = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd


def _one_hot(index: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """Reject a class that is out of range, for which PyTorch's decomposition gives a row of zeros."""
    classes = torch.arange(num_classes, device=index.device)
    checked = classes.index_select(0, index.reshape(-1)).reshape(index.shape)
    return (checked[..., None] == classes).long()


OVERRIDES: dict[Any, Callable[..., Any]] = {
    **INTERPOLATIONS,
    torch.ops.aten.multilabel_margin_loss_forward.default: multilabel_margin_loss,
    torch.ops.aten.one_hot.default: _one_hot,
}


@contextlib.contextmanager
def composite_overrides() -> Iterator[None]:
    """Put `OVERRIDES` into PyTorch's Python dispatcher for the duration of the block.

    This global change is safe, because only tracing uses that dispatcher, and Dynamo compiles one graph at a time.
    """
    saved = {op: dict(op.py_kernels) for op in OVERRIDES}
    try:
        for op, function in OVERRIDES.items():
            _set_kernels(op, saved[op] | dict.fromkeys(_KEYS, function))
        yield
    finally:
        for op, kernels in saved.items():
            _set_kernels(op, kernels)


def _set_kernels(op: Any, kernels: dict[Any, Callable[..., Any]]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()
