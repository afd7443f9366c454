"""A request's lasting effects: the tensors that it keeps, stores and releases.

They take effect together, as the request's last step, and only once for each idempotency key.
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from tensord.spec.dtypes import NAMES
from tensord.spec.errors import InvalidArgumentError, NotFoundError
from tensord.spec.program import KEPT_BY_PREFIX, Program, Ref
from tensord_service.dispatch.allocations import Allocation
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import disk_space, tensor_registry
from tensord_service.engine.context import SMALL_SECONDS, RequestContext
from tensord_service.engine.runner import Outcome
from tensord_service.modes.masked.tensor import Masked
from tensord_service.state.idempotency import REF_BYTES
from tensord_service.state.storage.conditions import Condition
from tensord_service.state.storage.entries import Entry, IdempotencyRecord
from tensord_service.state.storage.holds import Hold
from tensord_service.state.storage.rows import AppendedRows

_WRITE_SECONDS, _SYNC_SECONDS = 3e-9, 0.005  # per byte, and per file

# Replaces the program of a retry that cannot be decoded, because the first attempt released one of its inputs.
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
    context: RequestContext, effects: dict[str, Any], program: Program = RETRY_PLACEHOLDER
) -> IdempotencyRecord | None:
    """Return the idempotency record of these effects, or None if the request has no idempotency key."""
    return context.idempotency_key and context.idempotency_key.make_record(effects, program.fetch or ())


class Transaction:
    """The effects of one program. `effects` has the reply's `kept` and `stored` fields, which hold after `commit`."""

    def __init__(self, context: RequestContext, program: Program) -> None:
        self._context, self._program = context, program
        self._kept: dict[str, tuple[Any, Allocation]] = {}
        self._stored: list[tuple[Entry, Any]] = []
        self._earlier = None
        self.effects: dict[str, Any] = {}
        if program.keep or program.store or program is RETRY_PLACEHOLDER:
            self._earlier = earlier_record(context, may_be_stored=not program.keep or bool(program.store))
        if program.keep and not self._earlier:
            context.tenant_state.leases.require_capacity(len(program.keep), program.release)

    @property
    def is_retry(self) -> bool:
        """Whether a request with the same idempotency key has already been committed."""
        return self._earlier is not None

    def replay(self, execute: Callable[[Program], Outcome]) -> Outcome:
        """Answer a retry with the first attempt's effects, without applying them again.

        The program is run again for its outputs. If that is impossible, they are read from what the first attempt kept
        or stored, and any others are listed as `lost`.
        """
        assert self._earlier is not None
        program, self.effects = self._program, self._earlier["answer"]
        if (program.fetch or program.changes_modes) and not _changes_its_inputs(program):
            with contextlib.suppress(NotFoundError):
                return execute(dataclasses.replace(program, keep=(), release=(), store={}))

        fetch = self._earlier["fetch"]
        refs = {name: ref for name in fetch if (ref := _surviving_ref(self._context, name, self.effects))}
        if lost := [name for name in fetch if name not in refs]:
            self.effects = {**self.effects, "lost": lost}
        return execute(Program(refs, [], list(refs)))

    def prepare(self, outcome: Outcome, columns: tuple[str, ...]) -> None:
        """Choose a ref for each kept result, and a file for each stored one, which gets these column names."""
        context, leases = self._context, self._context.tenant_state.leases
        for name, x in outcome.kept.items():
            ref = leases.new_ref(x)
            self._kept[ref] = x, Allocation(context.engine.host.account(context.tenant), REF_BYTES)
            self.effects.setdefault("kept", {})[name] = {"ref": ref, **_describe(x), "expires_in": leases.seconds}
        for name, array in outcome.stored.items():
            entry = Entry.new(context.tenant, self._program.store[name], array, columns)
            self._stored.append((entry, array))
            self.effects.setdefault("stored", {})[name] = entry.describe()

    def commit(self, condition: Condition) -> bool:
        """Apply all the effects, or none. Return whether this is a retry or has replaced a named tensor."""
        context, released, replaced = self._context, self._program.release, []
        if self._earlier or not (self._kept or self._stored or released):
            return bool(self._earlier)
        if self._stored:
            _reserve_writes(context, [entry.nbytes for entry, _ in self._stored])
        record = new_record(context, self.effects, self._program) if self.effects else None
        record_memory = self._charge(None if self._stored else record) if self._kept else None

        context.ticket.raise_if_cancelled()
        cache = context.tenant_state.idempotency_cache
        if record and record.key in cache.revoked:
            raise InvalidArgumentError("what this Idempotency-Key keeps has been released; give each request its own")
        # A client that lost a reply does not know its refs, and releases them by that request's idempotency key.
        keys = [ref.removeprefix(KEPT_BY_PREFIX) for ref in released if ref.startswith(KEPT_BY_PREFIX)]
        released = [*released, *[ref for key in keys for ref in cache.revoke(key)]]
        if self._stored:
            check = context.ticket.raise_if_cancelled
            write = partial(context.engine.store.write, context.tenant, self._stored, condition, record, check)
            replaced = disk_space.write_with_room(context, write, self._program.store.values())
            context.engine.unload(replaced)
        elif record and record_memory:
            cache.add(record, record_memory)
        context.tenant_state.leases.commit(self._kept, released)
        cache.note_released(released)
        if released:
            context.engine.unload()
        return bool(replaced)

    def _charge(self, record: IdempotencyRecord | None) -> Allocation:
        """Charge the kept tensors and their idempotency record to the tenant. Return the record's allocation."""
        context, host = self._context, self._context.engine.host
        record_bytes = context.tenant_state.idempotency_cache.extra_bytes(record)
        record_memory = Allocation(host.account(context.tenant), record_bytes)
        added = Counter({host: record_memory.size + REF_BYTES * len(self._kept)})
        for x, _ in self._kept.values():
            if not isinstance(x, Hold):
                memory, size = tensor_registry.charge(context, x)
                added[memory] += size
        context.require_within_quota(added)
        return record_memory


def append(context: RequestContext, name: str, rows: AppendedRows, condition: Condition) -> dict[str, Any]:
    """Append rows to a named tensor as the request's last step, and return the description of its new version."""
    _reserve_writes(context, [rows.array.nbytes])

    def make_record(entry: Entry) -> IdempotencyRecord | None:
        return new_record(context, entry.describe())

    check = context.ticket.raise_if_cancelled
    write = partial(context.engine.store.append, context.tenant, name, rows, condition, make_record, check)
    old, new = disk_space.write_with_room(context, write)
    context.engine.unload_later([old])  # freeing a large tensor would take longer than a small append
    return new.describe()


def _reserve_writes(context: RequestContext, sizes: list[int]) -> None:
    """Take a slot that suits the time that writing files of these sizes takes."""
    seconds = sum([_SYNC_SECONDS + size * _WRITE_SECONDS for size in sizes])
    context.reserve({}, min(seconds, 2 * SMALL_SECONDS))


def _describe(x: Tensor | Hold) -> dict[str, Any]:
    source, is_masked = (x.entry, x.entry.is_masked) if isinstance(x, Hold) else (x, isinstance(x, Masked))
    description = {"dtype": NAMES[source.dtype], "shape": source.shape, "device": x.device}
    return {**description, "masked": True} if is_masked else description


def _changes_its_inputs(program: Program) -> bool:
    refs = {source.name for source in program.inputs.values() if type(source) is Ref}
    return not refs.isdisjoint((*program.release, *program.store.values()))


def _surviving_ref(context: RequestContext, name: str, effects: dict[str, Any]) -> Ref | None:
    """Return a ref to a result that the first attempt kept or stored, if it is still there and unchanged."""
    with contextlib.suppress(KeyError, NotFoundError):
        context.tenant_state.leases.get(ref := effects["kept"][name]["ref"])
        return Ref(ref)
    with contextlib.suppress(KeyError, NotFoundError):
        stored = effects["stored"][name]
        return Ref(stored["name"]) if tensor_registry.entry_of(context, stored["name"]).etag == stored["etag"] else None
    return None
