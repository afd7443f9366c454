"""Finds the installed plug-in devices, and checks their declarations without importing their array libraries."""

import importlib.util
import logging
import re
from collections.abc import Sequence
from importlib.metadata import entry_points

from tensord.spec import dtypes
from tensord.spec.errors import StartupError, show
from tensord.spec.ops import OPS
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.plug_ins.backend import PlugInBackend
from tensord_service.backends.plug_ins.declaration import Device
from tensord_service.backends.plug_ins.device import PlugInDevice
from tensord_service.backends.plug_ins.kernels import may_have_a_kernel

ENTRY_POINTS = "tensord.devices"

_KEYS = ("PrivateUse1", "PrivateUse2", "PrivateUse3")
_BUILT_IN = ("cpu", "cuda", "xla", "cluster", "meta")
_log = logging.getLogger("tensord")


def load(cpu: CpuBackend) -> list[PlugInBackend]:
    loaded: list[PlugInDevice] = []
    for entry_point in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry_point: entry_point.name):
        package = entry_point.dist.name if entry_point.dist else entry_point.module
        try:
            declared = entry_point.load()
            _check_declaration(declared)
            _check_name_and_key(entry_point.name, declared.key, loaded)
        except Exception as error:
            raise StartupError(
                f"cannot load the device {entry_point.name} from {entry_point.value}: {error}; "
                f"fix or uninstall the package {package}"
            ) from error
        loaded.append(PlugInDevice(entry_point.name, package, declared))
        _log.info("The device %s comes from %s", entry_point.name, package)
    return [PlugInBackend(device, cpu) for device in loaded]


def _check_name_and_key(name: str, key: str, others: Sequence[PlugInDevice]) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError("a name must start with a lowercase letter, and have only lowercase letters, digits and _")
    if name in _BUILT_IN:
        raise ValueError("a built-in device has that name")
    if len(others) == len(_KEYS):
        packages = ", ".join(other.package for other in others)
        raise ValueError(f"there are three keys for plug-in devices, which {packages} have taken")
    for other in others:
        if name == other.name or key == other.key.name:
            raise ValueError(f"the package {other.package} has taken {'that name' if name == other.name else key}")


def _check_declaration(declared: object) -> None:
    if not isinstance(declared, Device):
        raise TypeError(f"it is {show(declared)}, not a tensord_service.plug_in.Device")
    if declared.key not in _KEYS:
        raise ValueError(f"its key is {show(declared.key)}, not one of {', '.join(_KEYS)}")
    if declared.namespace is None:
        if not (declared.kernels and declared.from_numpy):
            raise ValueError("it needs a namespace, or else kernels and from_numpy")
    elif not isinstance(declared.namespace, str):
        raise TypeError(f"its namespace is {show(declared.namespace)}, not the name of one")
    elif not importlib.util.find_spec(library := re.split(r"[.:]", declared.namespace)[0]):
        raise ValueError(f"its namespace needs {library}, which is not installed")
    for name in declared.kernels:
        if name not in OPS:
            raise ValueError(f"it has a kernel for {show(name)}, which is no op")
        if not may_have_a_kernel(OPS[name]):
            raise ValueError(f"it has a kernel for {name}, which the service runs itself")
    transfers = {
        name: converter for name in ("from_numpy", "to_numpy") if (converter := getattr(declared, name)) is not None
    }
    for name, function in {**declared.kernels, **transfers}.items():
        if not callable(function):
            raise TypeError(f"its {name} is {show(function)}, not a function")
    for name in declared.dtypes or ():
        dtypes.from_name(name)
