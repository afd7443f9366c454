"""Resolve a program's refs to its tenant's tensors: leased ones, and named ones, which are loaded on first use."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping

from tensord.spec.dtypes import Array
from tensord.spec.errors import RefExpiredError, RefLostError, TensordError
from tensord.spec.layouts import Layout
from tensord.spec.names import validate_name
from tensord.spec.program import AbstractInput, Program, Ref
from tensord.spec.tensor import Tensor as AnyTensor
from tensord.spec.tensor import TensorType
from tensord_service.backends.cluster import spool
from tensord_service.dispatch.allocations import Allocation
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import transfers
from tensord_service.engine.context import RequestContext
from tensord_service.engine.planning.plan import ResolvedRefs
from tensord_service.scheduler.resources import Memory
from tensord_service.state.idempotency import REF_BYTES
from tensord_service.state.leases import held_by
from tensord_service.state.storage.entries import Entry
from tensord_service.state.storage.holds import Hold
from tensord_service.state.storage.store import tensor_not_found

_READ_SECONDS = 8e-9  # per byte


def _is_leased(ref: str) -> bool:
    return ref.startswith("~")


def pin(context: RequestContext, entries: Mapping[str, Entry]) -> None:
    """Have these refs stand for these versions for the rest of the request."""
    context.engine.loaded.pin(entries.values())
    context.entries.update(entries)


def _pin_current(context: RequestContext, names: Iterable[str]) -> None:
    """Look up named tensors, and pin their current versions so that the whole request sees the same ones."""
    if new := [validate_name(name) for name in names if name not in context.entries]:
        pin(context, context.engine.store.find(context.tenant, new))


def entry_of(context: RequestContext, name: str) -> Entry:
    """Return the storage entry of a named tensor, as this request sees it."""
    _pin_current(context, [name])
    if name not in context.entries:
        raise tensor_not_found(name)
    return context.entries[name]


def hold(context: RequestContext, entry: Entry, device: str) -> Hold:
    """Return a hold on a version, for a lease to keep."""
    new = Hold(entry, device)
    context.engine.unload_later([entry])  # if it is not current, a loaded copy must not outlast the hold
    return new


def leased(context: RequestContext, ref: str) -> Tensor | Hold:
    """Return what a lease keeps, and renew it. A hold that was lost is restored, if its version is still stored."""
    leases = context.tenant_state.leases
    try:
        return leases.get(ref)
    except (RefLostError, RefExpiredError) as error:
        if (held := held_by(ref)) is None:
            raise
        version, device = held
        if (entry := context.engine.store.find_version(context.tenant, version)) is None:
            detail = f"{error.detail}, and the named tensor that it stood for has been overwritten or deleted"
            raise type(error)(f"{detail}; look up the name again for its current version") from None

    leases.require_capacity(1, [ref])
    restored = hold(context, entry, context.engine.runner.device(device).name)
    leases.commit({ref: (restored, Allocation(context.engine.host.account(context.tenant), REF_BYTES))}, ())
    return restored


def type_of(context: RequestContext, ref: str) -> AnyTensor:
    """Return something with the shape and dtype of the tensor that a ref names, without loading it."""
    source = leased(context, ref) if _is_leased(ref) else entry_of(context, ref)
    if isinstance(source, Tensor):
        return source
    entry = source.entry if isinstance(source, Hold) else source
    return TensorType(entry.shape, entry.dtype)


def device_of(context: RequestContext, program: Program, name: str) -> str:
    """Return the canonical name of the device that an input's data goes to."""
    try:
        return context.engine.runner.device(program.device_of(name)).name
    except TensordError as error:
        raise error.with_fields(input=name) from None


def resolve_refs(context: RequestContext, program: Program) -> tuple[Program, ResolvedRefs]:
    """Return the program, and the tensor of each input that is a ref. One that is not loaded yet is only described.

    In the returned program, an input that a lease holds on disk names that lease's device, unless it named another.
    """
    ref_names = {name: source.name for name, source in program.inputs.items() if type(source) is Ref}
    if stored := [ref for ref in ref_names.values() if not _is_leased(ref)]:
        _pin_current(context, stored)
    refs: ResolvedRefs = {}
    held_devices: dict[str, str] = {}
    for name, ref in ref_names.items():
        try:
            is_sent = not context.has_store and ref in context.entries
            if is_sent or not _is_leased(ref):
                refs[name] = resolve_entry(context, entry_of(context, ref), device_of(context, program, name))
            elif isinstance(kept := leased(context, ref), Hold):
                if ref not in context.entries:
                    pin(context, {ref: kept.entry})
                held_devices[name] = context.engine.runner.device(program.input_devices.get(name, kept.device)).name
                refs[name] = resolve_entry(context, context.entries[ref], held_devices[name])
            else:
                refs[name] = kept
        except TensordError as error:
            raise error.with_fields(input=name) from None
    if held_devices:
        program = dataclasses.replace(program, input_devices={**program.input_devices, **held_devices})
    return program, refs


def resolve_entry(context: RequestContext, entry: Entry, device: str) -> Tensor | AbstractInput:
    """Return a version's tensor if it is loaded on this device, and otherwise its description."""
    tensor = _find_loaded(context, entry, device)
    return AbstractInput(Layout.contiguous(entry.shape), entry.dtype, entry.is_masked) if tensor is None else tensor


def find_unloaded(context: RequestContext, program: Program, refs: ResolvedRefs) -> dict[str, tuple[Entry, str]]:
    """Return the storage entry and the target device of each input that has yet to be loaded."""
    return {
        name: (context.entries[source.name], device_of(context, program, name))
        for name, source in program.inputs.items()
        if type(source) is Ref and type(refs[name]) is AbstractInput
    }


def load(context: RequestContext, entry: Entry, device_name: str) -> Tensor:
    """Load a named tensor onto a device. If several requests need it at once, one reserves the memory and reads it."""
    engine = context.engine
    device, memory = engine.runner.device(device_name), engine.memory_of(device_name)
    # Get a slot before taking the lock. Otherwise the requests that wait for the lock could hold all the slots.
    context.reserve({}, entry.nbytes * _READ_SECONDS)
    while not entry.loading.acquire(timeout=0.1):
        context.ticket.raise_if_cancelled()
    try:
        if (tensor := _find_loaded(context, entry, device.name)) is None:
            engine.unload()  # an earlier version may still be in memory
            sizes = Counter({memory: entry.nbytes}) + Counter({engine.host: entry.nbytes * (device.name != "cpu")})
            context.reserve(sizes)
            with spool.uncounted():
                tensor = make_resident(context, device.name, _read(context, entry))
            engine.loaded.add(entry, tensor, memory.name)
            for account, size in sizes.items():
                context.transfer_to_tenant(account, size)
    finally:
        entry.loading.release()
    return tensor


def _find_loaded(context: RequestContext, entry: Entry, device: str) -> Tensor | None:
    if entry.resident is not None and entry.resident.device == device:
        return entry.resident
    return context.engine.loaded.find(entry, device)


def _read(context: RequestContext, entry: Entry) -> Array:
    if entry.resident is None:
        return context.read(entry)
    return transfers.download(context.engine.runner.device(entry.resident.device), entry.resident)


def make_resident(context: RequestContext, device_name: str, array: Array) -> Tensor:
    """Upload an array that is not part of a request's body, and count it in the tenant's account."""
    device = context.engine.runner.device(device_name)
    tensor = transfers.retain(device, transfers.upload(device, array))
    for part in transfers.parts(tensor):
        if part.allocation is not None:
            part.allocation.is_borrowed = False
    charge(context, tensor)
    return tensor


def charge(context: RequestContext, tensor: Tensor) -> tuple[Memory, int]:
    """Count a tensor in its tenant's account until it is freed. Return its memory, and the bytes that this adds."""
    memory, added = context.engine.memory_of(tensor.device), 0
    for part in transfers.parts(tensor):
        if part.allocation is None:
            part.wait()
        if part.allocation is not None and part.allocation.account is not memory.account(context.tenant):
            part.allocation.charge(memory.account(context.tenant))
            added += part.allocation.size
    return memory, added
