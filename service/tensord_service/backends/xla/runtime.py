"""JAX: its device, its settings, and the way from nodes to arrays. Importing this module imports JAX."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from tensord.spec.dtypes import Array
from tensord.spec.errors import OutOfMemoryError, ServiceError, TensordError
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.tensor import TensorType
from tensord_service import descriptors
from tensord_service.backends.xla import ir, partition, replays
from tensord_service.backends.xla.buffer_pool import MAX_IDLE_BYTES, MIN_POOLED_BYTES, OutputPool, PooledAllocation
from tensord_service.backends.xla.cache import Cache, Entry
from tensord_service.backends.xla.computation import Check, Computation, Graph
from tensord_service.backends.xla.lowerings import LOWERINGS
from tensord_service.backends.xla.lowerings.table import Native
from tensord_service.backends.xla.replays import Launch, Replay
from tensord_service.dispatch import hooks
from tensord_service.dispatch.allocations import Allocation, MemoryCounter

_OPTIONS = {
    # The algebraic simplifier takes floats for real numbers: log(exp(x)) becomes x, and x / y becomes x * (1 / y).
    "xla_disable_hlo_passes": "algsimp",
    # Or a fused chain of half precision would not be rounded after each op.
    "xla_allow_excess_precision": False,
    # On the CPU, YNNPACK gets the matrix products alone. Its `max`, in a reduction or fused into one, drops NaN.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Where the CPU has them. With the default of 256, a chain of exp and tanh takes twice as long.
    "xla_cpu_prefer_vector_width": 512,
}
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_NO_MEMORY = "the device xla has no memory for this now; try again, or ask for less"
_BASE_BYTES, _NODE_BYTES = 1 << 20, 32 << 10  # about what a neural network's executable takes on the CPU

_log = logging.getLogger("tensord")


class _Compiled(NamedTuple):
    executable: Any
    checks: list[Check]
    scratch: int  # the bytes of its temporaries


class Runtime:
    def __init__(self, usage: MemoryCounter, cache: Cache, output_pool: OutputPool) -> None:
        self._usage, self._cache, self._output_pool, self._device = usage, cache, output_pool, _first_device()
        self.platform: str = self._device.platform
        self._capacity = self.memory().get("total") or psutil.virtual_memory().total

    def memory(self) -> dict[str, int]:
        """Empty on the CPU."""
        figures = self._device.memory_stats() or {}
        if "bytes_limit" not in figures:
            return {}
        return {"total": figures["bytes_limit"], "available": figures["bytes_limit"] - figures["bytes_in_use"]}

    def can_fail(self, op: Op, arguments: Arguments) -> bool:
        return LOWERINGS[op.name].can_fail(arguments)

    def put(self, array: Array) -> Native:
        with self._settings(), _failing_at(None):
            return jax.device_put(array).block_until_ready()

    def run(self, values: Sequence[ir.Value], checked: list[ir.Node], *, is_last: bool) -> None:
        """Turn the values into leaves, and make the checks of `checked`, which is emptied.

        Unless this `is_last` in a program, so does any value on the way that may be read later, which would else be
        computed again.
        """
        nodes = [node for node in ir.walk([*[value.node for value in values], *checked]) if type(node) is not ir.Leaf]
        uses = Counter([id(operand) for node in nodes for operand in node.operands])
        wanted, pieces = set(map(id, values)), partition.pieces(nodes)
        del nodes, checked[:]  # so that what one piece leaves for the next is freed after that

        def is_output(value: ir.Value, inside: int) -> bool:
            if id(value) in wanted or inside < uses[id(value)]:
                return True
            return not is_last and (uses[id(value)] < value.uses or (value.holder and value.holder()) is not None)

        with self._settings():
            while pieces:
                self._run_piece(pieces.popleft(), is_output)

    def replay(self, replay: Replay, inputs: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
        def launch(recorded: Launch, arrays: Sequence[Native]) -> list[ir.Value]:
            with _failing_at(recorded.step):
                compiled, _ = self._cache.load(recorded.executable, hooks.request.get().check)
            return self._launch(recorded, compiled.executable, arrays)

        with self._settings():
            return replay.run(inputs, launch)

    def _run_piece(self, nodes: Sequence[ir.Node], is_output: Callable[[ir.Value, int], bool]) -> None:
        inside = Counter([id(operand) for node in nodes for operand in node.operands])
        alive = [value for node in nodes for ref in node.outputs if (value := ref()) and value.node is node]
        outputs = [value for value in alive if is_output(value, inside[id(value)])]
        self._require_room(nodes, outputs)
        caller = hooks.request.get()
        with _failing_at(nodes[-1].step):
            computation = Computation(nodes, outputs)
            recycled = [value.type for value in outputs if self._is_recycled(value.type)]
            inputs = [leaf.data for leaf in computation.leaves]
            create = partial(_new_entry, computation.graph, (inputs, computation.scalars, recycled))
            entry = self._cache.entry((caller.tenant, computation.key), create)
            (executable, checks, scratch), seconds = self._cache.load(entry, caller.check)
        judges = [(check.judge, nodes[check.position].step) for check in checks]
        types = [TensorType(value.type.shape, value.type.dtype) for value in outputs]
        launch = Launch(entry, computation.scalars, types, judges, scratch, nodes[-1].step)
        _report(nodes, seconds)
        for node in nodes:
            node.has_run = True
        results = self._launch(launch, executable, inputs)
        if recording := replays.current.get():
            recording.add(launch, computation.leaves, results)
        for value, result in zip(outputs, results, strict=True):
            value.become(result)

    def _launch(self, launch: Launch, executable: Any, inputs: Sequence[Native]) -> list[ir.Value]:
        if meter := hooks.meter.get():
            meter.reserve("xla", launch.scratch + sum([kind.nbytes for kind in launch.results]))
        with _failing_at(launch.step):
            donated = [self._spare(kind) for kind in launch.results if self._is_recycled(kind)]
            results, findings = jax.block_until_ready(executable(inputs, launch.scalars, donated))
        for (judge, step), found in zip(launch.checks, findings, strict=True):
            try:
                judge(*map(np.asarray, found))
            except TensordError as error:
                raise error.with_fields(step=step) from None
        leaves = []
        for kind, array in zip(launch.results, results, strict=True):
            if self._is_recycled(kind):
                allocation: Allocation = PooledAllocation(self._usage, self._output_pool, kind, array)
            else:
                allocation = Allocation(self._usage, kind.nbytes)
            if meter:
                meter.charge("xla", allocation)
            leaves.append(ir.placeholder(kind.shape, kind.dtype, array, allocation))
        return leaves

    def _is_recycled(self, kind: TensorType) -> bool:
        """On a GPU, XLA's own allocator reuses memory."""
        return self.platform == "cpu" and MIN_POOLED_BYTES <= kind.nbytes <= MAX_IDLE_BYTES

    def _spare(self, kind: TensorType) -> Native:
        found = self._output_pool.take(kind)
        return jax.numpy.zeros(kind.shape, kind.dtype) if found is None else found

    def _require_room(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> None:
        """XLA is not asked for what cannot fit: it may abort on such sizes, or take memory that the host lacks."""
        sized = [(node, kind) for node in nodes if node.kind != "broadcast_to" for kind in node.types]
        for node, kind in (*sized, *[(value.node, value.type) for value in outputs]):
            if kind.nbytes > self._capacity:
                raise OutOfMemoryError(_NO_MEMORY).with_fields(step=node.step)

    @contextmanager
    def _settings(self) -> Iterator[None]:
        """For this thread alone: an embedded service shares JAX with its caller, who may have set anything."""
        with (
            jax.enable_x64(True),
            jax.default_device(self._device),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.default_matmul_precision("highest"),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
        ):
            yield


def _first_device() -> Any:
    """A GPU if JAX has one. Left alone, JAX takes most of its memory, and only the environment can say otherwise."""
    is_ours = _PREALLOCATE not in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        return jax.local_devices()[0]
    finally:
        if is_ours:
            os.environ.pop(_PREALLOCATE, None)


def _new_entry(graph: Graph, arguments: Sequence[Sequence[Any]]) -> Entry:
    kinds = [[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays] for arrays in arguments]
    return Entry(partial(_compile, graph, kinds), _BASE_BYTES + len(graph.body) * _NODE_BYTES)


def _compile(graph: Graph, kinds: Sequence[Sequence[Any]]) -> _Compiled:
    # A new function each time, since JAX keeps an executable for as long as its function lives.
    function, checks = graph.function()
    (caller := hooks.request.get()).begin_long_op(has_work_limit=False)
    try:
        executable = jax.jit(function, donate_argnums=2, keep_unused=True).lower(*kinds).compile(_OPTIONS)
    finally:
        caller.end_long_op()
    return _Compiled(executable, checks, getattr(executable.memory_analysis(), "temp_size_in_bytes", 0))


@contextmanager
def _failing_at(step: int | None) -> Iterator[None]:
    try:
        yield
    except TensordError:
        raise
    except Exception as error:
        descriptors.raise_if_ran_out(error)
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise OutOfMemoryError(_NO_MEMORY).with_fields(step=step) from None
        _log.exception("A computation on xla failed")
        raise ServiceError("the service failed; its log has the cause").with_fields(step=step) from None


def _report(nodes: Sequence[ir.Node], seconds: float | None) -> None:
    """Each trace is told in its entry for the last op that it saw of these."""
    facts = {"nodes": len(nodes), "hits": int(seconds is None), "misses": int(seconds is not None)}
    for noted in {watcher: noted for node in nodes for watcher, noted in node.watchers.items()}.values():
        earlier = noted.get("xla", {})
        now = {**facts, "compile_seconds": seconds or 0.0}
        noted["xla"] = {name: earlier.get(name, 0) + amount for name, amount in now.items()}
