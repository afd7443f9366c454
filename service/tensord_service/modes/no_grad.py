"""The `no_grad` mode, which turns autograd off as `torch.no_grad` does."""

from collections.abc import Sequence
from typing import Any

from tensord.spec.ops.definition import Arguments, Op
from tensord_service.dispatch import state
from tensord_service.dispatch.keys import DispatchKey
from tensord_service.dispatch.tensor import Tensor


class NoGrad:
    """Excludes the autograd keys, so that nothing is recorded and no result requires a gradient."""

    def handle(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        with state.excluding(DispatchKey.Autograd):
            return [x.detached() for x in op.bind(arguments)]  # an op may return its operand

    def report(self) -> dict[str, Any]:
        return {}
