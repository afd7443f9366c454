"""The dispatcher: modes first, then tensor subclasses, then the op's table."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tensord.spec.errors import DeviceError, MissingKernelError
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.gradients import grad
from tensord_service.dispatch import hooks, state, tracing
from tensord_service.dispatch.keys import NO_KEYS, DispatchKey, DispatchKeySet
from tensord_service.dispatch.table import Kernel, Registrations, Table, compute_table
from tensord_service.dispatch.tensor import Tensor, TensorSubclass

# Returns None for a call that the op's kernels can take, and otherwise a function that computes its one result.
Rewrite: TypeAlias = Callable[[Op, Arguments], Callable[[], Any] | None]


class Dispatcher:
    """`call` is the service's evaluator. Registering a kernel computes the tables that it changes.

    `device_keys` gives the keys of a device by its name, for an op that has no operands.
    """

    def __init__(self, ops: Iterable[Op], device_keys: Callable[[str], DispatchKeySet] = lambda name: NO_KEYS) -> None:
        self._device_keys = device_keys
        self._registered = {op: Registrations() for op in ops}
        self._fallbacks: dict[DispatchKey, Kernel] = {}
        self._rewrites: dict[Op, Rewrite] = {}
        self._tables: dict[Op, Table] = {}
        self._compute(self._registered)

    def register(self, op: Op, key: DispatchKey, kernel: Kernel) -> None:
        """Serve one op at one key, or at the `Autograd` alias."""
        _put(self._registered[op].direct, key, kernel, op.name)
        self._compute([op])

    def register_default(self, op: Op, kernel: Kernel) -> None:
        """Serve one op at every backend that has no kernel of its own for it."""
        own = self._registered[op]
        if own.default is not None:
            raise ValueError(f"{op.name} already has the default kernel {own.default.name}")
        own.default = kernel
        self._compute([op])

    def exclude_default(self, op: Op, key: DispatchKey) -> None:
        """Keep an op's default kernel from a backend whose tensors it cannot take."""
        self._registered[op].withheld.add(key)
        self._compute([op])

    def register_fallback(self, key: DispatchKey, kernel: Kernel) -> None:
        """Serve, at one key or at the `Autograd` alias, every op that nothing else serves there."""
        _put(self._fallbacks, key, kernel, "the fallback")
        self._compute(self._registered)

    def register_rewrite(self, op: Op, rewrite: Rewrite) -> None:
        """Let a function compute some calls of an op from other ops, on every backend, before any kernel is chosen."""
        self._rewrites[op] = rewrite

    def rewritten(self, op: Op, arguments: Arguments) -> Callable[[], Any] | None:
        """Return the function that computes this call from other ops, or None if the op's kernels can take it."""
        return self._rewrites[op](op, arguments) if op in self._rewrites else None

    def table(self, op: Op) -> Table:
        return self._tables[op]

    def call(self, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        now = state.snapshot()
        if now.modes_are_on:
            with state.using(now):
                return state.pop_mode().handle(op, arguments)

        operands = op.operands(arguments)
        keys = operands[0].keys if operands else self._device_keys(arguments.get("device", ""))
        for operand in operands:
            if isinstance(operand, TensorSubclass):
                return self._subclass(op, operand, arguments)
            if operand.device != operands[0].device and op.function is not grad:  # a tape may lead across devices
                raise DeviceError(f"{op.name}: its operands are on {operands[0].device} and {operand.device}; use one")
            if operand.keys is not keys:
                keys |= operand.keys
        if now.included is not NO_KEYS or now.excluded is not NO_KEYS:  # equal sets are one object
            keys = (keys | now.included) - now.excluded
        if op in self._rewrites and (results := self._rewrite(op, keys, operands, arguments)) is not None:
            return results
        return self._run(op, keys, arguments)

    def redispatch(self, op: Op, keys: DispatchKeySet, arguments: Arguments, *, below: DispatchKey) -> Sequence[Tensor]:
        """From inside a kernel: go on with the keys of lower priority than `below`."""
        return self._run(op, keys.below(below), arguments)

    def _rewrite(
        self, op: Op, keys: DispatchKeySet, operands: Sequence[Tensor], arguments: Arguments
    ) -> Sequence[Tensor] | None:
        if (rewritten := self.rewritten(op, arguments)) is None:
            return None
        for operand in operands:
            operand.is_donated = False  # it may be read more than once
        tracing.annotate(op, dispatch=repr(keys), kernel="rewrite", casts=[])
        return (rewritten(),)

    def _subclass(self, op: Op, first: TensorSubclass, arguments: Arguments) -> Sequence[Tensor]:
        if state.disabled() is not state.Disabled.ENABLED:
            return self.call(op, op.replace(arguments, lambda x: x.unwrapped(), TensorSubclass))
        for operand in op.operands(arguments):
            operand.is_donated = False  # the subclass may read it more than once
        if tracing.is_active():
            tracing.annotate(op, dispatch=repr(first.keys), kernel=f"subclass: {type(first).__name__}")
        return first.handle(op, arguments)

    def _run(self, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
        table = self._tables[op]
        live = keys if table.fallthrough is NO_KEYS else keys - table.fallthrough
        entry = table.entries.get(live.highest())
        if entry is None:
            served = ", ".join(key.name for key in table.entries if key not in table.fallthrough) or "no key"
            raise MissingKernelError(
                f"{op.name}: there is no kernel for {live.highest().name}; it has one for {served}"
            )
        if tracing.is_active():
            tracing.annotate(op, dispatch=repr(keys), kernel=str(entry))
        if (meter := hooks.meter.get()) is not None:
            return meter.run(entry.kernel.run, op, live, arguments)
        return entry.kernel.run(op, live, arguments)

    def _compute(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self._tables[op] = compute_table(op, self._registered[op], self._fallbacks)


def _put(kernels: dict[DispatchKey, Kernel], key: DispatchKey, kernel: Kernel, owner: str) -> None:
    if key is DispatchKey.Undefined:
        raise ValueError(f"{owner} cannot have a kernel at Undefined")
    if key in kernels:
        raise ValueError(f"{owner} already has the kernel {kernels[key].name} at {key.name}")
    kernels[key] = kernel
