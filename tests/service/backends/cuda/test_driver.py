"""The search for GPUs, and the errors of one that cannot be used."""

import os
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

import tensord as td
from tensord.spec.buffers import BufferPool
from tensord_service.backends.cuda.backend import CudaBackend
from tensord_service.backends.cuda.driver import CupyDriver
from tests.support.devices import why_no_gpu
from tests.support.services import ROOT, running_service


def test_without_cupy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(td.DeviceError, match=r"CuPy is not installed; .*pip install '\.\[cuda12\]'"):
        CudaBackend(BufferPool(0)).find("cuda")


def test_without_a_driver_or_a_gpu_the_error_says_so():
    pytest.importorskip("cupy")
    if not why_no_gpu():
        pytest.skip("there is a GPU")
    with pytest.raises(td.DeviceError, match=r"'cuda' is not available: there is no NVIDIA (driver|GPU)"):
        CudaBackend(BufferPool(0)).find("cuda")


def test_the_driver_running_out_of_memory_is_tried_again_and_then_named():
    cupy = pytest.importorskip("cupy")
    driver, freed = object.__new__(CupyDriver), []  # its constructor needs a GPU
    pool = SimpleNamespace(free_all_blocks=lambda: freed.append(True))
    driver._cupy, driver._index = SimpleNamespace(cuda=cupy.cuda, get_default_memory_pool=lambda: pool), 0
    driver._errors = cupy.cuda.runtime.CUDARuntimeError

    def attempt(status, failures):
        if len(freed) < failures:
            raise cupy.cuda.runtime.CUDARuntimeError(status)
        return "loaded"

    assert driver._retry_if_out_of_memory(lambda: attempt(2, 1)) == "loaded"
    with pytest.raises(td.OutOfMemoryError):
        driver._retry_if_out_of_memory(lambda: attempt(2, 9))
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="InvalidValue"):
        driver._retry_if_out_of_memory(lambda: attempt(1, 9))


@pytest.mark.parametrize(("major", "minor"), [(6, 1), (99, 0)])
def test_a_gpu_that_nvrtc_cannot_compile_for_is_refused_with_the_capabilities_that_would_do(monkeypatch, major, minor):
    cupy = pytest.importorskip("cupy")
    properties = {"name": b"Some GPU", "multiProcessorCount": 20, "major": major, "minor": minor}
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", lambda index: properties)
    with closing(CudaBackend(BufferPool(0), lambda: [CupyDriver(0)])) as backend:
        message = rf"GPU 0 \(Some GPU\) has compute capability {major}\.{minor}, but .* needs one of .*7\.5, 8\.0"
        with pytest.raises(td.DeviceError, match=message):
            backend.find("cuda").capacity()


def without_a_writable_home(folder):
    """Return environment variables whose home directory not even root can create, since a file is in the way."""
    (folder / "file").touch()
    home = str(folder / "file" / "home")
    return {"HOME": home, "XDG_CACHE_HOME": home, "TENSORD_CACHE_DIR": ""}


def test_cupy_loads_without_a_writable_home_directory(tmp_path, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    code = "from tests.support.devices import why_no_gpu; print(why_no_gpu())"
    environment = os.environ | without_a_writable_home(tmp_path)
    printed = subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert printed.stdout.strip() == str(why_no_gpu()), printed.stderr


@pytest.mark.gpu
def test_ops_run_without_a_writable_home_directory(tmp_path, monkeypatch):
    if why_no_gpu():
        pytest.skip(why_no_gpu())
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    with running_service(tmp_path, env=without_a_writable_home(tmp_path)) as served, td.connect(served.url) as service:
        assert service.call("add", x1=[1, 2], x2=[3, 4], device="cuda").tolist() == [4, 6]
        assert service.call("cumsum", x=[1, 2], dim=0, device="cuda").tolist() == [1, 3]
