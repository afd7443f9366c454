"""Lowerings from PyTorch's Core ATen ops to tensord's ops."""

# Importing these modules registers their lowerings.
from tensord.torch._aten import (  # noqa: F401
    activations,
    bessel,
    checks,
    complex_numbers,
    convolution,
    ctc,
    distances,
    embeddings,
    factories,
    fft,
    gamma,
    histograms,
    indexing,
    linalg,
    manipulation,
    neural,
    pointwise,
    pooling,
    products,
    random,
    recurrent,
    reductions,
    rejection_sampling,
    scatter_reductions,
    searching,
    solvers,
    special,
)
from tensord.torch._aten.decompositions import decompositions
from tensord.torch._aten.graphs import check_graph, evaluate, origin
from tensord.torch._aten.overrides import composite_overrides
from tensord.torch._aten.table import TABLE

__all__ = [
    "TABLE",
    "check_graph",
    "composite_overrides",
    "decompositions",
    "evaluate",
    "origin",
]  # fmt: skip
