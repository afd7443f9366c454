"""A `Runner` whose device `cuda` is a real GPU or an emulated one."""

from contextlib import closing, contextmanager

import pytest

from tensord.spec.buffers import BufferPool
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.cuda.backend import CudaBackend
from tensord_service.backends.cuda.driver import find_drivers
from tensord_service.engine.runner import Runner
from tests.service.backends.cuda.emulator import EmulatedDriver
from tests.support.devices import why_no_gpu


@contextmanager
def gpu_runner(device):
    """`device` is `cuda` or `emulated`. Either driver lists the names of the kernels that it has `launched`."""
    if device == "emulated":
        driver = EmulatedDriver()
    elif why_no_gpu():
        pytest.skip(why_no_gpu())
    else:
        driver = find_drivers()[0]
        driver.launched, launch = [], driver.launch
        driver.launch = lambda compiled, name, *rest: driver.launched.append(name) or launch(compiled, name, *rest)

    pool = BufferPool(0)
    with closing(Runner([CpuBackend(pool), CudaBackend(pool, lambda: [driver])])) as runner:
        yield runner
    if device == "emulated":
        driver.assert_guards_hold()
