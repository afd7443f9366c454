"""Capture a module with `torch.export`, as a graph of the table's ops."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree

from tensord.spec.errors import InvalidArgumentError, MissingKernelError
from tensord.torch._aten import TABLE, check_graph, composite_overrides, decompositions, origin
from tensord.torch._aten.graphs import is_random

aten = torch.ops.aten
_EVAL_ADVICE = "if it is in training mode, call module.eval() first"


def capture(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    """Export the module, and refuse what a saved program cannot do."""
    with composite_overrides(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch warns about its own code.
        exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)

        # A decomposition may give other strides than the op that was traced, and a later `view` would then fail.
        for node in exported.graph.find_nodes(op="call_function", target=aten.view.default):
            node.target = aten.reshape.default
        exported.graph_module.recompile()
        composites = {op: function for op, function in torch.export.default_decompositions().items() if op not in TABLE}
        exported = exported.run_decompositions(composites | decompositions())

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


def agrees_with_module(exported: ExportedProgram, module: torch.nn.Module, leaves: Sequence[Any]) -> bool:
    """Return whether the graph and the module give the same results for arguments with these leaves."""
    weights, inputs = split_placeholders(exported)
    values = {node: x for node, (_, x) in weights.items()} | dict(zip(inputs, leaves, strict=True))
    args, kwargs = pytree.tree_unflatten(leaves, exported.call_spec.in_spec)
    try:
        with warnings.catch_warnings(action="ignore"):
            results = exported.graph_module(*[values[node] for node in exported.graph.find_nodes(op="placeholder")])
            expected = pytree.tree_leaves(module(*args, **kwargs))
        return all(_is_close(x, y) for x, y in zip(results, expected, strict=True))
    except MissingKernelError:
        raise
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ZeroDivisionError):
        return False  # One of them does not work at these sizes.


def _is_close(x: Any, y: Any) -> bool:
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return type(x) is type(y) and x == y
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        return False
    if not x.numel() or not (x.is_floating_point() or x.is_complex()):
        return bool((x == y).all())
    tolerance = torch.finfo(x.dtype).eps ** 0.5  # The graph's decompositions round differently.
    scale = float(y.abs().nan_to_num(0, 0).max())
    return bool(torch.isclose(x, y, rtol=0, atol=tolerance * scale, equal_nan=True).all())
