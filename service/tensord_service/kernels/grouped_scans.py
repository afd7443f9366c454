"""The rewrite that gives the five scans their `by` argument, so that no backend's kernel has to know about groups."""

import functools
from collections.abc import Callable

from tensord.spec.ops import BACKEND_OPS
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.ops.groups import GroupedRows
from tensord.spec.sizes import wrap_dim
from tensord.spec.tensor import Tensor
from tensord_service.dispatch.dispatcher import Dispatcher


def register(dispatcher: Dispatcher) -> None:
    for op in BACKEND_OPS:
        if Tag.SCAN in op.tags:
            dispatcher.register_rewrite(op, _if_grouped)


def _if_grouped(op: Op, arguments: Arguments) -> Callable[[], tuple[Tensor, ...]] | None:
    return None if arguments["by"] is None else functools.partial(scan_groups, op, arguments)


def scan_groups(op: Op, arguments: Arguments) -> tuple[Tensor, ...]:
    """Sort the rows by group, scan each group as a segment, and restore the order of the rows."""
    op.rule(**arguments)  # The planner leaves the checks of a rewritten call to the ops that replace it.
    x = arguments["x"]
    rows = GroupedRows(x, wrap_dim(arguments["dim"], x.shape), arguments["by"])
    reset = rows.restarts(arguments["reset"], reverse=arguments["reverse"])
    values, *indices = op.bind({**arguments, "x": rows.sort(x), "reset": reset, "by": None})
    return rows.restore(values), *map(rows.restore_indices, indices)
