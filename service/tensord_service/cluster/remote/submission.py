"""The API server's side of a remote program: submit it to a worker as one task, and fetch its outcome."""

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
from tensord_service.backends.cluster.spool import Spool
from tensord_service.cluster.link import Link
from tensord_service.cluster.remote import host
from tensord_service.cluster.remote.handles import RemoteData, Source, handle, remote_of
from tensord_service.cluster.remote.payloads import (
    NamedTensor,
    PackedArray,
    ProgramRequest,
    ResultArrays,
    ResultSummary,
)
from tensord_service.cluster.remote.placement import WorkerSelector
from tensord_service.cluster.retries import NodeLost, lost_ref_error, retry_on_node_loss
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import tensor_registry, transfers
from tensord_service.engine.context import RequestContext
from tensord_service.engine.meter import Meter
from tensord_service.engine.planning.plan import ResolvedRefs
from tensord_service.engine.runner import Outcome
from tensord_service.state.storage.entries import Entry

_MAX_WORKERS_TRIED = 3  # when workers lack the memory for a program
_PRIORITY = 1  # above that of chunk tasks, because a program's task holds none of Dask's threads


class _WorkerFull(Exception):
    """A worker refused a program for lack of memory, and another might accept it. The argument is its error."""


class Submitter:
    """Submits whole programs to Dask workers."""

    def __init__(self, link: Link, spool: Spool) -> None:
        self._link, self._spool = link, spool
        self.selector = WorkerSelector()

    def run(
        self,
        context: RequestContext,
        program: Program,
        refs: ResolvedRefs,
        devices: Collection[str],
        is_text: bool = False,
    ) -> Outcome:
        """Run a program on a worker that has these devices, and start it again if that worker is lost."""
        context.set_remote(True)
        outcome = retry_on_node_loss(partial(self._attempt, context, program, refs, devices, is_text))
        for name, x in outcome.kept.items():
            if name in program.inputs and (remote := remote_of(x)):
                remote.source = self._source(context, program.inputs[name], refs.get(name))
        return outcome

    def fetch(self, context: RequestContext, name: str, x: Tensor) -> Array:
        """Download a tensor from the worker that holds it."""
        program = Program({name: Ref("~")}, [], [name])
        return self.run(context, program, {name: x}, [x.device]).outputs[name]

    def forget(self, entries: Iterable[Entry]) -> None:
        if versions := self.selector.forget(entries):
            self._link.broadcast("forget", versions=versions)

    def _attempt(
        self, context: RequestContext, program: Program, refs: ResolvedRefs, devices: Collection[str], is_text: bool
    ) -> Outcome:
        """Offer a program to the best worker, and then to others if that one lacks the memory."""
        ref_names = {name: source.name for name, source in program.inputs.items() if type(source) is Ref}
        leased = {
            ref: x
            for name, ref in ref_names.items()
            if ref not in context.entries and isinstance(x := refs[name], Tensor)
        }
        for name, ref in ref_names.items():
            if ref in leased:
                self._resend_if_lost(context, name, leased[ref])
        remotes = {ref: remote for ref, x in leased.items() if (remote := remote_of(x))}
        on_retired_workers = [remote for remote in remotes.values() if remote.address not in self._link.workers]
        for remote in on_retired_workers:
            self.selector.note_kept(remote, self._link.run(self._link.locate(remote.future)))
        entries = {ref: context.entries[ref] for ref in ref_names.values() if ref not in leased}
        workers, errors = self._link.await_workers(devices), list[TensordError]()
        while workers and len(errors) < _MAX_WORKERS_TRIED:
            with self.selector.select(workers, remotes.values(), set(entries.values())) as worker:
                try:
                    request = self._request(context, program, leased, entries)
                    return self._run_on_worker(context, worker.address, request, [*remotes.values()], is_text)
                except _WorkerFull as refusal:
                    errors.append(error := refusal.args[0])
            least = worker.memory + 1 if isinstance(error, TooLargeError) else 0
            workers = [other for other in workers if other is not worker and other.memory >= least]
        raise errors[0]

    def _run_on_worker(
        self, context: RequestContext, address: str, request: ProgramRequest, remotes: list[RemoteData], is_text: bool
    ) -> Outcome:
        """Run a program on one worker, sending the named tensors that it does not have."""
        link, by_version = self._link, {version: context.entries[ref] for ref, version in request.versions.items()}
        entries = by_version.values()
        moving = [remote for remote in remotes if remote.address != address]
        if moving:  # check the worker's memory first, because Dask moves these tensors before admission
            size = sum([remote.allocation.size for remote in moving])
            memory_check = link.call(address, "check_memory", tenant=context.tenant, size=size)
            _raise_problem(link.run(memory_check, partial(link.require_present, address)))
        absent = [entry.version for entry in entries if not self.selector.has_named(entry, address)]
        while True:
            for version in absent:
                tensor = tensor_registry.load(context, by_version[version], "cpu")
                request.stored[version].data = PackedArray(_download(context, tensor))
            with self._submitted(address, request, [remote.future for remote in remotes]) as (summary, futures):
                if absent := summary.absent:
                    continue
                context.ticket.waited += summary.waited
                self.selector.note_named(entries, address, link.workers)
                self.forget([entry for entry in entries if entry.is_stale])
                for remote in () if summary.problem else moving:
                    self.selector.note_kept(remote, address)
                if moving:
                    link.run(link.keep_only_on([(remote.future.key, remote.address) for remote in moving]))
                _raise_problem(summary.problem, summary.waited)
                return self._outcome(context, address, summary, futures, is_text)

    def _resend_if_lost(self, context: RequestContext, name: str, x: Tensor) -> None:
        """Upload a tensor again if it was lost with its worker and its source is known."""
        if (remote := remote_of(x)) and remote.is_lost:
            if remote.source is None:
                raise lost_ref_error(name)
            context.reserve_overhead(x.nbytes)
            program = Program({name: _read(remote.source)}, [], [], x.device, keep=[name])
            resent = self._attempt(context, program, {}, [x.device], False).kept[name].data
            remote.future = resent.future
            self.selector.note_kept(remote, resent.address)

    def _request(
        self, context: RequestContext, program: Program, leased: dict[str, Tensor], entries: dict[str, Entry]
    ) -> ProgramRequest:
        inline = {name: PackedArray(x) for name, x in program.inputs.items() if isinstance(x, np.ndarray)}
        inputs = {name: Ref("") if name in inline else source for name, source in program.inputs.items()}
        return ProgramRequest(
            dataclasses.replace(program, inputs=inputs, release=()),
            context.id,
            context.tenant,
            context.engine.settings.policy,
            inline,
            {entry.version: NamedTensor(entry.dtype, entry.shape, entry.is_masked) for entry in entries.values()},
            {ref: entry.version for ref, entry in entries.items()},
            {ref: (x.device, PackedArray(_download(context, x))) for ref, x in leased.items() if not remote_of(x)},
            [ref for ref, x in leased.items() if remote_of(x)],
        )

    @contextlib.contextmanager
    def _submitted(
        self, address: str, request: ProgramRequest, inputs: list[Future]
    ) -> Iterator[tuple[ResultSummary, list[Future]]]:
        """Submit a request, and yield its summary and the futures of the program and of the tensors that it keeps.

        Leaving the block releases the program's future, which cancels the program if it is still running.
        """
        link, futures = self._link, []
        check = partial(link.require_present, address)
        [payload] = link.run(link.scatter({address: {new_name("payload"): request}}), check).values()
        try:
            main = Task(new_name("program"), host.run, *[TaskRef(future.key) for future in (payload, *inputs)])
            picks = [Task(new_name("kept"), host.pick, main.ref(), n) for n in range(len(request.program.keep))]
            graph = {task.key: task for task in (main, *picks)}
            futures = link.submit(graph, list(graph), workers=[address], priority=_PRIORITY)
            yield link.run(self._summary(address, futures), check), futures
        finally:
            for future in (payload, *futures[:1]):
                future.release()
            futures.clear()

    async def _summary(self, address: str, futures: Sequence[Future]) -> ResultSummary:
        await self._link.wait(futures)
        summary: ResultSummary | None = await self._link.call(address, "summary", key=futures[0].key)
        if summary is None:
            raise NodeLost
        if summary.kept:
            await self._link.cut_lineage(futures[1:])
        return summary

    def _outcome(
        self, context: RequestContext, address: str, summary: ResultSummary, futures: Sequence[Future], is_text: bool
    ) -> Outcome:
        meter, link = Meter(context, context.reserve_ahead, is_text), self._link
        meter.end([handle(x) for x in summary.fetched], [], [handle(x) for x in summary.stored])
        arrays: ResultArrays | None = summary.arrays or link.run(
            link.call(address, "arrays", key=futures[0].key), partial(link.require_present, address)
        )
        if arrays is None:
            raise NodeLost
        kept = {
            name: handle(metadata, RemoteData(future, metadata), context.engine.runner.device(metadata.device).keys)
            for (name, metadata), future in zip(summary.kept.items(), futures[1:], strict=True)
        }
        for x in kept.values():
            self.selector.note_kept(x.data, address)
        fetched, stored = ({name: x.unpack() for name, x in group.items()} for group in (arrays.fetched, arrays.stored))
        context.reply_bytes = meter.reply_bytes
        return Outcome(fetched, summary.reports, kept, stored, summary.copy_seconds)

    def _source(self, context: RequestContext, source: object, resolved: object) -> Source | None:
        """Return the place from which a kept input can be sent again, spooling it to disk if necessary."""
        if isinstance(resolved, Tensor):
            if remote := remote_of(resolved):
                return remote.source
            source = _download(context, resolved)
        assert isinstance(source, np.ndarray)
        return [self._spool.put(part, context.tenant) for part in missing.split(source) if part is not None]


def _raise_problem(problem: dict[str, Any] | None, waited: float = 0) -> None:
    """Raise a worker's error, if there is one. An error about memory is raised as `_WorkerFull`."""
    if problem:
        error = from_problem(problem, problem["status"])
        is_about_memory = error.needed is not None or (isinstance(error, BusyError) and waited < 1)
        raise _WorkerFull(error) if is_about_memory else error


def _download(context: RequestContext, x: Tensor) -> Array:
    if x.device != "cpu" or x.meta.is_contiguous is not True:
        context.reserve_overhead(x.allocation.size if x.allocation else x.nbytes)
    return transfers.download(context.engine.runner.device(x.device), x)


def _read(source: Source) -> Array:
    return missing.join(source[0].read(), source[1].read() if source[1:] else None)
