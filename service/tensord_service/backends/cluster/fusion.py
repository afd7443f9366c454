"""Fuse each chain of tasks on one chunk, because Dask's overhead for a task is about the cost of the op itself."""

from collections import Counter
from collections.abc import Collection, Mapping
from graphlib import TopologicalSorter
from typing import Any

from dask._task_spec import convert_legacy_graph
from dask.task_spec import Task, TaskRef

from tensord_service.backends.cluster.chunks import is_unique_name

_MAX_CHAIN_LENGTH = 16  # a fused task is a nested call, and cannot be cancelled halfway


def fused(graph: Mapping[Any, Any], outputs: Collection[Any]) -> dict[Any, Any]:
    """Return the graph with its chains fused. Dask's own fusion would add an alias task for each chain."""
    tasks = convert_legacy_graph(graph)
    readers = Counter([*outputs, *[key for task in tasks.values() for key in task.dependencies]])
    lengths: dict[Any, int] = {}
    for key in TopologicalSorter({key: task.dependencies for key, task in tasks.items()}).static_order():
        task = tasks.get(key)
        if not (type(task) is Task and is_unique_name(key[0]) and len(task.dependencies) <= 3):
            continue
        uses = Counter([arg.key for arg in task.args if isinstance(arg, TaskRef)])
        for earlier in [
            source for source in uses if uses[source] == readers[source] == 1 and type(tasks.get(source)) is Task
        ]:
            length = lengths.get(earlier, 1) + lengths.get(key, 1)
            is_linear = len(task.dependencies) == 1 or tasks[earlier].dependencies <= task.dependencies
            if is_linear and length <= _MAX_CHAIN_LENGTH:
                tasks[key], lengths[key] = tasks[key].substitute({earlier: tasks.pop(earlier)}), length
    return dict(tasks)
