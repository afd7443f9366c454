"""PyTorch ops that the ATen table can never have."""

import torch


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


for op in (doubled, halved):
    op.register_fake(lambda x: torch.empty_like(x))
