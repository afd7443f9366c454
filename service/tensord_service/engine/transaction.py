"""What a request leaves behind: refs and names. It takes effect at once and last, and only once for one key."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensord.spec.dtypes import NAMES
from tensord.spec.errors import InvalidArgumentError, NotFoundError
from tensord.spec.program import Program, Ref
from tensord_service.dispatch.allocations import Allocation
from tensord_service.engine import execution, holdings
from tensord_service.engine.context import SMALL_SECONDS, RequestContext
from tensord_service.engine.runner import Outcome
from tensord_service.modes.masked.tensor import Masked
from tensord_service.state.storage.entries import Condition, Entry
from tensord_service.state.storage.index import Receipt

RECEIPT_SECONDS = 3600
_REF_BYTES = 1024  # what a ref costs, beside its tensor's elements
_WRITE_SECONDS, _SYNC_SECONDS = 3e-9, 0.005  # for a byte, and for a file
_ANY = Condition()
NOTHING = Program({}, [], [])


class Once(NamedTuple):
    """A request's Idempotency-Key, and what tells it from another request with the same."""

    key: str
    fingerprint: str

    def receipt(self, answer: dict[str, Any], fetch: Sequence[str] = ()) -> Receipt:
        record = {"fingerprint": self.fingerprint, "answer": answer, "fetch": list(fetch)}
        return Receipt(self.key, record, time.time() + RECEIPT_SECONDS)

    def earlier(self, context: RequestContext, *, may_be_stored: bool) -> dict[str, Any] | None:
        record = context.tenant.receipts.find(self.key)
        if record is None and may_be_stored:
            record = context.engine.store.receipt(context.owner, self.key)
        if record is not None and record["fingerprint"] != self.fingerprint:
            raise InvalidArgumentError("this Idempotency-Key came with another request before; give each its own")
        return record


class Run:
    """A program that has run, and has no effect until `commit`. `answer` has the reply's `kept` and `stored`."""

    outcome: Outcome

    def __init__(
        self, context: RequestContext, program: Program, once: Once | None = None, *, is_text: bool = False
    ) -> None:
        self._context, self._program, self._once = context, program, once if program.keep or program.store else None
        self._refs: dict[str, str] = {}
        self._entries: dict[str, Entry] = {}
        self.answer: dict[str, Any] = {}
        self.has_created = False
        if self._once and (record := self._once.earlier(context, may_be_stored=bool(program.store))):
            self.repeat(record, None if _changes_its_inputs(program) else program, is_text)
            return
        if program.keep:
            context.tenant.leases.require_room(len(program.keep), program.release)
        self.outcome, self.reply_bytes = _run(context, program, is_text=is_text)
        if program.keep or program.store:
            self._prepare()

    def repeat(self, record: dict[str, Any], program: Program | None, is_text: bool) -> None:
        """The first answer again. If the program cannot run again, its outputs are those that it kept or stored."""
        context, self._program, self.answer = self._context, NOTHING, record["answer"]
        if program is not None and (program.fetch or program.has_stacks):
            with contextlib.suppress(NotFoundError):
                again = dataclasses.replace(program, keep=(), release=(), store={})
                self.outcome, self.reply_bytes = _run(context, again, is_text=is_text)
                return
        found = {name: ref for name in record["fetch"] if (ref := _still_held(context, name, self.answer))}
        self.outcome, self.reply_bytes = _run(context, Program(found, [], list(found)), is_text=is_text)
        if lost := [name for name in record["fetch"] if name not in found]:
            self.answer = {**self.answer, "lost": lost}

    def _prepare(self) -> None:
        context, program, outcome = self._context, self._program, self.outcome
        leases = context.tenant.leases
        self._refs = {name: leases.new_ref() for name in outcome.kept}
        self._entries = {name: Entry.new(context.owner, program.store[name], x) for name, x in outcome.stored.items()}
        if program.keep:
            self.answer["kept"] = {
                name: {"ref": self._refs[name], "dtype": NAMES[x.dtype], "shape": x.shape, "device": x.device}
                | ({"masked": True} if isinstance(x, Masked) else {})
                | {"expires_in": leases.seconds}
                for name, x in outcome.kept.items()
            }
        if program.store:
            self.answer["stored"] = {name: entry.describe() for name, entry in self._entries.items()}

    def commit(self, condition: Condition = _ANY) -> None:
        context, program, outcome = self._context, self._program, self.outcome
        if not (self._refs or self._entries or program.release):
            return
        engine, receipt = context.engine, self._once.receipt(self.answer, program.fetch or ()) if self._once else None
        if self._entries:
            seconds = sum([_SYNC_SECONDS + entry.nbytes * _WRITE_SECONDS for entry in self._entries.values()])
            context.reserve({}, min(seconds, 2 * SMALL_SECONDS))
        kept = {}
        if self._refs:
            context.require_wanted()
            homes, account = {engine.host}, engine.host.account(context.owner)
            for name, tensor in outcome.kept.items():
                homes.add(holdings.charge(context, tensor))
                kept[self._refs[name]] = tensor, Allocation(account, _REF_BYTES)
            engine.admission.require_kept(context.claim, context.owner, homes)
        if self._entries:
            tensors = [(entry, outcome.stored[name]) for name, entry in self._entries.items()]
            gone = engine.store.write(context.owner, tensors, condition, receipt, context.require_wanted)
            engine.forget(gone)
            self.has_created = not gone
        elif receipt:
            context.tenant.receipts.add(receipt)
        context.tenant.leases.commit(kept, program.release)
        context.tenant.receipts.note_released(program.release)


def delete(context: RequestContext, name: str, condition: Condition, once: Once | None) -> None:
    if not (once and once.earlier(context, may_be_stored=True)):
        receipt = once.receipt({}) if once else None
        context.engine.forget(context.engine.store.delete(context.owner, name, condition, receipt))


def _run(context: RequestContext, program: Program, *, is_text: bool) -> tuple[Outcome, int]:
    router = context.engine.router
    return router.run(context, program, is_text=is_text) if router else execution.run(context, program, is_text=is_text)


def _changes_its_inputs(program: Program) -> bool:
    refs = {source.name for source in program.inputs.values() if type(source) is Ref}
    return not refs.isdisjoint((*program.release, *program.store.values()))


def _still_held(context: RequestContext, name: str, answer: dict[str, Any]) -> Ref | None:
    with contextlib.suppress(KeyError, NotFoundError):
        context.tenant.leases.get(ref := answer["kept"][name]["ref"])
        return Ref(ref)
    with contextlib.suppress(KeyError, NotFoundError):
        stored = answer["stored"][name]
        return Ref(stored["name"]) if holdings.entry_of(context, stored["name"]).etag == stored["etag"] else None
    return None
