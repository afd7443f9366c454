"""Here, `device`, `service` and `http` lead to xla, so a test that is imported from another suite runs there."""

from contextlib import closing

import pytest

import tensord as td
from tensord.spec.buffers import BufferPool
from tensord_service.backends import installed
from tensord_service.engine.runner import Runner
from tests.support.devices import OnDevice, few_draws  # noqa: F401


@pytest.fixture
def device():
    return "xla"


@pytest.fixture(autouse=True)
def service(url):
    with td.connect(url, device="xla") as connection:
        yield connection


@pytest.fixture
def http(url):
    with OnDevice(url, "xla") as client:
        yield client


@pytest.fixture
def runner():
    """With a cache and a count of bytes of its own."""
    with closing(Runner(installed.backends(BufferPool(0)))) as own:
        yield own
