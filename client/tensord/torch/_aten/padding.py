"""The backward pass of replication padding. PyTorch decomposes the forward pass, and the other modes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensord.torch._aten.interpolation import add_along


def _replication_backward(grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    result = grad.to(torch.promote_types(grad.dtype, torch.float32))
    for dim, before in zip(reversed(range(x.ndim)), padding[::2], strict=False):
        sources = (torch.arange(grad.shape[dim], device=grad.device) - before).clamp(0, x.shape[dim] - 1)
        result = add_along(result, dim, sources, x.shape[dim])
    return result.to(grad.dtype)


DECOMPOSITIONS = {
    getattr(torch.ops.aten, f"replication_pad{dims}d_backward").default: _replication_backward for dims in (1, 2, 3)
}
