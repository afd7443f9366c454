"""Store a program's weights and then the program, or else leave both as they were."""

import contextlib
from collections.abc import Mapping

import torch

from tensord._client.named_tensors import StoredTensors
from tensord._client.saved_programs import SavedProgram, SavedPrograms
from tensord._lazy.session import Device
from tensord._lazy.tensor import RemoteTensor
from tensord._lazy.tracing import TracedProgram
from tensord.spec.errors import InvalidArgumentError, NotFoundError
from tensord.spec.wire.raw import Body
from tensord.torch._arrays import to_numpy
from tensord.torch._device import storage
from tensord.torch._device.targets import is_on_device
from tensord.torch._export.weights import is_stored_as


def store(
    name: str, traced: TracedProgram, body: Body, weights: Mapping[str, torch.Tensor], device: Device
) -> SavedProgram:
    """Save the program, with these weights under their names. Delete the weights that only its predecessor had."""
    session = device.session
    tensors = StoredTensors(session.connection, lambda: session, device)
    programs = SavedPrograms(session.connection, lambda: session)
    earlier, existing = programs.get(name), {info.name: info for info in tensors.list(f"{name}.")}
    changed = {key: x for key, x in weights.items() if not is_stored_as(x, existing.get(key))}

    replaced = [key for key in changed if key in existing]
    if replaced:
        _refuse_shared_names(name, set(replaced) - set(earlier.tensors if earlier else ()), programs)
        traced.explain()  # The service checks the steps before anything in use is overwritten.
    held = dict(zip(replaced, session.load(replaced, session.device("cpu")), strict=True))
    tensors.update({key: storage.to_remote(x) if is_on_device(x) else to_numpy(x) for key, x in changed.items()})
    try:
        saved = programs._put(name, traced, body)
    except BaseException:
        if _etag(programs.get(name)) == _etag(earlier):  # Otherwise only the reply was lost.
            _delete(tensors, changed.keys() - held.keys())
            tensors.update({key: RemoteTensor(value) for key, value in held.items()})
        raise

    if earlier and (stale := existing.keys() & set(earlier.tensors) - weights.keys()):
        _delete(tensors, stale - {key for program in programs.values() for key in program.tensors})
    return saved


def _refuse_shared_names(name: str, keys: set[str], programs: SavedPrograms) -> None:
    """Refuse to overwrite the weights of another program, as saving `net` after `net.head` would."""
    for other in programs.values() if keys else ():
        if shared := keys.intersection(other.tensors):
            raise InvalidArgumentError(
                f"saving {name} would overwrite {min(shared)}, a weight of the program {other.name}; use another name"
            )


def _etag(program: SavedProgram | None) -> str | None:
    return program.etag if program else None


def _delete(tensors: StoredTensors, names: set[str]) -> None:
    for name in names:
        with contextlib.suppress(NotFoundError):
            tensors.delete(name)
