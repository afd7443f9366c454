"""The devices that device-generic tests run on. The fixtures that use this module are in tests/conftest.py."""

import functools

import numpy as np
import pytest

from tensord.spec.buffers import BufferPool
from tensord.spec.errors import DeviceError
from tensord_service.backends import installed
from tensord_service.backends.cuda.driver import find_drivers
from tensord_service.engine.runner import Runner

PLUG_INS = ("torch", "strict")  # examples/torch-device, and array-api-strict without its optional parts
DEVICES = ("cpu", "cuda", "xla", *PLUG_INS, "cluster")

# The in-process runners of the devices that need more than an installation. The `device` fixture adds them.
RUNNERS = {}


def on_devices(*names, without=()):
    """Return a decorator that limits a test's `device` fixture to these devices, or to all but those in `without`."""
    return pytest.mark.parametrize("device", [name for name in names or DEVICES if name not in without], indirect=True)


@functools.cache
def why_no_gpu():
    """Return the reason why the device cuda cannot be used here, or None if it can."""
    try:
        return None if find_drivers() else "there is no NVIDIA GPU"
    except DeviceError as error:
        return str(error)


def supports(device, *dtypes):
    """Return whether a device has all these dtypes."""
    names = {dtype if isinstance(dtype, str) else np.dtype(dtype).name for dtype in dtypes}
    return device != "strict" or not names & {"float16", "bfloat16"}


def skip_unless_supported(device, *dtypes):
    if not supports(device, *dtypes):
        pytest.skip("the Array API standard has no half precision")


def new_runner():
    """Return a runner with every installed backend, and with caches and memory counts that no other has touched."""
    return Runner(installed.backends(BufferPool(0)))


_default_runner = functools.cache(new_runner)


def runner_for(device):
    """Return a runner in this process that has the device, for tests that need no service."""
    return RUNNERS.get(device) or _default_runner()
