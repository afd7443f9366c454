"""The `profile` mode. Its report is a document of Chrome's trace event format, which Perfetto opens."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from tensord.spec.ops.definition import Arguments, Op
from tensord_service.dispatch import tracing
from tensord_service.dispatch.tensor import Tensor


class Profile:
    """Measures the time and the bytes of each op, waiting for its device before and after."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._epoch = time.time_ns() - time.perf_counter_ns()  # so that the events of several requests line up

    def handle(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        operands = op.operands(arguments)
        _wait(operands)
        started = time.perf_counter_ns()
        results = op.bind(arguments)
        _wait(results)
        nanoseconds = time.perf_counter_ns() - started

        shared = {x.allocation for x in operands}
        sizes = {
            "input_bytes": sum([x.nbytes for x in operands]),
            "output_bytes": sum([x.nbytes for x in results]),
            "allocated_bytes": sum([new.size for new in {x.allocation for x in results} - shared if new]),
        }
        self._totals[op.name].update({"count": 1, "seconds": nanoseconds / 1e9, **sizes})
        span = {"ph": "X", "pid": 1, "tid": 1, "ts": (self._epoch + started) / 1e3, "dur": nanoseconds / 1e3}
        device = next((x.device for x in (*results, *operands)), "")
        self._events.append({"name": op.name, "cat": device, **span, "args": {"step": tracing.step.get(), **sizes}})
        return results

    def report(self) -> dict[str, Any]:
        return {"ops": self._totals, "traceEvents": self._events}


def _wait(tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        x.wait()
