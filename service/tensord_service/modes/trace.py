"""The `trace` mode, which reports how each op was dispatched."""

from collections.abc import Sequence
from typing import Any

from tensord.spec.dtypes import NAMES
from tensord.spec.ops.definition import Arguments, Op
from tensord_service.dispatch import tracing
from tensord_service.dispatch.tensor import Tensor
from tensord_service.modes.masked.tensor import Masked
from tensord_service.shapes.meta import FLAGS


class Trace:
    """Lists each op, with its keys, its kernel, its casts and its tensors' layouts."""

    def __init__(self) -> None:
        self._entries: list[tuple[dict[str, Any], ...]] = []

    def handle(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        with tracing.collecting(op, self) as facts:
            results = op.bind(arguments)
        facts.setdefault("casts", [])
        if worker := tracing.dask_worker.get():
            facts["worker"] = worker
        inputs = {name: description for name in op.tensor_parameters if (description := _describe_all(arguments[name]))}
        outputs = dict(zip(op.output_names(len(results)), map(_describe, results), strict=True))
        head = {"op": op.name, "step": tracing.step.get()}
        self._entries.append((head, facts, {"inputs": inputs, "outputs": outputs}))
        return results

    def report(self) -> list[dict[str, Any]]:
        """Merge each op's facts only now, since a lazy device may add to them after the last step."""
        return [{**head, **facts, **tensors} for head, facts, tensors in self._entries]


def _describe_all(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return [_describe(item) for item in argument if isinstance(item, Tensor)]
    return _describe(argument) if isinstance(argument, Tensor) else None


def _describe(tensor: Tensor) -> dict[str, Any]:
    meta = tensor.meta
    layout = {"shape": meta.sizes, "strides": meta.strides, "storage_offset": meta.storage_offset, "numel": meta.numel}
    flags = {flag: getattr(meta, flag) for flag in FLAGS} | ({"masked": True} if isinstance(tensor, Masked) else {})
    return {"dtype": NAMES[tensor.dtype], **layout, **flags}
