"""Load the libraries of CUDA 12 for CuPy where those of CUDA 13 are installed too, as they are with PyPI's PyTorch.

CuPy takes a library that is already loaded, and otherwise the newest that is installed, whichever it was built for.
"""

import ctypes
import importlib.metadata
import os
import re
import sys

from tensord.spec.errors import DeviceError

# Each comes after those that it needs.
_LIBRARIES = ("nvjitlink", "cuda-runtime", "cuda-nvrtc", "cublas", "cufft", "curand", "cusparse", "cusolver")
_FILE = re.compile(r"lib(nvJitLink|cudart|nvrtc|cublas|cufft|curand|cusparse|cusolver)\.so\.\d+")


def load_matching_libraries() -> None:
    """Load the libraries of CUDA 12 if both major versions are installed. Call this before CuPy is imported."""
    if sys.platform != "linux":
        return
    if not (_files("cupy-cuda12x") and _files("nvidia-cuda-nvrtc")):
        return
    try:
        ctypes.CDLL("libnvrtc.so.13", mode=os.RTLD_NOLOAD)
    except OSError:
        pass  # it is not loaded
    else:
        raise DeviceError(
            "CuPy is built for CUDA 12, and this process has already loaded CUDA 13, as importing PyTorch does; "
            "run the service in a process of its own with `tensord serve`, or use the extra cuda13 in place of cuda12"
        )

    for library in _LIBRARIES:
        for file in _files(f"nvidia-{library}-cu12"):
            if _FILE.fullmatch(file.name):
                try:
                    ctypes.CDLL(str(file.locate()))
                except OSError as error:
                    raise DeviceError(f"a library of CUDA 12 does not load ({error})") from None


def _files(distribution: str) -> list[importlib.metadata.PackagePath]:
    try:
        return importlib.metadata.files(distribution) or []
    except importlib.metadata.PackageNotFoundError:
        return []
