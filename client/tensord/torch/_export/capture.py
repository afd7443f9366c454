"""Capture a module with `torch.export`, as a graph of the table's ops."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.nn.utils.stateless import _reparametrize_module

from tensord.spec.errors import InvalidArgumentError, MissingKernelError
from tensord.torch._aten import TABLE, check_graph, decompositions, origin
from tensord.torch._aten.graphs import is_random
from tensord.torch._device.targets import is_on_device
from tensord.torch._export.weights import attributes_of, weights_of

aten = torch.ops.aten
_EVAL_ADVICE = "if it is in training mode, call module.eval() first"


def capture(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    """Export the module, and refuse what a saved program cannot do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch warns about its own code.
        with _weights_on_cpu(module) as originals:
            exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)

        # A decomposition may give other strides than the op that was traced, and a later `view` would then fail.
        for node in exported.graph.find_nodes(op="call_function", target=aten.view.default):
            node.target = aten.reshape.default
        exported.graph_module.recompile()
        composites = {op: function for op, function in torch.export.default_decompositions().items() if op not in TABLE}
        exported = exported.run_decompositions(composites | decompositions())
    exported = _remove_effect_tokens(exported)  # They order the checks of linear algebra, which run in order anyway.

    for tensors in (exported.state_dict, exported.constants):
        tensors.update({key: originals[key] for key in tensors.keys() & originals.keys()})
    for node in exported.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        exported.graph.erase_node(node)  # It asserts a dtype, and those of a program's inputs are fixed.
    _keep_dynamic_dims(exported.graph)
    _refuse_writes(exported)
    for node in exported.graph.nodes:
        if is_random(node):
            raise InvalidArgumentError(
                f"a saved program cannot be random, and the module calls {origin(node)}; {_EVAL_ADVICE}"
            )
        if free_unbacked_symbols(node.meta.get("val")):
            raise MissingKernelError(
                f"the sizes in a saved program cannot depend on data, as in {origin(node)}; use torch.where instead"
            )
    check_graph(exported.graph, "a saved program cannot use them")
    exported.graph_module.recompile()
    return exported


@contextlib.contextmanager
def _weights_on_cpu(module: torch.nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Put fake CPU tensors in place of those on the device, whose kernels bypass export. Yield the originals by key."""
    originals: dict[str, torch.Tensor] = {}
    fakes: dict[str, torch.Tensor] = {}
    mode = FakeTensorMode()
    for x, keys in (*weights_of(module), *attributes_of(module)):
        if is_on_device(x):
            with mode:
                fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
                fake = torch.nn.Parameter(fake, x.requires_grad) if isinstance(x, torch.nn.Parameter) else fake
            originals |= dict.fromkeys(keys, x)
            fakes |= dict.fromkeys(keys, fake)
    with _reparametrize_module(module, fakes):
        yield originals


def _keep_dynamic_dims(graph: Graph) -> None:
    """Have each `squeeze` remove only the dims that it removed when traced, since a program's ranks are fixed."""
    for node in graph.find_nodes(op="call_function", target=aten.squeeze.dims):
        shape = node.args[0].meta["val"].shape
        node.update_arg(1, [dim for dim in node.args[1] if shape and statically_known_true(shape[dim] == 1)])


def _refuse_writes(exported: ExportedProgram) -> None:
    written = [x.target for x in exported.graph_signature.output_specs if x.kind is not OutputKind.USER_OUTPUT]
    if written:
        listed = ", ".join(map(str, written[:5])) + ", ..." * (len(written) > 5)
        raise InvalidArgumentError(
            f"a saved program cannot change its inputs or weights, and the module writes to {listed}; {_EVAL_ADVICE}"
        )


def split_placeholders(exported: ExportedProgram) -> tuple[dict[Node, tuple[str, torch.Tensor]], list[Node]]:
    """Return the placeholders of the weights, each with its key and its tensor, and those of the arguments' leaves."""
    tensors: Mapping[str, Any] = {**exported.state_dict, **exported.constants}
    weights, inputs = {}, []
    for node, spec in zip(
        exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True
    ):
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(node)
        elif isinstance(tensors.get(spec.target), torch.Tensor):
            weights[node] = spec.target, tensors[spec.target]
        else:
            raise MissingKernelError(f"a saved program cannot hold {spec.target or node.name}, which is not a tensor")
    return weights, inputs
