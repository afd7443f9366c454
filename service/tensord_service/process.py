"""Set up a process that is the service's own. An embedded service leaves its host's as it is."""

import contextlib
import ctypes
import os
import platform
import sys

from threadpoolctl import ThreadpoolController

from tensord_service.container import usable_cores

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # glibc's numbers
_MACOS_OPEN_MAX = 10240
_BLAS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def prepare() -> None:
    cores = usable_cores()
    _raise_open_file_limit()
    _limit_thread_pools(cores)
    # A small call takes the global lock several times, from threads that may be running long programs.
    sys.setswitchinterval(0.0005)
    if platform.libc_ver()[0] == "glibc":
        # Left alone, it keeps freed blocks of up to 32 MiB in an arena for each thread, which doubled the memory used.
        options = {_MMAP_THRESHOLD: 4 << 20, _TRIM_THRESHOLD: 32 << 20, _ARENA_MAX: max(cores // 2, 2)}
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def _raise_open_file_limit() -> None:
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports an infinite hard limit, and may refuse it as the soft one, which starts at 256.
    for wanted in (hard, max(soft, _MACOS_OPEN_MAX)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def _limit_thread_pools(cores: int) -> None:
    """BLAS, OpenMP and XLA start a thread for each core, whatever the CPU quota. The operator's own variables win."""
    if cores >= (os.cpu_count() or 1):
        return
    if not os.environ.get("NPROC"):
        os.environ.setdefault("PJRT_NPROC", str(cores))  # XLA reads either
    if any(os.environ.get(name) for name in _BLAS_VARIABLES):
        return

    # The variables are for libraries that load later, such as SciPy's BLAS. NumPy's has already started.
    os.environ.update(dict.fromkeys(_BLAS_VARIABLES, str(cores)))
    for library in ThreadpoolController().lib_controllers:
        if library.num_threads > cores:
            library.set_num_threads(cores)
