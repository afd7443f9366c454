"""A task costs Dask about as much as an op on a chunk costs a worker. So a chain of tasks on one chunk becomes one."""

from collections import Counter
from collections.abc import Collection, Mapping
from graphlib import TopologicalSorter
from typing import Any

from dask._task_spec import convert_legacy_graph
from dask.task_spec import Task, TaskRef

from tensord_service.backends.cluster.chunks import is_own

_LONGEST = 16  # a chain nests, and cannot be stopped halfway


def fused(graph: Mapping[Any, Any], wanted: Collection[Any]) -> dict[Any, Any]:
    """Dask's own fusion would add a task for each chain's name."""
    tasks = convert_legacy_graph(graph)
    readers = Counter([*wanted, *[key for task in tasks.values() for key in task.dependencies]])
    lengths: dict[Any, int] = {}
    for key in TopologicalSorter({key: task.dependencies for key, task in tasks.items()}).static_order():
        task = tasks.get(key)
        if not (type(task) is Task and is_own(key[0]) and len(task.dependencies) <= 3):
            continue
        given = Counter([own.key for own in task.args if isinstance(own, TaskRef)])
        for earlier in [own for own in given if given[own] == readers[own] == 1 and type(tasks.get(own)) is Task]:
            length = lengths.get(earlier, 1) + lengths.get(key, 1)
            is_in_line = len(task.dependencies) == 1 or tasks[earlier].dependencies <= task.dependencies
            if is_in_line and length <= _LONGEST:
                tasks[key], lengths[key] = tasks[key].substitute({earlier: tasks.pop(earlier)}), length
    return dict(tasks)
