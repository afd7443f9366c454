"""The names of the GPUs."""

from contextlib import closing

import numpy as np
import pytest

import tensord as td
from tensord.spec.buffers import BufferPool
from tensord.spec.ops import OPS
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.cuda.backend import CudaBackend
from tensord_service.engine.runner import Runner
from tests.service.backends.cuda.emulator import EmulatedDriver
from tests.support.scans import run


def test_each_gpu_has_a_name_and_runs_the_requests_for_it():
    drivers = [EmulatedDriver(), EmulatedDriver()]
    with closing(Runner([CpuBackend(BufferPool(0)), CudaBackend(BufferPool(0), lambda: drivers)])) as runner:
        assert [device.describe()["name"] for device in runner.devices()] == ["cpu", "cuda", "cuda:1"]
        for name in ("cuda", "cuda:0", "cuda:1"):
            assert run(runner, "cumsum", np.ones(2), device=name, dim=0).outputs["out"].tolist() == [1, 2]
        assert [len(driver.launched) for driver in drivers] == [2, 1]
        with pytest.raises(td.DeviceError, match="'cuda:2' is not available: the GPUs are cuda, cuda:1"):
            runner.device("cuda:2")
        with pytest.raises(td.DeviceError, match="no device 'cuda:x'"):
            runner.device("cuda:x")
        operands = {"x1": runner.device("cuda").upload(np.ones(1)), "x2": runner.device("cuda:1").upload(np.ones(1))}
        with pytest.raises(td.DeviceError, match="on cuda and cuda:1"):
            runner.dispatcher.call(OPS["add"], operands)
