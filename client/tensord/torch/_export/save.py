"""`tensord.torch.save`, which turns a module into a saved program."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensord._client.saved_programs import SavedProgram
from tensord._lazy import export, scopes
from tensord._lazy.session import Device
from tensord._namespace.explanation import placeholder
from tensord._namespace.transfers import asarray
from tensord.spec.errors import InvalidArgumentError, error_prefix, show
from tensord.spec.names import validate_name
from tensord.spec.ops.creation import full
from tensord.spec.symbolic.values import is_symbolic
from tensord.spec.tensor import Tensor
from tensord.torch._arrays import dtype_of, to_numpy
from tensord.torch._aten import evaluate
from tensord.torch._device.targets import target_of
from tensord.torch._export import examples, names
from tensord.torch._export.capture import capture, split_placeholders
from tensord.torch._export.size_one import size_one_conditions
from tensord.torch._export.sizes import Sizes, expression_of
from tensord.torch._export.store import store
from tensord.torch._export.weights import device_of, group_tied, weights_of
from tensord.torch._services import find_device

aten = torch.ops.aten
_MAX_INLINE_BYTES = 1 << 10  # A tensor that `forward` creates from Python data is part of the program up to this size.


def save(
    name: str,
    module: torch.nn.Module,
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> SavedProgram:
    """Save a module as a program that needs no PyTorch, with each weight as the named tensor `NAME.KEY`.

    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export.export`. The program goes to the service and the
    device that the module is on, or else to the current connection. If this fails, an earlier program stays as it was.
    """
    validate_name(name, "saved program")
    module = getattr(module, "_orig_mod", module)  # `torch.compile` wraps a module.
    args, kwargs = (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {})
    state = weights_of(module)
    if empty := [weight.keys[0] for weight in state if weight.tensor.is_meta]:
        raise InvalidArgumentError(
            f"the weight {empty[0]} is on the meta device; bind it with tensord.torch.load first"
        )

    torch_device = device_of([x.tensor for x in state] or _tensors_in((args, kwargs)))
    device = find_device(None, None, None) if torch_device is None else target_of(torch_device).device
    traced_on = None if torch_device is None else "cpu"  # A module on the device is traced as if it were on the CPU.
    with torch.no_grad(), error_prefix(show(name)):
        args, kwargs, dynamic_shapes = examples.prepare(module, args, kwargs, dynamic_shapes, traced_on)
        exported = capture(module, args, kwargs, dynamic_shapes)
        lifted, arguments = split_placeholders(exported)
        inputs = _tensor_inputs(arguments, names.input_names(module, args, kwargs))
        sizes = Sizes(exported, {key: node.meta["val"] for key, node in inputs.items()})
        for condition in size_one_conditions(exported, module, pytree.tree_leaves((args, kwargs)), sizes.may_be_one()):
            sizes.require(condition)

        named = [(x.keys[0], x.tensor) for x in state] + [x for x in lifted.values() if not _is_inline(*x)]
        weights = {validate_name(f"{name}.{x.keys[0]}"): x.tensor for x in group_tied(named)}
        if torch_device is not None:
            target_of(torch_device).stream.run()
        with device.session.tracing(), scopes.suspended():
            values = _weight_values(lifted, weights, device)
            for key, node in inputs.items():
                shape = [sizes.size(expression_of(size)) for size in node.meta["val"].shape]
                values[node] = placeholder(key, shape, dtype_of(node.meta["val"].dtype), device=device)
            checks: list[Tensor] = []
            with sizes.deciding_branches():
                results = _trace(exported, values, sizes, device, checks)
            outputs = zip(names.output_names(exported.call_spec.out_spec, list(inputs)), results, strict=True)
            traced, body = export.encode(
                device.session,
                [values[node] for node in inputs.values()],
                {key: _as_tensor(x, device) for key, x in outputs if x is not None},
                checks=checks,
                guards=sizes.guards(),
            )
        return store(name, traced, body, weights, device)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _tensor_inputs(arguments: Sequence[Node], keys: Sequence[str]) -> dict[str, Node]:
    """Return the arguments that are tensors. Export has made constants of the others."""
    values = {key: node.meta.get("val") for key, node in zip(keys, arguments, strict=True)}
    if numbers := [key for key, x in values.items() if isinstance(x, torch.SymInt)]:
        raise InvalidArgumentError(f"only a tensor can vary between calls, so pass {numbers[0]} as one")
    return {key: node for key, node in zip(keys, arguments, strict=True) if isinstance(values[key], torch.Tensor)}


def _is_inline(key: str, x: torch.Tensor) -> bool:
    return "lifted_tensor_" in key and x.nbytes <= _MAX_INLINE_BYTES


def _weight_values(
    lifted: Mapping[Node, tuple[str, torch.Tensor]], weights: Mapping[str, torch.Tensor], device: Device
) -> dict[Node, Any]:
    """Give each weight's node a placeholder that stands for its named tensor, which is not stored yet."""
    by_id = {}
    for number, (name, x) in enumerate(weights.items()):
        by_id[id(x)] = value = placeholder(f"_weight_{number}", x.shape, dtype_of(x.dtype), device=device)
        value._current_value().stored_as = name  # type: ignore[attr-defined]
    return {
        node: by_id[id(x)] if id(x) in by_id else asarray(to_numpy(x), device=device) for node, (_, x) in lifted.items()
    }


def _trace(
    exported: ExportedProgram, values: dict[Node, Any], sizes: Sizes, device: Device, checks: list[Tensor]
) -> list[Any]:
    """Record the graph's steps, and return its results."""
    for node in exported.graph.nodes:
        example = node.meta.get("val")
        if node.op == "output" or node in values:
            continue
        if node.op == "placeholder":
            values[node] = example
        elif node.target is aten._assert_scalar.default:
            sizes.require(expression_of(torch.fx.map_arg(node.args[0], lambda x: x.meta["val"])))
        elif isinstance(example, torch.SymFloat):
            values[node] = sizes.floating(expression_of(example), device)
        elif isinstance(example, torch.SymInt | torch.SymBool):
            values[node] = sizes.size(expression_of(example))
        else:
            operands = {x: values[x] for x in node.all_input_nodes}
            if torch.Tag.pointwise in getattr(node.target, "tags", ()):  # Their lowerings may branch on a number.
                operands |= {x: _as_tensor(size, device) for x, size in operands.items() if is_symbolic(size)}
            values[node] = evaluate(node, operands, device, checks)
    return list(torch.fx.map_arg(exported.graph.output_node().args[0], values.__getitem__))


def _as_tensor(x: Any, device: Device) -> Any:
    return full((), x, device=device) if is_symbolic(x) or isinstance(x, int | float) else x
