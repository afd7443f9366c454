"""The decompositions that express an op without a lowering in ops that have one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tensord.torch._aten import (
    attention,
    factories,
    grid_sampling,
    interpolation,
    losses,
    normalization,
    padding,
    random,
    reparameterization,
    segments,
)
from tensord.torch._aten.operand_dtypes import with_checked_operands
from tensord.torch._aten.overrides import OVERRIDES
from tensord.torch._aten.table import TABLE

aten = torch.ops.aten


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions([aten.rrelu_with_noise_backward])}
    for module in (factories, random, reparameterization, segments):
        table |= module.DECOMPOSITIONS
    for module in (attention, grid_sampling, interpolation, losses, normalization, padding):
        table |= module.DECOMPOSITIONS
    table |= OVERRIDES
    return {op: with_checked_operands(op, function) for op, function in table.items() if op not in TABLE}
