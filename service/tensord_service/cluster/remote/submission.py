"""The API server's side: send a worker a program as one task, and take the outcome back."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef
from distributed import Future

from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import BusyError, TensordError, TooLargeError, from_problem
from tensord.spec.program import Program, Ref
from tensord_service.backends.cluster.chunks import new_name
from tensord_service.backends.cluster.spool import Spool, Spooled
from tensord_service.cluster.link import Link
from tensord_service.cluster.remote import host
from tensord_service.cluster.remote.handles import Remote, Source, handle, remote_of
from tensord_service.cluster.remote.payloads import Arrays, Order, Packed, Stored, Summary
from tensord_service.cluster.remote.placement import Chooser
from tensord_service.cluster.retries import Lost, lost_ref, outlasting
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import tensor_registry, transfers
from tensord_service.engine.context import RequestContext
from tensord_service.engine.meter import Meter
from tensord_service.engine.planning.plan import ResolvedRefs
from tensord_service.engine.runner import Outcome
from tensord_service.state.storage.entries import Entry

_MOST_WORKERS = 3  # that a program is offered to, if they have no room for it
_BEFORE_CHUNKS = 1  # a priority; such a task holds none of Dask's threads


class _NoRoom(Exception):
    """It holds a worker's error, which another worker might not give."""


class Sender:
    def __init__(self, link: Link, spool: Spool) -> None:
        self._link, self._spool = link, spool
        self.chooser = Chooser()

    def run(
        self,
        context: RequestContext,
        program: Program,
        held: ResolvedRefs,
        devices: Collection[str],
        is_text: bool = False,
    ) -> Outcome:
        context.set_remote(True)
        outcome = outlasting(partial(self._try, context, program, held, devices, is_text))
        for name, x in outcome.kept.items():
            if name in program.inputs and (remote := remote_of(x)):
                remote.source = self._source(context, program.inputs[name], held.get(name))
        return outcome

    def fetch(self, context: RequestContext, name: str, x: Tensor) -> Array:
        program = Program({name: Ref("~")}, [], [name])
        return self.run(context, program, {name: x}, [x.device]).outputs[name]

    def forget(self, entries: Iterable[Entry]) -> None:
        if files := self.chooser.forget(entries):
            self._link.broadcast("forget", files=files)

    def _try(
        self, context: RequestContext, program: Program, held: ResolvedRefs, devices: Collection[str], is_text: bool
    ) -> Outcome:
        refs = {name: source.name for name, source in program.inputs.items() if type(source) is Ref}
        leased = {
            ref: x for name, ref in refs.items() if ref not in context.entries and isinstance(x := held[name], Tensor)
        }
        for name, ref in refs.items():
            if ref in leased:
                self._revive(context, name, leased[ref])
        remotes = {ref: own for ref, x in leased.items() if (own := remote_of(x))}
        for own in [own for own in remotes.values() if own.host not in self._link.workers]:  # a worker handed it on
            self.chooser.note_kept(own, self._link.run(self._link.locate(own.future)))
        entries = [context.entries[ref] for ref in dict.fromkeys(refs.values()) if ref not in leased]
        members, refusals = self._link.await_workers(devices), list[TensordError]()
        while members and len(refusals) < _MOST_WORKERS:
            with self.chooser.choosing(members, remotes.values(), entries) as member:
                try:
                    order = self._order(context, program, leased, entries)
                    return self._offer(context, member.address, order, [*remotes.values()], is_text)
                except _NoRoom as refusal:
                    refusals.append(error := refusal.args[0])
            least = member.memory + 1 if isinstance(error, TooLargeError) else 0
            members = [own for own in members if own is not member and own.memory >= least]
        raise refusals[0]

    def _offer(
        self, context: RequestContext, address: str, order: Order, remotes: list[Remote], is_text: bool
    ) -> Outcome:
        link, entries = self._link, [context.entries[name] for name in order.stored]
        if moving := [own for own in remotes if own.host != address]:  # Dask would bring them before any admission
            size = sum([own.size.size for own in moving])
            asking = link.call(address, "refusal", tenant=context.tenant, size=size)
            _require_run(link.run(asking, partial(link.require_present, address)))
        lacking = [entry.name for entry in entries if not self.chooser.has_named(entry, address)]
        while True:
            for name in lacking:
                order.stored[name].data = Packed(
                    _on_the_host(context, tensor_registry.load(context, context.entries[name], "cpu"))
                )
            with self._ordering(address, order, [own.future for own in remotes]) as (summary, futures):
                if lacking := summary.lacks:
                    continue
                context.ticket.waited += summary.waited
                self.chooser.note_named(entries, address, link.workers)
                self.forget([entry for entry in entries if entry.is_stale])
                for own in () if summary.problem else moving:
                    self.chooser.note_kept(own, address)
                if moving:
                    link.run(link.keep_only_on([(own.future.key, own.host) for own in moving]))
                _require_run(summary.problem, summary.waited)
                return self._outcome(context, address, summary, futures, is_text)

    def _revive(self, context: RequestContext, name: str, x: Tensor) -> None:
        """An upload that died with its worker is sent again."""
        if (remote := remote_of(x)) and remote.is_lost:
            if remote.source is None:
                raise lost_ref(name)
            context.reserve_overhead(x.nbytes)
            program = Program({name: _read(context, remote.source)}, [], [], x.device, keep=[name])
            again = self._try(context, program, {}, [x.device], False).kept[name].data
            remote.future = again.future
            self.chooser.note_kept(remote, again.host)

    def _order(
        self, context: RequestContext, program: Program, leased: dict[str, Tensor], entries: list[Entry]
    ) -> Order:
        inline = {name: Packed(x) for name, x in program.inputs.items() if isinstance(x, np.ndarray)}
        inputs = {name: Ref("") if name in inline else source for name, source in program.inputs.items()}
        return Order(
            dataclasses.replace(program, inputs=inputs, release=()),
            context.id,
            context.tenant,
            context.engine.settings.policy,
            inline,
            {entry.name: Stored(entry.file, entry.dtype, entry.shape, entry.is_masked) for entry in entries},
            {ref: (x.device, Packed(_on_the_host(context, x))) for ref, x in leased.items() if not remote_of(x)},
            [ref for ref, x in leased.items() if remote_of(x)],
        )

    @contextlib.contextmanager
    def _ordering(self, address: str, order: Order, given: list[Future]) -> Iterator[tuple[Summary, list[Future]]]:
        """Gives the futures of the program and of what it keeps. To let go of the first cancels it."""
        link, futures = self._link, []
        check = partial(link.require_present, address)
        [placed] = link.run(link.scatter({address: {new_name("order"): order}}), check).values()
        try:
            main = Task(new_name("program"), host.run, *[TaskRef(own.key) for own in (placed, *given)])
            picks = [Task(new_name("kept"), host.pick, main.ref(), n) for n in range(len(order.program.keep))]
            graph = {task.key: task for task in (main, *picks)}
            futures = link.submit(graph, list(graph), workers=[address], priority=_BEFORE_CHUNKS)
            yield link.run(self._summary(address, futures), check), futures
        finally:
            for future in (placed, *futures[:1]):
                future.release()
            futures.clear()

    async def _summary(self, address: str, futures: Sequence[Future]) -> Summary:
        await self._link.wait(futures)
        summary: Summary | None = await self._link.call(address, "summary", key=futures[0].key)
        if summary is None:
            raise Lost
        if summary.kept:
            await self._link.cut_lineage(futures[1:])
        return summary

    def _outcome(
        self, context: RequestContext, address: str, summary: Summary, futures: Sequence[Future], is_text: bool
    ) -> Outcome:
        meter, link = Meter(context, context.reserve_ahead, is_text), self._link
        meter.end([handle(own) for own in summary.fetched], [], [handle(own) for own in summary.stored])
        arrays: Arrays | None = summary.arrays or link.run(
            link.call(address, "arrays", key=futures[0].key), partial(link.require_present, address)
        )
        if arrays is None:
            raise Lost
        kept = {
            name: handle(kind, Remote(future, kind), context.engine.runner.device(kind.device).keys)
            for (name, kind), future in zip(summary.kept.items(), futures[1:], strict=True)
        }
        for x in kept.values():
            self.chooser.note_kept(x.data, address)
        fetched, stored = ({name: x.unpacked() for name, x in own.items()} for own in (arrays.fetched, arrays.stored))
        context.reply_bytes = meter.reply_bytes
        return Outcome(fetched, summary.reports, kept, stored, summary.copy_seconds)

    def _source(self, context: RequestContext, given: object, held: object) -> Source | None:
        """Where an input that is kept can be had again."""
        if isinstance(given, Ref) and given.name in context.entries:
            return context.entries[given.name]
        if isinstance(held, Tensor):
            if remote := remote_of(held):
                return remote.source
            given = _on_the_host(context, held)
        assert isinstance(given, np.ndarray)
        return [self._spool.put(part, context.tenant) for part in missing.split(given) if part is not None]


def _require_run(problem: dict[str, Any] | None, waited: float = 0) -> None:
    if problem:
        error = from_problem(problem, problem["status"])
        is_about_memory = error.needed is not None or (isinstance(error, BusyError) and waited < 1)
        raise _NoRoom(error) if is_about_memory else error


def _on_the_host(context: RequestContext, x: Tensor) -> Array:
    if x.device != "cpu" or x.meta.is_contiguous is not True:
        context.reserve_overhead(x.allocation.size if x.allocation else x.nbytes)
    return transfers.download(context.engine.runner.device(x.device), x)


def _read(context: RequestContext, source: Entry | list[Spooled]) -> Array:
    if isinstance(source, Entry):
        return context.read(source)
    return missing.join(source[0].read(), source[1].read() if source[1:] else None)
