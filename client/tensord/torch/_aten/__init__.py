"""PyTorch's Core ATen ops, written in ours."""

from tensord.torch._aten import (
    indexing,  # noqa: F401  # they fill the table
    manipulation,  # noqa: F401  # they fill the table
    neural,  # noqa: F401  # they fill the table
    pointwise,  # noqa: F401  # they fill the table
    reductions,  # noqa: F401  # they fill the table
)
from tensord.torch._aten.constant_folding import fold_scales, of_weights_alone
from tensord.torch._aten.decompositions import decompositions
from tensord.torch._aten.overrides import composite_overrides
from tensord.torch._aten.table import Check, check_graph, evaluate, origin

__all__ = [
    "Check", "check_graph", "composite_overrides", "decompositions", "evaluate", "fold_scales", "of_weights_alone",
    "origin",
]  # fmt: skip
