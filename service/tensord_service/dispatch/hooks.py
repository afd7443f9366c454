"""What kernels and the dispatcher know of the request that they work for. Outside a service there is none."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from tensord.spec.ops.definition import Arguments, Op
from tensord_service.dispatch.allocations import Allocation
from tensord_service.dispatch.keys import DispatchKeySet

if TYPE_CHECKING:
    from tensord_service.dispatch.tensor import Tensor


class RequestHooks:
    id = tenant = ""  # of the request; and the name of its tenant, whose alone a cache's entry is

    def check(self) -> None:
        """Raises if the work is no longer wanted."""

    def begin_long_op(self, *, has_work_limit: bool = True) -> None:
        """Note that a kernel or a compile is about to start that may run for long, and cannot be stopped halfway."""

    def end_long_op(self) -> None:
        """Note that what `begin_long_op` announced has ended."""

    def has_free_memory(self, size: int) -> bool:
        """Return whether the tenant could take this many more bytes of the host's memory now."""
        return False


class MeterHooks:
    """This one counts nothing. In a subclass, each method may wait for room, or raise."""

    def run(self, kernel: Callable[..., Any], op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence["Tensor"]:
        """Run a kernel, once there is room for it."""
        results: Sequence[Tensor] = kernel(op, keys, arguments)
        return results

    def run_resolved(
        self, kernel: Callable[..., Any], operands: Sequence[Any], size: int, seconds: float, *, is_fused: bool
    ) -> Sequence["Tensor"]:
        """As `run`, for a CPU kernel whose bytes and seconds a plan knows."""
        results: Sequence[Tensor] = kernel(operands)
        return results

    def reserve(self, device: str, size: int) -> None:
        """This many more bytes are about to be taken."""

    def charge(self, device: str, allocation: Allocation | None) -> None:
        """It is the program's until it is freed."""

    def begin(self, inputs: Sequence["Tensor"]) -> None:
        """These have been paid for."""

    def end(self, fetched: Sequence["Tensor"], kept: Sequence["Tensor"], stored: Sequence["Tensor"]) -> None:
        """These are about to leave the program."""


request = ContextVar("request", default=RequestHooks())  # noqa: B039
meter: ContextVar[MeterHooks | None] = ContextVar("meter", default=None)
