"""Build kernels: helpers for their source and parameters, NVRTC, and the cache on disk. None of this needs a GPU."""

import contextlib
import functools
import hashlib
import struct
from importlib import resources

from tensord.spec import dtypes
from tensord.spec.errors import ServiceError
from tensord_service.backends.kernel_cache import cache_directory

# CuPy's compiler always flushes subnormal float32 values to zero, so we call NVRTC ourselves. A fused multiply-add
# rounds once where two separate ops round twice, so results would depend on which ops share a kernel.
OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false")
THREADS = 256  # in a block of any of our kernels, as in elements.cu
C_TYPES = {
    dtypes.bool_: "bool",
    dtypes.int8: "signed char", dtypes.int16: "short", dtypes.int32: "int", dtypes.int64: "i64",
    dtypes.uint8: "unsigned char", dtypes.uint16: "unsigned short", dtypes.uint32: "unsigned", dtypes.uint64: "u64",
    dtypes.float16: "f16", dtypes.bfloat16: "bf16", dtypes.float32: "float", dtypes.float64: "double",
    dtypes.complex64: "c64", dtypes.complex128: "c128",
}  # fmt: skip


@functools.cache
def read_sources(*names: str) -> str:
    """Return the text of these files of this package, marked so that the compiler's messages name them."""
    return "".join(f'#line 1 "{name}"\n' + resources.files(__package__).joinpath(name).read_text() for name in names)


def pack_integers(*numbers: int) -> bytes:
    """Return the bytes of consecutive 64-bit fields in a kernel's parameters."""
    return struct.pack(f"{len(numbers)}q", *numbers)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def compile_cubin(source: str, architecture: str) -> bytes:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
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
    """Return a kernel from the cache on disk, or compile it and save it there.

    A file starts with a checksum, so one that is damaged or still being written is compiled again.
    """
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
