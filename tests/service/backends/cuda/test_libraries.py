"""CuPy for CUDA 12 beside a library of CUDA 13, as with the extras cuda12 and torch. NVRTC needs no GPU."""

import os
import sys
import sysconfig

import pytest

from tests.deploy.tools import output
from tests.support.services import ROOT

pytestmark = [pytest.mark.full, pytest.mark.skipif(sys.platform != "linux", reason="only Linux has both")]

FIND_GPUS = """
from tensord.spec.errors import DeviceError
from tensord_service.backends.cuda.driver import find_drivers
try:
    find_drivers()
except DeviceError as error:
    print(error)
"""
LOAD_NVRTC = """
from cuda.pathfinder import load_nvidia_dynamic_lib
load_nvidia_dynamic_lib("nvrtc")
"""
PRINT_VERSION = """
from cupy.cuda import nvrtc
print("NVRTC", nvrtc.getVersion()[0])
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs code in an environment that has CuPy for CUDA 12 and both NVRTCs, and else this one's packages."""
    folder = tmp_path_factory.mktemp("both-cudas")
    output(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    packages = ["cupy-cuda12x", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"]
    output(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *packages)

    [site] = folder.glob("lib/*/site-packages")
    paths = [ROOT / "client", ROOT / "service", site, sysconfig.get_path("purelib")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    return lambda code: output(folder / "bin/python", "-c", code, env=environment)


def test_cupy_gets_the_libraries_that_it_was_built_for(python):
    assert "NVRTC 13" in python(PRINT_VERSION)  # what it would take by itself
    assert "NVRTC 12" in python(FIND_GPUS + PRINT_VERSION)


def test_a_process_that_has_loaded_cuda_13_is_refused(python):
    assert "already loaded CUDA 13" in python(LOAD_NVRTC + FIND_GPUS)
