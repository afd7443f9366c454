"""What a request leaves behind: refs and names. They take effect together and last, and only once for one key."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

from tensord.spec.dtypes import NAMES
from tensord.spec.errors import InvalidArgumentError, NotFoundError
from tensord.spec.program import KEPT_BY_PREFIX, Program, Ref
from tensord_service.dispatch.allocations import Allocation
from tensord_service.engine import tensor_registry
from tensord_service.engine.context import SMALL_SECONDS, RequestContext
from tensord_service.engine.runner import Outcome
from tensord_service.modes.masked.tensor import Masked
from tensord_service.state.idempotency import REF_BYTES
from tensord_service.state.storage.entries import Condition, Entry
from tensord_service.state.storage.index import IdempotencyRecord

_WRITE_SECONDS, _SYNC_SECONDS = 3e-9, 0.005  # for a byte, and for a file

# It stands for a program that cannot be read again, because its first try has released one of its inputs.
RETRY_PLACEHOLDER = Program({}, [], [])


def earlier_record(context: RequestContext, *, may_be_stored: bool = True) -> dict[str, Any] | None:
    """Return what an earlier request with the same idempotency key did, if there was one."""
    if (key := context.idempotency_key) is None:
        return None
    record = context.tenant_state.idempotency_cache.find(key.key)
    if record is None and may_be_stored:
        record = context.engine.store.idempotency_record(context.tenant, key.key)
    if record is not None and record["fingerprint"] != key.fingerprint:
        raise InvalidArgumentError("this Idempotency-Key came with another request before; give each its own")
    return record


def new_record(
    context: RequestContext, answer: dict[str, Any], program: Program = RETRY_PLACEHOLDER
) -> IdempotencyRecord | None:
    return context.idempotency_key and context.idempotency_key.make_record(answer, program.fetch or ())


class Transaction:
    """The effects of one program. `answer` has the reply's `kept` and `stored`, which hold once `commit` returns."""

    def __init__(self, context: RequestContext, program: Program) -> None:
        self._context, self._program = context, program
        self._kept: dict[str, tuple[Any, Allocation]] = {}
        self._stored: list[tuple[Entry, Any]] = []
        self._record = None
        self.answer: dict[str, Any] = {}
        if program.keep or program.store or program is RETRY_PLACEHOLDER:
            self._record = earlier_record(context, may_be_stored=not program.keep or bool(program.store))
        if program.keep and not self._record:
            context.tenant_state.leases.require_capacity(len(program.keep), program.release)

    @property
    def is_repeat(self) -> bool:
        return self._record is not None

    def repeat(self, execute: Callable[[Program], Outcome]) -> Outcome:
        """Repeat the first try's answer. If the program cannot run again, its outputs are what it kept or stored."""
        assert self._record is not None
        program, self.answer = self._program, self._record["answer"]
        if (program.fetch or program.changes_modes) and not _changes_its_inputs(program):
            with contextlib.suppress(NotFoundError):
                return execute(dataclasses.replace(program, keep=(), release=(), store={}))

        fetch = self._record["fetch"]
        found = {name: ref for name in fetch if (ref := _still_held(self._context, name, self.answer))}
        if lost := [name for name in fetch if name not in found]:
            self.answer = {**self.answer, "lost": lost}
        return execute(Program(found, [], list(found)))

    def prepare(self, outcome: Outcome) -> None:
        """Choose a ref for each kept result, and a file for each stored one."""
        context, leases = self._context, self._context.tenant_state.leases
        for name, x in outcome.kept.items():
            ref = leases.new_ref()
            self._kept[ref] = x, Allocation(context.engine.host.account(context.tenant), REF_BYTES)
            self.answer.setdefault("kept", {})[name] = (
                {"ref": ref, "dtype": NAMES[x.dtype], "shape": x.shape, "device": x.device}
                | ({"masked": True} if isinstance(x, Masked) else {})
                | {"expires_in": leases.seconds}
            )
        for name, array in outcome.stored.items():
            entry = Entry.new(context.tenant, self._program.store[name], array)
            self._stored.append((entry, array))
            self.answer.setdefault("stored", {})[name] = entry.describe()

    def commit(self, condition: Condition) -> bool:
        """Make all the effects happen, or none. Returns whether a stored tensor was replaced."""
        context, released, replaced = self._context, self._program.release, []
        if self._record or not (self._kept or self._stored or released):
            return bool(self._record)
        if self._stored:
            seconds = sum([_SYNC_SECONDS + entry.nbytes * _WRITE_SECONDS for entry, _ in self._stored])
            context.reserve({}, min(seconds, 2 * SMALL_SECONDS))
        receipt = new_record(context, self.answer, self._program) if self.answer else None
        fee = self._charge(None if self._stored else receipt) if self._kept else None

        context.ticket.raise_if_cancelled()
        receipts = context.tenant_state.idempotency_cache
        if receipt and receipt.key in receipts.revoked:
            raise InvalidArgumentError("what this Idempotency-Key keeps has been released; give each request its own")
        keys = [ref.removeprefix(KEPT_BY_PREFIX) for ref in released if ref.startswith(KEPT_BY_PREFIX)]
        released = [*released, *[ref for key in keys for ref in receipts.revoke(key)]]
        if self._stored:
            store = context.engine.store
            replaced = store.write(context.tenant, self._stored, condition, receipt, context.ticket.raise_if_cancelled)
            context.engine.unload(replaced)
        elif receipt and fee:
            receipts.add(receipt, fee)
        context.tenant_state.leases.commit(self._kept, released)
        receipts.note_released(released)
        return bool(replaced)

    def _charge(self, receipt: IdempotencyRecord | None) -> Allocation:
        """Count the kept tensors and their record as the tenant's. Returns the record's share."""
        context, host = self._context, self._context.engine.host
        fee = Allocation(host.account(context.tenant), context.tenant_state.idempotency_cache.extra_bytes(receipt))
        added = Counter({host: fee.size + REF_BYTES * len(self._kept)})
        for x, _ in self._kept.values():
            memory, size = tensor_registry.charge(context, x)
            added[memory] += size
        context.require_within_quota(added)
        return fee


def _changes_its_inputs(program: Program) -> bool:
    refs = {source.name for source in program.inputs.values() if type(source) is Ref}
    return not refs.isdisjoint((*program.release, *program.store.values()))


def _still_held(context: RequestContext, name: str, answer: dict[str, Any]) -> Ref | None:
    with contextlib.suppress(KeyError, NotFoundError):
        context.tenant_state.leases.get(ref := answer["kept"][name]["ref"])
        return Ref(ref)
    with contextlib.suppress(KeyError, NotFoundError):
        stored = answer["stored"][name]
        return Ref(stored["name"]) if tensor_registry.entry_of(context, stored["name"]).etag == stored["etag"] else None
    return None
