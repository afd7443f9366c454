"""`tensord.torch.load`, which binds a module's weights to named tensors."""

import copy
from collections.abc import Mapping

import torch

from tensord._client.named_tensors import StoredTensors, TensorInfo
from tensord._lazy.tensor import RemoteTensor
from tensord.spec.errors import DeviceError, InvalidArgumentError, show
from tensord.torch._arrays import TORCH_DTYPES
from tensord.torch._device import hub_kernels, registration, storage
from tensord.torch._device.targets import DEVICE_TYPE, target_of
from tensord.torch._export.weights import Weight, attributes_of, device_of, note_loaded, weights_of

_MAX_LISTED = 20


def load(module: torch.nn.Module, prefix: str, *, device: torch.device | None = None) -> torch.nn.Module:
    """Put a module on a service, with the named tensor `prefix + KEY` as each weight, and return the module.

    Nothing is downloaded, so the module may be on the `meta` device. Changing its weights later does not change what is
    stored. `device` defaults to the tensord device that the module is on, or else to the current connection's.
    """
    inner = getattr(module, "_orig_mod", module)  # `torch.compile` wraps a module.
    weights = [*weights_of(inner), *[weight for weight in attributes_of(inner) if weight.tensor.is_meta]]
    device = torch.device(device or device_of([weight.tensor for weight in weights]) or registration.device())
    if device.type != DEVICE_TYPE:
        raise DeviceError(f"load cannot bind weights on {device}; use a device from tensord.torch.device()")
    target = target_of(device)
    session = target.device.session
    listed = StoredTensors(session.connection, lambda: session, target.device).list(prefix)
    stored = {info.name.removeprefix(prefix): info for info in listed}

    bound, local, problems = [], [], []
    for weight in weights:
        info = next((stored[key] for key in weight.keys if key in stored), None)
        is_state = any(_is_in_state_dict(inner, key) for key in weight.keys)
        if not is_state and not weight.tensor.is_meta:
            local.append((weight, weight.tensor))
        elif not is_state and info is None and (computed := _initial_value(inner, weight.keys[0])) is not None:
            local.append((weight, computed))
        elif problem := _problem(weight, info, is_state):
            problems.append(problem)
        elif info is not None:
            bound.append((weight, info))
    if problems:
        raise _mismatch_error(prefix, stored, problems)

    with torch.no_grad():
        tensors = [(weight, x.to(target.torch_device)) for weight, x in local]
        values = session.load([info.name for _, info in bound], target.device)
        for (weight, info), value in zip(bound, values, strict=True):
            if value.shape != info.shape:
                raise InvalidArgumentError(f"{show(info.name)} was overwritten during the load; load again")
            note_loaded(x := storage.from_remote(RemoteTensor(value, is_array=True), target), info)
            tensors.append((weight, x.to(weight.tensor.dtype)))
    hub_kernels.turn_off(inner)
    for weight, x in tensors:
        _replace(inner, weight, x)
    return module


def _owner(module: torch.nn.Module, key: str) -> tuple[torch.nn.Module, str]:
    path, _, name = key.rpartition(".")
    return module.get_submodule(path), name


def _is_in_state_dict(module: torch.nn.Module, key: str) -> bool:
    owner, name = _owner(module, key)
    return name in owner._parameters or (name in owner._buffers and name not in owner._non_persistent_buffers_set)


def _initial_value(module: torch.nn.Module, key: str) -> torch.Tensor | None:
    """Compute a buffer that no checkpoint has, such as a rotary embedding's frequencies, or return None.

    A copy of its owner is initialized by `reset_parameters`, or by the `_init_weights` of a model from transformers.
    That is done twice, over different contents, to tell whether it sets the buffer.
    """
    owner, name = _owner(module, key)
    path = key.split(".")
    ancestors = [module.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path)))]
    initializers = [x._init_weights for x in ancestors if hasattr(x, "config") and hasattr(x, "_init_weights")][:1]
    initializers += [type(owner).reset_parameters] if hasattr(type(owner), "reset_parameters") else []

    for initialize in initializers:
        results = []
        for fill in (0, 1):
            without_data = {id(x.tensor): _on_meta(x.tensor) for x in weights_of(owner)}
            duplicate = copy.deepcopy(owner, without_data)
            setattr(duplicate, name, torch.full_like(getattr(owner, name), fill, device="cpu"))
            with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[], device_type="cpu"):
                initialize(duplicate)
            results.append(getattr(duplicate, name))
        if not results[0].is_meta and torch.equal(*results):
            return results[0]
    return None


def _on_meta(x: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(x.shape, dtype=x.dtype, device="meta")
    return torch.nn.Parameter(empty, x.requires_grad) if isinstance(x, torch.nn.Parameter) else empty


def _problem(weight: Weight, info: TensorInfo | None, is_state: bool) -> str | None:
    """Describe why a weight cannot be bound to this stored tensor."""
    x, key = weight.tensor, " or ".join(weight.keys)
    if info is None and not is_state:
        return (
            f"{key} has no data, and is not part of a state_dict; store it too, or set it to its value before the load"
        )
    if info is None:
        return f"{key} is not stored"
    if info.shape != x.shape:
        return f"{key} has shape {tuple(x.shape)}, and is stored with {info.shape}"
    if not torch.can_cast(dtype := TORCH_DTYPES[info.dtype], x.dtype):
        return f"{key} is {x.dtype}, which cannot hold the stored {dtype}"
    return f"{key} is stored with missing values" if info.masked else None


def _mismatch_error(prefix: str, stored: Mapping[str, TensorInfo], problems: list[str]) -> InvalidArgumentError:
    found = f"such as {show(next(iter(stored.values())).name)}" if stored else "of which there are none"
    if len(problems) > _MAX_LISTED:
        problems = [*problems[:_MAX_LISTED], f"and {len(problems) - _MAX_LISTED} more"]
    listed = "".join([f"\n  {problem}" for problem in problems])
    return InvalidArgumentError(
        f"the module does not match the tensors that start with {show(prefix)}, {found}:{listed}"
    )


def _replace(module: torch.nn.Module, weight: Weight, x: torch.Tensor) -> None:
    """Give a weight new data. A parameter that had data stays the same object, so that an optimizer still has it."""
    old = weight.tensor
    if isinstance(old, torch.nn.Parameter) and not old.is_meta:
        old.grad, old.data = None, x
        return
    new = torch.nn.Parameter(x, old.requires_grad) if isinstance(old, torch.nn.Parameter) else x
    for key in weight.keys:
        setattr(*_owner(module, key), new)
