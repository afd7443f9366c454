"""Run a graph of Core ATen ops on a service, with one program for each version of its weights and each input size."""

import bisect
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tensord._lazy import scopes
from tensord._lazy.failures import copy_error
from tensord._lazy.graph import next_number
from tensord._lazy.tensor import RemoteTensor
from tensord._lazy.tracing import TracedProgram
from tensord._namespace.explanation import placeholder
from tensord._namespace.transfers import sync
from tensord.spec.errors import MissingKernelError, RefExpiredError, RefLostError, TensordError
from tensord.spec.ops.views import permute_dims
from tensord.spec.tensor import Tensor
from tensord.torch._arrays import TORCH_DTYPES, dim_order, dtype_of, to_numpy, to_torch
from tensord.torch._aten import evaluate, origin
from tensord.torch._compile.constant_folding import constant_nodes, fold_scales
from tensord.torch._compile.overlap import refuse_overlapping_writes
from tensord.torch._compile.views import SharedBases, base_of
from tensord.torch._compile.weights import Weight, WeightCache

_MAX_PROGRAMS = 64  # the most programs cached for one model; each takes about a kilobyte per step
_SMALL_BYTES = 64 << 10


class RemoteGraph:
    """The callable that replaces a compiled graph. It uploads changed weights, and then runs a cached program."""

    def __init__(
        self,
        module: GraphModule,
        weights: Collection[int],
        written: Collection[int],
        find_cache: Callable[[], WeightCache],
    ) -> None:
        """`weights` has the positions of the arguments to keep on the service, and `written` of those it mutates."""
        arguments = module.graph.find_nodes(op="placeholder")
        attributes = module.graph.find_nodes(op="get_attr")
        self._arguments = arguments
        self._find_cache = find_cache
        self._written = written
        self._weights = [position for position, node in enumerate(arguments) if position in weights and node.users]
        self._constants = [operator.attrgetter(node.target)(module) for node in attributes]
        self.weights: list[Node] = [*[arguments[position] for position in self._weights], *attributes]
        self.inputs = {
            position: node for position, node in enumerate(arguments) if position not in weights and node.users
        }
        fold_scales(module.graph, self.weights)
        self.results: Sequence[Any] = module.graph.output_node().args[0]
        self.shared_bases = SharedBases(self.results)

        strided = module.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
        bases = {base_of(node) for node in strided if node.args[3:] and node.args[3] is not None}
        self._as_strided_bases = [position for position, node in enumerate(arguments) if node in bases]

        # Nodes that depend only on weights are computed once. Those that read no tensor are cheaper to recompute.
        constant, self.foldable = constant_nodes(module.graph, self.weights)
        steps = [node for node in module.graph.nodes if node.op == "call_function"]
        self.constant_steps = [node for node in steps if node in constant]
        self.dynamic_steps = [node for node in steps if node not in self.foldable]
        self.models: dict[Hashable, _Model] = {}

    def __call__(self, *arguments: Any) -> list[Any]:
        if self._written:
            refuse_overlapping_writes(arguments, self._written)
        # Dynamo has no guard on a storage offset.
        if any(arguments[position].storage_offset() for position in self._as_strided_bases):
            raise MissingKernelError("tensord lacks as_strided of a part of a tensor; clone the part first")

        cache = self._find_cache()
        try:
            return self._run(cache, arguments)
        except (RefLostError, RefExpiredError):  # the service has restarted, or this machine slept
            with cache.lock:
                cache.clear()
        return self._run(cache, arguments)

    def _run(self, cache: WeightCache, arguments: Sequence[Any]) -> list[Any]:
        inputs = {node: arguments[position] for position, node in self.inputs.items()}
        sizes = tuple([x.shape if isinstance(x, torch.Tensor) else x for x in inputs.values()])
        with cache.lock, scopes.suspended():
            weights = cache.current([*[arguments[position] for position in self._weights], *self._constants])
            model = self.models.get((cache, weights)) or _Model(self, cache, weights)
            program = model.programs.pop(sizes, None) or _Program(self, cache, model.folded, inputs)
            model.programs[sizes] = program
            if len(model.programs) > _MAX_PROGRAMS:
                del model.programs[next(iter(model.programs))]
        return program.run(dict(zip(self._arguments, arguments, strict=True)))


class _Model:
    """A graph with one version of its weights. Two modules of one class share the graph, but each has its own model."""

    def __init__(self, graph: RemoteGraph, cache: WeightCache, weights: tuple[Weight, ...]) -> None:
        values: dict[Node, Any] = {node: weight.remote for node, weight in zip(graph.weights, weights, strict=True)}
        checks: list[Tensor] = []
        with cache.device.session.tracing():
            for node in graph.constant_steps:
                values[node] = evaluate(node, values, cache.device, checks)
        used = [
            node for node in graph.foldable if node in graph.shared_bases.needed or node.users.keys() - graph.foldable
        ]
        self.folded = {node: _materialized(values[node]) for node in used}
        del values

        if tensors := [x for x in (*self.folded.values(), *checks) if isinstance(x, RemoteTensor)]:
            sync(*tensors)

        self.programs: dict[Hashable, _Program] = {}
        self._models, self._key = graph.models, (cache, weights)
        self._models[self._key] = self
        for weight in weights:
            weight.users.add(self)

    def drop(self) -> None:
        self._models.pop(self._key, None)


def _materialized(x: Any) -> Any:
    """Copy a small view, which would otherwise be a step of every call. A large view is kept, to save memory."""
    return x.copy() if isinstance(x, RemoteTensor) and x.nbytes <= _SMALL_BYTES else x


class _Program:
    """A model traced for one set of input sizes."""

    def __init__(
        self, graph: RemoteGraph, cache: WeightCache, folded: dict[Node, Any], inputs: dict[Node, Any]
    ) -> None:
        device, values = cache.device, {**folded, **inputs}
        self._nodes, self._starts = graph.dynamic_steps, []
        for node, x in inputs.items():
            if isinstance(x, torch.Tensor):
                values[node] = placeholder(node.name, tuple(x.shape), dtype_of(x.dtype), device=device)

        checks: list[Tensor] = []
        with device.session.tracing():
            for node in self._nodes:
                self._starts.append(next_number())
                values[node] = evaluate(node, values, device, checks)
            checked = [x._current_value() for x in checks]  # type: ignore[attr-defined]

            self._views = graph.shared_bases.overlapping(values)
            self._results = [values[node] if isinstance(node, Node) else node for node in graph.results]
            self._fetched: dict[Node, _Result] = {}
            for position, (node, x) in enumerate(zip(graph.results, self._results, strict=True)):
                if isinstance(x, RemoteTensor):
                    self._results[position] = node
                    source = self._views[node][0] if node in self._views else node
                    if source.op != "placeholder" and source not in self._fetched:
                        self._fetched[source] = _Result(values[source], source.meta["val"])

        outputs = [*[result.value for result in self._fetched.values()], *checked]
        self._traced = TracedProgram(outputs) if outputs else None
        self._device = device

    def run(self, inputs: dict[Node, Any]) -> list[Any]:
        values = dict(inputs)
        if self._traced:
            arrays = {node.name: to_numpy(x) for node, x in inputs.items() if node.name in self._traced.placeholders}
            outputs, seen = self._send(self._traced, arrays), set()
            for node, result in self._fetched.items():
                array = outputs[name := result.value.name]
                values[node] = result.restored(array.copy() if name in seen else array)  # results must not share memory
                seen.add(name)
            values |= {node: view(values[base]) for node, (base, view) in self._views.items()}
        return [values[result] if isinstance(result, Node) else result for result in self._results]

    def _send(self, traced: TracedProgram, arrays: dict[str, Any]) -> dict[str, Any]:
        """Run the program. An error names the PyTorch op and the source line of the step that failed."""
        try:
            return traced.run(arrays, self._device, scopes.current())
        except TensordError as error:
            if error.step is None or error.step >= len(traced.steps):
                raise
            node = self._nodes[max(bisect.bisect(self._starts, traced.steps[error.step].number) - 1, 0)]
            raise copy_error(error, f"{error.detail}\n  in {origin(node)}") from None


class _Result:
    """A result to download. Its dims are sent in PyTorch's memory order, so that `view` works as in eager mode."""

    def __init__(self, x: RemoteTensor, example: torch.Tensor) -> None:
        order = dim_order(example)
        is_plain = [dim for dim in order if x.shape[dim] > 1] == [dim for dim in range(x.ndim) if x.shape[dim] > 1]
        self._inverse_order = None if is_plain else sorted(range(x.ndim), key=order.__getitem__)
        self.value = (x if is_plain else permute_dims(x, order))._current_value()  # type: ignore[attr-defined]
        self._device, self._dtype = example.device, TORCH_DTYPES[x.dtype]

    def restored(self, array: Any) -> torch.Tensor:
        return to_torch(array.transpose(self._inverse_order) if self._inverse_order else array).to(
            self._device, self._dtype
        )
