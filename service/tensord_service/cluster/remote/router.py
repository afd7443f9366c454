"""Decide whether a program runs on a Dask worker or on the API server."""

import contextlib
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from tensord.spec.errors import DeviceError, RefLostError
from tensord.spec.ops.indexing import getitem
from tensord.spec.program import Program, Ref
from tensord_service.backends import Device
from tensord_service.backends.cluster import NAME as CLUSTER
from tensord_service.backends.cluster.spool import Spool
from tensord_service.cluster.link import Link
from tensord_service.cluster.remote.handles import RemoteDevice, remote_of
from tensord_service.cluster.remote.submission import Submitter
from tensord_service.cluster.retries import lost_ref_error, retry_on_node_loss
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import transfers
from tensord_service.engine.admission import admit
from tensord_service.engine.context import SMALL_SECONDS, RequestContext
from tensord_service.engine.core import Engine
from tensord_service.engine.pipeline import interpret
from tensord_service.engine.planning.plan import Plan, ResolvedRefs
from tensord_service.engine.runner import Outcome
from tensord_service.state.storage.entries import Entry


class Router:
    """Sends a program to a worker, or runs it on the API server if it uses the `cluster` device or is trivial."""

    def __init__(self, engine: Engine, link: Link, spool: Spool) -> None:
        self._engine, self.link, self.submitter = engine, link, Submitter(link, spool)
        engine.runner.find_remote_device = self._remote_device

    def run(self, context: RequestContext, plan: Plan, program: Program, refs: ResolvedRefs) -> Outcome | None:
        """Run a program that needs the workers, or is worth sending to one. Return None for any other."""
        if not (program.inputs or program.steps):
            return None
        devices = self._devices(program, refs)
        worker_only = self._worker_only(devices)
        needs_workers = CLUSTER in devices or worker_only or any(map(remote_of, refs.values()))
        if not needs_workers and ((context.is_part_upload and not program.steps) or self._is_trivial(plan, program)):
            return None

        try:
            return self._run(context, plan, program, refs, devices, worker_only)
        except RefLostError as error:
            if isinstance(source := program.inputs.get(error.input or ""), Ref):
                context.tenant_state.leases.mark_lost(source.name, error.detail)
            raise

    def forget(self, entries: Collection[Entry]) -> None:
        """Tell the workers to drop their copies of named tensors that have been replaced or deleted."""
        self.submitter.forget(entries)

    def describe(self, tenant: str) -> list[dict[str, Any]]:
        """Describe the workers. For one that does not answer in time, only the names of its devices are listed."""
        answers = self.link.broadcast("describe", tenant=tenant).result()
        return [
            {
                "name": worker.name,
                "threads": worker.threads,
                "memory": worker.memory,
                "disk": worker.disk,
                "running": self.submitter.selector.running[worker.address],
                "leaving": worker.is_leaving,
                "devices": [{"name": name} for name in worker.devices],
                **answers.get(worker.address, {}),
            }
            for worker in sorted(self.link.workers.values())
        ]

    def _run(
        self,
        context: RequestContext,
        plan: Plan,
        program: Program,
        refs: ResolvedRefs,
        devices: set[str],
        worker_only: set[str],
    ) -> Outcome:
        self.link.await_workers()
        if CLUSTER not in devices and (worker_only or self.link.available(devices)):
            return self.submitter.run(context, program, refs, devices, plan.is_text)
        if worker_only:
            raise DeviceError(
                f"only workers have {min(worker_only)}, and a program that uses {CLUSTER} runs on the API server; "
                "use two programs, and pass the tensors through cpu"
            )
        self._fetch_inputs(context, refs)
        run_locally = partial(self._run_locally, context, program, refs, plan.is_text)
        return (
            retry_on_node_loss(partial(self._run_on_cluster_device, context, refs, run_locally))
            if CLUSTER in devices
            else run_locally()
        )

    def _run_locally(self, context: RequestContext, program: Program, refs: ResolvedRefs, is_text: bool) -> Outcome:
        plan = self._engine.plans.get_or_build(context, program, refs, is_text)  # the inputs are local now
        admit(context, plan, program, refs)
        return interpret(context, plan, program, refs)

    def _run_on_cluster_device(
        self, context: RequestContext, refs: ResolvedRefs, run: Callable[[], Outcome]
    ) -> Outcome:
        self.link.await_workers()
        self._engine.update_capacity(CLUSTER)
        for name, x in refs.items():
            if isinstance(x, Tensor) and x.device == CLUSTER and any(part.data.is_lost for part in transfers.parts(x)):
                raise lost_ref_error(name)
        context.reserve({}, 2 * SMALL_SECONDS)  # it waits for workers, so it must not take a small request's slot
        return run()

    def _worker_only(self, devices: set[str]) -> set[str]:
        """Return the devices among these that only workers have."""
        return {name for name in devices if type(self._engine.runner.device(name)) is RemoteDevice}

    def _is_trivial(self, plan: Plan, program: Program) -> bool:
        """Return whether a program is tiny, or only moves local data, as reading or writing a named tensor does."""
        if plan.elements < self._engine.settings.local_elements:
            return True
        return not (program.keep or program.changes_modes) and all(
            step.op.function is getitem for step in program.steps
        )

    def _devices(self, program: Program, refs: ResolvedRefs) -> set[str]:
        """Return the devices that a program uses. An unknown name is skipped, and the run reports it with its step."""
        named = {
            program.device,
            *program.input_devices.values(),
            *[x.device for x in refs.values() if isinstance(x, Tensor)],
        }
        named.update([step.args.get("device") for step in program.steps])  # type: ignore[misc]
        for mode in (*program.modes, *[mode for step in program.steps for mode in step.modes]):
            if mode.name == "crosscheck" and isinstance(other := mode.settings.get("device"), str):
                named.add(other)
        devices = set()
        for name in filter(None, named):
            with contextlib.suppress(DeviceError):
                devices.add(self._engine.runner.device(name).name)
        return devices

    def _fetch_inputs(self, context: RequestContext, refs: ResolvedRefs) -> None:
        """Replace the inputs that are on workers with local copies."""
        for name, x in refs.items():
            if isinstance(x, Tensor) and remote_of(x):
                context.add_overhead(self._engine.memory_of(x.device), x.nbytes)
                refs[name] = transfers.upload(
                    self._engine.runner.device(x.device), self.submitter.fetch(context, name, x)
                )
        context.set_remote(False)

    def _remote_device(self, name: str, error: DeviceError) -> Device:
        """Return a placeholder for a device that the API server lacks and a worker has."""
        name = "cuda" if name == "cuda:0" else name
        workers = self.link.await_workers()
        for worker in workers:
            if name in worker.devices:
                return RemoteDevice(name, worker.devices[name])
        names = dict.fromkeys([device for worker in workers for device in worker.devices])
        raise DeviceError(f"{error.detail}; the workers have {', '.join(names)}")
