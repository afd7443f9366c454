"""Turn the graph that Dynamo captured into a function that runs it on a service."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import SyntheticBaseAOTInput, ViewBaseAOTInput
from torch._functorch.aot_autograd import make_boxed_func

from tensord._client.service import Service, connect, current_service
from tensord.spec.errors import InvalidArgumentError, show
from tensord.torch._aten import check_graph, composite_overrides, decompositions
from tensord.torch._compile.autograd import (
    GradientGuard,
    detach_results,
    refuse_tracked_writes,
    refuse_unfinished_transforms,
)
from tensord.torch._compile.graphs import RemoteGraph
from tensord.torch._compile.overlap import overlap_error
from tensord.torch._compile.weights import WeightCache, cache_of

_OPTIONS = ("url", "api_key", "device")


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, str | None] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph for inference. `options` may have `url`, `api_key` and `device`, with the defaults of `connect`.

    `mode` tunes PyTorch's own compiler, and means nothing here.
    """
    find_cache = _cache_finder(options or {})

    def compiler(aten_graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        # PyTorch merges inputs that overlap, and would later reuse that graph for inputs that overlap differently.
        sources = [node.meta.get("desc") for node in aten_graph.graph.find_nodes(op="placeholder")]
        if any(isinstance(source, SyntheticBaseAOTInput | ViewBaseAOTInput) for source in sources):
            raise overlap_error()

        check_graph(aten_graph.graph)
        metadata = torch._guards.TracingContext.get().fw_metadata
        written = {position for position, info in enumerate(metadata.input_info) if info.mutates_data}
        weights = set(metadata.static_input_indices) - written
        return make_boxed_func(RemoteGraph(aten_graph, weights, written, find_cache))

    refuse_tracked_writes(graph, example_inputs)
    refuse_unfinished_transforms(graph)
    detached = detach_results(graph)
    with composite_overrides():
        compiled = aot_autograd(fw_compiler=compiler, decompositions=decompositions())(graph, example_inputs)
    return GradientGuard(compiled, graph, detached)


def _cache_finder(options: Mapping[str, str | None]) -> Callable[[], WeightCache]:
    """Check the options, and return a function that finds the weight cache of the service and device they name."""
    for name, value in options.items():
        if name not in _OPTIONS:
            raise InvalidArgumentError(f"there is no option {show(name)}; tensord takes {', '.join(_OPTIONS)}")
        if not isinstance(value, str | None):
            raise InvalidArgumentError(f"the option {name} is a {type(value).__name__}, but should be text")
    url, key, device = map(options.get, _OPTIONS)

    def find() -> WeightCache:
        service = current_service() if url is None and key is None else _connected(url, key)
        return cache_of(service._session().device(device or service.device))

    return find


@functools.cache
def _connected(url: str | None, key: str | None) -> Service:
    """Return one connection for all graphs with these options, so that they share their weights."""
    return connect(url, api_key=key)
