"""Compile CUDA source with NVRTC, and keep the result in the user's cache directory. This needs no card.

CuPy's own compiler always adds `-ftz=true`. That would make subnormal float32 values compare as zero, and cummin would
differ from the CPU's.
"""

import contextlib
import hashlib

from tensord.spec.errors import ServiceError
from tensord_service.backends.kernel_cache import cache_directory

OPTIONS = ("--std=c++17", "--ftz=false")


def compile_cubin(source: str, architecture: str) -> bytes:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "scan.cu", [], [])
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"--gpu-architecture={architecture}"))
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy cuts off a last zero byte, as if this were a string
    except nvrtc.NVRTCError as error:
        raise ServiceError(
            f"NVRTC cannot compile for {architecture}: {nvrtc.getProgramLog(program) or error}"
        ) from None
    finally:
        nvrtc.destroyProgram(program)


def cached_cubin(source: str, architecture: str) -> bytes:
    """A cached file starts with its own checksum, so one that is damaged, or still being written, is compiled again."""
    from cupy.cuda import nvrtc

    directory = cache_directory("cuda")
    if directory is None:
        return compile_cubin(source, architecture)
    key = hashlib.sha256(repr((source, OPTIONS, nvrtc.getVersion())).encode()).hexdigest()[:32]
    path = directory / f"{architecture}-{key}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    cubin = compile_cubin(source, architecture)
    with contextlib.suppress(OSError):
        path.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    return cubin
