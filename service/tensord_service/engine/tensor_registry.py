"""What a program's refs stand for, to its tenant: leased tensors, and stored ones, which load when first used."""

from collections import Counter
from collections.abc import Iterable

from tensord.spec.dtypes import Array
from tensord.spec.errors import TensordError
from tensord.spec.layouts import Layout
from tensord.spec.names import validate_name
from tensord.spec.program import AbstractInput, Program, Ref
from tensord.spec.tensor import Tensor as AnyTensor
from tensord.spec.tensor import TensorType
from tensord_service.backends.cluster import spool
from tensord_service.dispatch.tensor import Tensor
from tensord_service.engine import transfers
from tensord_service.engine.context import RequestContext
from tensord_service.engine.planning.plan import ResolvedRefs
from tensord_service.scheduler.resources import Memory
from tensord_service.state.storage.entries import Entry
from tensord_service.state.storage.store import tensor_not_found

_READ_SECONDS = 8e-9  # for a byte


def _is_leased(ref: str) -> bool:
    return ref.startswith("~")


def look_up(context: RequestContext, names: Iterable[str]) -> None:
    """The context sees these versions from now on."""
    if new := [validate_name(name) for name in names if name not in context.entries]:
        found = context.engine.store.find(context.tenant, new)
        context.engine.loaded.pin(found.values())
        context.entries.update(found)


def entry_of(context: RequestContext, name: str) -> Entry:
    look_up(context, [name])
    if name not in context.entries:
        raise tensor_not_found(name)
    return context.entries[name]


def type_of(context: RequestContext, ref: str) -> AnyTensor:
    if _is_leased(ref):
        return context.tenant_state.leases.get(ref)
    entry = entry_of(context, ref)
    return TensorType(entry.shape, entry.dtype)


def device_of(context: RequestContext, program: Program, name: str) -> str:
    try:
        return context.engine.runner.device(program.device_of(name)).name
    except TensordError as error:
        raise error.with_fields(input=name) from None


def resolve_refs(context: RequestContext, program: Program) -> ResolvedRefs:
    """By input. A stored tensor that is not yet on its device is only described."""
    refs = {name: source.name for name, source in program.inputs.items() if type(source) is Ref}
    if stored := [ref for ref in refs.values() if not _is_leased(ref)]:
        look_up(context, stored)
    held: ResolvedRefs = {}
    for name, ref in refs.items():
        try:
            if _is_leased(ref):
                held[name] = context.tenant_state.leases.get(ref)
            else:
                entry, device = entry_of(context, ref), device_of(context, program, name)
                found = context.engine.loaded.find(entry, device)
                held[name] = (
                    AbstractInput(Layout.contiguous(entry.shape), entry.dtype, entry.is_masked)
                    if found is None
                    else found
                )
        except TensordError as error:
            raise error.with_fields(input=name) from None
    return held


def unloaded(context: RequestContext, program: Program, held: ResolvedRefs) -> dict[str, tuple[Entry, str]]:
    """By input: its entry, and the device that it is to go to."""
    return {
        name: (context.entries[source.name], device_of(context, program, name))
        for name, source in program.inputs.items()
        if type(source) is Ref and type(held[name]) is AbstractInput
    }


def load(context: RequestContext, entry: Entry, device_name: str) -> Tensor:
    """Of the requests that want it at one time, one claims its memory and reads it."""
    engine = context.engine
    device, home = engine.runner.device(device_name), engine.memory_of(device_name)
    context.reserve({}, entry.nbytes * _READ_SECONDS)  # its place first, or the holder of the lock might never get one
    while not entry.loading.acquire(timeout=0.1):
        context.ticket.raise_if_cancelled()
    try:
        if (tensor := engine.loaded.find(entry, device.name)) is None:
            sizes = Counter({home: entry.nbytes}) + Counter({engine.host: entry.nbytes * (device.name != "cpu")})
            context.reserve(sizes)
            with spool.uncounted():
                tensor = make_resident(context, device.name, context.read(entry))
            engine.loaded.add(entry, tensor, home.name)
            for memory, size in sizes.items():
                context.transfer_to_tenant(memory, size)
    finally:
        entry.loading.release()
    return tensor


def make_resident(context: RequestContext, device_name: str, array: Array) -> Tensor:
    """An array that is no part of a request, as a tensor of the tenant's."""
    device = context.engine.runner.device(device_name)
    tensor = transfers.retain(device, transfers.upload(device, array))
    for part in transfers.parts(tensor):
        if part.allocation is not None:
            part.allocation.is_borrowed = False
    charge(context, tensor)
    return tensor


def charge(context: RequestContext, tensor: Tensor) -> tuple[Memory, int]:
    """Count a tensor's memory as the tenant's until it is freed. Returns that memory, and the bytes that this adds."""
    home, added = context.engine.memory_of(tensor.device), 0
    for part in transfers.parts(tensor):
        if part.allocation is None:
            part.wait()
        if part.allocation is not None and part.allocation.account is not home.account(context.tenant):
            part.allocation.charge(home.account(context.tenant))
            added += part.allocation.size
    return home, added
