"""What happens to an op that the device lacks: it raises an error, unless the user has let it run on this machine."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tensord.spec.errors import MissingKernelError
from tensord.torch._device import calls
from tensord.torch._device.targets import is_on_device

_ADVICE = "to run it on this machine, call it inside `with tensord.torch.local_fallback():`"

# The list of each open `local_fallback` block.
_open_blocks: ContextVar[tuple[list[str], ...]] = ContextVar("the blocks of local_fallback", default=())


@contextlib.contextmanager
def local_fallback() -> Iterator[list[str]]:
    """Let the ops that the device lacks run on this machine's CPU, within this block and on this thread.

    Each call of such an op downloads its operands and uploads its results. The block yields the names of the ops that
    have run locally, and warns once about each.
    """
    names: list[str] = []
    token = _open_blocks.set((*_open_blocks.get(), names))
    try:
        yield names
    finally:
        _open_blocks.reset(token)


def run_missing(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], cause: MissingKernelError | None) -> Any:
    """Run an op locally if that is allowed, and otherwise raise an error. `cause` is the error of its lowering."""
    name, blocks = _public_name(op), _open_blocks.get()
    reason = cause.detail.removesuffix(f"\n  {_ADVICE}") if cause else f"there is no kernel for {op.name()}"
    problem = f"tensord cannot run {name}: {reason}"
    if op.is_view or torch.Tag.inplace_view in op.tags:  # A copy could not share its operand's storage.
        raise MissingKernelError(problem) from None
    if not blocks or calls.tracer.get() is not None:  # The placeholders of a trace have no data to download.
        raise MissingKernelError(f"{problem}\n  {_ADVICE}") from None

    results = _run_locally(op, args, kwargs)
    is_new = name not in blocks[-1]
    for names in blocks:
        if name not in names:
            names.append(name)
    if is_new:
        warnings.warn(f"{name} ran on this machine, because {reason}", stacklevel=1)
    return results


def _public_name(op: Any) -> str:
    """Return the name under which users call an op, such as `torch.linalg.eig` for `aten::linalg_eig.out`."""
    name = op._opname
    if op.namespace == "aten" and not name.startswith("_"):
        family, _, member = name.partition("_")
        if family in ("fft", "linalg", "special") and hasattr(getattr(torch, family), member):
            return f"torch.{family}.{member}"
        for prefix, holder in ("torch", torch), ("torch.nn.functional", torch.nn.functional), ("Tensor", torch.Tensor):
            if hasattr(holder, name):
                return f"{prefix}.{name}"
    return f"torch.ops.{op.namespace}.{name}"


def _run_locally(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    leaves = tree_leaves((args, kwargs))
    remote = {id(x): x for x in leaves if is_on_device(x)}
    devices = [x for x in leaves if isinstance(x, torch.device)] + [x.device for x in remote.values()]
    local = {key: x.detach().cpu() for key, x in remote.items()}

    def to_local(x: Any) -> Any:
        return torch.device("cpu") if isinstance(x, torch.device) else local.get(id(x), x)

    with torch.no_grad(), torch._C._DisableAutocast():
        results = op(*tree_map(to_local, args), **tree_map(to_local, dict(kwargs)))

    # This also knows the ops that write to an argument without saying so in their schema, as batch norm does.
    schema = torch._C._SchemaInfo(op._schema)
    named = {**dict(zip([parameter.name for parameter in op._schema.arguments], args, strict=False)), **kwargs}
    written = [x for x in tree_leaves([x for name, x in named.items() if schema.is_mutable(name)]) if id(x) in remote]
    with torch._C._AutoDispatchBelowADInplaceOrView():
        for x in written:
            x.resize_(local[id(x)].shape).copy_(local[id(x)])

    originals = {id(local[id(x)]): x for x in written}
    return tree_map_only(torch.Tensor, lambda x: originals[id(x)] if id(x) in originals else x.to(devices[0]), results)
