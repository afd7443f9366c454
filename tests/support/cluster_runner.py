"""A runner in this process whose device `cluster` computes on the Dask workers of a test cluster."""

from contextlib import closing, contextmanager
from contextvars import ContextVar

import numpy as np

from tensord.spec.buffers import BufferPool
from tensord_service.backends import installed
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.spool import Spool
from tensord_service.cluster.link import Link
from tensord_service.engine.runner import Runner
from tensord_service.settings import Settings
from tests.support.services import CHUNK_SIZE, wait_for

_MOST_CHUNKS = 6  # roughly, so that a tensor of many thousands of elements is still a small graph
_chunk_size = ContextVar("chunk size", default=CHUNK_SIZE)


class _Settings:
    """The default settings, but for the chunk size, which follows the running program's inputs."""

    def __init__(self):
        self._defaults = Settings()

    def __getattr__(self, name):
        return _chunk_size.get() if name == "chunk_size" else getattr(self._defaults, name)


class _Runner(Runner):
    def run(self, program, *args, **kwargs):
        largest = max([x.size for x in program.inputs.values() if isinstance(x, np.ndarray)], default=0)
        _chunk_size.set(max(largest // _MOST_CHUNKS, 2))
        return super().run(program, *args, **kwargs)


@contextmanager
def cluster_runner(cluster, folder):
    with closing(Link(cluster.address, None)) as link:
        wait_for(lambda: len(link.workers) == 2)
        device = ClusterDevice(link, Spool(folder, lambda tenant, size: None), _Settings())
        yield _Runner(installed.backends(BufferPool(0), cluster=device))
