"""Where a program runs when there are workers: on one of them, or on the API server."""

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
from tensord_service.cluster.remote.handles import StandIn, remote_of
from tensord_service.cluster.remote.submission import Sender
from tensord_service.cluster.retries import lost_ref, outlasting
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
    def __init__(self, engine: Engine, link: Link, spool: Spool) -> None:
        self._engine, self.link, self.sender = engine, link, Sender(link, spool)
        engine.runner.find_remote_device = self._stand_in

    def run(self, context: RequestContext, plan: Plan, program: Program, held: ResolvedRefs) -> Outcome | None:
        """Run a program that needs the workers, or is worth sending to one. Return None for any other."""
        if not (program.inputs or program.steps):
            return None
        devices = self._devices(program, held)
        foreign = self._foreign(devices)
        needs_workers = CLUSTER in devices or foreign or any(map(remote_of, held.values()))
        if not needs_workers and ((context.is_part_upload and not program.steps) or self._is_slight(plan, program)):
            return None

        try:
            return self._run(context, plan, program, held, devices, foreign)
        except RefLostError as error:
            if isinstance(source := program.inputs.get(error.input or ""), Ref):
                context.tenant_state.leases.mark_lost(source.name, error.detail)
            raise

    def forget(self, entries: Collection[Entry]) -> None:
        """Tell the workers to drop their copies of named tensors that have been replaced or deleted."""
        self.sender.forget(entries)

    def describe(self, tenant: str) -> list[dict[str, Any]]:
        """The workers. One that does not answer in time is listed with the names of its devices alone."""
        answers = self.link.broadcast("describe", tenant=tenant).result()
        return [
            {
                "name": own.name,
                "threads": own.threads,
                "memory": own.memory,
                "disk": own.disk,
                "running": self.sender.chooser.running[own.address],
                "leaving": own.is_leaving,
                "devices": [{"name": name} for name in own.devices],
                **answers.get(own.address, {}),
            }
            for own in sorted(self.link.workers.values())
        ]

    def _run(
        self,
        context: RequestContext,
        plan: Plan,
        program: Program,
        held: ResolvedRefs,
        devices: set[str],
        foreign: set[str],
    ) -> Outcome:
        self.link.await_workers()
        if CLUSTER not in devices and (foreign or self.link.available(devices)):
            return self.sender.run(context, program, held, devices, plan.is_text)
        if foreign:
            raise DeviceError(
                f"only workers have {min(foreign)}, and a program that uses {CLUSTER} runs on the API server; go by "
                "way of cpu, in two programs"
            )
        self._bring(context, held)
        here = partial(self._run_here, context, program, held, plan.is_text)
        return outlasting(partial(self._on_the_cluster, context, held, here)) if CLUSTER in devices else here()

    def _run_here(self, context: RequestContext, program: Program, held: ResolvedRefs, is_text: bool) -> Outcome:
        plan = self._engine.plans.get_or_build(context, program, held, is_text)  # for the tensors that were brought
        admit(context, plan, program, held)
        return interpret(context, plan, program, held)

    def _on_the_cluster(self, context: RequestContext, held: ResolvedRefs, run: Callable[[], Outcome]) -> Outcome:
        self.link.await_workers()
        self._engine.update_capacity(CLUSTER)
        for name, x in held.items():
            if isinstance(x, Tensor) and x.device == CLUSTER and any(own.data.is_lost for own in transfers.parts(x)):
                raise lost_ref(name)
        context.reserve({}, 2 * SMALL_SECONDS)  # it waits for others, so it is never small work
        return run()

    def _foreign(self, devices: set[str]) -> set[str]:
        """Return those of the devices that only workers have."""
        return {name for name in devices if type(self._engine.runner.device(name)) is StandIn}

    def _is_slight(self, plan: Plan, program: Program) -> bool:
        """It is tiny, or only moves data that is here: as when a named tensor is written or read."""
        if plan.elements < self._engine.settings.local_elements:
            return True
        return not (program.keep or program.changes_modes) and all(
            step.op.function is getitem for step in program.steps
        )

    def _devices(self, program: Program, held: ResolvedRefs) -> set[str]:
        """A name that is no device's is left for the run to meet, which knows whose fault that is."""
        named = {
            program.device,
            *program.input_devices.values(),
            *[x.device for x in held.values() if isinstance(x, Tensor)],
        }
        named.update([step.args.get("device") for step in program.steps])  # type: ignore[misc]
        for use in (*program.modes, *[use for step in program.steps for use in step.modes]):
            if use.name == "crosscheck" and isinstance(other := use.settings.get("device"), str):
                named.add(other)
        found = set()
        for name in filter(None, named):
            with contextlib.suppress(DeviceError):
                found.add(self._engine.runner.device(name).name)
        return found

    def _bring(self, context: RequestContext, held: ResolvedRefs) -> None:
        for name, x in held.items():
            if isinstance(x, Tensor) and remote_of(x):
                context.add_overhead(self._engine.memory_of(x.device), x.nbytes)
                held[name] = transfers.upload(self._engine.runner.device(x.device), self.sender.fetch(context, name, x))
        context.set_remote(False)

    def _stand_in(self, name: str, refusal: DeviceError) -> Device:
        name = "cuda" if name == "cuda:0" else name
        members = self.link.await_workers()
        for member in members:
            if name in member.devices:
                return StandIn(name, member.devices[name])
        theirs = dict.fromkeys([device for member in members for device in member.devices])
        raise DeviceError(f"{refusal.detail}; the workers have {', '.join(theirs)}")
