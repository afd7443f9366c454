"""A scheduler and two workers for the tests that harm none. Here, `device`, `service` and `http` lead to cluster."""

from contextlib import closing
from contextvars import ContextVar

import numpy as np
import pytest

import tensord as td
from tensord.spec.buffers import BufferPool
from tensord_service.backends import installed
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.spool import Spool
from tensord_service.cluster.link import Link
from tensord_service.engine.runner import Runner
from tensord_service.settings import Settings
from tests.service.autograd import harness as differentiating
from tests.service.autograd import test_edges
from tests.support import scans
from tests.support.devices import OnDevice, few_draws  # noqa: F401
from tests.support.services import Cluster, wait_for

CHUNK = 5
_MOST_CHUNKS = 6  # roughly, in the suites whose tensors have many thousands of elements
_chunk_size = ContextVar("chunk size", default=CHUNK)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    flags = "--local-elements", "0", "--chunk-size", str(CHUNK)
    with Cluster(tmp_path_factory.mktemp("cluster"), *flags) as running:
        yield running
        assert running.failures() == []


@pytest.fixture(scope="session")
def url(cluster):
    return cluster.url


@pytest.fixture
def device():
    return "cluster"


@pytest.fixture
def service(url):
    with td.connect(url, device="cluster") as connection:
        yield connection


@pytest.fixture
def http(url):
    with OnDevice(url, "cluster") as client:
        yield client


class _Settings:
    def __init__(self):
        self._own = Settings()

    def __getattr__(self, name):
        return _chunk_size.get() if name == "chunk_size" else getattr(self._own, name)


class _Runner(Runner):
    def run(self, program, held=None):
        largest = max([x.size for x in program.inputs.values() if isinstance(x, np.ndarray)], default=0)
        _chunk_size.set(max(largest // _MOST_CHUNKS, 2))
        return super().run(program, held)


@pytest.fixture(scope="session")
def runner(cluster, tmp_path_factory):
    """In this process, with the same workers."""
    with closing(Link(cluster.address, None)) as link:
        wait_for(lambda: len(link.members) == 2)
        own = ClusterDevice(link, Spool(tmp_path_factory.mktemp("spool"), lambda tenant, size: None), _Settings())
        yield _Runner(installed.backends(BufferPool(0), cluster=own))


@pytest.fixture
def in_process(runner, monkeypatch):
    for module, name in ((scans, "_as_installed"), (differentiating, "runner"), (test_edges, "runner")):
        monkeypatch.setattr(module, name, lambda: runner)
